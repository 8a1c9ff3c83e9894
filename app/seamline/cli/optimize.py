"""`seamline optimize` and `seamline plan`."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seamline.cli import streams
from seamline.cli.flags import Flags, with_flags
from seamline.cli.refusals import CommandWithOutput, recording_refusal
from seamline.cli.remote import AsJson, Labels, RetrySeconds, Server, connect, parse_labels
from seamline.distributions import explaining_missing_packages
from seamline.errors import InputError, ReportedError

if TYPE_CHECKING:
    from seamline.schema.options import Options
    from seamline.schema.report import Report

Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="DIR", help="Where to write the artifacts.")
]


def register(app: typer.Typer) -> None:
    for name, text in {
        "optimize": "Compile a model, in this process or on a server.",
        "plan": "Show how a model would be cut, without building it.",
    }.items():
        app.command(name, help=text, cls=CommandWithOutput)(with_flags(run_job))


def run_job(
    context: typer.Context,
    flags: Flags,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="An .onnx file, its folder, or an archive; or hf://OWNER/REPO/PATH or s3://BUCKET/KEY.",
        ),
    ],
    output: Output = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Real inputs: a file, or a folder or archive of them.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Samples to calibrate on, where not --samples.")
    ] = None,
    as_json: AsJson = False,
    server: Server = None,
    labels: Labels = None,
    priority: Annotated[
        int, typer.Option(metavar="N", help="Higher starts first.", rich_help_panel="Server")
    ] = 0,
    retry_seconds: RetrySeconds = None,
) -> None:
    # A CI system stops a job with SIGTERM. That, too, must cancel the work and clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with recording_refusal(context):
        if model.lower().startswith("hf://"):
            streams.take_hugging_face_logs()
        options = _options(Path(model), flags, is_plan=context.info_name == "plan")
        if output is None and options.kind != "plan":
            raise InputError("Say where to write the artifacts, like this: -o out")
        if server is not None and not server.strip():
            raise InputError("--server is empty. Give an address, or leave it out to run the job here.")
        job_labels = parse_labels(labels)

    def here() -> Report:
        with recording_refusal(context), explaining_missing_packages():
            from seamline.cli.progress import ProgressLine
            from seamline.local import library

        with ProgressLine() as line:
            if output is None or options.kind == "plan":
                return library.plan(
                    model,
                    output,
                    options,
                    samples=samples,
                    calibration=calibration,
                    labels=job_labels,
                    on_progress=line.progress,
                )
            return library.optimize(
                model,
                output,
                options,
                samples=samples,
                calibration=calibration,
                labels=job_labels,
                on_progress=line.progress,
            )

    def on_server() -> Report:
        with contextlib.ExitStack() as stack:
            with recording_refusal(context):
                client, line = stack.enter_context(connect(server, retry_seconds))
            return client.optimize(
                model,
                output,
                options,
                samples=samples,
                calibration=calibration,
                labels=job_labels,
                priority=priority,
                on_submit=lambda job: line.note(f"Job {job.id}"),
                on_event=line.event,
            )

    conclude(on_server if server else here, output, as_json)


def conclude(job: Callable[[], Report], output: Path | None, as_json: bool) -> None:
    """Run the job and print its report, which a failed gate or verification has too."""
    failure = None
    try:
        report = job()
    except KeyboardInterrupt as interrupt:
        streams.err(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]))
        raise
    except ReportedError as error:
        if error.report is None:
            raise
        report, failure = error.report, error
    if as_json:
        streams.out_json(report.model_dump_json(indent=1))
    else:
        from seamline.cli.display import show_report
        from seamline.cli.terminal import show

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
        streams.err(f"Using the options in {path}")
    options = combine(read_options(path) if path else {}, flags)
    return options.model_copy(update={"kind": "plan"}) if is_plan else options
