"""Asking a person, anywhere in the call tree."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, overload

from ..journal.answers import as_json, validated
from ..journal.format.codec import Codec
from ..journal.idle import can_pause
from ..journal.journal import Journal
from ..journal.questions import listing_of
from ..journal.record import WORKING, record_of
from ..kernel.call import CURRENT, Call
from ..kernel.effects import effect
from ..layers.events.channels import publish
from ..layers.memory.session import starting_clean
from ..values.errors import AnswerError, ConfigError
from ..values.events import QuestionAsked
from ..values.question import ASK_KIND, Question
from ..values.span import Role
from ..values.text import to_text
from ..values.traits import Shape, Traits
from .base import BaseAgent
from .functions import awaitable
from .options import HUMAN

T = TypeVar("T")
Vet = Callable[[Any], None]  # raises `AnswerError` for an answer of the right type that won't do
Vetting = Callable[[], Awaitable[Vet]]  # called only when there is an answer to look at

_TRIES = 3  # for a `human` whose answers are vetted


@overload
async def ask(question: Any, *, data: Any = None) -> str: ...
@overload
async def ask(question: Any, returns: type[T], data: Any = None) -> T: ...
@overload
async def ask(question: Any, returns: Any, data: Any = None) -> Any: ...
async def ask(question: Any, returns: Any = str, data: Any = None) -> Any:
    """Get a person's answer, of the type `returns`. It also works as a step.

    The answer comes from the call's `human=`. Without one, a stored run waits here, and its
    outermost call raises `Paused` once nothing else can go on. With neither, it is a
    `ConfigError`. An answer of the wrong type is an `AnswerError`.
    """
    return await ask_vetted(question, returns, data, None)


async def ask_vetted(question: Any, returns: Any, data: Any, vetting: Vetting | None) -> Any:
    """Like `ask`, but the question stays open until an answer passes the `vetting`."""
    if CURRENT.get() is None:
        raise ConfigError("ask() works inside a step or tool, of a call with human= or store=.")
    return (await _Ask(returns, vetting).call((to_text(question), data))).output


class _Ask(BaseAgent[Any, Any]):
    _call_traits = Traits(kind=ASK_KIND, shape=Shape.QUESTION)

    def __init__(self, returns: Any, vetting: Vetting | None) -> None:
        self._returns = returns
        self._vetting = vetting
        self._refusal: AnswerError | None = None

    def _run(self, call: Call, message: Any) -> Awaitable[Any]:
        # "Go ahead?" is about the message of the step that asks, and holds for no other.
        asker, record = WORKING.get(), record_of(call)
        is_direct = asker is not None and record and asker.record is record.parent
        call.span.take_role(Role.HELPER)
        about = asker.check if asker is not None and is_direct else None
        codec = Codec(lambda: self._returns)
        return effect(
            call, lambda given: self._answer(call, *given), (*message, about), "", codec, final=True
        )

    async def _answer(self, call: Call, text: str, data: Any, about: str | None) -> Any:
        record, human = record_of(call), HUMAN.of(call)
        question_id = record.question_id(about) if record else os.urandom(6).hex()
        question = Question(question_id, text, data, self._returns, (call.parent or call).path)
        if record is not None and (taken := await self._take(record.journal, question.id)):
            return taken[0]
        if human is not None:
            await publish(call, QuestionAsked, question=question)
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
        journal, listing = record.journal, listing_of(question)
        was_asked = await journal.find(f"?{question.id}") is not None
        await journal.answers.expect(listing)
        await publish(call, QuestionAsked, question=question, replayed=was_asked)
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
        asked, tries = question, 1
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
                asked, tries = replace(question, text=f"{error}\n{question.text}"), tries + 1
