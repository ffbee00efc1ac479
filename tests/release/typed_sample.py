"""What a type checker must infer. It must reject exactly the lines that say so."""

from typing import assert_type

from loopwright import (
    Agent,
    BaseAgent,
    CycleFlow,
    LLMAgent,
    Result,
    Retry,
    SequentialFlow,
    Timeout,
    Verdict,
    as_agent,
    ask,
)


@as_agent
def words(text: str) -> list[str]:
    return text.split()


@as_agent(name="count")
async def count(items: list[str]) -> int:
    return len(items)


async def halve(number: int) -> float:
    return number / 2


def strip(text: str) -> str:
    return text.strip()


class Foreign:
    name = "foreign"

    async def call(self, message: int) -> Result[bytes]:
        return Result(bytes(message))


class Doubler(BaseAgent[int, int]):
    async def handle(self, message: int) -> int:
        return message * 2


async def accepted() -> None:
    assert_type((await words.call("a b")).output, list[str])
    assert_type((strip >> words >> count >> Doubler() >> halve).call_sync("a").output, float)
    assert_type((await (count >> Foreign()).call([])).output, bytes)
    assert_type((await Retry(Timeout(count, 1)).call([])).output, int)
    assert_type((await LLMAgent(model="m").call("a")).output, str)
    assert_type((await (LLMAgent(model="m") >> words).call("a")).output, list[str])
    assert_type((await LLMAgent(model="m", output_type=Verdict).call("a")).output, Verdict)
    assert_type(await ask("Go on?", returns=bool), bool)
    async with count.start([]) as run:
        assert_type((await run.result()).output, int)
    agent: Agent[str, list[str]] = words
    flow = SequentialFlow([agent, strip, Foreign()])
    CycleFlow([flow], cycles=2).hook(after_cycle=print, before_call=[print, strip])


async def rejected() -> None:
    _ = count >> words  # rejected
    _ = words >> halve  # rejected
    _ = strip >> count  # rejected
    await words.call(3)  # rejected
    await words.call("a", budjet=None)  # rejected
    await words.call("a", budget=5)  # rejected
    words.hook(after_cycle=print)  # rejected
