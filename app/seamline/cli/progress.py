"""Progress on standard error: one live line in a terminal, and plain lines elsewhere."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Self

from rich import progress
from rich.console import Console
from rich.table import Column

from seamline.cli import streams
from seamline.report.wording import printable, size

if TYPE_CHECKING:
    from seamline.client import Transfer
    from seamline.schema.job import Event
    from seamline.schema.progress import Progress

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
            self._task = self._live.add_task("Waiting", total=1 + 1e-9)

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
            streams.err(message)

    def progress(self, step: Progress) -> None:
        self._show(step.stage, step.fraction, step.message)

    def event(self, event: Event) -> None:
        if event.type == "progress" and event.stage:
            self._show(event.stage, event.progress, event.message)
        # The command itself says how the job ended.
        elif event.state in ("queued", "running"):
            self.note(event.message)

    def transfer(self, file: Transfer) -> None:
        last_name, last_time = self._last_transfer
        is_due = file.name == last_name and time.monotonic() - last_time > _SECONDS_BETWEEN_TRANSFER_LINES
        if is_due or file.name != last_name:
            self._last_transfer = (file.name, time.monotonic())
        if self._live or is_due or file.done == file.size:
            amount = size(file.size) if file.done == file.size else f"{size(file.done)} of {size(file.size)}"
            message = f"{file.name}, {'already there' if file.skipped else amount}"
            self._show(file.direction, file.done / (file.size or 1), message)

    def _show(self, stage: str, fraction: float, message: str) -> None:
        line = printable(f"{stage}: {message}")
        if self._live:
            self._live.update(self._task, completed=fraction, description=line)
        elif line != self._last_line:
            self._last_line = line
            self.note(f"[{fraction:4.0%}] {line}")
