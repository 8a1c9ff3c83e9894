"""What the commands that talk to a server share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from seamline.errors import InputError

if TYPE_CHECKING:
    from seamline.cli.progress import ProgressLine
    from seamline.client import Client

Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="SEAMLINE_SERVER",
        help="The server's address. Sign in with SEAMLINE_API_KEY, SEAMLINE_GITHUB_AUDIENCE, "
        "SEAMLINE_TOKEN_FILE or SEAMLINE_TOKEN_COMMAND.",
        rich_help_panel="Server",
    ),
]
RetrySeconds = Annotated[
    float | None,
    typer.Option(
        metavar="S",
        min=0,
        envvar="SEAMLINE_RETRY_SECONDS",
        help="How long to wait for a server that is away. Default: 10 at first, 300 once it has answered.",
        rich_help_panel="Server",
    ),
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="NAME=VALUE", help="Like commit=4f2a.", rich_help_panel="Server"),
]
AsJson = Annotated[bool, typer.Option("--json", metavar="", help="Print JSON.")]


@contextlib.contextmanager
def connect(server: str | None, retry_seconds: float | None) -> Iterator[tuple[Client, ProgressLine]]:
    from seamline.cli.progress import ProgressLine
    from seamline.client import Client

    with (
        ProgressLine() as line,
        Client(server, retry_seconds=retry_seconds, on_retry=line.note, on_transfer=line.transfer) as client,
    ):
        yield client, line


def parse_labels(entries: Iterable[str] | None) -> dict[str, str]:
    labels = {}
    for entry in entries or ():
        name, equals, labels[name] = entry.partition("=")
        if not name or not equals:
            raise InputError(f"--label cannot read '{entry}'. Write it like commit=4f2a.")
    return labels
