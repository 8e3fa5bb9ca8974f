"""Every link, anchor and path that the manual names exists, and so does every page that the source names."""

import re
from pathlib import Path

import pytest

import gptcli
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "data" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in link]


def resolves(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


def test_a_missing_file_or_heading_does_not_resolve():
    page = Path("page.md")
    page.write_text(
        "# The `--top-k` flag\n[a](#the---top-k-flag) [b](#gone) [c](gone.md) [d](page.md#gone)\n"
    )
    assert [resolves(link, page) for link in links(page)] == [True, False, False, False]


@each_page
def test_links_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


@each_page
def test_named_scripts_and_source_files_exist(page):
    pattern = r"(?<![\w/.-])(?:scripts|gptcli|tests|configs|\.ci)/[\w/.*-]*[\w/*]"
    text = page.read_text(encoding="utf-8")
    created = re.findall(r"(?m)^```python\n# (\S+)$", text)  # files that a guide has its reader write
    paths = [path for path in re.findall(pattern, text) if path not in created]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert {ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")} - linked == set()


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"(?m)^## (.+)$", prose_of(ROOT / "CHANGELOG.md"))[0] == gptcli.__version__


def test_pages_named_in_the_source_exist():
    suffixes = {".py", ".sh", ".yaml", ".cpp", ".h"}
    files = [file for folder in ("gptcli", "scripts", "configs") for file in (ROOT / folder).rglob("*")]
    sources = [file.read_text(encoding="utf-8") for file in files if file.suffix in suffixes]
    named = set(re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", "\n".join(sources)))
    assert named
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []
