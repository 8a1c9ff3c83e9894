"""Which webhooks may be sent, and how each has fared."""

from __future__ import annotations

import base64
import binascii
import json
from typing import Any

import httpx
import sqlalchemy as sa

from seamline.errors import InvalidOptionsError
from seamline.schema.job import Job, Webhook
from seamline.store.database import Database
from seamline.store.history import read_job
from seamline.store.settings import ServiceSettings
from seamline.store.tables import jobs, move_deliveries, webhook_deliveries

MOVE_PREFIX = "move_"

_MIN_SECRET_BYTES = 24


class Deliveries:
    """A delivery turns pending in the transaction that ends its job or moves its alias, so none is forgotten.

    Its id is that of the job or the move.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def untried(self) -> list[str]:
        queries = [
            sa.select(key).where(key.table.c.state == "pending", key.table.c.attempts == 0)
            for key in (webhook_deliveries.c.job_id, move_deliveries.c.move_id)
        ]
        return self._database.scalars(sa.union_all(*queries))

    def pending(self, id: str) -> tuple[str, Webhook] | None:
        """The body to send, and where."""
        table, is_pending = _delivery(id)
        is_move = table is move_deliveries
        query = sa.select(table) if is_move else sa.select(jobs, table.c.url, table.c.secret).join(table)
        row = self._database.first(query.where(is_pending))
        if row is None:
            return None
        return row.body if is_move else _about(read_job(row)), Webhook(url=row.url, secret=row.secret)

    def record(self, id: str, attempt: int, state: str, detail: str) -> None:
        table, is_pending = _delivery(id)
        update = table.update().where(is_pending)
        secret = table.c.secret if state == "pending" else None
        with self._database.write() as connection:
            connection.execute(update.values(attempts=attempt, state=state, detail=detail, secret=secret))


def message(type: str, timestamp: str, data: dict[str, Any]) -> str:
    return json.dumps({"type": type, "timestamp": timestamp, "data": data})


def _about(job: Job) -> str:
    data = job.model_dump(mode="json")
    return message(f"job.{job.state}", data["ended_at"], data)


def _delivery(id: str) -> tuple[sa.Table, sa.ColumnElement[bool]]:
    """Its table, and what selects it there while it is pending."""
    key = move_deliveries.c.move_id if id.startswith(MOVE_PREFIX) else webhook_deliveries.c.job_id
    return key.table, (key == id) & (key.table.c.state == "pending")


def check_webhook(webhook: Webhook, settings: ServiceSettings) -> tuple[httpx.URL, bytes]:
    """The address and the signing key. The address is parsed by the library that will connect to it."""
    return _address(webhook.url, settings.webhook_hosts), _key(webhook, settings)


def _address(text: str, allowed: tuple[str, ...]) -> httpx.URL:
    try:
        url = httpx.URL(text)
        host = url.raw_host.decode()
    except (httpx.InvalidURL, ValueError):
        url, host = httpx.URL(), ""
    if url.scheme not in ("http", "https") or not host or not 0 <= (url.port or 0) < 2**16:
        raise InvalidOptionsError("webhook.url: write it like https://ci.example.com/hook.")
    host = f"[{host}]" if ":" in host else host
    names = (host, f"{host}:{url.port or (443 if url.scheme == 'https' else 80)}")
    for pattern in map(str.lower, allowed):
        if pattern in names or (pattern.startswith("*.") and any(n.endswith(pattern[1:]) for n in names)):
            return url
    raise InvalidOptionsError(
        f"webhook.url: this service may not call {names[1]}. Ask its operator to add the host to "
        "SEAMLINE_WEBHOOK_HOSTS."
    )


def _key(webhook: Webhook, settings: ServiceSettings) -> bytes:
    secret = webhook.secret or (settings.webhook_secret and settings.webhook_secret.get_secret_value())
    try:
        key = base64.b64decode((secret or "").strip().removeprefix("whsec_").rstrip("=") + "==")
    except (binascii.Error, ValueError):
        key = b""
    if len(key) < _MIN_SECRET_BYTES:
        raise InvalidOptionsError(
            f"webhook.secret: give 'whsec_' and at least {_MIN_SECRET_BYTES} random bytes in base64, as from "
            "`openssl rand -base64 32`, here or in SEAMLINE_WEBHOOK_SECRET."
        )
    return key
