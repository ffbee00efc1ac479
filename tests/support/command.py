"""An application for the `loopwright` command to run."""

APP = """
import asyncio, os, subprocess, sys, time
from dataclasses import dataclass
from pathlib import Path

from loopwright import (
    BroadcastFlow, CycleFlow, Graph, LLMAgent, MapFlow, SequentialFlow, Verdict,
    as_agent, ask, ask_first, node,
)
from loopwright.testing import ScriptedModel, tool_call

NUMBER = 3
shout = as_agent(str.upper, name="shout")
lengths = MapFlow(lambda item: len(item), name="lengths")


def spell(text):
    return ascii(text)


def noisy(text):
    print("from print")
    subprocess.run([sys.executable, "-S", "-c", "print('from a child')"])
    return text


def divide(text):
    return 1 / 0


@dataclass
class Order:
    count: int


def double(order: Order):
    return order.count * 2


@node(output_name="greeting")
def greet(name, word="Hello"):
    return f"{word}, {name}"


graph = Graph([greet], output="greeting")
capped = CycleFlow([lambda text: text + "!"], observer=lambda _: Verdict(False, "x"), cycles=2)
chatty = CycleFlow([LLMAgent(model=ScriptedModel(lambda _: "more", price=(9e4, 9e4)))], cycles=5)
negated = CycleFlow([shout], observer=lambda _: "Well done!")
two = SequentialFlow([LLMAgent(model=ScriptedModel(lambda _: "more"), remember=False)] * 2)


async def approve(text):
    return [await ask(f"Publish {text}?", bool), await ask("Note?")]


def first(text):
    with open("first.log", "a") as log:
        log.write("ran\\n")
    return text + " drafted"


def wait(text):
    print("waiting", flush=True)
    while not Path("go").exists():
        time.sleep(0.02)
    return text + " done"


slow = SequentialFlow([first, wait], name="slow")


@as_agent(at_most_once=True)
def charge(text) -> int:
    if not Path("go").exists():
        os._exit(9)
    return 1


doomed = SequentialFlow([capped, charge], keep_going=True)


def picky(item):
    return item if Path("go").exists() else 1 / 0


batch = MapFlow(picky, errors="collect")


async def stream(request):
    await request.on_text("Once [bold]upon \\x1b[2J")
    while len(request.messages) > 1 and not Path("go").exists():
        await asyncio.sleep(0.02)
    return "a time"


def delete(path: str):
    Path(path).unlink()


story = CycleFlow([LLMAgent(name="writer", model=ScriptedModel(stream, price=(50, 50)))], cycles=2)
cleaner = LLMAgent(
    name="cleaner",
    model=ScriptedModel([[tool_call("delete", path="a"), tool_call("delete", path="b")], "Tidy"]),
    tools=[delete],
    permissions=[ask_first("delete")],
)


def pay(amount: int):
    return f"Paid {amount}."


def payer(request):
    last = request.messages[-1]
    return last.text.splitlines()[0] if last.role == "tool" else tool_call("pay", amount=80)


clerk = LLMAgent(
    model=ScriptedModel(payer), tools=[pay], permissions=[ask_first("pay", editable=True)]
)
"""
