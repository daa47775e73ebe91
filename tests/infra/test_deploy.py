"""The files in infra/deploy, as far as they can be held to the product without a container engine."""

import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from tests.support.servers import own_bus, wait_until
from tokenbus.cli import serve, stage
from tokenbus.cli.app import STAGES, app
from tokenbus.cli.requirements import requirements
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import find_nats_server, free_port
from tokenbus.infra.settings import FLAGS, variable_of

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "infra/deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
PREFILL_POOL = "kubernetes/prefill-pool.yaml"
VARIABLES = set(map(variable_of, FLAGS))


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def compose_stages():
    """Each one's words, variables, image, probed port and seconds between SIGTERM and SIGKILL."""
    for name, service in documents("compose.yaml")[0]["services"].items():
        if name != "nats":
            given = {key: value for key, value in service["environment"].items() if value is not None}
            port = int(re.search(r", (\d+)\)", service["healthcheck"]["test"][-1])[1])
            grace = int(service["stop_grace_period"].removesuffix("s"))
            yield service["command"], given, service["build"]["target"], port, grace


def kubernetes_stages():
    [kustomization] = documents("kustomization.yaml")
    common = dict(line.split("=", 1) for line in kustomization["configMapGenerator"][0]["literals"])
    [shared] = documents("kubernetes/every-stage.yaml")[0]["spec"]["template"]["spec"]["containers"]
    resources = [one for name in [*kustomization["resources"], PREFILL_POOL] for one in documents(name)]
    for pod in (one["spec"]["template"]["spec"] for one in resources if one["kind"] == "Deployment"):
        [own] = pod["containers"]
        given = {one["name"]: one.get("value", one["name"]) for one in shared["env"] + own["env"]}
        sleep = own["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in own else 0
        grace = pod.get("terminationGracePeriodSeconds", 30) - sleep
        image, port = own["image"].removeprefix("tokenbus-"), shared["ports"][0]["containerPort"]
        yield own["args"], common | given, image, port, grace


def test_every_variable_that_the_files_name_is_a_setting():
    text = "".join(file.read_text() for file in DEPLOY.rglob("*") if file.is_file())
    assert {"TOKENBUS_NATS_URL"} < set(re.findall(r"TOKENBUS_\w+", text)) <= VARIABLES


@pytest.mark.parametrize("stages", [compose_stages, kubernetes_stages])
def test_each_stage_is_accepted_probed_and_given_time_to_drain(stages, monkeypatch):
    started = {}
    monkeypatch.setattr(stage, "run_stage", started.__setitem__)
    monkeypatch.setattr(serve, "supervise_executor", partial(started.__setitem__, "executor"))
    of_image = dict.fromkeys(VARIABLES) | dict(re.findall(r"(TOKENBUS_\w+)=(\S+)", DOCKERFILE))
    for words, variables, image, port, grace in stages():
        result = CliRunner().invoke(app, words, env=of_image | variables, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        settings = started[name := words[1]]
        assert image == ("full" if name == "executor" else "light")
        assert (settings.host, settings.probe_port) == ("0.0.0.0", port)
        assert bool(settings.api_key) == (name == "gateway")
        assert settings.allow_unauthenticated == (name != "gateway")
        assert grace >= 10 + (settings.drain_timeout if name == "gateway" else 0)
    assert started.keys() == set(STAGES)


def test_the_image_is_built_from_every_folder_and_with_flags_that_exist(capsys):
    kept = set(re.findall(r"^!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert {link.name for link in (ROOT / "src/tokenbus").iterdir() if link.is_symlink()} < kept
    has_torch = {}
    for words, target in re.findall(r"tokenbus requirements (.*) > /(\w+)", DOCKERFILE):
        requirements(shlex.split(words))
        has_torch[target] = "torch" in capsys.readouterr().out
    assert has_torch == {"light": False, "full": True}


def test_triton_caches_its_kernels_in_a_volume():
    home = dict(re.findall(r"^ENV (TRITON_HOME)=(\S+)", DOCKERFILE, re.MULTILINE))
    ask = [sys.executable, "-c", "import triton; print(triton.knobs.cache.dir)"]
    cache = Path(subprocess.check_output(ask, env=home | {"HOME": "/home/tokenbus"}, text=True).strip())
    (volume,) = documents("compose.yaml")[0]["services"]["executor"]["volumes"]
    assert cache.is_relative_to(volume.partition(":")[2])


def test_scaling_asks_for_metrics_that_exist(smollm):
    text = "".join((DEPLOY / name).read_text() for name in ("kubernetes/autoscaling.yaml", PREFILL_POOL))
    names = set(re.findall(r"tokenbus_(\w+)\{", text))
    assert names and names <= smollm.metrics().keys()
    assert "bus_backlog" in smollm.metrics(queue="requests")


@pytest.mark.anyio
async def test_the_broker_holds_a_models_streams_for_a_token_that_looks_like_a_number(tmp_path):
    port, log = free_port(), tmp_path / "log"
    config = (DEPLOY / "nats.conf").read_text().replace("/data", str(tmp_path))
    (tmp_path / "conf").write_text(config.replace("4222", str(port)).replace("8222", "-1"))
    command = [find_nats_server(), "--config", tmp_path / "conf", "--addr", "127.0.0.1", "--log", log]
    log.touch()
    with subprocess.Popen(command, env={"NATS_QUOTED_TOKEN": '"12e4"'}) as broker:  # noqa: ASYNC220
        try:
            wait_until(lambda: "Server is ready" in log.read_text(), timeout=20)
            async with own_bus(f"nats://12e4@127.0.0.1:{port}"):
                assert list(tmp_path.glob("jetstream/*/streams/*_jobs"))
            with pytest.raises(StartupError, match="refused the credentials"):
                async with own_bus(f"nats://127.0.0.1:{port}"):
                    pass
        finally:
            broker.kill()
