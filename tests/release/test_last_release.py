"""The first promise: the last release's docs samples and examples run on today's source.

An upgrade step in the changelog may exempt a section's samples or an example, by naming it in a
comment: <!-- breaks: docs/guides/cycles.md#without-an-observer examples/refine.py -->
"""

import io
import os
import re
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

import pytest

from tests.support.samples import BLOCK, needs, run_samples

RELEASE = "3f5cd3d"
ROOT = Path(__file__).parents[2]
# The release's own tests of its examples, which run each one as its user would.
EXAMPLE_TESTS = [
    "tests/examples",
    "tests/llm/test_examples.py",
    "tests/graph/test_research_example.py",
]


@cache
def archive():
    done = subprocess.run(["git", "archive", RELEASE, ":!src"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, f"This needs commit {RELEASE}. Try: git fetch --unshallow"
    return done.stdout


def pages():
    if not (ROOT / ".git").exists():  # an unpacked source archive has no history
        return
    with tarfile.open(fileobj=io.BytesIO(archive())) as files:
        for file in files:
            if re.fullmatch(r"README\.md|docs/.*\.md", file.name):
                text = files.extractfile(file).read().decode()
                if BLOCK.search(text):
                    marks = needs(text) or [pytest.mark.release]
                    yield pytest.param(file.name, text, id=file.name, marks=marks)


def exempt():
    newest = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").split("\n## ")[1]
    return " ".join(re.findall(r"<!-- breaks: (.*?) -->", newest, re.DOTALL)).split()


@pytest.mark.parametrize(("page", "text"), list(pages()))
def test_its_samples_run(page, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    errors = run_samples(page, text, monkeypatch, capsys)
    expected = {name.partition("#")[2] for name in exempt() if name.startswith(f"{page}#")}
    for section in errors.keys() - expected:
        errors[section].add_note(f"in {page}#{section} of the last release")
        raise errors[section]
    assert errors.keys() == expected, "the changelog exempts a sample that runs"


@pytest.mark.release
def test_its_examples_run(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(archive())) as files:
        files.extractall(tmp_path, filter="data")
    ignored = [f"--ignore=tests/examples/test_{Path(name).name}" for name in exempt()]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not trio", *ignored, *EXAMPLE_TESTS]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
