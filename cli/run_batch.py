"""`tokenbus run-batch`: runs a file through /v1/batches, on a server of its own or on one that runs.

All progress is the server's. A batch's metadata names its input and output, for a later run to find.
"""

import hashlib
import math
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from threading import Thread
from typing import IO, Any, TypeVar, cast

import httpx
import msgspec
import numpy as np
from msgspec.structs import replace
from rich.console import Console

from tokenbus.cli.escape import escaped
from tokenbus.cli.serve import Progress, run_server
from tokenbus.cli.settings_parser import flag_of
from tokenbus.infra.errors import StartupError, UsageError
from tokenbus.infra.process.broker import data_folder, free_port
from tokenbus.infra.settings import Settings

T = TypeVar("T")
Json = dict[str, Any]

POLL_INTERVAL = 0.5
TIMEOUT = 150.0
BRIEF_OUTAGE, MAX_OUTAGE = 10.0, 600.0
"""How long a server that has answered once is waited for: silently, and at most."""
ENDED = ("completed", "failed", "expired", "cancelled")
WHOLE_STEPS = 2**31 - 1
INTERRUPTED = 130
HELD_FLAGS = ("served_model_name", "dtype", "kv_cache_dtype", "model_impl", "lora_modules")
"""They change results, and a server does not hold them to its unfinished work as it does the others."""


@dataclass(frozen=True)
class Job:
    source: str
    target: str
    """Each is a path or a URL."""
    temporary: Path | None

    @property
    def path(self) -> Path | None:
        """The output, if that is an ordinary file."""
        path = Path(self.target).absolute()
        is_special = (
            _is_url(self.target) or path.is_relative_to("/dev") or (path.exists() and not path.is_file())
        )
        return None if is_special else path.resolve()

    @property
    def name(self) -> str:
        return hashlib.sha256(
            f"{socket.gethostname()} {self.path or self.target}".encode(errors="replace")
        ).hexdigest()[:32]

    def scratch(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self.temporary or (self.path and self.path.parent))


def run_batch(job: Job, settings: Settings, base_url: str | None, *, any_port: bool) -> int:
    """Returns the exit status."""
    console = Console(highlight=False, markup=False, soft_wrap=True, stderr=True)
    try:
        with _opened(job) as source:
            if base_url is not None:
                return _run(job, source, _Api(base_url, settings, console), console)
            return _run_on_own_server(job, source, settings, console, any_port=any_port)
    except KeyboardInterrupt:
        goes_on = " The server goes on with it." if base_url else ""
        console.print(f"Stopped.{goes_on} Give the same command to pick up from here.")
        return INTERRUPTED
    except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartupError(_explained(error)) from None


def _run_on_own_server(
    job: Job, source: IO[bytes], settings: Settings, console: Console, *, any_port: bool
) -> int:
    if settings.retention_seconds == 0:
        raise UsageError("A batch is stored while it runs, so it cannot go with --retention-seconds 0.")
    folder = None
    if settings.data_dir is None and settings.nats_url is None:
        folder = (
            Path(f"{job.path}.tokenbus") if job.path else data_folder(settings).with_name(f"batch-{job.name}")
        )
        # The key keeps the machine's other users from the files. Each new one inherits the last one's.
        settings = replace(settings, data_dir=folder, api_key=settings.api_key or secrets.token_hex(16))
    settings = replace(
        settings,
        port=free_port() if any_port else settings.port,
        batch_tokens_per_step=settings.batch_tokens_per_step or WHOLE_STEPS,
    )
    record = settings.data_dir and settings.data_dir / f"run-batch-{job.name}.json"
    flags = _held_flags(settings, record)
    status: Future[int] = Future()

    def work() -> None:
        try:
            if record:  # only now, so that the flags of a start that failed can be corrected
                (partial := record.with_suffix(".partial")).write_bytes(msgspec.json.encode(flags))
                partial.replace(record)
            status.set_result(
                _run(
                    job,
                    source,
                    _Api(f"http://{settings.own_address}", settings, console, local=True),
                    console,
                )
            )
        except Exception as error:
            status.set_exception(error)

    with redirect_stdout(sys.stderr):
        run_server(settings, Thread(target=work, daemon=True))
    if not status.done():
        raise KeyboardInterrupt
    result = status.result()
    if record:
        record.unlink()
    if folder is not None:
        shutil.rmtree(folder)
    return result


