"""Asking a person, anywhere in the call tree."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

import anyio

from ..journal.answers import as_json, validated
from ..journal.format.codec import Codec
from ..journal.format.entries import QUESTION
from ..journal.idle import can_pause
from ..journal.questions import listing_of
from ..journal.record import WORKING, record_of
from ..journal.timers import Wait, recorded_due
from ..kernel.call import CURRENT, Call
from ..kernel.effects import decision, effect
from ..layers import events
from ..layers.events.channels import publish
from ..layers.memory.session import starting_clean
from ..layers.withholding import IN_CHECK
from ..values.errors import AnswerError, ConfigError, QuestionExpired
from ..values.question import Question
from ..values.span import Role
from ..values.text import to_text
from ..values.times import format_moment, moment_at, seconds_in, timestamp_of
from ..values.traits import Shape, Traits
from ..values.usage import NOTHING_SPENT
from .base import BaseAgent
from .functions import awaitable
from .options import HUMAN

if TYPE_CHECKING:
    from ..journal.journal import Journal

T = TypeVar("T")
D = TypeVar("D")
Expiry = float | timedelta | datetime
Vet = Callable[[Any], None]  # raises `AnswerError` for an answer of the right type that won't do
Vetting = Callable[[], Awaitable[Vet]]  # called only when there is an answer to look at

_TRIES = 3  # for a `human` whose answers are vetted


@overload
async def ask(question: Any, *, data: Any = None, expires: Expiry | None = None) -> str: ...
@overload
async def ask(
    question: Any, *, data: Any = None, expires: Expiry | None, default: D
) -> str | D: ...
@overload
async def ask(
    question: Any, returns: type[T], data: Any = None, *, expires: Expiry | None = None
) -> T: ...
@overload
async def ask(
    question: Any, returns: type[T], data: Any = None, *, expires: Expiry | None, default: D
) -> T | D: ...
@overload
async def ask(
    question: Any,
    returns: Any,
    data: Any = None,
    *,
    expires: Expiry | None = None,
    default: Any = ...,
) -> Any: ...
async def ask(
    question: Any,
    returns: Any = str,
    data: Any = None,
    *,
    expires: Expiry | None = None,
    default: Any = ...,
) -> Any:
    """Get a person's answer, of the type `returns`. It also works as a step.

    The answer comes from the call's `human=`. Without one, a stored run waits here, and its
    outermost call raises `Paused` once nothing else can go on. With neither, it is a
    `ConfigError`. An answer of the wrong type is an `AnswerError`.

    `expires` is seconds, a `timedelta` or a time with a zone. After that the question takes no
    answer, and this returns `default` or, without one, raises `QuestionExpired`.
    """
    if expires is None and default is not ...:
        raise ConfigError("default is the answer once a question expires. Add expires=seconds.")
    try:
        return await ask_vetted(question, returns, data, None, expires)
    except QuestionExpired:
        if default is ...:
            raise
        return default


async def ask_vetted(
    question: Any, returns: Any, data: Any, vetting: Vetting | None, expires: Expiry | None = None
) -> Any:
    """Like `ask`, but the question stays open until an answer passes the `vetting`."""
    if CURRENT.get() is None:
        raise ConfigError("ask() works inside a step or tool, of a call with human= or store=.")
    wait = None
    if isinstance(expires, datetime):
        wait = Wait(until=timestamp_of("expires", expires))
    elif expires is not None:
        wait = Wait(seconds=seconds_in("expires", expires))
    return (await _Ask(returns, vetting, wait).call((to_text(question), data))).output


class _Ask(BaseAgent[Any, Any]):
    _call_traits = Traits(kind="ask", shape=Shape.QUESTION)

    def __init__(self, returns: Any, vetting: Vetting | None, wait: Wait | None) -> None:
        self._wait = wait
        self._returns = returns
        self._vetting = vetting
        self._refusal: AnswerError | None = None

    def _run(self, call: Call, message: Any) -> Awaitable[Any]:
        # "Go ahead?" is about the message of the step that asks, and holds for no other.
        asker = WORKING.get()
        record = record_of(call)
        is_direct = asker is not None and record and asker.record is record.parent
        call.span.take_role(Role.HELPER)
        about = asker.check if asker is not None and is_direct else None
        codec = Codec(lambda: self._returns)
        return effect(
            call, lambda given: self._answer(call, *given), (*message, about), "", codec, final=True
        )

    async def _answer(self, call: Call, text: str, data: Any, about: str | None) -> Any:
        record = record_of(call)
        question_id = record.question_id(about) if record else os.urandom(6).hex()
        question = Question(question_id, text, data, self._returns, (call.parent or call).path)
        if record is not None and (taken := await self._take(record.journal, question.id)):
            return taken[0]
        if self._wait is None:
            return await self._put(call, question)
        timer = await decision(call, "timer")
        due = await recorded_due(timer, self._wait)
        question = replace(question, expires=moment_at(due))
        if due > time.time() and not (timer.made and "over" in timer.made):
            with anyio.move_on_after(due - time.time()):
                return await self._put(call, question)
        if record is not None:
            journal = record.journal
            # An answer may be on its way. The store takes none after this write, so look once more.
            journal.answers.close(question.id, "expired")
            await journal.writer.flush()
            journal.answers.receive((await journal.store.read_news(journal.lease)).answers)
            if taken := await self._take(journal, question.id):
                return taken[0]
            if journal.idle.refusal is self._refusal:
                journal.idle.refusal = None
            journal.note(f"?{question.id}", {"state": "expired"})
            await timer.record(None, NOTHING_SPENT, due=due, seconds=self._wait.seconds, over=True)
        when = format_moment(datetime.fromtimestamp(due, UTC))
        raise QuestionExpired(f"Nobody answered {question.path!r} by {when}.")

    async def _put(self, call: Call, question: Question) -> Any:
        """Put the question to the call's `human`, or else leave it open in the store."""
        record = record_of(call)
        human = HUMAN.of(call)
        if human is not None:
            await publish(call, events.QuestionAsked, question=question)
            # A replay skips the agents that it calls, so they stay out of the run's conversations.
            with starting_clean(call):
                answer = await self._hear(human, question)
            if record is not None and record.journal.lease.epoch > 1:  # it may have been listed
                record.journal.answers.close(question.id, "taken")
            return answer
        if record is None:
            raise ConfigError(
                f"{question.path!r} asks a person, but nobody can answer. Call the flow with "
                "human=a_function, or with store= so that it can pause."
            )
        if not can_pause(call):
            raise ConfigError(
                f"{question.path!r} cannot pause inside an at_most_once step, which never runs "
                "twice. Ask in the step before it."
            )
        journal = record.journal
        listing = listing_of(question, "check" if IN_CHECK.of(call) else "question")
        was_asked = await journal.find(f"?{question.id}") is not None
        if not was_asked and record.parent is not None:
            journal.note(f"{record.key}{QUESTION}", {"id": question.id})
            # In one task, the question that was answered would have come in place of this one.
            if record.task is record.parent.task:
                unused = journal.answers.drop_unused(record.parent.key, question.path)
                journal.idle.refusal = unused or journal.idle.refusal
        await journal.answers.expect(listing)
        await publish(call, events.QuestionAsked, question=question, replayed=was_asked)
        arrival = partial(journal.answers.arrival, question.id)
        while True:
            await journal.idle.wait(record.activity, [question], until=arrival)
            if taken := await self._take(journal, question.id):
                return taken[0]
            await journal.answers.expect(listing)

    async def _take(self, journal: Journal, question_id: str) -> tuple[Any] | None:
        """Return the answer that was handed in, if there is one and it will do."""
        if question_id not in journal.answers:
            return None
        vet = await self._vetting() if self._vetting else None
        try:
            answer = journal.answers.take(question_id, self._returns, vet)
        except AnswerError as error:  # the question stays open, and the rest of the run goes on
            self._refusal = journal.idle.refusal = error
            return None
        if journal.idle.refusal is self._refusal:
            journal.idle.refusal = None
        return (answer,)

    async def _hear(self, human: Callable[[Question], Any], question: Question) -> Any:
        asked = question
        tries = 1
        while True:
            given = as_json(question.id, await awaitable(human)(asked))
            answer = validated(question.id, given, self._returns)
            try:
                if self._vetting is not None:
                    (await self._vetting())(answer)
                return answer
            except AnswerError as error:
                if tries == _TRIES:
                    raise
                asked = replace(question, text=f"{error}\n{question.text}")
                tries = tries + 1
