"""A loop to tune, whose models' skills are known."""

import random
import re

from loopwright import CycleFlow, Usage, Verdict, Writer, current_cycle
from loopwright.testing import ScriptedModel, ScriptedReply

HINT = "Carry the one."


def task_in(text):
    return int(re.search(r"task (\d+)\.", text)[1])


def rows(count):
    return [{"task": f"task {n}.", "answer": f"right {n}"} for n in range(count)]


async def is_right(output, row):
    return output == row["answer"]


async def critic(draft):
    is_done = draft == f"right {task_in(current_cycle().task)}"
    return Verdict(is_done, "The sum is off.", float(is_done))


def model(name, skill, cents, *, seen=None):
    """Solve a share of the tasks, or all once the system prompt has the hint."""

    async def reply(request):
        text = request.messages[-1].text
        if seen is not None:
            await seen(f"{name} {request.system} {text}")
        task = task_in(text)
        is_solved = HINT in (request.system or "") or random.Random(task).random() < skill
        # A wrong draft grows, so that no two requests of a run are equal.
        draft = f"right {task}" if is_solved else "wrong" + "!" * (text.count("!") + 1)
        return ScriptedReply(draft, usage=Usage(input_tokens=cents))

    return ScriptedModel(reply, name=name, price=(10_000, 0) if cents else None)


class World:
    """`cheap` is as good as `dear`, for a fifth of the price. `weak` is cheaper still."""

    def __init__(self, seen=None):
        self.dear = model("dear", 0.8, 10, seen=seen)
        self.cheap = model("cheap", 0.8, 2, seen=seen)
        self.weak = model("weak", 0.3, 1, seen=seen)
        self.models = [self.dear, self.cheap, self.weak]
        self.flow = self.loop(self.dear)
        self.space = {"cycles": [1, 3], "writer.model": self.models}

    def loop(self, model, cycles=3):
        writer = Writer(model=model, system_prompt="Add up.")
        return CycleFlow([writer], observer=critic, cycles=cycles, name="solve")

    @property
    def requests(self):
        return [request for model in self.models for request in model.requests]


def adviser(reply=f"```\nAdd up. {HINT}\n```"):
    return ScriptedModel(reply if callable(reply) else lambda _: reply, price=(1, 1))
