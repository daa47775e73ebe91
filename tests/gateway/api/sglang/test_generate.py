"""/generate, against the same model in transformers."""

import json
import re
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.gateway.api.sglang.native import (
    BLOCK,
    CONTEXT,
    ENDLESS,
    EOS,
    GREEDY,
    SLOTS,
    STORY,
    body_of,
    generate,
    last_of,
    streaming,
)
from tests.gateway.calls import wait_until_idle
from tests.support.servers import wait_until

SAMPLED = GREEDY | {"temperature": 1}


def outputs(replies):
    return [reply["output_ids"] for reply in replies]


def meta(replies, name):
    return [reply["meta_info"][name] for reply in replies]


def only(tiny, letter):
    return {"logit_bias": {str(tiny.ids(letter)[-1]): 100}}


def no_thinking(tiny):
    """A grammar lets a model think first."""
    return {"logit_bias": {str(tiny.ids("<think>")[-1]): -100}}


def test_text_and_ids_give_the_references_tokens(tiny):
    ids = tiny.ids("Hello")
    by_text, by_ids = generate(tiny, "Hello", return_prompt_token_ids=True), generate(tiny, ids, rid="mine")
    assert by_text["prompt_token_ids"] == ids
    assert by_text["output_ids"] == by_ids["output_ids"] == tiny.greedy(ids)
    assert by_text["text"] == tiny.tokenizer.decode(by_text["output_ids"])
    assert (
        by_ids["meta_info"].items()
        >= {
            "id": "mine",
            "finish_reason": {"type": "length", "length": 12},
            "prompt_tokens": 6,
            "completion_tokens": 12,
            "reasoning_tokens": 0,
            "cached_tokens": 0,
            "num_retractions": 0,
        }.items()
    )


def test_its_times_are_in_order_and_add_up(tiny):
    before = time.time()
    info = generate(tiny, "Hello")["meta_info"]
    names = ("request_received_ts", "api_server_dispatch_finish_ts", "forward_entry_time")
    names += ("prefill_finished_time", "response_sent_to_client_ts", "request_finished_ts")
    times = [before, *(info[name] for name in names), time.time()]
    assert times == sorted(times)
    assert info["queue_time"] == pytest.approx(times[3] - times[2], abs=1e-5)
    assert info["e2e_latency"] == pytest.approx(times[6] - times[1], abs=1e-5)


def test_the_defaults_are_sglangs(tiny):
    seeded = {"sampling_seed": 1, "ignore_eos": True}
    plain = generate(
        tiny,
        "Hello",
        seeded | {"top_p": None, "stop": None, "stop_regex": None},
        lora_path=None,
        session_params={},
    )
    spelled = seeded | {"max_new_tokens": 128, "temperature": 1, "top_k": -1, "top_p": 1}
    assert plain["output_ids"] == generate(tiny, "Hello", spelled)["output_ids"]
    assert len(plain["output_ids"]) == 128
    assert len(generate(tiny, "Hello", GREEDY | {"max_new_tokens": 0})["output_ids"]) == 0


def test_a_null_limit_is_the_rest_of_the_context(tiny):
    sampling = GREEDY | {"max_new_tokens": None, "min_new_tokens": CONTEXT}
    response = tiny.http.post("/generate", json=body_of("Hello", sampling))
    assert f"only {CONTEXT - 6} tokens" in response.json()["error"]["message"]


def test_a_batch_is_ordered_by_prompt_and_then_by_sample(tiny):
    seeds = [SAMPLED | {"n": 2, "sampling_seed": seed} for seed in (1, 2)]
    batch = generate(tiny, ["One", "Two"], seeds, rid="r")
    alone = [*generate(tiny, "One", seeds[0]), *generate(tiny, "Two", seeds[1])]
    assert outputs(batch) == outputs(alone)
    assert len(set(map(tuple, outputs(batch)))) == 4
    assert meta(batch, "id") == ["r_0", "r_1", "r_2", "r_3"]
    assert meta(generate(tiny, ["One", "Two"], seeds, rid=["a", "b"]), "id") == ["a_0", "a_1", "b_0", "b_1"]
    assert meta(generate(tiny, [[1, 2]], rid=["a"]), "id") == ["a"]


def test_an_unseeded_batch_samples_a_repeated_prompt_afresh(tiny):
    first, second = outputs(generate(tiny, ["Same", "Same"], SAMPLED))
    assert first != second
    choices = tiny.client.completions.create(
        model="tiny", prompt=["Same", "Same"], extra_body={"ignore_eos": True, "return_token_ids": True}
    ).choices
    assert choices[0].token_ids != choices[1].token_ids


