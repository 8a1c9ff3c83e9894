"""Real `seamline` processes on loopback, a client for them, and a small job."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import httpx
import onnx.parser

ENDED = ("succeeded", "failed", "cancelled")
TIMEOUT = 1800


class Process:
    """A `seamline` command. On PostgreSQL it has a data folder of its own, as on a machine of its own."""

    def __init__(
        self, folder: Path, settings: dict[str, str], *arguments: str, core: int | None = None
    ) -> None:
        self.folder, self.settings, self.starts = folder, settings, 0
        self.log = folder.with_suffix(".log")
        pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
        self.command = [*pinned, sys.executable, "-m", "seamline", *arguments]
        self.start()

    def start(self) -> None:
        self.starts += 1
        variables = environment(self.settings)
        if "SEAMLINE_DATABASE_URL" in variables:
            variables["SEAMLINE_DATA_DIR"] = f"{self.folder}-{self.starts}"
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(self.command, env=variables, stdout=log, stderr=log)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


class Client:
    """Tries the API processes in turn until one answers, as behind a load balancer."""

    def __init__(self, ports: list[int], key: str | None = None) -> None:
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(headers=headers, timeout=15, trust_env=False)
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

    def upload(self, path: str, content: bytes) -> str:
        return self.call("POST", path, content=content, timeout=TIMEOUT).json()["id"]

    def submit(self, request: dict) -> dict:
        headers = {"Idempotency-Key": os.urandom(16).hex()}
        return self.call("POST", "/v1/jobs", json=request, headers=headers).json()

    def wait(self, job: dict) -> dict:
        deadline = time.monotonic() + TIMEOUT
        while job["state"] not in ENDED and time.monotonic() < deadline:
            job = self.call("GET", f"/v1/jobs/{job['id']}", params={"wait": 10}).json()
        return job

    def wait_until_ready(self, apis: list[Process], workers: list[Process]) -> None:
        """Until each API process lists all the workers."""
        while True:
            for process in (*apis, *workers):
                if process.popen.poll() is not None:
                    raise SystemExit(f"{process.folder.name} did not start:\n{process.log.read_text()}")
            with contextlib.suppress(httpx.HTTPError):
                answers = [self.http.get(f"{url}/v1/workers").raise_for_status() for url in self.urls]
                if all(len(answer.json()) == len(workers) for answer in answers):
                    return
            time.sleep(0.5)


def environment(settings: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("SEAMLINE_")} | settings


def start_api(folder: Path, settings: dict[str, str], port: int) -> Process:
    return Process(folder / f"api{port}", settings, "serve", "--workers", "0", "--port", str(port))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def small_request(client: Client, number: int = 0) -> dict:
    """Uploads a model for a job of two engines, whose weights no other number shares."""
    weights = ", ".join(str(number + index / 64) for index in range(64))
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        chain (float[4, 64] x) => (float[4, 64] y) <float[64] w = {{{weights}}}> {{
            a = Add(x, w)
            b = Sin(a)
            y = Mul(b, w)
        }}""")
    model_id = client.upload("/v1/models", model.SerializeToString())
    return {"model_id": model_id, "exclude_ops": ["Sin"], "min_partition_size": 1}
