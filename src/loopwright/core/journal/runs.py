"""The life of a stored run: claimed, started or resumed, and given up with an outcome."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence, Set
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from ..kernel.call import Call
from ..kernel.failure import mark_of
from ..kernel.scope import Key
from ..layers.abort import is_aborted, own_controller
from ..layers.inbox import own_inbox
from ..layers.memory.session import RUN_MEMORIES
from ..runtime.task_starts import TaskStarts
from ..runtime.tasks import Task, uninterrupted
from ..values.budget import Budget
from ..values.changes import changes_to_json
from ..values.errors import (
    AnswerError,
    ConfigError,
    OutcomeUnknown,
    Paused,
    ReplayError,
    StoreError,
    UnknownRunError,
)
from ..values.question import Question
from ..values.snapshot import fingerprint, hash_of_insides
from ..values.stops import StoppedByAbort
from ..values.text import to_plain
from . import JOURNAL
from .answers import offers
from .basics import STORE, STORED_MESSAGE
from .client import settle_client
from .closing import close_in_time, release, within_seconds
from .conversations import RecordedMemories, memory_of_run
from .failures import reopen_failure
from .format.codec import Codec, Unstorable
from .format.entries import HEADER, OUTCOME, TOO_WIDE, Entry, dump, ending_to_json, usage_to_json
from .format.errors import error_to_json
from .history import history_to_json, short_history_to_json
from .idle import can_pause
from .inbox import encode_sent, left_in_store
from .journal import FORMAT, Journal, salt_of
from .lines import LINE
from .news import Correspondent
from .notices import notice_key
from .questions import listing_of, question_to_json
from .record import place_in, record_above
from .recorder import line_of_new_task
from .seals import empty_aborted_run
from .skipped import admit_if_skipped
from .store import (
    Lease,
    RunInfo,
    RunStatus,
    Store,
    due_before,
    status_before,
)
from .unchecked import message_hash

_TASKS = TaskStarts(LINE, line_of_new_task)
_OFFERS: Key[Mapping[str, Entry]] = Key({})  # a run inside another finds its answers here


@dataclass(slots=True)
class Supervised:
    """Tells a run that whoever resumes it now will also wake it, so it may pause to sleep.

    A supervisor has claimed the run already. The run clears `lease` when it gives that up, and
    leaves it to the supervisor if it cannot go on with this code.
    """

    run_id: str
    lease: Lease | None = None
    is_on_fleet: bool = False  # where Temporal, and not the store, says what to try again


SUPERVISED: ContextVar[Supervised | None] = ContextVar("loopwright.supervised", default=None)


def checked_run_id(run_id: Any) -> str:
    if not isinstance(run_id, str) or not run_id.strip():
        raise ConfigError(f'run_id must be some text, such as "job-42", not {run_id!r}.')
    return run_id


def store_budget(header: Entry, budget: Budget) -> Budget:
    """Put a new budget in a run's header, and return it as it then holds.

    A run leaves its account only for another, and keeps the account's caps that are not given anew.
    Otherwise a resume with more seconds would spend a tenant's money uncapped and uncounted.
    """
    old = header.get("budget", {})
    if old.get("account") and budget.account is None:
        names = ("account", "usd", "tokens", "requests")
        budget = replace(budget, **{name: getattr(budget, name) or old[name] for name in names})
    header["budget"] = asdict(budget)
    return budget


def new_header(flow: str, message: Any, hint: Any) -> tuple[Entry, Any]:
    """Return a new run's header, and its message."""
    try:
        fields, message = Codec(lambda: hint).encode(message, None)
    except Unstorable as problem:
        items = isinstance(message, Iterator | range | tuple | Set)
        advice = " To map over its items, pass list(message)." if items else ""
        raise StoreError(f"The message to {flow!r} cannot be stored: {problem}.{advice}") from None
    try:
        dump(fields)
    except ValueError:
        raise StoreError(f"The message to {flow!r} cannot be stored: {TOO_WIDE}.") from None
    # A copy, because steps may change the message in place, and the header may be written again.
    return {"format": FORMAT, "nonce": os.urandom(16).hex(), "message": deepcopy(fields)}, message


