import msgspec
import pytest

from tests.stages.tokenizer import models as m
from tests.stages.tokenizer.models import RID, chat
from tokenbus.schemas.ids import sample_seed
from tokenbus.schemas.params import INT32_MAX, LogprobParams, SamplingParams
from tokenbus.schemas.requests import GenerateOptions, OutputFormat, TextPrompt, TokenizeReqInput, TokenPrompt
from tokenbus.stages.model.thinking_markers import CLOSING_SENTENCE

HELLO = TextPrompt(text="Hello")


def ids(count):
    return TokenPrompt(token_ids=[11977] * count)


def test_each_prompt_is_a_job_with_its_samples(smol):
    verdict, *jobs = smol.handle(HELLO, ids(2), n=2, return_prompts=True)
    assert [(info.num_tokens, info.text) for info in verdict.prompts] == [(1, "Hello"), (2, " apple apple")]
    assert [job.input_ids for job in jobs] == [info.token_ids for info in verdict.prompts]
    assert [job.rid for job in jobs] == [RID + "0000", RID + "0002"]
    assert [(sample.rid[-1], sample.seed) for job in jobs for sample in job.samples] == [
        (str(index), sample_seed(7, index % 2)) for index in range(4)
    ]


@pytest.mark.parametrize("wrong", [49152, -1])
def test_every_id_is_checked_and_one_bad_prompt_refuses_all(smol, wrong):
    assert smol.refusal(HELLO, TokenPrompt(token_ids=[5, wrong])).param == "prompt"
    assert smol.refusal(HELLO, logit_bias=[(wrong, 1.0)]).param == "logit_bias"
    assert smol.refusal(HELLO, stop_token_ids=[wrong]).param == "stop_token_ids"
    assert smol.refusal(HELLO, logprobs=LogprobParams(token_ids=[wrong])).param == "token_ids_logprob"


@pytest.mark.parametrize("prompt", [TextPrompt(text=""), TextPrompt(text="\x04"), ids(0)])
def test_a_prompt_of_no_tokens_is_refused(smol, prompt):
    assert "empty" in smol.refusal(prompt).message


@pytest.mark.parametrize(
    ("prompt", "max_tokens"),
    [(ids(8193), 0), (ids(8192), None), (ids(8000), 193), (chat(" apple" * 9000), 1), (ids(2), 8191)],
)
def test_what_does_not_fit_the_context_is_refused(smol, prompt, max_tokens):
    failure = smol.refusal(prompt, max_tokens=max_tokens)
    assert failure.code == "context_length_exceeded"
    assert "maximum context length is 8192" in failure.message


def test_the_context_can_be_filled_exactly(smol):
    assert smol.job(ids(8192), max_tokens=0).stop.max_tokens == 0
    assert smol.job(ids(8000)).stop.max_tokens == 192
    assert smol.job(ids(8000), max_tokens=2**62).stop.max_tokens == 192
    assert smol.refusal(ids(8000), min_tokens=193).param == "min_tokens"


def test_a_huge_text_is_refused_from_its_start_but_a_long_one_that_fits_is_whole(smol):
    assert "more than 8192" in smol.refusal(TextPrompt(text=" apple" * 5_000_000)).message
    sparse = " internationalization" * 4000
    assert smol.job(TextPrompt(text=sparse)).input_ids == smol.ids(sparse)


def test_tokenize_counts_past_the_context(smol):
    request = TokenizeReqInput(rid=RID, route="route", prompt=TextPrompt(text=" apple" * 9000))
    (verdict,) = smol.stage.handle(request)
    assert verdict.prompts[0].token_ids == [11977] * 9000


def test_a_request_that_breaks_the_stage_fails_alone(smol):
    (verdict,) = smol.handle(chat("Hi", tools=[{"function": {}}], tool_choice="required"))
    assert verdict.failure.status == 500
    assert smol.job(HELLO).input_ids == smol.ids("Hello")


