"""Text and tables for a terminal, or as plain lines where there is none. Nothing is read as markup."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from seamline.cli import streams
from seamline.report.wording import printable

_STYLES = {"good": "green", "warn": "yellow", "bad": "bold red", "plain": ""}
# A log viewer wraps lines itself.
_LOG_WIDTH = 4000

Cell = str | Text


def toned(text: str, tone: str = "plain") -> Text:
    return Text(printable(text), _STYLES.get(tone, tone))


def show(*parts: Cell) -> None:
    _print(Text(" ").join(map(_text, parts)))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headers))
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    _print(table)


def _text(cell: Cell) -> Text:
    return toned(cell) if isinstance(cell, str) else cell


def _print(renderable: RenderableType) -> None:
    console = Console(width=None if sys.stdout.isatty() else _LOG_WIDTH)
    with console.capture() as captured:
        console.print(renderable)
    streams.out_drawn(captured.get())
