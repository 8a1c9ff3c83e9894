"""The names under which a compile writes its artifacts."""

from __future__ import annotations

import re
from typing import get_args

from seamline.schema.options import Export

PARTITIONED = "partitioned.onnx"
PARTITIONED_FILES = (PARTITIONED, f"{PARTITIONED}.data")

_ZIPS = "|".join(("bundle", *get_args(Export)))
_NAME = re.compile(rf"({_ZIPS})(-sm\d+)?\.zip|partitioned\.onnx(\.data)?|reproducer-\d+\.onnx(\.data)?")


def is_artifact_name(name: str) -> bool:
    """Reports aside, which every job writes."""
    return _NAME.fullmatch(name) is not None
