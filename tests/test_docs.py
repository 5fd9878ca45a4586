"""Every link in the manual, and every page of it that the source names, leads somewhere."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FENCED_CODE = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")
PAGE_NAME = re.compile(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?")


def tracked_files():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    return [ROOT / name for name in names.split("\0") if (ROOT / name).is_file()]


def prose(page):
    return FENCED_CODE.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = HEADING.findall(prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, folder, page=None):
    """Whether `link` leads somewhere from `folder`. A bare anchor is looked for in `page`."""
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_exists():
    pages = [file for file in tracked_files() if file.suffix == ".md"]
    links = [(page, link) for page in pages for link in RELATIVE_LINK.findall(prose(page))]
    assert links
    broken = [f"{page}: {link}" for page, link in links if not exists(link, page.parent, page)]
    assert broken == []


def test_every_page_that_the_source_names_exists():
    texts = {file: file.read_text(errors="replace") for file in tracked_files()}
    names = [(file, name) for file, text in texts.items() for name in PAGE_NAME.findall(text)]
    assert names
    assert [f"{file}: {name}" for file, name in names if not exists(name, ROOT)] == []
