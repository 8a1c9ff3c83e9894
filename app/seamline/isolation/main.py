"""The child's side: wait for a call, make it, answer."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import pickle
import queue
import resource
import signal
import sys
import threading
import traceback
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from seamline.errors import DiskFullError, MemoryLimitError, SeamlineError, is_disk_full
from seamline.isolation.wire import CALL, ERROR, QUESTION, RESULT, result_type

# Each child process has exactly one parent.
_parent: Connection[Any, Any] | None = None
_sending = threading.Lock()
_numbers = itertools.count()
_answers: dict[int, Future[Any]] = {}


def ask_parent(question: Any) -> Any:
    """Send JSON data to the `answer` function of the call in progress, and return what that returns.

    Several threads may wait for their answers at once.
    """
    if _parent is None:
        raise RuntimeError("ask_parent works only inside Child.call")
    number = next(_numbers)
    answer = _answers[number] = Future()
    with _sending:
        _parent.send_bytes(QUESTION + json.dumps([number, question]).encode())
    return answer.result()


def serve(channel: int, lifeline: int) -> None:
    global _parent
    _die_with_parent(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        # When the machine runs out of memory, the kernel should take this process, not the service.
        Path("/proc/self/oom_score_adj").write_text("1000")
    _parent = Connection(channel)
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(_parent, calls), daemon=True).start()
    while True:
        reply = _reply_to(calls.get())
        with _sending:
            _parent.send_bytes(reply)


def _listen(parent: Connection[Any, Any], calls: queue.SimpleQueue[bytes]) -> None:
    try:
        while True:
            message = parent.recv_bytes()
            if message[:1] == CALL:
                calls.put(message[1:])
            else:
                number, answer = pickle.loads(message[1:])
                _answers.pop(number).set_result(answer)
    finally:
        os._exit(0)


def _reply_to(call: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(call)
        return RESULT + result_type(function).dump_json(function(*arguments))
    except Exception as error:
        translated = _translate(error)
        return ERROR + json.dumps([translated.code, translated.detail, translated.example]).encode()


def _translate(error: Exception) -> SeamlineError:
    if isinstance(error, SeamlineError):
        return error
    if isinstance(error, MemoryError):
        return MemoryLimitError("The work needs more memory than this machine has.")
    if is_disk_full(error):
        return DiskFullError("The disk is full. Free some space and submit again.")
    traceback.print_exception(error, file=sys.stderr)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return SeamlineError(
        f"Seamline hit an internal error: {type(error).__name__}: {error} "
        f"({Path(place.filename).name}:{place.lineno})"
    )


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill this process when the parent's end of the pipe closes.

    A watching thread would starve while native code holds the GIL, and PR_SET_PDEATHSIG follows
    the thread that started the child, which may end long before its process does.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(lifeline, 1)
        os._exit(0)
