import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from seamline.cli.display import show_report
from seamline.report import wording
from seamline.report.files import write_reports
from seamline.report.headline import next_steps, status
from seamline.report.html import render_html
from seamline.report.junit import render_junit, render_junit_failure
from seamline.report.markdown import render_markdown, render_markdown_failure
from seamline.schema.manifest import REMAINDER
from seamline.schema.report import (
    Case,
    Comparison,
    DataDependence,
    Failure,
    GateResult,
    KeptPrecise,
    PrecisionReport,
    Repair,
    Report,
    Rewrite,
    ShapeFindings,
    Verification,
)
from tests.report.reports import ENGINE, chain, measured, reading, tensor


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.structure, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.structure.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def everywhere(text):
    """A report with every section, and `text` in every place that can hold a user's words."""
    report = chain([(ENGINE, 6, {text: text}), (REMAINDER, 4, {text: text})])
    names = {"inputs": (reading("in" + text),), "outputs": (tensor("out" + text),)}
    errors = {"max_abs_error": None, "max_rel_error": 1, "tolerance": {}}
    fields = {
        "model_name": text,
        "failure": Failure(code="verification_failed", detail=text),
        "summary": report.summary.model_copy(update={"verdict": text, "advice": (text,)}),
        "partitions": tuple(part.model_copy(update=names) for part in report.partitions),
        "gates": (GateResult(gate="max_engines", passed=False, limit=1, actual=2, detail=text),),
        "shapes": ShapeFindings(sources=[DataDependence(node=text, op_type=text, detail=text, tensors=1)]),
        "rewrites": (Rewrite(rule="r", detail=text, nodes=[text]),),
        "repairs": (
            Repair(fault="error", error=text, nodes=[text], action="cut", detail=text, builds=1, seconds=1),
        ),
        "precision": PrecisionReport(
            asked="fp16", kept_fp32=[KeptPrecise(node=text, op_type=text, reason=text)]
        ),
        "verification": Verification(
            outcome="failed",
            detail=text,
            limitations=(text,),
            cases=[Case(name=text, origin="sample", shapes={text: (1,)}, skipped=text)],
            outputs=[Comparison(tensor=text, case=text, outcome="failed", detail=text, **errors)],
        ),
        "measurement": measured(4, text),
        "options": {"exclude_nodes": [text]},
        "notes": (text,),
    }
    return report.model_copy(update=fields)


def as_a_forge_shows_it(report):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(render_markdown(report)))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text("<>&\"'`*_[]()|\\#!~-+=.:1 a\n\0\x1b\u202e", min_size=1, max_size=12).filter(str.strip))
@example('"><script>alert(1)</script><img src=x onerror=alert(1)>')
@example("</style></title>]]><!--")
@example("a | b\n# c [d](http://e) **f**")
@example("12. first")
def test_names_stay_text_in_html_markdown_and_xml(text):
    report, harmless = everywhere(text), everywhere("x")
    page = Page(render_html(report))
    assert page.structure == Page(render_html(harmless)).structure
    assert wording.printable(text) in page.text

    summary = as_a_forge_shows_it(report)
    assert summary.structure == as_a_forge_shows_it(harmless).structure
    assert wording.printable(text.strip()) in summary.text.replace("\u2060", "")

    failures = ElementTree.fromstring(render_junit(report)).findall(".//failure")
    assert [failure.text for failure in failures] == [wording.printable(text)] * 2


@pytest.mark.parametrize("text", ["::error::x", "a ##[error]x", "##vso[task.complete]", "[[ATTACHMENT|a]]"])
def test_no_file_holds_a_command_for_a_ci_system(text):
    report, failure = everywhere(text), Failure(code="failed", detail=f"\n{text}")
    files = [render(report) for render in (render_markdown, render_junit)]
    files += [render(text, failure) for render in (render_markdown_failure, render_junit_failure)]
    assert not re.search(r"^\s*::|##\w*\[|\[\[ATTACHMENT", "\n".join(files), re.MULTILINE)


