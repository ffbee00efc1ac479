"""Leaving a run, or what it needs in order to go on, for another process to resume."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import anyio

from ..runtime.tasks import uninterrupted
from ..values.budget import Budget, checked_budget
from ..values.errors import ConfigError, OwnershipError, ReplayError, RunFinishedError
from ..values.snapshot import fingerprint
from .answers import offers
from .format.entries import HEADER, OUTCOME, Entry, dump
from .notices import notices_of
from .runs import checked_run_id, claim, give_back, new_header, store_budget
from .store import Store, checked_store, checked_tags
from .stored import find_entry
from .unchecked import message_hash

T = TypeVar("T")


async def submit_run(
    store: Store,
    run_id: str | None,
    flow: str,
    message: Any,
    *,
    budget: Budget | None,
    memory_id: str | None,
    tags: Mapping[str, str] | None,
    parameters: Mapping[str, Any],
    hides_message: bool,
) -> str:
    """Check a caller's arguments, leave a run that is due at once, and return its id."""
    run_id = os.urandom(12).hex() if run_id is None else run_id
    create = partial(
        create_run,
        checked_store(store),
        run_id,
        flow,
        message,
        budget=checked_budget(budget),
        memory_id=checked_memory_id(memory_id),
        tags=None if tags is None else checked_tags(tags),
        marks={"parameters": dict(parameters)} if parameters else None,
        hides_message=hides_message,
        is_due=True,
    )
    await when_free(create)
    return run_id


def checked_memory_id(memory_id: Any) -> str | None:
    if memory_id is not None and not (isinstance(memory_id, str) and memory_id):
        raise ConfigError(f'memory_id must be some text, such as "user-7", not {memory_id!r}.')
    return memory_id


async def when_free(
    work: Callable[[], Awaitable[T]], unless: Callable[[], bool] = lambda: False
) -> T:
    """Do work that claims a run, once the run's owner has let go."""
    delay = 0.02
    while True:
        try:
            return await work()
        except OwnershipError:
            if unless():
                raise
        await anyio.sleep(delay)
        delay = min(delay * 2, 1)


async def create_run(
    store: Store,
    run_id: str,
    flow: str,
    message: Any,
    *,
    budget: Budget | None = None,
    memory_id: str | None = None,
    nonce: str | None = None,
    history: bool = False,
    tags: Mapping[str, str] | None = None,
    marks: Entry | None = None,
    hides_message: bool = False,
    is_due: bool = False,
) -> None:
    """Leave a pending run for someone else to `resume`. Doing it twice gives one run.

    Runs with the same `nonce` give their steps the same idempotency keys. With `history`, the
    outcome keeps the drafts of the flow's loop. If it `is_due`, a supervisor takes it up.
    `marks` are more fields for its header.
    Raises `OwnershipError` while someone else is creating it, and `ReplayError` if
    the id belongs to another flow, message or memory.
    """
    header, _ = new_header(flow, message, type(message))
    # With no hint of its own, the message is decoded by the annotation of the flow's first step.
    header["message"].pop("hint", None)
    if header["message"].get("form") == "typed":
        del header["message"]["form"]
    header |= {"budget": asdict(budget)} if budget else {}
    header |= {"memory": memory_id} if memory_id else {}
    header |= {"nonce": nonce} if nonce else {}
    header |= {"hides_message": True} if hides_message else {}  # no guard has seen it yet
    header |= {"history": True} if history else {}
    header |= marks or {}
    known = await find_entry(store, checked_run_id(run_id), HEADER)
    if known is None:
        lease = await claim(store, run_id, flow)
        due = None
        try:
            if (known := await find_entry(store, run_id, HEADER)) is None:
                if tags:
                    await store.tag(lease, tags)
                await store.append(lease, [(HEADER, dump(header)), *notices_of(header)])
                due = datetime.now(UTC) if is_due else None
                return
        finally:
            await uninterrupted(lambda: give_back(store, lease, due=due))
    same_message = fingerprint(known["message"]["value"]) == fingerprint(header["message"]["value"])
    if known.get("screens"):  # a guard has replaced it
        same_message = message_hash(known, header["message"]["value"]) == known["screens"]
    same_memory = memory_id in (None, known.get("memory"))
    if not (same_message and same_memory) or (await store.run(run_id)).flow != flow:
        raise ReplayError(
            f"Run {run_id!r} began with another flow, message or memory. Use a new run_id."
        )


async def make_due(
    store: Store,
    run_id: str,
    flow: str,
    *,
    budget: Budget | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> None:
    """Have a supervisor resume a run that nobody is running, with any new budget and parameters."""
    lease = await claim(checked_store(store), checked_run_id(run_id), None)
    is_due = False
    try:
        if lease.before.flow != flow:
            raise ReplayError(f"Run {run_id!r} belongs to the flow {lease.before.flow!r}.")
        if (header := await find_entry(store, run_id, HEADER)) is None or "nested" in header:
            raise ConfigError(
                f"Run {run_id!r} cannot go on by itself: it never started, or is a part of another."
            )
        if lease.before.status == "finished":
            outcome = await find_entry(store, run_id, OUTCOME) or {}
            if budget is None or outcome.get("completed", True):
                raise RunFinishedError(
                    f"Run {run_id!r} has finished. Only one that its budget cut short goes on, "
                    "and with a larger budget."
                )
        header.pop("setbacks", None)  # someone has looked at it, so it starts with a clean record
        if budget:
            store_budget(header, budget)
        if parameters:
            header["parameters"] = dict(parameters)
        await store.append(lease, [(HEADER, dump(header))])
        is_due = True
    finally:
        if is_due:
            await uninterrupted(lambda: store.release(lease, "pending", due=datetime.now(UTC)))
        else:
            await uninterrupted(lambda: give_back(store, lease))


async def hand_in(
    store: Store,
    run_id: str,
    *,
    answers: Mapping[str, Any] | None = None,
    budget: Budget | None = None,
    lifts_budget: bool = False,
    were_in_time: bool = False,
) -> None:
    """Leave answers or a new budget for the run's next resume. Nobody may be running it.

    With no `budget`, the run keeps the one that it has, unless `lifts_budget`.
    """
    lease = await claim(store, run_id, None)
    try:
        found = await offers(store, run_id, answers or {}, were_in_time=were_in_time)
        entries = [(f"?{question_id}", dump(offer)) for question_id, offer in found.items()]
        if (budget or lifts_budget) and (header := await find_entry(store, run_id, HEADER)):
            if lifts_budget:
                header.pop("budget", None)
            if budget:
                store_budget(header, budget)
            entries.append((HEADER, dump(header)))
        await store.append(lease, entries)
    finally:
        await uninterrupted(lambda: give_back(store, lease))
