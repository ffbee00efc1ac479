"""Answers that people hand to a stored run."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import anyio

from ..values.approval import Approval
from ..values.errors import AnswerError
from ..values.question import answer_type
from ..values.snapshot import fingerprint
from ..values.text import shorten, to_plain
from .format.codec import adapter_for, complaints, is_plain
from .format.entries import Entry, load
from .notices import notice_key
from .store import Store

_APPROVAL = (
    'True, False, Allow(args=...) or Deny(reason), which in JSON are {"args": {...}} and '
    '{"reason": "..."}'
)


class _RunAgain(Enum):
    RUN_AGAIN = "RUN_AGAIN"

    def __repr__(self) -> str:
        return self.value


RUN_AGAIN = _RunAgain.RUN_AGAIN
"""The answer to an `OutcomeUnknown` that says the step had no effect, and may run again."""


def as_json(question_id: str, answer: Any) -> Any:
    """Return an answer's JSON form, or raise `AnswerError` rather than store its `repr`."""
    if not is_plain(answer):
        from pydantic_core import to_jsonable_python

        try:
            to_jsonable_python(answer)
        except ValueError:
            raise AnswerError(
                f"The answer to {question_id!r} is of type {type(answer).__name__}, which has no "
                "JSON form. Answer it again."
            ) from None
    return to_plain(answer)


def validated(question_id: str, answer: Any, hint: Any) -> Any:
    """Check a JSON answer strictly, so that "no" can never pass for True."""
    try:
        return adapter_for(hint).validate_json(json.dumps(answer), strict=True, by_name=True)
    except ValueError as error:
        wanted = hint.__name__ if isinstance(hint, type) else repr(hint)
        expected = _APPROVAL if hint == Approval else f"of type {wanted} ({complaints(error)})"
        raise AnswerError(
            f"The answer to {question_id!r} must be {expected}. Answer it again."
        ) from None


def offer_of(question_id: str, answer: Any) -> Entry:
    """Return an answer's stored form."""
    return {"again": True} if answer is RUN_AGAIN else {"answer": as_json(question_id, answer)}


def emptied_offer(offer: Entry) -> Entry:
    """Return what stays of an answer that may hold a guard's unchecked text.

    One byte of its hash tells a repeated answer from nearly any other, and gives no secret away.
    """
    if isinstance(offer.get("answer"), bool | None):
        return offer
    return offer | {"answer": None, "hint": fingerprint(offer["answer"])[:2]}


def _value_of(question_id: str, offer: Entry) -> Any:
    if "again" in offer:
        raise AnswerError(f"RUN_AGAIN does not answer {question_id!r}. Give a value.")
    return offer["answer"]


def check_listed(listing: Entry, offer: Entry) -> None:
    """Refuse an answer of the wrong type, as far as that shows without the flow's code."""
    question_id = listing["id"]
    if "again" in offer and listing["kind"] == "unknown_outcome":
        return
    answer = _value_of(question_id, offer)
    validated(question_id, answer, answer_type(listing["returns"]))
    if "schemas" in listing:
        from jsonschema import Draft202012Validator  # type: ignore[import-untyped]
        from referencing import Registry

        # With a registry of its own, it fetches no schema from the network.
        checks = [Draft202012Validator(each, registry=Registry()) for each in listing["schemas"]]
        try:
            faults = [next(check.iter_errors(answer), None) for check in checks]
        except Exception:  # such as a pattern that only pydantic can read; the run will check
            return
        if all(faults):
            fault: Any = faults[0]
            where = "".join(f"{part}: " for part in fault.absolute_path)
            raise AnswerError(
                f"The answer to {question_id!r} does not fit its type "
                f"({where}{shorten(fault.message, 200)}). Answer it again."
            )


