import pytest

from seamline.report.gates import evaluate
from seamline.schema.manifest import REMAINDER
from seamline.schema.options import LEVELS, Gates
from seamline.schema.report import Comparison, KeptPrecise, PrecisionReport, Summary, Verification
from tests.report.reports import ENGINE, chain, measured

PLAN = {"kind": "plan", "artifact_bytes": {}, "verification": Verification(outcome="impossible")}


def judge(report, baseline=None, **gate):
    (result,) = evaluate(Gates(**gate), report, baseline)
    return result


@pytest.mark.parametrize(
    ("gate", "holds", "breaks", "actual"),
    [
        ("min_flop_share", 0.96, 0.961, 0.96),
        ("max_engines", 2, 0, 2),
        ("max_error", 1e-4, 0, 1e-4),
        ("max_artifact_bytes", 2000, 1999, 2000),
        ("max_latency_ms", 4, 3.9, 4),
        ("min_speedup", 3, 3.1, 3),
    ],
)
def test_a_limit_holds_up_to_and_including_its_value(gate, holds, breaks, actual):
    report = chain(measurement=measured(4))
    assert judge(report, **{gate: holds}).passed
    result = judge(report, **{gate: breaks})
    assert (result.passed, result.limit, result.actual) == (False, breaks, actual)


@pytest.mark.parametrize(
    ("asked", "shares", "actual"),
    [
        ("fp16", {"fp32": 0.75, "fp16": 0.25}, 0.25),
        ("fp16", {"int8": 0.5, "fp16": 0.25, "fp32": 0.25}, 0.75),
        ("bf16", {"fp32": 1.0}, 0),
        ("fp32", {"int4_weights": 0.5, "fp32": 0.25, "fp64": 0.25}, 0.5),
    ],
)
def test_the_precision_share_counts_the_asked_format_and_narrower_ones(asked, shares, actual):
    kept = [KeptPrecise(node="n", op_type="Exp", reason="It may overflow.")]
    report = chain(precision=PrecisionReport(asked=asked, flop_shares=shares, kept_fp32=kept))
    assert judge(report, min_precision_share=actual).passed
    result = judge(report, min_precision_share=actual + 0.01)
    assert (result.passed, result.actual) == (False, actual)
    assert "It may overflow." in result.detail
    assert judge(chain(**PLAN), min_precision_share=0).actual is None


def test_every_gate_of_the_options_is_judged_and_none_that_was_not_set():
    limits = dict.fromkeys(Gates.model_fields, 1) | {"no_fallback_ops": ["X"], "no_regression_against": "j"}
    limits["min_verification_level"] = "graph"
    del limits["regression"]
    assert [result.gate for result in evaluate(Gates(**limits), chain(), None)] == list(limits)
    assert evaluate(Gates(), chain(), None) == ()


@pytest.mark.parametrize(
    "gate", ["max_error", "max_artifact_bytes", "max_latency_ms", "min_speedup", "no_regression_against"]
)
def test_a_gate_that_cannot_be_evaluated_fails(gate):
    result = judge(chain(**PLAN), **{gate: "j1" if gate == "no_regression_against" else 10**9})
    assert (result.passed, result.actual) == (False, None)
    assert "cannot be evaluated" in result.detail


@pytest.mark.parametrize(
    ("level", "met"),
    [
        (None, []),
        ("graph", ["graph"]),
        ("network", ["graph", "network"]),
        ("engine", ["graph", "network", "engine"]),
    ],
)
def test_a_verification_level_meets_itself_and_the_weaker_ones(level, met):
    report = chain(verification=Verification(outcome="passed", level=level))
    assert [least for least in LEVELS if judge(report, min_verification_level=least).passed] == met


def test_a_failed_share_names_what_fell_back():
    assert "NonZero, for the reason 'unsupported'" in judge(chain(), min_flop_share=1).detail


@pytest.mark.parametrize("spelling", ["NonZero", "nonzero", "ai.onnx::NonZero"])
def test_an_operator_that_must_not_fall_back_is_found_however_it_is_spelt(spelling):
    result = judge(chain(), no_fallback_ops=["Conv", spelling])
    assert (result.passed, result.actual) == (False, {"NonZero": 1})


def test_an_operator_that_the_model_lacks_is_pointed_out():
    result = judge(chain(), no_fallback_ops=["Conv", "MatMull"])
    assert result.passed
    assert result.detail.endswith("The model has no MatMull.")


@pytest.mark.parametrize("outcome", ["passed", "failed", "inconclusive", "impossible"])
@pytest.mark.parametrize("executed", [True, False])
def test_only_what_really_happened_passes(outcome, executed):
    report = chain(verification=Verification(outcome=outcome, engines_executed=executed))
    assert judge(report, verification_passed=True).passed == (outcome == "passed")
    assert judge(report, engines_executed=True).passed == executed


@pytest.mark.parametrize(
    ("after", "complaint"),
    [
        (chain([(ENGINE, 9, {}), (REMAINDER, 1, {})]), "work fell from 96% to 90%"),
        (chain([(ENGINE, 32, {})] * 3 + [(REMAINDER, 4, {})]), "engines rose from 2 to 3"),
        (chain(verification=Verification(outcome="inconclusive")), "from passed to inconclusive"),
        (chain(verification=Verification(outcome="passed", max_abs_error=3e-4)), "error rose"),
        (chain(artifact_bytes={"bundle.zip": 23_000}), "bundle grew"),
        (chain(measurement=measured(4.5)), "p50 rose from 4 to 4.5 ms"),
        (chain(measurement=measured(1, "GPU B")), "cannot be evaluated"),
        (chain(), "cannot be evaluated"),
    ],
)
def test_a_regression_is_named(after, complaint):
    result = judge(after, chain(measurement=measured(4)), no_regression_against="j1")
    assert not result.passed
    assert complaint in result.detail


