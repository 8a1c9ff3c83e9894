"""The output folder of a command that is refused before its job begins."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.cli.commands import seamline
from tests.client.models import save_gapped
from tests.report.test_folder import REPORTS, VERDICTS, failure, fill, left
from tests.service import SEAMLINE, TIMEOUT, running_service

GATE = "gates:\n  no_regression_against: out/report.json\n"


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fill(tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("optimize", "--no-such-flag", "net.onnx"), "No such option"),
        (("plan", "net.onnx", "--max-engines", "many"), "--max-engines"),
        (("optimize",), "Missing argument"),
        (("optimize", "net.onnx", "--options", "absent.toml"), "absent.toml cannot be read"),
        (("optimize", "net.onnx", "--server", "localhost:1"), "no server address"),
        (("jobs", "follow", "job_0", "--server", "localhost:1"), "no server address"),
    ],
)
def test_wrong_usage_leaves_only_its_failure(out, arguments, complaint):
    assert complaint in seamline(*arguments, "-o", "out", status=2).stderr
    assert left(out) == VERDICTS
    assert complaint in failure(out)


@pytest.mark.parametrize(
    ("flags", "options_file", "kept"),
    [
        (("--no-regression-against", "out"), "{}", {"report.json"}),
        (("--set", "gates.no_regression_against=out/report.json"), "{}", {"report.json"}),
        ((), GATE, {"report.json"}),
        ((), GATE + "[", {"report.json"}),
        ((), GATE.replace("out/", "elsewhere/"), set()),
        ((), "[", set()),
    ],
)
def test_a_refusal_keeps_the_model_and_the_baseline(out, flags, options_file, kept):
    save_gapped(out / "partitioned.onnx")
    (out.parent / "options.yaml").write_text(options_file)
    arguments = ("--wrong", "1", "out/partitioned.onnx", "--options", "options.yaml", *flags)
    seamline("optimize", *arguments, "-o", "out", status=2)
    assert left(out) == VERDICTS | {"partitioned.onnx"} | kept


def test_asking_for_help_changes_nothing(out):
    seamline("optimize", "-o", "out", "--help")
    assert left(out) > REPORTS


def test_the_recipe_in_the_docs_fails_until_there_is_a_baseline_and_then_applies_the_gate(out):
    page = (Path(__file__).parents[2] / "docs" / "ci.md").read_text()
    gated, first = re.findall(r"```sh\n(.*?)```", page.partition("### A baseline by labels")[2], re.DOTALL)[
        :2
    ]
    save_gapped(out.parent / "model.onnx")
    with running_service(out.parent / "service") as service:

        def run(script, most):
            (out.parent / "model.seamline.yaml").write_text(f"dims: {{batch: [1, 1, {most}]}}")
            variables = {
                "PATH": str(Path(SEAMLINE).parent),
                "SEAMLINE_SERVER": service.url,
                "BRANCH": "topic",
            }
            return subprocess.run(["/bin/sh", "-c", script], env=variables, timeout=TIMEOUT).returncode

        assert run(gated, 4) == 2
        assert "--no-regression-against is empty" in failure(out)
        assert (run(first, 4), run(gated, 4), run(gated, 2)) == (0, 0, 1)
        assert "went from 1..4 to 1..2" in failure(out)
