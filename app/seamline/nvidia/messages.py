"""What TensorRT's warnings mean. One that is not listed here reaches the user as it is."""

from __future__ import annotations

import re

# Each with the reason why nobody needs to see it.
_HARMLESS = {
    r"^Make sure (?:in|out)put .* has Int64 binding": "The runtime binds the types that the engine names.",
    r"^Empty initializer .* Overriding data to nullptr": "A tensor without elements has no data to lose.",
    r"^Unused Input: |Input Tensor .* is unused or used only at compile-time": "It is bound like any other.",
    r"^Scatter was deprecated in Opset 11": "ScatterElements is the same operator under its later name.",
    r"^UINT8 data .* is being converted to INT32": "The values stay, and `misread` moves what would wrap.",
    r"both a trip limit and a loop termination condition": "`misread` moves such a loop if it may end early.",
    r"^Weight at index \d+: .* Clamping to": "One for each element. The summary that follows is reported.",
}
# The parser goes on after these, with a network that computes something else.
_OTHER_MEANING = (
    r"UINT8 zero_point.* INT8 instead",
    r"supports only zero shifts",
    r'ignores the "seed" field',
    r"cannot infer the shape of scan output",
    r"Behavior may be incorrect",
)
# The builder fails on a limit at the opt shape, and only warns at the ends of a profile.
_PAST_A_LIMIT = r"^Profile kM(?:IN|AX) values are not self-consistent.* exceeds (?:the max|the limit|max|2\^)"

_NO_DRIVER = re.compile(r"(?:\S+: )?(?:Error Code \d+: Cuda Runtime [( ]*)?cudaError (?:35|100):[^)]*\)*")
_SOURCE_PLACES = re.compile(
    r" ?\bIn \S+ at \S+\.(?:cpp|h|hpp):\d+|\[\w+\.(?:cpp|h|hpp)::[^\]]*::\d+\] ?|^\w+\.(?:cpp|h|hpp):\d+: "
)


def tidy(message: str) -> str:
    """On one line, without TensorRT's own source places."""
    return " ".join(_SOURCE_PLACES.sub("", message).split())


def without_driver_search(message: str) -> str:
    """For building in TensorRT-RTX, which looks for a driver and a GPU that it does not need."""
    return " ".join(_NO_DRIVER.sub("", message).split())


def is_harmless(warning: str) -> bool:
    return any(re.search(pattern, warning) for pattern in _HARMLESS)


def changes_meaning(warning: str) -> bool:
    return any(re.search(pattern, warning) for pattern in _OTHER_MEANING)


def passes_a_limit(warning: str) -> bool:
    return bool(re.search(_PAST_A_LIMIT, warning))