def _held_flags(settings: Settings, record: Path | None) -> Json:
    """Raises StartupError if a run that has not finished had others."""
    given = settings.as_flags() | {"served_model_name": settings.served_name}
    flags = {name: given[name] for name in HELD_FLAGS}
    if record and record.exists():
        for name, earlier in msgspec.json.decode(record.read_bytes()).items():
            if flags.get(name) != earlier:
                raise StartupError(
                    f"{record.parent} holds an unfinished batch, and this run differs from it in its "
                    f"{flag_of(name)} ({flags.get(name)}, not {earlier}). Run as before to pick it up, "
                    "give another --output-file, or delete that folder to discard it."
                )
    return flags


def _run(job: Job, source: IO[bytes], api: "_Api", console: Console) -> int:
    digest = hashlib.file_digest(cast(BufferedReader, source), "sha256").hexdigest()
    tags = {"run_batch_input": digest, "run_batch_output": job.name}
    if batch := _find_earlier(api, tags):
        console.print(f"Picking up {escaped(batch['id'])}")
    else:
        form: Json = {"data": {"purpose": "batch"}, "files": {"file": ("input.jsonl", source)}}
        file = api.ask("POST", "/files", **form)
        body = {"input_file_id": file["id"], "completion_window": "30d", "metadata": tags}
        batch = api.ask("POST", "/batches", json=body, headers={"idempotency-key": secrets.token_hex(16)})
    with closing(Progress(console)) as progress:
        batch = _follow(api, batch, progress.show)
    counts = batch["request_counts"]
    if results := counts["completed"] + counts["failed"]:
        # Errors alone replace no file. It may be the requests, if -i and -o were swapped.
        if not counts["completed"] and job.path and job.path.exists() and job.path.stat().st_size:
            job = Job(job.source, f"{job.path}.errors", job.temporary)
            console.print(escaped(f"No line succeeded, so the results go to {job.target} instead."))
        first_error = _write_results(job, api, batch)
        console.print(f"Results written: {results:,}. Errors among them: {counts['failed']:,}.")
        if first_error:
            console.print(escaped(first_error))
    _delete_files(api, batch)
    if batch["status"] != "completed":
        reasons = "".join(f" {one['message']}" for one in (batch["errors"] or {}).get("data", ()))
        console.print(escaped(f"error: The batch is {batch['status']}.{reasons}"))
    return 0 if batch["status"] == "completed" and counts["completed"] else 1


def _find_earlier(api: "_Api", tags: dict[str, str]) -> Json | None:
    """The batch of this input whose results have yet to be written. One of an earlier input is dropped."""
    for batch in api.batches():
        given = batch["metadata"] or {}
        if given.get("run_batch_output") != tags["run_batch_output"]:
            continue
        if not api.ask("GET", f"/files/{batch['input_file_id']}", unless=404):
            break
        if given == tags:
            return batch
        api.ask("POST", f"/batches/{batch['id']}/cancel", unless=409)
        _delete_files(api, _follow(api, batch, lambda _: None))
    return None


def _follow(api: "_Api", batch: Json, show: Callable[[str], None]) -> Json:
    began: tuple[float, int] | None = None
    while batch["status"] not in ENDED:
        counts, now = batch["request_counts"], time.monotonic()
        if total := counts["total"]:
            done = counts["completed"] + counts["failed"]
            began = began or (now, done)
            rate = (done - began[1]) / max(now - began[0], POLL_INTERVAL)
            left = f", {rate:.1f} a second, {math.ceil((total - done) / rate / 60)} min left" if rate else ""
            show(f"{done:,} of {total:,} lines, {counts['failed']:,} failed{left}")
        time.sleep(POLL_INTERVAL)
        batch = api.ask("GET", f"/batches/{batch['id']}")
    return batch


def _delete_files(api: "_Api", batch: Json) -> None:
    """The input goes first, since that marks the batch as delivered."""
    for field in ("input_file_id", "output_file_id", "error_file_id"):
        if batch[field]:
            api.ask("DELETE", f"/files/{batch[field]}", unless=404)


class _Error(msgspec.Struct):
    message: str


class _Result(msgspec.Struct):
    line: int
    error: _Error | None


def _write_results(job: Job, api: "_Api", batch: Json) -> str | None:
    """Write results and errors together, in the input's order. Returns the first error."""
    numbers, starts, first_error = array("q"), array("q"), None
    with job.scratch() as results:
        for name in filter(None, (batch["output_file_id"], batch["error_file_id"])):
            api.download(f"/files/{name}/content", results)
        results.seek(start := 0)
        for text in results:
            numbers.append(msgspec.json.decode(text, type=_Result).line)
            starts.append(start)
            start += len(text)
        with _output(job) as output:
            for index in np.argsort(numbers):
                results.seek(starts[index])
                output.write(text := results.readline())
                if first_error is None and (error := msgspec.json.decode(text, type=_Result).error):
                    first_error = error.message
    return first_error


