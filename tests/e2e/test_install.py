"""The wheel, built from the sdist, in environments that hold it and its declared requirements alone.

Nothing is downloaded: the requirements are links into this environment. The checkout cannot be imported.
"""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from contextlib import ExitStack
from importlib.metadata import distribution
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement

from tests.cli.debugging import SHAPE
from tests.stages.tokenizer.models import write_model
from tests.support.servers import TOKENBUS, Server, environment, frozen, wait_until
from tokenbus.infra.process.broker import find_nats_server, free_port

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/tokenbus"
OUTSIDE = {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "ignore_eos": True, "seed": 1}


def build(kind, source, into):
    script = f"from setuptools import build_meta; build_meta.build_{kind}({str(into)!r})"
    subprocess.run([sys.executable, "-P", "-c", script], cwd=source, check=True, stdout=subprocess.DEVNULL)
    [built] = into.iterdir()
    return built


def needed(requirements, extras=(), seen=None):
    """The installed distributions that these requirements lead to."""
    seen = {} if seen is None else seen
    for one in map(Requirement, requirements):
        wanted = not one.marker or any(one.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if wanted and (key := (one.name, *one.extras)) not in seen:
            seen[key] = distribution(one.name)
            needed(seen[key].requires or (), one.extras, seen)
    return seen.values()


class Installation:
    def __init__(self, folder, wheel, *flags):
        venv.create(folder, symlinks=True)
        self.folder, self.command = folder, str(folder / "bin/tokenbus")
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "--isolated", "--quiet"]
        subprocess.run(
            [*pip, "install", "--no-deps", "--no-index", wheel], env=environment(OUTSIDE), check=True
        )
        listed = self.run("requirements", *flags)  # while nothing else is installed
        assert listed.returncode == 0, listed.stderr
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        for found in needed(listed.stdout.splitlines()):
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (self.site / name).is_symlink():
                    (self.site / name).symlink_to(found.locate_file(name))

    def run(self, *words):
        options = {"cwd": self.folder, "env": environment(OUTSIDE), "timeout": 120}
        return subprocess.run([self.command, *words], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    shutil.copytree(ROOT, folder / "checkout", symlinks=True, ignore=litter)
    with tarfile.open(build("sdist", folder / "checkout", folder / "sdist")) as sdist:
        sdist.extractall(
            folder / "unpacked", **({"filter": "data"} if hasattr(tarfile, "data_filter") else {})
        )
    shutil.rmtree(folder / "checkout")
    return build("wheel", next((folder / "unpacked").iterdir()), folder / "wheel")


@pytest.fixture(scope="module")
def light(wheel, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("light"), wheel, "--light")


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return (
        "--model",
        str(write_model(tmp_path_factory.mktemp("model"), config=SHAPE)),
        "--load-format",
        "dummy",
    )


@pytest.fixture(scope="module")
def installed(wheel, flags, tmp_path_factory):
    whole = Installation(tmp_path_factory.mktemp("whole"), wheel)
    (whole.folder / "bin/nats-server").symlink_to(find_nats_server())
    server = Server(*flags, env=OUTSIDE)
    server.command[: len(TOKENBUS)] = "env", "-C", whole.folder, whole.command
    with server:
        yield server


def test_the_wheel_holds_every_module_the_inspectors_files_and_the_licence(wheel):
    folders = [link for link in PACKAGE.iterdir() if link.is_symlink()]
    files = [file for folder in folders for file in folder.rglob("*.py")]
    files += [*PACKAGE.glob("*.*"), *PACKAGE.glob("gateway/observability/inspector/static/*")]
    files += PACKAGE.glob("kernels/cpu/*.[ch]")
    with zipfile.ZipFile(wheel) as packed:
        names = set(packed.namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == {str(file.relative_to(PACKAGE.parent)) for file in files}
    assert any(name.endswith("/licenses/LICENSE") for name in metadata)


def test_an_installed_wheel_serves_a_chat_and_the_inspector(installed):
    reply = installed.http.post("/v1/chat/completions", json=CHAT).raise_for_status().json()
    assert reply["usage"]["completion_tokens"] == 8
    script = installed.http.get("/ui/static/main.js").raise_for_status()
    assert script.content == (ROOT / "gateway/observability/inspector/static/main.js").read_bytes()


def test_the_light_requirements_are_the_projects_without_torch_and_triton(light):
    def listed(*flags):
        return set(map(Requirement, light.run("requirements", *flags).stdout.splitlines()))

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    whole, otel = (
        set(map(Requirement, lines))
        for lines in (project["dependencies"], project["optional-dependencies"]["otel"])
    )
    assert listed("--extra", "otel") == whole | otel
    assert listed("--light") == {one for one in whole if one.name not in ("torch", "triton")}
    assert not [*light.site.glob("torch*"), *light.site.glob("triton*")]


@pytest.mark.parametrize("words", [("serve",), ("stage", "executor")])
def test_an_executor_without_torch_is_one_line(light, words, tmp_path):
    done = light.run(*words, "--data-dir", tmp_path, "--port", str(free_port()))
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "needs torch" in line
    assert not done.stdout and not list(tmp_path.iterdir())


def test_every_other_stage_works_without_torch(installed, light, flags):
    expected = installed.http.post("/v1/chat/completions", json=CHAT).json()["choices"]
    stages, port = ("gateway", "tokenizer", "output-processor", "detokenizer"), free_port()
    own = installed.pids()
    with ExitStack() as stack:
        workers = []
        for stage in stages:
            command = [light.command, "stage", stage, *flags, "--port", str(port)]
            worker = subprocess.Popen(
                command,
                cwd=light.folder,
                env=environment(OUTSIDE | {"TOKENBUS_NATS_URL": installed.nats_url}),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for stage, worker in zip(stages, workers, strict=True):
            assert worker.stdout.readline() == f"The {stage} is ready.\n"
        stack.enter_context(frozen(*(own[stage] for stage in stages)))  # so that only the light ones answer
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False))
        wait_until(lambda: http.get("/health").is_success)
        assert http.post("/v1/chat/completions", json=CHAT, timeout=60).json()["choices"] == expected
