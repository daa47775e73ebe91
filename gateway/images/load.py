"""Gives a request's images their bytes, which the gateway never looks into.

What goes on the bus is then complete: a request that is sent again, or replayed, has the same images.
"""

import asyncio
import base64
import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from msgspec.structs import replace

from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.images.errors import bad_image
from tokenbus.gateway.images.fetch import Fetcher
from tokenbus.gateway.inbound.attachments import unreadable
from tokenbus.infra.settings import Settings
from tokenbus.schemas.images import ImageFile
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import ChatPrompt, Prompt, images_of

P = TypeVar("P", bound=Prompt)

MAX_IMAGE_BYTES = 32 * 2**20
"""Of all the image files in a request."""
MAX_IMAGES = 2048
"""Over all of a request's prompts."""


class _Allowance:
    def __init__(self) -> None:
        self._left = MAX_IMAGE_BYTES

    def spend(self, param: str, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise bad_image(param, f"brings the request's images to over {MAX_IMAGE_BYTES // 2**20} MiB", 413)


class ImageLoader:
    def __init__(self, settings: Settings, card: ModelCard) -> None:
        self._card = card
        self._most = settings.max_images
        self._fetcher = Fetcher(settings.allowed_media_domains)

    async def load(self, prompt: P) -> P:
        return (await self.load_all([prompt]))[0]

    async def load_all(self, prompts: list[P]) -> list[P]:
        if not any(map(images_of, prompts)):
            return prompts
        if self._card.vision is None or self._most == 0:
            return [self._without_images(prompt) for prompt in prompts]
        for images in map(images_of, prompts):
            if len(images) > self._most:
                problem = f"a prompt may have {self._most} images (--limit-mm-per-prompt), not {len(images)}"
                raise invalid(images[self._most].param, problem)
        files = await self._read_all([image for prompt in prompts for image in images_of(prompt)])
        return [
            replace(prompt, images=[replace(one, url="", **files[one.url]) for one in images])
            if (images := images_of(prompt))
            else prompt
            for prompt in prompts
        ]

    async def _read_all(self, images: Sequence[ImageFile]) -> dict[str, dict[str, Any]]:
        """Each URL is read once, and paid for as often as it is used."""
        if len(images) > MAX_IMAGES:
            raise invalid(images[MAX_IMAGES].param, f"a request may have {MAX_IMAGES} images")
        uses: dict[str, list[ImageFile]] = {}
        for image in images:
            uses.setdefault(image.url, []).append(image)
        read = partial(self._read, _Allowance())
        try:
            async with asyncio.TaskGroup() as tasks:
                reading = {url: tasks.create_task(read(same[0], len(same))) for url, same in uses.items()}
        except ExceptionGroup as errors:  # Before Python 3.11.4, `except*` would wrap what it raises.
            if all(isinstance(error, ApiError) for error in errors.exceptions):
                raise errors.exceptions[0] from None
            raise
        return {url: task.result() for url, task in reading.items()}

    async def _read(self, allowance: _Allowance, image: ImageFile, uses: int) -> dict[str, Any]:
        def spend(size: int) -> None:
            allowance.spend(image.param, size * uses)

        scheme = image.url[:8].partition(":")[0].lower()
        if scheme == "data":
            data = _decode(image)
            spend(len(data))
        elif scheme in ("http", "https"):
            data = await self._fetcher.fetch(image.url, image.param, spend)
        else:
            raise bad_image(
                image.param, "needs a data URL, or one of HTTP. The server's files are never read"
            )
        return {"data": data, "name": f"image {hashlib.sha256(data).hexdigest()[:12]}, {len(data):,} bytes"}

    def _without_images(self, prompt: P) -> P:
        """An image from a tool becomes a note, and any other is refused."""
        images = images_of(prompt)
        if images and isinstance(prompt, ChatPrompt):
            left, messages = iter(images), []
            for message in prompt.messages:
                if isinstance(parts := message["content"], list):
                    own = [next(left) for part in parts if part["type"] == "image"]
                    if message["role"] != "tool":
                        raise self._blind(own[0].param)
                    text = "\n".join(part.get("text", unreadable("image")) for part in parts)
                    message = message | {"content": text}
                messages.append(message)
            return replace(prompt, messages=messages, images=[])
        if images:
            raise self._blind(images[0].param)
        return prompt

    def _blind(self, param: str) -> ApiError:
        why = "--limit-mm-per-prompt allows none" if self._card.vision else "it is a model without vision"
        message = f"`{param}` has an image, and {self._card.name} does not support images: {why}."
        return refusal(message, param=param, code="unsupported_parameter")


def _decode(image: ImageFile) -> bytes:
    """The media type is not read: clients often get it wrong, and the file says what it is."""
    header, _, text = image.url.partition(",")
    if not header.lower().endswith(";base64"):
        raise bad_image(image.param, "has a data URL that does not begin like `data:image/png;base64,`")
    text = "".join(unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        raise bad_image(image.param, "is not valid base64") from None
