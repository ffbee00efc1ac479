"""A chat thread in the store: one memory, and a run for each of the user's messages.

No process owns a thread. Whoever starts a run holds the thread's lock from reading its runs until
the new one is stored, so of two requests that race, in whatever processes, one finds it busy.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from hashlib import sha256
from operator import attrgetter, itemgetter
from typing import Any
from urllib.parse import quote

from ag_ui import core as ui

from loopwright import (
    AnswerError,
    BaseAgent,
    ClientResult,
    Flow,
    Message,
    OwnershipError,
    QuestionAsked,
    Result,
    RunAbortedError,
    RunFinishedError,
    Shape,
    ToolCall,
)
from loopwright.stores import RunInfo, StoredRun, read_run

from .inputs import ChatRequest, joined, picture_names, words_of
from .interrupts import ELSEWHERE, Pause, answer_of
from .responders import Responder
from .service import Refusal, Service, is_approval, stored_message

_NO_RESULT = ClientResult("The application sent no result. It may have run.", is_error=True)
_UNCHECKED_RESULT = ClientResult("It has run. A guardrail left its result out.")
_identity = attrgetter("run_id", "created")  # a deleted run's id may be used again
ReadHistory = Callable[[], Awaitable[list[ui.Message]]]


@dataclass(frozen=True)
class NewRun:
    """A run to start."""

    run_id: str
    message: str | Message
    tags: dict[str, str]


def _known_as(flow: BaseAgent[Any, Any]) -> str:
    """Return the name beneath nameless wrappers, so that adding a `Guard` keeps the threads."""
    while isinstance(flow, Flow) and flow.traits.wraps and flow.name == flow.traits.kind:
        flow = flow.parts[0]
    return flow.name


class Thread:
    """One user's thread. Its id holds the user's, so no other user's request can name it.

    Where it is busy, its methods raise `OwnershipError`.
    """

    def __init__(self, service: Service, responder: Responder, user: str, name: str) -> None:
        self.flow = responder.agent
        parts = (_known_as(self.flow), user, name)
        self.id = "/".join(quote(part, safe="", errors="surrogatepass") for part in parts)
        if len(self.id) > 1000:
            raise Refusal(422, "invalid_input", "The threadId is too long.")
        self.service = service
        self.user = user
        self.store = service.store
        self.memory = self.store.memory(self.id)
        self.runs: list[RunInfo] = []  # the runs that no edit has replaced
        self._responder = responder
        self._all_runs: list[RunInfo] = []
        self._numbered: list[tuple[int, RunInfo]] = []
        self._message_ids: set[str] = set()

    async def load(self) -> None:
        """Read the runs. Only the last goes on, so a request that reads again begins with that."""
        last = self.last
        earlier = [pair for pair in self._numbered if last and pair[1].position < last.position]
        after = earlier[-1][1] if earlier else None
        tagged = await self.store.runs(tags={"thread": self.id}, after=after)
        if last and after and (last.run_id, last.created) not in map(_identity, tagged):
            self.runs = []  # it has been deleted, and so the earlier ones may have been too
            await self.load()
            return
        # An operator's fork of a run has its tags too, but is no part of the user's chat.
        later = [(number, run) for run in tagged if (number := self._number_of(run.run_id))]
        self._numbered = earlier + later
        runs = [run for _, run in sorted(self._numbered, key=itemgetter(0))]
        replaced = {run.tags.get("replaces") for run in runs}
        # A run gets this tag before its message, so without it, its id is free for any message.
        self._all_runs = [run for run in runs if "message" in run.tags]
        self.runs = [run for run in self._all_runs if run.run_id not in replaced]
        self._message_ids = {run.tags["message"] for run in self._all_runs}

    def _number_of(self, run_id: str | None) -> int:
        """Return the number of the thread's run that has this id, or 0 for any other."""
        thread_id, _, number = (run_id or "").rpartition("/")
        return int(number) if thread_id == self.id and number.isdecimal() else 0

    async def _next_number(self) -> int:
        """The conversation outlives deleted runs, and its entries must not pass to a new one."""
        used = {each.run_id for each in await self.memory.transcript()}
        used.update(run.run_id for run in self._all_runs)
        return max(map(self._number_of, used), default=0) + 1

    @property
    def last(self) -> RunInfo | None:
        return self.runs[-1] if self.runs else None

    async def pause(self) -> Pause | None:
        """Return what the last run waits for. Like all reading, this replays nothing."""
        if self.last is None or self.last.status != "paused":
            return None
        run = await read_run(self.last.run_id, store=self.store, steps=False)
        order = {question.id: number for number, question in enumerate(run.questions)}
        questions = await self.store.questions(run_id=self.last.run_id)
        return Pause(sorted(questions, key=lambda each: order.get(each.id, 0)), self.service)

    def unsent(self, asked: ChatRequest) -> list[ui.UserMessage]:
        """Return the request's last messages that are new to the thread."""
        return asked.unsent(self._message_ids)

    def is_retry(self, asked: ChatRequest) -> bool:
        """Say whether this very request started the last run."""
        tags = self.last.tags if self.last else {}
        is_same = asked.sent is not None and tags.get("said") == _digest(asked.sent)
        return is_same and tags.get("request") == asked.run_id

    async def take_answers(self, asked: ChatRequest) -> bool:
        """Hand in a request's answers and tool results, and say whether there were any.

        One that the run has had before counts, so that a request can be sent again.
        """
        entries = [entry for entry in asked.resume if entry.interrupt_id != ELSEWHERE]
        pause = await self.pause()
        own = pause.own if pause else {}
        repeats = [e for e in entries if e.interrupt_id not in own and e.status == "resolved"]
        for entry in repeats:
            await self._check_is_repeat(entry)
        if pause is None or self.last is None:
            return bool(repeats)
        shown = {each.id for each in pause.interrupts()}
        is_given_up = all(entry.status == "cancelled" for entry in asked.resume)
        if is_given_up and any(entry.interrupt_id in shown for entry in asked.resume):
            await self.store.abort(self.last.run_id)
            await self.load()
            return False
        answers = {
            entry.interrupt_id: answer_of(own[entry.interrupt_id], entry)
            for entry in entries
            if entry.interrupt_id in own
        }
        # With a new message, the model is not to answer the results alone: see `_close_calls`.
        if answers or not self.unsent(asked):
            results = {key: asked.result_of(call.id) for key, call in pause.calls.items()}
            answers |= {key: result for key, result in results.items() if result is not None}
        try:
            if answers:
                await self.store.answer(self.last.run_id, answers, by=self.user)
        except AnswerError as error:
            raise Refusal(422, "invalid_answer", str(error)) from None
        except (RunAbortedError, RunFinishedError):
            raise Refusal(409, "unknown_interrupt", "The run has ended meanwhile.") from None
        return bool(answers or repeats)

    async def _check_is_repeat(self, entry: ui.ResumeEntry) -> None:
        last = self.last
        answered = await self.store.questions(run_id=last.run_id, answered=True) if last else []
        for question in filter(self.service.is_for_client, answered):
            if question.id == entry.interrupt_id:
                # Only the store can still tell an answer that a guard has emptied.
                with suppress(AnswerError, RunAbortedError, RunFinishedError):
                    answers = {question.id: answer_of(question, entry)}
                    return await self.store.answer(question.run_id, answers, by=self.user)
        message = (
            f"This thread has no open interrupt {entry.interrupt_id[:100]!r}. "
            "It may have expired, or have had another answer."
        )
        raise Refusal(409, "unknown_interrupt", message)

    # Nothing in AG-UI tells a refresh from "regenerate": both send the messages up to the user's
    # last. A page that loads while a run works, or after it has failed, gets just those, and sends
    # them back. So a known message is run again only on a sign that no mere reader can give: a text
    # that the thread has never had, the mark of a snapshot that also had the reply, or a flag.

    async def wants_run(self, asked: ChatRequest, history: ReadHistory) -> bool:
        """Say whether the request's last message is to be run."""
        if asked.sent is None or self.is_retry(asked):
            return False
        if self.unsent(asked) or asked.asks_to("regenerate") or asked.has_dropped_reply:
            return True
        return await self._is_edit(asked.sent, history)

    async def _is_edit(self, sent: ui.UserMessage, history: ReadHistory) -> bool:
        if any(run.tags.get("said") == _digest(sent) for run in self._all_runs):
            return False
        return any(it.id == sent.id and words_of(it) != words_of(sent) for it in await history())

    def locked(self) -> AbstractAsyncContextManager[None]:
        """Hold the thread's lock. It is not that of its memory, which the new run will take."""
        return self._holding(f"{self.id}/lock")

    @asynccontextmanager
    async def _holding(self, lock_id: str) -> AsyncIterator[None]:
        lock = self.store.memory_lock(lock_id)
        try:
            if not await lock.acquire():
                raise OwnershipError("Another request is at work on this thread.")
            yield
        finally:
            await lock.release()

    async def next_run(self, asked: ChatRequest, history: ReadHistory) -> NewRun | None:
        """Settle the last run, and return that of the request's message. Hold the lock."""
        await self.load()
        if (sent := asked.sent) is None or not await self.wants_run(asked, history):
            return None
        last = self.last
        unsent = self.unsent(asked)
        number = await self._next_number()
        run_id = f"{self.id}/{number}"
        tags = {"message": sent.id, "request": asked.run_id, "said": _digest(sent)}
        message = asked.content_of(unsent or [sent])
        tags |= picture_names(unsent or [sent])
        if not unsent and (last is None or last.tags["message"] != sent.id):
            raise Refusal(409, "not_last", "Only the last message can be edited or sent again.")
        # The last run is to be edited or repeated, or a new message comes while it is unfinished.
        # It is replaced only if no tool has run in it, or the chat would hide an effect.
        if last is not None and (not unsent or last.status != "finished"):
            await self._take_over(last)
            if (pause := await self.pause()) and pause.interrupts():
                text = "This thread is paused, so the message was not taken. Settle its interrupts."
                raise Refusal(409, "paused", text)
            run = await self.service.read(last.run_id, steps=True)
            has_acted = await self._has_acted(run)
            if has_acted and not unsent:
                if not (asked.asks_to("regenerate") or await self._is_edit(sent, history)):
                    raise _has_effects()
                tags["message"] = f"{sent.id[:150]}~{number}"  # the old run stays, with its id
            is_replaced = not has_acted and not unsent
            if pause is not None:
                await self.store.abort(last.run_id)
                if not is_replaced:
                    await self._close_calls(last, pause, asked)
            elif unsent and not has_acted and await self._was_unheard(run):
                message = joined([stored_message(run.message), message])
                is_replaced = True
            if is_replaced:
                await self._replace(last, run_id)
        return NewRun(run_id, message if message.images or message.files else message.text, tags)

    async def _take_over(self, last: RunInfo) -> None:
        """See that the last run is not at work, and that no supervisor goes on with it."""
        if last.status in ("running", "pending") or (last.status == "cancelled" and last.due):
            try:
                lease = await self.store.claim(last.run_id)
            except RunAbortedError:
                raise OwnershipError("The last run has only just stopped.") from None
            before = lease.before
            if before.status != last.status:
                await self.store.release(lease, before.status, due=before.due)
                raise OwnershipError("The last run has only just stopped.")
            await self.store.release(lease, "cancelled")
        async with self._holding(self.id):  # an aborted run may still be writing to the memory
            pass

    async def _has_acted(self, run: StoredRun) -> bool:
        """Say whether a tool may have run. One that only waited for an answer has not."""
        steps = list(_tool_steps(run.result))
        if any(step.steps or not step.interrupted for step in steps):
            return True
        begun = Counter(step.name for step in steps)
        if begun and run.info.status in ("paused", "aborted"):
            async for event in self.store.follow(run.info.run_id):
                if isinstance(event, QuestionAsked) and isinstance(event.question.data, ToolCall):
                    begun[event.question.data.name] -= 1
        return any(number > 0 for number in begun.values())

    async def was_stopped_in_a_tool(self, last: RunInfo) -> bool:
        """Say whether its client left a run while a tool was at work, which a resume repeats."""
        if last.status != "cancelled" or last.due:
            return False
        steps = _tool_steps((await self.service.read(last.run_id, steps=True)).result)
        cut_off = {step.name for step in steps if step.interrupted and step.error is None}
        # An approved call starts only once: a resume lists its outcome as unknown, for staff.
        answered = await self.store.questions(run_id=last.run_id, answered=True)
        return bool(cut_off - {each.data.name for each in answered if is_approval(each)})

    async def _was_unheard(self, run: StoredRun) -> bool:
        """Say whether the chat shows a message that a kill or a stop has kept from the model."""
        if run.info.status == "failed" or run.message is None or not self._responder.speakers():
            return False
        return all(each.run_id != run.info.run_id for each in await self.memory.transcript())

    async def _close_calls(self, last: RunInfo, pause: Pause, asked: ChatRequest) -> None:
        """Put front-end calls that the user has gone on from into the conversation."""
        voices = self._responder.speakers()
        transcript = await self.memory.transcript()
        said = [each for each in transcript if each.run_id == last.run_id]
        name = next((each.agent for each in reversed(said) if each.agent in voices), None)
        if name is None:
            return
        words = ""
        waiting = {call.id for call in pause.calls.values()}
        asking, *after = transcript[-len(waiting) - 1 :]
        asked_for = {call.id for call in asking.message.tool_calls}
        if asked_for == waiting == {each.message.call_id for each in after}:
            # The pause left them there as cancelled, and the model would see each of them twice.
            await self.memory.rewind(asking.id)
            words = asking.message.text
            said = said[: -len(waiting) - 1]
        taken = {each.message.call_id for each in said}  # as not run, beside a call that did run
        calls = []
        results = []
        for call in pause.calls.values():
            result = asked.result_of(call.id) or _NO_RESULT
            if result is not _NO_RESULT and self._responder.is_guarded:  # no run will check it
                result = replace(_UNCHECKED_RESULT, is_error=result.is_error)
            call_id = f"call_{os.urandom(8).hex()}" if call.id in taken else call.id
            calls.append(replace(call, id=call_id))
            told = Message("tool", result.text or "Done.", result.images, files=result.files)
            results.append(replace(told, call_id=call_id, is_error=result.is_error))
        await self.memory.extend(
            name, [Message("assistant", words, tool_calls=tuple(calls)), *results]
        )

    async def _replace(self, old: RunInfo, run_id: str) -> None:
        """Take the last run out of the chat, and only then out of the model's conversation."""
        lease = await self.store.claim(run_id, flow=self.flow.name)
        try:
            tags = {"thread": self.id, "user": self.user, "replaces": old.run_id}
            await self.store.tag(lease, tags)
            entries = [each for each in await self.memory.transcript() if each.run_id == old.run_id]
            if entries:
                await self.memory.rewind(entries[0].id)
        finally:
            await self.store.release(lease, "cancelled")


def is_due(run: RunInfo) -> bool:
    return run.due is not None and run.due <= datetime.now(UTC)


def _tool_steps(result: Result[Any]) -> Iterator[Result[Any]]:
    if result.shape is Shape.TOOL or (result.shape is Shape.QUESTION and not result.interrupted):
        yield result  # an answer counts too, since what it allowed may be no tool
    else:
        for step in result.steps:
            yield from _tool_steps(step)


def _has_effects() -> Refusal:
    message = (
        "A tool has run for this message, so it was not run again. To repeat it, send it as a new "
        "message, or with forwardedProps.regenerate."
    )
    return Refusal(409, "has_effects", message)


def _digest(message: ui.UserMessage) -> str:
    return sha256(json.dumps([message.id, words_of(message)]).encode()).hexdigest()[:32]
