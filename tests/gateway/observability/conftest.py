import os
import shutil
import subprocess
import sys

import pytest

from tests.gateway.observability.collector import over_grpc
from tests.gateway.observability.lines import SKEWS, Lines
from tests.support.servers import THINKING_FLAGS, TINY, Server, model_with

SKEW = f"""
import sys, time
if skew := {SKEWS}.get(sys.orig_argv[-1]):
    time.time = lambda true=time.time: true() + skew
    # In a forked process, it has the true one.
    if scan := sys.modules.get("tokenbus.infra.diagnostics.history.scan"):
        scan.wall_clock = time.time
"""


@pytest.fixture(scope="package")
def collector():
    with over_grpc() as running:
        yield running


@pytest.fixture(scope="package")
def skewed(tmp_path_factory, collector):
    """A tiny model behind two gateways. Each stage's clock is wrong by minutes, and the broker's is ours."""
    folder = tmp_path_factory.mktemp("evidence")
    (folder / "sitecustomize.py").write_text(SKEW)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    env = {"PYTHONPATH": os.pathsep.join(paths), "OTEL_BSP_SCHEDULE_DELAY": "50", "OMP_NUM_THREADS": "1"}
    flags = [*model_with(folder / "tiny", **TINY), "--served-model-name", "tiny", *THINKING_FLAGS]
    flags += ["--replicas", "gateway=2", "--max-num-seqs", 2, "--dtype", "float32"]
    flags += ["--request-log", folder / "log", "--otlp-traces-endpoint", collector.url]
    with Server(*flags, env=env) as running:
        running.lines = Lines(folder / "log")
        yield running


@pytest.fixture
def lines(tmp_path):
    return Lines(tmp_path / "requests.jsonl")


@pytest.fixture(scope="package")
def promtool():
    binary = shutil.which("promtool") or shutil.which("promtool", path=f"{sys.prefix}/bin")
    if binary is None:
        pytest.skip("promtool is not installed, and ./run gets it only from apt")

    def run(*words, given=None):
        done = subprocess.run([binary, *words], input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run
