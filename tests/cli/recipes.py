"""Published command lines, without the program's name, and what each must mean here.

They are from vllm-project/recipes, from docs/basic_usage in sgl-project/sglang, and from Qwen3's manual.
"""

from typing import NamedTuple


class Recipe(NamedTuple):
    line: str
    means: str = ""
    """The same in our own flags, after the model."""
    refused: tuple[str, ...] = ()
    """Or else a part of each line that refuses it."""


YAML = """\
kv-cache-dtype: fp8
compilation-config: '{"pass_config":{"enable_fi_allreduce_fusion":true,"enable_attn_fusion":true}}'
async-scheduling: true
no-enable-prefix-caching: true
max-num-batched-tokens: 8192
"""
"""Llama3.3_Blackwell.yaml, with one fusion fewer."""
QWEN3_YARN = (
    """'{"rope_scaling":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'"""
)
QWEN3_5_YARN = (
    """'{"text_config": {"rope_parameters": {"mrope_interleaved": true, "mrope_section": [11, 11, 10], """
    """"rope_type": "yarn", "rope_theta": 10000000, "partial_rotary_factor": 0.25, "factor": 4.0, """
    """"original_max_position_embeddings": 262144}}}'"""
)
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""

RECIPES = {
    "vLLM Qwen3.5 throughput": Recipe(
        "Qwen/Qwen3.5-397B-A17B-FP8 -dp 8 --enable-expert-parallel --mm-encoder-tp-mode data "
        "--mm-processor-cache-type shm --reasoning-parser qwen3 --enable-prefix-caching",
        "-tp 8 --reasoning-parser qwen3",
    ),
    "vLLM Qwen3.5 long texts": Recipe(
        f"Qwen/Qwen3.5-397B-A17B --hf-overrides {QWEN3_5_YARN} --max-model-len 1010000",
        f"--hf-overrides {QWEN3_5_YARN} --max-model-len 1010k",
    ),
    "vLLM Qwen3": Recipe(
        "Qwen/Qwen3-235B-A22B --trust-remote-code -tp 4 --disable-log-requests --swap-space 32 "
        "--distributed-executor-backend mp --max-num-batched-tokens 32768 --max-model-len 32768 "
        "--no-enable-prefix-caching --gpu-memory-utilization 0.8",
        "--trust-remote-code -tp 4 --max-num-batched-tokens 32K --max-model-len 32K "
        "--no-enable-prefix-caching --gpu-memory-utilization 0.8",
    ),
    "vLLM GLM-5": Recipe(
        "zai-org/GLM-5-FP8 --tensor-parallel-size 8 --speculative-config.method mtp "
        "--speculative-config.num_speculative_tokens 3 --tool-call-parser glm47 --reasoning-parser glm45 "
        "--enable-auto-tool-choice --served-model-name glm-5-fp8",
        f"-tp 8 {MTP} --tool-call-parser glm47 --reasoning-parser glm45 --served-model-name glm-5-fp8",
    ),
    "vLLM Llama 3.3": Recipe(
        "nvidia/Llama-3.3-70B-Instruct-FP4 --config Llama3.3_Blackwell.yaml --tensor-parallel-size 1 "
        "--max-num-seqs 512 --max-model-len 10240",
        "--kv-cache-dtype fp8 --no-enable-prefix-caching --max-num-batched-tokens 8K --max-num-seqs 512 "
        "--max-model-len 10K",
    ),
    "vLLM gpt-oss": Recipe(
        """openai/gpt-oss-120b --compilation-config '{"compile_sizes": [1, 2, 4, 8, 16, 24, 32, 64, 128, """
        """256, 4096, 8192], "full_cuda_graph": true}' --block-size 64""",
        "--block-size 64",
    ),
    "vLLM Gemma 4": Recipe(
        "--model google/gemma-4-31B-it --tensor-parallel-size 8 --max-model-len 16384 "
        "--disable_chunked_mm_input --host 0.0.0.0 --port 8000",
        refused=("Set TOKENBUS_API_KEY or --api-key",),
    ),
    "vLLM Ministral": Recipe(
        "mistralai/Ministral-3-8B-Reasoning-2512 --tokenizer_mode mistral --config_format mistral "
        "--load_format mistral --enable-auto-tool-choice --tool-call-parser mistral "
        "--reasoning-parser mistral",
        refused=("--tokenizer-mode mistral is not", "--config-format mistral is not", "one of auto, dummy"),
    ),
    "SGLang DeepSeek-V3.2": Recipe(
        "--model deepseek-ai/DeepSeek-V3.2-Exp --tp 8 --dp 8 --enable-dp-attention --speculative-algorithm "
        "EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
        f"-tp 8 {MTP}",
    ),
    "SGLang Qwen3.5": Recipe(
        "--model-path Qwen/Qwen3.5-397B-A17B --tp 8 --trust-remote-code --reasoning-parser qwen3 "
        "--tool-call-parser qwen3_coder",
        "-tp 8 --trust-remote-code --reasoning-parser qwen3 --tool-call-parser qwen3_coder",
    ),
    "SGLang gpt-oss": Recipe(
        "--model-path openai/gpt-oss-120b --speculative-algorithm EAGLE3 "
        "--speculative-draft-model-path lmsys/EAGLE3-gpt-oss-120b-bf16 --tp 2",
        "-tp 2",
    ),
    "SGLang Qwen3 long texts": Recipe(
        f"--model-path Qwen/Qwen3-8B --json-model-override-args {QWEN3_YARN} --context-length 131072",
        f"--hf-overrides {QWEN3_YARN} --max-model-len 128K",
    ),
}
