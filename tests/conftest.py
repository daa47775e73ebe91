import gc
import logging
import os
import shutil
import sys
from collections import defaultdict

import pytest

from tests.support import warm
from tests.support.servers import MODEL, THINKING_FLAGS, TINY, Server, any_broker, model_with, own_bus
from tokenbus.infra.process.system_package import program_folder

# These are read when their libraries are imported, which is after this.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Threads that share their cores wait for each other.
# `./run setup` unpacks programs there. Some tests give their servers another home or cache.
os.environ["PATH"] += f"{os.pathsep}{program_folder()}"
warm.install()

WAITING = (
    "tests/e2e/storage",
    "tests/e2e/recovery",
    "tests/gateway/observability",
    "tests/stages/executor/io",
    "tests/e2e",
    "tests/cli",
    "tests/docs",
    "tests/gateway",
    "tests/compatibility",
    "tests/infra",
)
"""Their tests spend much of their time waiting for other processes. The longest come first."""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects that never die, and each full collection would walk them again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        if not shutil.which("nvidia-smi"):  # A GPU needs the memory of dead engines back soon.
            gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Tests import more, and pytest keeps their reports. Later collections need not walk those either."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    with pytest.MonkeyPatch.context() as monkeypatch:
        if os.environ.get("TRITON_INTERPRET") == "1" and "triton" in sys.modules:
            from tests.support.interpreter import speed_up

            speed_up(monkeypatch)
        yield


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker of pytest-xdist runs all of a file, and all of a package, whose files share servers.

    The tests of `smollm` go together and late, since an idle server costs a start's worth of CPU a minute.
    """
    if not hasattr(config, "workerinput"):
        return
    groups = defaultdict(list)
    for item in items:
        folder = item.path.parent
        path = (folder if (folder / "__init__.py").exists() else item.path).relative_to(config.rootpath)
        group = "smollm" if "smollm" in item.fixturenames else str(path)
        item.add_marker(pytest.mark.xdist_group(group))
        groups[group].append(item)
    items[:] = [item for group in interleaved(groups) for item in groups[group]]


def interleaved(groups):
    """Tests that wait run beside tests that compute, so that no core idles. Short ones fill the end."""
    waiting = list(dict.fromkeys(group for start in WAITING for group in groups if group.startswith(start)))
    computing = [group for group in groups if group not in waiting]
    places = {group: at / len(kind) for kind in (waiting, computing) for at, group in enumerate(kind)}
    return sorted(places, key=lambda group: 0.9 if group == "smollm" else places[group])


@pytest.fixture(scope="session", autouse=True)
def default_data_folders(tmp_path_factory):
    """A gateway that is given no data folder keeps its inspector's key in the default one."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def audible_stages():
    """`tokenbus replay` silences their log, and a test may have run it in this process."""
    logging.getLogger("tokenbus.stages").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def broker():
    """The URL of a broker that all tests share. A model name of its own gives a test its own streams."""
    with any_broker() as url:
        yield url


@pytest.fixture(scope="session")
def smollm():
    """SmolLM2-135M with thinking markers. Leave it idle and whole."""
    with Server("--model", MODEL, "--dtype", "float32", *THINKING_FLAGS) as running:
        yield running


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    """`smollm` on tiny random weights, which are far faster. For tests in which a bias picks the tokens."""
    model = model_with(tmp_path_factory.mktemp("babbler") / "model", **TINY)
    with Server(*model, "--served-model-name", "babbler", "--dtype", "float32", *THINKING_FLAGS) as running:
        yield running


@pytest.fixture
def cold(monkeypatch):
    """The test's own processes start as a user's do. See tests/support/warm.py."""
    for name, value in warm.COLD.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def anyio_backend():
    """Runs the tests that are marked `pytest.mark.anyio` on the loop that the stages use."""
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def bus(broker, anyio_backend):
    async with own_bus(broker) as connection:
        yield connection
