"""How the gateway comes by an image's bytes, and when it lets a request in."""

import asyncio
import base64

import pytest
from msgspec.structs import replace

from tests.gateway.stand import state_for
from tests.stages.tokenizer.models import Served
from tests.support.image_site import PICTURE, serving_site
from tests.support.images import Reference, base64_of, file_of, picture, save_tiny, url_of
from tests.support.servers import eventually
from tokenbus.gateway import multimodal
from tokenbus.gateway.api.anthropic.protocol import Conversation
from tokenbus.gateway.api.common import normalize
from tokenbus.gateway.api.sglang.protocol import with_images
from tokenbus.gateway.dispatch.admission import STORE_SHARE, ImageBackpressure
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.http.json_body import parse
from tokenbus.gateway.multimodal import ImageLoader, unreadable
from tokenbus.infra.settings import Settings
from tokenbus.schemas.images import ImageFile
from tokenbus.schemas.requests import GenerateOptions, Terms, TextPrompt

pytestmark = pytest.mark.anyio
DATA = file_of(PICTURE)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(save_tiny(tmp_path_factory.mktemp("idefics3")))


@pytest.fixture(scope="module")
def served(reference):
    return Served(reference.folder)


@pytest.fixture
def site():
    with serving_site() as one:
        yield one


def prompt_with(*urls):
    return TextPrompt(text="", images=[ImageFile(param="here", url=url) for url in urls])


@pytest.fixture
def load(served):
    async def bytes_of(*urls, **flags):
        loader = ImageLoader(Settings(**{"allowed_media_domains": {"127.0.0.1"}} | flags), served.card)
        return [image.data for image in (await loader.load(prompt_with(*urls))).images]

    return bytes_of


async def refusal_of(loading):
    with pytest.raises(ApiError) as raised:
        await loading
    return f"{raised.value.failure.status} {raised.value.failure.message}"


async def test_base64_may_be_wrapped_unpadded_or_url_safe(load):
    texts = (base64.encodebytes(DATA), base64.urlsafe_b64encode(DATA).rstrip(b"="))
    assert await load(*(f"DATA:image/jpeg;charset=x;base64,{text.decode()}" for text in texts)) == [DATA] * 2


async def test_what_is_no_image_url_is_refused(load, tmp_path):
    (path := tmp_path / "own.png").write_bytes(DATA)
    for url, words in [
        ("data:image/png;base64,é!", "not valid base64"),
        ("data:image/png,abc", "does not begin like"),
        (path.as_uri(), "files are never read"),
        (str(path), "files are never read"),
        ("", "needs a data URL"),
        ("http://[", "URL"),
    ]:
        assert words in await refusal_of(load(url))


async def test_it_fetches_each_url_once_and_follows_redirects(load, site):
    urls = [f"{site.url}/moved", url_of(picture(0)), f"{site.url}/moved"]
    assert await load(*urls) == [DATA, file_of(picture(0)), DATA]
    assert site.seen == ["/moved", "/picture"]


async def test_a_host_that_is_not_listed_is_never_called(load, site):
    other = f"localhost:{site.server_port}/picture"
    for loading in (
        load(f"{site.url}/picture", allowed_media_domains=frozenset()),
        load(f"http://{other}"),
        load(f"http://127.0.0.1@{other}"),
    ):
        assert "not in --allowed-media-domains" in await refusal_of(loading)
    assert "redirects to `http://localhost`" in await refusal_of(load(f"{site.url}/away"))
    assert site.seen == ["/away"]


async def test_a_download_has_limits(load, site, monkeypatch):
    assert "HTTP 404" in await refusal_of(load(f"{site.url}/nothing"))
    assert "more than 5 times" in await refusal_of(load(f"{site.url}/circle"))
    assert (await refusal_of(load(f"{site.url}/huge"))).startswith("413 ")
    monkeypatch.setattr(multimodal, "FETCH_TIMEOUT", 0.1)
    assert "within 0.1 seconds" in await refusal_of(load(f"{site.url}/slow"))


async def test_count_and_bytes_are_limited(load, site):
    urls = [f"{site.url}/picture"] * 3
    assert "may have 2 images" in await refusal_of(load(*urls, limit_mm_per_prompt={"image": 2}))
    assert "allows none" in await refusal_of(load(*urls, limit_mm_per_prompt={"image": 0}))
    assert site.seen == []
    assert "over 32 MiB" in await refusal_of(load(*[url_of(bytes(2 * 2**20))] * 17))


async def test_an_image_for_a_whole_batch_is_held_once_and_paid_for_each_time(served):
    loader, texts = ImageLoader(Settings(), served.card), [TextPrompt(text="")] * 2000
    prompts = with_images(texts, base64_of(bytes(20_000)), batch=True)
    assert prompts[0].images[0].url is prompts[-1].images[0].url
    assert "over 32 MiB" in await refusal_of(loader.load_all(prompts))
    assert "2048 images" in await refusal_of(loader.load_all(prompts * 2))


async def test_a_model_without_vision_gets_a_note_for_a_tools_image_and_refuses_others(served):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    call = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "a"}, image]}
    loader = ImageLoader(Settings(), replace(served.card, vision=None))

    def prompt(*blocks):
        messages = [{"role": "assistant", "content": [call]}, {"role": "user", "content": blocks}]
        return parse({"messages": messages}, Conversation).prompt({})

    loaded = await loader.load(prompt(result))
    assert (loaded.messages[-1]["content"], loaded.images) == (f"a\n{unreadable('image')}", [])
    refusal = await refusal_of(loader.load(prompt(result, image)))
    assert refusal.startswith("400 `messages[1].content[1]` has an image") and "without vision" in refusal


async def test_requests_wait_in_line_for_room_in_the_object_store(served):
    def request_with(images):
        terms = [Terms(seed=0, options=GenerateOptions())]
        return normalize.request_on_terms("route", [prompt_with(*[""] * images)], terms, n=1)

    room = ImageBackpressure(vision := served.card.vision, lambda: 2)
    room.store_bytes = int(2 * 3.5 * vision.most_tiles * vision.tile_bytes / STORE_SHARE)
    *requests, plain = map(request_with, (2, 9, 1, 1, 0))
    first, large, gone, small = states = [*map(state_for, requests)]
    entering = [asyncio.create_task(room.enter(*pair)) for pair in zip(states, requests, strict=True)]
    await eventually(lambda: entering[0].done() and room.waiting == 3)
    await room.enter(state_for(plain), plain)
    gone.hang_up()
    await refusal_of(entering[2])
    room.leave(gone)
    room.leave(first)
    await entering[1]
    assert room.waiting == 1
    room.leave(large)
    await entering[3]
    room.leave(small)
