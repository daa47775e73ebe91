"""Documents and images in a prompt, alike in every API.

A document becomes text. An image's URL is replaced by its bytes, which the gateway never looks into. What
goes on the bus is then complete: a request that is sent again, or replayed, has the same images.
"""

import asyncio
import base64
import hashlib
import ssl
from base64 import b64decode
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import unquote

import httpx
from msgspec.structs import replace

from tokenbus import __version__
from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import TaskGroup
from tokenbus.schemas.images import ImageFile
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import ChatPrompt, Prompt, images_of

DOCUMENT_END = "</document>"

FETCH_TIMEOUT = 10.0
MAX_REDIRECTS = 5
MAX_FETCHES = 64
_HEADERS = {"user-agent": f"tokenbus/{__version__}", "accept": "image/*", "accept-encoding": "identity"}

P = TypeVar("P", bound=Prompt)

MAX_IMAGE_BYTES = 32 * 2**20
"""The limit on all the image files of a request together."""
MAX_IMAGES = 2048
"""The limit on images, over all of a request's prompts."""


def document_start(**about: str | None) -> str:
    """The opening tag, and a line for each thing that is known of the document, such as its title."""
    return "\n".join(["<document>", *(f"{name}: {value}" for name, value in about.items() if value)])


def file_text(data: str | None) -> str | None:
    """The text of a file in base64, bare or in a data URL. None if the file is anything but text.

    The bytes decide, since clients give source code and tables all kinds of media types.
    """
    if data is None:
        return None
    try:
        content = b64decode("".join(data.rpartition(";base64,")[2].split()), validate=True)
        text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except ValueError:
        return None
    return None if text.startswith("%PDF-") or "\0" in text else text


def file_document(data: str | None, filename: str | None) -> str | None:
    text = file_text(data)
    return None if text is None else "\n".join([document_start(title=filename), text, DOCUMENT_END])


def unreadable(kind: str) -> str:
    """A note in place of a tool's result that the model cannot read. A refusal would recur on every turn."""
    return f"[The tool returned content of type {kind}, which this model cannot read.]"


def bad_image(param: str, problem: str, status: int = 400) -> ApiError:
    return refusal(f"An image in `{param}` {problem}.", status=status, param=param, code="invalid_image")


class Fetcher:
    """Downloads images, from allowed hosts only. A download holds up nothing but its own request."""

    def __init__(self, hosts: frozenset[str]) -> None:
        self._hosts = hosts
        self._slots = asyncio.Semaphore(MAX_FETCHES)

    async def fetch(self, url: str, param: str, spend: Callable[[int], None]) -> bytes:
        """`spend` is told of bytes as they come, and raises when they are too many."""
        try:
            self._check(httpx.URL(url), param, "is on")
            async with asyncio.timeout(FETCH_TIMEOUT), self._slots:
                tls = await asyncio.to_thread(_tls)
                # A client of its own, so that no cookie passes from one caller to another.
                own = httpx.AsyncClient(headers=_HEADERS, verify=tls, timeout=None, trust_env=False)
                async with own:
                    return await self._follow(own, own.build_request("GET", url), param, spend)
        except TimeoutError:
            raise bad_image(param, f"did not arrive within {FETCH_TIMEOUT:g} seconds") from None
        except (httpx.InvalidURL, ValueError):
            raise bad_image(param, "has a URL that is not valid") from None
        except (httpx.HTTPError, OSError) as error:
            raise bad_image(param, f"cannot be fetched ({type(error).__name__})") from None

    async def _follow(
        self, client: httpx.AsyncClient, call: httpx.Request, param: str, spend: Callable[[int], None]
    ) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with aclosing(await client.send(call, stream=True)) as response:
                if response.next_request is not None:
                    call = response.next_request
                    self._check(call.url, param, "redirects to")
                    continue
                if response.status_code != 200:
                    raise bad_image(param, f"cannot be fetched (HTTP {response.status_code})")
                chunks = []
                async for chunk in response.aiter_raw():  # Raw, as compressed bytes could be any number.
                    spend(len(chunk))
                    chunks.append(chunk)
                return b"".join(chunks)
        raise bad_image(param, f"redirects more than {MAX_REDIRECTS} times")

    def _check(self, url: httpx.URL, param: str, verb: str) -> None:
        """Checks the very URL object that is then called, so that no second parser can read another host in
        it.
        """
        host = url.raw_host.decode().lower().removesuffix(".")
        if url.scheme not in ("http", "https") or host not in self._hosts:
            origin = f"{url.scheme}://{host}"
            problem = (
                f"{verb} `{origin:.100}`, which is not in --allowed-media-domains. Send it as a data URL"
            )
            raise bad_image(param, problem)
        if not 0 <= (url.port or 0) <= 65535:
            raise ValueError("no such port")


@cache
def _tls() -> ssl.SSLContext:
    """Cached, because reading the certificates takes tens of milliseconds."""
    return httpx.create_ssl_context()


class _ByteBudget:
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
        read = partial(self._read, _ByteBudget())
        try:
            async with TaskGroup() as tasks:
                reading = {url: tasks.create_task(read(same[0], len(same))) for url, same in uses.items()}
        except ExceptionGroup as errors:  # Before Python 3.11.4, `except*` would wrap what it raises.
            if all(isinstance(error, ApiError) for error in errors.exceptions):
                raise errors.exceptions[0] from None
            raise
        return {url: task.result() for url, task in reading.items()}

    async def _read(self, budget: _ByteBudget, image: ImageFile, uses: int) -> dict[str, Any]:
        def spend(size: int) -> None:
            budget.spend(image.param, size * uses)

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
                        raise self._no_vision(own[0].param)
                    text = "\n".join(part.get("text", unreadable("image")) for part in parts)
                    message = message | {"content": text}
                messages.append(message)
            return replace(prompt, messages=messages, images=[])
        if images:
            raise self._no_vision(images[0].param)
        return prompt

    def _no_vision(self, param: str) -> ApiError:
        why = "--limit-mm-per-prompt allows none" if self._card.vision else "it is served without vision"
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
