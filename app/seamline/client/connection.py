"""Requests to one server. Each is safe to repeat, and is repeated while the fault may pass."""

from __future__ import annotations

import contextlib
import random
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter, ValidationError

from seamline.client.tokens import Credential, TokenSourceError
from seamline.errors import (
    InputError,
    QueueFullError,
    SeamlineError,
    UnauthenticatedError,
    UnreachableError,
    error_from,
)
from seamline.schema.job import Page

T = TypeVar("T")

# A server that has never answered is more likely misspelt than restarting.
_FIRST_CONTACT_SECONDS = 10.0
_OUTAGE_SECONDS = 300.0
_LONGEST_PAUSE_SECONDS = 5.0
_TIMEOUT = httpx.Timeout(60, connect=10)
_PASSING_STATUSES = (408, 429, 502, 503, 504)


class PassingFaultError(Exception):
    """An answer after which trying again may help."""

    def __init__(self, detail: str, code: str = "", retry_after: float = 0) -> None:
        super().__init__(detail)
        self.code = code
        self.retry_after = retry_after


def segment(name: str) -> str:
    """A name as one segment of a URL's path."""
    if not name.strip("."):
        raise InputError(f"'{name}' is no id or name. Is a variable empty?")
    return quote(name, safe="", errors="replace")


class Connection:
    def __init__(
        self,
        server: str,
        credential: Credential,
        retry_seconds: float | None,
        on_retry: Callable[[str], None] | None,
    ) -> None:
        url = _parse_url(server)
        self.credential = credential
        self.address = str(url.copy_with(username=None, password=None)).rstrip("/")
        self.retry_seconds = retry_seconds
        self.on_retry = on_retry
        self._has_answered = False
        self._http = httpx.Client(
            base_url=url,
            timeout=_TIMEOUT,
            # A proxy cannot reach this machine's loopback.
            trust_env=url.scheme == "https" or url.host not in ("localhost", "127.0.0.1", "::1"),
        )

    def close(self) -> None:
        self._http.close()

    @property
    def retry_limit(self) -> float:
        if self.retry_seconds is not None:
            return self.retry_seconds
        return _OUTAGE_SECONDS if self._has_answered else _FIRST_CONTACT_SECONDS

    def call(self, kind: type[T], method: str, path: str, **arguments: Any) -> T:
        retries = Retries(self)
        while True:
            with retries:
                return self.call_once(kind, method, path, **arguments)

    def send(self, method: str, path: str, **arguments: Any) -> None:
        """`call`, for an answer without a body."""
        retries = Retries(self)
        while True:
            with retries, self.stream(method, path, **arguments):
                return

    def items(self, kind: type[Page[T]], path: str, **query: Any) -> Iterator[T]:
        """Those of every page. Pages are fetched as they are needed."""
        while True:
            page = self.call(kind, "GET", path, params=query)
            yield from page.items
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    def call_once(self, kind: type[T], method: str, path: str, **arguments: Any) -> T:
        with self.stream(method, path, **arguments) as response:
            return self.parse(kind, response.read())

    def parse(self, kind: type[T], body: bytes) -> T:
        try:
            return TypeAdapter(kind).validate_json(body)
        except ValidationError:
            raise self._not_our_server("its answer is not the expected document") from None

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        headers = arguments.pop("headers", None) or {}
        if token := self.credential.token():
            headers = {**headers, "Authorization": f"Bearer {token}"}
        with self._http.stream(method, path, headers=headers, **arguments) as response:
            if not response.is_success:
                response.read()
                raise self._refusal(response)
            self._has_answered = True
            yield response

    def _refusal(self, response: httpx.Response) -> Exception:
        status = f"{response.status_code} {response.reason_phrase}"
        try:
            problem = response.json()
            code, detail = str(problem["code"]), str(problem["detail"])
            self._has_answered = True
        except (ValueError, KeyError, TypeError):
            code, detail = "", f"it answered {status}"
        if response.status_code in _PASSING_STATUSES:
            after = response.headers.get("retry-after", "")
            return PassingFaultError(detail, code, float(after) if after.isdecimal() else 0)
        if response.status_code == httpx.codes.UNAUTHORIZED and code:
            detail += f" The command line and the Python client read it from {self.credential.origin}."
        if code:
            return error_from(code, detail, problem.get("example"))
        if location := response.headers.get("location"):
            detail += f", pointing to {location}"
        return self._not_our_server(detail)

    def _not_our_server(self, detail: str) -> SeamlineError:
        return UnreachableError(
            f"{self.address} does not answer as Seamline does: {detail}. "
            "Check the address, and any proxy on the way."
        )


class Retries:
    """Entered once per attempt. It swallows a passing fault and pauses, until the outage is too long.

    It also swallows the refusal of a source's token, so that a new one is tried, but not twice in a row.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.reset()

    def reset(self) -> None:
        """Progress was made, so the next fault begins a new outage."""
        self._since: float | None = None
        self._pause = 0.1
        self.was_refused = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if isinstance(error, TokenSourceError):
            return error.may_pass and self._sit_out(error)
        if isinstance(error, UnauthenticatedError):
            return self._renew()
        return isinstance(error, httpx.TransportError | PassingFaultError) and self._sit_out(error)

    def _renew(self) -> bool:
        credential = self._connection.credential
        credential.expire()
        is_first, self.was_refused = not self.was_refused, True
        return is_first and credential.is_renewable

    def _sit_out(self, error: Exception) -> bool:
        connection = self._connection
        # The new token, too, may expire during an outage.
        self.was_refused = False
        cause = (str(error) or type(error).__name__).rstrip(".")
        is_first = self._since is None
        self._since = self._since or time.monotonic()
        left = self._since + connection.retry_limit - time.monotonic()
        if left <= 0 or _is_distrust(error):
            if isinstance(error, TokenSourceError):
                return False
            if isinstance(error, PassingFaultError) and error.code == QueueFullError.code:
                raise QueueFullError(str(error)) from None
            hint = "Set SSL_CERT_FILE to its authority" if _is_distrust(error) else "Check that it runs there"
            raise UnreachableError(
                f"The server at {connection.address} could not be reached: {cause}. {hint}."
            ) from None
        if is_first and connection.on_retry:
            connection.on_retry(f"{connection.address}: {cause}. Retrying for {connection.retry_limit:g} s.")
        asked = error.retry_after if isinstance(error, PassingFaultError) else 0
        time.sleep(min(left, max(asked, self._pause * random.uniform(0.5, 1))))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return True


def _is_distrust(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _parse_url(server: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(server.strip().rstrip("/").removesuffix("/v1"))
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise InputError(f"'{server}' is no server address. Write it like http://127.0.0.1:8000.")
