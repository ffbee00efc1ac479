"""The part of a pass in which nodes run side by side."""

from __future__ import annotations

from functools import partial

import anyio

from ..core.agents.branches import Branch
from ..core.agents.fanout import fan_out
from ..core.kernel.call import Call
from ..core.layers.forks import Fork
from .order import members
from .schedule import PlannedNode
from .scheduler import Job, Scheduler


class Stage:
    """Starts each node as soon as what it depends on has finished, until the paths meet again.

    Every node has a branch of its own, in the order of the plan. So neither a journal nor a
    conversation can tell in which order unrelated nodes finished.
    """

    def __init__(self, call: Call, scheduler: Scheduler) -> None:
        self._call = call
        self._scheduler = scheduler
        self._jobs: dict[int, Job] = {}
        self._waiting: dict[int, anyio.Event] = {}
        self._forks: dict[int, Fork] = {}  # of the nodes that added to a conversation
        self._nodes = 0

    async def run(self, jobs: list[Job]) -> None:
        """Run these jobs, and what follows them up to the next node that runs alone."""
        self._nodes = self._scheduler.before_meeting(jobs)
        self._jobs = {job[0].index: job for job in jobs}
        steps = [self._scheduler.steps[index] for index in members(self._nodes)]
        await fan_out(self._call, [partial(self._take_turn, step) for step in steps])

    async def _take_turn(self, step: PlannedNode, branch: Branch) -> None:
        scheduler = self._scheduler
        if step.index not in self._jobs and step.bit & scheduler.unfinished:
            turn = self._waiting[step.index] = anyio.Event()
            with branch.idle():
                await turn.wait()
        if (job := self._jobs.pop(step.index, None)) is None:
            return
        if earlier := sorted(index for index in self._forks if step.earlier >> index & 1):
            await branch.start_from([self._forks[index] for index in earlier])
        place = ("pass", scheduler.number, step.index)
        scheduler.finish(step, await branch.step(step.node.agent, job[1], place))
        if branch.fork and branch.fork.has_changes:
            self._forks[step.index] = branch.fork
        followers = step.later & self._nodes & scheduler.unfinished
        settled = 0
        for job in scheduler.due(followers):
            self._jobs[job[0].index] = job
            settled |= job[0].bit
        for index in members(settled | followers & ~scheduler.unfinished):
            if index in self._waiting:
                self._waiting.pop(index).set()
