"""Who is calling, and whether they may."""

from __future__ import annotations

from seamline.api.guard import is_loopback
from seamline.api.oidc import Verifier
from seamline.api.settings import ApiSettings
from seamline.errors import ForbiddenError, InputError, UnauthenticatedError
from seamline.schema.access import DEFAULT_PROJECT, ROLES, Caller, Role
from seamline.store.keys import PREFIX, Keys

_LOCAL = Caller(project=DEFAULT_PROJECT, role="admin", actor="local")
_HOW = "Send 'Authorization: Bearer KEY'; `seamline keys create` makes a key."


class Access:
    """The service is open only on loopback, and only until its first key is made."""

    def __init__(self, settings: ApiSettings, keys: Keys) -> None:
        self._keys = keys
        self._verifier = Verifier(settings.oidc_providers) if settings.oidc_providers else None
        self.locked = settings.require_auth or self._verifier is not None or keys.ever_made()
        if not self.locked and not is_loopback(settings.host):
            raise InputError(
                f"Refusing to listen on '{settings.host}' without authentication. Make a key with "
                "`seamline keys create`, set SEAMLINE_OIDC_PROVIDERS, or use --host 127.0.0.1. "
                "To start now and make keys later, set SEAMLINE_REQUIRE_AUTH=true."
            )

    def check_locked(self) -> bool:
        if not self.locked and self._keys.ever_made():
            self.locked = True
        return self.locked

    def identify(self, authorization: str) -> Caller:
        """Blocks. A key is looked up each time, so revoking it takes effect at once in every process."""
        if not self.check_locked():
            return _LOCAL
        scheme, _, token = authorization.strip().partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token:
            raise UnauthenticatedError(f"This service needs a key or a token. {_HOW}")
        if self._verifier is not None and not token.startswith(PREFIX):
            return self._verifier.identify(token)
        key = self._keys.find(token)
        if key is None or key.state != "active":
            state = key.state if key else "unknown"
            raise UnauthenticatedError(
                f"The key is {state}. The operator makes one with `seamline keys create`."
            )
        return Caller(project=key.project, role=key.role, actor=f"key:{key.id}")


def require(caller: Caller, role: Role) -> None:
    if ROLES.index(caller.role) < ROLES.index(role):
        raise ForbiddenError(
            f"This needs the role '{role}', and yours is '{caller.role}'. Ask the operator for such a key."
        )
