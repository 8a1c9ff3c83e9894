"""How long reading a job and listing a page take, with many jobs stored and many clients polling.

python -m benchmarks.listing --jobs 10000 100000 --clients 50
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import sqlalchemy as sa

from seamline.schema.report import Summary
from seamline.store import tables
from tests.api.project import Project
from tests.service import running_service

MAX_P99_MS = 100
MAX_GROWTH = 2
# Few enough that a label fills a page from 5,000 jobs on, so that the counts are compared on equal work.
COMMITS = 100
SUMMARY = Summary(nodes=637, engines=1, flop_share=1.0, verdict="One engine holds all of the work.")


def job_id(number):
    return f"job_{number:026x}"


def store_jobs(project, numbers):
    """Copies of one job's row: submitting so many would take hours. One in fifty has failed."""
    with project.store.database.read() as connection:
        sample = connection.execute(sa.select(tables.jobs).limit(1)).one()._asdict()
    for start in range(0, len(numbers), 1000):
        jobs, labels = [], []
        for number in numbers[start : start + 1000]:
            id, named = job_id(number), {"commit": str(number % COMMITS), "branch": "main"}
            own = {"id": id, "state": "succeeded" if number % 50 else "failed"}
            jobs.append(sample | own | {"labels": json.dumps(named), "summary": SUMMARY.model_dump_json()})
            labels += [
                {"job_id": id, "project": project.name, "name": name, "value": value}
                for name, value in named.items()
            ]
        with project.store.database.write() as connection:
            connection.execute(tables.jobs.insert(), jobs)
            connection.execute(tables.job_labels.insert(), labels)
    if not project.store.database.is_sqlite:
        # What autovacuum would have done while so many jobs came in.
        with project.store.database.read() as connection:
            connection.exec_driver_sql("ANALYZE")


def next_request(rng, jobs):
    some_job = job_id(rng.randrange(jobs))
    if rng.random() < 0.5:
        return "read", f"/v1/jobs/{some_job}"
    commit = f"label=commit={rng.randrange(COMMITS)}"
    # The last pairs a label that all jobs have with a state that none has.
    query = rng.choice(["", f"cursor={some_job}", "state=failed", commit, "label=branch=main&state=running"])
    return "list", f"/v1/jobs?{query}"


async def poll(url, authorization, seed, jobs, arguments, waits):
    """Plain sockets, because an HTTP library would take more of the CPU than the server does."""
    rng = random.Random(seed)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    start = time.perf_counter()
    while time.perf_counter() - start < arguments.seconds:
        await asyncio.sleep(rng.uniform(0, 2 * arguments.interval))
        kind, path = next_request(rng, jobs)
        asked = time.perf_counter()
        writer.write(
            f"GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {authorization}\r\n\r\n".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(body.decode())
        waits[kind].append((time.perf_counter() - asked) * 1000)
    writer.close()


async def measure(project, jobs, arguments):
    waits = {"read": [], "list": []}
    url, authorization = httpx.URL(project.http.base_url), project.http.headers["authorization"]
    await asyncio.gather(
        *(poll(url, authorization, n, jobs, arguments, waits) for n in range(arguments.clients))
    )
    return waits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000, 100_000], help="Each count in turn.")
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--interval", type=float, default=0.5, help="A client's mean pause, in seconds.")
    parser.add_argument("--seconds", type=float, default=60, help="For each count.")
    arguments = parser.parse_args()
    p99s = {"read": [], "list": []}
    with (
        tempfile.TemporaryDirectory() as name,
        running_service(Path(name), workers=0, max_requests_per_minute=10**9) as service,
        service.open_store() as store,
    ):
        project, stored = Project(service, store, "benchmark", Path(name)), 0
        for path in (f"/v1/jobs/{project.finished_job()}", "/v1/jobs"):
            project.http.get(path).raise_for_status()
        print("| Jobs | Call | Requests | p50 | p99 |\n|---|---|---|---|---|")
        for jobs in sorted(arguments.jobs):
            store_jobs(project, range(stored, jobs))
            stored = jobs
            for kind, waits in asyncio.run(measure(project, jobs, arguments)).items():
                cuts = statistics.quantiles(waits, n=100, method="inclusive")
                p99s[kind].append(cuts[98])
                times = f"{cuts[49]:.1f} ms | {cuts[98]:.1f} ms"
                print(f"| {jobs:,} | {kind} | {len(waits):,} | {times} |", flush=True)
    if any(p99[-1] >= MAX_P99_MS or p99[-1] > MAX_GROWTH * p99[0] for p99 in p99s.values()):
        sys.exit(f"A p99 is {MAX_P99_MS} ms or more, or over {MAX_GROWTH} times that with the fewest jobs.")


if __name__ == "__main__":
    main()