@pytest.mark.parametrize("outcome", ["passed", "inconclusive", "impossible", "failed"])
def test_whatever_limits_the_verdict_is_in_every_form(outcome, capsys):
    said = ("Only generated inputs were tried.", *(f"Size {n} was not compared." for n in range(20)))
    report = chain(verification=Verification(outcome=outcome, detail=said[0], limitations=said[1:]))
    show_report(report)
    page, junit = Page(render_html(report)).text, render_junit(report)
    for form in (capsys.readouterr().out, as_a_forge_shows_it(report).text, page, junit):
        assert [sentence for sentence in said if sentence not in form] == []
    case = ElementTree.fromstring(junit).find(".//testcase[@name='verification']")
    assert case[0].tag == {"passed": "system-out", "failed": "failure"}.get(outcome, "skipped")
    assert (status(report)[1] == "good") == (outcome == "passed")


def test_a_summary_mentions_nobody_and_links_nothing():
    summary = render_markdown(everywhere("@team #12 https://example.com www.example.com"))
    assert not any(link in summary for link in ("@team", "#12", "https://", "www."))


def test_four_files_are_written_and_the_json_reads_back(tmp_path):
    write_reports(chain(), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "report.json",
        "report.html",
        "junit.xml",
        "summary.md",
    }
    assert Report.model_validate_json((tmp_path / "report.json").read_bytes()) == chain()


def test_the_page_leads_with_the_verdict_and_loads_nothing():
    page = Page(render_html(chain()))
    order = [
        page.text.index(words) for words in ("The verdict.", "The advice.", "In running order", "Remedy:")
    ]
    assert order == sorted(order)
    assert "built, but not executed" in page.text
    assert not any(tag == "script" or "src" in attributes for tag, attributes in page.structure)


def test_the_page_and_the_summary_stay_small_for_100_000_nodes():
    stages = [
        ((ENGINE, REMAINDER)[p % 2], p * 7919 % 1000, {f"n{p}_{n}": f"Op{n}" for n in range(50)})
        for p in range(2000)
    ]
    report = chain(stages)
    html = render_html(report)
    assert report.summary.nodes == 100_000
    assert len(html) < 500_000
    assert "lighter partitions" in html
    assert len(render_markdown(report)) < 5000


@pytest.mark.parametrize(
    ("fields", "step"),
    [
        ({}, "Try the engines on a GPU"),
        ({"provisional": True}, "Compile it"),
        ({"verification": Verification(outcome="passed", engines_executed=True)}, "Deploy"),
        ({"verification": Verification(outcome="failed")}, "Find the failed tensor"),
        ({"gates": [GateResult(gate="g", passed=False, limit=1, actual=2, detail="")]}, "Remove the cause"),
    ],
)
def test_the_last_step_follows_from_how_far_the_job_got(fields, step):
    assert next_steps(chain(**fields))[-1].startswith(step)


def test_junit_counts_failed_gates_and_skips_a_verification_that_decided_nothing():
    gates = [GateResult(gate=f"g{n}", passed=n > 0, limit=1, actual=1, detail="Why.") for n in range(2)]
    report = chain(gates=gates, verification=Verification(outcome="inconclusive"))
    suite = ElementTree.fromstring(render_junit(report))[0]
    assert [suite.get(total) for total in ("tests", "failures", "skipped")] == ["4", "1", "1"]
    assert suite.find("testcase[@name='gate g0']/failure").get("message") == "Why."


@pytest.mark.parametrize(
    ("share", "shown"),
    [(0, "0%"), (1e-9, "<0.01%"), (0.1, "10%"), (0.9999, "99.99%"), (0.999999, ">99.99%"), (1, "100%")],
)
def test_rounding_never_claims_all_or_nothing(share, shown):
    assert wording.percent(share) == shown
