"""Where we step into a transformers network: its attention, its masks, and a module's result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

OWN = "eager"
PAGED = "tokenbus"
"""It has no mask function, so transformers builds no masks for it."""
INTROSPECTED = "tokenbus_introspection"

# Not every model hands its keyword arguments down to its attention.
_handler: ContextVar[Any] = ContextVar("handler")


class Unfit(Exception):
    """Why a model cannot run here, as words that follow its name."""


def _attend(_module: torch.nn.Module, *tensors: Any, **options: Any) -> tuple[torch.Tensor, None]:
    return _handler.get().attend(*tensors, **options), None


def _mask(**arguments: Any) -> Any:
    return _handler.get().mask(**arguments)


AttentionInterface.register(PAGED, _attend)
AttentionInterface.register(INTROSPECTED, _attend)
AttentionMaskInterface.register(INTROSPECTED, _mask)


def decoder_of(network: Any) -> Any:
    """The part from token ids to last states."""
    decoder = network.get_decoder()
    return network.base_model if isinstance(decoder, torch.nn.Linear) else decoder  # some call their head so


def use_attention(network: Any, name: str) -> None:
    for module in network.modules():  # some hold copies of the config
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = name  # type: ignore[union-attr]


@contextmanager
def handled_by(handler: object) -> Iterator[None]:
    """The network's attention is `handler.attend` meanwhile, and its masks are `handler.mask`."""
    token = _handler.set(handler)
    try:
        with torch.no_grad():
            yield
    finally:
        _handler.reset(token)


@contextmanager
def returning(module: Any, result: object) -> Iterator[None]:
    """Skip a module. What surrounds it still runs, and that is where models scale and cap."""
    skip: Callable[..., object] = lambda *_, **__: result  # noqa: E731
    module.forward = skip
    try:
        yield
    finally:
        del module.forward
