"""A real `seamline serve` process on loopback.

    with running_service(tmp_path, workers=0, max_queued_jobs=3) as service:
        service.http.get("/v1/jobs")

Keywords are settings. Its data is on SQLite and a folder or, under .ci/with-servers, on PostgreSQL and S3.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

from seamline.store import Store
from tests.store.backing import fresh_backing, settings_from

SEAMLINE = str(Path(sys.executable).with_name("seamline"))
TIMEOUT = 180


def wait_until(condition, what):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return value


class Service:
    def __init__(self, folder, backing, **settings):
        self.log_path = folder / "service.log"
        self.backing = backing
        self.variables = backing | {
            f"SEAMLINE_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in settings.items()
        }
        self.url = self.http = self.process = None

    @property
    def environment(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SEAMLINE_")}
        return inherited | self.variables

    def start(self):
        """Start it, or start it again on the same port."""
        port = httpx.URL(self.url).port if self.url else 0
        earlier = len(self.log())
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [SEAMLINE, "serve", "--port", str(port)], env=self.environment, stdout=log, stderr=log
            )

        def announced():
            assert self.process.poll() is None, self.log_path.read_text()
            return next((line["url"] for line in self.log()[earlier:] if "url" in line), None)

        self.url = wait_until(announced, "the service to listen")
        self.http = self.http or self.client()
        self.http.get("/readyz").raise_for_status()

    def kill(self):
        """kill -9."""
        self.process.kill()
        self.process.wait()

    def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(TIMEOUT)

    def restart(self):
        self.kill()
        self.start()

    def client(self, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT, trust_env=False)

    def command(self, *arguments):
        """Run `seamline ...` with the service's settings."""
        return subprocess.run(
            [SEAMLINE, *arguments], env=self.environment, capture_output=True, text=True, timeout=TIMEOUT
        )

    def open_store(self):
        return Store.open(settings_from(self.backing))

    def make_key(self, project="default", role="admin"):
        """From the first key on, the service needs one."""
        with self.open_store() as store:
            return store.keys.create(project, role)[1]

    def log(self):
        """The JSON lines so far."""
        lines = self.log_path.read_text().splitlines() if self.log_path.exists() else []
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


@contextlib.contextmanager
def running_service(folder, *, backing=None, **settings):
    """With another service's `backing`, this is one more process of the same installation."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext(backing) if backing else fresh_backing(folder / "data") as backing:
        service = Service(folder, backing, **settings)
        try:
            service.start()
            yield service
        finally:
            if service.process is not None:
                service.kill()
            if service.http is not None:
                service.http.close()
