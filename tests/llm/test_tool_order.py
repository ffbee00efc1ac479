"""The order in which the tool calls of one reply run."""

import threading
import time

import pytest

from loopwright import Deny, Paused, Timeout, ask_first, tool
from loopwright.stores import SQLiteStore
from loopwright.testing import tool_call
from tests.support.conversations import results, scripted, texts

pytestmark = pytest.mark.anyio


class Page:
    text = ""

    def write(self, word: str) -> str:
        text = self.text
        time.sleep(0.02 if word == "a" else 0)
        if word == "!":
            raise OSError
        self.text = text + word
        return self.text


def writing(words, *tools, **options):
    calls = [tool_call("write", word=word) for word in words]
    return scripted(calls, "Done.", tools=tools, **options)


@pytest.mark.parametrize("wrap", [lambda f: f, tool, lambda f: Timeout(f, 60)])
async def test_plain_tools_run_in_the_models_order(wrap):
    result = await writing("abc", wrap(Page().write)).call("Go.")
    assert texts(results(result)) == ["a", "ab", "abc"]


async def test_they_run_at_once_if_told_to():
    both = threading.Barrier(2, timeout=30)

    @tool(sequential=False)
    def write(word: str) -> int:
        return both.wait()

    assert sorted(texts(results(await writing("ab", write).call("Go.")))) == ["0", "1"]


async def test_none_runs_after_a_failure_or_a_stop():
    page = Page()
    with pytest.raises(OSError):
        await writing("a!c", page.write).call("Go.")

    def stop(call):
        return Deny("No.", stop=True) if call.args["word"] == "x" else None

    await writing("bxc", page.write, permissions=[stop]).call("Go.")
    assert page.text == "ab"


async def test_their_questions_come_together_and_the_order_holds(tmp_path):
    page = Page()
    rule = ask_first("write", when=lambda call: call.args["word"] in "bd")
    agent = writing("abcd", page.write, permissions=[rule])
    async with SQLiteStore(tmp_path / "runs.db") as store:
        with pytest.raises(Paused) as paused:
            await agent.call("Go.", store=store, run_id="r")
        first, second = paused.value.questions
        with pytest.raises(Paused):
            await agent.resume("r", store=store, answers={second.id: True})
        assert page.text == "a"
        await agent.resume("r", store=store, answers={first.id: True})
    assert page.text == "abcd"
