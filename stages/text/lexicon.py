"""What reading tokens needs to know about the model. Shared by all samples, and never in a snapshot."""

from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import TextParams
from tokenbus.schemas.thinking import Rule
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.vocab import Vocab


class Lexicon:
    def __init__(self, vocab: Vocab, card: ModelCard) -> None:
        self.vocab = vocab
        self.rule = Rule(card.markers, vocab.pieces) if card.markers else None
        self.tools = tools = FORMATS[card.tool_format] if card.tool_format else None
        tags = (tools.opener.encode(), tools.closer.encode()) if tools else ()
        self._tool_tags = frozenset(token for token in vocab.special_ids if vocab.pieces[token] in tags)

    def hides(self, special_token: int, text: TextParams) -> bool:
        """A tool format's tags are never hidden from its parser."""
        return text.skip_special_tokens and not (text.parse_tools and special_token in self._tool_tags)
