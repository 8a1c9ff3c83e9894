"""The manual's links and lists stay true."""

import re
from pathlib import Path

import pytest

from seamline import errors

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / (path or page.name)).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    linked = {target for target, _ in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def test_every_error_code_is_listed_once_with_the_class_that_carries_it():
    codes = {kind.code for kind in vars(errors).values() if isinstance(kind, type) and hasattr(kind, "code")}
    listed = re.findall(r"^\| `(\w+)` \| `(\w+)` \|", prose(ROOT / "docs" / "errors.md"), flags=re.MULTILINE)
    assert sorted(listed) == sorted((code, type(errors.error_from(code, "")).__name__) for code in codes)
