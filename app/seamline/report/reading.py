"""Reading a report that an earlier job wrote."""

from __future__ import annotations

import codecs
from pathlib import Path

from pydantic import ValidationError

from seamline.errors import InputError
from seamline.schema.artifacts import PARTITIONED
from seamline.schema.base import explain
from seamline.schema.report import Report


def read_report(path: Path) -> Report:
    """`path` is a report.json, or the folder that holds one."""
    if path.is_dir():
        path /= "report.json"
    try:
        return Report.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        raise InputError(f"The report {path} cannot be read: {error.strerror}.") from None
    except ValidationError as error:
        raise InputError(f"{path} is not a job's report.json. {explain(error)}") from None


def model_beside(path: Path) -> Path | None:
    """The partitioned.onnx of the report at `path`. One that was renamed may lie beside another job's."""
    report = path / "report.json" if path.is_dir() else path
    model = report.absolute().with_name(PARTITIONED)
    return model if report.name == "report.json" and model.is_file() else None
