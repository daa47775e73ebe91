"""The real apt and dpkg, on a repository that is a folder, with no package lists, as in a fresh container."""

import hashlib
import os
import shutil
import subprocess
from functools import partial

import pytest

from tests.support.servers import at_once
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process import broker
from tokenbus.infra.process.system_package import Unavailable, program_folder, unpack_program

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")

CONTROL = "Package: nats-server\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: a test's\n"
WORKS = "#!/bin/sh\necho unpacked\n"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    for name in ("etc/apt.conf.d", "state/lists/partial", "repository", "package/DEBIAN", "package/usr/sbin"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "etc/sources.list").write_text(f"deb [trusted=yes] copy:{tmp_path}/repository ./\n")
    folders = {"Etc": "etc", "State": "state", "Cache": "state"}
    config = "".join(f'Dir::{name} "{tmp_path / folder}";\n' for name, folder in folders.items())
    (tmp_path / "apt.conf").write_text(config + 'Dir::State::status "/dev/null";\n')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def publish(script):
        program, deb = tmp_path / "package/usr/sbin/nats-server", tmp_path / "repository/one.deb"
        program.write_text(script)
        program.chmod(0o755)
        (tmp_path / "package/DEBIAN").chmod(0o755)
        (tmp_path / "package/DEBIAN/control").write_text(CONTROL)
        subprocess.run(["dpkg", "--build", tmp_path / "package", deb], check=True, capture_output=True)
        digest = hashlib.sha256(deb.read_bytes()).hexdigest()
        entry = f"{CONTROL}Filename: ./one.deb\nSize: {deb.stat().st_size}\nSHA256: {digest}\n"
        (tmp_path / "repository/Packages").write_text(entry)

    return publish


def test_of_several_that_ask_at_once_one_gets_it_and_says_so(publish):
    publish(WORKS)
    (program_folder() / ".nats-server.unpacking/usr").mkdir(parents=True)  # as after a kill
    said = []
    [path] = set(at_once(*[partial(unpack_program, "nats-server", "nats-server", said.append)] * 4))
    assert said == [f"Getting nats-server with apt-get, into {program_folder()}"]
    assert subprocess.check_output(path, text=True) == "unpacked\n"
    assert {one.name for one in program_folder().iterdir()} == {"nats-server", ".nats-server.lock"}


def test_a_program_that_does_not_run_is_not_kept(publish):
    publish("#!/bin/sh\necho lacks a library >&2\nexit 127\n")
    with pytest.raises(Unavailable, match="nats-server failed: lacks a library"):
        unpack_program("nats-server", "nats-server")
    publish(WORKS)
    assert unpack_program("nats-server", "nats-server").read_text() == WORKS


def test_a_package_that_the_system_lacks_is_named(publish):
    publish(WORKS)
    with pytest.raises(Unavailable, match=r"apt-get failed: E: .* absent"):
        unpack_program("absent", "absent")


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({}, "apt-get .*/repository"),
        ({"PATH": ""}, "none of apt-get, dnf, brew"),
        ({"XDG_CACHE_HOME": os.devnull}, "/dev/null/tokenbus.*: Not a directory"),
    ],
)
def test_a_failure_is_one_line_with_its_cause(publish, monkeypatch, variables, reason):
    monkeypatch.setattr(broker, "find_nats_server", lambda: None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=rf"\A.*{reason}.*Put it on PATH.*\Z"):
        broker.get_nats_server()
