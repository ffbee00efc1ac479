"""A model agent as the writer of a cycle."""

from itertools import count

import pytest

from loopwright import (
    BranchFlow,
    CycleFlow,
    Fallback,
    LLMAgent,
    MapFlow,
    ModelError,
    Verdict,
    current_cycle,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import scripted

pytestmark = pytest.mark.anyio
TASK = "Write a poem."


def writer(**options):
    numbers = count(1)
    model = ScriptedModel(lambda _: f"Draft {next(numbers)}.")
    return LLMAgent(name="writer", model=model, **options), model


def shorter(draft):
    return Verdict(False, "Shorter.")


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: CycleFlow([it]), lambda it: str >> it])
async def test_a_rejection_with_no_feedback_asks_a_model_to_revise(wrap):
    agent, model = writer()
    critic = scripted({"done": False}, {"done": False}, name="critic", output_type=Verdict)
    result = await CycleFlow([wrap(agent)], observer=critic, cycles=2).call(TASK)
    assert "not accepted" in model.requests[1].messages[-1].text
    assert result.feedback == ""


async def test_other_blank_messages_are_not_taken_for_a_rejection():
    seen = []
    model = ScriptedModel(lambda _: {"done": False})
    critic = LLMAgent(model=model, output_type=Verdict)
    await CycleFlow([lambda m: seen.append(m) or ""], observer=critic, cycles=2).call(TASK)
    assert seen == [TASK, ""]
    assert [request.messages[-1].text for request in model.requests] == ["(no text)"] * 2


FORGETFUL = {
    "remember=False": lambda _: [writer(remember=False)[0]],
    "map": lambda it: [lambda message: [message] * 2, MapFlow(it), str],
    "branch": lambda it: [BranchFlow(lambda m: m == TASK, {True: str.upper, False: it})],
    "fallback": lambda it: [Fallback([scripted("One.", ModelError, ModelError), it])],
    "inner cycle": lambda _: [CycleFlow([writer(remember=False)[0]])],
}


@pytest.mark.parametrize("shape", FORGETFUL)
async def test_a_writer_with_no_conversation_is_sent_the_task_and_the_draft(shape):
    flow = CycleFlow(FORGETFUL[shape](writer()[0]), observer=shorter, cycles=2)
    result = await flow.call(TASK)
    spoken = [call for _, call in result.walk() if call.name == "writer"][-1]
    (sent,) = (message.text for message in spoken.state.messages if message.role == "user")
    assert f"<task>\n{TASK}\n</task>" in sent
    assert f"<draft>\n{result.history[0].draft}\n</draft>" in sent
    assert "<feedback>\nShorter.\n</feedback>" in sent


async def test_a_writer_that_knows_its_task_and_its_draft_is_told_nothing_more():
    def briefed(message):
        return f"{current_cycle().task} {current_cycle().draft} {message}"

    def quoting(draft):
        return Verdict(False, f'{TASK} Make "{draft}" shorter.')

    def forgetful(**options):
        return writer(remember=False, **options)[0]

    for flow in (
        CycleFlow([writer()[0]], observer=shorter, cycles=3),
        CycleFlow([forgetful()], cycles=3),
        CycleFlow([forgetful()], observer=quoting, cycles=3),
        CycleFlow([briefed, forgetful()], observer=shorter, cycles=3),
        CycleFlow([writer()[0], forgetful()], observer=shorter, cycles=3),
        CycleFlow([forgetful(system_prompt=lambda: briefed(""))], observer=shorter, cycles=3),
    ):
        states = [call.state for _, call in (await flow.call(TASK)).walk() if call.state]
        assert len(states) >= 3
        assert not any("<task>" in each.text for state in states for each in state.messages)


async def test_an_agent_that_the_writer_consults_is_not_taken_for_the_writer(recwarn):
    helper, model = writer()
    script = "One.", tool_call("writer", message="Shorter."), "Two."
    await CycleFlow([scripted(*script, tools=[helper])], observer=shorter, cycles=2).call(TASK)
    assert (len(model.requests), len(recwarn)) == (1, 0)
