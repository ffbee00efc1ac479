"""The ties between an exception and the entries that record it, which are retried with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from ..kernel.call import Call
from ..kernel.failure import mark_of
from ..values.errors import RUN_ERRORS, is_catchable
from ..values.result import Result
from ..values.traits import Shape
from .format.entries import Entry
from .journal import Journal


def link_entry(journal: Journal, error: Exception, key: str, entry: Entry) -> None:
    """Tie an entry to the exception that it records."""
    mark_of(error).entries[f"{journal.nonce} {key}"] = entry
    if entry["state"] == "collected" or "refusal" in entry:
        journal.note_reopenable(key)


def reclassify(journal: Journal, error: BaseException, old: str, new: str) -> None:
    """Change the state of the failures behind an exception: "open" ones are tried again."""
    for cause in _behind(error):
        for key, entry in _entries(journal, cause):
            if entry["state"] == old:
                entry["state"] = new
                if new == "collected":
                    journal.note_reopenable(key)
                journal.note(key, entry)


def reopen_failure(journal: Journal, result: Result[Any], error: BaseException) -> None:
    """Have a resume try again what has failed the run."""
    journal.has_failed = True
    for call, late in journal.failing.items():
        link_to_failed_caller(call, late)
    reclassify(journal, error, "failed", "open")
    if _reopen_caught(journal, result):
        mark_of(error).needs_retry_failed = True
        error.add_note(
            "A resume replays the failures that this step caught before it did other work. To try "
            "those again too, pass retry_failed=True."
        )


def _reopen_caught(journal: Journal, result: Result[Any], *, is_built_on: bool = False) -> bool:
    """Reopen the failures that a failed call had caught, and say whether any have to wait.

    Code that catches three and then raises `GaveUp` would otherwise do so in every resume. But work
    that began after a failure may be its fallback, so that failure stays. If the call's error is
    its own, and so would come again, `retry_failed` reaches those too.
    """
    error = result.error
    if error is None or not is_catchable(error):
        return False
    is_own = not is_recorded(journal, error)
    starts = (step.span.started for step in result.steps if _has_done_work(journal, step))
    latest_work = max(starts, default=-math.inf)
    must_wait = False
    for step in result.steps:
        # A model's requests are no steps, and rest on the failures that it was told of.
        if step.error is None or (result.shape is Shape.MODEL and step.error is not error):
            continue
        is_followed = is_built_on or latest_work >= step.span.started + step.duration
        if not (is_followed or _must_stay(journal, step.error)):
            reclassify(journal, step.error, "failed", "open")
        elif is_own and is_recorded(journal, step.error):
            reclassify(journal, step.error, "failed", "collected")
            must_wait = True
        must_wait |= _reopen_caught(journal, step, is_built_on=is_followed)
    return must_wait


def _must_stay(journal: Journal, error: BaseException) -> bool:
    """Say whether an earlier run may have gone on from a failure, or its step runs at most once."""
    return any(
        mark_of(cause).is_replayed or "once" in entry
        for cause in _behind(error)
        for _, entry in _entries(journal, cause)
    )


def _has_done_work(journal: Journal, result: Result[Any]) -> bool:
    """A step that runs at most once may have had its effect, although it has raised."""
    if result.error is None or any("once" in entry for _, entry in _entries(journal, result.error)):
        return True
    return any(_has_done_work(journal, step) for step in result.steps)


def link_to_failed_caller(call: Call, error: Exception) -> None:
    """Tie a failure to that of a call above it which has not waited, as `gather` does not."""
    for above in call.lineage():
        if above.done and above.result.error is not None:
            mark_of(above.result.error).entries.update(mark_of(error).entries)


def catches(
    journal: Journal, catcher: str, error: BaseException, test: Callable[[Any], object]
) -> bool:
    """Return `test(error)`, as the call with the key `catcher` found it for the real exception."""
    if not is_catchable(error):  # a record of that would hold for the failures beside it too
        return False
    entries = list(_entries(journal, error))
    for _, entry in entries:
        if catcher in entry.get("caught", ()):
            return bool(entry["caught"][catcher])
    verdict = bool(test(error))
    for key, entry in entries:
        entry.setdefault("caught", {})[catcher] = verdict
        journal.note(key, entry)
    return verdict


def is_recorded(journal: Journal, error: BaseException) -> bool:
    """Say whether an exception is, or comes from, one that an entry records."""
    return any(any(_entries(journal, cause)) for cause in _behind(error))


def interrupting_steps(result: Result[Any]) -> list[Result[Any]]:
    """Return the steps whose failure or cancellation interrupted a call."""
    error = None if isinstance(result.error, RUN_ERRORS) else result.error  # a pause cancels
    causes = {id(None)} if error is None else set(map(id, _behind(error)))
    return [step for step in result.steps if step.span.interrupted and id(step.error) in causes]


def link_failures(result: Result[Any], error: Exception, since: float) -> None:
    """Tie to `error` the steps that failed at or after `since`, to be tried again with it."""
    late = (step.error for step in result.steps if step.span.started + step.duration >= since)
    failures = [failure for failure in late if failure is not None]
    for cause in [cause for failure in failures for cause in _behind(failure)]:
        mark_of(error).entries.update(mark_of(cause).entries)


def _entries(journal: Journal, error: BaseException) -> Iterator[tuple[str, Entry]]:
    for name, entry in mark_of(error).entries.items():
        nonce, _, key = name.rpartition(" ")
        if nonce == journal.nonce:
            yield key, entry


def _behind(error: BaseException, depth: int = 0) -> Iterator[BaseException]:
    """Yield an exception, and those that user code turned into it."""
    yield error
    if depth < 20 and not mark_of(error).entries and not isinstance(error, RUN_ERRORS):
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (*members, error.__cause__ or error.__context__):
            if cause is not None:
                yield from _behind(cause, depth + 1)
