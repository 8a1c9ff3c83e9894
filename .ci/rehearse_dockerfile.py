"""Runs the Dockerfile's install and start commands in an empty folder, and has the result compile a model.

It stands in for `docker build` and `docker run`, for the targets api and worker.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[1]
WRITE_MODEL = """
import onnx
graph = "main (float[4, 4] x) => (float[4, 4] y) { y = MatMul(x, x) }"
onnx.save(onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 20]>' + graph), "model.onnx")
"""


def read_stages(folder):
    """Each stage's instructions, after those that it inherits, with the image's paths moved into `folder`."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    text = re.sub(r"/opt/seamline|/data", lambda match: f"{folder}{match[0]}", text)
    stages = {}
    for parent, name, body in re.findall(r"^FROM (\S+) AS (\S+)\n(.*?)(?=^FROM |\Z)", text, re.M | re.S):
        stages[name] = stages.get(parent, []) + re.findall(r"^([A-Z]+) (.*)", body, re.M)
    return stages


def build(stage, source):
    source.mkdir()
    for word, rest in stage:
        if word == "COPY":
            for name in rest.split()[:-1]:
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
        elif word == "RUN":
            subprocess.run(
                re.sub(r"^python ", f"{sys.executable} ", rest), shell=True, check=True, cwd=source
            )
    shutil.rmtree(source)


def environment(stage):
    pairs = (pair for word, rest in stage if word == "ENV" for pair in shlex.split(rest))
    variables = dict(pair.replace("$PATH", os.defpath).split("=", 1) for pair in pairs)
    # In a container the API listens on every address; here it must not.
    return variables | {"SEAMLINE_HOST": "127.0.0.1", "SEAMLINE_PORT": "0"}


@contextlib.contextmanager
def started(stage, log):
    last = dict(stage)
    command = json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"])
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment(stage), cwd=last["WORKDIR"], stderr=output)
    try:
        yield
    finally:
        process.terminate()
        if process.wait(60) != 0:
            sys.exit(f"{command} did not stop cleanly:\n{log.read_text()}")


def address(log):
    for _ in range(600):
        if match := re.search(r'"url": "(.*?)"', log.read_text()):
            return match[1]
        time.sleep(0.1)
    sys.exit(f"The API did not start:\n{log.read_text()}")


def main(folder):
    stages = read_stages(folder)
    build(stages["build"], folder / "source")
    (folder / "data").mkdir()

    def run(*command, **variables):
        given = environment(stages["api"]) | variables
        return subprocess.run(command, env=given, cwd=folder, check=True, stdout=subprocess.PIPE, timeout=300)

    run("seamline", "migrate")
    run("python", "-c", WRITE_MODEL)
    with started(stages["api"], folder / "api.log"), started(stages["worker"], folder / "worker.log"):
        url = address(folder / "api.log")
        for path in ("/readyz", "/"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + path).close()
        key = run("seamline", "keys", "create").stdout.decode().strip()
        run("seamline", "optimize", "model.onnx", "-o", "out", "--server", url, SEAMLINE_API_KEY=key)
    summary = json.loads((folder / "out" / "report.json").read_text())["summary"]
    if summary["engines"] != 1:
        sys.exit(f"Expected one engine: {summary}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
