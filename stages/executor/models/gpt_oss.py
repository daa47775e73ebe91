"""gpt-oss: attention with sinks and a short window on every other layer, and experts with a clamped gate."""

from typing import Any

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.gemm.epilogue import CLAMP_GAIN, CLAMP_LIMIT, Epilogue
from tokenbus.stages.executor.layers.attention import Attention, window_of
from tokenbus.stages.executor.layers.moe import Experts, Router
from tokenbus.stages.executor.models.decoder import DecoderLayer


def gpt_oss(config: Any, index: int) -> DecoderLayer:
    for setting, served in (("swiglu_limit", CLAMP_LIMIT), ("swiglu_alpha", CLAMP_GAIN)):
        if (value := getattr(config, setting, served)) != served:
            raise StartupError(
                f"gpt-oss is served with {setting} {served}, not {value}. Choose another model."
            )
    bias, count, top_k = config.attention_bias, config.num_local_experts, config.num_experts_per_tok
    attention = Attention(config, window=window_of(config, index), sinks=True, qkv_bias=bias, out_bias=bias)
    router = Router(config.hidden_size, count, top_k, module="mlp.router", bias=True)
    experts = Experts(
        router, config.intermediate_size, activation=Epilogue.CLAMPED_SWIGLU, bias=True, transposed=True
    )
    return DecoderLayer(config, attention, experts)
