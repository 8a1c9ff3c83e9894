import contextlib
import threading

import psutil
import pytest

from seamline.errors import CrashError, InvalidModelError, JobCancelledError, MemoryLimitError, TimeLimitError
from seamline.isolation import Child
from tests.isolation import calls


@pytest.fixture
def child():
    with Child("The child", memory_bytes=2**28) as child:
        yield child


def test_results_questions_and_errors_cross_and_the_process_stays(child):
    first = child.call(calls.pid, seconds=60)
    assert child.call(calls.double_by_asking, 3, seconds=60, answer=lambda number: number + 1) == 8
    with pytest.raises(InvalidModelError, match="Not a model"):
        child.call(calls.refuse, seconds=60)
    assert child.call(calls.pid, seconds=60) == first


@pytest.mark.parametrize(
    ("function", "seconds", "error", "words"),
    [
        (calls.crash, 60, CrashError, "The child crashed with SIGSEGV"),
        (calls.sleep, 0.3, TimeLimitError, "time limit of 0.3 s"),
        (calls.hoard, 60, MemoryLimitError, "memory limit of 256 MiB"),
    ],
)
def test_a_crash_or_a_broken_limit_is_an_error_and_the_next_call_gets_a_new_process(
    child, function, seconds, error, words
):
    first = child.call(calls.pid, seconds=60)
    with pytest.raises(error, match=words):
        child.call(function, seconds=seconds)
    assert not psutil.pid_exists(first)
    assert child.call(calls.pid, seconds=60) != first


def test_a_child_inherits_no_secret(child, monkeypatch):
    monkeypatch.setenv("SEAMLINE_DATABASE_URL", "secret")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    assert "secret" not in child.call(calls.environment, seconds=60).values()


def test_cancelling_also_ends_a_grandchild_that_holds_the_gil(child):
    cancel, started = threading.Event(), []

    def answer(pid):
        started.append(psutil.Process(pid))
        threading.Timer(0.3, cancel.set).start()

    with pytest.raises(JobCancelledError):
        child.call(calls.start_a_grandchild, seconds=60, answer=answer, cancel=cancel)
    with contextlib.suppress(psutil.NoSuchProcess):
        while started[0].status() != psutil.STATUS_ZOMBIE and not psutil.wait_procs(started, timeout=0.1)[0]:
            assert started[0].cpu_times().user < 20
