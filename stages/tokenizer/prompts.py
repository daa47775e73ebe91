"""Turns a prompt of any kind into ids that the model has, at a cost that the length limit bounds."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace

from tokenizers import Encoding, Tokenizer

from tokenbus.schemas.images import Tile
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.requests import (
    ChatPrompt,
    EmbedsPrompt,
    Prompt,
    PromptInfo,
    TextPrompt,
    TokenPrompt,
    images_of,
)
from tokenbus.stages.multimodal.processor import ImageProcessor
from tokenbus.stages.tokenizer.chat_template import ChatRenderer, answer_start
from tokenbus.stages.tokenizer.control_tokens import MARK, ControlTokens, Tokens
from tokenbus.stages.tokenizer.multimodal import ImageInputs
from tokenbus.stages.tokenizer.validation import Refusal, check_ids, too_long

CHARACTERS_PER_TOKEN = 8
"""About twice what prose has, so that a prompt that fits is nearly always encoded once."""
CUT_SLACK = 256
"""More tokens than cutting a text in the middle of a word can add."""


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    """A prompt as ids, with what the rest of the stage needs to know of it."""

    ids: list[int]
    text: str | None = None
    scan_from: int = 0
    answer_from: int = INT32_MAX
    """`scan_from` and `answer_from` are as in `ThinkingParams`."""
    placeholders: list[int] | None = None
    """Which of the prompt's image placeholders stand for images, counted from 0. None: all."""
    tiles: list[Tile] = field(default_factory=list)


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, card: ModelCard, chats: ChatRenderer, images: ImageInputs | None
    ) -> None:
        self._tokenizer = tokenizer
        self._card = card
        self._chats = chats
        self._images = images
        markers = [*card.markers.start, *card.markers.end] if card.markers else []
        in_use = chats.source + tokenizer.decode(markers, skip_special_tokens=False)
        self._control = ControlTokens(tokenizer, in_use)
        letter = tokenizer.encode("a")
        self._bos = (
            letter.ids[: letter.special_tokens_mask.index(0)] if 0 in letter.special_tokens_mask else []
        )

    def encode(self, prompt: Prompt, limit: int, processor: ImageProcessor | None) -> EncodedPrompt:
        """`processor` is the request's own, or None if the model takes no images."""
        param, files = param_of(prompt), images_of(prompt)
        if files and processor is None:
            raise Refusal("This model does not support images.", files[0].param)
        match prompt:
            case TokenPrompt() if prompt.history:
                encoded = self._after(prompt.history, prompt.token_ids)
            case TextPrompt() if prompt.history:
                encoded = self._after(prompt.history, self._encode(prompt.text, False, limit, param).ids)
            case TokenPrompt():
                encoded = EncodedPrompt(prompt.token_ids)
            case TextPrompt():
                encoding = self._encode(prompt.text, prompt.add_special_tokens, limit, param)
                encoded = EncodedPrompt(encoding.ids, prompt.text)
            case EmbedsPrompt():
                ids = _stand_in_ids(prompt, self._card)
                encoded = EncodedPrompt(ids, "", scan_from=len(ids))
            case ChatPrompt():
                encoded = self._encode_chat(prompt, limit)
        if files and self._images and processor:
            encoded = self._images.insert(encoded, files, processor, limit, param)
        if len(encoded.ids) > limit:
            raise too_long(self._card.max_model_len, f"{len(encoded.ids)} for its {param} alone", param)
        check_ids(encoded.ids, self._card.vocab_size, param)
        return encoded

    def describe(self, prompt: EncodedPrompt, *, in_full: bool) -> PromptInfo:
        if not in_full:
            return PromptInfo(num_tokens=len(prompt.ids))
        text = prompt.text
        if text is None:
            text = self._tokenizer.decode(prompt.ids, skip_special_tokens=False)
        return PromptInfo(num_tokens=len(prompt.ids), token_ids=prompt.ids, text=text)

    def _after(self, history: list[int], ids: list[int]) -> EncodedPrompt:
        repeated = len(self._bos) if ids[: len(self._bos)] == self._bos else 0
        return EncodedPrompt(history + ids[repeated:])

    def _encode_chat(self, chat: ChatPrompt, limit: int) -> EncodedPrompt:
        if not all(isinstance(message.get("role"), str) for message in chat.messages):
            raise Refusal("Every message needs a role.", chat.param)
        chat = self._images.marked(chat) if self._images else chat
        chat = self._control.escape(self._chats.unwrapped(chat))
        rendered, placeholders = self._chats.render(chat), None
        if self._images:
            rendered, placeholders = self._images.unmarked(rendered)
        aliased = self._control.needs_aliases(rendered)
        tokens: Tokens | Encoding
        if aliased:
            text = self._control.aliased(rendered)
            encoding = self._encode(text, False, limit, chat.param, self._control.plain_tokenizer)
            tokens = self._control.restore(encoding, text)
        else:
            tokens = self._encode(rendered, False, limit, chat.param)  # The template writes BOS itself.
        encoded = EncodedPrompt(tokens.ids, rendered.replace(MARK, ""), placeholders=placeholders)
        if self._card.markers is None:
            return encoded

        def offset(at: int) -> int:
            return len(self._control.aliased(rendered[:at])) if aliased else at

        spans = tokens.offsets
        turn = offset(self._chats.turn_start(chat, rendered))
        encoded = replace(encoded, scan_from=bisect_left(spans, turn, key=lambda span: span[0]))
        if (answer := answer_start(chat, rendered)) is None:
            return encoded
        # A token may hold both the template's last space and the answer's first word.
        return replace(encoded, answer_from=bisect_right(spans, offset(answer), key=lambda span: span[1]))

    def _encode(
        self, text: str, add_special_tokens: bool, limit: int, param: str, tokenizer: Tokenizer | None = None
    ) -> Encoding:
        tokenizer = tokenizer or self._tokenizer
        size = (limit + CUT_SLACK) * CHARACTERS_PER_TOKEN
        while size < len(text):
            if len(tokenizer.encode_batch([text[:size]])[0]) > limit + CUT_SLACK:
                raise too_long(self._card.max_model_len, f"more than {limit} for its {param} alone", param)
            size *= 2
        # Unlike `encode`, this releases the GIL, so heartbeats go on.
        encoding: Encoding = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        return encoding


def param_of(prompt: Prompt) -> str:
    return "input_embeds" if isinstance(prompt, EmbedsPrompt) else prompt.param


def _stand_in_ids(prompt: EmbedsPrompt, card: ModelCard) -> list[int]:
    """An id for each vector, so that lengths and positions work as for any prompt."""
    if prompt.width != card.hidden_size:
        message = f"Each vector of input_embeds has {prompt.width} numbers, and the model takes"
        raise Refusal(f"{message} {card.hidden_size}.", "input_embeds")
    count, rest = divmod(len(prompt.vectors), 4 * prompt.width)
    if rest:
        raise Refusal("input_embeds ends in the middle of a vector.", "input_embeds")
    return [0] * count
