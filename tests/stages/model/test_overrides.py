import json
import os

import pytest

from tests.stages.tokenizer import models as m
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.model import checkpoint
from tokenbus.stages.model.checkpoint import fetch
from tokenbus.stages.model.fingerprint import describe_model
from tokenbus.stages.model.overrides import overridden, with_overrides

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
THETA = {"rope_theta": 5.0}
PER_LAYER = {"rope_parameters": {"full_attention": THETA, "sliding_attention": {"rope_theta": 2.0}}}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def served(folder, **overrides):
    return fetch(Settings(model=str(folder), hf_overrides=overrides), weights=False)


def test_an_override_is_the_model_that_was_saved_with_it(tmp_path):
    def described(folder):
        return describe_model(folder, m.load_vocab(folder), m.card_of(folder))

    plain = m.write_model(tmp_path / "plain")
    before = {path: path.read_bytes() for path in plain.iterdir()}
    changed = described(served(plain, rope_scaling=YARN))
    assert changed == described(m.write_model(tmp_path / "saved", config={"rope_scaling": YARN}))
    assert changed["--max-model-len"] == "4096"
    assert changed["model configuration"] != described(served(plain))["model configuration"]
    assert {path: path.read_bytes() for path in plain.iterdir()} == before


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        (
            {"rope_parameters": THETA | YARN},
            {"rope_scaling": None},
            {"rope_parameters": THETA | {"rope_type": "default"}},
        ),
        ({"rope_scaling": YARN}, {"rope_parameters": {"factor": 2}}, {"rope_scaling": YARN | {"factor": 2}}),
        ({"rope_parameters": {"rope_theta": 1}}, THETA, {"rope_parameters": THETA} | THETA),
        (
            {"text_config": {"rope_parameters": THETA, "a": 1}},
            {"rope_scaling": YARN, "a": 2},
            {"text_config": {"rope_parameters": THETA | YARN, "a": 2}},
        ),
        ({"text_config": {"a": 1, "b": 1}}, {"text_config": {"a": 2}}, {"text_config": {"a": 2, "b": 1}}),
        (
            {"rope_parameters": THETA, "a": 1},
            {"text_config": {"rope_parameters": YARN, "a": 2}},
            {"rope_parameters": THETA | YARN, "a": 2},
        ),
        ({"id2label": {"0": "a", "1": "b"}}, {"id2label": {"0": "c"}}, {"id2label": {"0": "c"}}),
        (
            PER_LAYER,
            {"rope_scaling": {"full_attention": YARN}},
            {"rope_parameters": PER_LAYER["rope_parameters"] | {"full_attention": THETA | YARN}},
        ),
    ],
)
def test_keys_land_where_the_decoder_reads_them(config, overrides, expected):
    assert overridden(config, overrides) == expected


@pytest.mark.parametrize(
    ("config", "overrides", "problem"),
    [
        ({}, {"vocab_size": "many"}, r"--hf-overrides .*\$\.vocab_size"),
        ({}, {"rope_scaling": 4}, "JSON object or null"),
        (PER_LAYER, {"rope_scaling": YARN}, "full_attention and sliding_attention"),
    ],
)
def test_a_bad_override_is_refused_by_the_flags_name(config, overrides, problem, tmp_path):
    with pytest.raises(StartupError, match=problem):
        served(m.write_model(tmp_path / "model", config=config), **overrides)


def test_a_cache_that_cannot_be_written_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with pytest.raises(StartupError, match="Set XDG_CACHE_HOME"):
        served(m.write_model(tmp_path / "model"), a=1)


def test_files_that_the_model_gains_or_loses_are_followed(tmp_path, monkeypatch):
    source = m.write_model(tmp_path / "commit")
    folder = with_overrides(source, {"a": 1})
    monkeypatch.setattr(
        checkpoint, "_download_weights", lambda _, into, __: (into / checkpoint.WEIGHTS).touch()
    )
    checkpoint.fetch_weights(Settings(model="org/model"), folder)
    assert (folder / checkpoint.WEIGHTS).samefile(source / checkpoint.WEIGHTS)
    (source / checkpoint.WEIGHTS).unlink()
    assert checkpoint.weight_paths(with_overrides(source, {"a": 1})) == []
    assert json.loads((folder / "config.json").read_text())["a"] == 1
