"""Running a flow on stand-in parts, with something going wrong at one of its steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import anyio

from ..core.agents.ask import ask
from ..core.agents.base import AgentLike, BaseAgent
from ..core.agents.context import FlowContext
from ..core.agents.current import current_call
from ..core.agents.flow import Flow
from ..core.agents.functions import as_agent
from ..core.agents.run import Run
from ..core.kernel.call import CURRENT, Call
from ..core.kernel.idempotency import idempotency_key
from ..core.layers.budget import reserve
from ..core.layers.memory.memory import Memory
from ..core.values.errors import ConfigError
from ..core.values.result import Result
from ..core.values.stops import StoppedByGuard, StoppedByLimit
from ..core.values.traits import Traits
from ..core.values.usage import Usage
from ..core.workspace import files_of
from .clock import Clock
from .scratch_store import ScratchStore

Build = Callable[[Callable[..., BaseAgent[Any, Any]]], AgentLike]
# "outage" fails the step and every later one. "unfinished" gives a result that is not completed.
Fault = Literal["", "slow", "failure", "outage", "unfinished", "denial", "abort", "question"]

MAX_STEPS = 100
PATIENCE = 1200  # simulated seconds with no step, after which a flow counts as stuck
QUESTION = "May check_flow go on?"
_RUN_ID = "check"
_COST = Usage(input_tokens=1, output_tokens=1, requests=1, cost=0.0001)


class PlannedFailure(Exception):
    """What a stand-in raises when it is its turn to fail."""


@dataclass
class Step:
    """One call of a stand-in that really did its work, and was not replayed."""

    call: Call
    key: str
    snapshot: ScratchStore | None  # the store as a crash during this step would leave it
    finished_before: list[Step]
    is_recorded: bool = False
    files: frozenset[str] = frozenset()  # in a workspace, all that were there when it ended
    own_file: str = ""

    @property
    def place(self) -> tuple[str, str]:
        """The same in every resume. Attempts share a key, but not a path."""
        return self.key, self.call.path

    @property
    def has_finished(self) -> bool:
        return self.call.done and not self.call.span.interrupted


@dataclass
class Subject:
    """The flow under test, and what all its trials share."""

    build: Build
    message: Any
    options: Mapping[str, Any]
    clock: Clock
    serials: count[int] = field(default_factory=lambda: count(1))


class FlowTrial:
    """One call of a newly built flow, in which step number `at` meets the fault."""

    def __init__(self, subject: Subject, fault: Fault = "", at: int = -1) -> None:
        self.subject = subject
        self.fault = fault
        self.at = at
        self.parts: list[BaseAgent[Any, Any]] = []
        self.steps: list[Step] = []
        self.store: ScratchStore | None = None
        self.result: Result[Any] | None = None
        self.error: Exception | None = None
        self.is_stuck = False
        self.left_running: list[Step] = []
        self.asks_at: tuple[str, str] | None = None
        self.flow = as_agent(subject.build(self._part))
        self._runs: list[Run[Any]] = []

    @property
    def victim(self) -> Step | None:
        """The step that met the fault, unless the flow took a shorter way this time."""
        return self.steps[self.at] if 0 <= self.at < len(self.steps) else None

    @property
    def _is_too_long(self) -> bool:
        return len(self.steps) > MAX_STEPS * len(self._runs)

    async def run(self, store: ScratchStore | None = None, **options: Any) -> FlowTrial:
        """Call the flow, or resume it if the store has its run, and keep the outcome."""
        self.store = store
        options = {**self.subject.options, "memory": Memory(), **options}
        if store is not None:
            options |= {"store": store, "run_id": _RUN_ID}
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch, tasks.cancel_scope)
            try:
                async with self.flow.start(self.subject.message, **options) as run:
                    self._runs.append(run)
                    self.result = await run.result()
            except Exception as error:
                self.error = error
            self.left_running = [step for step in self.steps if not step.call.done]
            tasks.cancel_scope.cancel()
        if self._is_too_long:
            raise ConfigError(
                f"{self.flow.name!r} ran over {MAX_STEPS} steps in one call, and check_flow runs "
                "it several times for each. Build a smaller one, with about three rounds or items."
            )
        return self

    async def resume(self, store: ScratchStore | None = None, **options: Any) -> FlowTrial:
        """Go on with the stored run in a new flow, as another process would."""
        later = FlowTrial(self.subject)
        store = store or self.store
        assert store is not None
        later.asks_at = self.asks_at
        return await later.run(store.copy(), **options)

    async def run_again(self) -> FlowTrial:
        """Call the same flow once more, as a new stored run in which nothing goes wrong."""
        self.fault = ""
        self.at = -1
        self.steps = []
        self._runs = []
        self.result = self.error = None
        return await self.run(ScratchStore())

    async def _watch(self, scope: anyio.CancelScope) -> None:
        seen = quiet = 0
        while quiet < PATIENCE:
            await anyio.sleep(1)
            seen, quiet = len(self.steps), quiet + 1 if seen == len(self.steps) else 0
        self.is_stuck = True
        scope.cancel()

    def _part(self, work: AgentLike | None = None, /, *, name: str | None = None) -> Flow[Any, Any]:
        inner = None if work is None else as_agent(work, blocking=False)
        usual = f"part {len(self.parts) + 1}" if inner is None else inner.name
        self.parts.append(part := _StandIn(self, inner, name or usual))
        return part

    async def perform(self, call: Call) -> Step:
        """Do a stand-in's work: spend one request, take a moment, and meet the fault."""
        number = len(self.steps)
        finished = [step for step in self.steps if step.is_recorded]
        step = Step(call, idempotency_key(call), self.store and self.store.copy(), finished)
        self.steps.append(step)
        is_hit = number == self.at or (self.fault == "outage" and number > self.at)
        fault = "abort" if self._is_too_long else self.fault if is_hit else ""
        if fault == "question":
            self.asks_at = step.place
            return step
        async with reserve(payer := _current()):
            payer.spend(_COST)
        await anyio.sleep(0.001 + number / 10_000)  # of those side by side, the first ends first
        if fault == "abort":
            for run in self._runs:
                run.abort()
            await anyio.sleep_forever()
        if fault == "slow":  # for two days, in leaps, so that deadlines pass in their order
            for power in range(13):
                await anyio.sleep(0.01)
                self.subject.clock.now += 0.01 * 4**power
            await anyio.sleep(0.01)
        if all(run.done for run in self._runs):  # left running: its errors would only be noise
            await anyio.sleep_forever()
        if fault in ("failure", "outage"):
            raise PlannedFailure(f"check_flow made {call.path!r} fail.")
        return step


