"""What jobs and deletions must know of releases. `seamline.releases` makes and changes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from seamline.errors import ConflictError, InputError, InvalidOptionsError, NotFoundError, choices
from seamline.schema.release import split_reference
from seamline.store.tables import aliases, artifacts, jobs, releases


@dataclass(frozen=True)
class Baseline:
    """What `gates.no_regression_against` meant when the job was submitted."""

    job_id: str | None = None
    release: str | None = None
    """NAME@VERSION."""


def find_release(connection: sa.Connection, project: str, name: str, version_or_alias: str) -> sa.Row[Any]:
    c, named = releases.c, (aliases.c.project == project) & (aliases.c.name == name)
    aliased = sa.select(aliases.c.version).where(named, aliases.c.alias == version_or_alias)
    version = int(version_or_alias) if version_or_alias.isdecimal() else aliased.scalar_subquery()
    query = sa.select(releases).where(c.project == project, c.name == name, c.version == version)
    if (row := connection.execute(query).first()) is not None:
        return row
    latest = latest_version(connection, project, name)
    if version_or_alias.isdecimal():
        raise NotFoundError(f"'{name}' has no version {version}. Its latest is {latest}.")
    known = connection.scalars(sa.select(aliases.c.alias).where(named).order_by(aliases.c.alias))
    raise NotFoundError(f"'{name}' has no alias '{version_or_alias}'. {choices(version_or_alias, known)}")


def latest_version(connection: sa.Connection, project: str, name: str) -> int:
    c = releases.c
    latest = connection.scalar(sa.select(sa.func.max(c.version)).where(c.project == project, c.name == name))
    if latest is None:
        known = connection.scalars(sa.select(c.name).where(c.project == project).distinct().order_by(c.name))
        raise NotFoundError(f"There is no release named '{name}'. {choices(name, known)}")
    return int(latest)


def pin_baseline(connection: sa.Connection, project: str, given: str | None) -> Baseline:
    """The baseline's job cannot be deleted until the commit."""
    if given is None:
        return Baseline()
    baseline = Baseline(given)
    if "@" in given:
        try:
            row = find_release(connection, project, *split_reference(given))
        except (InputError, NotFoundError) as error:
            raise InvalidOptionsError(f"gates.no_regression_against: {error.detail}") from None
        baseline = Baseline(row.job_id, f"{row.name}@{row.version}")
    report = sa.exists().where(artifacts.c.job_id == jobs.c.id, artifacts.c.name == "report.json")
    query = sa.select(jobs.c.id).where(jobs.c.id == baseline.job_id, jobs.c.project == project, report)
    if connection.scalar(query.with_for_update(read=True)) is None:
        raise InvalidOptionsError(
            f"gates.no_regression_against: there is no job '{given[:80]}' with a report. "
            "Name an ended job's id, or a release as NAME@ALIAS."
        )
    return baseline


def refuse_if_released(connection: sa.Connection, project: str, noun: str, id: str) -> None:
    """For the deletion of a job, model or dataset, once its row is locked."""
    c = releases.c
    keeps = sa.or_(*(column == id for column in c if column.name.endswith(f"{noun}_id")))
    query = sa.select(c.name, c.version).where(c.project == project, keeps).order_by(c.name, c.version)
    if row := connection.execute(query.limit(1)).first():
        raise ConflictError(f"The release {row.name}@{row.version} keeps this {noun}. Delete it first.")
