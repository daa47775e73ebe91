"""What a model needs, told from its config: against what loading takes, and under the suggested flags."""

import re

import pytest
import torch

from benchmarks.make_model import write_model
from tests.stages.executor.checkpoints import MOE, change_config, save_checkpoint
from tests.stages.executor.harness import DEVICE, make_engine, save_model
from tests.stages.executor.hybrids import save_published
from tests.stages.executor.pooling.tiny import save as save_pooling
from tests.stages.executor.quantized.writers import Awq, Fp8, Gptq, Packed
from tests.stages.executor.windowed import save_windowed
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor import loader
from tokenbus.stages.executor.models.registry import choose_definition
from tokenbus.stages.executor.worker import fit, memory
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.vocab import Vocab

GIB = 2**30
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
SPARSE = WIDE | MOE | {"moe_intermediate_size": 128, "mlp_only_layers": [0]}
GEMMA = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
"""Like published sizes, these need no padding when a CPU packs them."""


def bytes_held(root):
    """Of every tensor that can be reached from it. What a CPU has packed is opaque, and has 16 bits."""
    sizes, seen, waiting = {}, set(), [root]
    while waiting:
        if id(one := waiting.pop()) in seen:
            continue
        seen.add(id(one))
        if type(one).__name__ == "Halves" or getattr(one, "is_mkldnn", False):
            sizes[id(one)] = 2 * one.shape.numel()
        elif isinstance(one, torch.Tensor):
            sizes[one.untyped_storage().data_ptr()] = one.untyped_storage().nbytes()
        elif isinstance(one, list | tuple):
            waiting += one
        elif type(one).__module__.startswith("tokenbus") and hasattr(one, "__dict__"):
            waiting += vars(one).values()
    return sum(sizes.values())


