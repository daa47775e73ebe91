"""Which checkpoints an executor takes as new weights, and what it keeps of them."""

import json
import os
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tests.stages.executor.checkpoints import change_config
from tests.stages.executor.fleet import CARD
from tests.stages.executor.harness import make_engine, make_job, run, save_model
from tests.support.servers import running
from tokenbus.infra.bus.state import read_update, replace_update
from tokenbus.infra.errors import StartupError
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.settings import Settings
from tokenbus.schemas.weights import WeightUpdate
from tokenbus.stages.executor.io.served_weights import ServedWeights, folder_of, launch_of, update_for
from tokenbus.stages.executor.updates import copies
from tokenbus.stages.model.overrides import with_overrides

FILE, NORM, TABLE = "model.safetensors", "model.norm.weight", "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_model(folder, tie_word_embeddings=True)
    return folder


@pytest.fixture
def new(base, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(base, tmp_path / "allowed" / "new")
    change_tensors(folder, {NORM: torch.randn(64)})
    return folder


@pytest.fixture
def settings(new, tmp_path):
    return Settings(allowed_model_dirs=(new.parent,), data_dir=tmp_path / "data")


def change_tensors(folder, changes):
    tensors = load_file(folder / FILE) | changes
    save_file({name: one.clone() for name, one in tensors.items() if one is not None}, folder / FILE)


def check(settings, base, new):
    checked = ServedWeights.describe(settings, base, base, "", None).check(settings, "key", str(new), ())
    return WeightUpdate(key="key", weight_version="1", path=str(new), digests=checked.digests, launches=[])


def swap_tokens(folder):
    described = json.loads((folder / "tokenizer.json").read_text())
    vocab = described["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(described))


def link_outside(folder):
    (folder / FILE).symlink_to((folder / FILE).rename(folder.parents[1] / FILE))


def index(folder, name):
    (folder / FILE).rename(folder.parent / FILE)
    (folder / f"{FILE}.index.json").write_text(json.dumps({"weight_map": {NORM: name}}))


FLAWS = {
    f"it lacks {NORM}": lambda folder: change_tensors(folder, {NORM: None}),
    "it has value_head.weight": lambda folder: change_tensors(folder, {"value_head.weight": torch.ones(1)}),
    "it has lm_head.weight": lambda folder: change_tensors(folder, {"lm_head.weight": torch.ones(3, 64)}),
    r"is float \[32\], and the served": lambda folder: change_tensors(folder, {NORM: torch.ones(32)}),
    r"is I8 \[64\]": lambda folder: change_tensors(folder, {NORM: torch.ones(64, dtype=torch.int8)}),
    f"its {NORM} has a value that is NaN": lambda folder: change_tensors(
        folder, {NORM: torch.arange(64.0).sub(1).sqrt()}
    ),
    "or infinite": lambda folder: change_tensors(folder, {NORM: 1 / torch.arange(64, dtype=torch.bfloat16)}),
    "differs .* in rms_norm_eps": lambda folder: change_config(folder, rms_norm_eps=0.1),
    "differs .* in auto_map": lambda folder: change_config(folder, auto_map={"AutoModel": "own.Model"}),
    "another vocabulary": swap_tokens,
    "cut short": lambda folder: os.truncate(folder / FILE, 5000),
    "damaged .*allowed/new/config.json": lambda folder: (folder / "config.json").write_text("{"),
    "it has no config.json": lambda folder: (folder / "config.json").unlink(),
    "never a pickled": lambda folder: (folder / FILE).rename(folder / "pytorch_model.bin"),
    "not a regular file": lambda folder: ((folder / FILE).unlink(), os.mkfifo(folder / FILE)),
    "outside the folders": link_outside,
    "no safetensors file in it": lambda folder: index(folder, f"../{FILE}"),
    "it has no part.safetensors": lambda folder: index(folder, "part.safetensors"),
    "not a folder": shutil.rmtree,
}


@pytest.mark.parametrize("words", FLAWS)
def test_a_bad_checkpoint_is_refused_and_leaves_no_copy(words, settings, base, new):
    FLAWS[words](new)
    with pytest.raises(copies.CheckpointError, match=words):
        check(settings, base, new)
    assert not [*settings.data_dir.glob("weights/*/*/")]


@pytest.mark.parametrize(
    ("value", "narrow", "wide"), [(1e5, "float16", "bfloat16"), (-3.4e38, "bfloat16", "float32")]
)
def test_a_value_must_fit_the_servers_dtype(value, narrow, wide, settings, base, new):
    change_tensors(new, {NORM: torch.tensor([1.0] * 63 + [value])})
    with pytest.raises(copies.CheckpointError, match=f"its {NORM} .* too large for {narrow}"):
        check(replace(settings, dtype=narrow), base, new)
    check(replace(settings, dtype=wide), base, new)


def test_a_file_that_changes_while_it_is_read_is_refused(settings, base, new, monkeypatch):
    def copy_and_write(original, copy, _):
        copy.write(original.read())
        if copy.name.endswith(FILE):
            before = (new / FILE).stat()
            while (new / FILE).stat().st_ctime_ns == before.st_ctime_ns:  # The clock is coarse.
                with (new / FILE).open("r+b") as file:
                    os.pwrite(file.fileno(), b"1234", before.st_size - 4)
                os.utime(new / FILE, ns=(before.st_atime_ns, before.st_mtime_ns))

    monkeypatch.setattr(shutil, "copyfileobj", copy_and_write)
    with pytest.raises(copies.CheckpointError, match="changed while it was read"):
        check(settings, base, new)


def test_a_copy_does_not_fill_the_disk(settings, base, new, monkeypatch):
    monkeypatch.setattr(copies, "SPARE_BYTES", 2**60)
    with pytest.raises(copies.CheckpointError, match="no room"):
        check(settings, base, new)


def test_what_a_trainer_saves_differently_is_the_same_model(settings, base, new):
    """Another type, a stored head, an older spelling of the config, and none of the server's overrides."""
    tensors = {name: one.bfloat16() for name, one in load_file(new / FILE).items()}
    change_tensors(new, tensors | {"lm_head.weight": tensors[TABLE]})
    config = json.loads((new / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "dtype": "bfloat16"}
    (new / "config.json").write_text(json.dumps(config))
    (new / "own_code.py").touch()
    overrides = {"rms_norm_eps": 0.1}
    settings, base = replace(settings, hf_overrides=overrides), with_overrides(base, overrides)
    served = folder_of(check(settings, base, new), settings, base, print)
    assert not (served / "own_code.py").exists()
    tokens = [
        run(make_engine(folder), [make_job([1, 2, 3], 6)])[0].tokens
        for folder in (served, with_overrides(new, overrides), base)
    ]
    assert tokens[0] == tokens[1] != tokens[2]


def test_a_machine_without_the_copy_takes_only_the_very_same_weights(settings, base, new, tmp_path):
    update = check(settings, base, new)
    served = folder_of(update, replace(settings, data_dir=tmp_path / "second"), base, print)
    assert (served / FILE).read_bytes() == (new / FILE).read_bytes()
    with pytest.raises(StartupError, match="another --quantization"):
        folder_of(update, replace(settings, quantization="fp8"), base, print)
    change_tensors(new, {NORM: torch.zeros(64)})
    with pytest.raises(StartupError, match="changed since the update"):
        folder_of(update, replace(settings, data_dir=tmp_path / "third"), base, print)
    assert folder_of(update, settings, base, print).is_relative_to(settings.data_dir)


@pytest.mark.anyio
async def test_other_flags_join_an_update_that_is_being_served_and_else_end_it(
    bus, broker, settings, base, new
):
    settings = replace(settings, nats_url=broker, served_model_name=bus.streams.model)
    changes = [{}, {"model": "/elsewhere"}, {"allowed_model_dirs": ()}, {"weight_version": "again"}]
    same, moved, closed, renamed = ((own := replace(settings, **one), launch_of(own, "")) for one in changes)
    update = replace(check(settings, base, new), launches=[same[1]])
    await replace_update(bus, update, 0)
    async with running(beat(bus, "executor", "executor-1", CARD, Vitals)):
        assert (await update_for(*moved)).key == update.key
        with pytest.raises(StartupError, match=r"running workers .* have the updated weights 1"):
            await update_for(*closed)
    assert [(await update_for(*one)).key for one in (same, moved)] == [update.key] * 2
    assert await update_for(*renamed) is (await read_update(bus))[0] is None
    assert not [*settings.data_dir.glob("weights/*/*/")]
