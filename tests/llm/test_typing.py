import subprocess
import sys

import pytest

pytestmark = pytest.mark.release

SAMPLE = """
from typing import Any, Literal, assert_type

from loopwright import (
    Allow, Deny, LLMAgent, MCPTools, State, ToolCall, Verdict, ask_first, loop, tool,
    waiting_for_user,
)


@tool(sequential=True)
def add(a: int, b: int) -> int:
    return a + b


class Shop:
    @tool
    def price(self, item: str) -> float:
        return 1.0


@loop(until=waiting_for_user, limit=3)
async def own(agent: LLMAgent, state: State) -> None:
    await agent.think(state)


async def careful(call: ToolCall) -> Allow | Deny | None:
    return None


def is_done(verdict: Verdict) -> bool:
    return verdict.done


async def main() -> None:
    plain = LLMAgent(model="a/b", tools=[add, MCPTools("x")], loop=own)
    critic = LLMAgent(model="a/b", output_type=Verdict, permissions=[careful, ask_first("*")])
    assert_type((await plain.call("Hi")).output, str)
    assert_type((await critic.call("Hi")).output, Verdict)
    assert_type((await (plain >> critic >> is_done).call("Hi")).output, bool)
    assert_type(LLMAgent(model="a/b", output_type=list[int]).call_sync(1).output, list[int])
    LLMAgent(model="a/b", output_type=Literal["a", "b"], tools=[tool(plain, name="helper")])
    LLMAgent(model="a/b", output_type=int | None)
    assert_type(add(1, 2), int)
    assert_type(Shop().price("tea"), float)
"""


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
def test_the_output_type_is_inferred(checker, tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    command = [sys.executable, "-m", *checker, "sample.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
