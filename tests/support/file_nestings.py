"""Random nestings of flows whose steps edit files. As a program, it runs some and is killed.

Every step returns the folder's files as it leaves them. So whichever step's output a flow reports,
that output says what the folder must hold.
"""

import asyncio
import json
import os
import signal
import sys
import threading
from itertools import count
from random import Random

import anyio

from loopwright import (
    BestOf,
    BroadcastFlow,
    CycleFlow,
    Fallback,
    Flow,
    Race,
    Result,
    Retry,
    SequentialFlow,
    Usage,
    Verdict,
    as_agent,
    current_call,
)
from loopwright.stores import SQLiteStore
from tests.support.folders import here, make, texts


def draft_in(folder):
    return {
        name: text for name, text in texts(folder).items() if not name.endswith((".log", ".own"))
    }


class OwnLoop(Flow):
    async def orchestrate(self, context, message):
        rounds = context.rounds("try", 2, returns="best", revise="best")
        for each in rounds:
            draft = await each.step(self.parts[0], message, keep_going=True)
            await each.judge(self.parts[1], draft.output)
        return rounds.finish()


class Nesting:
    """A flow for a seed. `meet()` is awaited half-way through each step's edit.

    `between()` is called before each edit, when no step of that line of work is in the folder.
    """

    def __init__(self, seed, meet, between=None):
        self._random = Random(seed)
        self._meet = meet
        self._between = between
        self._numbers = count()
        self.flow = SequentialFlow([self._any(3, "shared"), self._edit("shared")], name="top")

    def _edit(self, area, *, ending=None):
        name = f"edit{next(self._numbers)}"

        async def edit(message):
            path = current_call().path
            random = Random(path)
            target = here() / area / random.choice(["a", "b", "deep/c", name])
            make(here(), {f"{area}/half": path})
            await self._meet()
            (here() / area / "half").unlink()
            if target.exists() and random.random() < 0.3:
                target.unlink()
            else:
                target.parent.mkdir(exist_ok=True)
                with target.open("a") as file:
                    file.write(f"{path}\n")
            if ending == "hangs":
                await anyio.sleep(0.5)
            if ending in ("fails", "hangs") or (ending == "flaky" and "attempt 2" not in path):
                raise OSError(path)
            return Result(draft_in(here()), usage=Usage(requests=1))

        step = as_agent(edit, name=name)
        return step.hook(before_call=lambda _: self._between()) if self._between else step

    def _judge(self):
        async def judge(draft):
            is_of_start = "/start" in current_call().path
            assert is_of_start or draft_in(here()) == draft, (
                "a judge was shown other files than the draft's"
            )
            make(here(), {"judge's own": ""})
            await self._meet()
            random = Random(current_call().path)
            return Verdict(random.random() < 0.2, "again", random.random())

        return judge

    def _any(self, depth, area):
        if depth == 0:
            return self._edit(area)
        random = self._random

        def part():
            return self._any(random.randrange(depth), area)

        def then(ending):
            return SequentialFlow([part(), self._edit(area, ending=ending)])

        kind = random.choice(["loop", "loop", "own", "best", "race", "retry", "fallback", "split"])
        if kind == "loop":
            choices = {"returns": ["steps", "best"], "revise": ["latest", "best"]}
            options = {name: random.choice(values) for name, values in choices.items()}
            return _Tolerant([CycleFlow([part()], observer=self._judge(), cycles=3, **options)])
        if kind == "own":
            return _Tolerant([OwnLoop([part(), self._judge()])])
        if kind == "best":
            return _Tolerant([BestOf(part(), 2, judge=self._judge())])
        if kind == "race":
            return Race([self._edit(area, ending="hangs"), part(), then("fails")])
        if kind == "retry":
            return Retry(then("flaky"), on=OSError, wait=0)
        if kind == "fallback":
            return Fallback([then("fails"), part()], on=OSError)
        halves = [self._any(depth - 1, f"{area}/{side}") for side in ("left", "right")]
        return SequentialFlow([BroadcastFlow(halves), self._edit(area)])


async def _look(message):
    return draft_in(here())


class _Tolerant(Flow):
    """Takes a rejected draft for finished work, so that the steps after it run."""

    async def orchestrate(self, context, message):
        result = await context.step(self.parts[0], message, keep_going=True)
        if type(result.stopped).__name__ == "StoppedByBudget":
            return result
        if result.output is None:  # the files at its start were the best
            result = await context.step(_look, message)
        context.end(completed=True)
        return result.output


def run_until_killed(seed, folder, store_path, moment):
    """Kill this process at that moment: in a step, or just as git is started."""
    moments = count(1)

    def tick(delay=0.0):
        if next(moments) == moment:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    async def meet():
        tick()

    async def run():
        async with SQLiteStore(store_path) as store:
            await Nesting(seed, meet).flow.call("go", workspace=folder, store=store, run_id="job")

    sys.addaudithook(lambda event, _: tick(0.002) if event == "subprocess.Popen" else None)
    asyncio.run(run())


if __name__ == "__main__":
    for line in sys.stdin:  # a fork saves each run the time of the imports
        if (child := os.fork()) == 0:
            run_until_killed(*json.loads(line))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
