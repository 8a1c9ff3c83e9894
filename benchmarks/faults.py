"""Runs jobs on two API processes and three workers while it kills, freezes and restarts parts of them.

    .ci/with-servers .venv/bin/python benchmarks/faults.py --jobs 200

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
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import httpx
import onnx.parser

ENDED = ("succeeded", "failed", "cancelled")
ARTIFACTS = {"bundle.zip", "partitioned.onnx", "report.json", "report.html"}
TIMEOUT = 1800
# Longer than the default SEAMLINE_WORKER_TIMEOUT_SECONDS, so that a frozen worker is taken for dead.
FREEZE_SECONDS = 25


class Process:
    """A `seamline` command with a data folder of its own, as on a machine of its own."""

    def __init__(self, folder: Path, *arguments: str) -> None:
        self.folder, self.arguments, self.starts = folder, arguments, 0
        self.start()

    def start(self) -> None:
        self.starts += 1
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SEAMLINE_")}
        settings = {
            "SEAMLINE_DATA_DIR": f"{self.folder}-{self.starts}",
            "SEAMLINE_DATABASE_URL": os.environ["TEST_POSTGRES_URL"],
            "SEAMLINE_BLOB_URL": f"s3://{os.environ['TEST_S3_BUCKET']}/faults",
            "SEAMLINE_S3_REGION": "us-east-1",
            # Faults come so often here that one job may meet several by chance.
            "SEAMLINE_MAX_ATTEMPTS": "10",
        }
        for name in ("S3_ENDPOINT", "S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY"):
            settings[f"SEAMLINE_{name}"] = os.environ[f"TEST_{name}"]
        with self.folder.with_suffix(".log").open("ab") as log:
            command = [sys.executable, "-m", "seamline", *self.arguments]
            self.popen = subprocess.Popen(command, env=inherited | settings, stdout=log, stderr=log)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


class Client:
    """Tries the API processes in turn until one answers, as behind a load balancer."""

    def __init__(self, ports: list[int]) -> None:
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self.http = httpx.Client(timeout=15, trust_env=False)
        self.server_errors: list[str] = []

    def call(self, method: str, path: str, **request: object) -> httpx.Response:
        deadline = time.monotonic() + TIMEOUT
        for url in itertools.cycle(random.sample(self.urls, len(self.urls))):
            with contextlib.suppress(httpx.TransportError):
                answer = self.http.request(method, url + path, **request)
                if answer.status_code == 500:
                    self.server_errors.append(f"{method} {path} answered 500")
                elif answer.status_code not in (429, 503):
                    return answer.raise_for_status()
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        raise TimeoutError(f"No API answered {method} {path}.")

    def everything(self, path: str) -> list[dict]:
        page = self.call("GET", path).json()
        if isinstance(page, list):
            return page
        items = page["items"]
        while page.get("next_cursor"):
            page = self.call("GET", path, params={"cursor": page["next_cursor"]}).json()
            items += page["items"]
        return items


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


def model(number: int) -> bytes:
    """With Sin excluded it has two engines, whose weights no other model shares."""
    weights = ", ".join(str(number + index / 64) for index in range(64))
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        chain (float[4, 64] x) => (float[4, 64] y) <float[64] w = {{{weights}}}> {{
            a = Add(x, w)
            b = Sin(a)
            y = Mul(b, w)
        }}""").SerializeToString()


def run_job(client: Client, number: int) -> str:
    model_id = client.call("POST", "/v1/models", content=model(number)).json()["id"]
    request = {"model_id": model_id, "exclude_ops": ["Sin"], "min_partition_size": 1}
    job = client.call("POST", "/v1/jobs", json=request, headers={"Idempotency-Key": str(number)}).json()
    deadline = time.monotonic() + TIMEOUT
    while job["state"] not in ENDED and time.monotonic() < deadline:
        job = client.call("GET", f"/v1/jobs/{job['id']}", params={"wait": 10}).json()
    return job["id"]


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
        began, ended = (datetime.fromisoformat(event["at"]).timestamp() for event in (start, end))
        hits = [at for worker, at in faults if worker in start["message"] and began <= at <= ended]
        if hits and end["state"] == "queued":
            found.append(ended - hits[0])
    return found


def measure(client: Client, chaos: Chaos, count: int) -> list[str]:
    while len(client.everything("/v1/workers")) < len(chaos.workers):
        if any(process.popen.poll() is not None for process in chaos.workers):
            return ["a worker did not start"]
        time.sleep(0.5)
    began = time.monotonic()
    chaos.start()
    try:
        with ThreadPoolExecutor(6) as threads:
            accepted = list(threads.map(lambda number: run_job(client, number), range(count)))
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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--fault-seconds", type=float, default=15, help="between two faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the processes' logs")
    arguments = parser.parse_args()
    if "TEST_POSTGRES_URL" not in os.environ:
        parser.error("run it through .ci/with-servers")

    with contextlib.ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        ports = [free_port(), free_port()]
        apis = [
            Process(folder / f"api{port}", "serve", "--workers", "0", "--port", str(port)) for port in ports
        ]
        workers = [Process(folder / f"worker{number}", "worker") for number in range(3)]
        for process in (*apis, *workers):
            stack.callback(process.kill)
        problems = measure(
            Client(ports), Chaos(apis, workers, arguments.fault_seconds, arguments.seed), arguments.jobs
        )
    print("\n".join(problems) or "Every accepted job ended once, and every artifact matches its hash.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