@asynccontextmanager
async def recorded_run(call: Call, message_hint: Callable[[], Any]) -> AsyncIterator[None]:
    """Own a run for the length of its outermost call.

    A stored run round it sees one child, which waits there for the answers that it needs.
    """
    outer = JOURNAL.of(call)
    place = None if outer is None else await place_in(call, outer)
    if place is not None and place.parent is not None:
        admit_if_skipped(place.parent, call, place.segment)
    try:
        with _TASKS.watching():
            async with _owned(call, message_hint):
                if place is not None and (own := JOURNAL.of(call)) is not None:
                    own.idle.nest_in(place.journal.idle, place.activity)
                yield
    except (OutcomeUnknown, ReplayError, Paused, AnswerError) as error:
        if place is None or (inner := JOURNAL.of(call)) is None or inner is outer:
            raise
        if not (questions := _open_questions(call, error)):
            if not isinstance(error, Paused):
                await place.journal.answers.ask_for(inner.answers)
            if isinstance(error, OutcomeUnknown):
                place.journal.fail(error)
            raise
        if not can_pause(call):
            raise
        if isinstance(error, AnswerError):
            place.journal.idle.refusal = error
        await place.journal.answers.ask_for(inner.answers)
        await place.journal.idle.wait(place.activity, questions, inner.idle.due)
    finally:
        if place is not None:
            place.activity.leave()
            if place.parent is not None and place.parent.keys.has_tasks:
                place.parent.keys.tasks.pass_over(place.segment)  # no replay waits for its end


def _open_questions(call: Call, error: BaseException | None) -> Sequence[Question]:
    if isinstance(error, Paused):
        return error.questions
    journal = JOURNAL.of(call)
    return journal.idle.questions if journal and isinstance(error, AnswerError) else ()


@asynccontextmanager
async def _owned(call: Call, message_hint: Callable[[], Any]) -> AsyncIterator[None]:
    store = STORE.of(call)
    options = call.options
    assert store is not None
    run_id = checked_run_id(options["run_id"])
    inbox = own_inbox(call)
    outer = JOURNAL.of(call)
    header = None
    stop = own_controller(call).fire
    if call.message is not STORED_MESSAGE:
        header, call.message = new_header(call.agent.name, call.message, message_hint())
        if outer is not None:
            header["nested"] = True  # so that a supervisor leaves it to the run round it
    supervised = SUPERVISED.get()
    if supervised is not None and supervised.run_id != run_id:
        supervised = None
    if supervised is not None and supervised.lease is not None:
        lease = supervised.lease
    else:
        with within_seconds(call, run_id):
            lease = await claim(store, run_id, None if header is None else call.agent.name)
    journal = Journal(store, lease, stop, options.get("retry_failed", False))
    journal.idle.is_supervised = supervised is not None
    call.result.run_id = run_id
    try:
        await _open(call, journal, lease, header, message_hint)
        yield
        journal.check()
        await journal.leftovers.wait_for_jobs(call, None)
    except BaseException as error:
        # A step may have turned the run's own error into another, as its task group would.
        ended = (journal.fault if isinstance(error, Exception) else None) or error
        try:
            await journal.leftovers.wait_for_jobs(call, ended)
        finally:
            await _close(call, journal, lease, ended)
        if ended is not error:
            raise ended from None
        if isinstance(error, Paused) and error.run_id != run_id:  # raised by one of its steps
            raise Paused(run_id, error.questions, error.due) from error
        raise
    if await _close(call, journal, lease, None):  # only now does the store refuse messages
        call.span.leave_unread(await left_in_store(store, run_id, inbox.position))
    if outer is not None and is_aborted(call):
        # The run round it may be aborted too, and must hear so before its step uses this output.
        with suppress(StoreError):
            await outer.writer.flush()


async def claim(store: Store, run_id: str, flow: str | None, *, if_due: bool = False) -> Lease:
    """Claim a run, without leaving it claimed if a cancellation comes meanwhile."""
    task = Task(lambda: store.claim(run_id, flow=flow, if_due=if_due))
    try:
        await task.wait()
    except BaseException:
        await uninterrupted(lambda: _withdraw(store, task))
        raise
    return task.value()


async def _withdraw(store: Store, claiming: Task[Lease]) -> None:
    await claiming.stop()
    if claiming.error is None:
        await give_back(store, claiming.value())


async def give_back(store: Store, lease: Lease, *, due: datetime | None = None) -> None:
    """Release a run as its claim found it, or else with this `due`."""
    await store.release(lease, status_before(lease.before), due=due or due_before(lease.before))


