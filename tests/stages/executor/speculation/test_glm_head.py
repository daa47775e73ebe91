"""GLM's MTP head, the layer after its last, against one that is made of transformers' own parts."""

import pytest
import torch
from torch.nn import functional

from tests.stages.executor.harness import DEVICE, make_engine, make_job, random_tokens, run, same_bits
from tests.stages.executor.latents import save_latent
from tests.stages.executor.speculation.heads import DEPTH, rewrite
from tests.stages.executor.speculation.test_drafters import jobs
from tests.stages.executor.test_engine import MARKERS, logprobs_of
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import SpeculativeConfig


def save_with_head(folder, kind, **options):
    """Returns a function from a text and its drafts to the logits that each draft was drawn from."""
    model = save_latent(folder, kind, **options)
    only = {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "first_k_dense_replace": 0}
    layer = save_latent(folder / "head", kind, **options | only | {"indexer_types": ["full"]}).model
    hidden, eps, prefix = (
        model.config.hidden_size,
        model.config.rms_norm_eps,
        f"model.layers.{len(model.model.layers)}.",
    )
    # The head normalizes the state again, so only an uneven final norm makes a difference to it.
    embedding_norm, state_norm, model.model.norm.weight.data = torch.randn(3, hidden)
    projection = torch.randn(hidden, 2 * hidden) / hidden**0.5
    added = {
        "model.norm.weight": model.model.norm.weight.data,
        f"{prefix}enorm.weight": embedding_norm,
        f"{prefix}hnorm.weight": state_norm,
        f"{prefix}eh_proj.weight": projection,
        f"{prefix}shared_head.norm.weight": layer.norm.weight.data,
    }
    rewrite(
        folder / "head",
        lambda own: added.update(
            {name.replace("model.layers.0.", prefix): own[name] for name in own if "layers" in name}
        ),
    )
    rewrite(folder, lambda stored: stored.update({name: one.clone() for name, one in added.items()}))

    @torch.no_grad()
    def draft_logits(text, drafts):
        states = model.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(drafts)):
            embeddings = model.model.embed_tokens(torch.tensor([text[1:] + drafts[:count]]))
            halves = (
                functional.rms_norm(embeddings, [hidden], embedding_norm, eps),
                functional.rms_norm(states, [hidden], state_norm, eps),
            )
            state = layer(
                inputs_embeds=torch.cat(halves, 2) @ projection.T, use_cache=False
            ).last_hidden_state[:, -1:]
            states = torch.cat([states, state], 1)
            yield model.lm_head(state[0, 0])

    return draft_logits


@pytest.mark.parametrize(
    ("kind", "options"), [("glm-4.7-flash", {}), ("glm-5.2", {"fp8": True}), ("deepseek-v3", {})], ids=str
)
def test_each_draft_has_the_plain_head_s_logits_also_from_a_cached_prefix(kind, options, tmp_path):
    draft_logits = save_with_head(tmp_path, kind, **options)
    engine = make_engine(tmp_path, dtype="float32", max_num_batched_tokens=23, enforce_eager=True)
    engine.scheduler.drafts.choose = lambda *_: DEPTH
    sampler, passes = engine.worker.sampler, []

    def draw_drafts(logits, rows, out, draw=sampler.draw_drafts):
        draw(logits, rows, out)
        passes.append((int(rows.positions[0]), logits[0].cpu().clone(), int(out[0])))

    sampler.draw_drafts = draw_drafts
    for prompt, cached in [(random_tokens(36, seed=1), 0), (random_tokens(44, seed=1), 32)]:
        passes.clear()
        [result] = run(engine, [make_job(prompt, 16, sampling={"temperature": 0})])
        assert result.extras[0].stats.cached_tokens == cached
        for first in range(0, 3 * DEPTH, DEPTH):
            positions, logits, drafts = zip(*passes[first : first + DEPTH], strict=True)
            expected = tuple(draft_logits((prompt + result.tokens)[: positions[0] + 1], list(drafts)))
            torch.testing.assert_close(logits, expected, rtol=0, atol=2e-2 if DEVICE == "cuda" else 1e-3)


def test_drafts_change_no_token_or_logprob(tmp_path):
    save_with_head(tmp_path, "glm-5.2")
    plain = make_engine(tmp_path, MARKERS, eos=(0,), speculative_config=SpeculativeConfig(method="none"))
    engine = make_engine(tmp_path, MARKERS, eos=(0,), max_num_batched_tokens=27, num_gpu_blocks_override=16)
    engine.scheduler.drafts.choose = lambda *_: DEPTH
    for result, expected in zip(run(engine, jobs()[4:8]), run(plain, jobs()[4:8]), strict=True):
        assert result.tokens == expected.tokens
        assert logprobs_of(result) == same_bits(logprobs_of(expected))
    stats = engine.stats()
    assert min(stats.preemptions, stats.accepted_tokens, stats.draft_tokens - stats.accepted_tokens) > 0


def test_a_model_with_latents_is_refused_as_a_draft_model(tmp_path):
    save_latent(tmp_path, "glm-4.7-flash")
    with pytest.raises(StartupError, match="not plain attention"):
        make_engine(tmp_path, speculative_config=SpeculativeConfig(method="draft_model", model=str(tmp_path)))
