"""Progress on standard error: one live line in a terminal, and plain lines elsewhere."""

from __future__ import annotations

import sys
import time
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Column

from seamline.report.wording import printable, size

_SECONDS_BETWEEN_TRANSFER_LINES = 5


class ProgressLine:
    def __init__(self) -> None:
        self._last_line = ""
        self._last_transfer = ("", 0.0)
        self._live: progress.Progress | None = None
        console = Console(stderr=True)
        if sys.stderr.isatty() and console.is_interactive:
            one_line = Column(no_wrap=True, overflow="ellipsis", ratio=1)
            self._live = progress.Progress(
                progress.SpinnerColumn(),
                progress.BarColumn(20),
                progress.TaskProgressColumn(),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.description}", markup=False, table_column=one_line),
                console=console,
                transient=True,
                expand=True,
                redirect_stdout=False,
            )
            # Above 1, so that a finished upload does not stop the clock.
            self._task = self._live.add_task("Starting", total=1 + 1e-9)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def note(self, message: str) -> None:
        """A line that stays."""
        if self._live:
            self._live.console.out(printable(message), highlight=False)
        else:
            print(printable(message), file=sys.stderr, flush=True)

    def step(self, stage: str, fraction: float, message: str) -> None:
        line = f"{stage}: {printable(message)}"
        if self._live:
            self._live.update(self._task, completed=fraction, description=line)
        elif line != self._last_line:
            self._last_line = line
            self.note(f"[{fraction:4.0%}] {line}")

    def transfer(self, verb: str, name: str, done: int, total: int) -> None:
        last_name, last_time = self._last_transfer
        due = name != last_name or time.monotonic() - last_time > _SECONDS_BETWEEN_TRANSFER_LINES
        if self._live or due or done == total:
            self._last_transfer = (name, time.monotonic())
            self.step(verb, done / (total or 1), f"{name}, {size(done)} of {size(total)}")
