"""A flow that runs on workers, as an agent."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from functools import partial
from typing import Any

import anyio

from ..core.agents.ask import ask
from ..core.agents.base import BaseAgent, Out
from ..core.agents.fanout import fan_out
from ..core.agents.options import HUMAN
from ..core.journal import JOURNAL
from ..core.journal.basics import WANTS_HISTORY
from ..core.journal.format.codec import adapter_for, complaints
from ..core.journal.format.entries import Entry, ending_to_json, load, restore_ending
from ..core.journal.history import history_to_json, restore_history
from ..core.journal.reader import each_entry
from ..core.journal.rivals import (
    RIVALS_TAG,
    note_starts_elsewhere,
    place_among_rivals,
    refuse_if_started,
)
from ..core.journal.store import RunInfo, Store
from ..core.journal.stored import StoredRun, read_run
from ..core.journal.submit import create_run, hand_in, when_free
from ..core.journal.timers import SHORT_WAIT, sleep_unrecorded
from ..core.kernel.call import Call
from ..core.kernel.effects import effect
from ..core.kernel.failure import mark_of
from ..core.kernel.idempotency import idempotency_key, key_of_place
from ..core.kernel.once import note_run_elsewhere
from ..core.kernel.retries import RetrySeries, retries_round
from ..core.layers.budget import METERS, taking_over
from ..core.layers.cache import CACHE
from ..core.runtime.tasks import uninterrupted
from ..core.values.budget import Budget
from ..core.values.errors import (
    AnswerError,
    BudgetExceeded,
    ConfigError,
    LoopwrightError,
    OwnershipError,
    Paused,
    QuestionExpired,
    RunAbortedError,
    StoreError,
    UnknownRunError,
)
from ..core.values.messages import ToolCall
from ..core.values.question import Question, answer_type, answer_type_name
from ..core.values.result import Result
from ..core.values.snapshot import fingerprint
from ..core.values.times import moment_at
from ..core.values.traits import Shape, Traits
from ..core.workspace import files_of
from .payloads import WOKEN_BY_CALLER
from .queue import QueueClient, RunQueue, queue_of
from .spending import RemoteSpending

logger = logging.getLogger("loopwright")
_TALLY_SECONDS = 1.0
_ATTEMPTS_TAG = "loopwright.attempts"  # the same for the runs of all the attempts of one step


class RemoteFlow(BaseAgent[Any, Out]):
    """A flow that a fleet's workers serve, as `fleet.flow(name)` gives it. Each call is one run.

    Its usage counts here, and the budgets here bind it. Its questions are asked here, and its
    errors are raised here with their whole path. Cancellation stops the run, and waits a few
    seconds to learn what it spent. A stored caller that resumes finds the same run again.
    """

    _call_traits = Traits(kind="remote", shape=Shape.REMOTE)

    def __init__(self, fleet: QueueClient, name: str, *, returns: Any = Any) -> None:
        super().__init__(name=name)
        self._queue = queue_of(fleet)
        self._flow = name  # kept apart, because a copy of an agent may be renamed
        self._returns = returns

    async def _run(self, call: Call, message: Any) -> Any:
        if files_of(call) is not None:
            raise ConfigError(
                f"{self._flow!r} runs on a worker, which cannot reach this workspace. Run the flow "
                "in this process, or have a step of the worker's flow pass workspace= itself."
            )
        if (cache := CACHE.of(call)) is not None and cache.mode == "replay":
            raise ConfigError(
                f"A cache does not reach the workers of {self._flow!r}, so in replay mode they "
                "would still ask their models. Replay the flow itself, in this process."
            )
        run = _RemoteRun(self._queue, self._flow, call, message, self._decoded_draft)
        call.result.run_id = call.result.run_id or run.id
        given = call.recorder and fingerprint(message)
        answers: dict[str, Any] = {}
        while True:
            end = await effect(call, partial(run.advance, answers), given, "remote")
            if asked := end.get("questions"):
                # The run must go on when it is due, with the answers that there are by then.
                due = moment_at(end.get("due"))
                replies = await fan_out(call, [partial(_ask, question, due) for question in asked])
                answers = {key: answer for reply in replies for key, answer in reply.items()}
            elif "refused" in end and await run.has_more_budget():
                answers = {}
            else:
                break
        run.finish(end)
        restore_ending(call.result, end)
        restore_history(call.result, end, self._decoded_draft)
        if "refused" in end:
            call.span.hide_refusal()
        call.result.feedback = end["feedback"]
        call.keep(end["output"])
        return decoded(call.result, self._returns)

    def _decoded_draft(self, draft: Any) -> Any:
        unfinished = Result(draft)
        unfinished.completed = False
        return decoded(unfinished, self._returns)

    def _input_hint(self) -> Any:
        return Any

    def _work_so_far(self, call: Call) -> Any:
        return call.result.output


class _RemoteRun:
    """The stored run behind one call."""

    def __init__(
        self, queue: RunQueue, flow: str, call: Call, message: Any, decode: Callable[[Any], Any]
    ) -> None:
        self._decode = decode
        self._queue = queue
        self._store = queue.store
        self._flow = flow
        self._call = call
        self._message = message
        self._key = idempotency_key(call)
        # Every attempt of a Retry has that key, but starts afresh, as it would in this process.
        attempts = [each.span.place for each in call.lineage() if each.shares_key]
        self.id = f"{flow}-{fingerprint([self._key, attempts])[:24]}"
        self._tags = {_ATTEMPTS_TAG: key_of_place(call, flow)} if attempts else {}
        self._spending = RemoteSpending(call, self._store, self.id)
        self._refusal: BudgetExceeded | None = None  # that this very call has met
        self._is_abandoned = False
        journal = JOURNAL.of(call)
        self._may_have_old_share = journal is not None and not journal.is_new
        self._goes_on = False  # although the run has finished
        refuse = partial(refuse_if_started, self._store, self.id)
        self._in_series, self._repeated = note_run_elsewhere(call, self.id, refuse)

    async def advance(self, answers: Mapping[str, Any], _: object) -> Entry:
        """Follow the run until it ends or pauses, and return which, as JSON."""
        await self._queue.connection.check()
        try:
            run = await self._follow_through_sleeps(answers)
            with suppress(BudgetExceeded):  # there is no more, so its ending stands
                while self._spending.needs_more:
                    run = await self._follow_through_sleeps({})
        except BaseException as error:
            await self._abandon_if_cancelled(error)  # it may be running for an earlier caller
            raise
        result = run.result
        # Only the worker can check an answer of the flow's own type. A person can try again.
        refused = isinstance(run.refusal, AnswerError) and HUMAN.of(self._call) is None
        if run.questions and (run.refusal is None or refused):
            due = result.error.due if isinstance(result.error, Paused) else None
            asked = [_to_json(question, run.refusal) for question in run.questions]
            return {"questions": asked, "due": due and due.timestamp()}
        started = [] if self._in_series is None else await _started_once(self._store, self.id)
        note_starts_elsewhere(self._call, self.id, started)
        if result.error is not None:
            restore_history(self._call.result, history_to_json(result), self._decode)
            raise self._as_own(run.refusal or result.error)
        end = {"output": result.output, "feedback": result.feedback} | ending_to_json(result)
        if not result.completed and (refusal := await self._spending.caught_refusal()):
            self._refusal = refusal
            end["refused"] = True
        elif self._in_series is not None:
            end["started"] = started
        return end | history_to_json(result)

    def finish(self, end: Entry) -> None:
        """Tell the attempts round the call what its run has started, in a replay too."""
        if self._in_series is not None and "started" in end:
            self._in_series.finish(frozenset(end["started"]))

    async def has_more_budget(self) -> bool:
        """Say whether a run that the caller's budget cut short may now go on.

        The refusal is recorded as that of a request would be. So a replay meets it again, until a
        larger budget reopens it.
        """

        async def refuse(_: object) -> None:
            if self._refusal is not None:
                raise self._refusal

        try:
            await effect(self._call, refuse, None, "budget")
        except BudgetExceeded:
            return False
        self._goes_on = True
        return True

    async def _follow_through_sleeps(self, answers: Mapping[str, Any]) -> StoredRun:
        """Sleep here whenever the run is left asleep, so that the caller can pause meanwhile."""
        while True:
            run = await self._follow(answers)
            pause = run.result.error
            if run.questions or not isinstance(pause, Paused) or pause.due is None:
                return run
            soonest = time.time() + SHORT_WAIT / 2  # the worker's clock may be behind this one
            await sleep_unrecorded(self._call, max(pause.due.timestamp(), soonest))
            answers = {}

    async def _follow(self, answers: Mapping[str, Any]) -> StoredRun:
        """Queue the run within its share of the budgets, and wait until it ends or pauses."""
        is_budgeted = bool(METERS.of(self._call))
        if is_budgeted:
            await self._see_out_old_share()
            await self._spending.tally()
        async with self._spending.allowance() as budget:
            try:
                with suppress(RunAbortedError):
                    await self._submit(answers, budget)
                while is_budgeted:
                    with anyio.move_on_after(_TALLY_SECONDS) as waited:
                        await self._queue.connection.reply(self.id)
                    await self._spending.tally()
                    if not waited.cancelled_caught:
                        break
                run = await self._queue.outcome(self.id, steps=False, is_nested=True)
            except BaseException as error:
                await self._abandon_if_cancelled(error)  # before its share is released
                raise
            self._settle(run)
            return run

    async def _see_out_old_share(self) -> None:
        """Follow a run to the end of the share that a killed caller gave it out of an account."""
        if not self._may_have_old_share:
            return
        self._may_have_old_share = False
        async with taking_over(self._call, self.id) as has_share:
            if not has_share:
                return
            try:
                with suppress(UnknownRunError):  # the caller was killed before it made the run
                    await self._spending.tally()
                    if await self._queue.status(self.id) in ("pending", "running"):
                        await self._queue.enqueue(self.id)
                        await self._queue.connection.reply(self.id)
                        await self._spending.tally()
            except RunAbortedError:
                pass  # which `_follow` is about to find
            except BaseException as error:
                await self._abandon_if_cancelled(error)
                raise

    async def _submit(self, answers: Mapping[str, Any], budget: Budget | None) -> None:
        store = self._store
        try:
            status = await self._queue.status(self.id)
        except UnknownRunError:
            await self._refuse_to_repeat()
            tags, marks = self._ties()
            create = partial(
                create_run,
                store,
                self.id,
                self._flow,
                self._message,
                budget=budget,
                nonce=self._key,
                history=WANTS_HISTORY.of(self._call),
                tags=tags,
                marks=marks,
            )
            await when_free(create)
        else:
            handing_in = partial(
                hand_in,
                store,
                self.id,
                answers=answers,
                budget=budget,
                lifts_budget=True,
                were_in_time=True,
            )
            if answers:
                await when_free(handing_in)
            elif status == "finished" and not (budget or self._goes_on):
                return
            elif budget or status not in ("pending", "running"):
                with suppress(OwnershipError):  # it has run on while its caller was down
                    await handing_in()
        await self._queue.enqueue(self.id)

    def _ties(self) -> tuple[dict[str, str], Entry]:
        """Return the tags and the header's fields that tie the run to its caller and its rivals."""
        tags = dict(self._tags)
        for series, number, _ in retries_round(self._call):
            tags |= self._tag_of_attempt(series, number)
        marks: Entry = {"nested": True}  # only its caller can give it a share of the budgets
        outer = JOURNAL.of(self._call)
        # Under a budget it wakes by itself, since its share must stay reserved while it sleeps.
        if outer is not None and outer.idle.is_supervised and not METERS.of(self._call):
            marks["nested"] = WOKEN_BY_CALLER
        if outer is not None and outer.store.identity == self._store.identity:
            marks["inside"] = outer.run_id  # so that it is erased with that run, and pruned after
            marks["inside_at"] = self._call.recorder and self._call.recorder.key
        if self._in_series and (place := place_among_rivals(self._call, self._in_series.taken)):
            marks["rivals"] = place
            tags[RIVALS_TAG] = place["tag"]
        return tags, marks

    def _tag_of_attempt(self, series: RetrySeries, number: int) -> dict[str, str]:
        """Return the tag of the runs like this one, in one attempt of a retry loop in user code."""
        mark = self._in_series and self._in_series.mark
        return {f"{_ATTEMPTS_TAG}.{series.id}": fingerprint([number, mark])[:24]}

    async def _refuse_to_repeat(self) -> None:
        """Refuse a new attempt if an earlier one's run began an effect that starts only once.

        In one process, attempts share such a start. But each of these is a run of its own.
        """
        attempts = list(await self._store.runs(tags=self._tags)) if self._tags else []
        for run_id in self._repeated:
            with suppress(UnknownRunError):  # it failed before it had a run
                attempts.append(await self._store.run(run_id))
        await self._refuse_if_any_started(attempts)
        # A resume does not meet the runs of rounds that a checkpoint covers, so ask the store.
        for series, _, _ in retries_round(self._call):
            for number in series.followed:
                tag = self._tag_of_attempt(series, number)
                if (search := tuple(tag.values())) not in series.cleared:
                    runs = await self._store.runs(tags=tag)
                    await self._refuse_if_any_started(runs)
                    if all(run.status in ("finished", "failed") for run in runs):
                        series.cleared.add(search)

    async def _refuse_if_any_started(self, attempts: Iterable[RunInfo]) -> None:
        for earlier in attempts:
            if earlier.run_id == self.id:
                continue
            if steps := await _started_once(self._store, earlier.run_id):
                raise ConfigError(
                    f"{self._call.path!r} is not tried again: its run {earlier.run_id!r} "
                    f"({earlier.status}) began {steps[0]!r}, which runs at most once, and a new "
                    "run would repeat that. Put the Retry inside the workers' flow, or continue "
                    f"that run with fleet.resume({earlier.run_id!r})."
                )

    async def _abandon_if_cancelled(self, error: BaseException) -> None:
        if not isinstance(error, Exception) and not self._is_abandoned:
            self._is_abandoned = True
            await uninterrupted(self._abandon)

    async def _abandon(self) -> None:
        """Stop the run, unless its caller only pauses, or has a new owner who is waiting for it."""
        if (journal := JOURNAL.of(self._call)) is not None and journal.idle.has_paused:
            return
        if (recorder := self._call.recorder) is not None:
            try:
                await recorder.flush()
            except OwnershipError:
                return
            except StoreError:
                pass
        await self._stop()

    async def _stop(self) -> None:
        try:
            await self._queue.cancel(self.id)
            await self._spending.tally()
            self._settle(await read_run(self.id, store=self._store, steps=False))
        except UnknownRunError:
            pass
        except LoopwrightError as error:
            logger.warning("Run %r could not be stopped: %s", self.id, error)

    def _settle(self, run: StoredRun) -> None:
        self._spending.charge(run.result.usage)
        self._call.keep(run.result.output)

    def _as_own(self, error: Exception) -> Exception:
        """Make the run's error one that was raised inside this call."""
        call = self._call
        path = mark_of(error).path
        if isinstance(error, BudgetExceeded):
            error = self._spending.refusal(error)
        mark = mark_of(error)
        mark.path = call.path + path.removeprefix(self._flow)
        mark.heading_for = call.result
        error.__notes__ = [f"in step {mark.path}"]
        return error


