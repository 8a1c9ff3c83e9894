"""Runs jobs on two API processes and three workers while it kills, freezes and restarts parts of them.

    .ci/with-servers .venv/bin/python -m benchmarks.faults --jobs 200

Exits with 1 unless every accepted job ended exactly once, in success, with artifacts that match their hashes.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import hashlib
import itertools
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cluster import ENDED, Client, Process, free_port, small_request, start_api, timestamp
from tests.store.backing import ON_SERVERS, fresh_backing

ARTIFACTS = {"bundle.zip", "partitioned.onnx", "report.json", "report.html"}
# Longer than the default SEAMLINE_WORKER_TIMEOUT_SECONDS, so that a frozen worker is taken for dead.
FREEZE_SECONDS = 25


class Chaos(threading.Thread):
    """Each kind of fault once in every round, in a seeded order."""

    def __init__(self, apis: list[Process], workers: list[Process], seconds: float, seed: int) -> None:
        super().__init__(daemon=True)
        self.apis, self.workers, self.seconds = apis, workers, seconds
        self.random = random.Random(seed)
        self.done = threading.Event()
        self.counts: collections.Counter[str] = collections.Counter()
        self.worker_faults: list[tuple[str, float]] = []

    def run(self) -> None:
        faults = {
            "worker killed": lambda: self.kill(self.victim()),
            "worker frozen": lambda: self.freeze(self.victim()),
            "API killed": lambda: self.kill(self.random.choice(self.apis)),
            "API frozen": lambda: self.freeze(self.random.choice(self.apis)),
            "database restarted": self.restart_database,
        }
        while True:
            for name in self.random.sample(sorted(faults), len(faults)):
                if self.done.wait(self.seconds):
                    return
                self.supervise()
                faults[name]()
                self.counts[name] += 1

    def victim(self) -> Process:
        worker = self.random.choice(self.workers)
        for folder in Path(f"{worker.folder}-{worker.starts}").glob("workers/*"):
            self.worker_faults.append((folder.name, time.time()))
        return worker

    def kill(self, process: Process) -> None:
        process.kill()
        process.start()

    def freeze(self, process: Process) -> None:
        process.popen.send_signal(signal.SIGSTOP)
        thaw = threading.Timer(FREEZE_SECONDS, process.popen.send_signal, [signal.SIGCONT])
        thaw.daemon = True
        thaw.start()

    def restart_database(self) -> None:
        control = shlex.split(os.environ["TEST_POSTGRES_CONTROL"])
        subprocess.run([*control, "--mode", "immediate", "restart"], check=True)

    def supervise(self) -> None:
        """A process refuses to start without its database."""
        for process in (*self.apis, *self.workers):
            if process.popen.poll() is not None:
                process.start()


def run_job(client: Client, number: int) -> str:
    return client.wait(client.submit(small_request(client, number)))["id"]


def problems_of(client: Client, job: dict, events: list[dict]) -> list[str]:
    problems = []
    if [event for event in events if event["state"] in ENDED] != events[-1:]:
        problems.append("did not end exactly once")
    if job["state"] != "succeeded":
        return [*problems, f"is {job['state']}: {job['message']}"]
    artifacts = client.everything(f"/v1/jobs/{job['id']}/artifacts")
    if missing := ARTIFACTS - {artifact["name"] for artifact in artifacts}:
        problems.append(f"lacks {', '.join(missing)}")
    if job["summary"]["engines"] != 2:
        problems.append(f"has {job['summary']['engines']} engines, not 2")
    for artifact in artifacts:
        content = client.call("GET", f"/v1/jobs/{job['id']}/artifacts/{artifact['name']}").content
        if (hashlib.sha256(content).hexdigest(), len(content)) != (artifact["sha256"], artifact["size"]):
            problems.append(f"has a {artifact['name']} that does not match its hash")
    return problems


def takeover_seconds(events: list[dict], faults: list[tuple[str, float]]) -> list[float]:
    """From the fault of each worker that held the job until the job was back in the queue."""
    changes = [event for event in events if event["type"] == "state"]
    found = []
    for start, end in itertools.pairwise(changes):
        began, ended = (timestamp(event["at"]) for event in (start, end))
        hits = [at for worker, at in faults if worker in start["message"] and began <= at <= ended]
        if hits and end["state"] == "queued":
            found.append(ended - hits[0])
    return found


def model_numbers(jobs: int, models: int, seed: int) -> list[int]:
    """One for each job. New models come evenly, and the jobs between them repeat an earlier one."""
    chance, numbers = random.Random(seed), []
    for job in range(jobs):
        newest = job * models // jobs
        numbers.append(chance.randint(0, newest) if newest in numbers else newest)
    return numbers


def measure(client: Client, chaos: Chaos, numbers: list[int]) -> list[str]:
    client.wait_until_ready(chaos.apis, chaos.workers)
    began = time.monotonic()
    chaos.start()
    try:
        with ThreadPoolExecutor(6) as threads:
            accepted = list(threads.map(lambda number: run_job(client, number), numbers))
    finally:
        chaos.done.set()
        chaos.join()
    seconds = time.monotonic() - began
    for api in chaos.apis:
        api.popen.send_signal(signal.SIGCONT)

    jobs, problems, takeovers = client.everything("/v1/jobs"), [], []
    if sorted(job["id"] for job in jobs) != sorted(accepted):
        problems.append(f"{len(accepted)} jobs were accepted, but {len(jobs)} are stored")
    for job in jobs:
        events = client.everything(f"/v1/jobs/{job['id']}/log")
        problems += [f"{job['id']} {problem}" for problem in problems_of(client, job, events)]
        takeovers += takeover_seconds(events, chaos.worker_faults)
    print(f"jobs        {dict(collections.Counter(job['state'] for job in jobs))} in {seconds:.0f} s")
    print(f"faults      {dict(chaos.counts)}")
    restarts = sum(job["attempts"] - 1 for job in jobs)
    print(f"takeovers   {restarts}, the slowest in {max(takeovers, default=0):.1f} s")
    return problems + client.server_errors


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--models", type=int, help="if fewer than the jobs, the others reuse a result")
    parser.add_argument("--fault-seconds", type=float, default=15, help="between two faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the processes' logs")
    arguments = parser.parse_args()
    if not ON_SERVERS:
        parser.error("run it through .ci/with-servers")

    with contextlib.ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        # Faults come so often here that one job may meet several by chance.
        settings = stack.enter_context(fresh_backing(folder)) | {"SEAMLINE_MAX_ATTEMPTS": "10"}
        ports = [free_port(), free_port()]
        apis = [start_api(folder, settings, port) for port in ports]
        workers = [Process(folder / f"worker{number}", settings, "worker") for number in range(3)]
        for process in (*apis, *workers):
            stack.callback(process.kill)
        numbers = model_numbers(arguments.jobs, arguments.models or arguments.jobs, arguments.seed)
        problems = measure(
            Client(ports), Chaos(apis, workers, arguments.fault_seconds, arguments.seed), numbers
        )
    print("\n".join(problems) or "Every accepted job ended once, and every artifact matches its hash.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
