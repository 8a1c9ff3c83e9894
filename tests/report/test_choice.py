import itertools

import pytest

from seamline.report.choice import choose, name_of
from seamline.schema.report import CandidateResult, Failure


def result(name, form="fp16", **changed):
    usual = {"verification": "passed", "flop_share": 1.0, "engine_bytes": 100, "error": 0.01}
    return CandidateResult(name=name, options={}, seconds=0, flop_shares={form: 1.0}, **usual | changed)


GATE, WRONG = (Failure(code=code, detail="") for code in ("gate_failed", "verification_failed"))


@pytest.mark.parametrize(
    ("best", "other", "why"),
    [
        (result("a", "fp32"), result("b", verification="inconclusive"), "no other passed"),
        (result("a", verification="inconclusive"), result("b", failure=GATE), "no other"),
        (result("a", "fp32"), result("b", flop_share=0.9), "most work"),
        (result("a", "int8", flop_share=0.995), result("b", "int4_weights", engine_bytes=9), "fewest bits"),
        (result("a", engines=1), result("b", engines=2, engine_bytes=50), "fewest engines"),
        (result("a", "int4_weights", engine_bytes=50), result("b", error=0), "smallest"),
        (result("a", error=0.001), result("b", "bf16", engine_bytes=98), "less error"),
        (result("a", "fp32", latency_ms=1), result("b", "int8", latency_ms=2), "as measured"),
        (result("a", latency_ms=2), result("b", latency_ms=1, failure=GATE), "as measured"),
        (result("a", "int8", engines=1), result("b", "fp32", latency_ms=1), "not measured"),
        (result("a", failure=GATE), result("b", failure=WRONG, verification="failed"), "No candidate serves"),
    ],
)
def test_the_order_holds_however_the_candidates_are_listed(best, other, why):
    for results in itertools.permutations((best, other)):
        choice = choose(results)
        assert results[choice.candidate] is best
        assert why in choice.detail
        assert choice.measured == (why == "as measured")


def test_a_name_says_what_a_candidate_sets():
    options = {"accuracy": {"min_cosine": 0.9}, "precision": "int8", "exclude_ops": ["A", "B"], "tf32": True}
    assert name_of(options) == "int8, accuracy={min_cosine=0.9}, exclude_ops=A+B, tf32=true"