@contextmanager
def _opened(job: Job) -> Iterator[IO[bytes]]:
    """The input, in a form that can be read twice. An output that cannot be written is found out here too."""
    if not _is_url(job.target) and Path(job.target).is_dir():
        raise UsageError(f"{job.target} is a folder. Give --output-file a file's name.")
    if job.path == Path(job.source).resolve():
        raise UsageError("The results would replace the input. Give another --output-file.")
    for folder in filter(None, (job.temporary, job.path and job.path.parent)):
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise StartupError(f"Cannot write in {folder} ({error.strerror}).") from None
    with ExitStack() as files:
        source: IO[bytes]
        if _is_url(job.source):
            source = files.enter_context(job.scratch())
            with httpx.stream("GET", job.source, follow_redirects=True, timeout=TIMEOUT) as response:
                source.writelines(response.raise_for_status().iter_bytes())
        elif not (source := files.enter_context(Path(job.source).open("rb"))).seekable():
            pipe, source = source, files.enter_context(job.scratch())
            shutil.copyfileobj(pipe, source)
        source.seek(0)
        yield source


@contextmanager
def _output(job: Job) -> Iterator[IO[bytes]]:
    """An ordinary file is replaced only once the new one is whole."""
    if _is_url(job.target):
        with job.scratch() as file:
            yield file
            file.flush()
            file.seek(0)
            httpx.put(job.target, content=file, timeout=TIMEOUT).raise_for_status()
    elif job.path is None:
        with Path(job.target).open("wb") as file:
            yield file
    else:
        with (partial := Path(f"{job.path}.partial")).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # The server's copy is about to go.
        partial.replace(job.path)


def _is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def _explained(error: Exception) -> str:
    """Without a URL's query, which may be a secret."""
    if isinstance(error, OSError):
        return f"Cannot use {error.filename or 'the disk'} ({error.strerror})."
    if isinstance(error, httpx.HTTPStatusError):
        return f"{error.request.url.host} answered {error.request.method} with {error.response.status_code}."
    if isinstance(error, httpx.RequestError):
        return f"Cannot reach {error.request.url.netloc.decode()} ({error})."
    return f"A URL is not valid ({error})."


class _Api:
    def __init__(self, url: str, settings: Settings, console: Console, *, local: bool = False) -> None:
        if not _is_url(url):
            raise UsageError("--base-url must look like http://127.0.0.1:8000.")
        headers = [(b"authorization", f"Bearer {key}".encode()) for key in settings.api_keys[:1]]
        root = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._http = httpx.Client(base_url=root, headers=headers, timeout=TIMEOUT, trust_env=not local)
        self._console, self._has_answered = console, False

    def ask(self, method: str, path: str, *, unless: int = 0, **request: Any) -> Json:
        """The reply, which is empty if its status is `unless`."""

        def send() -> Json:
            response = self._http.request(method, path, **request)
            return {} if response.status_code == unless else _checked(response).json()

        return self._patiently(send)

    def batches(self) -> Iterator[Json]:
        """The latest first."""
        page: Json = {"has_more": True, "last_id": ""}
        while page["has_more"]:
            page = self.ask("GET", "/batches", params={"limit": 100, "after": page["last_id"]})
            yield from page["data"]

    def download(self, path: str, file: IO[bytes]) -> None:
        start = file.tell()

        def send() -> None:
            file.truncate(file.seek(start))
            with self._http.stream("GET", path) as response:
                file.writelines(_checked(response).iter_bytes())

        self._patiently(send)

    def _patiently(self, send: Callable[[], T]) -> T:
        began, has_told = time.monotonic(), False
        while True:
            try:
                result = send()
            except (httpx.TransportError, httpx.HTTPStatusError):
                if not self._has_answered or (waited := time.monotonic() - began) > MAX_OUTAGE:
                    raise
                if waited > BRIEF_OUTAGE and not has_told:
                    self._console.print("The server does not answer. Waiting for it.")
                    has_told = True
                time.sleep(POLL_INTERVAL)
            else:
                self._has_answered = True
                return result


def _checked(response: httpx.Response) -> httpx.Response:
    """A refusal is final, and raises StartupError. Any other error raises HTTPStatusError."""
    if response.is_success or response.is_server_error:
        return response.raise_for_status()
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise StartupError("The server answered 401. Give one of its keys with --api-key.")
    try:
        reason = msgspec.json.decode(response.read(), type=dict[str, _Error])["error"].message
    except (msgspec.DecodeError, KeyError):
        reason = "Is that a tokenbus server?"
    raise StartupError(escaped(f"The server answered {response.status_code}. {reason}"))
