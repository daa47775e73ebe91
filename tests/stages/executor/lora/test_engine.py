"""Adapters in an engine that is driven directly: on the GPU where there is one."""

import pytest
import torch

from tests.stages.executor.checkpoints import save_checkpoint
from tests.stages.executor.harness import Recorder, make_engine, make_job, random_tokens, run, save_model
from tests.stages.executor.lora.adapters import logprobs, save_adapter
from tests.stages.executor.quantized.writers import Gptq, shared_order
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import LogprobParams, ThinkingParams
from tokenbus.stages.executor.quantized.formats import Float8

CONFIGS = {
    "plain": {},
    "rs": {"r": 16, "lora_alpha": 4, "use_rslora": True},
    "patterns": {
        "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.up_proj": 7},
        "alpha_pattern": {"v_proj": 3, r"^model\.layers\.0\.mlp\.(gate|down)_proj": 11},
    },
    "some": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [0], "lora_alpha": 16},
}


class Zoo:
    def __init__(self, folder, family="Qwen3", configs=CONFIGS, save=save_model, **changes):
        self.folder, self.base = folder / "base", save(folder / "base", family, **changes)
        self.models = {name: save_adapter(self.base, folder / name, **one) for name, one in configs.items()}
        self.modules = {name: str(folder / name) for name in configs}

    def engine(self, **settings):
        engine = make_engine(self.folder, enable_lora=True, lora_modules=self.modules, **settings)
        self.adapters = {one.name: one for one in engine.worker.adapters.named}
        return engine

    def jobs(self, names, prompt=None, **fields):
        prompt = prompt or random_tokens(40, 0)
        return [make_job(prompt, adapter=self.adapters.get(name), **fields) for name in names]

    def check(self, tolerance=2e-3, **settings):
        engine, prompt = (
            self.engine(dtype="float32", max_num_batched_tokens=48, **settings),
            random_tokens(40, 0),
        )
        models = self.models | {None: self.base}
        results = run(engine, self.jobs(models, logprobs=LogprobParams(prompt_from=1)))
        for model, result in zip(models.values(), results, strict=True):
            ids = prompt + result.tokens
            exact = logprobs(model, ids)[range(len(ids) - 1), ids[1:]].tolist()
            ours = [one.token.logprob for one in result.prompt_logprobs + result.logprobs]
            assert ours == pytest.approx(exact, abs=tolerance)
        assert len({tuple(result.tokens) for result in results}) == len(models)


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


def tokens(results):
    return [result.tokens for result in results]


def test_adapters_in_one_batch_each_match_peft(zoo):
    zoo.check()


def test_a_place_keeps_nothing_of_its_last_adapter(zoo):
    zoo.check(max_loras=1)