@pytest.mark.parametrize(
    ("before", "after", "passed"),
    [(200_000, 219_000, True), (200_000, 221_000, False), (8_000, 16_384, True), (8_000, 16_385, False)],
)
def test_a_bundle_may_grow_by_a_tenth_or_to_16_kib(before, after, passed):
    reports = (chain(artifact_bytes={"bundle.zip": size}) for size in (after, before))
    assert judge(*reports, no_regression_against="j1").passed == passed


@pytest.mark.parametrize(
    "after",
    [
        chain(measurement=measured(4.3), artifact_bytes={"bundle.zip": 2100}),
        chain([(ENGINE, 1, {})] * 3, measurement=measured(4)),
        chain(**PLAN),
    ],
    ids=["noise", "more engines that hold more work", "a plan"],
)
def test_what_is_no_regression(after):
    assert judge(after, chain(measurement=measured(4)), no_regression_against="j1").passed


@pytest.mark.parametrize(
    ("baseline", "complaint"),
    [(chain(**PLAN), "is a plan"), (chain(verification=Verification(outcome="failed")), "made no bundle")],
)
def test_a_job_without_a_bundle_is_no_baseline_for_a_compile(baseline, complaint):
    result = judge(chain(), baseline, no_regression_against="j1")
    assert (result.passed, result.actual) == (False, None)
    assert complaint in result.detail


@pytest.mark.parametrize(
    ("after", "limits"),
    [
        (chain(summary=Summary(nodes=4, engines=2, flop_share=0.9)), {"max_flop_share_loss": 0.07}),
        (chain(summary=Summary(nodes=4, engines=3, flop_share=0.96)), {"max_extra_engines": 1}),
        (chain(verification=Verification(outcome="passed", max_abs_error=3e-4)), {"max_error_factor": 4}),
        (chain(artifact_bytes={"bundle.zip": 23_000}), {"max_size_factor": 12}),
        (chain(), {"max_latency_factor": 1.2}),
    ],
)
def test_each_threshold_of_a_regression_can_be_set(after, limits):
    after = after.model_copy(update={"measurement": measured(4.5 if "max_latency_factor" in limits else 4)})
    gate = {"baseline": chain(measurement=measured(4)), "no_regression_against": "j1"}
    assert not judge(after, **gate).passed
    assert judge(after, **gate, regression=limits).passed


@pytest.mark.parametrize(
    ("outcome", "limits", "passed"),
    [
        ("passed", {}, True),
        ("passed", {"max_error_factor": 10}, False),
        ("inconclusive", {}, False),
        ("inconclusive", {"allow_inconclusive": True}, True),
        ("impossible", {"allow_inconclusive": True}, False),
    ],
)
def test_the_error_of_a_narrower_precision_is_left_to_its_verification(outcome, limits, passed):
    before = chain(verification=Verification(outcome="passed", max_abs_error=1e-6))
    verification = Verification(outcome=outcome, max_abs_error=1e-3)
    after = chain(verification=verification, precision=PrecisionReport(asked="fp16"))
    assert judge(after, before, no_regression_against="j1", regression=limits).passed == passed


@pytest.mark.parametrize(
    ("before", "after", "passed"),
    [(1e-4, 5e-4, True), (1e-2, 1.5e-2, True), (1e-3, 1e-2, False)],
    ids=["rounding", "larger outputs", "worse"],
)
def test_an_error_that_grew_tenfold_counts_only_if_it_did_relative_to_its_output(before, after, passed):
    def report(absolute, relative):
        errors = {"max_abs_error": absolute, "max_rel_error": relative}
        output = Comparison(tensor="y", case="opt", outcome="passed", tolerance={"rtol": 5e-2}, **errors)
        return chain(verification=Verification(outcome="passed", max_abs_error=absolute, outputs=[output]))

    assert judge(report(1e-2, after), report(1e-3, before), no_regression_against="j1").passed == passed


@pytest.mark.parametrize(("before", "after", "passed"), [("fp32", "fp16", True), ("fp16", "fp32", False)])
def test_only_a_narrower_precision_may_take_more_room_by_default(before, after, passed):
    baseline = chain(precision=PrecisionReport(asked=before))
    report = chain(precision=PrecisionReport(asked=after), artifact_bytes={"bundle.zip": 170_000})
    assert judge(report, baseline, no_regression_against="j1").passed == passed
    assert not judge(report, baseline, no_regression_against="j1", regression={"max_size_factor": 2}).passed


@pytest.mark.parametrize(
    ("latencies", "why"),
    [
        ({"A": 3.9, "B": 4}, "Nothing is worse"),
        ({"A": 4, "B": 3}, "Nothing is worse"),
        ({"A": 3, "B": 4.5}, "p50 rose from 3.9 to 4.5 ms on B"),
        ({"A": 4}, "was timed on B, and this job on A"),
    ],
)
def test_a_baseline_is_compared_on_each_of_its_gpus(latencies, why):
    def timed(latencies):
        return chain(measurements=tuple(measured(ms, device) for device, ms in latencies.items()))

    assert why in judge(timed(latencies), timed({"A": 3.85, "B": 3.9}), no_regression_against="j1").detail
