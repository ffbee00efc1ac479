"""`check_flow`, and what it looks for in each trial."""

from __future__ import annotations

import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any, Literal

import anyio

from ..core.agents.base import BaseAgent
from ..core.agents.parameters.copying import replace
from ..core.agents.parameters.fingerprint import fingerprint_of
from ..core.agents.structure import outline
from ..core.values import checks
from ..core.values.budget import Budget
from ..core.values.built import is_ours
from ..core.values.errors import BudgetExceeded, ConfigError, Paused, ReplayError
from ..core.values.question import Question
from ..core.values.result import Result
from ..core.values.stops import StoppedByAbort
from ..core.values.traits import Shape
from ..core.values.verdict import Verdict
from ..llm.config import agents_within
from .clock import Clock, run_simulated
from .evidence import (
    calls_of,
    causes_of,
    drafts_in,
    ending_of,
    lost_output,
    made_by,
    outcome_of,
    recorded_steps,
    request_of,
    root_of,
    shown,
    where,
    wrong_files,
)
from .promises import Promise
from .scratch_store import ScratchStore
from .trials import QUESTION, Build, Fault, FlowTrial, PlannedFailure, Step, Subject


def check_flow(
    build: Build,
    message: Any = "a task",
    *,
    context: Any = None,
    human: Callable[[Question], Any] | None = None,
    backend: Literal["asyncio", "trio"] = "asyncio",
) -> None:
    """Test a combinator, and raise an `AssertionError` that names each promise that it breaks.

    `build(part)` returns a new flow made of stand-ins, as in
    `check_flow(lambda part: BestOf(part(), 3, judge=part(len)))`. `part()` gives a new text in
    each call, and `part(function_or_agent)` gives what that returns. Each step in turn is then
    slow, fails, is cut short, is denied by a guard, is aborted, finds the budget spent, asks a
    question and crashes.

    It is a plain function, also in async code. Time is simulated, and the one trial in
    a workspace has a temporary folder. That trial is left out where there is no `git`.

    Args:
        message: What the flow is called with.
        context: The call's `context`.
        human: Answers the questions that the flow itself asks.
        backend: The event loop to run on.
    """
    if isinstance(build, BaseAgent | type) or not callable(build):
        raise ConfigError(
            "check_flow takes a function that builds the flow from stand-in parts, such as "
            "check_flow(lambda part: MyFlow([part(), part()]))."
        )
    checks.takes_one_argument("The function given to check_flow", build)
    checks.choice("backend", backend, ("asyncio", "trio"))

    async def check(clock: Clock) -> _Check:
        subject = Subject(build, message, {"context": context, "human": human}, clock)
        return await _Check(subject).run()

    found = run_simulated(check, backend)
    if found.broken:
        lines = [
            f"- {promise.text}.\n  Seen: {found.broken[promise]}.\n  Fix: {promise.fix}"
            for promise in Promise
            if promise in found.broken
        ]
        heading = "a promise" if len(lines) == 1 else f"{len(lines)} promises"
        raise AssertionError("\n".join([f"{found.usual.flow.name!r} breaks {heading}:", *lines]))


@contextmanager
def _scratch_workspace() -> Iterator[str]:
    from ..core.workspace.commands import ON_THE_LOOP
    from ..core.workspace.snapshots import STATE_FOLDER

    with TemporaryDirectory() as folder, TemporaryDirectory() as snapshots:
        STATE_FOLDER.set(snapshots)  # for this check alone, which has a thread of its own
        ON_THE_LOOP.set(True)
        yield folder


