"""How a server hands out work, with an API process and workers of one slot each.

    python -m benchmarks.fleet start         # how long an idle worker takes to start a job
    python -m benchmarks.fleet fairness      # one project's job behind another's 200
    python -m benchmarks.fleet candidates    # a job of four candidates, on one worker and on two

It runs on SQLite and a folder or, under .ci/with-servers, on PostgreSQL and S3. Times are the server's own.
Exits with 1 if the aim that it prints is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.cluster import Client, Process, environment, free_port, small_request, start_api, timestamp
from benchmarks.corpus_models import CORPUS, prepare
from tests.store.backing import ON_SERVERS, fresh_backing

START_AIM_SECONDS = 0.15
CANDIDATES_AIM = 0.7


@contextlib.contextmanager
def warm_server(cores: list[int | None], projects: int = 1) -> Iterator[tuple[list[Client], list[Process]]]:
    """A client for each project, and an idle worker for each core, on an empty database and blob store."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings, port = stack.enter_context(fresh_backing(folder / "data")), free_port()
        clients = [Client([port], new_key(settings, f"project{number}")) for number in range(projects)]
        api = start_api(folder, settings, port)
        workers = [Process(folder / f"worker{core}", settings, "worker", core=core) for core in cores]
        for process in (api, *workers):
            stack.callback(process.kill)
        client = clients[0]
        client.wait_until_ready([api], workers)
        request = small_request(client) | {"cache": False}
        for job in [client.submit(request) for _ in workers]:
            succeeded(client, job)
        wait_until_idle(workers)
        yield clients, workers


def new_key(settings: dict[str, str], project: str) -> str:
    command = [sys.executable, "-m", "seamline", "keys", "create", "--project", project, "--role", "submit"]
    made = subprocess.run(command, env=environment(settings), capture_output=True, text=True)
    if made.returncode:
        raise SystemExit(made.stderr)
    return made.stdout.strip()


