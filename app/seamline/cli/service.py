"""The operator's commands: serve, worker, migrate and keys."""

from __future__ import annotations

import getpass
import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seamline.cli import streams
from seamline.collector import starting_up
from seamline.errors import InputError, NotFoundError

if TYPE_CHECKING:
    from seamline.store import Store

_PANEL = "Running the service"
_DAY = 86_400

DataDir = Annotated[
    Path | None, typer.Option(help="Holds the database and the files.", show_default="seamline-data")
]


class Role(StrEnum):
    READ = "read"
    SUBMIT = "submit"
    ADMIN = "admin"


def register(app: typer.Typer) -> None:
    for command in (serve, worker, migrate):
        app.command(rich_help_panel=_PANEL)(command)
    keys = typer.Typer(help="Make, list and revoke API keys.", no_args_is_help=True)
    keys.command("create")(create_key)
    keys.command("list")(list_keys)
    keys.command("revoke")(revoke_key)
    app.add_typer(keys, name="keys", rich_help_panel=_PANEL)


def serve(
    host: Annotated[
        str | None, typer.Option(help="Any but loopback needs authentication.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, show_default="8000")] = None,
    data_dir: DataDir = None,
    workers: Annotated[
        int | None, typer.Option(min=0, max=64, help="Beside the API; 0 is the API alone.", show_default="1")
    ] = None,
) -> None:
    """Run the API, its console and a worker."""
    with starting_up():
        from seamline.api import server
        from seamline.api.settings import ApiSettings

    server.serve(ApiSettings.read(host=host, port=port, data_dir=data_dir, workers=workers))


def worker(data_dir: DataDir = None) -> None:
    """Run one more worker."""
    with starting_up():
        from seamline.api import process
        from seamline.api.settings import ApiSettings

    process.work(ApiSettings.read(data_dir=data_dir))


def migrate(data_dir: DataDir = None) -> None:
    """Bring the database's tables up to this release."""
    _open_store(data_dir, auto_migrate=True).close()
    streams.out("The tables are up to date.")


def create_key(
    project: Annotated[str, typer.Option(help="All that the key can see.")] = "default",
    role: Annotated[Role, typer.Option(case_sensitive=False)] = Role.SUBMIT,
    name: Annotated[str, typer.Option(help="A reminder of who has it.")] = "",
    days: Annotated[float | None, typer.Option(help="Until it expires.", show_default="never")] = None,
    data_dir: DataDir = None,
) -> None:
    """Print a new key. From the first key on, the service answers no request without one."""
    if days is not None and not 0 < days <= 36_500:
        raise InputError("--days must be above 0 and at most 36500. Leave it out for a key that lasts.")
    with _open_store(data_dir) as store:
        key, secret = store.keys.create(project, role.value, name=name, seconds=days and days * _DAY)
        store.audit.record(key.project, _operator(), "key.create", key.id)
    streams.err(f"Made {key.id}: role {key.role} in project {key.project}. It is shown only once.")
    streams.out(secret)


def list_keys(
    project: Annotated[str | None, typer.Option(show_default="all")] = None, data_dir: DataDir = None
) -> None:
    """List the keys, without their secrets."""
    from seamline.cli.terminal import show_table

    with _open_store(data_dir) as store:
        keys = store.keys.list(project)
    rows = []
    for key in keys:
        dates = (f"{key.created_at:%F}", f"{key.expires_at:%F}" if key.expires_at else "never")
        rows.append((key.id, key.project, key.role, key.state, *dates, key.name))
    show_table(("ID", "PROJECT", "ROLE", "STATE", "CREATED", "EXPIRES", "NAME"), rows)


def revoke_key(
    key: Annotated[str, typer.Argument(help="Its id, or the key itself.")], data_dir: DataDir = None
) -> None:
    """Revoke a key, with effect from the next request."""
    with _open_store(data_dir) as store:
        try:
            revoked = store.keys.revoke(key.strip())
        except NotFoundError as error:
            raise InputError(error.detail) from None
        store.audit.record(revoked.project, _operator(), "key.revoke", revoked.id)
    streams.out(f"Revoked {revoked.id}.")


def _open_store(data_dir: Path | None, auto_migrate: bool | None = None) -> Store:
    with starting_up():
        from seamline.store import ServiceSettings, Store

    return Store.open(ServiceSettings.read(data_dir=data_dir, auto_migrate=auto_migrate))


def _operator() -> str:
    try:
        return f"cli:{getpass.getuser()}"
    except (KeyError, OSError):
        return f"cli:{os.getuid()}"
