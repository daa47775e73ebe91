"""Serves a tiny random model of each causal architecture that transformers defines, and compares logprobs.

    python -m benchmarks.sweep_architectures [MODEL_TYPE ...]

Each line gives a model type and one of: ok, refused, WRONG (it starts and differs), or untried (no tiny model
could be made of it). Run it after upgrading transformers. It exits with 1 if any is WRONG.
"""

import contextlib
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.stages.executor.harness import VOCAB, make_engine, save_network, worst_error
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.models.hf.loader import read_definition

TOLERANCE = 2e-3
MOST_PARAMETERS = 30_000_000
LAYERS = 4
LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
SMALL = {
    VOCAB: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len "
    "max_target_positions",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim dff ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size",
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size emb_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank "
    "q_lora_rank expert_ffn_hidden_size global_head_dim",
    21: "sliding_window",
    16: "head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim hidden_size_per_layer_input",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim",
    4: "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk",
    1: "n_shared_experts n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SIZES = {key: size for size, keys in SMALL.items() for key in keys.split()} | dict.fromkeys(
    LAYER_KEYS, LAYERS
)


def shrink(config: dict[str, Any]) -> dict[str, Any]:
    layers = next((config[key] for key in LAYER_KEYS if config.get(key)), None)
    small: dict[str, Any] = {}
    for key, value in config.items():
        if key == "per_layer_config":
            continue  # a config that has one works it out again
        if not isinstance(key, str):
            pass
        elif key in SIZES and (isinstance(value, int) or key.startswith(("num_", "n_", "head_dim"))):
            value = SIZES[key]
        elif isinstance(value, dict):
            value = shrink(value)
        elif key.endswith(("token_id", "token_index")) and value is not None:
            value = 1
        elif isinstance(value, list) and len(value) == layers:
            # The end of a pattern of layers is where its rarer kind is.
            rare = next((item for item in value if item != value[0]), value[0])
            value = [value[0], rare] * (LAYERS // 2)
        small[key] = value
    if small.get("kv_lora_rank"):
        small |= {"num_key_value_heads": 4, "qk_head_dim": 32}
    return small | ({"is_decoder": True} if "is_decoder" in small else {})


def tiny_network(model_type: str) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrink(default.to_dict()))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def judge_config(model_type: str, folder: Path) -> tuple[str, str] | None:
    """Whether its default config is refused, at full size and without weights."""
    with contextlib.suppress(Exception):
        transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
        try:
            read_definition(Settings(), folder, VOCAB)
        except StartupError as refusal:
            if "transformers fails" not in str(refusal):
                return "refused", str(refusal).partition("served: ")[2]
    return None


def judge(model_type: str, folder: Path) -> tuple[str, str]:
    try:
        reference = save_network(folder, tiny_network(model_type))
    except Exception as error:
        return judge_config(model_type, folder) or ("untried", repr(error))
    try:
        engine = make_engine(folder, dtype="float32", max_num_batched_tokens=32, model_impl="transformers")
    except StartupError as refusal:
        with contextlib.suppress(Exception):
            if "transformers fails" in str(refusal):
                reference(torch.tensor([[5, 6, 7]]), use_cache=False)
            return "refused", str(refusal).partition("served: ")[2] or str(refusal)
        return judge_config(model_type, folder) or ("untried", str(refusal).partition("run it ")[2])
    try:
        error_size = worst_error(engine, reference)
    except Exception as error:
        return "WRONG", repr(error)
    return "ok" if error_size < TOLERANCE else "WRONG", f"{error_size:.0e}"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    verdicts = []
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = judge(model_type, Path(folder))
        verdicts.append(verdict)
        print(f"{model_type:28} {verdict:8} {' '.join(detail.split())[:160]}", flush=True)
    sys.exit("WRONG" in verdicts)


if __name__ == "__main__":
    main()
