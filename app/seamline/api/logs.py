"""One line per event: JSON for machines, text for a terminal."""

from __future__ import annotations

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from seamline.report.wording import printable, printable_json, printable_lines

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_TALKATIVE = ("alembic", "dbos", "httpcore", "httpx", "uvicorn")


def configure(level: str, format: str) -> None:
    as_text = format == "text" or (format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Text() if as_text else _Json())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _TALKATIVE:
        library = logging.getLogger(name)
        library.setLevel(max(logging.WARNING, logging.getLogger().level))
        library.handlers, library.propagate = [handler], False


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """What the caller passed as `extra`, such as `job_id`."""
    given = {"request_id": REQUEST_ID.get(), **vars(record)}
    return {name: value for name, value in given.items() if name not in _STANDARD and value not in ("", None)}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return printable_json(json.dumps(line, default=str))


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = _fields(record)
        words = [record.getMessage(), *(str(fields[name]) for name in ("job_id",) if name in fields)]
        text = printable(" ".join(words))
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():7} {text}"
        return (
            printable_lines(f"{line}\n{self.formatException(record.exc_info)}") if record.exc_info else line
        )
