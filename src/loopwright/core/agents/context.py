"""What a flow can do while it runs: the API on which every combinator is written."""

from __future__ import annotations

import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any, Literal, Protocol, TypeVar, TypeVarTuple

import anyio

from ..journal.basics import CLIENT, recorded_ending
from ..kernel.call import Callee, new_call
from ..kernel.deadlines import BUDGET_DEADLINES
from ..kernel.effects import effect
from ..layers import budget, events, hooks
from ..layers.events.channels import publish
from ..layers.forks import Attempt
from ..layers.inbox import SCREENS, claim_inbox
from ..layers.memory.session import HELD_LOCKS
from ..layers.withholding import Gate, Withholding, hide_sources
from ..values import checks
from ..values.assignment import is_same
from ..values.budget import Budget
from ..values.errors import BudgetExceeded, ConfigError, is_catchable
from ..values.loop_rules import LoopRules, Returns, Revise
from ..values.result import Result, is_denied
from ..values.span import OBSERVER, Role
from ..values.stops import Stopped
from ..values.traits import Shape
from ..values.verdict import verdict_in
from ..values.withheld import TakenOut
from ..workspace import files_of
from . import features
from .base import AgentLike, BaseAgent
from .current_cycle import notes_round, replace_drafts, replace_tasks
from .cursor import Cursor
from .flow_loop import FlowLoop
from .functions import awaitable
from .loop_tree import loops_round
from .rounds import FIRST_MESSAGE, Rounds
from .unfinished import FlowEnded

T = TypeVar("T")
Item = TypeVar("Item")
Step = TypeVar("Step", bound=Callee)
Args = TypeVarTuple("Args")

_JUDGE = Role.JUDGE  # an enum's members are slow to look up


class _Lock(Protocol):
    def acquire(self) -> Awaitable[object]: ...

    def release(self) -> object: ...


