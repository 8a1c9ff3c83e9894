"""Functions for a child to run."""

import ctypes
import os
import re
import time

from seamline.errors import InvalidModelError
from seamline.isolation import Child, ask_parent, in_background


def pid() -> int:
    return os.getpid()


def environment() -> dict[str, str]:
    return dict(os.environ)


def double_by_asking(number: int) -> int:
    return ask_parent(number) * 2


def refuse() -> None:
    raise InvalidModelError("Not a model.")


def crash() -> None:
    ctypes.string_at(0)


def sleep() -> None:
    time.sleep(600)


def hoard() -> None:
    kept = bytearray(b"x") * 2**29
    time.sleep(len(kept))


def hold_the_gil() -> None:
    ask_parent(os.getpid())
    re.match(r"(a+)+$", "a" * 99 + "b")


def start_a_grandchild() -> None:
    Child("The grandchild").call(hold_the_gil, seconds=600, answer=ask_parent)


def ask_twice_at_once() -> list[str]:
    slow = in_background(ask_parent, "slow")
    return [ask_parent("quick"), slow.result()]
