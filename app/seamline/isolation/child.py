"""The parent's side: start a child, call into it, and hold it to its limits."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar, cast

from seamline.errors import (
    CrashError,
    JobCancelledError,
    MemoryLimitError,
    SeamlineError,
    TimeLimitError,
    error_from,
)
from seamline.isolation.memory import anonymous_bytes, default_limit
from seamline.isolation.wire import ANSWER, CALL, ERROR, QUESTION, result_type

T = TypeVar("T")

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_MAX_MESSAGE_BYTES = 2**30
_INHERITED = {"PATH", "HOME", "LANG", "LC_ALL", "LC_CTYPE", "TMPDIR", "TZ", "LD_LIBRARY_PATH", "PYTHONHOME"}
_INHERITED_PREFIXES = ("CUDA_", "NVIDIA_VISIBLE_", "NVIDIA_DRIVER_", "OMP_", "OPENBLAS_")
# OpenBLAS starts a thread for each core as NumPy loads. An idle one spins for 2**this cycles, by default 28.
_DEFAULTS = {"OPENBLAS_THREAD_TIMEOUT": "18"}
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from seamline.isolation.main import serve; serve(int(sys.argv[2]), int(sys.argv[3]))"
)


class Child:
    """A process that makes calls for its parent, one at a time, and dies with it.

    It inherits no secrets: only an allow-list of environment variables, and no open files.
    After a crash or a broken limit, the next call gets a new process.
    """

    def __init__(self, role: str, memory_bytes: int | None = None, malloc: Sequence[str] = ()) -> None:
        """`role` names the process in errors, like 'The builder'. `malloc` tunes glibc's allocator."""
        self._malloc = malloc
        self._role = role
        self._memory_bytes = memory_bytes or default_limit()
        self._process: _Process | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def warm(self, function: Callable[..., None], *arguments: Any) -> None:
        """Start the process and let it run `function`, without waiting. Its outcome is ignored."""
        process = self._running()
        process.send(CALL, (function, arguments))
        process.unread_replies += 1

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        seconds: float,
        answer: Callable[[Any], Any] | None = None,
        cancel: threading.Event | None = None,
    ) -> T:
        """Run a module-level function in the child. Its result must fit its return annotation, as JSON.

        `answer` serves the child's `ask_parent`; it may return a `Future`, and then serves other
        questions meanwhile. A `SeamlineError` arrives as itself.
        """
        process = self._running()
        deadline = time.monotonic() + seconds
        try:
            process.send(CALL, (function, arguments))
            while True:
                message = self._receive(process, deadline, seconds, cancel)
                if message[:1] == QUESTION:
                    number, question = json.loads(message[1:])
                    process.answer(number, answer(question) if answer else None)
                elif process.unread_replies:
                    process.unread_replies -= 1
                else:
                    break
        except BaseException:
            self.close()
            raise
        if message[:1] == ERROR:
            error = error_from(*json.loads(message[1:]))
            if error.code == SeamlineError.code:
                logger.error("%s failed:\n%s", self._role, process.output(8000))
            raise error
        return cast(T, result_type(function).validate_json(message[1:]))

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()

    def _running(self) -> _Process:
        if self._process is not None and self._process.popen.poll() is not None:
            self.close()
        if self._process is None:
            self._process = _Process(self._malloc)
        return self._process

    def _receive(
        self, process: _Process, deadline: float, seconds: float, cancel: threading.Event | None
    ) -> bytes:
        while True:
            if process.failed_answer is not None:
                raise process.failed_answer
            if cancel is not None and cancel.is_set():
                raise JobCancelledError("The job was cancelled.")
            if time.monotonic() > deadline:
                raise TimeLimitError(f"{self._role} was stopped at its time limit of {seconds:g} s.")
            if process.channel.poll(_WATCH_SECONDS):
                try:
                    return process.channel.recv_bytes(_MAX_MESSAGE_BYTES)
                except (EOFError, OSError):
                    raise CrashError(f"{self._role} {process.cause_of_death()}") from None
            if anonymous_bytes(process.popen.pid) > self._memory_bytes:
                raise MemoryLimitError(
                    f"{self._role} was stopped at its memory limit of {self._memory_bytes // 2**20} MiB "
                    "(SEAMLINE_MEMORY_BYTES)."
                )


class _Process:
    def __init__(self, malloc: Sequence[str]) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by kill)
        self.unread_replies = 0
        self.failed_answer: BaseException | None = None
        self._sending = threading.Lock()
        self.channel: Connection[Any, Any] = Connection(ours.detach())
        path = json.dumps([os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100 (keeps links)
        try:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, path, str(theirs.fileno()), str(lifeline)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=(theirs.fileno(), lifeline),
                env=_environment(malloc),
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(lifeline)

    def send(self, kind: bytes, message: Any) -> None:
        # A dead child shows when its reply is read.
        with self._sending, contextlib.suppress(OSError):
            self.channel.send_bytes(kind + pickle.dumps(message))

    def answer(self, number: int, value: Any) -> None:
        def settle(future: Future[Any]) -> None:
            if error := future.exception():
                self.failed_answer = error
            else:
                self.answer(number, future.result())

        if isinstance(value, Future):
            value.add_done_callback(settle)
        else:
            self.send(ANSWER, (number, value))

    def output(self, last_bytes: int) -> str:
        size = os.fstat(self._output.fileno()).st_size
        return os.pread(self._output.fileno(), last_bytes, max(0, size - last_bytes)).decode(errors="replace")

    def cause_of_death(self) -> str:
        try:
            status = self.popen.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "stopped answering."
        cause = (
            f"crashed with {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )
        if status == -signal.SIGKILL:
            cause = "was killed (SIGKILL), perhaps because the machine ran out of memory"
        last_words = " ".join(self.output(400).split())
        return f"{cause}. Its last output: {last_words}" if last_words else f"{cause}."

    def kill(self) -> None:
        if self.popen.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()
        os.close(self._lifeline)
        with self._sending:
            self.channel.close()
        self._output.close()


def _environment(malloc: Sequence[str]) -> dict[str, str]:
    tunables = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{each}" for each in malloc)} if malloc else {}
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED or name.startswith(_INHERITED_PREFIXES)
    }
    return _DEFAULTS | tunables | inherited
