"""What one local job takes from the cache, and leaves in it."""

from __future__ import annotations

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

from seamline.backends import registry
from seamline.errors import GateError
from seamline.export.archive import sha256_of
from seamline.folder_cache import FolderCache
from seamline.isolation import Child, in_background
from seamline.local.inputs import baseline_files, model_files, sample_files
from seamline.nvidia.device import find_device
from seamline.pipeline.admission import check_backends
from seamline.pipeline.source import digest
from seamline.pipeline.task import Task
from seamline.report.files import write_reports
from seamline.reuse.key import installed_versions, request_key, result_key
from seamline.reuse.report import is_repeatable, reused_report
from seamline.schema.config import PipelineConfig
from seamline.schema.device import Device
from seamline.schema.report import Report


class JobCache:
    """The pipeline's `Cache`, and the job's whole result.

    A result is its report, under the result's key, and each artifact, under a key made from that report.
    So two processes that store the same job never mix their files.
    """

    def __init__(self, files: FolderCache, task: Task) -> None:
        """Reads the job's files, and raises `SeamlineError` or `OSError` if it cannot."""
        self._files, self._task, self._began = files, task, time.monotonic()
        self._report_file = task.workspace / "cached-report.json"
        options = check_backends(task.options, task.config)
        device = in_background(_device, task.config)
        datasets = [sample_files(each, task) for each in (task.samples, task.calibration)]
        baseline = baseline_files(task)
        self._inputs = [model := model_files(task), *datasets, baseline]
        self.model_sha256 = model.sha256
        self._versions = installed_versions(task.config) | _plugin_versions(options.all_backends)
        backends = {name: registry.find(name).version() for name in options.all_backends}
        request = request_key(model.digests, [each.digests for each in (*datasets, baseline)], options)
        self._key = result_key(request, self._versions, backends, device.result(), task.config)

    def get(self, key: str, into: Path) -> bool:
        return self._files.get(digest(key, self._versions), into)

    def put(self, key: str, source: Path) -> None:
        self._files.put(digest(key, self._versions), source)

    def restore_result(self) -> Report | None:
        """Write an earlier run's artifacts, and this job's reports, into the task's output."""
        task = self._task
        if not self._files.get(self._key, self._report_file):
            return None
        report = Report.model_validate_json(self._report_file.read_bytes())
        artifacts = self._artifacts(report)
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(self._files.get, artifacts, artifacts.values()))
        if not all(found):
            for path in artifacts.values():
                path.unlink(missing_ok=True)
            return None
        report = reused_report(report, "an earlier run", task.model_name, time.monotonic() - self._began)
        # The baseline's path and model are in the key, but not what its report says now.
        report = task.gated(report.model_copy(update={"labels": task.labels}))
        write_reports(report, task.output)
        return report

    def store_result(self, report: Report) -> None:
        # What the baseline's file says next time may call for another candidate.
        if report.choice is not None and self._task.baseline is not None:
            return
        if report.failure is not None and report.failure.code == GateError.code:
            report = report.model_copy(update={"failure": None})
        fits = sum(report.artifact_bytes.values()) < self._files.max_bytes
        if not fits or not is_repeatable(report) or any(each.have_changed() for each in self._inputs):
            return
        try:
            self._report_file.write_text(report.model_dump_json(), encoding="utf-8")
        except OSError:
            return
        artifacts = self._artifacts(report)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(self._files.put, artifacts, artifacts.values()))
        self._files.put(self._key, self._report_file)

    def _artifacts(self, report: Report) -> dict[str, Path]:
        """By key. The report's file must hold `report`."""
        owner = sha256_of(self._report_file)
        return {digest(self._key, owner, name): self._task.output / name for name in report.artifact_bytes}


def _device(config: PipelineConfig) -> Device | None:
    """In a child, since a process that has initialised CUDA cannot use it after a fork."""
    with Child("The search for a GPU") as child:
        return child.call(find_device, seconds=config.inspect_seconds)


def _plugin_versions(backends: tuple[str, ...]) -> dict[str, str]:
    """A plugin may change while its `version()` does not, so its release and its source count too."""
    packages = {registry.find(name).__module__.partition(".")[0] for name in backends} - {"seamline"}
    versions = {}
    for package in packages:
        module = sys.modules[package]
        sources = [path for folder in getattr(module, "__path__", ()) for path in Path(folder).rglob("*.py")]
        entries = entry_points(group=registry.ENTRY_POINT_GROUP)
        releases = [each.dist.version for each in entries if each.dist and each.module.startswith(package)]
        digests = [sha256_of(path) for path in sorted(sources) or [Path(str(module.__file__))]]
        versions[f"plugin {package}"] = digest(sorted(releases), digests)
    return versions
