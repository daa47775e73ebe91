"""The pre-norm decoder that Llama, Mistral, Qwen2, Qwen3 and SmolLM3 all are."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from tokenbus.kernels.attention import attention
from tokenbus.kernels.fp8 import Fp8
from tokenbus.kernels.fp8_matmul import fp8_matmul
from tokenbus.kernels.layout import KVCache, Layout
from tokenbus.kernels.matmul import Epilogue, matmul
from tokenbus.kernels.norm import rms_norm
from tokenbus.kernels.packed import Dense, pack
from tokenbus.kernels.rope import HeadNorm, rope_and_store
from tokenbus.stages.executor.models.architecture import Architecture, LayerKind
from tokenbus.stages.executor.models.experts import Experts
from tokenbus.stages.executor.models.matrices import Join, Matrices, interleave
from tokenbus.stages.executor.models.weights import Weights, read_tables

_PACKING_THREADS = 3
"""A CPU packs each weight on one core. Every thread holds a layer unpacked, so they are few."""


class Linear(NamedTuple):
    weight: Dense | Fp8
    bias: torch.Tensor | None

    def multiply(self, x: torch.Tensor, out: torch.Tensor, epilogue: Epilogue) -> None:
        if isinstance(self.weight, Fp8):
            fp8_matmul(x, self.weight, out, self.bias, epilogue)
        else:
            matmul(x, self.weight, out, self.bias, epilogue)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(x.shape[0], self.weight.shape[0])
        self.multiply(x, out, Epilogue.STORE)
        return out

    def swiglu(self, x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(x.shape[0], self.weight.shape[0] // 2)
        self.multiply(x, out, Epilogue.SWIGLU)
        return out

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> None:
        self.multiply(x, residual, Epilogue.ADD)


class Layer:
    def __init__(self, shape: Architecture, kind: LayerKind, weights: Weights, prefix: str) -> None:
        def vector(name: str, size: int) -> torch.Tensor:
            return weights.get(f"{prefix}.{name}.weight", size)

        def linear(outputs: dict[str, int], inputs: int, bias: bool, join: Join = torch.cat) -> Linear:
            names = {f"{prefix}.{name}_proj": size for name, size in outputs.items()}
            weight = Matrices(weights, shape.quantization).read(names, inputs, join)
            biases = [weights.get(f"{name}.bias", size) for name, size in names.items() if bias]
            return Linear(weight if isinstance(weight, Fp8) else pack(weight), join(biases) if bias else None)

        hidden, wide, size, traits = shape.hidden_size, shape.intermediate_size, shape.head_size, shape.traits
        queries, keys = shape.heads * size, shape.kv_heads * size
        self.kind, self.eps = kind, shape.eps
        self.attention_norm = vector("input_layernorm", hidden)
        self.qkv = linear(
            {"self_attn.q": queries, "self_attn.k": keys, "self_attn.v": keys}, hidden, traits.qkv_bias
        )
        self.head_norm = None
        if traits.head_norm:
            self.head_norm = HeadNorm(
                vector("self_attn.q_norm", size), vector("self_attn.k_norm", size), shape.eps
            )
        self.out = linear({"self_attn.o": hidden}, queries, traits.out_bias)
        self.mlp_norm = vector("post_attention_layernorm", hidden)
        self.experts = Experts(shape, kind.mixture, weights, f"{prefix}.mlp") if kind.mixture else None
        if self.experts is None:
            self.gate_up = linear({"mlp.gate": wide, "mlp.up": wide}, hidden, traits.mlp_bias, interleave)
            self.down = linear({"mlp.down": hidden}, wide, traits.mlp_bias)

    def __call__(self, hidden: torch.Tensor, cache: KVCache, layout: Layout, angles: torch.Tensor) -> None:
        qkv = self.qkv(rms_norm(hidden, self.attention_norm, self.eps))
        rope_and_store(qkv, cache, layout, angles if self.kind.rotates else None, self.head_norm)
        self.out.add_to(hidden, attention(qkv, cache, layout, self.kind.window))
        if self.experts is None:
            self.down.add_to(hidden, self.gate_up.swiglu(rms_norm(hidden, self.mlp_norm, self.eps)))
        else:
            self.experts.add_to(hidden, rms_norm(hidden, self.mlp_norm, self.eps), layout.slots)


class Decoder:
    def __init__(
        self, shape: Architecture, weights: Weights, max_len: int, progress: Callable[[str], None]
    ) -> None:
        self.shape, self.device, self.dtype = shape, weights.device, weights.dtype
        self.logits_dtype = torch.promote_types(self.dtype, torch.float32)
        name, table = f"{shape.prefix}.embed_tokens.weight", (shape.vocab_size, shape.hidden_size)
        self.embedding, head = read_tables(weights, name, *table, tied=shape.tied)
        self.norm = weights.get(f"{shape.prefix}.norm.weight", shape.hidden_size)
        self.layers: list[Layer] = []
        kinds = shape.traits.layers
        layers = [
            partial(Layer, shape, kind, weights, f"{shape.prefix}.layers.{at}")
            for at, kind in enumerate(kinds)
        ]
        with ThreadPoolExecutor(_PACKING_THREADS) as pool:
            packed = pool.submit(pack, head)
            for layer in (pool.map if self.device.type == "cpu" else map)(operator.call, layers):
                self.layers.append(layer)
                progress(f"loading layer {len(self.layers)} of {len(kinds)}")
        self.head = packed.result()
        turns = torch.arange(max_len, dtype=torch.float32)[:, None] * shape.frequencies
        self.angles = (torch.cat([turns.cos(), turns.sin()], 1) * shape.rope_scale).to(self.device)

    def embed(self, token_ids: torch.Tensor, hidden: torch.Tensor) -> None:
        torch.index_select(self.embedding, 0, token_ids, out=hidden)

    def run_layers(self, caches: list[KVCache], layout: Layout, hidden: torch.Tensor) -> None:
        """`hidden` begins as the embeddings, and is the residual stream throughout."""
        for layer, cache in zip(self.layers, caches, strict=True):
            layer(hidden, cache, layout, self.angles)

    def last_states(self, hidden: torch.Tensor) -> torch.Tensor:
        return rms_norm(hidden, self.norm, self.shape.eps)

    def project(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        matmul(self.last_states(hidden), self.head, logits, None, Epilogue.STORE)
