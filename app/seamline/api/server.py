"""Running the API, a worker or both, until a signal says to stop."""

from __future__ import annotations

import contextlib
import gc
import logging
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Iterator

import uvicorn
from prometheus_client import start_http_server
from pydantic.warnings import UnsupportedFieldAttributeWarning

from seamline.api import logs
from seamline.api.app import create_app
from seamline.api.service import Service
from seamline.api.settings import ApiSettings
from seamline.errors import InputError
from seamline.store import Store

logger = logging.getLogger("seamline")

_REQUEST_GRACE_SECONDS = 20
# Longer than a load balancer keeps an idle connection, so that it is the one to close it.
_KEEP_ALIVE_SECONDS = 75


def serve(settings: ApiSettings) -> None:
    logs.configure(settings.log_level, settings.log_format)
    # FastAPI silences this while it defines a route, but our schemas are built later, on first use.
    warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)
    slots = settings.workers * settings.worker_slots
    settings = settings.model_copy(update={"worker_slots": slots or settings.worker_slots})
    with Store.open(settings) as store, contextlib.ExitStack() as stack:
        service = Service(settings, store)
        listener = stack.enter_context(_listen(settings.host, settings.port))
        if settings.metrics_port is not None:
            _serve_metrics(service, settings.metrics_port)
        begin_drain = stack.enter_context(_worker(store)) if slots else lambda: None
        server = _Server(service, begin_drain)
        # What start-up made lives for ever. Scanning it in each full collection would stall requests.
        gc.freeze()
        with _on_first_signal(lambda: setattr(server, "should_exit", True)):
            logger.info("Listening on %s", _url(listener), extra={"url": _url(listener)})
            server.run([listener])


def work(settings: ApiSettings) -> None:
    logs.configure(settings.log_level, settings.log_format)
    asked = threading.Event()
    with Store.open(settings) as store, _on_first_signal(asked.set), _worker(store):
        asked.wait()


class _Server(uvicorn.Server):
    def __init__(self, service: Service, begin_drain: Callable[[], None]) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_REQUEST_GRACE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._begin_drain = begin_drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.stopping.set()
        self._begin_drain()
        await super().shutdown(sockets)


@contextlib.contextmanager
def _worker(store: Store) -> Iterator[Callable[[], None]]:
    """Yields a call that lets the worker drain while the API finishes its requests."""
    from seamline.jobs.worker import Worker

    worker = Worker(store)
    worker.start()
    drain = threading.Thread(target=worker.stop, name="drain", daemon=True)
    try:
        yield drain.start
    finally:
        logger.info("Stopping. Running jobs have %g s to finish.", store.settings.drain_seconds)
        if drain.ident is None:
            drain.start()
        drain.join()


@contextlib.contextmanager
def _on_first_signal(stop: Callable[[], None]) -> Iterator[None]:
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


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None


def _serve_metrics(service: Service, port: int) -> None:
    try:
        start_http_server(port, service.settings.host, service.metrics.registry)
    except OSError as error:
        raise InputError(
            f"Cannot serve metrics on port {port}: {error}. Change SEAMLINE_METRICS_PORT."
        ) from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
