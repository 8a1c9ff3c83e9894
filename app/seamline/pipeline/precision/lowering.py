"""Lowering one partition: observe, keep what is at risk in FP32, and raise more until the tolerance holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from seamline.graph.edges import bodies, name_of
from seamline.graph.simplify.flatten import flatten
from seamline.pipeline.planning.partitions import Lowered
from seamline.pipeline.precision.evidence import Evidence, Feeds, RangeCase
from seamline.pipeline.precision.formats import FORMATS, HALVES, Format
from seamline.pipeline.precision.observe import Observer, OpenSession, Seen
from seamline.pipeline.precision.opset import upgrades
from seamline.pipeline.precision.risks import risks
from seamline.pipeline.precision.runnable import for_onnxruntime
from seamline.pipeline.precision.search import fewest_to_raise
from seamline.pipeline.precision.slots import (
    MOVES,
    PRODUCTS,
    QUANTISERS,
    Slots,
    computes_floats,
    is_float,
    is_weight,
    running_in_half,
    selects_for_a_product,
    slots,
    with_fp32_readers,
)
from seamline.pipeline.precision.writer import Writer
from seamline.schema.options import Precision

Accept = Callable[[int, Feeds], float]
"""Given a case's index and the outputs for it: the worst error, as a multiple of the tolerance."""

MAX_RUNS = 32


def lower(
    model: ir.Model,
    precision: Precision,
    evidence: Evidence,
    accept: Accept,
    open_session: OpenSession,
    keep: Mapping[str, str],
    max_runs: int = MAX_RUNS,
    observer: Observer | None = None,
    on_likely: Callable[[ir.Model], None] | None = None,
) -> tuple[Lowered | None, dict[str, str]]:
    """The lowered partition, if any node can be, and the reason for each node that stays in FP32.

    `model` is a sorted, standalone partition whose values have types. It is not changed.
    `keep` has the nodes that repairs have ruled out, with their reasons. `observer` is one of `model`.
    `on_likely` is told the result before the tolerance is tested, which may yet change it.
    """
    half = FORMATS[precision]
    base = flatten(model)
    floats = [name_of(node) for node in base.graph if computes_floats(node)]
    if keep.keys() >= set(map(name_of, model.graph)):
        return None, {name: keep[name] for name in floats}
    if (reason := _why_untouched(model)) or not floats:
        return None, dict.fromkeys(floats, reason)

    cases = evidence.cases
    test = _ToleranceTest(cases, accept, open_session)
    if upgraded := next((each for each in upgrades(base, half) if test.same(each, base)), None):
        base, observer = upgraded, None
    seen = _observations(observer or Observer(base, open_session), cases)
    reasons = risks(base.graph, half, evidence, seen)
    kept, allowed = _triage(base, half, {**reasons, **keep})
    writer = Writer(base, half)

    def chosen(without: Collection[str]) -> dict[str, Slots]:
        return running_in_half(
            base.graph, {name: own for name, own in allowed.items() if name not in without}
        )

    @functools.lru_cache(2)
    def written(nodes: frozenset[str], emulate: bool) -> ir.Model:
        return writer.write({name: own for name, own in allowed.items() if name in nodes}, emulate=emulate)

    def emulation_passes(without: Collection[str], by: _ToleranceTest = test) -> bool:
        return by.passes(written(frozenset(chosen(without)), True))

    def file_passes(without: Collection[str], by: _ToleranceTest = test) -> bool:
        return not half.runs_on_cpu or by.passes(written(frozenset(chosen(without)), False))

    def passes(without: Collection[str], by: _ToleranceTest = test) -> bool:
        return emulation_passes(without, by) and file_passes(without, by)

    if on_likely and (likely := frozenset(chosen(()))):
        on_likely(written(likely, False))
    quick = _ToleranceTest(cases, accept, open_session, defers=True)
    raised: frozenset[str] = frozenset()
    if cases and chosen(()) and not passes((), quick) and not (test.allow_for_noise(base) and passes(())):
        ranks = _ranks(base, allowed)
        raised = fewest_to_raise(ranks, lambda lowered: emulation_passes(ranks.keys() - lowered), max_runs)
        # The file rounds less than its emulation and seldom misses alone, so only the result is run as one.
        if chosen(raised) and not file_passes(raised):
            raised = fewest_to_raise(ranks, lambda lowered: passes(ranks.keys() - lowered), max_runs)
        kept |= dict.fromkeys(raised, f"Raised to FP32 to meet the tolerance, which {half.label} missed.")
    nodes = chosen(raised)
    tied = with_fp32_readers(base.graph, allowed.keys() - raised)
    kept = dict.fromkeys(map(name_of, tied), "A DequantizeLinear and its readers keep one type.") | kept
    kept = {name: kept[name] for name in floats if name in kept}
    if not nodes:
        return None, kept
    real, emulated = (written(frozenset(nodes), emulate) for emulate in (False, True))
    reduced = frozenset(floats).intersection(nodes)
    unproven = _unproven(base.graph, nodes, half, evidence) if half.has_narrow_range else ()
    repeat = functools.partial(lower_unchecked, precision=precision, keep=kept)
    return Lowered(
        precision,
        real,
        for_onnxruntime(real) if half.runs_on_cpu else model,
        emulated,
        reduced,
        unproven,
        repeat,
    ), kept


