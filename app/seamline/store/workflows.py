"""DBOS's side of the database: its queues, and the workflows in them.

A job is a workflow with the job's id. The ids of its candidates and steps begin with that id.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from dbos import DBOSClient, WorkflowStatus

from seamline.schema.options import QUANTISED
from seamline.store.database import Database, outages
from seamline.store.tables import jobs

APPLICATION = "seamline"
# Pinned, because DBOS hands a workflow only to workers with the version that enqueued it.
VERSION = "1"
UNROUTED = "unrouted"
"""The queue that no worker polls. Jobs lie in it until a worker that can serve them has a free slot."""
_JOB_ID_LENGTH = 30

# DBOS documents this table. Its API can neither join it with ours nor move only a workflow that still waits.
workflows = sa.Table(
    "workflow_status",
    sa.MetaData(schema="dbos"),
    *(sa.Column(name, sa.Text) for name in ("workflow_uuid", "name", "status", "queue_name")),
    *(sa.Column(name, sa.Text) for name in ("executor_id", "owner_xid")),
    *(sa.Column(name, sa.BigInteger) for name in ("recovery_attempts", "created_at", "completed_at")),
)
OF_JOB = jobs.c.id == sa.func.substr(workflows.c.workflow_uuid, 1, _JOB_ID_LENGTH)
TAKES_SLOT = workflows.c.name.in_(("job", "candidate"))
# SQLite uses a partial index only for a query that spells out the index's condition.
IN_FLIGHT = sa.text("workflow_status.status IN ('ENQUEUED', 'PENDING')")
FAILED = sa.text("workflow_status.status IN ('ERROR', 'CANCELLED', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED')")
ENQUEUED, PENDING = (sa.and_(IN_FLIGHT, workflows.c.status == status) for status in ("ENQUEUED", "PENDING"))


def candidate_id(job_id: str, number: int) -> str:
    return f"{job_id} candidate {number + 1}"


class Workflows:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.client = DBOSClient(
            system_database_url=database.full_url,
            application_name=APPLICATION,
            system_database_pool_size=2,
            retry_connection_errors=False,
            lazy=True,
        )

    def enqueue(
        self, connection: sa.Connection, name: str, id: str, *arguments: Any, queue: str, **options: Any
    ) -> None:
        """It counts from the commit on. An id that is taken changes nothing."""
        named: Any = {"workflow_name": name, "workflow_id": id, "queue_name": queue, "app_version": VERSION}
        self.client.enqueue_in_transaction(connection, named | options, *arguments)

    def enqueue_job(self, connection: sa.Connection, project: str, id: str, priority: int) -> None:
        # DBOS starts the lowest number first. 1 and 2 are for the candidates of running jobs.
        self.enqueue(
            connection, "job", id, queue=UNROUTED, queue_partition_key=project, priority=103 - priority
        )

    def enqueue_candidates(
        self, connection: sa.Connection, project: str, job_id: str, precisions: Sequence[str]
    ) -> None:
        for number, precision in enumerate(precisions):
            # Quantising takes longest, and begun last it would leave the other workers idle.
            order: dict[str, Any] = {
                "queue_partition_key": project,
                "priority": 1 if precision in QUANTISED else 2,
            }
            arguments = (candidate_id(job_id, number), number, len(precisions))
            self.enqueue(connection, "candidate", *arguments, queue=UNROUTED, **order)

    def find(self, ids: list[str]) -> dict[str, WorkflowStatus]:
        with outages():
            return {
                one.workflow_id: one for one in self.client.list_workflows(workflow_ids=ids, load_input=False)
            }

    def cancel_waiting(self, job_id: str) -> None:
        """Those that are running see for themselves that their job has ended."""
        query = sa.select(workflows.c.workflow_uuid).where(ENQUEUED, OF_JOB, jobs.c.id == job_id)
        with outages():
            self.client.cancel_workflows(self._database.scalars(query))
