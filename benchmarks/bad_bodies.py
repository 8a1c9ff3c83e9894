"""What an invalid JSON body of 16 MB costs the API in time and memory, and how it answers others meanwhile.

python -m benchmarks.bad_bodies
"""

import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seamline.api.bodies import MAX_KEYS, MAX_LIST_ITEMS, MAX_TEXT_BYTES
from tests.api.project import MODEL, OPTIONS
from tests.service import running_service

SIZE = 16_000_000
MAX_SECONDS = 1
MAX_GROWTH_MB = 100
WIDE = "\U0001f600"


def repeated(item, size=SIZE):
    return ",".join([item] * (size // (len(item.encode()) + 1)))


def keyed(value, count):
    return ",".join(f'"{number:x}":{value}' for number in range(count))


def ranges_within_the_limits():
    """The most work that the limits let through: each entry becomes a model, and only the last is wrong."""
    profiles = [f'{{"values":{{{keyed("[1]", MAX_KEYS // 5 - 10)}}}}}'] * 5
    return f'"profiles":[{",".join(profiles)}],"cache":[]'


def wide_texts():
    """One such character makes Python keep four bytes for each of the others."""
    return repeated(f'"{WIDE}{"A" * (MAX_TEXT_BYTES - 10)}"')


BODIES = {
    "a long list": lambda: f'"exclude_ops":[{repeated("1")}]',
    "a long list of lists": lambda: f'"exclude_ops":[{repeated("[]")}]',
    "a long list under an unknown key": lambda: f'"unknown":[{repeated("{}")}]',
    "many unknown keys": lambda: keyed("1", SIZE // 10),
    "many keys of a map": lambda: f'"dims":{{{keyed("1", SIZE // 10)}}}',
    "one key many times": lambda: repeated('"seed":-1'),
    "deep nesting": lambda: f'"backend_options":{"[" * (SIZE // 2)}{"]" * (SIZE // 2)}',
    "allowed lists in each other": lambda: f'"exclude_ops":[{repeated(json.dumps([1] * 100))}]',
    "a full list of wrong items": lambda: f'"exclude_ops":{json.dumps([1] * MAX_LIST_ITEMS)}',
    "full maps, then one mistake": ranges_within_the_limits,
    "one long text": lambda: f'"precision":"{WIDE}{"a" * SIZE}"',
    "one long key": lambda: f'"{"a" * SIZE}":1',
    "many long texts": lambda: f'"exclude_ops":[{wide_texts()},1]',
    "many long names of backends": lambda: f'"backend":[{wide_texts()},1]',
    "many long backend options": lambda: f'"backend_options":{{"ops":[{wide_texts()},1]}},"cache":[]',
    "texts of escapes": lambda: f'"exclude_ops":[{repeated(json.dumps(chr(10) * 16_000))},1]',
    "long numbers": lambda: f'"exclude_ops":[{repeated("9" * 4000)}]',
    "only commas": lambda: "," * SIZE,
}


def memory_mb(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def measure(service, fields):
    """The answer, its seconds, the growth of the API's peak memory, and the slowest other call."""
    model_id = service.http.post("/v1/models", content=MODEL).raise_for_status().json()["id"]
    service.http.post("/v1/jobs", json={"model_id": model_id, **OPTIONS}).raise_for_status()
    service.http.get("/v1/jobs").raise_for_status()
    body = f'{{"model_id":"{model_id}",{fields}}}'.encode().ljust(SIZE)
    pid, waits = service.process.pid, []
    # This sets the kernel's record of the peak to the present size.
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = memory_mb(pid, "VmRSS")

    def send():
        started = time.perf_counter()
        return service.http.post("/v1/jobs", content=body), time.perf_counter() - started

    with service.client() as other, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        while not waits or not sending.done():
            started = time.perf_counter()
            other.get("/v1/jobs").raise_for_status()
            waits.append(time.perf_counter() - started)
            time.sleep(0.01)
    return *sending.result(), memory_mb(pid, "VmHWM") - before, max(waits)


def main():
    print(f"{'Body':34} status  seconds  extra MB  slowest other call  answer bytes")
    missed = []
    for name, fields in BODIES.items():
        # A server for each, so that none uses memory that an earlier one left free.
        with tempfile.TemporaryDirectory() as folder, running_service(Path(folder), workers=0) as service:
            answer, seconds, growth, wait = measure(service, fields())
        figures = f"{seconds:8.2f} {growth:9.0f} {wait:17.2f} s {len(answer.content):13}"
        print(f"{name:34} {answer.status_code:6} {figures}")
        if answer.status_code != 422 or max(seconds, wait) > MAX_SECONDS or growth > MAX_GROWTH_MB:
            missed.append(name)
    if missed:
        sys.exit(f"Not refused within {MAX_SECONDS} s and {MAX_GROWTH_MB} MB: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
