"""Downloads images, from allowed hosts only. Waiting for one holds up nothing but its own request."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import aclosing
from functools import cache

import httpx

from tokenbus import __version__
from tokenbus.gateway.images.errors import bad_image

SECONDS = 10.0
MAX_REDIRECTS = 5
MAX_AT_ONCE = 64
_HEADERS = {"user-agent": f"tokenbus/{__version__}", "accept": "image/*", "accept-encoding": "identity"}


class Fetcher:
    def __init__(self, hosts: frozenset[str]) -> None:
        self._hosts = hosts
        self._turns = asyncio.Semaphore(MAX_AT_ONCE)

    async def fetch(self, url: str, param: str, spend: Callable[[int], None]) -> bytes:
        """`spend` is told of bytes as they come, and raises when they are too many."""
        try:
            self._check(httpx.URL(url), param, "is on")
            async with asyncio.timeout(SECONDS), self._turns:
                tls = await asyncio.to_thread(_tls)
                # A client of its own, so that no cookie passes from one caller to another.
                own = httpx.AsyncClient(headers=_HEADERS, verify=tls, timeout=None, trust_env=False)
                async with own:
                    return await self._follow(own, own.build_request("GET", url), param, spend)
        except TimeoutError:
            raise bad_image(param, f"did not arrive within {SECONDS:g} seconds") from None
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
        """On the very URL that is then called, so that no second parser can read another host in it."""
        host = url.raw_host.decode().lower().removesuffix(".")
        if url.scheme not in ("http", "https") or host not in self._hosts:
            place = f"{url.scheme}://{host}"
            problem = f"{verb} `{place:.100}`, which is not in --allowed-media-domains. Send it as a data URL"
            raise bad_image(param, problem)
        if not 0 <= (url.port or 0) <= 65535:
            raise ValueError("no such port")


@cache
def _tls() -> ssl.SSLContext:
    """Reading the certificates takes tens of milliseconds."""
    return httpx.create_ssl_context()
