"""Starts `python -m tokenbus` by forking a process that has already imported its libraries.

The imports take ten seconds of CPU for each server, and the tests start dozens. After `install`, a `Popen`
of that command still gives a real child with its own arguments, variables, files and exit code, and so do
the ones that it makes in turn. It is started cold, as a user's is, if it has COLD_START=1 or other values
of the variables that imports read. A test of imports, of memory or of start-up itself should ask for that.
"""

import atexit
import ctypes
import gc
import importlib
import json
import logging
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path

COLD = {"COLD_START": "1"}
READ_BY_IMPORTS = ("PYTHON", "LANG", "LC_", "HF_", "OMP_", "GOMP_", "CUDA_", "TRANSFORMERS_")
PRELOADED = (
    "tokenbus.cli.app",
    "tokenbus.cli.serve",
    "tokenbus.gateway.main",
    "tokenbus.stages.detokenizer.stage",
    "tokenbus.stages.executor.loader",
    "tokenbus.stages.executor.models.hf.loader",
    "tokenbus.stages.model.config",
    "tokenbus.stages.output_processor.stage",
    "tokenbus.stages.tokenizer.stage",
    "pydantic.type_adapter",
    "pydantic.types",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.tokenization_gpt2",
    "transformers.models.llama.configuration_llama",
    "transformers.models.qwen3.configuration_qwen3",
    "transformers.utils.chat_template_utils",
)
"""None of these may start a thread, or draw a value that should differ between processes."""
COMMANDS = ([sys.executable, "-m", "tokenbus"], [sys.executable, "-P", "-m", "tokenbus"])
PR_SET_CHILD_SUBREAPER = 36
ROOM_FOR_TITLE = 2048

ColdPopen = subprocess.Popen


def install():
    if sys.platform == "linux":
        subprocess.Popen = _popen_by(Template().fork)


def _popen_by(fork):
    imported_with = _read_by_imports(os.environ)

    class Popen(ColdPopen):
        def _execute_child(self, args, executable, before, close_fds, keep_fds, cwd, env, *rest):
            given = os.environ if env is None else env
            words = [] if isinstance(args, str | bytes | os.PathLike) else list(map(os.fsdecode, args))
            is_ours = any(words[: len(command)] == command for command in COMMANDS)
            *_, new_session, group = rest
            special = before or keep_fds or new_session or group != -1
            if (
                not is_ours
                or COLD.items() <= given.items()
                or _read_by_imports(given) != imported_with
                or (special and fork is not _fork)
            ):
                super()._execute_child(args, executable, before, close_fds, keep_fds, cwd, env, *rest)
                return
            stdin, _, _, stdout, _, stderr = pipes = rest[3:9]
            stdio = [own if fd == -1 else fd for own, fd in enumerate((stdin, stdout, stderr))]
            variables = {name: os.fsdecode(value) for name, value in given.items()}
            options = (keep_fds, group, before) if special else ()
            self.pid = fork(stdio, words, variables, os.fsdecode(cwd or Path.cwd()), *options)
            self._child_created = True
            self._close_pipe_fds(*pipes)

    return Popen


def _read_by_imports(env):
    read = {name: value for name, value in env.items() if name.startswith(READ_BY_IMPORTS)}
    return read | {"PYTHONPATH": _planted(env)[1]}


def _planted(env):
    """The sitecustomize.py with which a test alters the processes, if any, and the rest of PYTHONPATH."""
    first, _, rest = (whole := env.get("PYTHONPATH", "")).partition(os.pathsep)
    script = Path(first, "sitecustomize.py")
    return (script, rest) if first and script.exists() else (None, whole)


class Template:
    """The process that has done the imports. It starts when first needed, and ends with this one."""

    def __init__(self):
        self._env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self._lock = threading.Lock()
        self._process = None

    def fork(self, stdio, *command):
        with self._lock:
            if self._process is None:
                self._start()
            with _adopting_orphans():
                socket.send_fds(self._link, [json.dumps(command).encode()], stdio)
                return int(self._link.recv(16))

    def _start(self):
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-P", __file__, " " * ROOM_FOR_TITLE]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with theirs:
            process = ColdPopen(command, env=self._env, stdin=theirs, **output)
        assert self._link.recv(16), process.communicate()[0]
        self._process = process


@contextmanager
def _adopting_orphans():
    """Only a parent can wait for a process, so the template hands over each one by orphaning it."""
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _be_template():
    subprocess.Popen = _popen_by(_fork)
    os.execve = lambda _, words, env: _become(words, env)  # how tokenbus takes a secret out of its arguments
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    for finalizer in weakref.finalize._registry:
        finalizer.atexit = False  # or each child would unregister all of torch's operators as it exits
    gc.freeze()  # or a collection in a child would copy every page
    gc.enable()
    link = socket.socket(fileno=os.dup(0))
    link.send(b"ready")
    while (received := socket.recv_fds(link, 2**20, 3))[0]:
        command, stdio, *_ = received
        reading, writing = os.pipe()
        if (parent := os.fork()) == 0:
            try:
                os.write(writing, b"%d" % _fork(stdio, *json.loads(command)))
            finally:
                os._exit(0)
        for fd in (writing, *stdio):
            os.close(fd)
        os.waitpid(parent, 0)
        link.send(os.read(reading, 16))
        os.close(reading)
    os._exit(0)


def _fork(stdio, words, env, cwd, keep_fds=(), group=-1, before=None):
    """What `Popen` does around an exec. Like it, this returns only once the child is set up."""
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        os.read(reading, 1)
        os.close(reading)
        return pid
    try:
        gc.freeze()  # The parent's objects must never close files whose numbers are in use again.
        for own, fd in enumerate(stdio):
            os.dup2(fd, own)
        os.chdir(cwd)
        if group != -1:
            os.setpgid(0, group)
        if before is not None:
            before()
        for number in (signal.SIGTERM, signal.SIGHUP):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        _set_title(words)
        for fd in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {0, 1, 2, *keep_fds}:
            with suppress(OSError):
                os.close(fd)
        _become(words, env)
    finally:
        traceback.print_exc()
        os._exit(1)


def _become(words, env):
    """Runs the command as the interpreter would, and never returns."""
    env = dict(env)
    os.environ.clear()
    os.environ.update(env)
    logging.root.handlers.clear()
    _set_title(words)
    sys.orig_argv, sys.argv = words, words[words.index("tokenbus") :]
    try:
        if script := _planted(env)[0]:
            exec(compile(script.read_text(), script, "exec"), {})
        runpy.run_module("tokenbus", run_name="__main__")
        code = 0
    except SystemExit as leaving:
        code = leaving.code or 0
    except BaseException:
        code = traceback.format_exc()
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(code)


def _set_title(words):
    """Overwrites the arguments that `ps` shows."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    title = b"\0".join(map(os.fsencode, words))[: end - start - 1]
    ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)


if __name__ == "__main__":
    _be_template()
