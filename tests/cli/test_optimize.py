"""The command line without a server."""

import contextlib
import json
import os
import pty
import re

import pytest

from seamline.cli.display import show_report
from tests.cli.commands import finish, seamline, start
from tests.client.models import FLAGS, save_gapped, save_with_external_data
from tests.report.test_files import everywhere


def test_the_file_beside_the_model_sets_a_gate_and_a_failed_one_keeps_the_artifacts(tmp_path):
    model = save_with_external_data(tmp_path / "net.onnx")
    (tmp_path / "net.seamline.yaml").write_text(
        "min_partition_size: 1\ngates:\n  no_fallback_ops: [NonZero]\n"
    )
    shapes = ("--minShapes=x:1x8", "--optShapes=x:2x8", "--maxShapes=x:4x8")
    result = seamline("optimize", model, *shapes, "-o", tmp_path / "out", status=1)
    assert "ONNX Runtime runs 1 NonZero node" in result.stdout
    assert "network level; engines built" in result.stdout
    assert re.findall(r"^p\d .* (graph|network) ", result.stdout, re.MULTILINE) == [
        "network",
        "graph",
        "network",
    ]
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (report["failure"]["code"], report["summary"]["engines"]) == ("gate_failed", 2)
    assert report["partitions"][0]["inputs"][0]["profile"]["max"] == [4, 8]
    assert (tmp_path / "out" / "bundle.zip").exists()


def test_a_plan_shows_live_progress_in_a_terminal_and_keeps_its_json_clean(tmp_path):
    screen, terminal = pty.openpty()
    process = start(
        "plan", save_gapped(tmp_path / "net.onnx"), *FLAGS, "--json", stderr=terminal, TERM="xterm"
    )
    os.close(terminal)
    drawn = b""
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
        while chunk := file.read(4096):
            drawn += chunk
    assert json.loads(finish(process).stdout)["provisional"]
    assert b"\x1b[" in drawn
    assert b"partition: " in drawn


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("optimize", "net.onnx"), "-o out"),
        (("optimize", "net.onnx", "-o", "out", "--server", ""), "--server is empty"),
        (("plan", "net.onnx", "--options", "absent.toml"), "absent.toml cannot be read"),
        (("plan", "absent.onnx"), "absent.onnx"),
        (("diff", "absent", "absent"), "no job's id, release or file"),
    ],
)
def test_wrong_usage_is_status_2_with_the_remedy(arguments, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert complaint in seamline(*arguments, status=2).stderr


def test_names_neither_drive_the_terminal_nor_are_read_as_markup(capsys):
    show_report(everywhere("[red]\x1b]0;x\a\n::error::"))
    printed = capsys.readouterr().out
    assert r"[red]\x1b]0;x\x07\n::error::" in printed
    assert printed.replace("\n", "").isprintable()
    assert "\n::" not in printed