async def offers(
    store: Store, run_id: str, answers: Mapping[str, Any], *, were_in_time: bool = False
) -> dict[str, Entry]:
    """Check answers against a run's questions, and return the entries that hand them in.

    `were_in_time` says that they were given earlier, to someone who checked their expiry.
    """
    entries: dict[str, Entry] = {}
    for question_id, answer in answers.items():
        key = f"?{question_id}"
        row = await store.find(run_id, key) if key.isascii() and key.isprintable() else None
        if row is None:
            raise AnswerError(
                f"Run {run_id!r} has no question {question_id!r}. Use the ids in Paused.questions; "
                "resuming with no answers raises it again."
            )
        offer = offer_of(question_id, answer)
        known = load(run_id, key, row.body)
        is_late = not were_in_time and known.get("expires", math.inf) <= time.time()
        if is_late or known["state"] == "expired":
            raise AnswerError(
                f"The question {question_id!r} of run {run_id!r} has expired, so this answer was "
                "not taken. Resume without it."
            )
        if known["state"] != "answered":
            entries[question_id] = {"state": "offered", **offer}
        elif known not in ({"state": "answered", **each} for each in (offer, emptied_offer(offer))):
            raise AnswerError(
                f"The question {question_id!r} of run {run_id!r} already has another answer, "
                "which the run has acted on. Leave it out."
            )
    return entries


def _asked(listing: Entry) -> Entry:
    return {"state": "asked"} | ({"expires": listing["expires"]} if listing["expires"] else {})


