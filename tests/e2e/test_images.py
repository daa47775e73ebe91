"""The tiny model behind a real server, in every dialect."""

import asyncio
import hashlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from tests.cli.replay.commands import run
from tests.stages.tokenizer.models import Served
from tests.support.image_site import PICTURE, serving_site
from tests.support.images import Reference, base64_of, file_of, picture, png_that_claims, save_tiny, url_of
from tests.support.servers import Server, eventually, own_bus, wait_until

CAT, DOG = picture(0), picture(1, (200, 50))
ASKED = ["Compare", CAT, "with", DOG]
OURS = {"return_token_ids": True, "ignore_eos": True}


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


@pytest.fixture(scope="module")
def seeing(reference, tmp_path_factory):
    log = tmp_path_factory.mktemp("seeing") / "requests"
    flags = ("--model", reference.folder, "--served-model-name", "tiny", "--dtype", "float64")
    more = ("--allowed-media-domains", "127.0.0.1", "--request-log", log, "--log-prompts")
    with Server(*flags, *more, "--num-gpu-blocks-override", 512, env={"OMP_NUM_THREADS": "1"}) as server:
        server.request_log = log
        yield server


def part_of(item):
    if isinstance(item, str) and not item.startswith("http"):
        return {"type": "text", "text": item}
    return {"type": "image_url", "image_url": {"url": item if isinstance(item, str) else url_of(item)}}


def body_of(content, **fields):
    messages = [{"role": "user", "content": [*map(part_of, content)]}]
    return {"model": "tiny", "messages": messages, "max_tokens": 6, "temperature": 0} | OURS | fields


def chat(server, content, **fields):
    response = server.http.post("/v1/chat/completions", json=body_of(content, **fields))
    assert response.status_code == 200, response.text
    return response.json()


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def test_chat_matches_transformers(seeing, reference):
    reply = chat(seeing, ASKED, logprobs=True)
    logprobs = [one["logprob"] for one in reply["choices"][0]["logprobs"]["content"]]
    reference.check(ASKED, tokens_of(reply), logprobs)
    ids = reference.inputs(*ASKED).input_ids[0].tolist()
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert (
        seeing.http.post("/tokenize", json={"messages": body_of(ASKED)["messages"]}).json()["tokens"] == ids
    )
    assert seeing.http.get("/model_info").json()["has_image_understanding"]


def test_generate_takes_image_data_in_each_form(seeing, reference):
    def generate(text, image_data):
        sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
        body = {"text": text, "image_data": image_data, "sampling_params": sampling}
        return seeing.http.post("/generate", json=body).raise_for_status().json()

    one, two = (
        f"user: {text}<end_of_utterance>assistant:" for text in ("<image>", "Compare<image>with<image>")
    )
    reference.check([CAT], generate(one, base64_of(CAT))["output_ids"])
    reference.check(ASKED, generate(two, [url_of(CAT), {"url": url_of(DOG)}])["output_ids"])
    batch = generate([one, "Hi", two], [url_of(DOG), None, [url_of(CAT), url_of(DOG)]])
    reference.check([DOG], batch[0]["output_ids"])
    reference.check(ASKED, batch[2]["output_ids"])
    for reply in generate([one, one], url_of(DOG)):
        assert reply["output_ids"] == batch[0]["output_ids"]