def test_sampling_defaults_come_from_the_model(small):
    served = small(generation={"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1})
    defaults = SamplingParams(temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.1)
    assert served.job(HELLO).sampling == defaults
    changed = served.job(HELLO, temperature=0.0, top_k=-1).sampling
    assert changed == msgspec.structs.replace(defaults, temperature=0.0, top_k=0)


def test_a_model_that_does_not_sample_is_greedy_unless_asked(small):
    served = small(generation={"do_sample": False, "temperature": 0.7})
    assert served.job(HELLO).sampling.temperature == 0
    assert served.job(HELLO, temperature=0.5).sampling.temperature == 0.5


def test_ignore_eos_keeps_the_callers_stop_ids(smol):
    assert smol.job(HELLO).stop.eos_token_ids == [2]
    stop = smol.job(HELLO, ignore_eos=True, stop_token_ids=[9]).stop
    assert (stop.eos_token_ids, stop.token_ids) == ([], [9])


@pytest.mark.parametrize(
    ("options", "budget"),
    [
        ({}, 50),
        ({"thinking_budget": 0}, 0),
        ({"thinking_budget": -1}, INT32_MAX),
        ({"thinking_budget": 2**40}, INT32_MAX),
        ({"reasoning_effort": "low"}, 7),
        ({"reasoning_effort": "high"}, INT32_MAX),
        ({"reasoning_effort": "none"}, 0),
        ({"reasoning_effort": "low", "thinking_budget": 9}, 9),
    ],
)
def test_budget_is_the_explicit_one_then_the_effort_then_the_default(small, options, budget):
    served = small(m.QWEN3, thinking_token_budget=50, reasoning_effort_budgets={"low": 7, "high": -1})
    assert served.job(chat("Hi"), **options).thinking.budget == budget


def test_bad_budgets_are_refused(smol, small):
    assert smol.refusal(HELLO, thinking_budget=-2).param == "thinking_token_budget"
    assert "medium" in smol.refusal(HELLO, reasoning_effort="plenty").message
    plain = small()
    assert plain.refusal(HELLO, thinking_budget=1).param == "thinking_token_budget"


@pytest.mark.parametrize(
    "options",
    [
        {"reasoning_effort": "medium"},
        {"reasoning_effort": "none"},
        {"enable_thinking": True},
        {"thinking_budget": 0},
        {"thinking_budget": -1},
    ],
)
def test_what_sets_no_number_of_tokens_asks_nothing_of_a_model_that_does_not_reason(small, options):
    assert small().job(HELLO, **options).thinking is None


def test_thinking_is_switched_on_where_the_template_has_it_off(small):
    served = small("{{ messages[0].content }}{{ '<think>' if thinking else '</think>' }}")
    assert served.rendered(chat("Hi")).endswith("Hi</think>")
    assert served.rendered(chat("Hi"), enable_thinking=True).endswith("Hi<think>")


def test_effort_none_turns_thinking_off_unless_a_budget_is_given(small):
    served = small(m.QWEN3)
    assert served.rendered(chat("Hi"), reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    assert served.rendered(chat("Hi"), reasoning_effort="none", thinking_budget=5).endswith("assistant\n")


def test_min_answer_tokens_leaves_room_for_the_phrase_and_the_answer(smol, small):
    def close_at(served, **options):
        return served.job(TokenPrompt(token_ids=[5] * 10), max_tokens=20, **options).thinking.close_at

    assert close_at(smol) == INT32_MAX
    assert close_at(smol, min_answer_tokens=4) == 10 + 20 - 4 - 8
    assert close_at(smol, min_answer_tokens=400) == 0
    with_default = small(m.QWEN3, min_answer_tokens=6)
    assert close_at(with_default) == 10 + 20 - 6 - len("\n>")
    assert close_at(with_default, min_answer_tokens=0) == INT32_MAX


@pytest.mark.parametrize(
    ("fields", "options", "room"),
    [
        ({}, {}, None),
        ({}, {"thinking_budget": -1}, None),
        ({"tools": [m.tool("f")]}, {}, None),
        ({}, {"thinking_budget": 9999, "min_answer_tokens": 0}, None),
        ({}, {"thinking_budget": 9999}, 100),
        ({}, {"reasoning_effort": "max"}, 100),
        ({}, {"output_format": OutputFormat(kind="json_object")}, 100),
        ({"tools": [m.tool("f")], "tool_choice": "required"}, {}, 100),
        ({}, {"reasoning_effort": "high", "max_tokens": 5000}, 1024),
    ],
)
def test_a_chat_that_limits_its_thinking_or_shapes_its_answer_keeps_room_to_answer(
    smol3, fields, options, room
):
    job = smol3.job(chat("Hi", **fields), **{"max_tokens": 400} | options)
    left = len(job.input_ids) + job.stop.max_tokens - job.thinking.close_at - len(smol3.card.markers.sentence)
    assert (None if job.thinking.close_at == INT32_MAX else left) == room


@pytest.mark.parametrize(
    ("effort", "told"), [(None, ""), ("none", "low"), ("medium", "medium"), ("max", "high")]
)
def test_gpt_oss_is_told_the_effort_in_its_own_terms(tmp_path, effort, told):
    served = m.Served(m.write_model(tmp_path, "{{ reasoning_effort }}:"), tool_call_parser="harmony")
    assert served.rendered(chat("Hi"), reasoning_effort=effort) == f"{told}:"


def test_a_raw_prompt_keeps_no_room_unasked(smol3):
    assert smol3.job(HELLO, thinking_budget=9999).thinking.close_at == INT32_MAX


def test_the_closing_sentence_is_left_out_without_a_budget_or_room_for_it(smol3, smol):
    def phrase(served, **options):
        return served.text(served.card.markers.phrase(served.job(chat("Hi"), **options).thinking.phrase))

    assert phrase(smol3, thinking_budget=1) == f"{CLOSING_SENTENCE}\n</think>"
    assert phrase(smol3, thinking_budget=0) == phrase(smol3, thinking_budget=1, max_tokens=8) == "\n</think>"
    assert phrase(smol, thinking_budget=0) == m.MARKER_FLAGS["reasoning_force"]


def test_raw_completions_are_scanned_whole_and_not_split(smol):
    job = smol.job(TextPrompt(text="<tool_call>\n<think>"))
    assert (job.thinking.scan_from, job.text.split_reasoning) == (0, False)


@pytest.mark.parametrize("effort", ["none", "low"])
def test_a_chat_is_tokenized_as_it_would_be_for_its_reasoning_effort(small, effort):
    served, options = small(m.QWEN3), GenerateOptions(reasoning_effort=effort)
    request = TokenizeReqInput(rid=m.RID, route="route", prompt=m.chat("Hi"), options=options)
    (verdict,) = served.stage.handle(request)
    assert verdict.prompts[0].token_ids == served.job(m.chat("Hi"), reasoning_effort=effort).input_ids


def test_a_budget_without_markers_is_refused_as_it_was_spelled(small):
    failure = small().refusal(HELLO, thinking_budget=4, thinking_budget_param="max_thinking_tokens")
    assert failure.param == "max_thinking_tokens"
