"""The one way to standard output and standard error. Whatever a text holds, it arrives there as text."""

from __future__ import annotations

import contextlib
import importlib
import logging
import sys

from seamline.report.wording import printable, printable_json, printable_lines, without_commands


def out(line: str) -> None:
    print(printable(line), flush=True)


def err(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def err_lines(text: str) -> None:
    """For a text whose line breaks matter, like a list or a traceback."""
    print(printable_lines(text), file=sys.stderr, flush=True)


def out_json(document: str) -> None:
    print(printable_json(document), flush=True)


def out_drawn(drawing: str) -> None:
    """What Rich made of printable cells. It holds Rich's styles, and a wrapped cell begins new lines."""
    print("\n".join(without_commands(line.rstrip()) for line in drawing.splitlines()), flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err_lines(self.format(record))


def take_logs() -> None:
    """Logs and warnings quote models too, and hold the output of child processes that failed."""
    logging.basicConfig(format="%(message)s", handlers=[_Handler(logging.WARNING)])
    logging.captureWarnings(True)


def take_hugging_face_logs() -> None:
    """On import, its library adds a handler that would print each warning a second time, unescaped."""
    with contextlib.suppress(ImportError):
        importlib.import_module("huggingface_hub.utils.logging")
        logging.getLogger("huggingface_hub").handlers.clear()
