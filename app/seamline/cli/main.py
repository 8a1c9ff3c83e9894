"""The `seamline` command. Commands import what they need when they run, so that it starts quickly."""

from __future__ import annotations

import contextlib
import io
import sys
import traceback
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from seamline import errors
from seamline.cli import bundles, cache, jobs, optimize, releases, service, streams
from seamline.cli.ranges import flags_for
from seamline.distributions import explaining_missing_packages, installed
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


@contextlib.contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """Typer prints these itself, and they quote arguments. Their class differs between its releases."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "message") and type(error).__name__ != "NoArgsIsHelpError":
            error.message = printable(str(error.message))
        raise


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _printable_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


def _print_version(wanted: bool) -> None:
    if wanted:
        for name, version in installed().items():
            streams.out(f"{name} {version}")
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
        cls=_Commands,
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for commands in (optimize, jobs, releases, bundles, cache, service):
        commands.register(app)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's names may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    streams.take_logs()
    try:
        with explaining_missing_packages():
            create_app()(prog_name="seamline")
    except errors.SeamlineError as error:
        # Only this error is a list. In any other, a line break is part of a name.
        write = streams.err_lines if isinstance(error, errors.NotFullyCompiledError) else streams.err
        write(f"error ({error.code}): {error.detail}")
        if flags := flags_for(error.example or {}):
            streams.err(f"On the command line, with your own sizes: {flags}")
        sys.exit(next((status for kind, status in _EXIT_STATUSES.items() if isinstance(error, kind)), 1))
    except Exception:
        streams.err_lines(traceback.format_exc())
        sys.exit(1)
