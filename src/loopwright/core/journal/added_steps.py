"""Letting a loop gain a step while its run waits.

The new step must not run for cycles that are over, yet a loop without end cannot be finished with
the old code. So each cycle is replayed with the steps that the journal shows it had, and the first
that has yet to begin takes them all. So does a sequence inside a loop.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from ..kernel.call import Call, Callee
from ..values.span import OBSERVER, Place
from .format.entries import Entry, is_replaceable, load, segment_of
from .journal import is_in_loop
from .record import CallRecord

Step = TypeVar("Step", bound=Callee)


def refuse_other_parts(record: CallRecord, entry: Entry) -> None:
    """Refuse a flow that has finished with other parts. In a loop, it may only have gained some."""
    why = "it has finished, with other steps than it has now"
    if not is_in_loop(record.call):
        record.journal.raise_if_binding(record.call, entry, why)
    elif record.journal.holds(entry):  # it can do nothing new meanwhile
        record.call.on_end += (partial(_refuse_unless_gained, record, why),)


def _refuse_unless_gained(record: CallRecord, why: str, call: Call) -> None:
    journal = record.journal
    if not record.has_gained_steps and (call.result.error or not call.span.interrupted):
        journal.broken = journal.broken or journal.replay_error(call, why)


async def steps_of_call(record: CallRecord, steps: Sequence[Step]) -> Sequence[Step]:
    """Return the steps for a replayed call of a sequence."""
    if not is_in_loop(record.call):
        return steps
    entries = await _begun_if_fewer(record, partial(_key, record, (), 0), len(steps))
    if entries is None:
        return steps
    if entries and _is_completed(record):
        return _matching(record, steps, _names_of(entries), and_the_rest=False)
    return _matching(record, steps, _names_that_stand(entries), and_the_rest=True)


async def steps_of_round(
    record: CallRecord, outer: tuple[Place, ...], number: int, steps: Sequence[Step]
) -> Sequence[Step]:
    """Return the steps for the round with this number, in a loop that is being replayed."""
    if record.has_new_rounds:
        return steps
    journal = record.journal
    key = partial(_key, record, outer)
    if (entries := await _begun_if_fewer(record, partial(key, number), len(steps))) is None:
        return steps
    is_over = (
        _is_completed(record)
        or await journal.look(key(number, OBSERVER)) is not None
        or await journal.look(key(number + 1, 0)) is not None
    )
    if entries and is_over:
        return _matching(record, steps, _names_of(entries), and_the_rest=False)

    # The round in progress keeps the steps of the one before, unless a marker has others.
    record.has_new_rounds = not entries
    names = _names_that_stand(entries)
    marker_key = f"{key(number, 0)}#steps"
    marker = await journal.peek(marker_key)
    before = marker["names"] if marker else await _names(journal.peek, partial(key, number - 1))
    has_failed = len(names) < len(entries)
    if entries and not has_failed and number > 1 and before[: len(names)] == names:
        taken = _matching(record, steps, before, and_the_rest=False)
    else:
        taken = _matching(record, steps, names, and_the_rest=True)
    if number > 1 and (names := [step.name for step in taken]) != before:
        journal.note(marker_key, {"names": names})
    return taken


def _key(record: CallRecord, outer: tuple[Place, ...], number: int, index: int) -> str:
    return f"{record.key}/{segment_of(*outer, ('', number, index))}"


async def _begun_if_fewer(
    record: CallRecord, key: Callable[[int], str], count: int
) -> list[Entry] | None:
    """Return the entries of the steps that have begun, unless there are `count` of them."""
    journal = record.journal
    bodies: list[str] = []
    while (body := await journal.look(key(len(bodies)))) is not None:
        bodies.append(body)
    if len(bodies) >= count:  # as in nearly every replay, which then need not parse them twice
        return None
    return [load(journal.run_id, key(index), body) for index, body in enumerate(bodies)]


def _is_completed(record: CallRecord) -> bool:
    ending = record.entry or {}
    return bool(ending.get("state") == "ended" and ending.get("completed", True))


def _names_of(entries: list[Entry]) -> list[str]:
    return [entry["name"] for entry in entries]


def _names_that_stand(entries: list[Entry]) -> list[str]:
    """Leave out a step that has failed the run, since a fix may put any other in its place."""
    has_failed = bool(entries) and is_replaceable(entries[-1]) and "error" in entries[-1]
    return _names_of(entries[:-1] if has_failed else entries)


async def _names(
    peek: Callable[[str], Awaitable[Entry | None]], key: Callable[[int], str]
) -> list[str]:
    names: list[str] = []
    while (entry := await peek(key(len(names)))) is not None:
        names.append(entry["name"])
    return names


def _matching(
    record: CallRecord, steps: Sequence[Step], names: list[str], *, and_the_rest: bool
) -> Sequence[Step]:
    """Return the steps of these names. If one is gone, return all, for the replay to refuse."""
    taken: list[Step] = []
    added: list[Step] = []
    for step in steps:
        is_wanted = names[len(taken)] == step.name if len(taken) < len(names) else and_the_rest
        (taken if is_wanted else added).append(step)
    if len(taken) < len(names):
        return steps
    for step in added:
        if any(step.name == other.name and step is not other for other in taken):
            why = (
                f"it has gained a step, but several are named {step.name!r}. Give the new one a "
                "name of its own, with name= or as_agent(step, name=...)"
            )
            record.journal.fail(record.journal.replay_error(record.call, why))
    record.has_gained_steps = True
    return taken
