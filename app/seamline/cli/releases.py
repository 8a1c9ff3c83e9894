"""`seamline releases`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from seamline.cli import streams
from seamline.cli.remote import AsJson, RetrySeconds, Server, connect
from seamline.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from seamline.schema.release import AliasMove

Reference = Annotated[str, typer.Argument(metavar="RELEASE", help="NAME@VERSION or NAME@ALIAS.")]
Alias = Annotated[str, typer.Argument(metavar="NAME@ALIAS", help="Like search-encoder@production.")]
Limit = Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="The most rows to list.")]
ExpectedVersion = Annotated[
    int | None, typer.Option(min=1, metavar="VERSION", help="Refuse unless the alias points to this.")
]


def register(app: typer.Typer) -> None:
    releases = typer.Typer(help="Release, promote, roll back and download models.", no_args_is_help=True)
    releases.command()(create)
    releases.command("list")(list_releases)
    for command in (show, provenance, download, promote, rollback, history, delete, delete_alias, webhook):
        releases.command()(command)
    app.add_typer(releases, name="releases")


def create(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Like search-encoder.")],
    job: Annotated[str, typer.Argument(metavar="JOB", help="A job's id, or the folder of its artifacts.")],
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="The same key and job give the same version again.")
    ] = None,
    as_json: AsJson = False,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """Make the name's next version from a compile that succeeded, and print NAME@VERSION."""
    job_id = _job_id(job)
    with connect(server, retry_seconds) as (client, _):
        release = client.releases.create(name, job_id, idempotency_key=idempotency_key)
    if as_json:
        _print_json(release)
    else:
        streams.out(release.reference)


def list_releases(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="List this name's versions.")] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """List the names with their aliases, or one name's versions."""
    from seamline.cli.release_display import show_names, show_versions

    with connect(server, retry_seconds) as (client, _):
        names = list(itertools.islice(client.releases.names(), limit)) if name is None else []
        versions = [] if name is None else list(itertools.islice(client.releases.versions(name), limit))
    if as_json:
        _print_json(names or versions)
    elif name is None:
        show_names(names)
    else:
        show_versions(versions)


def show(
    release: Reference, as_json: AsJson = False, server: Server = None, retry_seconds: RetrySeconds = None
) -> None:
    """Show a release and its artifacts."""
    from seamline.cli.release_display import show_release

    with connect(server, retry_seconds) as (client, _):
        found = client.releases.get(release)
    (_print_json if as_json else show_release)(found)


def provenance(release: Reference, server: Server = None, retry_seconds: RetrySeconds = None) -> None:
    """Print, as JSON, what a release was made from, and the hashes of its artifacts."""
    with connect(server, retry_seconds) as (client, _):
        found = client.releases.provenance(release)
    _print_json(found)


def download(
    release: Reference,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write them.")],
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Default: all, and provenance.json.")
    ] = None,
    as_json: AsJson = False,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """Download a release's artifacts, and print NAME@VERSION."""
    with connect(server, retry_seconds) as (client, _):
        found = client.releases.download(release, output, files or None)
    if as_json:
        _print_json(found)
    else:
        streams.out(found.reference)


def promote(
    release: Reference,
    alias: Annotated[str, typer.Argument(metavar="ALIAS", help="Like production.")],
    expect: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION",
            help="Refuse unless the alias points to this: a number, 'baseline' for the version that the "
            "release was gated against, or 'none' if the alias is new.",
        ),
    ] = None,
    as_json: AsJson = False,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """Point an alias to a release."""
    expected = _expected(expect)
    with connect(server, retry_seconds) as (client, _):
        move = client.releases.promote(release, alias, expect=expected)
    _print_move(move, as_json)


def rollback(
    alias: Alias,
    expect: ExpectedVersion = None,
    as_json: AsJson = False,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """Undo an alias's latest move. Each further rollback goes further back."""
    with connect(server, retry_seconds) as (client, _):
        move = client.releases.roll_back(alias, expect=expect)
    _print_move(move, as_json)


def history(
    alias: Alias,
    limit: Limit = 50,
    as_json: AsJson = False,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """List an alias's moves, newest first."""
    from seamline.cli.release_display import show_moves

    with connect(server, retry_seconds) as (client, _):
        moves = list(itertools.islice(client.releases.history(alias), limit))
    (_print_json if as_json else show_moves)(moves)


def delete(
    release: Annotated[str, typer.Argument(metavar="NAME@VERSION", help="No alias may point to it.")],
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """Delete a version. Its job, model and samples are then subject to retention again."""
    with connect(server, retry_seconds) as (client, _):
        client.releases.delete(release)
    streams.out(f"{release} is deleted.")


def delete_alias(
    alias: Alias, expect: ExpectedVersion = None, server: Server = None, retry_seconds: RetrySeconds = None
) -> None:
    """Delete an alias. Its history stays, and a rollback brings it back."""
    with connect(server, retry_seconds) as (client, _):
        client.releases.delete_alias(alias, expect=expect)
    streams.out(f"{alias} is deleted.")


def webhook(
    url: Annotated[
        str | None,
        typer.Argument(metavar="[URL]", help="Set it. Its secret is read from SEAMLINE_WEBHOOK_SECRET."),
    ] = None,
    remove: Annotated[bool, typer.Option("--delete", help="Post no further moves.")] = False,
    server: Server = None,
    retry_seconds: RetrySeconds = None,
) -> None:
    """Show, set or delete the URL to which each move of the project's aliases is posted."""
    if remove and url is not None:
        raise InputError("Give a URL or --delete, not both.")
    with connect(server, retry_seconds) as (client, _):
        if remove:
            client.releases.delete_webhook()
            text = "The project has no webhook now."
        elif url is None:
            text = client.releases.webhook().url
        else:
            text = client.releases.set_webhook(url, os.environ.get("SEAMLINE_WEBHOOK_SECRET") or None).url
    streams.out(text)


def _job_id(given: str) -> str:
    from seamline.report.reading import read_report

    if not given.strip():
        raise InputError("JOB is empty. Give a job's id, or the folder of its artifacts.")
    if given.startswith("job_") and not Path(given).exists():
        return given
    if (job_id := read_report(Path(given)).job_id) is None:
        raise InputError(f"The report in {given} names no job. Only a job on a server can be released.")
    return job_id


def _expected(text: str | None) -> int | Literal["none", "baseline"] | None:
    match text:
        case None | "none" | "baseline":
            return text
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise InputError(f"--expect cannot read '{text}'. Give a version's number, 'baseline' or 'none'.")
    return int(text)


def _print_move(move: AliasMove, as_json: bool) -> None:
    if as_json:
        _print_json(move)
        return
    before = f" It pointed to {move.previous_version} before." if move.previous_version else ""
    streams.out(f"{move.name}@{move.alias} points to version {move.version}.{before}")


def _print_json(document: BaseModel | Sequence[BaseModel]) -> None:
    if isinstance(document, Sequence):
        streams.out_json(f"[{','.join(each.model_dump_json(indent=1) for each in document)}]")
    else:
        streams.out_json(document.model_dump_json(indent=1))
