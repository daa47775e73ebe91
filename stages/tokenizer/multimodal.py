"""Puts a prompt's images into its ids.

A job says which positions take a tile's vectors, and nothing later goes by the ids. So a placeholder
in a system or assistant message is a token like any other.
"""

import re
import secrets
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec
from tokenizers import Tokenizer

from tokenbus.infra.errors import StartupError
from tokenbus.schemas.images import ImageFile, Tile, Vision
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.requests import ChatPrompt
from tokenbus.stages.multimodal.processor import BadImage, ImageProcessor
from tokenbus.stages.tokenizer.validation import Refusal, too_long

if TYPE_CHECKING:
    from tokenbus.stages.tokenizer.prompts import EncodedPrompt

MARK = secrets.token_hex(16)
"""Follows each image through the chat template. It is random, so nobody can type it."""


class ImageInputs:
    def __init__(self, vision: Vision, tokenizer: Tokenizer, max_pixels: int) -> None:
        self._vision, self._tokenizer, self._max_pixels = vision, tokenizer, max_pixels
        if (token := tokenizer.token_to_id(vision.placeholder)) is None:
            raise StartupError(f"The model's tokenizer lacks {vision.placeholder}. Download the model again.")
        self._token: int = token

    def processor(self) -> ImageProcessor:
        """A new processor, for one request."""
        return ImageProcessor(self._vision, self._max_pixels)

    def marked(self, chat: ChatPrompt) -> ChatPrompt:
        """The chat with MARK for each image, so that each content is a string as the stage expects."""

        def text(content: str | list[dict[str, str]]) -> str:
            return content if isinstance(content, str) else "".join(one.get("text", MARK) for one in content)

        messages = [message | {"content": text(message.get("content") or "")} for message in chat.messages]
        return msgspec.structs.replace(chat, messages=messages)

    def for_template(self, message: dict[str, Any], template: str) -> dict[str, Any]:
        """A marked message, with its content in the form that the template reads."""
        content = message["content"]
        if not isinstance(content, str):  # An assistant's, whose reasoning is a part.
            return message
        if not re.search("""["']image["']""", template):
            return message | {"content": content.replace(MARK, self._vision.placeholder + MARK)}
        if MARK not in content and " is string" in template:
            return message
        first, *rest = content.split(MARK)
        parts = [{"type": "text", "text": first}] if first or not rest else []
        for text in rest:
            parts += [{"type": "image"}, {"type": "text", "text": MARK + text}]
        return message | {"content": parts}

    def unmarked(self, text: str) -> tuple[str, list[int]]:
        """A rendered chat, and which of its placeholders the template wrote: the last before each mark."""
        pieces, real, seen = text.split(MARK), [], 0
        for piece in pieces[:-1]:
            if count := piece.count(self._vision.placeholder):
                seen += count
                real.append(seen - 1)
        return "".join(pieces), real

    def insert(
        self,
        prompt: "EncodedPrompt",
        files: list[ImageFile],
        processor: ImageProcessor,
        limit: int,
        param: str,
    ) -> "EncodedPrompt":
        positions = self._placeholder_positions(prompt, files)
        ids: list[int] = []
        tiles: list[Tile] = []
        done, width = 0, self._vision.tile_tokens
        scan_from, answer_from = prompt.scan_from, prompt.answer_from
        for number, (position, file) in enumerate(zip(positions, files, strict=True), 1):
            try:
                pieces = processor.cut(file)
            except BadImage as bad:
                raise Refusal(
                    f"Image {number}, in `{file.param}`, {bad}.", file.param, "invalid_image"
                ) from None
            own = self._tokenizer.encode(pieces.text, add_special_tokens=False).ids
            ids += prompt.ids[done:position]
            starts = [at for at, token in enumerate(own, len(ids)) if token == self._token][::width]
            tiles += [
                Tile(start=start, end=start + width, digest=digest, pixels=pixels)
                for start, (digest, pixels) in zip(starts, pieces.tiles, strict=True)
            ]
            ids += own
            done = position + 1
            scan_from += (len(own) - 1) * (position < prompt.scan_from)
            answer_from += (len(own) - 1) * (position < prompt.answer_from < INT32_MAX)
            if (needed := len(ids) + len(prompt.ids) - done) > limit:  # before any more are decoded
                raise too_long(limit, f"at least {needed} for its {param} and images alone", param)
        ids += prompt.ids[done:]
        return replace(prompt, ids=ids, scan_from=scan_from, answer_from=answer_from, tiles=tiles)

    def _placeholder_positions(self, prompt: "EncodedPrompt", files: list[ImageFile]) -> list[int]:
        positions = [at for at, token in enumerate(prompt.ids) if token == self._token]
        if prompt.placeholders is not None:
            positions = [positions[index] for index in prompt.placeholders if index < len(positions)]
        if len(positions) != len(files):
            problem = (
                f"The prompt needs one {self._vision.placeholder} for each image. It has"
                if prompt.placeholders is None
                else "The chat template must show each image once. It shows"
            )
            raise Refusal(f"{problem} {len(positions)}, for {len(files)}.", files[0].param)
        return positions
