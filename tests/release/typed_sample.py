"""What a type checker must infer. It must reject exactly the lines that say so."""

from typing import Any, assert_type

from loopwright import (
    Agent,
    BaseAgent,
    BestOf,
    Context,
    Critic,
    CycleFlow,
    Escalate,
    Guard,
    LLMAgent,
    Panel,
    Race,
    Result,
    Retry,
    Review,
    SequentialFlow,
    Timeout,
    Verdict,
    Writer,
    as_agent,
    ask,
    ask_verdict,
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


def greet(user: Context[list[str]]) -> None:
    assert_type(user, list[str])


async def accepted() -> None:
    assert_type((await Guard(count, output=[print]).call([])).output, int)
    assert_type((await words.call("a b")).output, list[str])
    assert_type((strip >> words >> count >> Doubler() >> halve).call_sync("a").output, float)
    assert_type((await (count >> Foreign()).call([])).output, bytes)
    assert_type((await Retry(Timeout(count, 1)).call([])).output, int)
    assert_type((await CycleFlow((strip, words), observer=count).call("a")).output, list[str])
    assert_type((await CycleFlow((words, count, halve), cycles=2).call("a")).output, float)
    assert_type((await CycleFlow(LLMAgent(model="m"), returns="best").call("a")).output, str)
    assert_type((await CycleFlow((strip,), returns="observer").call("a")).output, Any)
    assert_type((await Retry(halve).call(1)).output, float)
    assert_type((await Retry(strip).call("a")).output, str)
    assert_type((await SequentialFlow((strip, words, count)).call("a")).output, int)
    assert_type((await SequentialFlow((words, count, halve)).call("a")).output, float)
    assert_type((await SequentialFlow((LLMAgent(model="m"), strip)).call("a")).output, str)
    assert_type((await LLMAgent(model="m").call("a")).output, str)
    assert_type((await (LLMAgent(model="m") >> words).call("a")).output, list[str])
    assert_type((await LLMAgent(model="m", output_type=Verdict).call("a")).output, Verdict)
    assert_type(await ask("Go on?", returns=bool), bool)
    async with count.start([]) as run:
        assert_type((await run.result()).output, int)
    agent: Agent[str, list[str]] = words
    flow = SequentialFlow([agent, strip, Foreign()])
    CycleFlow([flow], cycles=2).hook(after_cycle=print, before_call=[print, strip])


async def the_kit() -> None:
    writer, critic = Writer(model="m"), Critic(model="m", criteria=["It is short."])
    assert_type((await writer.call("a")).output, str)
    assert_type((await Writer(model="m", output_type=list[int]).call("a")).output, list[int])
    assert_type((await critic.call("a")).output, Review)
    assert_type((await Panel([strip, critic, ask_verdict]).call("a")).output, Review)
    assert_type((await BestOf(words, 3, judge=len).call("a")).output, list[str])
    assert_type((await Race([count, Retry(count)]).call([])).output, int)
    step = Escalate([BestOf(writer, 3, judge=critic), writer])
    assert_type((await step.call("a")).output, str)
    await Escalate([strip, BestOf(strip, 2, judge=len)]).call("a")
    result = await CycleFlow([step], observer=critic, revise="best", errors="stop").call("a")
    assert_type(result.history[0].score, float | None)


async def rejected() -> None:
    await BestOf(words, 3, judge=len).call(3)  # rejected
    Panel([strip], agree="most")  # rejected
    Writer(model="m", remember=True)  # rejected
    _ = count >> words  # rejected
    _ = words >> halve  # rejected
    _ = strip >> count  # rejected
    await words.call(3)  # rejected
    await SequentialFlow((words, count)).call(3)  # rejected
    await words.call("a", budjet=None)  # rejected
    await words.call("a", budget=5)  # rejected
    words.hook(after_cycle=print)  # rejected
