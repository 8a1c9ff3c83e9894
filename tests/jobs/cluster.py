"""Real worker processes around one store."""

import contextlib
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import onnx.parser
import psutil

from seamline.store import Store
from tests.store.backing import fresh_backing, settings_from
from tests.store.fixtures import PROJECT, add_model, submit, wait_for

HERE = Path(__file__).parent
CHAIN = """
    <ir_version: 10, opset_import: ["" : 21]>
    chain (float[2, 256] x) => (float[2, 256] y) <float[256] w = {WEIGHTS}> {
        a = Mul(x, w)
        b = Sigmoid(a)
        y = Tanh(b)
    }
""".replace("WEIGHTS", ", ".join(str(number / 256) for number in range(256)))


class Build(NamedTuple):
    operator: str
    target: str
    worker_pid: int
    pid: int


class Pace:
    """The test's side of the `paced` backend."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def options(self, **own):
        given = {"folder": str(self.folder), **own}
        return {"backend": "paced", "backend_options": given, "min_partition_size": 1}

    def builds(self, operator=None):
        fields = sorted(path.name.split("-") for path in self.folder.glob(f"build-{operator or '*'}-*"))
        return [Build(name, target, int(worker), int(pid)) for _, name, target, worker, pid, _ in fields]

    def go(self):
        (self.folder / "go").touch()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Cluster:
    def __init__(self, folder, backing, store, settings):
        self.folder, self.backing, self.store, self.settings = folder, backing, store, settings
        self.processes = []

    def start_worker(self, gpu=None, program=("-m", "seamline", "worker"), **settings):
        """Returns the process, whose `id` is the worker's."""
        variables = {name: value for name, value in os.environ.items() if not name.startswith("SEAMLINE_")}
        path = os.pathsep.join(filter(None, [str(HERE / "plugin"), os.environ.get("PYTHONPATH")]))
        variables |= self.backing | {"PYTHONPATH": path}
        for name, value in (self.settings | settings).items():
            variables[f"SEAMLINE_{name.upper()}"] = value if isinstance(value, str) else json.dumps(value)
        command = ["-P", str(HERE / "gpu_worker.py"), gpu] if gpu else program
        known = {process.id for process in self.processes}
        log = self.folder / f"worker-{len(known)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen([sys.executable, *command], env=variables, stdout=file, stderr=file)
        process.id, process.log = None, log
        self.processes.append(process)

        def listed():
            assert process.poll() is None, log.read_text()
            return {worker.id for worker in self.store.workers.live()} - known

        (process.id,) = wait_for(listed)
        return process

    def submit(self, name="chain.onnx", project=PROJECT, **request):
        model = add_model(self.store, onnx.parser.parse_model(CHAIN).SerializeToString(), project, name)
        return submit(self.store, project, model_id=model.id, **request)

    def job(self, job, project=PROJECT):
        return self.store.jobs.get(project, job.id)

    def ended(self, job, project=PROJECT):
        wait_for(lambda: self.job(job, project).ended)
        return self.job(job, project)

    def succeeded(self, job, project=PROJECT):
        job = self.ended(job, project)
        assert job.state == "succeeded", job.error
        return job

    def wait_for_builds(self, job, look):
        def found():
            assert not self.job(job).ended, self.job(job).message
            return look()

        return wait_for(found)

    def log(self, job):
        return [event.message for event in self.store.jobs.events(PROJECT, job.id)]

    def engines(self, job, name="bundle.zip"):
        stored = self.store.jobs.artifact(PROJECT, job.id, name)
        with zipfile.ZipFile(io.BytesIO(self.store.blobs.read(PROJECT, stored.sha256))) as bundle:
            partitions = json.loads(bundle.read("manifest.json"))["partitions"]
            return [
                bundle.read(partition["engine"]).decode().strip()
                for partition in partitions
                if partition["engine"]
            ]


@contextlib.contextmanager
def running_cluster(folder, **settings):
    with fresh_backing(folder / "data") as backing, Store.open(settings_from(backing, **settings)) as store:
        cluster = Cluster(folder, backing, store, settings)
        try:
            yield cluster
        finally:
            for process in cluster.processes:
                process.kill()
                process.wait()
                print(process.log.read_text())
