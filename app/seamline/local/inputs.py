"""The files that a local job reads, and their digests."""

from __future__ import annotations

import itertools
import mmap
import tempfile
from collections.abc import Mapping
from pathlib import Path

from seamline.archives.members import DECOMPRESSORS, relative_name
from seamline.errors import LimitError
from seamline.export.archive import sha256_of
from seamline.graph.reading import sniff
from seamline.isolation import Child
from seamline.pipeline.task import Task
from seamline.schema.artifacts import PARTITIONED_FILES
from seamline.schema.config import PipelineConfig

# The key under which a tensor names its file. A model without these bytes has no external data.
_LOCATION_KEY = b"location"
# Stands for the name of a file that was given itself, which does not count.
_GIVEN = ""


class InputFiles:
    """The model with its external data, or the samples. Names are relative, so a move changes no digest."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = files
        self._statuses = self._current_statuses()
        self.digests = {name: _digest(path) for name, path in files.items()}

    @property
    def sha256(self) -> str | None:
        """Of the file that was given. None for a folder."""
        return self.digests[_GIVEN][0] if _GIVEN in self.digests else None

    def have_changed(self) -> bool:
        try:
            return self._current_statuses() != self._statuses
        except OSError:
            return True

    def _current_statuses(self) -> list[tuple[int, int, int]]:
        statuses = (path.stat() for path in self._files.values() if path.is_file())
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


def model_files(task: Task) -> InputFiles:
    files = _files_at(task.model, task)
    if task.neighbours and task.model.is_file() and _may_have_external_data(task.model):
        config = task.config
        with Child("The model's reader", config.memory_bytes) as child:
            names = child.call(
                _external_names, task.model, task.workspace, config, seconds=config.inspect_seconds
            )
        files |= {name: task.model.parent / name for name in names}
    return InputFiles(files)


def sample_files(dataset: Path | None, task: Task) -> InputFiles:
    return InputFiles(_files_at(dataset, task) if dataset else {})


def baseline_files(task: Task) -> InputFiles:
    """The baseline's model, where the job runs it."""
    model = task.baseline.model if task.baseline and task.options.compares_outputs else None
    return InputFiles({name: model.with_name(name) for name in PARTITIONED_FILES} if model else {})


def _files_at(path: Path, task: Task) -> dict[str, Path]:
    """A folder counts whole, but for the job's own scratch files: it may hold the output folder."""
    if not path.is_dir():
        return {_GIVEN: path}
    folder, scratch, most = path.resolve(), task.workspace.parent, task.config.max_archive_members
    inside = (each for each in folder.rglob("*") if not each.is_relative_to(scratch))
    files = {each.relative_to(folder).as_posix(): each for each in itertools.islice(inside, most + 1)}
    if len(files) > most:
        raise LimitError(f"The folder {path} has more than {most:,} files.")
    return files


def _digest(path: Path) -> tuple[str | None, bool]:
    """The readers refuse some links, so a link is not the same as its file."""
    return sha256_of(path) if path.is_file() else None, path.is_symlink()


def _may_have_external_data(model: Path) -> bool:
    """Only such a model pays for being parsed."""
    if not model.stat().st_size:
        return False
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        container = sniff.container(data[: sniff.HEAD_BYTES])
        return container in DECOMPRESSORS if container else data.find(_LOCATION_KEY) >= 0


def _external_names(model: Path, workspace: Path, config: PipelineConfig) -> list[str]:
    """Runs in a child process."""
    from seamline.graph.reading.archive import open_model_files
    from seamline.graph.reading.external import external_locations

    with tempfile.TemporaryDirectory(dir=workspace) as unpacked:
        source = open_model_files(model, Path(unpacked), config, neighbours=True)
        locations = external_locations(source.model.view())
    return [name for each in locations if (name := relative_name(each))]
