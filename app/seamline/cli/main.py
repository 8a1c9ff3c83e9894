"""The `seamline` command. Commands import what they need when they run, so that it starts quickly."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from seamline import errors
from seamline.cli import bundles, jobs, optimize, service
from seamline.cli.ranges import flags_for
from seamline.report.wording import printable

# Any other error is status 1.
_EXIT_STATUSES = {
    errors.InputError: 2,
    errors.NotFoundError: 2,
    errors.ConflictError: 2,
    errors.UnauthenticatedError: 2,
    errors.ForbiddenError: 2,
    errors.UnreachableError: 3,
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"seamline {version('seamline')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile what TensorRT can take of an ONNX model, and leave the rest to ONNX Runtime.

    Exit status: 0 done, 1 the job or a gate failed, 2 wrong usage or input, 3 server unreachable.
    """


def create_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for commands in (optimize, jobs, bundles, service):
        commands.register(app)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's names may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        create_app()(prog_name="seamline")
    except errors.SeamlineError as error:
        detail = "\n".join(printable(line) for line in error.detail.split("\n"))
        typer.echo(f"error ({error.code}): {detail}", err=True)
        if isinstance(error, errors.MissingRangeError) and (flags := flags_for(error.detail)):
            typer.echo(printable(f"On the command line, with your own sizes: {flags}"), err=True)
        sys.exit(next((status for kind, status in _EXIT_STATUSES.items() if isinstance(error, kind)), 1))
