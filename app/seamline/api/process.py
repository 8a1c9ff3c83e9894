"""What `serve` and `worker` share: a process that holds secrets, may run a worker, and stops on a signal."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from prometheus_client import REGISTRY, CollectorRegistry, start_http_server

from seamline.api import logs
from seamline.api.settings import ApiSettings
from seamline.errors import InputError
from seamline.store import Store

logger = logging.getLogger("seamline")

_PR_SET_DUMPABLE = 4
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def prepare(settings: ApiSettings) -> None:
    logs.configure(settings.log_level, settings.log_format)
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        # A child runs as the same user, and could otherwise read our environment and memory in /proc.
        libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))
        if hasattr(libc, "mallopt"):
            # Left to itself, glibc lets each thread keep the buffers of the largest transfer that it made.
            libc.mallopt(_M_MMAP_THRESHOLD, 2 * 2**20)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * 2**20)


def work(settings: ApiSettings) -> None:
    prepare(settings)
    asked = threading.Event()
    with Store.open(settings) as store:
        store.check_settings()
        with on_first_signal(asked.set), running_worker(store):
            serve_metrics(settings, REGISTRY)
            asked.wait()


def serve_metrics(settings: ApiSettings, registry: CollectorRegistry) -> None:
    if settings.metrics_port is None:
        return
    try:
        start_http_server(settings.metrics_port, settings.host, registry)
    except OSError as error:
        raise InputError(f"Cannot serve metrics: {error}. Choose another SEAMLINE_METRICS_PORT.") from None


@contextlib.contextmanager
def running_worker(store: Store) -> Iterator[Callable[[], None]]:
    """Yields a call that lets the worker begin to drain while the API finishes its requests."""
    from seamline.jobs.worker import working

    worker = contextlib.ExitStack()
    worker.enter_context(working(store))

    def stop() -> None:
        logger.info("Stopping. Running jobs have %g s to finish.", store.settings.drain_seconds)
        worker.close()

    drain = threading.Thread(target=stop, name="drain", daemon=True)
    try:
        yield drain.start
    finally:
        if drain.ident is None:
            drain.start()
        drain.join()


@contextlib.contextmanager
def on_first_signal(stop: Callable[[], None]) -> Iterator[None]:
    """A second signal ends the process at once. No job is lost by that."""

    def set_handlers(handler: Callable[..., None] | signal.Handlers) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        set_handlers(signal.SIG_DFL)
        stop()

    set_handlers(handle)
    try:
        yield
    finally:
        set_handlers(signal.SIG_DFL)