async def _open(
    call: Call, journal: Journal, lease: Lease, new: Entry | None, message_hint: Callable[[], Any]
) -> None:
    options = dict(call.options)
    store = journal.store
    await journal.read()
    if not journal.header and new is None:
        raise UnknownRunError(
            f"Run {journal.run_id!r} never started. Call the flow with a message."
        )
    if lease.before.flow != call.agent.name:
        raise journal.replay_error(call, f"the run belongs to the flow {lease.before.flow!r}")
    header = dict(journal.header or new or {})
    if journal.header:
        _take_message(call, journal, Codec(message_hint), new)
    if new is not None:
        _check_context(call, journal, header)
    if "workspace" in header and "workspace" not in options:
        raise ConfigError(
            f"Run {journal.run_id!r} works on files. Resume it with workspace="
            f"{header['workspace']!r} (--workspace), or with the Workspace that it began with."
        )
    correspondent = Correspondent(journal)
    outer = JOURNAL.of(call)
    await correspondent.open(call, is_nested=outer is not None)
    given = await offers(store, journal.run_id, options.get("answers", {}))
    if call.traits.hides_message:
        header["hides_message"] = True
    if "budget" in options:
        options["budget"] = store_budget(header, options["budget"])
    elif "budget" in header:  # a resume days later must not lose the cap
        options["budget"] = Budget(**header["budget"])
    settle_client(call, header)
    if memory := memory_of_run(call, journal, header, options.get("memory")):
        options["memory"] = memory
    if not options.get("tags", {}).items() <= lease.before.tags.items():
        await store.tag(lease, options["tags"])
    if header.get("memory") and not journal.header.get("memory"):
        correspondent.notify(notice_key("memory", header["memory"]), {})
    if outer and not journal.header and outer.store.identity == store.identity:
        correspondent.notify(notice_key("inside", outer.run_id), {})
        if (step := record_above(call, outer)) is not None:
            header["inside_at"] = step.key  # it may be pruned once that step has been
    if header != journal.header:
        journal.header = header
        journal.note(HEADER, header)
    for question_id, offer in given.items():
        journal.answers.offer(question_id, offer)
    if journal.changed:
        with within_seconds(call, journal.run_id):
            await journal.writer.flush()
    journal.answers.offered = {**_OFFERS.of(call), **journal.answers.offered}
    call.options = options
    call.nonce = journal.nonce
    JOURNAL.set(call, journal)
    RUN_MEMORIES.set(call, RecordedMemories(journal))
    _OFFERS.set(call, dict(journal.answers.offered))


def _check_context(call: Call, journal: Journal, header: Entry) -> None:
    """Refuse to give one user's run to a call for another. `resume` may bring any context."""
    if (context := call.options.get("context")) is None:
        return
    check = _context_hash(header, context)
    if not journal.header:
        header["context"] = check
    elif header.get("context", check) != check:
        raise ReplayError(
            f"Run {journal.run_id!r} began with another context, and its results may be for "
            "someone else. Use a new run_id or, to go on with it all the same, "
            "flow.resume(run_id, store=store, context=...)."
        )


def _context_hash(header: Entry, context: Any) -> str:
    return fingerprint([salt_of(header), context, hash_of_insides(context)])[:16]


def context_from_tags(run: RunInfo, header: Entry) -> str | None:
    """Return the context that a run began with, which its hash tells from the other tags' values.

    Raises `ConfigError` if it is none of them: with no context, a permission or a tool would act
    for nobody, or for everybody.
    """
    if "context" not in header:
        return None
    for value in run.tags.values():
        if _context_hash(header, value) == header["context"]:
            return value
    raise ConfigError(
        f"Run {run.run_id!r} began with a context, which a store does not keep. Give its "
        'supervisor options=lambda run: {"context": ...} (--options), or a context of None if the '
        "run needs none."
    )


def _take_message(call: Call, journal: Journal, codec: Codec, new: Entry | None) -> None:
    """Go on with the stored message, whose sets have the order that the run has seen."""

    def unpatched(header: Entry) -> str:  # as format 1 kept it
        return fingerprint(codec.decode(deepcopy(header["message"]) | {"patches": {}}, None))

    if screened := journal.header.get("screens"):  # a guard has replaced it
        if new is not None and message_hash(journal.header, new["message"]["value"]) != screened:
            raise journal.replay_error(call, "the run began with another message")
        call.message = journal.header["message"]["value"]
        return
    try:
        stored = codec.decode(deepcopy(journal.header["message"]), None)
        is_other = new is not None and fingerprint(call.message) != fingerprint(stored)
        if new and is_other and "patches" not in journal.header["message"]:
            is_other = unpatched(new) != fingerprint(stored)
        if is_other:
            raise journal.replay_error(call, "the run began with another message")
    except Unstorable as problem:
        raise journal.replay_error(call, str(problem)) from None
    if new is None or "patches" in new["message"]:
        call.message = stored


