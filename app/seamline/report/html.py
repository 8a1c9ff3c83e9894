"""`report.html`: one file with no script and no outside asset."""

from __future__ import annotations

from html import escape

from seamline.report.markdown import render_markdown
from seamline.schema.report import Report


def render_html(report: Report) -> str:
    return f'<!doctype html><meta charset="utf-8"><pre>{escape(render_markdown(report))}</pre>'
