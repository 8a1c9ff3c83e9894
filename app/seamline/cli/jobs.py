"""`seamline jobs` and `seamline diff`."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from seamline.cli import streams
from seamline.cli.optimize import Output, conclude
from seamline.cli.refusals import CommandWithOutput, recording_refusal
from seamline.cli.remote import AsJson, Labels, RetrySeconds, Server, connect, parse_labels
from seamline.errors import InputError

if TYPE_CHECKING:
    from seamline.schema.report import Report

JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
_SIDE = "A job's id, a release as NAME@ALIAS or NAME@VERSION, a report.json, or the folder that holds one."


def register(app: typer.Typer) -> None:
    jobs = typer.Typer(help="List, show, follow and cancel a server's jobs.", no_args_is_help=True)
    jobs.command("list")(list_jobs)
    jobs.command()(show)
    jobs.command(cls=CommandWithOutput)(follow)
    jobs.command()(cancel)
    app.add_typer(jobs, name="jobs")
    app.command()(diff)


def list_jobs(
    state: Annotated[
        Literal["queued", "running", "succeeded", "failed", "cancelled"] | None,
        typer.Option(case_sensitive=False, help="Only jobs in this state."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="The most jobs to list.")] = 20,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only their ids.")] = False,
    as_json: AsJson = False,
    labels: Labels = None,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """List jobs, newest first."""
    from seamline.cli.display import show_jobs

    with connect(server, retry_seconds) as (client, _):
        jobs = list(itertools.islice(client.jobs(state=state, labels=parse_labels(labels)), limit))
    if as_json:
        streams.out_json(f"[{','.join(job.model_dump_json(indent=1) for job in jobs)}]")
    elif quiet:
        for job in jobs:
            streams.out(job.id)
    else:
        show_jobs(jobs)


def show(
    job_id: JobId, as_json: AsJson = False, server: Server = None, retry_seconds: RetrySeconds = None
) -> None:
    """Show a job, and its report if it has one."""
    from seamline.cli.display import show_job, show_report

    with connect(server, retry_seconds) as (client, _):
        job = client.job(job_id)
        report = client.report(job_id) if job.summary and not as_json else None
    if as_json:
        streams.out_json(job.model_dump_json(indent=1))
        return
    show_job(job)
    if report:
        show_report(report)


def follow(
    context: typer.Context,
    job_id: JobId,
    output: Output = None,
    as_json: AsJson = False,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """Wait for a job, and end as `optimize` does. Ctrl-C leaves the job running."""

    def wait() -> Report:
        with contextlib.ExitStack() as stack:
            with recording_refusal(context):
                client, line = stack.enter_context(connect(server, retry_seconds))
            return client.result(job_id, output, on_event=line.event)

    conclude(wait, output, as_json)


def cancel(job_id: JobId, server: Server = None, retry_seconds: RetrySeconds = None) -> None:
    """Cancel a job. One that has ended stays as it is."""
    with connect(server, retry_seconds) as (client, _):
        job = client.cancel(job_id)
    streams.out(
        f"Job {job.id} " + ("is cancelled." if job.state == "cancelled" else f"had already {job.state}.")
    )


def diff(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help=_SIDE)],
    after: Annotated[str, typer.Argument(metavar="AFTER", help=_SIDE)],
    as_json: AsJson = False,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """Compare two jobs: inputs, outputs, ranges, targets, figures, and nodes that moved."""
    from seamline.cli.display import show_diff
    from seamline.report.diff import compare
    from seamline.report.reading import read_report

    def report_of(side: str) -> Report:
        if Path(side).exists():
            return read_report(Path(side))
        if not side.startswith("job_") and "@" not in side:
            raise InputError(f"'{side}' is no job's id, release or file. {_SIDE}")
        with connect(server, retry_seconds) as (client, _):
            return client.releases.report(side) if "@" in side else client.report(side)

    changes = compare(report_of(before), report_of(after))
    if as_json:
        streams.out_json(changes.model_dump_json(indent=1))
    else:
        show_diff(changes)
