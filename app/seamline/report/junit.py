"""`junit.xml`: the compilation, its verification and each gate as a test case."""

from __future__ import annotations

from xml.etree import ElementTree

from seamline.report.wording import printable
from seamline.schema.report import Report


def render_junit(report: Report) -> str:
    name = printable(report.model_name) or "model"
    suite = ElementTree.Element("testsuite", name=f"seamline: {name}")

    def case(title: str, result: str | None, message: str) -> None:
        element = ElementTree.SubElement(suite, "testcase", classname=f"seamline.{name}", name=title)
        if result:
            ElementTree.SubElement(element, result, message=printable(message)).text = printable(message)
        else:
            ElementTree.SubElement(element, "system-out").text = printable(message)

    failure, verification = report.failure, report.verification
    if failure and failure.code not in ("gate_failed", "verification_failed"):
        case(report.kind, "failure", failure.detail)
    else:
        case(report.kind, None, report.summary.verdict)
    result = {"passed": None, "failed": "failure"}.get(verification.outcome, "skipped")
    case("verification", result, verification.detail or verification.outcome)
    for gate in report.gates:
        case(f"gate {gate.gate}", None if gate.passed else "failure", gate.detail)

    totals = {
        "tests": str(len(suite)),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": "0",
        "time": f"{sum(report.timings.values()):.3f}",
    }
    suite.attrib.update(totals, skipped=str(len(suite.findall("testcase/skipped"))))
    root = ElementTree.Element("testsuites", totals)
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