class _StandIn(Flow[Any, Any]):
    """A part that tells its trial of each call, and then gives a new text or runs `inner`.

    The trial's work is a step of its own, which a journal replays. So the trial hears only of
    work that is really done, whatever `inner` is.
    """

    traits = Traits(kind="part")

    def __init__(self, trial: FlowTrial, inner: BaseAgent[Any, Any] | None, name: str) -> None:
        if inner is None:
            super().__init__(name=name)
        else:
            super().__init__([inner], name=name)
        self._trial = trial

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        trial = self._trial
        call = _current()
        done = list[Step]()

        async def work(_: object) -> Result[str | None]:
            done.append(await trial.perform(call))
            result: Result[str | None] = Result(f"<draft {next(trial.subject.serials)}>")
            if files_of(call) is not None:
                _write_file(done[0], f"draft {next(trial.subject.serials)}")
            if trial.fault == "denial" and done[0] is trial.victim:
                result.output = None
                result.completed = False
                result.stopped = StoppedByGuard("check_flow denies this.")
            if trial.fault == "unfinished" and done[0] is trial.victim:
                result.completed = False
                result.stopped = StoppedByLimit(1)
            return result

        first = await context.step(work, message, is_work=not self.parts)
        for step in done:
            step.is_recorded = True
        if trial.asks_at == (current_call().key, call.path):
            await ask(QUESTION)
        if not self.parts:
            return first
        last = await context.step(self.parts[0], message)
        if not first.completed:
            context.end(first.stopped, completed=False)
        return last


def _write_file(step: Step, name: str) -> None:
    folder = current_call().workspace
    step.own_file = name
    (folder / step.own_file).touch()
    step.files = frozenset(os.listdir(folder))


def _current() -> Call:
    call = CURRENT.get()
    assert call is not None
    return call
