"""Keeps web pages from driving a service that trusts whoever can reach it."""

from __future__ import annotations

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from seamline.errors import ForbiddenError


def is_loopback(host: str) -> bool:
    if host.lower().rstrip(".") == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_browser_headers(headers: Headers, hosts: Collection[str], origins: Collection[str]) -> None:
    """Host stops a page whose name was rebound to loopback; Origin stops a page that posts across sites."""
    authority = headers.get("host", "")
    host = _host_name(authority)
    if not is_loopback(host) and host not in hosts:
        raise ForbiddenError(
            f"Without authentication this server answers only as localhost, not as '{authority}'. "
            "Use 127.0.0.1, turn authentication on, or add the name to SEAMLINE_ALLOWED_HOSTS."
        )
    origin = headers.get("origin")
    if origin is None or origin in origins:
        return
    if origin.lower() not in (f"http://{authority.lower()}", f"https://{authority.lower()}"):
        raise ForbiddenError(
            f"Pages from '{origin}' may not call this server. Add the origin to SEAMLINE_CORS_ORIGINS."
        )


def _host_name(authority: str) -> str:
    if "@" in authority:
        return ""
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""
