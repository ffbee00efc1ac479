"""`loopwright serve --may-answer` and `--workspace`."""

import asyncio
import sys

import pytest
from click.testing import CliRunner

from loopwright.cli import main
from loopwright.cli.listening import Site
from tests.support.serving import Chat

APP = """
from loopwright import ask, current_call


def where(message):
    return current_call().workspace.name


async def refund(order: str) -> str:
    return "Paid." if await ask(f"Refund {order}?", bool) else "Refused."


def nobody(question):
    return False


async def later(question):
    return False
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "refunds.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("LOOPWRIGHT_STORE", raising=False)
    words = ["serve", "refunds.py:refund", "--port", "0", "--may-answer"]
    return lambda rule: CliRunner().invoke(main, [*words, rule], catch_exceptions=False)


def test_the_client_cannot_answer_what_the_function_keeps_from_it(command, monkeypatch):
    seen = []

    async def talk(chat):
        [waiting] = (await chat.say("A-1")).interrupts
        seen.extend([waiting, *(await chat.look()).interrupts])

    monkeypatch.setattr(Site, "run", lambda _, app, **__: asyncio.run(talk(Chat(app))))
    assert command("refunds.py:nobody").exit_code == 0
    assert [each["id"] for each in seen] == ["waiting", "waiting"]


def test_the_command_gives_its_runs_a_workspace(command, monkeypatch, tmp_path):
    replies = []
    (tmp_path / "repo").mkdir()
    monkeypatch.setattr(
        Site, "run", lambda _, app, **__: replies.append(asyncio.run(Chat(app).say("?")))
    )
    CliRunner().invoke(main, ["serve", "refunds.py:where", "--port", "0", "--workspace", "repo"])
    assert replies[0].text == "repo"


def test_an_async_function_is_refused_since_it_would_allow_everything(command, monkeypatch):
    monkeypatch.setattr(Site, "run", lambda *_, **__: None)
    result = command("refunds.py:later")
    assert (result.exit_code, "plain function" in result.output) == (2, True)
