"""`seamline optimize` and `seamline plan`."""

from __future__ import annotations

import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seamline.cli.flags import Flags, with_flags
from seamline.cli.remote import AsJson, Labels, RetrySeconds, Server, connect, parse_labels
from seamline.errors import InputError, ReportedError
from seamline.report.wording import printable

if TYPE_CHECKING:
    from seamline.schema.options import Options
    from seamline.schema.report import Report

Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="DIR", help="Where to write the artifacts.")
]


def register(app: typer.Typer) -> None:
    app.command("optimize", help="Compile a model, in this process or on a server.")(with_flags(run_job))
    app.command("plan", help="Show how a model would be cut, without building it.")(with_flags(run_job))


def run_job(
    context: typer.Context,
    flags: Flags,
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file, its folder, or an archive.")],
    output: Output = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Real inputs: a file, or a folder or archive of them.")
    ] = None,
    as_json: AsJson = False,
    server: Server = None,
    labels: Labels = None,
    priority: Annotated[
        int, typer.Option(metavar="N", help="Higher starts first.", rich_help_panel="Server")
    ] = 0,
    retry_seconds: RetrySeconds = None,
) -> None:
    options = _options(model, flags, is_plan=context.info_name == "plan")
    if output is None and options.kind != "plan":
        raise InputError("Say where to write the artifacts, like this: -o out")
    if server is not None and not server.strip():
        raise InputError("--server is empty. Give an address, or leave it out to run the job here.")
    job_labels = parse_labels(labels)
    # A CI system stops a job with SIGTERM. That, too, must cancel the work and clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def on_server() -> Report:
        with connect(server, retry_seconds) as (client, line):
            return client.optimize(
                model,
                output,
                options,
                samples=samples,
                labels=job_labels,
                priority=priority,
                on_submit=lambda job: line.note(f"Job {job.id}"),
                on_event=line.event,
            )

    conclude(on_server if server else lambda: _here(model, output, options, samples), output, as_json)


def conclude(job: Callable[[], Report], output: Path | None, as_json: bool) -> None:
    """Run the job and print its report, which a failed gate or verification has too."""
    from seamline.cli.display import show_report
    from seamline.cli.terminal import show

    failure = None
    try:
        report = job()
    except KeyboardInterrupt as interrupt:
        typer.echo(printable(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())])), err=True)
        raise
    except ReportedError as error:
        if error.report is None:
            raise
        report, failure = error.report, error
    if as_json:
        typer.echo(report.model_dump_json(indent=1))
    else:
        show_report(report)
        if output is not None:
            show()
            show(f"The artifacts are in {output}. For the whole report, open {output / 'report.html'}")
    if failure:
        raise failure


def _options(model: Path, flags: Flags, *, is_plan: bool) -> Options:
    from seamline.cli.options import combine
    from seamline.cli.options_file import beside, read_options

    path = flags.options or beside(model)
    if path and not flags.options:
        typer.echo(printable(f"Using the options in {path}"), err=True)
    options = combine(read_options(path) if path else {}, flags)
    return options.model_copy(update={"kind": "plan"}) if is_plan else options


def _here(model: Path, output: Path | None, options: Options, samples: Path | None) -> Report:
    from seamline.cli.progress import ProgressLine
    from seamline.pipeline import library

    with ProgressLine() as line:
        if output is None or options.kind == "plan":
            return library.plan(model, output, options, samples=samples, on_progress=line.progress)
        return library.optimize(model, output, options, samples=samples, on_progress=line.progress)
