"""Leaving a run, or what it needs in order to go on, for another process to resume."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ..runtime.tasks import uninterrupted
from ..values.budget import Budget
from ..values.errors import ReplayError
from ..values.snapshot import fingerprint
from .answers import offers
from .format.entries import HEADER, dump
from .runs import checked_run_id, claim, new_header, status_before
from .store import RunStatus, Store
from .stored import find_entry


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
) -> None:
    """Leave a pending run for someone else to `resume`. Doing it twice gives one run.

    Runs with the same `nonce` give their steps the same idempotency keys. With `history`, the
    outcome keeps the drafts of the flow's loop.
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
    header |= {"history": True} if history else {}
    known = await find_entry(store, checked_run_id(run_id), HEADER)
    if known is None:
        lease = await claim(store, run_id, flow)
        try:
            if (known := await find_entry(store, run_id, HEADER)) is None:
                await store.append(lease, [(HEADER, dump(header))])
                return
        finally:
            await uninterrupted(lambda: store.release(lease, status_before(lease)))
    same_message = fingerprint(known["message"]["value"]) == fingerprint(header["message"]["value"])
    same_memory = memory_id in (None, known.get("memory"))
    if not (same_message and same_memory) or (await store.run(run_id)).flow != flow:
        raise ReplayError(
            f"Run {run_id!r} began with another flow, message or memory. Use a new run_id."
        )


async def hand_in(
    store: Store,
    run_id: str,
    *,
    answers: Mapping[str, Any] | None = None,
    budget: Budget | None = None,
    lifts_budget: bool = False,
    status: RunStatus | None = None,
) -> None:
    """Leave answers or a new budget for the run's next resume. Nobody may be running it.

    With no `budget`, the run keeps the one that it has, unless `lifts_budget`.
    """
    lease = await claim(store, run_id, None)
    try:
        found = await offers(store, run_id, answers or {})
        entries = [(f"?{question_id}", dump(offer)) for question_id, offer in found.items()]
        if (budget or lifts_budget) and (header := await find_entry(store, run_id, HEADER)):
            header.pop("budget", None)
            entries.append((HEADER, dump(header | ({"budget": asdict(budget)} if budget else {}))))
        await store.append(lease, entries)
    except BaseException:
        status = None
        raise
    finally:
        await uninterrupted(lambda: store.release(lease, status or status_before(lease)))
