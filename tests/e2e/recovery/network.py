"""Network namespaces on a bridge that has a namespace of its own. The machine's network is not touched."""

import ctypes
import os
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.servers import TOKENBUS, environment

IP = shutil.which("ip", path=os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"]))
CLONE_NEWNET = 0x40000000
NAMESPACES = "/var/run/netns"
ENTER = f"""import ctypes, os
with open({{!r}}, "rb") as namespace:
    if ctypes.CDLL(None).setns(namespace.fileno(), {CLONE_NEWNET}):
        os._exit(1)
"""
HUB = "hub"


class Network:
    def __init__(self):
        self._prefix = f"tokenbus-{secrets.token_hex(4)}-"
        self._hosts = []
        self._processes = []

    def __enter__(self):
        if IP is None or os.geteuid() != 0:
            pytest.skip("network namespaces need root and iproute2")
        try:
            self._create(HUB)
            # Given no address, it would take its lowest port's, and be out of reach as ports come and go.
            self._ip(HUB, "link add name switch address 02:00:00:00:00:01 type bridge")
            self._configure(HUB, "switch")
        except subprocess.CalledProcessError as error:
            self.__exit__()
            pytest.skip(f"this machine does not allow network namespaces: {error.stderr.strip()}")
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()
        for host in self._hosts:
            subprocess.run([IP, "netns", "delete", self._prefix + host], check=True)

    def address(self, host):
        return f"10.77.0.{self._hosts.index(host) + 1}"

    def add(self, host):
        self._create(host)
        self._ip(HUB, f"link add name {self._port(host)} type veth peer name eth0 netns {self._prefix}{host}")
        self._ip(HUB, f"link set dev {self._port(host)} master switch up")
        self._configure(host, "eth0")

    def start(self, host, command, **options):
        process = subprocess.Popen([IP, "netns", "exec", self._prefix + host, *map(str, command)], **options)
        self._processes.append(process)
        return process

    def start_tokenbus(self, host, words, home, **options):
        """It enters the namespace by itself, so that tests/support/warm.py can fork it like any other."""
        (home / "sitecustomize.py").write_text(ENTER.format(f"{NAMESPACES}/{self._prefix}{host}"))
        path = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
        env = environment({"HOME": str(home), "XDG_STATE_HOME": str(home), "PYTHONPATH": path})
        self._processes.append(subprocess.Popen([*TOKENBUS, *words], cwd=home, env=env, **options))
        return self._processes[-1]

    def cut(self, host):
        """Its packets vanish, and neither end is told."""
        self._ip(HUB, f"link set dev {self._port(host)} nomaster")

    def heal(self, host):
        self._ip(HUB, f"link set dev {self._port(host)} master switch")

    def call(self, host, function):
        """Run it on a thread that is in that host's namespace."""

        def inside():
            with Path(NAMESPACES, self._prefix + host).open("rb") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def _create(self, host):
        subprocess.run([IP, "netns", "add", self._prefix + host], check=True, capture_output=True, text=True)
        self._hosts.append(host)
        self._ip(host, "link set dev lo up")

    def _configure(self, host, device):
        self._ip(host, f"address add {self.address(host)}/24 dev {device}")
        self._ip(host, f"link set dev {device} up")

    def _port(self, host):
        return f"port{self._hosts.index(host)}"

    def _ip(self, host, words):
        command = [IP, "-netns", self._prefix + host, *words.split()]
        subprocess.run(command, check=True, capture_output=True, text=True)
