import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cycles import findings
from tests.support.provider import Provider

SCRIPT = Path(__file__).parents[2] / "examples" / "refine.py"


def refine(*arguments):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_API_KEY")}
    command = [sys.executable, "-W", "error::UserWarning", SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    ("text", "tight"),
    [
        ("Basically, the the café is very good!!", "The café is good!"),
        ("In order to win, we try, really.", "To win, we try."),
        ("Nothing to cut. \x1b[2J", r"Nothing to cut. \x1b[2J"),
    ],
)
def test_it_tightens_any_text_with_no_model(text, tight):
    printed = refine(text).stdout
    assert f"result: {tight}\n" in printed
    assert "the observer's verdict was done" in printed


def test_a_model_is_sent_the_checkers_notes(monkeypatch, capsys):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with Provider(["It is very good.", "It is good.", findings(True)]) as provider:
        words = ["Really very good.", "--model", "openai/own", "--api-base", provider.url]
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *words])
        runpy.run_path(str(SCRIPT))["main"]()  # here, since a new process would import litellm
    printed = capsys.readouterr().out
    assert "feedback: Cut filler words (very)." in printed
    assert "result: It is good.\n" in printed
    assert "3 requests" in printed  # the critic sees only the draft that the checker passed
    assert "Cut filler words (very)." in str(provider.requests[1])


def test_an_empty_text_is_refused():
    assert "the text is empty" in refine(" ").stderr
