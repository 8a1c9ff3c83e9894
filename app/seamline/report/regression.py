"""What makes a job worse than its baseline, for the gate `no_regression_against`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from seamline.report import wording
from seamline.report.diff import figures
from seamline.report.interface import interface_changes
from seamline.schema.diff import InterfaceChange
from seamline.schema.options import Regression
from seamline.schema.report import Report

# What two sound runs of one model may differ by.
_SHARE_SLACK = 0.001
# A smaller bundle is mostly its manifest, which grows with each new option.
_SIZE_FLOOR = 16 * 1024
_SIZE_FACTOR = 1.1
_ERROR_FACTOR = 2.0
_ERROR_FLOOR = 1e-5
# Of the tolerance. Below it an error is rounding, which differs severalfold between two sets of weights.
_ROUNDING = 0.1


def regressions(baseline: Report, report: Report, limits: Regression) -> Iterator[str]:
    """Each as a clause."""
    yield from (_breakage(change) for change in interface_changes(baseline, report) if change.breaks)
    compared = report.baseline_outputs
    for output in compared.accuracy if compared else ():
        if output.outcome == "failed":
            yield f"the output '{output.tensor}' is unlike the baseline's: {output.detail}"
    before, after = figures(baseline), figures(report)
    if after.flop_share < before.flop_share - limits.max_flop_share_loss:
        old, new = wording.percent(before.flop_share), wording.percent(after.flop_share)
        yield f"the accelerated work fell from {old} to {new}"
    holds_no_more = after.flop_share <= before.flop_share + _SHARE_SLACK
    if after.engines > before.engines + limits.max_extra_engines and holds_no_more:
        yield f"the engines rose from {before.engines:,} to {after.engines:,}"
    if after.kind == "plan":
        return
    excused = limits.allow_inconclusive and after.verification == "inconclusive"
    if before.verification == "passed" != after.verification and not excused:
        sampled = any(case.origin == "sample" for case in report.verification.cases)
        remedies = " (send samples, or set gates.regression.allow_inconclusive)"
        hint = remedies if after.verification == "inconclusive" and not sampled else ""
        yield f"verification went from passed to {after.verification}{hint}"
    if _error_grew(baseline, report, limits.max_error_factor):
        yield f"the largest error rose from {before.max_abs_error:.3g} to {after.max_abs_error:.3g}"
    # A narrower precision takes other kernels, whose code outweighs the weights of a small model.
    size_factor = limits.max_size_factor or (math.inf if _is_lowered(baseline, report) else _SIZE_FACTOR)
    if _grew(before.bundle_bytes, after.bundle_bytes, size_factor, _SIZE_FLOOR):
        yield f"the bundle grew from {before.bundle_bytes:,} to {after.bundle_bytes:,} bytes"
    now = latencies(report)
    for device, then in latencies(baseline).items():
        if _grew(then, now.get(device), limits.max_latency_factor):
            yield f"p50 rose from {then:.4g} to {now[device]:.4g} ms on {device}"


def latencies(report: Report) -> dict[str, float]:
    """The end-to-end p50 by model of GPU. Only those of one model can be compared."""
    return {each.device.name: each.latency.p50_ms for each in report.all_measurements}


def why_outputs_are_unknown(report: Report, limits: Regression) -> str | None:
    """Where the outputs had to be compared, and were not."""
    compared = report.baseline_outputs
    if compared is None:
        return None
    if limits.accuracy and not compared.samples:
        return "gates.regression.accuracy needs samples, and the job has none"
    if compared.impossible and (limits.requires_outputs or (compared.samples and compared.has_model)):
        return (
            f"the outputs cannot be compared, since {compared.impossible}. "
            "To judge all but the outputs, set gates.regression.compare_outputs to false"
        )
    return None


def scope(report: Report) -> str:
    """How far a gate that passed has looked."""
    if report.kind == "plan":
        return "A plan has no outputs, error, size or latency to compare."
    compared = report.baseline_outputs
    if compared is None:
        return "The outputs were not compared."
    if compared.impossible:
        return f"The outputs were not compared, since {compared.impossible}."
    if not compared.samples:
        return "Without samples, float outputs were only checked for having become constant."
    least = []
    if cosines := [each.cosine for each in compared.accuracy if each.cosine is not None]:
        least.append(f"the least cosine is {min(cosines):.4g}")
    if labels := [
        each.top1_agreement or 0 for each in compared.accuracy if each.limits and each.cosine is None
    ]:
        least.append(f"the least agreement of labels is {min(labels):.1%}")
    text = f"The outputs were compared on {wording.count(compared.samples, 'sample')}"
    text += f": {' and '.join(least)}." if least else "."
    if counted := [f"'{each.tensor}'" for each in compared.accuracy if each.outcome == "inconclusive"]:
        text += (
            f" Only the size of {wording.listing(counted)} was judged, since its shape depends on the data."
        )
    return text


def _breakage(change: InterfaceChange) -> str:
    subject = f"the {'range of' if change.kind == 'range' else change.kind} '{change.name}'"
    if change.before is None:
        return f"{subject} is new and required"
    if change.after is None:
        return (
            f"{subject} no longer holds {change.before}" if change.kind == "range" else f"{subject} is gone"
        )
    return f"{subject} went from {change.before} to {change.after}"


def _error_grew(baseline: Report, report: Report, factor: float | None) -> bool:
    errors = baseline.verification.max_abs_error, report.verification.max_abs_error
    if factor is not None:
        return _grew(*errors, factor, _ERROR_FLOOR)
    # A narrower precision rounds more, and verification has held it to that precision's tolerance.
    if _is_lowered(baseline, report) or not _grew(*errors, _ERROR_FACTOR, _ERROR_FLOOR):
        return False
    # Other weights or samples give outputs of another size, and the error goes with that.
    before, outputs = _relative_error(baseline), report.verification.outputs
    if before is None or _relative_error(report) is None:
        return True
    return any(
        _grew(before, each.max_rel_error, _ERROR_FACTOR, _ROUNDING * each.tolerance.rtol) for each in outputs
    )


def _is_lowered(baseline: Report, report: Report) -> bool:
    """Whether the job asks for other arithmetic than its baseline, and for none that is wider."""
    old, new = (
        (r.precision.asked, r.precision.tf32, bool(r.options.get("allow_narrowing")))
        for r in (baseline, report)
    )
    return old != new and bits(report.precision.asked) <= bits(baseline.precision.asked)


def bits(number_format: str) -> int:
    return int("".join(filter(str.isdigit, number_format)))


def _relative_error(report: Report) -> float | None:
    errors = (output.max_rel_error for output in report.verification.outputs)
    return max((error for error in errors if error is not None), default=None)


def _grew(before: float | None, after: float | None, factor: float, floor: float = 0) -> bool:
    return before is not None and after is not None and after > max(before * factor, floor)
