"""What a large upload and download cost the API in memory, and how it answers other calls meanwhile.

python -m benchmarks.transfer --mib 1024
"""

import argparse
import hashlib
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil

from tests.service import running_service

MIB = 2**20
MAX_GROWTH_MB = 100
OPTIONS = {"backend": "op-list", "backend_options": {"ops": ["Gather"]}, "min_partition_size": 1}


def write_model(path, mib, seed):
    model = onnx.parser.parse_model(
        """
        <ir_version: 10, opset_import: ["" : 20]>
        main (int64[1] row) => (float[1, 1024] y) { y = Gather(table, row) }
        """
    )
    table = np.random.default_rng(seed).random((mib * 256, 1024), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, path)


def chunks(path):
    with path.open("rb") as file:
        yield from iter(lambda: file.read(MIB), b"")


def upload_raw(http, path):
    return http.post("/v1/models", content=chunks(path)).raise_for_status().json()["id"]


def upload_form(http, path):
    with path.open("rb") as file:
        return http.post("/v1/models", files={"file": file}).raise_for_status().json()["id"]


def upload_resumable(http, path):
    with path.open("rb") as file:
        described = {"size": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
        upload = f"/v1/uploads/{http.post('/v1/uploads', json=described).raise_for_status().json()['id']}"
        for offset in range(0, described["size"], 64 * MIB):
            file.seek(offset)
            http.patch(upload, params={"offset": offset}, content=file.read(64 * MIB)).raise_for_status()
    return http.post(f"{upload}/complete").raise_for_status().json()["id"]


def download(http, job_id):
    digest = hashlib.sha256()
    with http.stream("GET", f"/v1/jobs/{job_id}/artifacts/partitioned.onnx") as response:
        for chunk in response.raise_for_status().iter_raw():
            digest.update(chunk)
    if response.headers["etag"] != f'"{digest.hexdigest()}"':
        sys.exit("The download does not match its hash.")


def make_artifact(service, folder, model_id):
    """The worker is a process of its own, so that only the API is measured."""
    with running_service(folder / "worker", backing=service.backing):
        job = service.http.post("/v1/jobs", json={"model_id": model_id, **OPTIONS}).raise_for_status().json()
        while job["state"] in ("queued", "running"):
            job = service.http.get(f"/v1/jobs/{job['id']}?wait=60").json()
    if job["state"] != "succeeded":
        sys.exit(f"The job failed: {job['error']}")
    return job["id"]


class Meter:
    """Growth is counted from before the first transfer, so that memory which one has kept is not hidden."""

    def __init__(self, service):
        self._service = service
        self._process = psutil.Process(service.process.pid)
        self._idle = self._process.memory_info().rss
        self.worst_growth_mb = 0

    def run(self, label, transfer, argument):
        done = threading.Event()
        with ThreadPoolExecutor(2) as pool:
            peak, latencies = pool.submit(self._peak, done), pool.submit(self._other_calls, done)
            started = time.perf_counter()
            try:
                result = transfer(self._service.http, argument)
            finally:
                done.set()
            seconds = time.perf_counter() - started
        growth, waits = (peak.result() - self._idle) / 1e6, latencies.result()
        self.worst_growth_mb = max(self.worst_growth_mb, growth)
        others = f"{len(waits)} | {statistics.median(waits):.0f} ms | {max(waits):.0f} ms"
        print(f"| {label} | {seconds:.1f} s | {growth:.0f} MB | {others} |", flush=True)
        return result

    def _peak(self, done):
        peak = 0
        while not done.wait(0.005):
            peak = max(peak, self._process.memory_info().rss)
        return peak

    def _other_calls(self, done):
        waits = []
        with self._service.client() as http:
            while not waits or not done.wait(0.02):
                started = time.perf_counter()
                http.get("/v1/jobs").raise_for_status()
                waits.append((time.perf_counter() - started) * 1000)
        return waits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="The model's size; below 2048.")
    mib = parser.parse_args().mib
    with tempfile.TemporaryDirectory() as name, running_service(Path(name), workers=0) as service:
        folder = Path(name)
        service.http.get("/v1/jobs").raise_for_status()
        meter = Meter(service)
        print(f"| {mib} MiB | Time | API's memory grew by | Other calls | Their median | Their slowest |")
        print("|---|---|---|---|---|---|")
        uploads = {"Raw upload": upload_raw, "Form upload": upload_form, "Resumable upload": upload_resumable}
        for seed, (label, upload) in enumerate(uploads.items()):
            write_model(folder / "model.onnx", mib, seed)
            model_id = meter.run(label, upload, folder / "model.onnx")
        meter.run("Download", download, make_artifact(service, folder, model_id))
    if meter.worst_growth_mb >= MAX_GROWTH_MB:
        sys.exit(f"The API's memory grew by {MAX_GROWTH_MB} MB or more.")


if __name__ == "__main__":
    main()
