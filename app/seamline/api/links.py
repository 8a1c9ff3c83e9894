"""Signed, short-lived links to one artifact, for browsers that hold no key."""

from __future__ import annotations

import time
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


class ExpiredError(ForbiddenError):
    def __init__(self, target: Target) -> None:
        super().__init__("The link has expired. Ask for a new one.")
        self.target = target


def verify(token: str, secret: str) -> Target:
    try:
        claims = jwt.decode(
            token, secret, ["HS256"], audience=_AUDIENCE, options={"require": ["exp"], "verify_exp": False}
        )
    except jwt.PyJWTError:
        raise ForbiddenError("The link is incomplete or was altered. Ask for a new one.") from None
    target = Target(*claims["to"])
    if claims["exp"] <= time.time():
        raise ExpiredError(target)
    return target