class _Check:
    """Runs the trials, and keeps the first evidence against each promise.

    No check compares the outputs of two separate runs, which a flow is free to vary.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.broken: dict[Promise, str] = {}
        self.usual = FlowTrial(subject)  # in which nothing goes wrong

    async def run(self) -> _Check:
        usual = await self.usual.run(ScratchStore())
        self._require_success(usual)
        self._require_success(await FlowTrial(self.subject).run(on_event=lambda _: None))
        self._check_diagram()
        self._check_rounds()
        self._check_history()
        await self._check_ending(usual, "with nothing going wrong")
        await self._check_sharing()
        await self._check_copy()
        await self._check_files()
        for at, step in enumerate(usual.steps):
            resumed = await usual.resume(step.snapshot)
            await self._check_resume(
                resumed, step.finished_before, f"after a crash in {where(step)}"
            )
            await self._check_slowness(at)
            failed = await self._check_failure(at, "failure")
            if failed.steps[at + 1 :]:  # with no later step, an outage would be the same trial
                await self._check_failure(at, "outage")
            await self._check_unfinished(at)
            await self._check_denial(at)
            await self._check_abort(at)
            await self._check_pause(at)
            await self._check_budget(at + 1)
        # These come last, when it is known whether replays work at all.
        await self._check_state("", -1)
        for at in range(len(usual.steps)):
            await self._check_state("failure", at)
        return self

    def _expect(self, holds: object, promise: Promise, seen: str) -> None:
        if not holds:
            self.broken.setdefault(promise, seen)

    def _require_success(self, trial: FlowTrial) -> None:
        if trial.error is not None:
            trial.error.add_note(
                "check_flow needs a flow that works when nothing goes wrong. part() returns text: "
                "use part(function) for another output, and message= for another input."
            )
            raise trial.error
        if trial.is_stuck:
            raise AssertionError(f"{trial.flow.name!r} {outcome_of(trial)}, with nothing wrong.")
        if not trial.steps:
            raise ConfigError(
                f"{trial.flow.name!r} ran no stand-in, so there is nothing to check. Make its "
                "parts with part() or part(function)."
            )

    async def _trial(self, fault: Fault, at: int, **options: Any) -> FlowTrial:
        return await FlowTrial(self.subject, fault, at).run(ScratchStore(), **options)

    async def _check_ending(self, trial: FlowTrial, when: str) -> None:
        """Check what holds however a run went: it leaves nothing running, and it replays."""
        for step in trial.left_running:
            self._expect(
                False, Promise.TASKS, f"{when}, {where(step)} was still running at the end"
            )
        for call in calls_of(trial):
            seen = f"{when}, {call.path!r} returned None"
            self._expect(not lost_output(call, trial is self.usual), Promise.OUTPUT, seen)
        if (first := trial.result) is None:
            return
        replay = await trial.resume()
        for step in replay.steps:
            self._expect(
                False, Promise.REPLAY, f"{when}, the run finished, and a replay ran {where(step)}"
            )
        seen = f"{when}, the run {outcome_of(trial)}, but its replay {outcome_of(replay)}"
        self._expect(
            replay.result and ending_of(replay.result) == ending_of(first), Promise.REPLAY, seen
        )
        if replay.result is not None:
            seen = f"{when}, the run spent {first.usage}, but its replay says {replay.result.usage}"
            self._expect(replay.result.usage == first.usage, Promise.REPLAY, seen)

    async def _check_resume(self, resumed: FlowTrial, finished: list[Step], when: str) -> None:
        self._expect(resumed.result, Promise.RESUME, f"{when}, the resume {outcome_of(resumed)}")
        places = {step.place for step in finished}
        for step in resumed.steps:
            self._expect(
                step.place not in places, Promise.RESUME, f"{when}, {where(step)} ran again"
            )
        await self._check_ending(resumed, when)

    async def _check_slowness(self, at: int) -> None:
        trial = await self._trial("slow", at)
        await self._check_ending(trial, f"when {where(trial.victim)} was slow")
        trial = await self._trial("slow", at, budget=Budget(seconds=3600))
        await self._check_ending(trial, f"when a budget's seconds ran out in {where(trial.victim)}")

    async def _check_failure(self, at: int, fault: Fault) -> FlowTrial:
        trial = await self._trial(fault, at)
        later = " and all later steps" if fault == "outage" else ""
        when = f"when {where(trial.victim)}{later} failed"
        await self._check_ending(trial, when)
        if trial.victim is not None and fault == "failure":
            self._check_retry(trial, trial.victim)
        if trial.result is None:
            is_itself = any(isinstance(each, PlannedFailure) for each in causes_of(trial.error))
            self._expect(is_itself, Promise.FAILURE, f"{when}, the flow {outcome_of(trial)}")
            resumed = await trial.resume()
            seen = f"{when} and the fault was mended, the resume {outcome_of(resumed)}"
            promise = Promise.RESUME if isinstance(resumed.error, ReplayError) else Promise.RECOVERY
            self._expect(resumed.result, promise, seen)
            if resumed.result is not None:
                await self._check_resume(
                    resumed, recorded_steps(trial), f"{when} and the run resumed"
                )
        return trial

    def _check_retry(self, trial: FlowTrial, failed: Step) -> None:
        if any(call.span.rivals_since and not call.shares_key for call in failed.call.lineage()):
            return  # a candidate, or an attempt that is meant to have a key of its own
        again = [step for step in trial.steps if request_of(step) == request_of(failed)]
        usual = sum(step.call.agent.name == failed.call.agent.name for step in self.usual.steps)
        if len(again) > usual and again[-1] is not failed:
            seen = f"{where(failed)} failed and was tried again under another key"
            is_same = any(step.key == failed.key for step in again if step is not failed)
            self._expect(is_same, Promise.RETRY, f"{seen}, so it could act twice")

    async def _check_unfinished(self, at: int) -> None:
        trial = await self._trial("unfinished", at)
        when = f"when {where(trial.victim)} was cut short"
        await self._check_ending(trial, when)
        if (result := trial.result) and trial.victim and result.completed and not result.stopped:
            output = trial.victim.call.result.output
            is_seen = any(step.call.message is output for step in trial.steps[at + 1 :])
            is_own = isinstance(output, str) and result.output is output
            seen = f"{when}, the flow returned its output with completed=True"
            self._expect(is_seen or not is_own, Promise.COMPLETED, seen)

    async def _check_denial(self, at: int) -> None:
        trial = await FlowTrial(self.subject, "denial", at).run()
        when = f"when a guard denied {where(trial.victim)}"
        has_tripped = isinstance(trial.error, AttributeError | TypeError)  # over the missing output
        self._expect(not has_tripped, Promise.DENIAL, f"{when}, the flow {outcome_of(trial)}")
        if any(step.call.message is None for step in self.usual.steps):
            return  # None is an ordinary message in this flow
        for step in trial.steps[at + 1 :]:
            seen = f"{when}, {where(step)} was given None"
            self._expect(step.call.message is not None, Promise.DENIAL, seen)

    async def _check_abort(self, at: int) -> None:
        trial = await FlowTrial(self.subject, "abort", at).run()
        if trial.victim is None or (trial.result and trial.victim.call.result.stopped is None):
            return  # the flow had no more use for that step, and cancelled it first
        result = trial.result
        when = f"after an abort in {where(trial.victim)}"
        is_aborted = result and isinstance(result.stopped, StoppedByAbort) and not result.completed
        self._expect(is_aborted, Promise.ABORT, f"{when}, the flow {outcome_of(trial)}")
        for step in trial.left_running:
            self._expect(False, Promise.TASKS, f"{when}, {where(step)} was still running")
        # A part that was shown the final output, and gave something of another type, judges it.
        final = self.usual.result and self.usual.result.output
        judges = {step.call.agent.name for step in self.usual.steps if step.call.message is final}
        for step in trial.steps if result and type(result.output) is not type(final) else ():
            if result and step.has_finished and step.call.agent.name in judges:
                seen = (
                    f"{when}, the output was {shown(result.output)}, from the judge {where(step)}"
                )
                self._expect(result.output is not step.call.result.output, Promise.ABORT, seen)

    async def _check_pause(self, at: int) -> None:
        trial = await self._trial("question", at, human=None)
        when = f"when {where(trial.victim)} asked"
        human = self.subject.options["human"]
        if not isinstance(trial.error, Paused):
            # Another branch may win meanwhile, but a step that asks must not fail.
            has_failed = trial.victim and trial.victim.call.result.error
            seen = f"{when}, the flow {outcome_of(trial)}"
            self._expect(trial.result and not has_failed, Promise.PAUSE, seen)
            await self._check_ending(trial, when)
            return
        answers = {each.id: "yes" for each in trial.error.questions if each.text == QUESTION}
        resumed = await trial.resume(
            answers=answers, human=lambda asked: "yes" if asked.text == QUESTION else human(asked)
        )
        await self._check_resume(resumed, recorded_steps(trial), f"{when} and was answered")

    async def _check_budget(self, requests: int) -> None:
        trial = await self._trial("", -1, budget=Budget(requests=requests))
        when = f"with Budget(requests={requests})"
        await self._check_ending(trial, when)
        seen = f"{when}, the flow {outcome_of(trial)}"
        if trial.result is None:
            is_itself = any(isinstance(each, BudgetExceeded) for each in causes_of(trial.error))
            self._expect(is_itself, Promise.FAILURE, seen)
        elif all(step.has_finished for step in self.usual.steps):  # so it needs them all
            for step in trial.steps:
                is_refused = isinstance(step.call.result.error, BudgetExceeded)
                hidden = f"{seen} with completed=True, though {where(step)} was refused"
                self._expect(not (is_refused and trial.result.completed), Promise.BUDGET, hidden)

    async def _check_files(self) -> None:
        """Run the flow in a workspace, where each step writes a file of its own."""
        trial = FlowTrial(self.subject)
        if sys.platform == "win32" or shutil.which("git") is None:
            return
        with _scratch_workspace() as folder:
            await trial.run(workspace=folder)
            left = set(os.listdir(folder))
        output = trial.result and trial.result.output
        authors = [step for step in trial.steps if step.call.result.output is output]
        if isinstance(output, str) and authors:
            # Several steps may have given the very same text, and the files of any one will do.
            faults = [wrong_files(trial, author, left) for author in authors]
            self._expect(not all(faults), Promise.FILES, faults[0])

    async def _check_sharing(self) -> None:
        trial = FlowTrial(self.subject)
        results = list[Result[Any]]()

        async def call() -> None:
            results.extend(filter(None, [(await trial.run()).result]))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call)
            tasks.start_soon(call)
        self._expect(not trial.error, Promise.SHARING, f"one of two calls {outcome_of(trial)}")
        makers = {draft: root_of(step) for step in trial.steps for draft in made_by(step)}
        given = [(root_of(step), step.call.message) for step in trial.steps]
        for root, value in given + [(result, result.output) for result in results]:
            for draft in drafts_in(value):
                seen = f"one call got {draft}, which was made in another"
                self._expect(makers.get(draft, root) is root, Promise.SHARING, seen)

    async def _check_state(self, fault: Fault, at: int) -> None:
        """Store a flow's second call, and replay that on a flow which has never been called."""
        if all(is_ours(type(agent)) for agent in agents_within([self.usual.flow])):
            return
        used = await FlowTrial(self.subject, fault, at).run()
        before = f"a call in which {where(used.victim)} failed" if fault else "a first call"
        if used.is_stuck or used.left_running:
            return
        second = (await used.run_again()).result
        if second is None or self.broken.keys() & {Promise.REPLAY, Promise.RESUME}:
            return  # or it would be blamed for what goes wrong in any replay
        replay = await used.resume()
        what = f"ran {where(replay.steps[0])}" if replay.steps else outcome_of(replay)
        self._expect(
            not replay.steps and replay.result and ending_of(replay.result) == ending_of(second),
            Promise.STATE,
            f"after {before}, the next {outcome_of(used)}, but its replay in a new flow {what}",
        )

    async def _check_copy(self) -> None:
        trial = FlowTrial(self.subject)
        for agent in agents_within([trial.flow]):
            if is_ours(type(agent)):
                continue
            try:
                copy = replace(agent, {})
            except Exception as error:
                self._expect(False, Promise.COPY, f"building {agent.name!r} again raised {error!r}")
                return
            seen = f"the copy of {agent.name!r} has another fingerprint"
            self._expect(fingerprint_of(copy) == fingerprint_of(agent), Promise.COPY, seen)
        trial.flow = replace(trial.flow, {})
        await trial.run()
        self._expect(trial.result, Promise.COPY, f"the copy {outcome_of(trial)}")

    def _check_rounds(self) -> None:
        calls = calls_of(self.usual)
        counts = Counter((call.parent, call.agent, call.path) for call in calls)
        for call in calls:
            times = counts[call.parent, call.agent, call.path]
            if call.parent and times > max(2, call.parent.parts.count(call.agent)):
                seen = f"{call.path!r} ran {times} times under that one path"
                self._expect(call.span.is_branch or call.span.label, Promise.LOOP, seen)

    def _check_history(self) -> None:
        for call in calls_of(self.usual):
            result = call.result
            own = [step for step in result.steps if not step.span.is_branch]
            judges = [step for step in own if isinstance(step.output, Verdict)]
            writers = [step for step in own if step.label and step not in judges]
            if result.shape is Shape.LOOP and judges and writers:
                seen = f"{call.path!r} has no history, though {judges[0].name!r} judged its rounds"
                # One verdict may be on the loop's last output, which is no cycle's.
                self._expect(result.history or len(judges) == 1, Promise.HISTORY, seen)

    def _check_diagram(self) -> None:
        agents = list(agents_within([self.usual.flow]))
        for step in self.usual.steps:
            self._expect(
                step.call.agent in agents, Promise.DIAGRAM, f"{where(step)} is in no flow's parts"
            )
        for agent in agents:
            shape = outline(agent)
            for arrow in shape.arrows():
                ends = {arrow.source, arrow.target} - {None}
                seen = f"{agent.name!r} has {len(shape.parts)} parts, and an arrow {arrow[:2]}"
                self._expect(ends <= set(range(len(shape.parts))), Promise.DIAGRAM, seen)
