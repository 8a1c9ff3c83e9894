"""An alias's ETag, which is its version, and the conditions that name one (RFC 9110)."""

from __future__ import annotations

import re
from typing import Annotated

from fastapi import Depends, Header

from seamline.errors import InputError, shortened
from seamline.releases.aliases import Condition

# A proxy that compresses an answer marks its ETag as weak, and a shell drops quotes.
_VERSION = re.compile(r'(?:W/)?("?)([0-9]{1,15})\1')


def etag(version: int | None) -> dict[str, str]:
    return {"ETag": f'"{version}"', "Cache-Control": "no-store"}


async def _condition(
    if_match: Annotated[
        list[str] | None, Header(description='The ETag that the alias must have: its version, like "3".')
    ] = None,
    if_none_match: Annotated[str | None, Header(description="* if the alias must not exist yet.")] = None,
) -> Condition:
    """An ETag that is none of ours matches nothing."""
    if if_none_match is not None:
        if if_none_match.strip() != "*" or if_match:
            raise InputError(
                f"If-None-Match takes only *, without If-Match, and not '{shortened(if_none_match)}'."
            )
        return Condition(exists=False)
    if not if_match:
        return Condition()
    tags = [tag.strip() for line in if_match for tag in line.split(",")]
    if "*" in tags:
        return Condition(exists=True)
    return Condition(versions=tuple(int(found[2]) for tag in tags if (found := _VERSION.fullmatch(tag))))


TheCondition = Annotated[Condition, Depends(_condition)]
