"""On a GPU: models of Qwen3-0.6B's width in bfloat16, under graphs, against transformers and themselves."""

import pytest
import torch

from tests.stages.executor.harness import DEVICE, make_engine, make_job, random_tokens, run, save_model
from tokenbus.schemas.params import LogprobParams

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
VOCAB = 151_936
SIZES = {"max_model_len": 4096, "block_size": 64, "max_num_seqs": 256, "num_gpu_blocks_override": 4096}
LATENT = {
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "mlp_layer_types": ["dense"] * 3 + ["sparse"],
    "n_routed_experts": 16,
    "moe_intermediate_size": 512,
}
"""The sizes of latents and of the indexer are transformers' defaults, which are the published ones."""


@pytest.fixture(scope="module", params=["Qwen3", "Qwen3_5Text", "Glm4MoeLite", "GlmMoeDsa"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    widths = {"vocab_size": VOCAB, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    more = {"num_hidden_layers": 4, "max_position_embeddings": 4096, "tie_word_embeddings": True}
    if request.param.startswith("Glm"):
        heads, widths["head_dim"] = LATENT, 64
    elif request.param != "Qwen3":
        widths["head_dim"], heads["linear_num_key_heads"], heads["linear_num_value_heads"] = 256, 4, 12
    return folder, save_model(folder, request.param, **widths, **heads, **more).to(DEVICE)


def test_logprobs_are_as_close_to_float32_as_transformers_own_bfloat16(model):
    folder, reference = model
    prompt, chosen = random_tokens(2100, 1, VOCAB), random_tokens(64, 2, VOCAB)
    job = make_job(prompt, 64, logprobs=LogprobParams(token_ids=chosen, prompt_from=1))
    [result] = run(make_engine(folder, **SIZES, max_num_batched_tokens=1500), [job])
    ours = torch.tensor(
        [[entry.logprob for entry in at.chosen] for at in result.prompt_logprobs + result.logprobs]
    )

    tokens = torch.tensor([prompt + result.tokens[:-1]], device=DEVICE)
    with torch.no_grad():
        exact = reference(tokens).logits[0].log_softmax(1)[:, chosen].cpu()
        rounded = type(reference).from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
        theirs = rounded(tokens).logits[0].float().log_softmax(1)[:, chosen].cpu()
    our_error, their_error = (ours - exact).abs().mean(), (theirs - exact).abs().mean()
    print(
        f"mean logprob error: ours {our_error:.4f}, transformers' {their_error:.4f}; spread {exact.std():.2f}"
    )
    assert exact.std() > 1
    assert our_error < 1.1 * their_error


def test_tokens_and_logprobs_have_the_same_bits_alone_and_in_a_crowd(model):
    folder, _ = model
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    jobs = [
        make_job(
            random_tokens(5 + seed * 37 % 1200, seed, VOCAB),
            40,
            [seed],
            sampling,
            logprobs=LogprobParams(top=1),
        )
        for seed in range(256)
    ]
    engine = make_engine(folder, **SIZES, max_num_batched_tokens=8192, enable_prefix_caching=False)
    crowd = run(engine, jobs)
    for job, result in zip(jobs[:100], crowd, strict=False):
        [alone] = run(engine, [job])
        assert (alone.tokens, alone.logprobs) == (result.tokens, result.logprobs)