def test_each_prompt_has_its_own_options_in_one_request(tiny):
    options = [
        GREEDY | {"max_new_tokens": 3},
        GREEDY | only(tiny, "x") | {"stop": "xxx", "no_stop_trim": True},
        no_thinking(tiny) | {"regex": "[ab]{4}"},
        no_thinking(tiny) | {"regex": "[cd]{2}"},
        GREEDY | {"ignore_eos": False, "logit_bias": {str(EOS): 100}, "min_new_tokens": 2},
    ]
    replies = generate(tiny, ["Hi"] * 5, options, priority=[0, 3, -1, None, 0])
    assert len({name.partition("_")[0] for name in meta(replies, "id")}) == 1
    assert replies[0]["output_ids"] == tiny.greedy(tiny.ids("Hi"), 3)
    assert re.fullmatch("xxx [ab]{4} [cd]{2}", " ".join(reply["text"] for reply in replies[1:4]))
    assert replies[4]["output_ids"] == [*tiny.greedy(tiny.ids("Hi"), 2), EOS]
    reasons = meta(replies, "finish_reason")
    assert (reasons[1], reasons[4]) == ({"type": "stop", "matched": "xxx"}, {"type": "stop", "matched": EOS})


def test_the_prompt_of_several_samples_is_prefilled_once(tiny):
    before = wait_until_idle(tiny)
    replies = generate(tiny, STORY, SAMPLED | {"n": 8}, cache_salt=secrets.token_hex())
    shared = len(tiny.ids(STORY)) // BLOCK * BLOCK
    assert meta(replies, "cached_tokens") == [0] + [shared] * 7
    assert wait_until_idle(tiny)["prefix_cache_hits_total"] - before["prefix_cache_hits_total"] == 7 * shared


def test_only_prompts_with_one_salt_share_the_cache(tiny):
    text = secrets.token_hex(2 * BLOCK)
    generate(tiny, text, cache_salt="a")
    replies = generate(tiny, [text] * 4, cache_salt=["b", "a", None, "a"], extra_key=[None, None, None, "k"])
    assert meta(replies, "cached_tokens") == [0, 4 * BLOCK, 0, 0]
    assert outputs(replies) == outputs(replies[:1]) * 4


@pytest.mark.parametrize("start", [0, 2 * BLOCK + 3])
def test_every_kind_of_logprob_is_the_references(tiny, start):
    ids, chosen = tiny.ids(STORY), [7, 200]
    generate(tiny, ids)  # The cache must not hide a position.
    reply = generate(
        tiny, ids, return_logprob=True, logprob_start_len=start, top_logprobs_num=3, token_ids_logprob=chosen
    )
    info, whole = reply["meta_info"], ids + reply["output_ids"]
    table = tiny.logprobs(whole)

    def triples(position, tokens):
        return [[pytest.approx(float(table[position - 1, token]), abs=1e-4), token, None] for token in tokens]

    unscored = [[None, ids[start], None]], [None]
    for side, positions, (first, nothing) in (
        ("input", range(start + 1, len(ids)), unscored),
        ("output", range(len(ids), len(whole)), ([], [])),
    ):
        assert info[f"{side}_token_logprobs"] == first + [triples(at, [whole[at]])[0] for at in positions]
        top = [triples(at, table[at - 1].topk(3).indices.tolist()) for at in positions]
        assert info[f"{side}_top_logprobs"] == nothing + top
        assert info[f"{side}_token_ids_logprobs"] == nothing + [triples(at, chosen) for at in positions]


def test_logprobs_are_asked_for_by_prompt(tiny):
    none, late, early, beyond = meta_infos = [
        reply["meta_info"]
        for reply in generate(
            tiny,
            ["abcd"] * 4,
            GREEDY | only(tiny, "x") | {"max_new_tokens": 1},
            return_logprob=[False, True, True, True],
            logprob_start_len=[0, 3, 1, 99],
            top_logprobs_num=[1, 0, 2, 0],
            token_ids_logprob=[None, [5], None, []],
            return_text_in_logprobs=True,
        )
    ]
    assert not [name for name in none if "logprob" in name]
    texts = [[text for _, _, text in info["input_token_logprobs"]] for info in meta_infos[1:]]
    assert texts == [["c", "d"], ["a", "b", "c", "d"], []]
    assert ("output_top_logprobs" in late, len(early["output_top_logprobs"][0])) == (False, 2)
    assert (late["output_token_ids_logprobs"][0][0][1], beyond["output_token_logprobs"][0][2]) == (5, "x")