def test_attention_adapters_match_peft_in_a_mixture_of_experts(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    Zoo(tmp_path, "Qwen3Moe", {"qv": {"target_modules": ["q_proj", "v_proj", "o_proj"]}}, **experts).check()


def test_an_adapter_matches_peft_over_fp8_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenbus.stages.executor.layers.quantization.keeps_quantized", lambda _: True)
    zoo = Zoo(tmp_path, configs={"plain": {}}, hidden_size=128, intermediate_size=128)
    for model in (zoo.base, zoo.models["plain"]):
        for name, weight in model.named_parameters():
            if "_proj" in name and "lora_" not in name:
                weight.data.copy_(Float8().round(weight.data).widen(torch.float32))
    zoo.check(quantization="fp8")


def test_an_adapter_matches_peft_over_4_bit_weights_in_act_order(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenbus.stages.executor.layers.quantization.keeps_quantized", lambda _: True)
    Zoo(tmp_path, configs={"plain": {}}, save=save_checkpoint, writer=Gptq(order=shared_order)).check()


@pytest.mark.usefixtures("rounded_activations")
def test_with_rounded_activations_adapters_apply_and_the_base_model_keeps_its_bits(tmp_path):
    zoo = Zoo(tmp_path, configs={"plain": {}}, hidden_size=128, intermediate_size=128, head_dim=64)
    settings = {"quantization": "fp8", "enable_prefix_caching": False}
    wanted = {"logprobs": LogprobParams(top=3)}
    beside = run(zoo.engine(**settings), zoo.jobs([None, "plain"], **wanted))
    without = run(make_engine(zoo.folder, **settings), zoo.jobs([None] * 2, **wanted))
    assert beside[0].logprobs == without[0].logprobs != beside[1].logprobs


def test_an_adapter_matches_peft_over_biases(tmp_path):
    Zoo(tmp_path, "Llama", {"plain": {}}, attention_bias=True, mlp_bias=True).check()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_base_model_keeps_its_bits_beside_adapters(zoo, dtype):
    settings, wanted = {"dtype": dtype, "enable_prefix_caching": False}, {"logprobs": LogprobParams(top=3)}
    beside = run(zoo.engine(**settings), zoo.jobs([None, "plain", "rs"], **wanted))
    without = run(make_engine(zoo.folder, **settings), zoo.jobs([None] * 3, **wanted))
    assert beside[0].logprobs == without[0].logprobs != beside[1].logprobs


def test_only_the_same_adapter_shares_a_cached_prefix(zoo):
    engine, names = zoo.engine(), [None, "plain", "rs"]
    first, again = ([run(engine, zoo.jobs([name]))[0] for name in names] for _ in range(2))
    assert [result.extras[0].stats.cached_tokens for result in first + again] == [0] * 3 + [32] * 3
    assert tokens(again) == tokens(first)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_loras": 2},
        {"max_num_batched_tokens": 16},
        {"max_model_len": 96, "num_gpu_blocks_override": 7},
        {"speculative_ngram": 3},
    ],
    ids=["few places", "chunks", "preemption", "speculation"],
)
def test_tokens_do_not_depend_on_how_they_were_scheduled(zoo, settings):
    markers = Markers(start=(1,), end=(2,), force=(3, 2))
    names, prompt = [*CONFIGS, None] * 2, [*range(10, 20)] * 3 + [1]
    only_ascii = [(token, -100) for token in range(94, 256)]  # or the budget would wait for a character's end
    sampling = {"temperature": 0, "logit_bias": only_ascii}
    fields = {"max_tokens": 24, "thinking": ThinkingParams(budget=3), "sampling": sampling}
    engine = zoo.engine(markers=markers)
    alone = [run(engine, [job])[0].tokens for job in zoo.jobs(names, prompt, **fields)]
    engine = zoo.engine(markers=markers, **settings)
    assert tokens(run(engine, zoo.jobs(names, prompt, **fields))) == alone
    assert all(2 in output[:5] for output in alone)
    assert engine.stats().preemptions or "num_gpu_blocks_override" not in settings
    assert engine.stats().draft_tokens or "speculative_ngram" not in settings


def test_a_retracted_sample_comes_back_with_its_adapter_though_it_was_unloaded(zoo):
    engine = zoo.engine(max_loras=1)
    expected = tokens(run(engine, zoo.jobs(["plain", "rs"])))
    recorder = Recorder(engine, jobs := zoo.jobs(["plain", "rs"]))
    engine.worker.adapters.loaded = []
    for _ in range(5):
        recorder.step()
    recorder.results[jobs[0].rid].tokens += engine.halt(retract=True).token_ids[0]
    results = recorder.finish()
    assert [results[job.rid].tokens for job in jobs] == expected
    assert engine.worker.adapters.held(zoo.adapters["plain"]) is None


def test_a_step_without_adapters_launches_none_of_their_kernels(zoo, monkeypatch):
    engine = zoo.engine(enforce_eager=True)
    run(engine, zoo.jobs(["plain"]))
    monkeypatch.setattr("tokenbus.stages.executor.lora.layers.add_update", None)
    assert len(run(engine, zoo.jobs([None]))[0].tokens) == 16
    with pytest.raises(TypeError):
        run(engine, zoo.jobs(["plain"]))
