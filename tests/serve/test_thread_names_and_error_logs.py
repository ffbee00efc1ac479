"""What an application relies on when it changes a served flow, or looks for an error."""

import logging

import pytest

from loopwright import Guard, LLMAgent, Retry
from loopwright.testing import ScriptedModel
from tests.support.serving import Chat

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_threads_go_by_the_name_inside_a_guard(app, store):
    def counter(name):
        return LLMAgent(name=name, model=ScriptedModel(lambda r: str(len(r.messages))))

    await Chat(app(counter("sales"))).say("One")
    for name, count in (("sales", "3"), ("legal", "1")):
        flow = Guard(Retry(counter(name)), input=[str.strip])
        assert (await Chat(app(flow)).say("Two")).text == count
    assert {run.tags["thread"] for run in await store.runs()} == {"sales/ada/t", "legal/ada/t"}


async def test_a_failure_is_shown_where_no_logging_is_configured(app, capsys, monkeypatch):
    flow = LLMAgent(model=ScriptedModel([ValueError("The cause")]))
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        reply = await Chat(app(flow)).say("Go")
    shown = capsys.readouterr().err
    assert reply.last["message"].split()[-1].rstrip(".") in shown
    assert "ValueError: The cause" in shown