def cpu_seconds(worker: Process) -> float:
    """With those of its children, living or ended."""
    root, total = psutil.Process(worker.popen.pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def wait_until_idle(workers: list[Process]) -> None:
    """For at most 20 s. After a job, a worker starts the process for the next."""
    for _ in range(40):
        before = [cpu_seconds(worker) for worker in workers]
        time.sleep(0.5)
        if all(cpu_seconds(worker) - used < 0.1 for worker, used in zip(workers, before, strict=True)):
            return


def succeeded(client: Client, job: dict) -> dict:
    job = client.wait(job)
    if job["state"] != "succeeded":
        raise SystemExit(f"{job['id']} is {job['state']}: {job['message']}")
    return job


def one_by_one(client: Client, request: dict, count: int) -> list[dict]:
    """With pauses of seeded lengths, so that the jobs do not keep time with a worker's polling."""
    pauses, jobs = random.Random(0), []
    for _ in range(count):
        time.sleep(pauses.uniform(0.5, 1.5))
        jobs.append(succeeded(client, client.submit(request)))
    return jobs


def seconds_until(job: dict, moment: str) -> float:
    return timestamp(job[moment]) - timestamp(job["created_at"])


def print_times(jobs: list[dict]) -> None:
    for label, moment in (("until it started", "started_at"), ("until it ended", "ended_at")):
        seconds = [seconds_until(job, moment) for job in jobs]
        print(f"{label:<20}median {statistics.median(seconds):.3f} s, worst {max(seconds):.3f} s")


def verdict(aim: str, met: bool) -> bool:
    print(f"{'aim':<20}{aim}: {'met' if met else 'missed'}")
    return met


def measure_start(arguments: argparse.Namespace) -> bool:
    with warm_server([None]) as ((client,), workers):
        request = small_request(client)
        succeeded(client, client.submit(request))
        wait_until_idle(workers)
        jobs = one_by_one(client, request, arguments.jobs)
    print(
        f"{'jobs':<20}{len(jobs)}, of which {sum(bool(job['reused_from']) for job in jobs)} reused a result"
    )
    print_times(jobs)
    worst = max(seconds_until(job, "started_at") for job in jobs)
    return verdict(f"each starts within {START_AIM_SECONDS} s", worst <= START_AIM_SECONDS)


def measure_fairness(arguments: argparse.Namespace) -> bool:
    with warm_server([None], projects=2) as ((busy, other), _):
        many, one = (small_request(client) | {"cache": False} for client in (busy, other))
        ids = {busy.submit(many)["id"] for _ in range(arguments.jobs)}
        singles = one_by_one(other, one, arguments.rounds)
        backlog = [job for job in busy.everything("/v1/jobs") if job["id"] in ids]
        for job in backlog:
            busy.call("POST", f"/v1/jobs/{job['id']}/cancel")
    started = [job for job in backlog if job["started_at"]]
    starts = [timestamp(job["started_at"]) for job in started]
    ahead = [
        sum(timestamp(job["created_at"]) < start < timestamp(job["started_at"]) for start in starts)
        for job in singles
    ]
    lengths = [
        timestamp(job["ended_at"]) - timestamp(job["started_at"]) for job in started if job["ended_at"]
    ]
    print(
        f"{'the busy project':<20}{len(backlog)} jobs, of which {len(lengths)} ended, in a median of "
        f"{statistics.median(lengths or [0]):.1f} s each"
    )
    print(f"{'started before it':<20}median {statistics.median(ahead):g}, worst {max(ahead)}, of {ahead}")
    print_times(singles)
    return verdict("each ends while the busy project still has jobs queued", len(started) < len(backlog))


def time_candidates(arguments: argparse.Namespace, cores: list[int | None]) -> float:
    model, samples = prepare(arguments.model, arguments.folder)
    with warm_server(cores) as ((client,), workers):
        request = {
            "model_id": client.upload("/v1/models", model.read_bytes()),
            "dims": CORPUS[arguments.model].dims,
            "targets": ["sm89"],
            "candidates": [{"precision": precision} for precision in arguments.precisions],
        }
        if samples := arguments.samples or samples:
            request["dataset_id"] = client.upload("/v1/datasets", samples.read_bytes())
        os.sync()
        before = [cpu_seconds(worker) for worker in workers]
        job = succeeded(client, client.submit(request))
        used = [f"{cpu_seconds(worker) - then:.1f}" for worker, then in zip(workers, before, strict=True)]
        ids = [worker["id"] for worker in client.everything("/v1/workers")]
        events = client.everything(f"/v1/jobs/{job['id']}/log")
        report = client.call("GET", f"/v1/jobs/{job['id']}/artifacts/report.json").json()
    seconds = seconds_until(job, "ended_at")
    print(f"{f'on {len(cores)}':<20}{seconds:.1f} s, and {' + '.join(used)} s of the workers' CPU")
    for each in report["candidates"]:
        outcome = f"failed with {each['failure']['code']}" if each["failure"] else each["verification"]
        print(f"  {each['name']:<18}{each['seconds']:.1f} s, {outcome}")
    for event in events:
        if any(id in event["message"] for id in ids):
            at = timestamp(event["at"]) - timestamp(job["created_at"])
            print(f"  {f'at {at:.1f} s':<18}{event['message']}")
    return seconds


def measure_candidates(arguments: argparse.Namespace) -> bool:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("Two workers need a core each, and this process may use only one.")
    alone, together = time_candidates(arguments, cores[:1]), time_candidates(arguments, cores[:2])
    print(f"{'ratio':<20}{together / alone:.2f}")
    return verdict(f"at most {CANDIDATES_AIM}", together <= CANDIDATES_AIM * alone)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    start = commands.add_parser("start")
    start.set_defaults(measure=measure_start)
    start.add_argument("--jobs", type=int, default=20)
    fairness = commands.add_parser("fairness")
    fairness.set_defaults(measure=measure_fairness)
    fairness.add_argument("--jobs", type=int, default=200, help="Of the busy project.")
    fairness.add_argument("--rounds", type=int, default=8, help="How often the other submits one.")
    candidates = commands.add_parser("candidates")
    candidates.set_defaults(measure=measure_candidates)
    candidates.add_argument("--model", choices=CORPUS, default="minilm")
    candidates.add_argument("--folder", type=Path, default=Path(".cache/corpus"))
    candidates.add_argument("--precisions", nargs="+", default=["fp32", "fp16", "bf16", "int4"])
    candidates.add_argument("--samples", type=Path, help="INT8 and FP8 need some.")
    arguments = parser.parse_args()
    print(f"{'stored in':<20}{'PostgreSQL and S3' if ON_SERVERS else 'SQLite and a folder'}", flush=True)
    return 0 if arguments.measure(arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