def test_the_agents_apis_give_what_chat_gives_for_users_and_tools_images(seeing):
    call = {"id": "t", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [part_of("Compare"), part_of(CAT)]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "t", "content": [part_of(DOG), part_of("Here")]},
    ]
    wanted = chat(seeing, [], messages=messages, ignore_eos=False)
    wanted = (wanted["usage"]["prompt_tokens"], tokens_of(wanted))
    ours = {"extra_body": {"return_token_ids": True, "temperature": 0}, "model": "tiny"}

    def block(image):
        source = {"type": "base64", "media_type": "image/png", "data": base64_of(image)}
        return {"type": "image", "source": source}

    result = {"type": "tool_result", "tool_use_id": "t", "content": [block(DOG), part_of("Here")]}
    messages = [
        {"role": "user", "content": [part_of("Compare"), block(CAT)]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "look", "input": {}}]},
        {"role": "user", "content": [result]},
    ]
    with anthropic.Anthropic(base_url=seeing.url, api_key="none", max_retries=0) as client:
        counted = client.messages.count_tokens(model="tiny", messages=messages).input_tokens
        assert (counted, client.messages.create(messages=messages, max_tokens=6, **ours).token_ids) == wanted

    cat, dog = ({"type": "input_image", "image_url": url_of(image)} for image in (CAT, DOG))
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Compare"}, cat]},
        {"type": "function_call", "call_id": "t", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "t",
            "output": [dog, {"type": "input_text", "text": "Here"}],
        },
    ]
    responses = seeing.client.responses
    first = responses.create(input=items, max_output_tokens=6, **ours)
    assert (first.usage.input_tokens, first.token_ids) == wanted
    second = responses.create(input="And?", previous_response_id=first.id, max_output_tokens=1, **ours)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 16


def test_a_budget_closes_thinking_after_an_image(seeing, served):
    messages = [*body_of(ASKED)["messages"], {"role": "assistant", "content": "<think>"}]
    reply = chat(seeing, [], messages=messages, continue_final_message=True, thinking_token_budget=3)
    assert tokens_of(reply).index(*served.card.markers.end) == 3


def test_bad_images_disturb_nothing_and_nor_does_a_slow_download(seeing, reference, site):
    pids = seeing.pids()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(chat, seeing, [f"{site.url}/slow"])
        wait_until(lambda: site.seen)
        for data in (file_of(CAT)[:200], png_that_claims(50_000, 50_000), b"<svg/>"):
            response = seeing.http.post("/v1/chat/completions", json=body_of([CAT, data], stream=True))
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (400, "invalid_image")
            assert error["param"] == "messages[0].content" and error["message"].startswith("Image 2")
        assert not slow.done()
        site.go_on.set()
        reference.check([PICTURE], tokens_of(slow.result()))
    assert seeing.pids() == pids


def test_evidence_names_an_image_and_it_can_be_generated_again(seeing):
    name, data = chat(seeing, ["What is", DOG])["id"], file_of(DOG)
    at = ("--data-dir", seeing.data_dir)
    line = wait_until(lambda: [one for one in seeing.request_log.read_text().splitlines() if name in one])
    page = seeing.http.get("/ui/api/request", params={"id": name}).raise_for_status().text
    for shown in (line[0], page, run("trace", name, *at).stdout):
        assert f"image {hashlib.sha256(data).hexdigest()[:12]}, {len(data):,} bytes" in shown
        assert base64_of(data)[40:80] not in shown
    assert base64_of(data)[40:80] not in run("trace", name, "--json", *at).stdout
    done = run("replay", name, "--regenerate", *at)
    assert done.returncode == 0 and "It ran again" in done.stdout, done.stdout + done.stderr


def test_a_request_survives_its_executor_and_then_leaves_no_tiles(seeing, reference):
    tokens, victim = [], seeing.pids()["executor"]
    with seeing.http.stream(
        "POST", "/v1/chat/completions", json=body_of(ASKED, max_tokens=600, stream=True)
    ) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                tokens += (chunk := json.loads(line[6:]))["choices"][0].get("token_ids") or []
                if tokens and victim:
                    victim = os.kill(victim, signal.SIGKILL)
    assert len(tokens) == 600
    reference.check(ASKED, tokens)
    shown = run("trace", chunk["id"], "--json", "--data-dir", seeing.data_dir).stdout
    assert len({token["attempt"] for token in json.loads(shown)["samples"][0]["tokens"]}) == 2

    async def store_empties():
        async with own_bus(seeing.nats_url, model="tiny") as bus:

            async def only_descriptions_are_left():
                state = (await bus.link.js.stream_info(f"OBJ_{bus.streams.objects}")).state
                return 0 < state.bytes < 100_000

            await eventually(only_descriptions_are_left)

    asyncio.run(store_empties())
