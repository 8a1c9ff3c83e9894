"""The files in which a report comes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from seamline.report.html import render_html
from seamline.report.junit import render_junit
from seamline.report.markdown import render_markdown
from seamline.schema.report import Report

RENDERINGS: dict[str, Callable[[Report], str]] = {
    "report.json": lambda report: report.model_dump_json(indent=1) + "\n",
    "report.html": render_html,
    "junit.xml": render_junit,
    "summary.md": render_markdown,
}


def write_reports(report: Report, folder: Path) -> None:
    for name, render in RENDERINGS.items():
        (folder / name).write_bytes(render(report).encode())
