import subprocess
import sys

import pytest

from tests.support.servers import environment
from tokenbus.infra.errors import StartupError
from tokenbus.stages.executor.worker.device import device_of_replica


@pytest.mark.parametrize(
    ("device", "gpus", "expected"),
    [
        ("auto", 0, ["auto", "auto"]),
        ("cpu", 4, ["cpu", "cpu"]),
        ("auto", 2, ["cuda:0", "cuda:1"]),
        ("cuda:2", 4, ["cuda:2", "cuda:3"]),
    ],
)
def test_each_executor_has_a_gpu_of_its_own(device, gpus, expected):
    assert [device_of_replica(device, index, 2, gpus) for index in range(2)] == expected


@pytest.mark.parametrize(("device", "gpus"), [("auto", 1), ("cuda", 0), ("cuda:3", 4)])
def test_too_few_gpus_are_refused(device, gpus):
    with pytest.raises(StartupError, match="need 2 GPUs"):
        device_of_replica(device, 0, 2, gpus)


WITHOUT_TRITON = """
import sys, torch
sys.modules["triton"] = None
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor import loader
loader.choose_device = torch.device
loader._load_model(Settings(device="cuda"), None, None, print, None, None)
"""


def test_a_gpu_without_triton_is_refused_before_the_model_is_read():
    done = subprocess.run([sys.executable, "-P", "-c", WITHOUT_TRITON], capture_output=True, text=True)
    assert "StartupError: A GPU needs Triton 3.6 or later: import of triton" in done.stderr.splitlines()[-1]


WITH_GPUS = """
import sys, torch
torch.cuda.device_count = lambda: int(sys.argv[1])
from tokenbus.kernels.backend import TRITON_ERROR
print(TRITON_ERROR is None, "triton" in sys.modules)
"""


@pytest.mark.parametrize("gpus", [0, 1])
def test_triton_is_imported_only_for_a_gpu(gpus):
    command = [sys.executable, "-P", "-c", WITH_GPUS, str(gpus)]
    printed = subprocess.check_output(command, env=environment(), text=True)
    assert printed.split() == [str(bool(gpus))] * 2
