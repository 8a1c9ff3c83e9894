"""The installed `seamline` command, with none of the developer's settings."""

import os
import signal
import subprocess

from tests.service import SEAMLINE, TIMEOUT


def start(*arguments, stderr=subprocess.PIPE, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SEAMLINE_")}
    command = [SEAMLINE, *map(str, arguments)]
    return subprocess.Popen(
        command,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        # A run that a shell put in the background ignores SIGINT, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert "Traceback" not in (stderr or "")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def seamline(*arguments, status=0, **variables):
    result = finish(start(*arguments, **variables))
    assert result.returncode == status, result.stderr
    return result
