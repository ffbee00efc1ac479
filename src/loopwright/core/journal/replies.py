"""Shared replies in a store: each is kept in the journal of a run that took it.

A replay skips a request, so it could neither hand the reply to another run nor count how often the
request was made. These entries tell both before any run on the row starts. They are deleted with
their run, and they hold no `usage` of their own, which a journal would count a second time.

Rows and scorers that are steps of a stored run keep theirs in its journal, each beside the call
that asked, so that it goes with that call's text.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from ..kernel.call import Call
from ..layers.replies import RowReplies, RunReplies, SharedReply
from ..layers.withholding import WITHHELD
from ..runtime.tasks import uninterrupted
from ..values.errors import OwnershipError, RunAbortedError, UnknownRunError
from ..values.snapshot import fingerprint
from . import JOURNAL
from .format.entries import REPLY, ROOT, Entry, dump, load, usage_of, usage_to_json
from .reader import each_entry
from .record import WORKING, record_of
from .runs import give_back
from .stages import Stage
from .store import Store

_PREFIX = f"{ROOT}{REPLY}"


def current_effect() -> str:
    """Return the key of the recorded effect in progress, which is the same after a resume."""
    effect = WORKING.get()
    return "" if effect is None else effect.key


async def recall_replies(run: RunReplies, scorer: RowReplies | None = None) -> None:
    """Take in the replies that a stored run has had, and those that its scorer has had."""
    assert run.stored_in is not None
    store, run_id = run.stored_in

    def take(key: str, body: str) -> None:
        if not key.startswith(_PREFIX):
            return
        entry = load(run_id, key, body)
        if "effect" in entry:
            _take_in(run.row, entry, run)
        elif scorer is not None:
            _take_in(scorer, entry, None)

    with suppress(UnknownRunError):
        await each_entry(store, run_id, take)


def recall_from_stage(run: RunReplies, stage: Stage) -> None:
    """Take in the replies that a job has had on the row. This stage's may be the run's own."""
    run.stage = stage
    journal = stage.record.journal
    for key, body in journal.replies.get(_row_hash(run, stage), ()):
        entry = load(journal.run_id, key, body)
        is_own = entry["run"] == run.name and key.startswith(f"{stage.record.key}/")
        _take_in(run.row, entry, run if is_own else None)


def _take_in(row: RowReplies, entry: Entry, taker: RunReplies | None) -> None:
    request = entry["request"]
    number = entry["number"]
    shared = row.replies[request, number]
    shared.usage = usage_of(entry, "price")
    shared.answer = shared.answer or entry.get("answer")
    if taker is not None:
        shared.takers.add(taker.name)
        taker.note_taken(request, number)
        taker.resumed[request, entry["effect"]] = number


def _row_hash(run: RunReplies, stage: Stage) -> str:
    return fingerprint([stage.job, run.row.sample])[:16]


async def keep_reply(
    run: RunReplies, call: Call, request: str, number: int, shared: SharedReply, *, is_new: bool
) -> None:
    """Note a reply in the run's journal. `is_new` says that no other journal can have it."""
    entry: Entry = {"request": request, "number": number, "price": usage_to_json(shared.usage)}
    if not WITHHELD.of(call):  # no guard has checked this text yet
        entry["answer"] = shared.answer
    journal = JOURNAL.of(call)
    if (stage := run.stage) is not None:
        if (record := record_of(call)) is not None and record.journal is stage.record.journal:
            if not run.counts_hits:  # a batch shares none, and needs only their numbers
                entry.pop("answer", None)
            key = f"{record.key}{REPLY}{_row_hash(run, stage)}-{request}-{number}"
            record.journal.note(key, entry | {"run": run.name, "effect": current_effect()})
        return
    assert run.stored_in is not None
    store, run_id = run.stored_in
    key = f"{_PREFIX}{request}-{number}"
    if journal is not None and journal.run_id == run_id:
        # It is written together with the effect that made the request.
        journal.note(key, entry | {"effect": current_effect()})
    elif journal is None and is_new and "answer" in entry:  # a scorer's, after the run has ended
        async with run.writing:
            await uninterrupted(partial(_append, store, run_id, key, entry))


async def _append(store: Store, run_id: str, key: str, entry: Entry) -> None:
    # A run that is gone, or that another process is going on with, is no reason to lose the score.
    with suppress(UnknownRunError, RunAbortedError, OwnershipError):
        lease = await store.claim(run_id)
        try:
            await store.append(lease, [(key, dump(entry))])
        finally:
            await give_back(store, lease)
