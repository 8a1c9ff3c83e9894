"""Submitting, following and comparing jobs."""

from __future__ import annotations

import functools
from typing import Annotated

from anyio import to_thread
from fastapi import Header, Query, Request, Response
from fastapi.responses import EventSourceResponse
from pydantic import Field, StringConstraints

from seamline.api.openapi import EVENT_STREAM
from seamline.api.routing import IdempotencyKey, Limit, make_router, needs
from seamline.api.service import TheCall
from seamline.api.watching import event_stream, wait_for_end
from seamline.errors import InputError
from seamline.pipeline.admission import admit
from seamline.report.diff import compare
from seamline.schema.base import Strict, in_words
from seamline.schema.diff import Diff
from seamline.schema.job import Delivery, Event, Job, JobRequest, Page, State
from seamline.schema.options import Kind

router = make_router("/v1/jobs", "jobs")

_MAX_WAIT_SECONDS = 3600


class JobFilter(Strict):
    state: State | None = None
    kind: Kind | None = None
    model_id: str | None = None
    label: list[
        Annotated[str, StringConstraints(pattern="="), in_words("give a name and a value, like commit=4f2a")]
    ] = Field([], max_length=32, description="Like 'commit=4f2a'. Repeat it to ask for several.")
    limit: int = Field(50, ge=1, le=1000)
    cursor: str | None = Field(None, description="An earlier page's `next_cursor`.")


@router.post("", status_code=202, openapi_extra=needs("submit"))
def submit_job(
    call: TheCall,
    job: JobRequest,
    request: Request,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Check the options against the model, and queue the job."""
    store, project = call.store, call.project
    inspection = store.models.inspection(project, job.model_id)
    dataset, calibration = (
        None if id is None else store.datasets.get(project, id)
        for id in (job.dataset_id, job.calibration_dataset_id)
    )
    admit(job.options(), inspection, dataset, call.service.settings.pipeline_config(), calibration)
    submission = store.jobs.submit(project, job, actor=call.caller.actor, idempotency_key=idempotency_key)
    request.state.job_id = job_id = submission.job.id
    response.headers["Location"] = f"/v1/jobs/{job_id}"
    if submission.created:
        call.audit("job.submit", job_id)
    else:
        response.headers["Idempotent-Replayed"] = "true"
    return submission.job


@router.get("", openapi_extra=needs("read"))
async def list_jobs(call: TheCall, filters: Annotated[JobFilter, Query()]) -> Page[Job]:
    """Newest first. A job must pass every filter."""
    labels: dict[str, str] = {}
    for name, _, value in (label.partition("=") for label in filters.label):
        if labels.setdefault(name, value) != value:
            raise InputError(f"label: '{name}' is given two values, and a job has only one.")
    given = filters.model_dump(exclude={"label"})
    return await to_thread.run_sync(
        functools.partial(call.store.jobs.list, call.project, labels=labels, **given)
    )


@router.get("/{job_id}", openapi_extra=needs("read"))
async def get_job(
    call: TheCall,
    request: Request,
    job_id: str,
    wait: Annotated[
        float, Query(ge=0, allow_inf_nan=False, description=f"Seconds; at most {_MAX_WAIT_SECONDS} count.")
    ] = 0,
) -> Job:
    """The job, as soon as it has ended or the wait is over."""
    if not wait:
        return await to_thread.run_sync(call.store.jobs.get, call.project, job_id)
    return await wait_for_end(call, job_id, min(wait, _MAX_WAIT_SECONDS), request)


@router.post("/{job_id}/cancel", openapi_extra=needs("submit"))
def cancel_job(call: TheCall, job_id: str) -> Job:
    """A job that has ended stays as it is."""
    # On a full disk too, since a job must end before it can be deleted.
    call.store.adjust_reserve()
    job = call.store.jobs.cancel(call.project, job_id)
    call.audit("job.cancel", job_id)
    return job


@router.delete("/{job_id}", status_code=204, openapi_extra=needs("admin"))
def delete_job(call: TheCall, job_id: str) -> None:
    """Remove an ended job with its log and artifacts. Refused while a release keeps it."""
    with call.store.deleting(call.project):
        call.store.jobs.delete(call.project, job_id)
    call.audit("job.delete", job_id)


@router.get("/{job_id}/log", openapi_extra=needs("read"))
def get_job_log(
    call: TheCall,
    job_id: str,
    limit: Limit = 1000,
    cursor: Annotated[int, Query(ge=0, description="The id of the last event that you have.")] = 0,
) -> Page[Event]:
    """The job's events, oldest first."""
    events = call.store.jobs.events(call.project, job_id, after=cursor, limit=limit + 1)
    return Page[Event](items=events[:limit], next_cursor=str(events[-2].id) if events[limit:] else None)


@router.get("/{job_id}/events", openapi_extra=needs("read"), response_class=Response, responses=EVENT_STREAM)
def follow_job(
    call: TheCall, request: Request, job_id: str, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> Response:
    """The log as server-sent events, each an `Event` in JSON, until the job has ended."""
    ended = call.store.jobs.get(call.project, job_id).ended
    if ended and not call.store.jobs.events(call.project, job_id, after=last_event_id, limit=1):
        return Response(status_code=204)
    stream = event_stream(call, job_id, last_event_id, request)
    return EventSourceResponse(stream, headers={"X-Accel-Buffering": "no"})


@router.get("/{job_id}/diff", openapi_extra=needs("read"))
def diff_jobs(
    call: TheCall, job_id: str, against: Annotated[str, Query(description="The earlier job's id.")]
) -> Diff:
    """What changed from the earlier job to this one."""
    return compare(
        call.store.jobs.report(call.project, against), call.store.jobs.report(call.project, job_id)
    )


@router.get("/{job_id}/webhook", openapi_extra=needs("read"))
def get_webhook_delivery(call: TheCall, job_id: str) -> Delivery:
    """How the job's webhook has fared."""
    return call.store.jobs.delivery(call.project, job_id)
