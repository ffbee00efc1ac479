"""Flows, texts and a terminal for the tests of the views."""

import io
import re

from loopwright import CycleFlow, Result, Usage, Verdict, as_agent, current_cycle

AWKWARD = '[bold]x[/] <img src=x> & "q" \x1b[2J\x9b31m \u202eevil \ud800 :smile:'


def named(name):
    return as_agent(lambda message: message, name=name, blocking=False)


def refine(scores=(0.4, 0.9, 0.7), drafts=("a red fox", "a quick fox", "a quick dog"), **options):
    """A loop whose writer costs a cent a cycle, and whose critic a tenth of that."""

    async def writer(_):
        usage = Usage(100, 10, requests=1, cost=0.01)
        return Result(drafts[current_cycle().number - 1], usage=usage)

    async def critic(_):
        number = current_cycle().number
        verdict = Verdict(False, f"advice {number}", scores[number - 1])
        return Result(verdict, usage=Usage(10, 1, requests=1, cost=0.001))

    return CycleFlow([writer], observer=critic, cycles=len(scores), name="refine", **options)


class Terminal(io.StringIO):
    def isatty(self):
        return True

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.getvalue())
