"""The wiring of an MTP head, which no output shows: against a plain implementation, and by its acceptance."""

import shutil

import pytest
import torch

from tests.stages.executor.checkpoints import change_config
from tests.stages.executor.harness import DEVICE, make_engine, make_job, random_tokens, run
from tests.stages.executor.quantized.writers import Fp8
from tests.stages.executor.speculation.heads import DEPTH, TEXT, rewrite, save_with_head
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import SpeculativeConfig
from tokenbus.stages.executor.worker import memory

GREEDY = {"temperature": 0}
FINAL_NORM = "model.language_model.norm.weight"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    save_with_head(folder := tmp_path_factory.mktemp("trained"), trained=True)
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "model")


def recite(engine, known):
    """The share of the drafts that were accepted."""
    before = engine.stats()
    [result] = run(engine, [make_job(TEXT[:known], len(TEXT) - known, sampling=GREEDY)])
    assert result.tokens == TEXT[known:]
    after = engine.stats()
    return (after.accepted_tokens - before.accepted_tokens) / (after.draft_tokens - before.draft_tokens)


def test_a_trained_head_is_used_unasked_and_accepted_also_from_a_cached_prefix(trained):
    engine = make_engine(trained)
    assert recite(engine, 40) > 0.9
    assert recite(engine, 45) > 0.9
    stats = engine.stats()
    assert stats.prefix_cache_hits == 32
    assert stats.generation_tokens > 3 * stats.steps


def swap_inputs(tensors):
    tensors["mtp.fc.weight"] = tensors["mtp.fc.weight"].roll(len(tensors["mtp.fc.weight"]), 1)


def take_state_before_norm(tensors):
    """The norm's scale moves into the LM head, and out of the MTP head's output, which shares that."""
    scale = 1 + tensors[FINAL_NORM]
    tensors["lm_head.weight"] *= scale
    tensors["mtp.norm.weight"] = (1 + tensors["mtp.norm.weight"]) / scale - 1
    tensors[FINAL_NORM].zero_()


@pytest.mark.parametrize("miswire", [swap_inputs, take_state_before_norm])
def test_a_wrong_wiring_would_show(miswire, folder):
    rewrite(folder, miswire)
    assert recite(make_engine(folder), 40) < 0.5


def test_each_draft_has_the_plain_head_s_logits_even_where_a_cached_prefix_parts_at_a_block_s_edge(tmp_path):
    model, head = save_with_head(tmp_path)
    engine = make_engine(tmp_path, dtype="float32", max_num_batched_tokens=23, enforce_eager=True)
    engine.scheduler.drafts.choose = lambda *_: DEPTH
    sampler, passes = engine.worker.sampler, []

    def draw_drafts(logits, rows, out, draw=sampler.draw_drafts):
        draw(logits, rows, out)
        passes.append((int(rows.positions[0]), logits[0].cpu().clone(), int(out[0])))

    sampler.draw_drafts = draw_drafts
    shared = random_tokens(32, seed=1)
    for rest, cached in [([5, 6], 0), ([9, 6], 0), ([9, 7], 32)]:
        passes.clear()
        [result] = run(engine, [make_job(shared + rest, 16, sampling=GREEDY)])
        assert result.extras[0].stats.cached_tokens == cached
        for first in range(0, 4 * DEPTH, DEPTH):
            positions, logits, drafts = zip(*passes[first : first + DEPTH], strict=True)
            tokens = (shared + rest + result.tokens)[: positions[0] + 1] + list(drafts)
            with torch.no_grad():
                expected = [of_draft[positions[0] - 1] for of_draft in head(model, torch.tensor(tokens))[1:]]
            torch.testing.assert_close(
                logits, tuple(expected), rtol=0, atol=2e-2 if DEVICE == "cuda" else 1e-3
            )


def test_a_head_whose_projection_is_quantized_still_drafts(folder):
    def quantize(tensors):
        written = Fp8("channel")("mtp.fc", tensors.pop("mtp.fc.weight"))
        tensors |= {f"mtp.fc.{suffix}": tensor for suffix, tensor in written.items()}

    rewrite(folder, quantize)
    change_config(folder, quantization_config=Fp8("channel").config)
    engine = make_engine(folder, speculative_config=SpeculativeConfig(method="mtp"))
    assert run(engine, [make_job(TEXT[:40], 16, sampling=GREEDY)])[0].tokens == TEXT[40:56]
    assert engine.stats().draft_tokens


@pytest.mark.parametrize(
    ("lost", "refusal", "warns"),
    [
        ("mtp.", "has no MTP head", False),
        ("mtp.norm", "lacks mtp.norm.weight", True),
        ("mtp.fc", "lacks mtp.fc.weight", True),
    ],
)
def test_a_checkpoint_without_its_whole_head_is_served_unless_that_was_asked_for(
    lost, refusal, warns, folder, caplog
):
    rewrite(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(lost)])
    engine = make_engine(folder)
    assert run(engine, [make_job(TEXT[:40], 8, sampling=GREEDY)])[0].tokens == TEXT[40:48]
    assert (engine.stats().draft_tokens, refusal in caplog.text) == (0, warns)
    with pytest.raises(StartupError, match=refusal):
        make_engine(folder, speculative_config=SpeculativeConfig(method="mtp"))


def test_a_head_s_cache_comes_out_of_the_budget_and_gives_way_if_only_the_model_fits(
    trained, monkeypatch, caplog
):
    def load(budget, **settings):
        monkeypatch.setattr(memory, "available_bytes", lambda *_: budget)
        monkeypatch.setattr(memory, "_step_bytes", lambda *_: 0)
        return make_engine(trained, max_model_len=4096, num_gpu_blocks_override=None, **settings).worker

    plain = load(2**26, speculative_config=SpeculativeConfig(method="none")).runner
    with_head = load(2**26).runner
    assert with_head.states.block_bytes > plain.states.block_bytes
    assert with_head.caches[0].blocks.nbytes <= 2**26
    assert load(memory._blocks_for(plain, 4096) * plain.states.block_bytes).speculation is None
    assert "Too little memory" in caplog.text


@pytest.mark.parametrize("settings", [{"load_format": "dummy"}, {"device": "cpu", "dtype": "bfloat16"}])
def test_random_weights_and_a_cpu_in_16_bits_get_drafts_only_if_asked(settings, trained):
    assert make_engine(trained, **settings).worker.speculation is None
    assert make_engine(
        trained, **settings, speculative_config=SpeculativeConfig(method="mtp")
    ).worker.speculation