MODELS = {
    "unquantized and tied": lambda at: save_checkpoint(at, "Qwen3Moe", tie_word_embeddings=True, **SPARSE),
    "awq with a module skipped": lambda at: save_checkpoint(
        at, "Qwen3Moe", writer=Awq(), skipped=["model.layers.0.mlp.up_proj"], **SPARSE
    ),
    "gptq": lambda at: save_checkpoint(at, "Qwen3Moe", writer=Gptq(128), **SPARSE),
    "a hybrid in compressed-tensors": lambda at: save_published(at, "dense", writer=Packed(), **WIDE),
    "fp8 by channel": lambda at: save_checkpoint(at, "Qwen3", writer=Fp8("channel"), **WIDE),
    "gemma 4": lambda at: save_windowed(at, "gemma with experts", **GEMMA),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_take_a_little_more_than_the_config_tells(name, either_form, tmp_path):
    MODELS[name](tmp_path)
    loaded = make_engine(tmp_path, dtype="bfloat16", enforce_eager=True).worker.runner.model
    told = memory.weight_bytes(
        choose_definition(Settings(), tmp_path, 256), torch.bfloat16, torch.device(DEVICE)
    )
    assert told <= bytes_held(loaded) < 1.05 * told


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_float32_weights_that_a_cpu_keeps_in_16_bits_count_as_that(load_format, tmp_path):
    save_model(tmp_path, "Qwen3Moe", tie_word_embeddings=True, **SPARSE).bfloat16().save_pretrained(tmp_path)
    loaded = make_engine(tmp_path, dtype="float32", device="cpu", load_format=load_format).worker.runner.model
    told = memory.weight_bytes(
        choose_definition(Settings(), tmp_path, 256), torch.float32, torch.device("cpu")
    )
    assert told <= bytes_held(loaded) < 1.05 * told


def check(folder, **flags):
    """The flags of each suggestion, or None if the model fits."""
    settings = Settings(model=str(folder), **flags)
    try:
        loader.check_model(settings, load_card(settings, folder, Vocab.load(folder)), folder)
    except StartupError as refusal:
        assert re.fullmatch(
            r"Too little memory: the weights need [\d.]+ GiB.* has [\d.]+ GiB to use\. .*", str(refusal)
        )
        ways = str(refusal).partition("It would fit with")[2].removesuffix(".").split(", or with")
        parsed = (re.findall(r"--(\S+) (\S+)", way) for way in ways if way)
        return [{name.replace("-", "_"): number(value) for name, value in way} for way in parsed]
    return None


def number(text):
    return int(text) if text.isdecimal() else float(text) if "." in text else text


@pytest.mark.parametrize("family", ["Qwen3", "Gemma", "hybrid"])
def test_it_refuses_only_what_would_fail_and_suggests_only_what_starts(family, monkeypatch, tmp_path):
    """The budget shrinks by what the model holds, as real memory would. Transformers defines Gemma."""
    sizes = WIDE | {"max_position_embeddings": 32768, "eos_token_id": 0}
    save_published(tmp_path, "dense", **sizes) if family == "hybrid" else save_model(
        tmp_path, family, **sizes
    )
    budget, cache_blocks = 0, memory.cache_blocks

    def after_loading(runner, settings):
        network = getattr(runner.model, "network", None)
        held = bytes_held(list(network.parameters()) if network else runner.model)
        with monkeypatch.context() as patch:
            patch.setattr(memory, "available_bytes", lambda *_: budget - held)
            return cache_blocks(runner, settings)

    def starts(max_model_len=32768, **flags):
        usual = {
            "dtype": "auto",
            "max_num_seqs": None,
            "max_num_batched_tokens": None,
            "num_gpu_blocks_override": None,
        }
        try:
            return bool(make_engine(tmp_path, max_model_len=max_model_len, **usual | flags, device="cpu"))
        except StartupError:
            return False

    monkeypatch.setattr(memory, "available_bytes", lambda *_: budget)
    monkeypatch.setattr(memory, "cache_blocks", after_loading)
    monkeypatch.setattr(fit, "MARGIN_BYTES", 2**23)  # RoPE's table is most of what is left out.
    settings = Settings(model=str(tmp_path), device="cpu")
    plan = loader._plan(settings, load_card(settings, tmp_path, Vocab.load(tmp_path)), tmp_path)
    budget = sum(memory.needs_of(plan, settings, None))
    assert check(tmp_path, device="cpu") is None
    budget -= 1
    assert not starts()
    shorter, whole = check(tmp_path, device="cpu")
    assert shorter.keys() == {"max_model_len"} and "max_model_len" not in whole
    card = load_card(settings, tmp_path, Vocab.load(tmp_path))
    assert loader.longest_context(settings, card, tmp_path) == shorter["max_model_len"] // 512 * 256
    assert starts(**shorter) and starts(**whole)


def test_a_pooling_model_is_refused_from_its_config_too(tmp_path):
    save_pooling(tmp_path, "BertModel")
    assert check(tmp_path) is None
    change_config(tmp_path, intermediate_size=2**36)
    assert check(tmp_path) == []


@pytest.fixture
def card_of(monkeypatch):
    """A GPU with that many GiB free, which nothing may touch."""

    def pretend(gib):
        monkeypatch.setattr(loader, "choose_device", lambda _: torch.device("cuda", 0))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
        monkeypatch.setattr(memory, "available_bytes", lambda _, share: int(gib * GIB * share))

    return pretend


def test_a_suggestion_leaves_room_for_what_loading_strands(card_of, tmp_path):
    """On an H200 limited to 9 GiB, this model had room for 13,632 tokens once it was loaded."""
    write_model("qwen3-8b-awq", tmp_path)
    card_of(9)
    shorter = check(tmp_path, max_num_seqs=32, max_num_batched_tokens=256, gpu_memory_utilization=1)[0]
    assert 8192 < shorter["max_model_len"] < 13632


def test_published_shapes_on_common_cards(card_of, tmp_path):
    write_model("qwen3.5-27b-awq", tmp_path)
    card_of(24e9 / GIB)
    assert check(tmp_path, max_model_len=16384, max_num_seqs=32, max_num_batched_tokens=2048) is None
    [way] = check(tmp_path)
    assert way["max_model_len"] >= 8192 and check(tmp_path, **way) is None
    card_of(16)
    assert check(tmp_path) == []

    change_config(tmp_path, quantization_config=None)
    card_of(40)
    [way] = check(tmp_path)
    assert way["quantization"] == "fp8" and check(tmp_path, **way) is None
