"""One version of the working graph, with all that is known about it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from seamline.errors import InvalidOptionsError
from seamline.graph.analysis import Analysis, analyse, uploaded_name
from seamline.graph.cost import Costs
from seamline.graph.edges import operator_of
from seamline.graph.normalise import tidy
from seamline.graph.origins import origins
from seamline.graph.rewrite import Applied, Rule, apply_rules
from seamline.graph.shapes.observations import Observations
from seamline.graph.types import is_tensor
from seamline.pipeline.job import Job
from seamline.pipeline.ranges.bounds import Bounds, Evidence, Tightness
from seamline.pipeline.ranges.inputs import check_sample_values
from seamline.pipeline.reference.observe import observation_of, observe
from seamline.pipeline.reference.runs import Reference
from seamline.schema.report import Rewrite


@dataclass(frozen=True, eq=False)
class Study:
    job: Job
    analysis: Analysis
    bounds: tuple[Bounds, ...]
    """One for each profile."""
    costs: Costs
    evidence: Evidence
    observations: Observations = ()
    """They go by tensor name, so they hold for what remains after a rewrite."""
    rewrites: tuple[Rewrite, ...] = ()

    @classmethod
    def first(cls, job: Job, model: ir.Model) -> Study:
        """Takes `model` over."""
        if job.options.rewrite:
            tidy(model, job.task.config)
        job.journal.enter("analyse", "Inferring shapes")
        check_sample_values(job.space, job.samples)
        plain = all(map(is_tensor, model.graph.inputs))
        evidence = Evidence(job.samples, job.options.headroom, corners_ran=False, takes_samples=plain)
        valued = {name for given in job.space.ranges for name in given.values}
        study = cls._of(job, _analyse(job, model, (), valued), evidence)
        if job.options.override_inputs:
            study._check_overrides()
        return study

    @classmethod
    def _of(cls, job: Job, analysis: Analysis, evidence: Evidence) -> Study:
        profiles = zip(job.space.spans, job.space.ranges, strict=True)
        bounds = tuple(Bounds(analysis, spans, given, evidence) for spans, given in profiles)
        return cls(job, analysis, bounds, Costs(analysis, bounds[0].usual()), evidence)

    @property
    def model(self) -> ir.Model:
        return self.analysis.model

    def observed(self, reference: Reference) -> Study:
        """This study is spent: the new one annotates the same graph."""
        if not reference.runs:
            return dataclasses.replace(self, evidence=dataclasses.replace(self.evidence, takes_samples=False))
        evidence = dataclasses.replace(self.evidence, corners_ran=reference.corners_ran)

        def study_of(observations: Observations) -> Study:
            study = self._of(
                self.job, _analyse(self.job, self.model, observations, self.analysis.followed), evidence
            )
            self.job.journal.note(*study._outgrown_bounds())
            return dataclasses.replace(study, observations=observations, rewrites=self.rewrites)

        if reference.watch.shapes and not self.job.source.functions:
            study = study_of([observation_of({**run.feeds, **run.inner}) for run in reference.runs])
            if study._is_fully_seen():
                return study
        # The uploaded model does not show the tensors inside its functions, or those that rewrites made.
        return study_of(observe(self.analysis, [run.feeds for run in reference.runs], self.job.sessions))

    def _outgrown_bounds(self) -> Iterator[str]:
        for symbol, root in self.analysis.symbols.roots.items():
            spans = [span for bounds in self.bounds if (span := bounds.spans.get(symbol))]
            if root.is_data and spans and all(span.source == "declared" for span in spans):
                seen = (run[symbol] for run in self.analysis.observed if symbol in run)
                if outside := [n for n in seen if not any(span.min <= n <= span.max for span in spans)]:
                    yield (
                        f"In verification '{root.label}' was {outside[0]}, outside the declared "
                        f"{spans[0].min}..{spans[0].max}. No engine will serve such a call."
                    )

    def _is_fully_seen(self) -> bool:
        analysis = self.analysis
        seen = analysis.observed[0]
        ranked = all(dims is not None or not is_tensor(value) for value, dims in analysis.dims.items())
        return ranked and all(
            s in seen or root.limit is not None for s, root in analysis.symbols.roots.items()
        )

    def following(self, names: Collection[str]) -> Study:
        """With the contents of these tensors tracked too. This study is spent."""
        analysis = _analyse(self.job, self.model, self.observations, {*self.analysis.followed, *names})
        study = self._of(self.job, analysis, self.evidence)
        return dataclasses.replace(study, observations=self.observations, rewrites=self.rewrites)

    def tightened(self, tightness: Tightness) -> Study:
        study = self._of(self.job, self.analysis, dataclasses.replace(self.evidence, tightness=tightness))
        return dataclasses.replace(self, bounds=study.bounds, costs=study.costs, evidence=study.evidence)

    def rewritten(
        self, rules: Sequence[Rule], only: Collection[str] | None = None
    ) -> tuple[Study, list[Applied]]:
        """A study of a rewritten copy; or this one, where no rule matches."""
        nodes = [node for node in self.model.graph if only is None or node.name in only]
        present = set(map(operator_of, nodes))
        rules = [rule for rule in rules if nodes and (rule.ops is None or present.intersection(rule.ops))]
        if not rules or not self.job.options.rewrite:
            return self, []
        model = self.model.clone()
        if not (applied := apply_rules(model, rules, only)):
            return self, []
        tidy(model, self.job.task.config)
        study = self._of(
            self.job, _analyse(self.job, model, self.observations, self.analysis.followed), self.evidence
        )
        rewrites = (*self.rewrites, *self._describe(applied))
        return dataclasses.replace(study, observations=self.observations, rewrites=rewrites), applied

    def _describe(self, applied: Sequence[Applied]) -> list[Rewrite]:
        origins_of = {node.name: origins(node) for node in self.model.graph}
        names: dict[Rule, dict[str, None]] = {}
        for each in applied:
            found = (origin for name in each.replaced for origin in origins_of.get(name, ()))
            names.setdefault(each.rule, {}).update(dict.fromkeys(found))
        return [
            Rewrite(rule=rule.name, detail=rule.summary, nodes=tuple(nodes)) for rule, nodes in names.items()
        ]

    def _check_overrides(self) -> None:
        conflicts = dict(self.analysis.conflicts)
        for node in self.model.graph:
            if (
                node.op_type == "Reshape"
                and node not in conflicts
                and (conflict := self._lost_elements(node))
            ):
                conflicts[node] = conflict
        for node in self.model.graph:
            if node in conflicts:
                raise InvalidOptionsError(
                    f"override_inputs: the {node.op_type} node '{uploaded_name(node)}' is written for "
                    f"the declared shapes: {conflicts[node]}. "
                    "Export the model again with the shapes that you need."
                )

    def _lost_elements(self, reshape: ir.Node) -> str | None:
        before, after = (
            self.analysis.dims.get(value) if value else None
            for value in (reshape.inputs[0], *reshape.outputs)
        )
        if before is None or after is None or self.analysis.symbols.depends_on_data((*before, *after)):
            return None
        for bounds in self.bounds:
            sizes = [[bounds.extent(dim) for dim in dims] for dims in (before, after)]
            for end in range(3) if all(map(all, sizes)) else ():
                given, wanted = ([extent[end] for extent in dims if extent] for dims in sizes)
                if math.prod(given) != math.prod(wanted):
                    return f"the shape {given} does not fit {wanted}"
        return None


def _analyse(job: Job, model: ir.Model, observations: Observations, followed: Collection[str]) -> Analysis:
    profiles = job.space.spans
    ranges = {
        name: (min(spans[name].min for spans in profiles), max(spans[name].max for spans in profiles))
        for name in profiles[0]
    }
    return analyse(model, observations, ranges, followed)
