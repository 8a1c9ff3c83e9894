"""Sending a webhook, signed as Standard Webhooks describes."""

from __future__ import annotations

import base64
import hmac
import time

import httpx

from seamline.errors import InputError
from seamline.store import Store
from seamline.store.webhooks import check_webhook

_SECONDS = 15


def deliver(store: Store, id: str, attempt: int) -> float | None:
    """Make this attempt, counted from 1. Returns the seconds until the next, or None if there is none."""
    pending = store.deliveries.pending(id)
    if pending is None:
        return None
    body, webhook = pending
    status = 0
    try:
        # Checked again, because the operator may have withdrawn the host since the webhook was given.
        status = _post(f"msg_{id}", body, *check_webhook(webhook, store.settings))
        detail = f"The receiver answered {status}." + (
            " Redirects are not followed." if status // 100 == 3 else ""
        )
    except InputError as error:
        detail = error.detail
    except httpx.HTTPError as error:
        detail = f"The receiver could not be reached ({type(error).__name__})."
    waits = store.settings.webhook_retry_seconds
    delivered = httpx.codes.is_success(status)
    if delivered or status == httpx.codes.GONE or attempt > len(waits):
        store.deliveries.record(id, attempt, "delivered" if delivered else "failed", detail)
        return None
    store.deliveries.record(id, attempt, "pending", detail)
    return waits[attempt - 1]


def _post(id: str, body: str, url: httpx.URL, key: bytes) -> int:
    """The id is the same in each attempt, so that a receiver can tell a repeat."""
    now = str(int(time.time()))
    signature = base64.b64encode(hmac.digest(key, f"{id}.{now}.{body}".encode(), "sha256")).decode()
    headers = {
        "content-type": "application/json",
        "user-agent": "Seamline",
        "webhook-id": id,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{signature}",
    }
    # The answer's body is never read, so it can be neither too large nor too slow.
    with httpx.stream(
        "POST", url, content=body, headers=headers, timeout=_SECONDS, follow_redirects=False
    ) as answer:
        return answer.status_code
