"""`junit.xml`: the compilation, its verification, what that did not check, and each gate as a test case."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal
from xml.etree import ElementTree

from seamline.report.wording import printable
from seamline.schema.report import Failure, Report

# A name, how it ended if it did not pass, and why.
_Case = tuple[str, Literal["failure", "skipped"] | None, str]


def render_junit(report: Report) -> str:
    return _document(report.model_name, _cases(report), sum(report.timings.values()))


def render_junit_failure(model_name: str, failure: Failure) -> str:
    """For a job that has no report."""
    return _document(model_name, [("job", "failure", f"{failure.code}: {failure.detail}")], 0)


def _cases(report: Report) -> Iterator[_Case]:
    failure, verification = report.failure, report.verification
    if failure and failure.code not in ("gate_failed", "verification_failed"):
        yield report.kind, "failure", failure.detail
    else:
        yield report.kind, None, report.summary.verdict
    if verification.outcome in ("passed", "failed"):
        detail = verification.detail or verification.outcome
        yield "verification", None if verification.outcome == "passed" else "failure", detail
    else:
        yield "verification", "skipped", f"Verification was {verification.outcome}. {verification.detail}"
    # Cases of their own, since CI systems seldom show the output of one that passed.
    for number, limitation in enumerate(verification.limitations, 1):
        yield f"verification limit {number}", "skipped", limitation
    for gate in report.gates:
        yield f"gate {gate.gate}", None if gate.passed else "failure", gate.detail


def _document(model_name: str, cases: Iterable[_Case], seconds: float) -> str:
    name = printable(model_name) or "model"
    suite = ElementTree.Element("testsuite", name=f"seamline: {name}")
    for title, result, message in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=f"seamline.{name}", name=title)
        if result:
            ElementTree.SubElement(element, result, message=printable(message)).text = printable(message)
        else:
            ElementTree.SubElement(element, "system-out").text = printable(message)

    totals = {
        "tests": str(len(suite)),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": "0",
        "skipped": str(len(suite.findall("testcase/skipped"))),
        "time": f"{seconds:.3f}",
    }
    suite.attrib.update(totals)
    root = ElementTree.Element("testsuites", totals)
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