async def _close(call: Call, journal: Journal, lease: Lease, error: BaseException | None) -> bool:
    async def close() -> None:
        status: RunStatus = "failed"
        try:
            await journal.idle.close()
            await journal.leftovers.keep_threads(call, error)
            status = _status(call, journal, lease, error)
            if call.recorder is not None and not isinstance(error, ReplayError):
                await _conclude(call, journal, lease, status, error)
            if status == "aborted" and "guards" in journal.header:
                await empty_aborted_run(journal)
        finally:
            if _returns_to_supervisor(call, lease, error):
                await journal.writer.close()
            else:
                due = _due(call, journal, status, error)
                await release(journal, status, due, error, again=_is_ours_to_resume(journal))
                may_be_unheard = status != "finished" and "guards" in journal.header
                if is_aborted(call) or may_be_unheard:
                    await _finish_abort(journal)

    return await close_in_time(call, journal, error, close)


async def _finish_abort(journal: Journal) -> None:
    """Have the store do what is left of an abort, now that the run has no owner.

    `run.abort()` has not reached the runs that wait inside this one. And `store.abort` leaves a
    guard's text to the live owner, which may end before the news comes.
    """
    with suppress(StoreError, UnknownRunError):
        if (await journal.store.run(journal.run_id)).status == "aborted":
            await journal.store.abort(journal.run_id)


def _returns_to_supervisor(call: Call, lease: Lease, error: BaseException | None) -> bool:
    """Say whether the run could not go on, so that its supervisor keeps the lease, and decides."""
    supervised = SUPERVISED.get()
    if supervised is None or supervised.lease is not lease:
        return False
    if isinstance(error, ReplayError) or (isinstance(error, Exception) and call.recorder is None):
        return True
    supervised.lease = None
    return False


def _is_ours_to_resume(journal: Journal) -> bool:
    supervised = SUPERVISED.get()
    return journal.idle.is_supervised and supervised is not None and not supervised.is_on_fleet


def _due(
    call: Call, journal: Journal, status: RunStatus, error: BaseException | None
) -> datetime | None:
    """Return when a supervisor should resume a run that is being given up."""
    if error is None or status in ("finished", "aborted"):
        return None
    is_on_fleet = journal.idle.is_supervised and not _is_ours_to_resume(journal)
    if is_on_fleet and not _open_questions(call, error):
        return None  # Temporal has its timer, and decides what to try again
    if call.recorder is None or isinstance(error, ReplayError):
        return due_before(journal.lease.before)
    if isinstance(error, Exception):
        if status != "paused" or "nested" in journal.header:
            return None
        return error.due if isinstance(error, Paused) else journal.idle.due
    if _is_ours_to_resume(journal):  # it is its supervisor that was cancelled
        return datetime.now(UTC)
    return None if status == "cancelled" else journal.lease.before.due


def _status(call: Call, journal: Journal, lease: Lease, error: BaseException | None) -> RunStatus:
    if lease.before.status == "finished" and not journal.changed:
        return "finished"  # however a mere replay of it ended
    if isinstance(call.result.stopped, StoppedByAbort) and is_aborted(call):
        return "aborted"
    if error is None:
        return "finished"
    if call.recorder is None or isinstance(error, ReplayError):
        return status_before(lease.before)
    if isinstance(error, Paused) or _open_questions(call, error):
        return "paused"
    if isinstance(error, Exception):
        return "failed"
    return "cancelled" if journal.changed else status_before(lease.before)


async def _conclude(
    call: Call, journal: Journal, lease: Lease, status: RunStatus, error: BaseException | None
) -> None:
    result = call.result
    questions = _open_questions(call, error)
    if isinstance(error, Paused) and error.run_id != journal.run_id:
        for question in questions:
            journal.answers.note_asked(listing_of(question))
    if status == "failed" and error is not None:
        reopen_failure(journal, result, error)
    if not journal.changed and status == lease.before.status:
        return
    may_have_asked = journal.answers.asked or lease.epoch > 1
    if may_have_asked and status in ("paused", "finished", "aborted"):
        journal.answers.keep_only([question.id for question in questions])
    outcome = {"output": to_plain(result.output), "usage": usage_to_json(result.usage)}
    outcome |= ending_to_json(result)
    if "history" in journal.header:
        outcome |= history_to_json(result)
    else:
        outcome |= short_history_to_json(result)
    if result.feedback is not None:
        outcome["feedback"] = to_plain(result.feedback)
    if result.changes is not None:
        outcome["changes"] = changes_to_json(result.changes)
    if result.unread:
        outcome["unread"] = list(map(encode_sent, result.unread))
    if fetched := own_inbox(call).position:
        outcome["fetched"] = fetched
    if status == "paused":
        outcome["questions"] = [question_to_json(question) for question in questions]
        if due := error.due if isinstance(error, Paused) else journal.idle.due:
            outcome["due"] = due.timestamp()
    if isinstance(error, Exception) and not isinstance(error, Paused):
        outcome |= {"error": error_to_json(error), "path": mark_of(error).path}
    journal.note(OUTCOME, outcome)
