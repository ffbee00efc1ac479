"""A command imports only what it needs."""

import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from loopwright.cli import main

HELP = """
import sys
from loopwright.cli import main
main(["run", "--help"], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""


def test_a_command_loads_neither_the_others_nor_the_recorder():
    done = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True, check=True)
    unused = "cli.commands.evaluate", "datasets.results", "graph", "core.journal.recorder"
    assert "--parameters" in done.stdout
    assert not {f"loopwright.{name}" for name in unused} & set(done.stderr.split())


@pytest.mark.skipif(not hasattr(click, "NoSuchCommand"), reason="this click suggests no names")
def test_a_misspelt_command_is_told_the_nearest():
    assert "'resume'" in CliRunner().invoke(main, ["resumee"]).output
