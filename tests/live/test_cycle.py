"""A model writer and a model critic in a cycle, on a real, small model.

The model is too weak to judge, so where the outcome matters a grammar fixes the critic's words. The
rest is real: the server, the drafts, the streams and the usage.
"""

import json

import pytest

from loopwright import (
    CycleFlow,
    LLMAgent,
    StoppedByLimit,
    StoppedBySignal,
    StoppedByVerdict,
    Verdict,
    current_cycle,
)

pytestmark = [pytest.mark.live, pytest.mark.anyio]

TASK = "What is the capital of France?"
REJECTION = "APPROVED? Not yet. Name the river too."


def writer_on(model):
    return LLMAgent(name="writer", model=model, system_prompt="Answer in one short sentence.")


def critic_that_says(model, replies):
    """An observer whose model can only write the reply for this cycle."""
    critics = [
        LLMAgent(
            name="critic",
            model=model,
            settings={"extra_body": {"grammar": f"root ::= {json.dumps(reply)}"}},
        )
        for reply in replies
    ]

    async def critic(draft):
        return await critics[current_cycle().number - 1].call(draft)

    return critic


async def run(flow, streamed):
    """Return the result, and the text that each call streamed, by its path."""
    if not streamed:
        return await flow.call(TASK), {}
    texts = {}
    async with flow.stream(TASK) as running:
        async for event in running:
            if event.type == "text_delta":
                texts[event.path] = texts.get(event.path, "") + event.text
        return await running.result(), texts


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
async def test_a_signal_ends_the_loop_with_the_revised_draft(model, streamed):
    critic = critic_that_says(model, [REJECTION, "APPROVED."])
    flow = CycleFlow(
        [writer_on(model)],
        observer=critic,
        cycles=3,
        break_signals=["APPROVED"],
        break_match="first-line",
    )
    result, texts = await run(flow, streamed)

    first, _, second, _ = result.steps
    assert (result.stopped, result.completed) == (StoppedBySignal("APPROVED"), True)
    assert result.output == second.output and result.output.strip()
    said = [message.text for message in second.state.messages]
    assert said == [TASK, first.output, REJECTION, second.output]
    # A request that the local server turns away is sent again, and counts twice.
    assert result.usage.requests >= 4 and not result.usage.estimated
    assert texts.get("cycle/cycle 2/writer") == (result.output if streamed else None)


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
async def test_the_models_own_verdict_decides_how_the_loop_ends(model, streamed):
    critic = LLMAgent(
        name="critic", model=model, system_prompt="Is this sentence true?", output_type=Verdict
    )
    result, texts = await run(CycleFlow([writer_on(model)], observer=critic, cycles=2), streamed)

    *_, draft, verdict = (step.output for step in result.steps)
    assert result.stopped == (StoppedByVerdict() if verdict.done else StoppedByLimit(2))
    assert (result.output, result.completed) == (draft, verdict.done) and draft.strip()
    assert texts.get(f"cycle/cycle {result.cycles}/writer") == (draft if streamed else None)
    usage = result.usage
    assert usage.requests >= 2 * result.cycles and not usage.estimated
    assert usage.cost == pytest.approx((usage.input_tokens + 2 * usage.output_tokens) / 1e6)


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
async def test_an_approving_verdict_beats_a_higher_score(model, streamed):
    verdicts = [
        {"done": False, "feedback": "Name the river too.", "score": 9},
        {"done": True, "feedback": "", "score": 8},
    ]
    critic = critic_that_says(model, map(json.dumps, verdicts))

    async def observer(draft):  # the server takes a grammar or a schema, but not both
        return Verdict(**json.loads((await critic(draft)).output))

    flow = CycleFlow([writer_on(model)], observer=observer, cycles=3, returns="best")
    result, _ = await run(flow, streamed)

    first, _, second, _ = result.steps
    assert (result.stopped, result.completed) == (StoppedByVerdict(), True)
    assert result.output == second.output != first.output
