"""What repair has learned, as data: to apply now, and to a retrained model later."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from pydantic import TypeAdapter

from seamline.graph.edges import name_of
from seamline.graph.extract import extract
from seamline.graph.fingerprint import Fingerprints
from seamline.graph.save import save
from seamline.pipeline.build.engines import Forge
from seamline.pipeline.planning.analysed import Study
from seamline.pipeline.planning.partitions import trial_profiles
from seamline.pipeline.planning.placement import Constraints, Layout, rules_for
from seamline.pipeline.provenance import versions
from seamline.pipeline.repair.remedies import Remedy
from seamline.pipeline.repair.trials import piece
from seamline.schema.base import Frozen
from seamline.schema.report import Repair


class Lesson(Frozen):
    """Nodes go by their names in the working graph."""

    executor: str
    partition: tuple[str, ...]
    cause: tuple[str, ...]
    remedy: Remedy
    repair: Repair

    @property
    def is_lasting(self) -> bool:
        """Time, memory and wrong numbers depend on the machine or the weights; a budget on the job."""
        spent = any(refusal.reason == "repair_budget" for refusal in self.remedy.bans.values())
        return self.repair.fault in ("error", "crash") and not spent


def apply(lessons: Sequence[Lesson], study: Study, constraints: Constraints) -> tuple[Study, Constraints]:
    bans, apart = dict(constraints.bans), set(constraints.apart)
    for lesson in lessons:
        remedy = lesson.remedy
        _write_reproducer(lesson, study)
        bans |= {(lesson.executor, name): refusal for name, refusal in remedy.bans.items()}
        apart |= remedy.apart
        rules = [rule for rule in rules_for(study.job, "failed") if rule.name == remedy.rule]
        study, _ = study.rewritten(rules, set(lesson.partition))
        if remedy.tightness > study.evidence.tightness:
            study = study.tightened(remedy.tightness)
    return study, Constraints(bans, frozenset(apart))


def _write_reproducer(lesson: Lesson, study: Study) -> None:
    if lesson.repair.reproducer is None:
        return
    names = set(lesson.cause)
    region = piece(study, [node for node in study.model.graph if node.name in names])
    model = extract(region, study.analysis, "reproducer")
    profiles = [
        {name: own.model_dump() for name, own in each.items()} for each in trial_profiles(study, region) or ()
    ]
    model.metadata_props["seamline.profiles"] = json.dumps(profiles)
    save(model, study.job.task.output / lesson.repair.reproducer)


class Memory:
    """Lessons in the job's cache, under all that decides a first plan except the values of the weights."""

    def __init__(self, layout: Layout, forge: Forge) -> None:
        job = layout.study.job
        self._cache = forge.cache
        self._path = job.task.workspace / "lessons.json"
        self._key = ""
        if self._cache is not None:
            ingredients = [
                Fingerprints(weights=False).of(layout.study.model),
                [(group.executor, list(map(name_of, group.nodes))) for group in layout.plan.groups],
                job.options.model_dump(mode="json", exclude={"gates", "exports", "seed", "precision"}),
                [{name: repr(span) for name, span in spans.items()} for spans in job.space.spans],
                versions(job),
                forge.environment,
            ]
            self._key = hashlib.sha256(json.dumps(ingredients, sort_keys=True).encode()).hexdigest()

    def recall(self) -> list[Lesson]:
        if self._cache is None or not self._cache.get(self._key, self._path):
            return []
        lessons = TypeAdapter(list[Lesson]).validate_json(self._path.read_bytes())
        free = {"builds": 0, "seconds": 0.0}
        return [each.model_copy(update={"repair": each.repair.model_copy(update=free)}) for each in lessons]

    def keep(self, lessons: list[Lesson]) -> None:
        if self._cache is not None and all(lesson.is_lasting for lesson in lessons):
            self._path.unlink(missing_ok=True)
            self._path.write_bytes(TypeAdapter(list[Lesson]).dump_json(lessons))
            self._cache.put(self._key, self._path)
