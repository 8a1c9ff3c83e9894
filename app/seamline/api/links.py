"""Signed, short-lived links to one artifact, for browsers that hold no key."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

import jwt

from seamline.errors import ForbiddenError

_AUDIENCE = "seamline-link"


@dataclass(frozen=True)
class Target:
    project: str
    job_id: str
    name: str


def sign(target: Target, expires_at: datetime, secret: str) -> str:
    claims = {"aud": _AUDIENCE, "exp": expires_at, "to": [target.project, target.job_id, target.name]}
    return jwt.encode(claims, secret, algorithm="HS256")


def verify(token: str, secret: str) -> Target:
    try:
        claims = jwt.decode(token, secret, ["HS256"], audience=_AUDIENCE, options={"require": ["exp"]})
    except jwt.ExpiredSignatureError:
        raise ForbiddenError("The link has expired. Ask for a new one.") from None
    except jwt.PyJWTError:
        raise ForbiddenError("The link is incomplete or was altered. Ask for a new one.") from None
    return Target(*claims["to"])
