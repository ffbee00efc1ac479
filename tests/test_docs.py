"""Every Python sample in the README and the docs runs, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

from tests.support.samples import BLOCK, HEADING, anchor, needs, run_samples

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name(page):
    return page.relative_to(ROOT).as_posix()


def pages():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if BLOCK.search(text):
            yield pytest.param(page, id=name(page), marks=needs(text))


@pytest.mark.parametrize("page", list(pages()))
def test_samples_run(page, tmp_path, monkeypatch, capsys, plain_pytest):
    monkeypatch.chdir(tmp_path)
    errors = run_samples(str(page), page.read_text(encoding="utf-8"), monkeypatch, capsys)
    for error in errors.values():
        raise error


def anchors(page):
    return set(map(anchor, HEADING.findall(page.read_text(encoding="utf-8"))))


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(
            r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL
        )
        for file, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (section and section not in anchors(target)):
                broken.append(f"{name(page)}: {file}#{section}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [name(page) for page in PAGES[1:] if f"({name(page)})" not in readme] == []
