"""One effect in a stored run: replayed if the journal has it, and otherwise done and recorded."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import anyio.lowlevel

from ..backend import uninterrupted
from ..errors import RUN_ERRORS, AnswerError, OutcomeUnknown, StoreError
from ..usage import NOTHING_SPENT, spent_since
from .codec import Codec, Unstorable
from .decisions import refusal_fields
from .entries import (
    Entry,
    ending_to_json,
    error_from_json,
    error_to_json,
    restore_ending,
    usage_of,
    usage_to_json,
)
from .snapshot import digest, snapshot

if TYPE_CHECKING:
    from ..call import Call


class Recording:
    def __init__(
        self,
        call: Call,
        work: Callable[[Any], Awaitable[Any]],
        given: Any,
        tag: str,
        codec: Codec,
        once: bool,
    ) -> None:
        assert call.trail is not None
        self._call = call
        self._trail = trail = call.trail
        self._journal = trail.journal
        self._work = work
        self._given = given
        self._tag = tag
        self._codec = codec
        self._once = once
        self._key = f"{trail.key}:{trail.numbered(tag)}" if tag else trail.key
        self._base = snapshot(given)  # taken now, because the work may change what it is given
        self._check = digest(self._base)
        self._earlier: Entry | None = None
        if not tag and given is call.message:
            trail.given_hash = self._check

    async def run(self) -> Any:
        call, trail, journal = self._call, self._trail, self._journal
        journal.check()
        entry = self._earlier = await journal.find(self._key) if self._tag else trail.entry
        if entry is not None and "usage" in entry and "check" in entry:
            call.spend(usage_of(entry), recorded=True)
        if entry is not None and self._fits(entry):
            if entry["state"] == "done":
                return self._replay(entry)
            if journal.stands(call, self._key, entry):
                self._skip(entry)
                error = error_from_json(entry["error"])
                journal.blame(error, self._key, entry)
                raise error
            if entry.get("once") and not journal.answers.take_run_again(trail.question_id):
                return await self._supplied_outcome()
        if entry is None or "check" in entry:  # otherwise it runs again around its children
            trail.go_live()
        if not self._once:
            return await self._perform()
        await anyio.lowlevel.checkpoint_if_cancelled()
        return await uninterrupted(self._perform)

    def _fits(self, entry: Entry) -> bool:
        if entry.get("check") == self._check:
            return True
        if "check" in entry and (entry["state"] != "open" or entry.get("once")):
            self._journal.misfit(self._call, entry, "it was given another message")
        return False

    def _skip(self, entry: Entry) -> None:
        self._trail.is_leaf |= not self._tag
        if "skipped" in entry:
            self._call.spend(usage_of(entry, "skipped"), recorded=True)

    def _replay(self, entry: Entry) -> Any:
        self._skip(entry)
        if not self._tag:
            restore_ending(self._call.result, entry)
        try:
            return self._codec.decode(entry, self._base)
        except Unstorable as problem:
            self._journal.fail(self._journal.replay_error(self._call, str(problem)))

    async def _supplied_outcome(self) -> Any:
        from ..current import idempotency_key  # which needs the call tree, which needs this

        call, journal, question_id = self._call, self._journal, self._trail.question_id
        if question_id not in journal.answers:
            await journal.answers.expect(question_id)
            journal.fail(
                OutcomeUnknown(journal.run_id, call.path, question_id, idempotency_key(call))
            )
        try:
            value = journal.answers.take(question_id, self._codec.hint)
        except AnswerError as error:
            journal.fail(error)
        self._trail.go_live()
        return await self._record_value(value, {})

    async def _perform(self) -> Any:
        call, trail, journal = self._call, self._trail, self._journal
        if self._tag:
            trail.announce()
        if self._once:
            await journal.write(self._key, self._entry("started"))
        children, before = trail.children, call.result.usage

        def is_leaf() -> bool:
            return self._once or trail.children == children

        def skipped() -> Entry:
            """What the children of an at-most-once step spent, since a replay skips them."""
            if trail.children == children:
                return {}
            own = before + trail.unrecorded
            return {"skipped": usage_to_json(spent_since(own, call.result.usage))}

        try:
            value = await self._work(self._given)
            if not self._tag:
                value = call.unwrap(value)
        except BaseException as error:
            if is_leaf() and isinstance(error, Exception) and not isinstance(error, RUN_ERRORS):
                fields = {"error": error_to_json(error)} | refusal_fields(call, error) | skipped()
                entry = self._entry("failed") | fields
                journal.blame(error, self._key, entry)
                await journal.write(self._key, entry)
            elif trail.unrecorded != NOTHING_SPENT and not self._once and is_leaf():
                journal.note(self._key, self._entry("open"))  # a cancelled request costs money too
            raise
        if is_leaf():
            return await self._record_value(value, skipped())
        if not self._tag:
            trail.check_children()
        return value

    async def _record_value(self, value: Any, more: Entry) -> Any:
        try:
            fields, value = self._codec.encode(value, self._base)
        except Unstorable as problem:
            step = f"{self._call.path!r}{self._tag and f' ({self._tag})'}"
            self._journal.fail(StoreError(f"The result of {step} cannot be stored: {problem}."))
        if not self._tag:
            fields |= ending_to_json(self._call.result)
            self._call.keep(value)
        await self._journal.write(self._key, self._entry("done") | fields | more)
        return value

    def _entry(self, state: str) -> Entry:
        trail = self._trail
        entry: Entry = {"state": state} if self._tag else trail.describe(state)
        entry |= {"check": self._check} | trail.spending(self._earlier)
        if self._once:
            entry["once"] = True
        if not self._tag:
            entry["took"] = round(time.perf_counter() - self._call.result._started, 6)
            entry["at"] = round(time.time() - entry["took"], 6)
            trail.entry, trail.is_leaf = entry, True
        return entry
