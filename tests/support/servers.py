"""Real processes for tests: a broker, and `tokenbus serve` with ways to look at it from outside."""

import asyncio
import inspect
import json
import os
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tokenbus.infra.bus import Bus
from tokenbus.infra.process.broker import find_nats_server, free_port
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import cancel
from tokenbus.stages.model.checkpoint import fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
APPLE = 11977
"""The token " apple"."""
SHORT_VOCAB = 17408
"""Enough to spell the thinking markers as the whole vocabulary does."""
THINKING_FLAGS = (
    *("--reasoning-start", "<think>"),
    *("--reasoning-end", "</think>"),
    *("--reasoning-force", " Time is up.\n</think>"),
    *("--tool-call-start", "<tool_call>"),
)
THOROUGH = int(os.environ.get("TOKENBUS_TEST_FUZZ", "1"))
"""Multiplies the examples of the fuzzing and property tests. Above 1 they are random too."""
LARGE = os.environ.get("TOKENBUS_TEST_LARGE") == "1"
TOKENBUS = (sys.executable, "-m", "tokenbus")
PLAIN_HTTP = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
"""For httpx, which would otherwise read every root certificate for each client."""
TINY = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 64}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def planting(folder):
    """Variables with which each of a server's processes first runs that folder's sitecustomize.py."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


UNHURRIED = planting(Path(__file__).with_name("unhurried"))
"""For a server whose tests keep requests open that they never mean to finish."""


def model_with(folder, **config):
    """Flags for random weights of another shape, with the commonest tokens of the demonstration model."""
    unwanted = shutil.ignore_patterns("*.safetensors", "vocab.json", "merges.txt", "tokenizer.json")
    shutil.copytree(_demonstration_folder(), folder, ignore=unwanted)
    (folder / "tokenizer.json").write_text(_short_tokenizer())
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"vocab_size": SHORT_VOCAB} | config))
    return "--model", str(folder), "--load-format", "dummy", "--device", "cpu"


@cache
def _demonstration_folder():
    return fetch(Settings(), weights=False)


@cache
def _short_tokenizer():
    """Loading a vocabulary, and drawing from it, are most of what a tiny model's server does."""
    whole = json.loads((_demonstration_folder() / "tokenizer.json").read_text())
    model = whole["model"]
    model["vocab"] = kept = {token: at for token, at in model["vocab"].items() if at < SHORT_VOCAB}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [[a, b] for a, b in pairs if a in kept and b in kept and a + b in kept]
    return json.dumps(whole)


def wait_until(condition, timeout=60):
    """Poll until `condition()` is true, and return its value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s: {condition}"
        time.sleep(min(0.02 + waited / 20, 0.2))  # Asking takes CPU from what is waited for.
    return value


def at_once(*calls):
    """Their results. Requests that share a batch cost little more than one."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


async def eventually(condition, seconds=30):
    """`wait_until` for asynchronous tests. The condition may be asynchronous too."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


@asynccontextmanager
async def running(coroutine):
    """Run it beside the block, and raise what it raises."""
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        cancel(task)
        with suppress(asyncio.CancelledError):
            await task


@asynccontextmanager
async def own_bus(url, **settings):
    """A connection whose streams no other test uses."""
    bus = await Bus.connect(Settings(nats_url=url, **{"model": secrets.token_hex(4)} | settings), "test")
    try:
        yield bus
    finally:
        await bus.close()


async def take(source, count):
    """The next items of an asynchronous iterator."""
    async with asyncio.timeout(30):
        return [await anext(source) for _ in range(count)]


def environment(extra=None):
    """This process's variables, without the developer's own settings. Servers could not share a GPU.

    They have no standby, which would be a second start's worth of CPU, unless they are given `--standby`.
    Like a user's, they do not ask for Triton's interpreter, and so run without Triton.
    """
    left_out = ("TOKENBUS_", "TRITON_INTERPRET")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
    return inherited | {"TOKENBUS_DEVICE": "cpu", "TOKENBUS_STANDBY": "0"} | (extra or {})


def metric_totals(text, labels):
    totals = {}
    for line in text.split("\n"):
        for sample in _samples_on(line):
            if labels.items() <= sample.labels.items():
                name = sample.name.removeprefix("tokenbus_")
                totals[name] = totals.get(name, 0) + sample.value
    return totals


@lru_cache(2**14)
def _samples_on(line):
    """The parser is slow, and few lines change between two polls."""
    return [sample for family in text_string_to_metric_families(line) for sample in family.samples]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def freeze(*pids):
    """Stop them. A signal only asks for that, and a process's other threads run on until each has seen it."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(map(_is_stopped, pids)))


def thaw(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def frozen(*pids):
    freeze(*pids)
    try:
        yield
    finally:
        thaw(*pids)


def _is_stopped(pid):
    with suppress(psutil.NoSuchProcess):  # a thread that has just ended
        threads = psutil.Process(pid).threads()
        return all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in threads)
    return False


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