def lower_unchecked(model: ir.Model, precision: Precision, keep: Mapping[str, str]) -> ir.Model:
    """Every node that the format allows, but for `keep`: to learn what builds, never to ship."""
    half, base = FORMATS[precision], flatten(model)
    base = next(upgrades(base, half), base)
    nodes = running_in_half(base.graph, _triage(base, half, keep)[1])
    return Writer(base, half).write(nodes, emulate=False) if nodes else model


def _unproven(
    graph: ir.Graph, nodes: Mapping[str, Slots], half: Format, evidence: Evidence
) -> tuple[str, ...]:
    values = (
        value
        for node in graph
        if (own := nodes.get(name_of(node)))
        for value in (*(node.inputs[at] for at in own.inputs), *(node.outputs[at] for at in own.outputs))
    )
    return tuple(dict.fromkeys(name_of(v) for v in values if v is not None and not evidence.proves(v, half)))


def _why_untouched(model: ir.Model) -> str:
    """Whoever made such a model has chosen a type for each node."""
    if any(
        node.op_type != "Cast" and value.dtype in HALVES for node in model.graph for value in node.outputs
    ):
        return "The model is in half precision already, and has this node in FP32."
    return "" if "" in model.opset_imports else "The partition has none of ONNX's own operators."


def _observations(observer: Observer, cases: Sequence[RangeCase]) -> dict[str, Seen] | None:
    try:
        return observer.seen([case.feeds for case in cases]) if cases else None
    except Exception:  # Then the rules for a partition that cannot be observed apply.
        return None


def _triage(
    model: ir.Model, half: Format, reasons: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, Slots]]:
    """The nodes that must stay in FP32, and the rest."""
    opset = model.opset_imports[""]
    kept, allowed = {}, {}
    for node in filter(computes_floats, model.graph):
        name = name_of(node)
        # No range would let control flow be lowered, so none is given as the reason.
        verdict = (not bodies(node) and reasons.get(name)) or slots(node, opset, half)
        if opset < half.first_opset:
            kept[name] = f"Opset {opset} has no {half.label}, and the partition could not be converted."
        elif isinstance(verdict, str):
            kept[name] = verdict
        else:
            allowed[name] = verdict
    return kept, allowed


def _ranks(model: ir.Model, allowed: Mapping[str, Slots]) -> dict[str, int]:
    """Weights make an engine's size, and products its time. What only moves one tensor follows that,
    a Where before a product follows the product, and Q/DQ follow the nodes between them.
    """
    ranks = {}
    for node in (node for node in model.graph if node.name in allowed):
        floats = [value for value in node.inputs if value is not None and is_float(value)]
        if node.op_type in QUANTISERS:
            continue
        if any(is_weight(value) and len(value.shape or ()) > 1 for value in floats):
            ranks[name_of(node)] = 2
        elif selects_for_a_product(node, allowed):
            continue
        elif node.op_type not in MOVES or len(floats) > 1 or any(map(is_weight, floats)):
            ranks[name_of(node)] = int(node.op_type in PRODUCTS)
    return ranks


class _ToleranceTest:
    def __init__(
        self, cases: Sequence[RangeCase], accept: Accept, open_session: OpenSession, *, defers: bool = False
    ) -> None:
        self._cases = cases
        self._accept = accept
        self._open_session = open_session
        self._order = [
            index
            for index, case in enumerate(cases)
            if case.may_miss < 1 and not (defers and case.is_deferred)
        ]
        self._bar = 1.0

    def passes(self, model: ir.Model) -> bool:
        return self._error(model, self._bar) <= self._bar

    def same(self, converted: ir.Model, original: ir.Model) -> bool:
        return self.passes(converted) or (self.allow_for_noise(original) and self.passes(converted))

    def allow_for_noise(self, original: ir.Model) -> bool:
        """If FP32 itself misses the tolerance, raising nodes cannot help: ask only for not much worse."""
        error = self._error(original, math.inf)
        if 1 < error < math.inf and 2 * error > self._bar:
            self._bar = 2 * error
            return True
        return False

    def _error(self, model: ir.Model, enough: float) -> float:
        """The worst over the cases, or the first that is over `enough`. That case goes first next time."""
        worst = 0.0
        session = None
        for index in list(self._order):
            try:
                session = session or self._open_session(model)
                outputs = session.run(self._cases[index].feeds)
            except Exception:  # Rounding may push an index out of range, or a kernel may lack the type.
                return math.inf
            error = self._accept(index, outputs)
            worst = max(worst, math.inf if math.isnan(error) else error)
            if worst > enough:
                self._order.remove(index)
                self._order.insert(0, index)
                break
        return worst