class Answers:
    """A run's open questions, and the answers that were handed in and that no step has taken yet.

    Attributes:
        offered: Those answers, by their questions' ids.
        asked: The listings of the questions that this owner has asked, and that are open.
        notify: Tells the store of the questions. A run inside another has none, since that one
            asks on its behalf.
        has_caller: It is a remote flow's run. Its caller asks its questions and hands in their
            answers, so the store lists only its unknown outcomes.
    """

    def __init__(
        self, note: Callable[[str, Entry], None], write: Callable[[str, Entry], Awaitable[None]]
    ) -> None:
        self.offered: dict[str, Entry] = {}
        self.asked: dict[str, Entry] = {}
        self.notify: Callable[[str, Entry], None] | None = None
        self.has_caller = False
        self._note = note
        self._write = write
        self._received: set[tuple[str, str]] = set()  # from the store, until it is told their fate
        self._refusals: dict[str, str] = {}
        self._arrivals: dict[str, anyio.Event] = {}
        self._abandoned: set[str] = set()
        self._askers: dict[str, str] = {}

    def __contains__(self, question_id: str) -> bool:
        return question_id in self.offered

    def offer(self, question_id: str, entry: Entry) -> None:
        """Take an answer that was given to the call."""
        is_in_store = any(question_id == known for known, _ in self._received)
        if is_in_store and self.offered[question_id] != entry:
            raise AnswerError(
                f"The question {question_id!r} already has another answer, from store.answer. "
                "Leave it out."
            )
        self.offered[question_id] = entry
        self._note(f"?{question_id}", entry)

    def receive(self, answers: Mapping[str, str]) -> None:
        """Take the answers that the store holds, and wake the steps that wait for them."""
        for question_id, text in answers.items():
            if (question_id, text) not in self._received:
                self._received.add((question_id, text))
                self.offered[question_id] = {"state": "offered", **json.loads(text)}
                if question_id in self._arrivals:
                    self._arrivals[question_id].set()

    async def arrival(self, question_id: str) -> None:
        """Wait until the question has an answer."""
        if question_id in self.offered:
            return
        arrived = self._arrivals[question_id] = anyio.Event()
        try:
            await arrived.wait()
        except BaseException:
            self._abandoned.add(question_id)
            raise
        finally:
            del self._arrivals[question_id]

    def withdraw_abandoned(self) -> None:
        """Unlist the questions whose askers were cancelled, now that the run has outlived them."""
        while self._abandoned:
            self.close(self._abandoned.pop(), "withdrawn")

    def take(self, question_id: str, hint: Any, vet: Callable[[Any], None] | None = None) -> Any:
        """Return the answer. If `hint` or `vet` refuses it, this raises, and `expect` reopens."""
        offer = self.offered.pop(question_id)
        try:
            answer = validated(question_id, _value_of(question_id, offer), hint)
            if vet is not None:
                vet(answer)
        except AnswerError as error:
            self._note(f"?{question_id}", {"state": "asked"})
            self.refuse(question_id, str(error))
            raise
        self._note(f"?{question_id}", {**offer, "state": "answered"})
        self.close(question_id, "taken")
        return answer

    def refuse(self, question_id: str, why: str) -> None:
        """Drop an answer that would not do."""
        self.offered.pop(question_id, None)
        self._refusals[question_id] = why

    def take_run_again(self, question_id: str) -> bool:
        if again := "again" in self.offered.get(question_id, {}):
            offer = self.offered.pop(question_id)
            self._note(f"?{question_id}", {**offer, "state": "answered"})
            self.close(question_id, "taken")
        return again

    async def expect(self, listing: Entry) -> None:
        """Record an open question, before anybody is told of it."""
        self.note_asked(listing)
        question_id = listing["id"]
        is_reopened = self._refusals.pop(question_id, None) is not None
        await self._write(f"?{question_id}", _asked(listing))
        if is_reopened:  # the store has dropped the refused answer, so the same may come anew
            self._received = {each for each in self._received if each[0] != question_id}

    def note_asked(self, listing: Entry) -> None:
        """Like `expect`, without waiting for the store."""
        question_id = listing["id"]
        expires = listing["expires"]
        self._abandoned.discard(question_id)
        self._note(f"?{question_id}", _asked(listing))
        if (refusal := self._refusals.get(question_id)) is None:
            kind = "asked"
        else:
            kind, listing = "reopened", listing | {"refusal": refusal}
        self.asked[question_id] = listing
        if not (self.has_caller and listing["kind"] == "question"):
            self._list(notice_key(kind, question_id, expires), listing)

    def note_start(self, listing: Entry) -> None:
        """Have the store list an effect's outcome as unknown, if this process dies before it."""
        self._list(notice_key("started", listing["id"]), listing)

    def note_end(self, question_id: str) -> None:
        self._list(notice_key("ended", question_id), {})

    def note_asker(self, question_id: str, asker: str) -> None:
        """Take note of the key of the call that asked a question in an earlier run."""
        self._askers[question_id] = asker

    def drop_unused(self, asker: str, path: str) -> AnswerError | None:
        """Drop the answers that a call has gone past without taking, and return the error."""
        unused = [each for each in self.offered if self._askers.get(each) == asker]
        for question_id in unused:
            del self.offered[question_id]
            self._note(f"?{question_id}", {"state": "asked"})
            self.close(question_id, "taken")
        if not unused:
            return None
        return AnswerError(
            f"The answer to {unused[0]!r} was not used: {path!r} no longer asks that question, or "
            "asks it with other words or data. Resume the run, and answer what it asks now."
        )

    async def ask_for(self, inner: Answers) -> None:
        """Ask the open questions of a run inside this one, which has stopped for them."""
        for question_id, listing in inner.asked.items():
            if "refusal" in listing:
                self.refuse(question_id, listing["refusal"])
            await self.expect(listing)

    def close(self, question_id: str, state: str) -> None:
        """Unlist a question that is `taken`, `expired` or `withdrawn`."""
        self.asked.pop(question_id, None)
        self._list(notice_key("closed", question_id, state), {})

    def keep_only(self, question_ids: Sequence[str]) -> None:
        """Unlist all but the questions that the run has paused for."""
        self._abandoned.clear()
        self.asked = {key: self.asked[key] for key in question_ids if key in self.asked}
        self._list(notice_key("waiting", question_ids), {})

    def _list(self, key: str, body: Entry) -> None:
        if self.notify is not None:
            self.notify(key, body)
