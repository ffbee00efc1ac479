"""The part of a pass in which nodes run side by side."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import anyio

from ..core.call import Call
from ..core.fanout import Branch, fan_out
from ..core.forks import Fork, Written, fork_of
from .order import members
from .passes import Job, Passes
from .plan import Step


class Stage:
    """Starts each node as soon as what it depends on has finished, until the paths meet again.

    Every node has a branch of its own, in the order of the plan. So neither a journal nor a
    conversation can tell in which order unrelated nodes finished.
    """

    def __init__(self, call: Call, passes: Passes) -> None:
        self._call = call
        self._passes = passes
        self._jobs: dict[int, Job] = {}
        self._waiting: dict[int, anyio.Event] = {}
        self._spoken: dict[int, Fork] = {}  # of the nodes that added to a conversation
        self._nodes = 0

    async def run(self, jobs: list[Job]) -> None:
        """Run these jobs, and what follows them up to the next node that runs alone."""
        self._nodes = self._passes.before_meeting(jobs)
        self._jobs = {job[0].index: job for job in jobs}
        steps = [self._passes.steps[index] for index in members(self._nodes)]
        try:
            await fan_out(self._call, [partial(self._take_turn, step) for step in steps])
        finally:
            if self._spoken:
                fork_of(self._call).written.update(self._conversations(self._nodes))

    async def _take_turn(self, step: Step, branch: Branch) -> None:
        passes = self._passes
        if step.index not in self._jobs and step.bit & passes.unfinished:
            turn = self._waiting[step.index] = anyio.Event()
            with branch.idle():
                await turn.wait()
        if (job := self._jobs.pop(step.index, None)) is None:
            return
        if self._spoken:
            branch.fork.parent = Fork(branch.fork.parent)
            branch.fork.parent.written = self._conversations(step.earlier)
        place = ("pass", passes.number, step.index)
        passes.finish(step, await branch.step(step.node._agent, job[1], place))
        if branch.fork.written:
            self._spoken[step.index] = branch.fork
        followers = step.later & self._nodes & passes.unfinished
        settled = 0
        for job in passes.due(followers):
            self._jobs[job[0].index] = job
            settled |= job[0].bit
        for index in members(settled | followers & ~passes.unfinished):
            if index in self._waiting:
                self._waiting.pop(index).set()

    def _conversations(self, nodes: int) -> dict[tuple[object, str], Written]:
        """Return what these nodes said, leaving out turns that two of them took side by side."""
        writers: defaultdict[tuple[object, str], int] = defaultdict(int)
        for index, fork in self._spoken.items():
            for key in fork.written if nodes >> index & 1 else ():
                writers[key] |= 1 << index
        return {
            key: self._spoken[index].written[key]
            for key, who in writers.items()
            for index in members(who)
            if not who & self._passes.steps[index].beside
        }