async def _started_once(store: Store, run_id: str) -> list[str]:
    """Return the names of the at-most-once and approved effects that the run began."""
    names: dict[str, None] = {}

    def take(key: str, body: str) -> None:
        if '"once":' in body and (entry := load(run_id, key, body)).get("once"):
            names[str(entry.get("name", key))] = None

    await each_entry(store, run_id, take)
    return list(names)


def decoded(result: Result[Any], returns: Any) -> Any:
    """Return a stored output as its type. Work that was cut short stays as it is."""
    if returns is Any:
        return result.output
    try:
        return adapter_for(returns).validate_python(result.output, by_name=True)
    except ValueError as error:
        if not result.completed:
            return result.output
        raise ConfigError(
            f"The output of {result.name!r} does not fit returns={returns!r} ({complaints(error)})."
        ) from None


def _to_json(question: Question, refusal: Exception | None) -> Entry:
    is_call = isinstance(question.data, ToolCall)
    again = refusal is not None and question.id in str(refusal)
    return {
        "id": question.id,
        "text": f"{question.text}\n\n{refusal}" if again else question.text,
        "returns": answer_type_name(question.returns),
        **({"call": asdict(question.data)} if is_call else {"data": question.data}),
    }


async def _ask(question: Entry, due: datetime | None, _: object) -> dict[str, Any]:
    """Return the answer under its question's id, or nothing if none comes before `due`."""
    data = ToolCall(**question["call"]) if "call" in question else question["data"]
    returns = answer_type(question["returns"])
    try:
        return {question["id"]: await ask(question["text"], returns, data, expires=due)}
    except QuestionExpired:
        return {}
