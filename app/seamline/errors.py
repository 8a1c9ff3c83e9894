"""The error tree. A `code` is stable; a `detail` names the cause and the remedy."""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable
from typing import Any, ClassVar

_CHOICES_SHOWN = 40
_CHARACTERS_SHOWN = 200
_BY_CODE: dict[str, type[SeamlineError]] = {}


class SeamlineError(Exception):
    """Base of every error that Seamline raises on purpose."""

    code: ClassVar[str] = "internal_error"

    def __init__(self, detail: str, example: dict[str, Any] | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.example = example
        """Options like those that are missing."""

    def __init_subclass__(cls) -> None:
        _BY_CODE.setdefault(cls.code, cls)


class InputError(SeamlineError):
    """The caller must change something; trying again would not help."""

    code = "invalid_input"


class InvalidModelError(InputError):
    code = "invalid_model"


class InvalidDatasetError(InputError):
    code = "invalid_dataset"


class InvalidOptionsError(InputError):
    code = "invalid_options"


class UnknownBackendError(InvalidOptionsError):
    code = "unknown_backend"


class MissingRangeError(InputError):
    """A dynamic dimension, or a value that sets a shape, has no bound."""

    code = "missing_range"


class SamplesNeededError(InputError):
    """The uploaded model rejected every generated input."""

    code = "samples_needed"


class LimitError(InputError):
    """A file is over one of the stated limits."""

    code = "limit_exceeded"


class InvalidBundleError(InputError):
    """A bundle is damaged, was altered, or is in a format that this release does not know."""

    code = "invalid_bundle"


class IncompatibleBundleError(InputError):
    """A bundle's engines were built for another TensorRT or another GPU."""

    code = "incompatible_bundle"

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}" if remedy else cause)
        self.cause = cause


class OutOfProfileError(InputError):
    """In strict mode, a call lay outside every profile of an engine."""

    code = "out_of_profile"


class NotInstalledError(InputError, ImportError):
    """The call needs more than is installed: an extra, or more than the client or the runtime."""

    code = "not_installed"


class JobError(SeamlineError):
    """The request was sound, and the work did not succeed."""

    code = "job_failed"


class BackendUnavailableError(JobError):
    code = "backend_unavailable"


class BuildError(JobError):
    """A backend could not compile a partition."""

    code = "build_failed"


class ExecutionError(JobError):
    """An engine, ONNX Runtime or the GPU failed while running a partition."""

    code = "execution_failed"


class NotFullyCompiledError(JobError):
    code = "not_fully_compiled"


class ReportedError(JobError):
    """The job failed at its end, so there is a report. Library calls set `report`."""

    report: Any = None


class VerificationError(ReportedError):
    code = "verification_failed"


class GateError(ReportedError):
    code = "gate_failed"


class DiskFullError(JobError):
    code = "disk_full"


class JobCancelledError(JobError):
    code = "cancelled"


class ChildError(JobError):
    """A child process ended without an answer."""

    code = "child_failed"


class CrashError(ChildError):
    code = "crashed"


class TimeLimitError(ChildError):
    code = "time_limit"


class MemoryLimitError(ChildError):
    code = "memory_limit"


class UnreachableError(SeamlineError):
    """A client got no answer from the server, however often it tried."""

    code = "server_unreachable"


class NotFoundError(SeamlineError):
    """There is no such thing in the caller's project."""

    code = "not_found"


class ConflictError(SeamlineError):
    """The request is sound, but not in the present state of things."""

    code = "conflict"


class PreconditionError(ConflictError):
    """An alias does not point where the caller expected, since someone else has moved it."""

    code = "precondition_failed"


class QuotaError(SeamlineError):
    """A project stores as much as it may."""

    code = "quota_exceeded"


class QueueFullError(SeamlineError):
    """A project has as many jobs waiting as it may."""

    code = "queue_full"


class UnauthenticatedError(SeamlineError):
    """A request brought no key or token, or one that is not valid."""

    code = "unauthenticated"


class ForbiddenError(SeamlineError):
    """The caller may not do this."""

    code = "forbidden"


class RateLimitError(SeamlineError):
    """A project sends more requests than it may."""

    code = "rate_limited"

    def __init__(self, detail: str, retry_after: int = 1) -> None:
        super().__init__(detail)
        self.retry_after = retry_after


class UnavailableError(SeamlineError):
    """The database or the blob store does not answer. Trying again may help."""

    code = "unavailable"


class MisconfiguredError(SeamlineError):
    """The blob store refuses the service's settings. Trying again does not help."""

    code = "misconfigured"


class DamagedFileError(SeamlineError):
    """A stored file is missing, or does not match its hash."""

    code = "damaged_file"


class NoWorkerError(JobError):
    """No live worker could serve the job in time."""

    code = "no_worker"


class WorkerLostError(JobError):
    """Too many workers died while they ran the job."""

    code = "worker_lost"


def error_from(code: str, detail: str, example: dict[str, Any] | None = None) -> SeamlineError:
    """Rebuild an error that crossed a process or network boundary."""
    error = _BY_CODE.get(code, SeamlineError)(detail)
    error.example = example
    return error


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def shortened(text: str) -> str:
    """A user's text, as much of it as an error message repeats."""
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."


def choices(given: str, valid: Iterable[str]) -> str:
    """The end of an error message about an unknown name: the nearest name and the valid ones."""
    names = list(valid)
    if not names:
        return "There are none to choose from."
    near = difflib.get_close_matches(shortened(given), names[:5000], n=1)
    shown = ", ".join(map(shortened, names[:_CHOICES_SHOWN]))
    more = f" and {len(names) - _CHOICES_SHOWN} more" if len(names) > _CHOICES_SHOWN else ""
    guess = f"Did you mean '{near[0]}'? " if near else ""
    return f"{guess}Valid choices: {shown}{more}."
