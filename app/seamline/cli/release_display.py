"""Releases and the moves of aliases as short tables."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from seamline.cli.terminal import Cell, show, show_table, toned
from seamline.report import wording
from seamline.schema.release import AliasMove, LeastAccuracy, Release, ReleaseName

_FIGURES = ("Precision", "Bundle", "Work", "Accuracy", "Against baseline")


def show_names(names: Sequence[ReleaseName]) -> None:
    rows = [
        (
            each.name,
            f"{each.versions:,}",
            str(each.latest_version),
            _time(each.released_at),
            " ".join(f"{alias}={version}" for alias, version in each.aliases.items()),
        )
        for each in names
    ]
    show_table(("Name", "Versions", "Latest", "Released", "Aliases"), rows)


def show_versions(releases: Sequence[Release]) -> None:
    rows: list[tuple[Cell, ...]] = [
        (
            str(each.version),
            toned(" ".join(each.aliases), "good"),
            _time(each.created_at),
            *_figures(each),
            _labels(each),
        )
        for each in releases
    ]
    show_table(("Version", "Aliases", "Released", *_FIGURES, "Labels"), rows)


def show_release(release: Release) -> None:
    rows = {
        "Release": release.reference,
        "Aliases": " ".join(release.aliases),
        "Released": f"{_time(release.created_at)} by {release.created_by}",
        "Job": release.job_id,
        "Labels": _labels(release),
        "Model": release.model_name or release.model_id,
        "Verification": release.figures.verification,
        "Baseline": release.baseline,
        **dict(zip(_FIGURES, _figures(release), strict=True)),
    }
    show_table(("", ""), [(label, value) for label, value in rows.items() if value and value != "-"])
    show()
    files = [(each.name, wording.size(each.size), each.sha256) for each in release.artifacts]
    show_table(("Artifact", "Size", "SHA-256"), files)


def show_moves(moves: Sequence[AliasMove]) -> None:
    rows = [
        (
            _time(move.moved_at),
            move.action,
            str(move.previous_version or "-"),
            str(move.version or "-"),
            move.moved_by,
            move.webhook.state if move.webhook else "-",
        )
        for move in moves
    ]
    show_table(("When", "Action", "From", "To", "By", "Webhook"), rows)


def _figures(release: Release) -> tuple[str, ...]:
    figures = release.figures
    return (
        figures.precision,
        "-" if figures.bundle_bytes is None else wording.size(figures.bundle_bytes),
        wording.percent(figures.flop_share),
        _accuracy(release.accuracy),
        _accuracy(release.baseline_accuracy or LeastAccuracy()),
    )


def _accuracy(least: LeastAccuracy) -> str:
    if least.cosine is not None:
        return f"cosine {least.cosine:.6g}"
    return "-" if least.top1_agreement is None else f"agreement {least.top1_agreement:.1%}"


def _labels(release: Release) -> str:
    return " ".join(f"{name}={value}" for name, value in release.labels.items())


def _time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"
