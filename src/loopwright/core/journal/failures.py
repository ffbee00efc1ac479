"""The ties between an exception and the entries that record it, which are retried with it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..kernel.failure import mark_of
from ..values.errors import RUN_ERRORS, is_catchable
from ..values.result import Result
from .format.entries import Entry
from .journal import Journal


def link_entry(journal: Journal, error: Exception, key: str, entry: Entry) -> None:
    """Tie an entry to the exception that it records."""
    mark_of(error).entries[f"{journal.nonce} {key}"] = entry
    journal.may_reopen |= entry["state"] == "collected" or "refusal" in entry


def reclassify(journal: Journal, error: BaseException, old: str, new: str) -> None:
    """Change the state of the failures behind an exception: "open" ones are tried again."""
    for cause in _behind(error):
        for key, entry in _entries(journal, cause):
            if entry["state"] == old:
                entry["state"] = new
                journal.may_reopen |= new == "collected"
                journal.note(key, entry)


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
