import os
import shutil
from pathlib import Path

import pytest

from tests import warm
from tests.rig import MODEL, THINKING_FLAGS, Server, any_broker, own_bus

# These are read when their libraries are imported, which is after this.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Threads that share their cores wait for each other.
warm.install()

SLOW = ("tests/recovery", "tests/gateway", "tests/test_parity", "tests/test_speculation", "tests/cli")
"""Workers take these first, so that none is left alone with a long one at the end."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker of pytest-xdist runs all of a file, and all of a folder that has fixtures of its own."""
    if not hasattr(config, "workerinput"):
        return
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW))
    for item in items:
        folder = item.path.parent
        shares = folder != Path(__file__).parent and (folder / "conftest.py").exists()
        group = (folder if shares else item.path).relative_to(config.rootpath)
        item.add_marker(pytest.mark.xdist_group(str(group)))


@pytest.fixture(scope="session")
def broker():
    """The URL of a broker that all tests share. A model name of its own gives a test its own streams."""
    with any_broker() as url:
        yield url


@pytest.fixture(scope="session")
def server():
    """SmolLM2-135M with thinking markers, shared by all tests. Leave it idle and whole."""
    with Server("--model", MODEL, "--dtype", "float32", *THINKING_FLAGS) as running:
        yield running


@pytest.fixture
def cold(monkeypatch):
    """The test's own processes start as a user's do. See tests/warm.py."""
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
