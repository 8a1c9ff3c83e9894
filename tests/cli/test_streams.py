"""Users' text on standard output and standard error."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.cli.terminal import show_table
from seamline.report.wording import printable, printable_json, printable_lines
from tests.cli.commands import seamline
from tests.client.models import save_gapped
from tests.service import TIMEOUT, running_service

NAME = "::error::a\n::error::b\r\x1b[2J\x9b\u2028 ##[error]c ##vso[task.complete] ##teamcity[d]"
PIECES = [
    "#",
    "##",
    "[",
    "vso",
    ":",
    "::",
    " ",
    "\u3000",
    "\n",
    "\r",
    "\x1b",
    "\x7f",
    "\x85",
    "\\",
    '"',
    "😀",
]


def assert_is_text(printed):
    assert not re.search(r"^\s*::|##\w*\[|[\0-\t\v-\x1f\x7f-\x9f\u2028]", printed, re.MULTILINE), printed


def shown(*arguments, **more):
    """The command mentions the name, and only as text."""
    result = seamline(*arguments, **more)
    assert_is_text(f"{result.stdout}\n{result.stderr}")
    assert "teamcity" in result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The name is that of its file, its nodes, its output and its dimension."""
    path = save_gapped(tmp_path_factory.mktemp("model") / f"{NAME}.onnx")
    model = onnx.load(path)
    for number, node in enumerate(model.graph.node):
        node.name = f"{NAME}{number}"
    model.graph.output[0].name = model.graph.node[-1].output[0] = NAME
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAME
    onnx.save(model, path)
    return path


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_stays_text_and_json_keeps_its_values(text):
    document = printable_json(json.dumps({text: text}, ensure_ascii=False, indent=1))
    assert json.loads(document) == {text: text}
    for printed in (printable(text), printable_lines(text), document):
        assert_is_text(printed)


def test_a_wrapped_cell_begins_no_command(capsys):
    show_table(("",), [("x" * 3999 + " ::error::wrapped",)])
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) == 2
    assert_is_text(printed)


def test_local_commands_print_names_as_text(model, tmp_path):
    shape = ("--shape", "x=1x8:4x8", "--min-partition-size", "1")
    assert len(shown("plan", model, status=2).stderr.split("error (missing_range)")[1].splitlines()) == 2
    assert len(shown("plan", model, *shape, "--require-full", status=1).stderr.split("\n| ")) == 2
    shown("plan", model, NAME, status=2)
    shown(f"--{NAME}", status=2)
    shown("optimize", model, *shape, "--no-fallback-op", "NonZero", "-o", tmp_path / NAME, status=1)
    report = shown("plan", model, *shape, "--exclude-op", "Tanh", "--json", "-o", tmp_path / "plan").stdout
    assert json.loads(report)["model"]["outputs"][0]["name"] == NAME
    shown("diff", tmp_path / NAME, tmp_path / "plan")
    np.savez(tmp_path / "inputs.npz", x=np.ones((9, 8), np.float32))
    shown("run", tmp_path / NAME, "-i", tmp_path / "inputs.npz")


def test_remote_commands_and_the_servers_log_print_names_as_text(model, tmp_path):
    with running_service(tmp_path) as service:
        server = {"SEAMLINE_SERVER": service.url}
        shown("plan", model, status=2, **server)
        label = "commit=##teamcity[a] ##[error]b"
        shown("plan", model, "--shape", "x=2x8", "--require-full", "--label", label, status=1, **server)
        (job,) = json.loads(shown("jobs", "list", "--json", **server).stdout)
        shown("jobs", "list", **server)
        shown("jobs", "show", job["id"], **server)
        shown("jobs", "follow", job["id"], status=1, **server)
        assert_is_text(service.log_path.read_text())


def test_the_output_of_a_child_that_failed_is_printed_as_text():
    program = (
        "import sys; from seamline.cli import streams; from seamline.isolation import Child\n"
        "from tests.cli.test_streams import write_and_fail\n"
        "streams.take_logs()\n"
        "try: Child('The builder').call(write_and_fail, seconds=180)\n"
        "except Exception: sys.exit(7)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=TIMEOUT)
    assert (result.returncode, b"teamcity" in result.stderr) == (7, True)
    assert_is_text(result.stderr.decode())


def write_and_fail() -> None:
    sys.stderr.write(NAME)
    raise RuntimeError(NAME)
