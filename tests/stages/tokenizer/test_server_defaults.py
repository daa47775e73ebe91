"""The flags that say what a request gets where it is silent."""

import json

import pytest

from tests.stages.tokenizer import models as m
from tokenbus.infra.bus.identity import PROMPTING
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.model.fingerprint import describe_prompting

OWN = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 5}
HI = m.chat("Hi")


def test_sampling_defaults_come_from_the_flags_and_yield_to_a_request(small, tmp_path_factory):
    def sampled(flags, **options):
        job = small(generation=OWN, **flags).job(HI, max_tokens=100, **options)
        return job.sampling.temperature, job.sampling.top_k, job.stop.max_tokens

    other = tmp_path_factory.mktemp("defaults")
    (other / "generation_config.json").write_text(
        json.dumps({"top_k": 7, "max_new_tokens": 9, "bos_token_id": 1})
    )
    override = {"override_generation_config": {"temperature": 0.2, "max_new_tokens": 50}}
    assert sampled({}) == (0.6, 20, 100)
    assert sampled({"generation_config": "vllm"}) == (1.0, 0, 100)
    assert sampled({"generation_config": str(other)}) == (1.0, 7, 9)
    assert sampled(override) == (0.2, 20, 50)
    assert sampled(override, temperature=0.9) == (0.9, 20, 50)
    assert sampled({"override_generation_config": {"do_sample": False}}) == (0.0, 20, 100)


def test_an_override_beats_a_model_that_does_not_sample(small):
    served = small(generation={"do_sample": False}, override_generation_config={"temperature": 0.5})
    assert served.job(HI).sampling.temperature == 0.5


def test_default_variables_yield_to_every_way_of_asking(small):
    served = small(m.QWEN3, default_chat_template_kwargs={"enable_thinking": False})
    assert served.rendered(HI).endswith("</think>\n\n") and served.job(HI).thinking.switched_off
    for job in (
        served.job(HI, enable_thinking=True),
        served.job(HI, reasoning_effort="low"),
        served.job(m.chat("Hi", template_kwargs={"enable_thinking": True})),
        served.job(m.chat("Hi", template_kwargs={"thinking": True})),
    ):
        assert served.text(job.input_ids).endswith("assistant\n") and not job.thinking.switched_off


def test_a_default_variable_that_would_fail_every_chat_stops_the_start(small):
    with pytest.raises(StartupError, match="cannot set messages"):
        small(default_chat_template_kwargs={"messages": []})


@pytest.mark.parametrize(
    "flags",
    [
        {"default_chat_template_kwargs": {"a": 1}},
        {"generation_config": "vllm"},
        {"override_generation_config": {"top_k": 1}},
        {"logprobs_mode": "processed_logprobs"},
    ],
)
def test_only_tokenizers_must_agree_on_them(flags, tmp_path):
    usual, other = (
        describe_prompting(one, m.write_model(tmp_path)) for one in (Settings(), Settings(**flags))
    )
    [aspect] = [name for name in usual if usual[name] != other[name]]
    assert aspect in PROMPTING
