"""How a result travels from a child to its parent.

A child opens untrusted files, so its parent never unpickles what it sends: results are JSON,
validated against the called function's return annotation.
"""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

RESULT, ERROR, QUESTION = b"R", b"E", b"Q"
CALL, ANSWER = b"C", b"A"


@functools.cache
def result_type(function: Callable[..., Any]) -> TypeAdapter[Any]:
    return TypeAdapter(typing.get_type_hints(function, include_extras=True).get("return", Any))
