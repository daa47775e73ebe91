"""What reading tokens needs to know about the model. Shared by all samples, and never in a snapshot."""

from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import TextParams
from tokenbus.schemas.thinking import Rule
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.model.vocab import Vocab


class Lexicon:
    def __init__(self, vocab: Vocab, card: ModelCard) -> None:
        self.vocab = vocab
        self.rule = Rule(card.markers, vocab.pieces) if card.markers else None
        self.eos_ids = card.eos_token_ids
        self.tools = form = FORMATS[card.tool_format] if card.tool_format else None
        self.has_channels = form is not None and form.thinking.channels
        tags = {tag: vocab.tokenizer.token_to_id(tag) for tag in (form.tags if form else ())}
        self.opener_id = tags.pop(form.opener, None) if form else None
        self.tag_ids = vocab.special_ids.intersection(tags.values())
        """The format's other tags that are special tokens."""

    def parses(self, text: TextParams) -> bool:
        """Whether the format's parser reads the answer. With channels, even plain text has a header."""
        return self.tools is not None and (text.parse_tools or (self.has_channels and text.split_reasoning))

    def hides(self, special_token: int, text: TextParams) -> bool:
        """The tool opener is never hidden from the parser."""
        return text.skip_special_tokens and not (text.parse_tools and special_token == self.opener_id)
