"""Running the tool calls of one reply.

Each call has a branch of its own, so that all their questions come in one pause. A sequential call
then waits for those before it. Only the calls of `sequential=True` tools share a branch, because
they are not even judged before then.
"""

from __future__ import annotations

from functools import partial

from ..core.agents.branches import Branch, Job
from ..core.agents.fanout import fan_out
from ..core.values.messages import Message
from ..core.values.span import Place
from ..core.values.stops import StoppedByPermission
from ..core.workspace import FILES
from .config import Config
from .state import State, dialogue_of
from .tool_order import Ticket
from .tool_step import ToolStep

BranchCalls = list[tuple[ToolStep, Place]]  # the calls of one branch


async def use_tools(config: Config, state: State) -> list[Message]:
    dialogue = dialogue_of(state)
    if dialogue.ending is not None:
        return dialogue.skip_pending()
    steps = [ToolStep(config, state, asked) for asked in dialogue.pending]
    lines: list[BranchCalls] = []
    shared: BranchCalls = []
    previous: Ticket | None = None
    for step in steps:
        line = shared if step.sequential else []
        if not line:
            lines.append(line)
        line.append((step, dialogue.next_place()))
        if step.sequential is not False:
            step.ticket.previous = previous
            previous = step.ticket
    toolbox = dialogue.toolbox(config)
    jobs: list[Job] = []
    for line in lines:
        # A call must see the files as those before it have left them. Only an agent that runs
        # beside other calls has a copy, since it may roll back what they write meanwhile.
        first = line[0][0]
        is_apart = len(lines) > 1 and first.sequential is False
        is_apart = is_apart and toolbox.is_agent(first.asked.name)
        jobs.append(partial(_one_by_one, line, shares_files=not is_apart))
    try:
        if jobs:
            await fan_out(dialogue.call, jobs, fresh=True)
    finally:  # however it ends, every call has a result
        results = [step.as_result() for step in steps]
        dialogue.failures.count([step.asked for step in steps], results)
        dialogue.add_results(results)
        for step in steps:
            dialogue.apply(step.outcome.changes)
    return results


async def _one_by_one(line: BranchCalls, branch: Branch, *, shares_files: bool) -> None:
    if shares_files and FILES in branch.scope:
        FILES.set(branch, FILES.of(branch.call))
    for step, _ in line:
        step.ticket.begin()
    try:
        for step, place in line:
            await branch.step(step, step.asked, place)
            is_stop = isinstance(step.outcome.changes.ending, StoppedByPermission)
            step.ticket.end(stops_the_rest=is_stop)
            if is_stop:
                return
    finally:
        for step, _ in line:
            step.ticket.end()