class Broker:
    """A local nats-server that a test may kill and start again. `config` is added to its file."""

    def __init__(self, config="", jetstream=True):
        self._folder = tempfile.TemporaryDirectory(prefix="tokenbus-broker-")
        self.folder = Path(self._folder.name)
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        # Each test's model reserves the limits of its streams, and takes none of that disk.
        storage = 'jetstream { store_dir: ".", max_file_store: 65536GB }' if jetstream else ""
        (self.folder / "conf").write_text(f'listen: "127.0.0.1:{self.port}"\n{storage}\n{config}\n')

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def start(self):
        binary = find_nats_server()
        assert binary, "this test needs nats-server: run ./run setup"
        self.process = subprocess.Popen([binary, "-c", "conf", "-l", "log"], cwd=self.folder)
        wait_until(self._listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, "nats-server exited"
        return listens(self.port)


@contextmanager
def any_broker():
    """The URL of a local broker or, where there is no nats-server, of one in Docker."""
    if find_nats_server():
        with Broker() as broker:
            yield broker.url
    else:
        from testcontainers.community.nats import NatsContainer

        with NatsContainer("nats:2.10").with_command("--jetstream") as container:
            yield container.nats_uri()


class Server:
    """`with Server("--dtype", "float32") as server:` runs `tokenbus serve` on a free port, until ready."""

    def __init__(self, *flags, env=None, data_dir=None):
        self._folder = tempfile.TemporaryDirectory(prefix="tokenbus-server-")
        self._log = Path(self._folder.name, "log")
        self._env = environment(env)
        self.data_dir = Path(data_dir or Path(self._folder.name, "data"))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = [
            *TOKENBUS,
            "serve",
            *map(str, ("--port", self.port, "--data-dir", self.data_dir, *flags)),
        ]
        self.http = httpx.Client(base_url=self.url, timeout=120, **PLAIN_HTTP)
        self.http.event_hooks["request"].append(self._sign_in)

    def __enter__(self):
        self.start()
        try:
            wait_until(self._is_ready, timeout=240)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Start it without waiting. The caller must `stop` it."""
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(self.command, env=self._env, stdout=log, stderr=log)

    def stop(self):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(15)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        print(self.log)  # pytest shows it when a test fails

    @property
    def log(self):
        """Its standard output and error so far."""
        return self._log.read_text()

    @property
    def nats_url(self):
        return (self.data_dir / "broker.url").read_text().strip()

    @property
    def inspector_key(self):
        """None if it has an admin key."""
        path = self.data_dir / "inspector.key"
        return path.read_text().strip() if path.exists() else None

    @cached_property
    def client(self):
        http = openai.DefaultHttpxClient(**PLAIN_HTTP)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120, http_client=http
        )

    @cached_property
    def model(self):
        return self.client.models.list().data[0].id

    def metrics(self, **labels):
        """Each metric by its name without "tokenbus_", summed over the series that have these labels."""
        return metric_totals(self.http.get("/metrics").raise_for_status().text, labels)

    def processes(self):
        """Everything that it has started."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def replicas(self):
        """The pids of each stage's running processes, oldest first, by its name, and of "broker"."""
        pids = {}
        for child in psutil.Process(self.process.pid).children():
            try:
                words, born = child.cmdline(), child.create_time()
            except psutil.NoSuchProcess:
                continue
            if "stage" in words:
                pids.setdefault(words[words.index("stage") + 1], []).append((born, child.pid))
            elif words and words[0].endswith("nats-server"):
                pids["broker"] = [(born, child.pid)]
        return {name: [pid for _, pid in sorted(found)] for name, found in pids.items()}

    def pids(self):
        """`replicas`, with only the first of each."""
        return {name: pids[0] for name, pids in self.replicas().items()}

    def _sign_in(self, request):
        if request.url.path.startswith("/ui/") and (key := self.inspector_key):
            request.headers["x-api-key"] = key

    def _is_ready(self):
        assert self.process.poll() is None, f"tokenbus serve exited:\n{self.log}"
        return self.url in self.log


@contextmanager
def worker(stage, server, **settings):
    """One more process on a server's bus."""
    settings = {"model": server.model, "nats_url": server.nats_url, "data_dir": server.data_dir} | settings
    variables = {f"TOKENBUS_{name.upper()}": str(value) for name, value in settings.items()}
    with subprocess.Popen([*TOKENBUS, "stage", stage], env=environment(variables)) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def gateway(server, port=None, **settings):
    """Gives its URL, once it answers."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"

    def answers():
        assert process.poll() is None, "the gateway exited"
        try:
            return httpx.get(f"{url}/health", timeout=60, **PLAIN_HTTP)
        except httpx.ConnectError:
            return None

    with worker("gateway", server, port=port, **settings) as process:
        wait_until(answers)
        yield url
