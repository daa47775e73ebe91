"""Refuses a model that will not fit, from its config, and searches for flags under which it would.

A refusal rests on `Needs`, which is never too high. A suggestion must leave a margin for what that omits.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Any

import msgspec

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.models.decoder import Decoder
from tokenbus.stages.executor.worker import memory
from tokenbus.stages.executor.worker.memory import Plan, gib

MARGIN_SHARE, MARGIN_BYTES = 0.02, 2**28
_USEFUL_LENGTH = 8192
"""A context that is shorter than this is not the only suggestion, if other flags allow a longer one."""
_LENGTH_STEP = 256

Flags = tuple[tuple[str, Any], ...]


def check_fit(
    settings: Settings, plan: Plan, replan: Callable[[Settings], Plan], draft_model: Decoder | None
) -> None:
    """`plan` is `replan(settings)`."""
    needs = memory.needs_of(plan, settings, draft_model)
    available = memory.available_bytes(plan.device, settings.gpu_memory_utilization)
    if sum(needs) <= available:
        return
    if blocks := settings.num_gpu_blocks_override:
        cache = f"the KV cache of --num-gpu-blocks-override {blocks}"
    else:
        cache = f"the KV cache for {plan.limits.max_model_len:,} tokens"
    rest = f", {cache} {gib(needs.cache)} and buffers {gib(needs.buffers)}. That is {gib(sum(needs))}"
    if ways := _Search(settings, plan, replan, draft_model).suggestions():
        advice = f"It would fit with {', or with '.join(map(_spell, ways))}."
    else:
        advice = "No flags would make it fit. Choose a smaller model, or free some memory."
        if plan.device.type == "cuda":
            advice = "Choose a smaller or more quantized model, or use more GPUs with --tensor-parallel-size."
    kept = f" as a CPU keeps them for {str(plan.dtype).removeprefix('torch.')}" * (plan.device.type == "cpu")
    raise StartupError(
        f"Too little memory: the weights need {gib(needs.weights)}{kept}{rest if needs.cache else ''}, "
        f"and {plan.device} has {gib(available)} to use. {advice}"
    )


def longest_fit(
    settings: Settings, plan: Plan, replan: Callable[[Settings], Plan], draft_model: Decoder | None
) -> int:
    """The longest context that fits with a margin. If none does, the shortest, which `check_fit` judges."""
    whole = plan.limits.max_model_len
    fits = _Search(settings, plan, replan, draft_model).fits_under(())
    lengths = [*range(_LENGTH_STEP, whole, _LENGTH_STEP), whole]
    fitting = bisect_left(lengths, True, key=lambda length: not fits(length))
    if plan.device.type == "cpu" and fitting < len(lengths):
        # All ranks and replicas share main memory, and half is left to the stages that have yet to start.
        executors = settings.replicas.get("executor", settings.data_parallel_size)
        fitting //= 2 * executors * settings.tensor_parallel_size
    return lengths[max(fitting - 1, 0)]


def _spell(flags: Flags) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags)


def _savings(settings: Settings, plan: Plan) -> list[Flags]:
    """The ways to need less or to get more, but for a shorter context. Those that change results are last."""
    limits, on_gpu = plan.limits, plan.device.type == "cuda"
    batch = ("max_num_seqs", 32, limits.slots), ("max_num_batched_tokens", 1024, limits.step_tokens)
    ways: list[tuple[Flags, bool]] = [
        (tuple((name, small) for name, small, now in batch if small < now), True),
        ((("gpu_memory_utilization", 0.97),), on_gpu and settings.gpu_memory_utilization < 0.97),
        ((("dtype", "bfloat16"),), plan.dtype.itemsize > 2),
        ((("kv_cache_dtype", "fp8"),), settings.kv_cache_dtype == "auto"),
        ((("quantization", "fp8"),), on_gpu and settings.quantization == "auto"),
    ]
    return [flags for flags, applies in ways if flags and applies]


class _Search:
    def __init__(
        self, settings: Settings, plan: Plan, replan: Callable[[Settings], Plan], draft_model: Decoder | None
    ) -> None:
        self._settings, self._replan, self._draft_model = settings, replan, draft_model
        self._length, savings = plan.limits.max_model_len, _savings(settings, plan)
        sets = (chosen for count in range(len(savings) + 1) for chosen in combinations(savings, count))
        self._choices: list[Flags] = [sum(chosen, ()) for chosen in sets]
        """The fewest flags come first."""
        self.fits_under = functools.cache(self._test_for)

    def suggestions(self) -> list[Flags]:
        """One that shortens the context, and one that keeps it, as far as they exist."""
        whole = self._fewest_for(self._length)
        useful = self._fewest_for(min(_USEFUL_LENGTH, self._length))
        short = self._fewest_for(_LENGTH_STEP) if useful in (None, whole) else useful
        ways = [] if whole is None else [whole]
        if short is None or short == whole:
            return ways
        lengths, fits = range(_LENGTH_STEP, self._length, _LENGTH_STEP), self.fits_under(short)
        longest = lengths[bisect_left(lengths, True, key=lambda length: not fits(length)) - 1]
        return [(*short, ("max_model_len", longest)), *ways]

    def _fewest_for(self, length: int) -> Flags | None:
        return next((flags for flags in self._choices if self.fits_under(flags)(length)), None)

    def _test_for(self, flags: Flags) -> Callable[[int], bool]:
        """Whether a context of some length would fit under these flags."""
        settings = msgspec.structs.replace(self._settings, **dict(flags))
        try:
            plan = self._replan(settings)
        except StartupError:  # This model or device does not take one of the flags.
            return lambda _: False
        available = memory.available_bytes(plan.device, settings.gpu_memory_utilization)
        available -= memory.stranded_bytes(plan)

        def fits(length: int) -> bool:
            shorter = replace(plan, limits=replace(plan.limits, max_model_len=min(length, self._length)))
            needed = sum(memory.needs_of(shorter, settings, self._draft_model))
            return needed * (1 + MARGIN_SHARE) + MARGIN_BYTES <= available

        return fits
