"""What a client signs in with: a fixed key, or a token source that is asked again as its tokens expire."""

from __future__ import annotations

import base64
import json
import math
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from seamline.errors import InputError, UnauthenticatedError, shortened

TokenSource = Callable[[], str]

_KEY = "SEAMLINE_API_KEY"
_COMMAND_SECONDS = 60
_GITHUB_SECONDS = 20


class TokenSourceError(UnauthenticatedError):
    """A source gave no token."""

    def __init__(self, detail: str, *, may_pass: bool = False) -> None:
        super().__init__(detail)
        self.may_pass = may_pass


def github_actions(audience: str) -> TokenSource:
    """The OIDC tokens of the GitHub Actions job that this process runs in."""

    def ask() -> str:
        address, secret = (os.environ.get(f"ACTIONS_ID_TOKEN_REQUEST_{part}") for part in ("URL", "TOKEN"))
        if not address or not secret:
            raise TokenSourceError(
                "GitHub Actions offers this process no token: ACTIONS_ID_TOKEN_REQUEST_URL or _TOKEN is not "
                "set. Give the job `permissions: {id-token: write}`. A pull request from a fork gets none."
            )
        url = httpx.URL(address).copy_set_param("audience", audience)
        try:
            answer = httpx.get(url, headers={"Authorization": f"Bearer {secret}"}, timeout=_GITHUB_SECONDS)
        except httpx.RequestError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise TokenSourceError(f"GitHub Actions gave no token: {cause}.", may_pass=True) from None
        try:
            return str(answer.raise_for_status().json()["value"] or "")
        except (httpx.HTTPStatusError, ValueError, KeyError, TypeError):
            raise TokenSourceError(
                f"GitHub Actions gave no token: it answered {answer.status_code} {answer.reason_phrase}.",
                may_pass=answer.is_server_error or answer.status_code == httpx.codes.TOO_MANY_REQUESTS,
            ) from None

    return ask


def from_file(path: str | os.PathLike[str]) -> TokenSource:
    """A file that another program keeps up to date, like a projected token in Kubernetes."""
    file = Path(path).absolute()

    def ask() -> str:
        try:
            return file.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise TokenSourceError(f"The token file {file} cannot be read: {error.strerror}.") from None

    return ask


def from_command(command: str) -> TokenSource:
    """What a shell command prints. Errors quote neither it nor that, since both may hold secrets."""

    def ask() -> str:
        try:
            done = subprocess.run(
                command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise TokenSourceError(f"The token command did not end within {_COMMAND_SECONDS} s.") from None
        if done.returncode:
            said = shortened(" ".join(done.stderr.decode(errors="replace").split()))
            raise TokenSourceError(f"The token command ended with status {done.returncode}. {said}".strip())
        return done.stdout.decode(errors="replace")

    return ask


_VARIABLES: dict[str, Callable[[str], str | TokenSource]] = {
    _KEY: str,
    "SEAMLINE_GITHUB_AUDIENCE": github_actions,
    "SEAMLINE_TOKEN_FILE": from_file,
    "SEAMLINE_TOKEN_COMMAND": from_command,
}


class Credential:
    """Keeps a source's token for half its life, or until the server refuses it."""

    def __init__(self, given: str | TokenSource | None) -> None:
        """Without `given`, the environment decides."""
        given, self.origin = (given, "the client's `key`") if given else _from_environment()
        self._source = None if isinstance(given, str) else given
        self._token = given.strip() if isinstance(given, str) else ""
        self._due = -math.inf
        self._lock = threading.Lock()
        if self._token and not _is_token(self._token):
            raise InputError(f"The key holds spaces or characters that no key has. Check {self.origin}.")

    @property
    def is_renewable(self) -> bool:
        return self._source is not None

    def token(self) -> str:
        """Empty if there is none."""
        with self._lock:
            if self._source is not None and time.monotonic() >= self._due:
                self._token = self._ask(self._source)
                self._due = time.monotonic() + _lifetime(self._token) / 2
            return self._token

    def expire(self) -> None:
        self._due = -math.inf

    def _ask(self, source: TokenSource) -> str:
        try:
            token = source()
            if not isinstance(token, str) or not _is_token(token.strip()):
                raise TokenSourceError(
                    f"The token from {self.origin} is empty, or holds spaces or characters that no token "
                    "has. The source must give the token and nothing else."
                )
        except TokenSourceError as error:
            # A source that has worked is not set up wrongly. Its file may just be in mid-write.
            error.may_pass |= bool(self._token)
            raise
        return token.strip()


def _from_environment() -> tuple[str | TokenSource, str]:
    names = [name for name in _VARIABLES if os.environ.get(name, "").strip()]
    if len(names) > 1:
        raise InputError(f"{' and '.join(names)} are set, and a client signs in one way. Keep one of them.")
    return (_VARIABLES[names[0]](os.environ[names[0]]), names[0]) if names else ("", _KEY)


def _is_token(text: str) -> bool:
    return re.fullmatch("[!-~]+", text) is not None


def _lifetime(token: str) -> float:
    """Of a JWT, by its issuer's clock alone, as this machine's may be wrong. Endless if it does not say."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return float(claims["exp"] - claims["iat"])
    except (ValueError, LookupError, TypeError):
        return math.inf
