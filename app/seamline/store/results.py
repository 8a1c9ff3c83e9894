"""Ending a job with what its worker made."""

from __future__ import annotations

from dataclasses import dataclass

import sqlalchemy as sa

from seamline.schema.job import Artifact
from seamline.schema.report import Failure, Summary
from seamline.store.database import Database
from seamline.store.dispatch import Claim, lock_job
from seamline.store.history import History
from seamline.store.metrics import Counter
from seamline.store.projects import Projects
from seamline.store.tables import artifacts, jobs


@dataclass(frozen=True)
class Result:
    error: Failure | None = None
    summary: Summary | None = None
    artifacts: tuple[Artifact, ...] = ()
    """Already in the project's blobs."""
    key: str | None = None
    """Under which later jobs may reuse it."""
    reused_from: str | None = None
    counters: tuple[Counter, ...] = ()


@dataclass(frozen=True)
class Results:
    _database: Database
    _history: History
    _projects: Projects

    def publish(self, claim: Claim, result: Result) -> bool:
        """The state and all artifacts appear in one commit. False: the claim is gone, and nothing changed."""
        holds = claim.holds
        with self._database.write(durable=False) as connection:
            if not lock_job(connection, holds):
                return False
            if result.artifacts:
                size = sum(artifact.size for artifact in result.artifacts)
                self._projects.check_total(self._projects.charge(connection, claim.project, size))
                owner = {"job_id": claim.job.id, "project": claim.project}
                connection.execute(artifacts.insert(), [owner | dict(one) for one in result.artifacts])
            verdict = result.summary.verdict if result.summary else ""
            self._history.end(
                connection,
                jobs.c.id == claim.job.id,
                "failed" if result.error else "succeeded",
                result.error.detail if result.error else verdict or "Succeeded.",
                error=result.error,
                counters=result.counters,
                summary=result.summary and result.summary.model_dump_json(),
                progress=1.0 if result.summary else jobs.c.progress,
                result_key=result.key,
                reused_from=result.reused_from,
            )
        return True

    def find(self, project: str, key: str) -> str | None:
        """The id of the latest job whose result has this key."""
        query = sa.select(jobs.c.id, jobs.c.project).where(jobs.c.result_key == key)
        row = self._database.first(query.order_by(jobs.c.id.desc()).limit(1))
        return row.id if row is not None and row.project == project else None
