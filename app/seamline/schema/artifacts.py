"""The names under which a compile writes its artifacts."""

from __future__ import annotations

import re

_NAME = re.compile(
    r"(bundle|epcontext|triton)(-sm\d+)?\.zip|partitioned\.onnx(\.data)?|reproducer-\d+\.onnx(\.data)?"
)


def is_artifact_name(name: str) -> bool:
    """Reports aside, which every job writes."""
    return _NAME.fullmatch(name) is not None
