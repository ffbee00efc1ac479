"""In random nestings round one agent, no store, pause or kill changes what is said or kept."""

import os
import random
from contextlib import suppress

import pytest

from loopwright import (
    BestOf,
    BroadcastFlow,
    CycleFlow,
    Fallback,
    Guard,
    LLMAgent,
    MapFlow,
    Memory,
    Message,
    Paused,
    SequentialFlow,
    StoreError,
    ToolCall,
    as_agent,
    ask,
)
from loopwright.core.values.snapshot import fingerprint
from loopwright.testing import ScriptedModel
from tests.support.conversations import assert_valid, texts
from tests.support.journals import Dying

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.usefixtures("empty_store_file"),
    pytest.mark.pairwise("anyio_backend"),
]


def reply(request):
    """Say something that depends on the whole conversation, and half the time use a tool first."""
    digest = fingerprint(texts(request.messages))[:8]
    if request.messages[-1].role == "user" and digest[0] < "8":
        return ToolCall("pay", {}, digest)
    return digest


async def pay() -> str:
    return "paid"


async def confirm(text: str) -> str:
    await ask("Go on?", bool)
    return text


async def fail(text: str) -> str:
    raise ValueError(text)


async def joined(outputs) -> str:
    return " ".join(each for each in outputs if isinstance(each, str))


def calling(part, times):
    async def function(text: str) -> str:
        return [(await part.call(f"{text} {n}")).output for n in range(times)][-1]

    return as_agent(function)


def nesting(chance, agent, depth=0):
    if chance.random() < depth / 3:
        return chance.choice([agent, agent, agent >> confirm])
    one, other = (nesting(chance, agent, depth + 1) for _ in range(2))
    return chance.choice(
        [
            SequentialFlow([one, other]),
            CycleFlow([one], cycles=2),
            BroadcastFlow([one, other]) >> joined,
            Fallback([one >> fail, other]),
            BestOf(one, 2, judge=len),
            as_agent(str.split, name="split") >> MapFlow(one) >> joined,
            Guard(one, output=[str.strip]),
            calling(one, 1),
            calling(one, 2),
        ]
    )


@pytest.mark.parametrize("has_memory", [True, False])
@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPWRIGHT_SEEDS", 8))))
async def test_the_output_and_the_memory_are_those_of_a_plain_run(store, seed, has_memory):
    chance = random.Random(seed)
    agent = LLMAgent(name="chat", model=ScriptedModel(reply), tools=[pay])
    flow = SequentialFlow([nesting(chance, agent), agent])
    plain, stored = (Memory(), store.memory("ann")) if has_memory else (None, None)
    expected = await flow.call("Hi", memory=plain, human=lambda _: True)

    result, answers = None, {}
    while result is None:
        mortal = Dying(store, chance.randrange(3, 30))
        with suppress(StoreError):
            try:
                options = {"run_id": "job", "memory": stored, "answers": answers}
                result = await flow.call("Hi", store=mortal, **options)
            except Paused as pause:
                answers = {chance.choice(pause.questions).id: True}
                continue
        answers = {}

    assert result.output == expected.output
    if has_memory:
        assert_valid([Message.user("A guard may begin it with a notice."), *stored["chat"]])
        assert stored["chat"] == plain["chat"]
        said = [entry.message for entry in await stored.transcript()]
        assert said == [entry.message for entry in await plain.transcript()]
