import contextlib
import threading
from concurrent.futures import Future

import psutil
import pytest

from seamline.errors import CrashError, InvalidModelError, JobCancelledError, MemoryLimitError, TimeLimitError
from seamline.isolation import Child, in_background
from seamline.isolation.memory import HUGE_PAGES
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


def test_a_question_that_takes_long_holds_up_no_other(child):
    slow, quick = Future(), Future()

    def answer(question):
        # Each waits for the other to be asked, whichever comes first.
        (quick if question == "slow" else slow).set_result(f"after {question}")
        return slow if question == "slow" else quick

    assert child.call(calls.ask_twice_at_once, seconds=60, answer=answer) == ["after slow", "after quick"]


def test_an_answer_that_fails_later_fails_the_call_and_the_child_starts_afresh(child):
    with pytest.raises(InvalidModelError, match="Not a model"):
        child.call(calls.double_by_asking, 3, seconds=60, answer=lambda _: in_background(calls.refuse))
    assert child.call(calls.double_by_asking, 3, seconds=60, answer=lambda number: number) == 6


def test_a_child_is_held_to_its_time_limit_while_it_waits_for_an_answer(child):
    with pytest.raises(TimeLimitError):
        child.call(calls.double_by_asking, 3, seconds=1, answer=lambda _: Future())


def test_the_allocator_is_tuned_only_on_request(child):
    assert "GLIBC_TUNABLES" not in child.call(calls.environment, seconds=60)
    with Child("The tuned child", malloc=HUGE_PAGES) as tuned:
        assert tuned.call(calls.environment, seconds=60)["GLIBC_TUNABLES"] == "glibc.malloc.hugetlb=1"