def test_the_three_grammars(tiny):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
    grammars = [
        {"temperature": 0, "json_schema": json.dumps(schema | {"required": ["ok"]})},
        {"regex": r"\d{3}-[a-c]"},
        {"ebnf": 'root ::= ("yes" | "no") "!"'},
    ]
    grammars = [no_thinking(tiny) | grammar for grammar in grammars]
    as_json, matched, derived = (reply["text"] for reply in generate(tiny, ["Say:"] * 3, grammars))
    assert json.loads(as_json) in ({"ok": True}, {"ok": False})
    assert re.fullmatch(r"\d{3}-[a-c]", matched)
    assert derived in ("yes!", "no!")


def test_a_thinking_budget_by_prompt_or_for_all(tiny):
    sampling = GREEDY | only(tiny, "x") | {"max_new_tokens": 6}
    budgets = [sampling | {"custom_params": {"thinking_budget": budget}} for budget in (0, 3, -1)]
    replies = [
        *generate(tiny, ["<think>"] * 3, budgets),
        generate(tiny, "<think>", sampling, max_thinking_tokens=2),
    ]
    assert [reply["text"] for reply in replies] == [
        "</think>xxxxx",
        "xxx</think>xx",
        "xxxxxx",
        "xx</think>xxx",
    ]
    assert meta(replies, "reasoning_tokens") == [1, 4, 6, 3]
    assert meta(replies, "reasoning_end") == ["budget", "budget", None, "budget"]


@pytest.mark.parametrize("spaces", [True, False])
def test_special_tokens_are_kept_on_request_as_the_tokenizer_decodes_them(tiny, spaces):
    sampling = GREEDY | {"max_new_tokens": 2, "logit_bias": {str(EOS): 100}}
    kept = sampling | {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
    assert [reply["text"] for reply in generate(tiny, ["a", "a"], [sampling, kept])] == ["", "</s></s>"]


def test_a_higher_priority_preempts_and_the_preempted_loses_nothing(tiny):
    with ExitStack() as stack:
        running = []
        for number in range(SLOTS):
            running.append(stack.enter_context(streaming(tiny, f"Low {number}", rid=f"low-{number}")))
            next(running[-1])
        urgent = generate(tiny, "Urgent", priority=1)  # It would wait for minutes.
        victim = next(data for _, data in running[-1] if data["meta_info"]["num_retractions"])
    assert urgent["output_ids"] == tiny.greedy(tiny.ids("Urgent"))
    wait_until_idle(tiny)
    again = generate(tiny, f"Low {SLOTS - 1}", GREEDY | {"max_new_tokens": len(victim["output_ids"])})
    assert victim["output_ids"] == again["output_ids"]


def test_prompts_with_one_routing_key_are_run_together(tiny):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for number in range(SLOTS):
            next(stack.enter_context(streaming(tiny, "Hold", rid=f"hold-{number}")))
        batch = pool.submit(generate, tiny, ["Hi"] * 4, routing_key=["a", "b", "a", "b"])
        wait_until(lambda: tiny.metrics(stage="executor", table="samples")["table_size"] == SLOTS + 4)
        tiny.http.post("/abort_request", json={"rid": "hold-0"}).raise_for_status()
        starts = meta(batch.result(), "forward_entry_time")
    assert sorted(range(4), key=starts.__getitem__) == [0, 2, 1, 3]
    wait_until_idle(tiny)


def test_one_choice_is_aborted_by_its_name(tiny):
    with streaming(tiny, "Hi", ENDLESS | {"n": 2}, rid="pair") as events:
        next(events)
        tiny.http.post("/abort_request", json={"rid": "pair_1"}).raise_for_status()
        aborted = next(data for _, data in events if data["meta_info"]["finish_reason"])
        assert (aborted["index"], aborted["meta_info"]["finish_reason"]["type"]) == (1, "abort")
        assert next(events)[1]["meta_info"]["finish_reason"] is None
        tiny.http.post("/abort_request", json={"rid": "pair"}).raise_for_status()
        assert last_of(events)["meta_info"]["id"] == "pair_0"


def test_a_batch_with_thousands_of_names_turns_nobody_away(tiny):
    refused_later = body_of([[1]] * 31 + [[10**6]], {"n": 128}, rid="many")
    with ThreadPoolExecutor() as pool:
        large = pool.submit(tiny.http.post, "/generate", json=refused_later)
        statuses = set()
        while not large.done() or not statuses:
            statuses.add(tiny.http.post("/tokenize", json={"prompt": "Hi"}).status_code)
    assert (statuses, large.result().status_code) == ({200}, 400)
