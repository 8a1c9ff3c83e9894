"""A worker's scratch folder, whose lock tells other workers on this machine that it is alive."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from seamline.store import Store
from seamline.store.objects import translated


class Workspace:
    def __init__(self, store: Store, worker_id: str) -> None:
        self._store = store
        self._root = store.settings.data_dir.absolute() / "workers"
        self._root.mkdir(exist_ok=True)
        self._folder = self._root / worker_id
        # Locked before it has its name, so that nobody takes a starting worker for a dead one.
        unnamed = Path(tempfile.mkdtemp(dir=store.settings.scratch_dir))
        self._lock = os.open(unnamed / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        unnamed.rename(self._folder)
        self._fetched: dict[str, dict[str, str]] = {}

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        with translated():
            path = Path(tempfile.mkdtemp(dir=self._folder))
        try:
            yield path
        finally:
            # Renamed first, so that a thread of a stopped job can add no file to it meanwhile.
            with contextlib.suppress(OSError):
                path = path.rename(path.with_suffix(".removed"))
            shutil.rmtree(path, ignore_errors=True)

    def step_folder(self, job_id: str) -> tuple[Path, dict[str, str]]:
        """It lasts from one step of a job to the next, with a record of the blobs in it, by name."""
        (self._folder / job_id).mkdir(exist_ok=True)
        return self._folder / job_id, self._fetched.setdefault(job_id, {})

    def remove_step_folders(self, is_needed: Callable[[str], bool]) -> None:
        for job_id in itertools.filterfalse(is_needed, list(self._fetched)):
            del self._fetched[job_id]
            shutil.rmtree(self._folder / job_id, ignore_errors=True)

    def remove_dead_workers(self) -> None:
        """The kernel frees a dead process's lock, so its jobs need not wait for its silence."""
        for folder in self._root.iterdir():
            if folder == self._folder:
                continue
            with contextlib.suppress(OSError), (folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._store.workers.expire(folder.name)
                shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._lock)
