"""Who calls the service, and what they did."""

from __future__ import annotations

from datetime import datetime
from typing import Literal, get_args

from pydantic import Field

from seamline.schema.base import Frozen

Role = Literal["read", "submit", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
"""Each role may do all that the ones before it may."""

DEFAULT_PROJECT = "default"
PROJECT_PATTERN = r"^[a-z0-9][a-z0-9_-]{0,62}$"


class Caller(Frozen):
    project: str
    role: Role
    actor: str = Field(description="'key:' and its id, 'oidc:' and issuer#subject, or 'local'.")


class Key(Frozen):
    """An API key, without its secret."""

    id: str
    project: str
    role: Role
    name: str
    state: Literal["active", "expired", "revoked"]
    created_at: datetime
    expires_at: datetime | None = None


class AuditEntry(Frozen):
    at: datetime
    actor: str
    action: str = Field(description="Like 'job.submit' or 'key.revoke'.")
    target: str = Field(description="The id of what was acted on.")
    request_id: str
