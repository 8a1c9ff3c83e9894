"""Which webhooks may be sent, and how each has fared."""

from __future__ import annotations

import base64
import binascii

import httpx

from seamline.errors import InvalidOptionsError
from seamline.schema.job import Webhook
from seamline.store.settings import ServiceSettings

_MIN_SECRET_BYTES = 24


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