class FlowContext(Cursor):
    """What `Flow.orchestrate` runs its children through.

    A context runs one child at a time, and gives each the next place. So a resume finds every
    recorded result again, as long as the flow's own code takes the same way when it is given the
    same results. Each round and each parallel branch has a context of its own.

    Attributes:
        number: Which round or branch this is, from 1. It is 0 for the flow's own context.
    """

    __slots__ = ()

    def step(
        self,
        agent: AgentLike,
        message: Any,
        # Not keyword-only: Python looks such defaults up by name in every call, which a step feels.
        timeout: float | None = None,
        label: str | None = None,
        index: int | None = None,
        is_work: bool = True,
        keep_going: bool = False,
    ) -> Awaitable[Result[Any]]:
        """Run a child, and give its `Result`.

        A guard's denial ends the flow here. So does a `message` that is, or holds, an earlier
        step's rejected or missing work: the flow then has that work, and that step's reason.

        Args:
            timeout: Seconds after which it is cancelled with a `TimeoutError`, and leaves no
                trace in any conversation. A replay agrees on whether it was in time.
            label: The word before its name in paths, in place of the round's or the branch's.
            index: Its place in this context, for a flow that skips parts. Indexes must rise.
            is_work: False for a child whose output is never the work so far, such as a selector.
            keep_going: The flow deals with this child's ending itself. A denial is returned, and
                its work may go on to other steps even if it is rejected or missing.
        """
        if self._unfinished.held and is_work:
            self._unfinished.hand_to(agent, message)
        if index is None:
            index = self._index
        elif index < self._index:
            raise ConfigError(f"{self._call.path!r} has used the index {index}. Use a higher one.")
        self._index = index + 1
        place = (self._label if label is None else label, self.number, index)
        if timeout is not None:
            work = self._timed(agent, message, place, is_work, timeout)
        elif self._is_simple and is_work and not keep_going and isinstance(agent, Callee):
            call = self._call
            latest = self._latest
            if latest is not None and not latest.done:
                self._refuse_if_busy()
            # With no hook or deadline round it, the child can itself tell of a bad ending. A
            # coroutine here to wait for that would add a tenth to every plain step.
            child = self._latest = new_call(agent, message, call, place, call.scope)
            return child.invoke(self._unfinished)
        else:
            work = self._begin(agent, message, place, is_work)
        return self._noting(work, message, keep_going)

    async def _noting(
        self, step: Awaitable[Result[Any]], message: Any, keep_going: bool
    ) -> Result[Any]:
        result = await step
        if not result.completed:
            self._unfinished.note(result, message, keep_going=keep_going)
        return result

    async def judge(self, agent: AgentLike, draft: Any, *, keep_going: bool = False) -> Result[Any]:
        """Run a child that looks at the work. Step hooks pass over it, and it is never the work.

        In a round, the draft and the reply become that cycle's record: a `Verdict` or a bool
        accepts or rejects the draft, and anything else is feedback. Once the loop has ended, a
        step that is given its rejected draft ends the flow. Outside any loop, so does a step that
        is given it without the feedback, but a bool about the flow's own message rejects nothing.
        A guard's denial ends the flow at once. With `keep_going`, none of these does.
        """
        rounds = self._rounds
        latest = self._latest if self._has_judged else None
        follows_judge = latest is not None and latest.span.role is _JUDGE
        if rounds is not None and rounds.is_new_draft(follows_judge):
            rounds.record(draft)
        place = (self._label, self.number, self._next_index() if self._has_judged else OBSERVER)
        self._has_judged = True
        child = self._child(agent, draft, place, self._outer)
        child.span.take_role(_JUDGE)
        loop: FlowLoop[Any] | None = rounds or next(loops_round(self._call, child), None)
        shown = None
        if loop is not None and self._unfinished.held:
            shown = self._unfinished.take_out(draft)
            loop.under_review.add(shown)
        if self._lane is not self._call:
            self._call.span.infer_shape(Shape.CONTEST)
        result = await (child.begin() if rounds is None else rounds.review(child, keep_going))
        if not keep_going and is_denied(result):
            raise FlowEnded(result)
        if loop is None:
            task = self._call.given
            self._unfinished.note_reply(
                draft, result.output, task, follows_judge=follows_judge, keep_going=keep_going
            )
        elif shown and (keep_going or (rounds is None and verdict_in(result.output))):
            loop.under_review.forget(shown)  # it has no record of what a branch's judge approves
        return result

    async def attempt(
        self, agent: AgentLike, message: Any, *, same_key: bool = True, keep_going: bool = False
    ) -> Result[Any]:
        """Run a child whose failure leaves no trace in any conversation.

        Attempts are numbered until one succeeds. Those of the same agent share one idempotency
        key, unless `same_key` is false. If the flow gives up, a resume tries them all again.
        What is `at_most_once` or approved starts in only one of them.
        Denials, rejected work and `keep_going` are as for `step`.
        """
        self._unfinished.hand_to(agent, message)
        async with Attempt(self._lane):
            result = await self._next_attempt(agent, message, same_key).begin()
        self._attempts = None
        self._unfinished.note(result, message, keep_going=keep_going)
        return result

    def catches(self, error: BaseException, on: Callable[[Any], object] | None = None) -> bool:
        """Say whether the flow may go on after this failure, and `on(error)` wants it to.

        A cancellation, a pause, a spent budget and a failure of the store are never caught. The
        answer is recorded, because a replayed exception is only a copy.
        """

        def test(error: BaseException) -> object:
            return is_catchable(error) and (on is None or on(error))

        recorder = self._call.recorder
        return bool(test(error)) if recorder is None else recorder.catches(error, test)

    def rounds(
        self,
        label: str,
        limit: float = math.inf,
        *,
        task: Any = FIRST_MESSAGE,
        steps: Sequence[BaseAgent[Any, Any]] = (),
        patience: int | None = None,
        returns: Returns = "steps",
        revise: Revise = "latest",
    ) -> Rounds[FlowContext]:
        """Start a loop, which yields a context for each round and runs in constant memory.

        Args:
            task: What a `Writer`, a `Critic` and `current_cycle()` take for the loop's task. By
                default it is the message of the first step.
            steps: What each round begins with, if a deploy may add some. Run `rounds.steps`.
            patience: As for `CycleFlow`, once the flow asks `stop_reason()`.
            returns: Likewise, once it returns `finish()`.
            revise: Likewise.
        """
        rules = LoopRules(limit, patience, returns, revise)
        if not self.number:
            self._call.span.infer_shape(Shape.LOOP)
        rounds = self._loop(label, rules, task)
        rounds.steps = steps
        return rounds

    async def parallel(
        self,
        items: Iterable[Item] | AsyncIterable[Item],
        job: Callable[[FlowContext, Item], Awaitable[Any]],
        *,
        label: str = "branch",
        concurrency: int | None = None,
        errors: Literal["raise", "collect"] = "raise",
        fresh: bool = False,
        keep_conversation: Callable[[list[Any]], int | None] | None = None,
    ) -> list[Any]:
        """Run `job(branch, item)` for the items side by side, and return the values in order.

        Args:
            concurrency: The most jobs at once. Items are read only as places come free.
            errors: `"raise"` cancels the other jobs and raises the first failure. `"collect"`
                puts the exception in its job's place. The flow is then not completed if its
                output holds the exception, or if that is a spent budget.
            fresh: Whether each branch starts with no conversations.
            keep_conversation: Picks, however the jobs end, the index of the one branch whose
                conversations go on. It gets the values, with `None` for unfinished jobs. By
                default, or if it returns `None`, each branch's turns are appended in order.
        """
        from .fanout import fan_out, map_lazily

        checks.choice("errors", errors, ("raise", "collect"))
        if concurrency is not None:
            checks.count("concurrency", concurrency)
        if self._call.recorder is not None:
            from ..journal.set_order import has_loose_order, map_in_recorded_order

            if has_loose_order(items):
                options: Any = {"label": label, "concurrency": concurrency, "errors": errors}
                options |= {"fresh": fresh, "keep_conversation": keep_conversation}
                again = partial(self.parallel, job=job, **options)
                return await map_in_recorded_order(self._lane, items, again)
        ended: dict[int, FlowEnded] = {}
        are_rivals = keep_conversation is not None
        if not self.number:
            self._call.span.infer_shape(Shape.MAP if fresh else Shape.PARALLEL)
        jobs = map_lazily(self._as_jobs(job, label, ended, are_rivals=are_rivals), items)
        collect = errors == "collect"
        values: list[Any] = await self._branching(
            fan_out(
                self._lane,
                jobs,
                concurrency=concurrency,
                collect=collect,
                fresh=fresh,
                keep=keep_conversation,
            )
        )
        if ended:
            raise ended[min(ended)]
        if collect:
            failures = tuple(value for value in values if isinstance(value, Exception))
            self._unfinished.failures = failures
            if any(isinstance(failure, BudgetExceeded) for failure in failures):
                self._call.result.completed = False
        return values

    async def race(
        self,
        items: Iterable[Item],
        job: Callable[[FlowContext, Item], Awaitable[T]],
        *,
        label: str = "branch",
        stagger: float = 0,
    ) -> T:
        """Run `job(branch, item)` side by side, return the first success, and cancel the rest.

        Each job starts `stagger` seconds after the one before, or as soon as that one has lost.
        A `Result` that is not completed wins only if nothing succeeds. If all fail, the first
        job's failure is raised, and a spent budget is raised at once. The winner is recorded, and
        only its conversations go on.
        """
        from .fanout import first_success

        if stagger != 0:
            checks.amount("stagger", stagger)
        ended: dict[int, FlowEnded] = {}
        if not (jobs := list(map(self._as_jobs(job, label, ended, are_rivals=True), items))):
            raise ConfigError(
                f"{self._call.path!r} has a race with no items. Give it at least one."
            )
        value: T = await self._branching(first_success(self._lane, jobs, stagger))
        for ending in ended.values():
            if value is ending.step:
                raise ending
        return value

    async def choose(self, function: Callable[[], T | Awaitable[T]]) -> T:
        """Call a function whose answer may vary, such as a coin toss, and record the answer.

        It may return one of the flow's parts, or any value that a step could.
        """
        from ..journal.format.choices import ChoiceCodec

        self._refuse_if_busy()
        work = awaitable(function, blocking=False)
        tag = f"{self._lane.prefix}choice"
        codec = ChoiceCodec(function, self._call.parts)
        value: T = await effect(self._call, lambda _: work(), None, tag, codec, final=True)
        return value

    async def sleep(self, seconds: float) -> None:
        """Wait. A stored run records the deadline, so a resume waits only for what is left."""
        from ..journal.timers import Wait, sleep_in
        from ..values.times import seconds_in

        if seconds == math.inf:
            await anyio.sleep_forever()
        await sleep_in(self._lane, Wait(seconds_in("seconds", seconds)), is_flow=True)

    @asynccontextmanager
    async def holding(self, lock: _Lock) -> AsyncIterator[None]:
        """Hold a place in a semaphore, and give it up early if the flow waits for a person.

        A flow beneath one that holds the same semaphore shares its place: waiting would deadlock.
        """
        lane = self._lane
        scope = lane.scope
        waiter = lane if isinstance(lane, features.Branch) else self._call
        with ExitStack() as held:
            if lock not in HELD_LOCKS.of(lane):
                await lock.acquire()
                held.callback(lock.release)
                HELD_LOCKS.set(lane, (*HELD_LOCKS.of(lane), lock))
                waiter.on_idle += (held.close,)
            try:
                yield
            finally:
                lane.scope = scope
                waiter.on_idle = tuple(each for each in waiter.on_idle if each != held.close)

    def withhold(self, *, keep_turns: bool = True, may_leave: Gate | None = None) -> Withholding:
        """Keep what the children in a `with` block say from everyone but this flow.

        Their events say only what happens, and their results are emptied when the block ends.
        Conversations keep their tool calls with the results, and the reply that the flow passes
        to the block's `release(output)`. Without `keep_turns`, they neither read nor leave any.
        A call of a client's tool goes out only if `may_leave` says so of its arguments, as a text.
        """
        return Withholding(self._lane, keep_turns=keep_turns, may_leave=may_leave)

    async def seal(self, work: Callable[[], Awaitable[T]], *, is_input: bool = False) -> T:
        """Run `work()`, whose steps are all withheld, and then keep only its value in the store.

        A replay gives that value, and any ending that the work has set. The flow may seal its
        output once, and before that, with `is_input`, the checks on its message.
        """
        call = self._call
        given = call.given

        async def work_and_note() -> T:  # a seal has what this leaves in the loops' notes
            value = await work()
            if is_input and not is_same(value, given):
                replace_drafts(call, given, value)
            return value

        if call.recorder is None or (record := features.record_of(call)) is None:
            value = await work_and_note()
        else:
            from ..journal.seals import sealed

            value = await sealed(record, work_and_note, list(notes_round(call)), is_input=is_input)
        is_changed = is_input and call.parent is not None and not is_same(value, given)
        if is_changed and (taken_out := TakenOut(given, value)):
            hide_sources(call, taken_out, value)
        return value

    async def replace_tasks(self, change: Callable[[Any], Awaitable[Any]]) -> None:
        """Have writers, judges and `current_cycle()` read `change(task)` in the flows round this.

        `change` also gets each message that was sent to such a flow, which adds to its task.
        """
        await replace_tasks(self._call, change)

    def add_budget(self, limit: Budget) -> None:
        """Put the rest of this call under a budget. See `within_budget` for its seconds."""
        budget.open_meter(self._call, limit)

    def within_budget(self, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Run `work()`, or raise `BudgetExceeded` when this call's budget runs out of seconds.

        A replay skips all of a work that ran out of time, so keep nothing from inside it.
        """
        return budget.within_budget(self._lane, work)

    def timed(self, work: Callable[[*Args], Awaitable[T]]) -> Callable[[*Args], Awaitable[T]]:
        """Return a function that runs `within_budget` each time that it is called."""
        if BUDGET_DEADLINES not in self._lane.scope:  # no budget has seconds
            return work
        return lambda *args: self.within_budget(partial(work, *args))

    def claim_messages(self) -> Callable[[], Awaitable[list[Any]]] | None:
        """Make this flow the loop that takes what is sent to its run, in place of any beneath it.

        Returns a function that gives the messages sent since it was last awaited. It is `None` if
        nothing can be sent, or if a loop above has the claim.
        """
        reader = claim_inbox(self._call)
        return reader.take if reader else None

    def screen_messages(self, screen: Callable[[Any], Awaitable[Any]]) -> None:
        """Pass each message that a loop beneath takes through `screen`, which may also raise."""
        SCREENS.set(self._lane, (*SCREENS.of(self._lane), screen))

    @property
    def client(self) -> features.Client:
        """The call's `client=`. Set it to give the later steps another, as a guard does."""
        return CLIENT.of(self._lane) or features.Client()

    @client.setter
    def client(self, client: features.Client) -> None:
        CLIENT.set(self._lane, client)

    def keep(self, output: Any) -> None:
        """Set the output that an abort or a failure would leave, in place of the latest step's.

        A workspace would be left with the files that it has now.
        """
        self._call.keep(output)
        self._call.span.keep_output()
        if (files := files_of(self._call)) is not None:
            files.note_kept(self._call)

    def end(
        self, stopped: Stopped | None = None, *, completed: bool, rejected: bool = False
    ) -> None:
        """Say why the flow stopped, and whether its output is finished work.

        Without this, a flow is completed if all its steps were, or ends as the child whose
        `Result` it returns. An output that is `rejected` goes on only to a judge.
        """
        self._call.end(stopped, completed=completed, rejected=rejected)

    def share(self, state: object) -> None:
        """Let the calls beneath this one find `state`, with `current_call().shared(its_class)`."""
        self._call.local = state

    def publish(self, kind: type[events.Event], /, **fields: Any) -> Awaitable[None]:
        """Send an event of this class from the flow's path, and wait for slow readers."""
        return publish(self._call, kind, **fields)

    async def alter(self, hook: str, message: Any) -> Any:
        """Pass a message through the hooks of this name, which the flow's `Traits` declare."""
        return await hooks.alter(self._call, hook, message, self._lane.prefix)

    async def notify(self, hook: str, value: Any) -> None:
        """Show a value to the hooks of this name, which the flow's `Traits` declare."""
        await hooks.notify(self._call, hook, value, prefix=self._lane.prefix)

    @property
    def result(self) -> Result[Any]:
        """The flow's own result, which fills in as it goes."""
        return self._call.result

    async def steps_to_take(self, steps: Sequence[Step]) -> Sequence[Step]:
        """Return those of its steps that a flow with no rounds should run, one after another.

        That is all, except in a call that a loop made before a deploy added some.
        """
        if self._call.recorder is None or not self._call.recorder.replaying:
            return steps
        if self.number or self._index or (record := features.record_of(self._call)) is None:
            return steps
        from ..journal.added_steps import steps_of_call

        return await steps_of_call(record, steps)

    @property
    def is_replay(self) -> bool:
        """Whether this call finished in an earlier run, so that its children will do no work."""
        return self._call.recorder is not None and self._call.recorder.has_ended

    @property
    def recorded_ending(self) -> Result[None] | None:
        """How a call that `is_replay` ended then: its `stopped`, `completed` and `cycles`."""
        return recorded_ending(self._call)
