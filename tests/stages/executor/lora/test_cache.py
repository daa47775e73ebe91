"""What is refused of an adapter's files, and of the flags that name them."""

import dataclasses
import json
import os
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from tests.stages.executor.harness import save_model
from tests.stages.executor.lora.adapters import save_adapter
from tokenbus.cli.flag_values import join_modules
from tokenbus.cli.settings_parser import parse_settings
from tokenbus.infra.bus.state import restore_named, with_named
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.adapters import Adapter, AdapterSet
from tokenbus.stages.executor.lora.cache import AdapterCache
from tokenbus.stages.executor.lora.files import CONFIG, WEIGHTS, AdapterError
from tokenbus.stages.executor.models.registry import define_decoder

Q = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    base = save_model(folder)
    save_adapter(base, folder / "good")
    return folder, base


@pytest.fixture
def good(original, tmp_path):
    return shutil.copytree(original[0] / "good", tmp_path / "allowed" / "good")


@pytest.fixture
def open_library(original, good):
    def make(**changes):
        settings = Settings(**{"enable_lora": True, "allowed_lora_dirs": (good.parent,)} | changes)
        return AdapterCache(settings, define_decoder(original[0], 256), torch.float32, torch.device("cpu"))

    return make


@pytest.fixture
def refusal(open_library):
    def of(path):
        with pytest.raises(AdapterError) as caught:
            open_library().read(str(path))
        return str(caught.value)

    return of


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"use_dora": True}, "`use_dora`"),
        ({"modules_to_save": ["lm_head"]}, "`modules_to_save`"),
        ({"target_modules": ["lm_head", "q_proj"]}, "lm_head.lora_A"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A, and the embeddings and the head cannot"),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights` 'pissa'"),
        ({"rank_pattern": {"q_proj": 17}}, "rank is 17, and --max-lora-rank is 16"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(original, good, refusal, config, words):
    save_adapter(original[1], good, **config)
    assert words in refusal(good)


@pytest.mark.parametrize("shape", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_an_adapter_of_another_model_is_refused(good, refusal, tmp_path, shape):
    save_adapter(save_model(tmp_path / "other", **shape), good)
    assert "for another model" in refusal(good)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "`peft_type`"),
        ({"bias": "all"}, "`bias`"),
        ({"use_next_year": True}, "`use_next_year`"),
        *(
            ({field.name: True}, f"`{field.name}`")
            for field in dataclasses.fields(LoraConfig)
            if field.metadata.get("is_lora_variant")
        ),
        ({"r": 0}, "invalid"),
        ({"r": 8}, "another model or rank"),
        ({"lora_alpha": float("nan")}, "not numbers"),
        ({"alpha_pattern": {"(": 1}}, "pattern"),
    ],
)
def test_a_bad_config_is_refused(good, refusal, change, words):
    (good / CONFIG).write_text(json.dumps(json.loads((good / CONFIG).read_text()) | change))
    assert words in refusal(good)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda tensors: tensors[Q].fill_(torch.nan), "not numbers"),
        (lambda tensors: tensors[Q].fill_(1e30), "huge"),
        (lambda tensors: tensors.pop(Q), "q_proj.lora_B is missing"),
        (lambda tensors: tensors.update({Q: tensors[Q].int()}), "floating point"),
        (dict.clear, "empty"),
    ],
)
def test_bad_tensors_are_refused(good, refusal, spoil, words):
    tensors = {name: one.clone() for name, one in load_file(good / WEIGHTS).items()}
    spoil(tensors)
    save_file(tensors, good / WEIGHTS)
    assert words in refusal(good)


def test_an_initialisation_that_leaves_the_base_model_alone_is_served(good, open_library):
    eva = {"init_lora_weights": "eva", "eva_config": {"rho": 2.0}}
    (good / CONFIG).write_text(json.dumps(json.loads((good / CONFIG).read_text()) | eva))
    assert open_library().read(str(good)).sites


def test_bad_files_are_refused(good, refusal):
    os.truncate(good / WEIGHTS, 5000)
    assert "damaged" in refusal(good)
    os.truncate(good / WEIGHTS, 2**26)
    assert "too large" in refusal(good)
    (good / WEIGHTS).rename(good / "adapter_model.bin")
    assert "only safetensors" in refusal(good)
    os.mkfifo(good / WEIGHTS)
    assert "not a regular file" in refusal(good)
    for text in ("[]", "{", "[" * 100_000):
        (good / CONFIG).write_text(text)
        assert "invalid" in refusal(good)
    assert "not a valid" in refusal(f"{good}\0")


def test_no_path_leaves_the_allowed_folders(good, refusal, open_library, tmp_path):
    outside = shutil.copytree(good, tmp_path / "allowed-too")
    (good.parent / "out").symlink_to(outside)
    (good.parent / "in").symlink_to(good)
    assert open_library().read(str(good.parent / "in")).digest
    (good / WEIGHTS).unlink()
    (good / WEIGHTS).symlink_to(outside / WEIGHTS)
    paths = [outside, good / "../../allowed-too", good.parent / "out", good, tmp_path / "absent"]
    assert {refusal(path) for path in paths} == {"it is outside the folders of --allowed-lora-dirs"}
    with pytest.raises(AdapterError, match="without --allowed-lora-dirs"):
        open_library(allowed_lora_dirs=()).read(str(outside))


def test_an_adapter_is_fetched_only_with_the_content_that_it_had(original, good, open_library):
    library = open_library()
    adapter = Adapter(name="good", path=str(good), digest=library.read(str(good)).digest)
    assert library.held(adapter) is None
    assert library.fetch(adapter).digest == adapter.digest
    save_adapter(original[1], good, lora_alpha=9)
    with pytest.raises(AdapterError, match="changed"):
        library.fetch(adapter)


def test_a_bad_module_stops_the_start(open_library, tmp_path):
    with pytest.raises(StartupError, match=r"adapter sql from .*: there is no such folder"):
        open_library(lora_modules={"sql": str(tmp_path / "absent")})


def test_modules_are_given_as_to_vllm():
    third = '{"name": "c", "path": "/z,1", "base_model_name": "m"}'
    words = ["serve", "--lora-modules", "a=/x", "b=/y y", "model", "--lora_modules", third, "--port=1"]
    *rest, _, value = join_modules(words)
    assert rest == ["serve", "model", "--port=1"]
    assert parse_settings({"enable_lora": True, "lora_modules": value}).lora_modules == {
        "a": "/x",
        "b": "/y y",
        "c": "/z,1",
    }


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        ("a", "NAME=PATH"),
        ("{a", "NAME=PATH"),
        ("a:b=/x", "no colon"),
        ("a=/x,a=/y", "taken"),
        ("m=/x", "taken"),
    ],
)
def test_bad_modules_are_refused(modules, words):
    with pytest.raises(StartupError, match=words):
        parse_settings({"model": "m", "enable_lora": True, "lora_modules": modules})


def test_modules_are_applied_when_they_change_or_the_server_starts():
    a, b, new_b, live = (Adapter(name=text[0], path="/x", digest=text) for text in ("a1", "b1", "b2", "c1"))
    running = with_named([a, b], AdapterSet()).changed("a", live)
    assert with_named([a, b], running).adapters == [b, live]
    assert with_named([a, b], restore_named(running)).adapters == [a, b, live]
    assert with_named([new_b], restore_named(running)).adapters == [new_b, live]
