"""One request to a thread: the run that it starts, resumes or follows, and then how that stands.

However a request has come by its events, its last snapshot and its ending come from the store.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import anyio
from ag_ui import core as ui

from loopwright import (
    AnswerError,
    BudgetExceeded,
    Event,
    OutcomeUnknown,
    OwnershipError,
    Paused,
    ReplayError,
    Run,
    RunAbortedError,
    StoppedByBudget,
    StoppedByGuard,
    UnknownRunError,
)
from loopwright.stores import RunInfo, StoredRun

from .history import History, ThreadReader, reply_id
from .inputs import ChatRequest
from .interrupts import ELSEWHERE, Pause
from .live import DRAFT, RETRACTED, Events, Show, Translator
from .responders import Responder
from .service import STOPPED_BY_GUARD, Refusal, Service, failure, summary, text_of
from .sse import EventStream, encoded_snapshot
from .threads import Thread, is_due

LOOK = 0.5  # seconds between looks at a run that waits for someone else
QUIET = 2.0  # seconds without an event, after which a follower asks whether the run is alive
_TRIES = 12  # of a message on a busy thread, since a client may hang up and send again at once
# A client keeps the activities that a snapshot leaves out, unless the snapshot claims their types.
_OUR_ACTIVITIES = {"@ag-ui/client": {"authoritativeActivityTypes": [DRAFT, RETRACTED]}}
# AG-UI wants these as RUN_ERROR. The client needs the thread with them, to get out of its mistake.
_STREAMED_REFUSALS = ("paused", "unknown_interrupt", "invalid_answer", "not_last", "has_effects")


@dataclass(frozen=True)
class Chat:
    """What all the requests to one application share."""

    service: Service
    responder: Responder
    reader: ThreadReader
    show: Show | None
    outlives_client: bool


class Exchange:
    def __init__(self, chat: Chat, thread: Thread, asked: ChatRequest, stream: EventStream) -> None:
        self._chat = chat
        self._thread = thread
        self._asked = asked
        self._stream = stream
        self._live = Translator(chat.responder, chat.show)
        self._ids: dict[str, Any] = {"thread_id": asked.thread_id, "run_id": asked.run_id}
        self._client_ids = [each.id for each in asked.messages]  # of the messages that it has
        self._run_id: str | None = None  # of the run that it has streamed
        self._problem: Refusal | None = None

    async def act(self) -> None:
        """Do what the request asks. If that is nothing, it reads the thread."""
        await self._respond(is_reading=False)

    async def read(self) -> None:
        await self._respond(is_reading=True)

    async def _respond(self, *, is_reading: bool) -> None:
        try:
            await self._thread.load()
            try:
                if not is_reading:
                    await self._act()
            except Refusal as refusal:
                if refusal.code not in _STREAMED_REFUSALS:
                    raise
                self._problem = refusal
            last = self._thread.last
            if self._run_id is None and self._problem is None and last and _is_live(last):
                await self._follow(last)
            await self._conclude()
        except Exception as error:
            problem = error if isinstance(error, Refusal) else failure(error)
            if self._stream.has_begun:
                self._stream.put([_error(problem)])
            else:
                await problem.response()(*self._stream.asgi)

    async def _act(self) -> None:
        thread = self._thread
        asked = self._asked
        if asked.asks_to("stop"):
            await stop(thread)
            return
        was_answered = await thread.take_answers(asked)
        wants_run = await thread.wants_run(asked, self._history)
        if thread.last is not None:
            await self._continue(thread.last, was_answered=was_answered, wants_run=wants_run)
        if wants_run:
            await self._start()

    async def _continue(self, last: RunInfo, *, was_answered: bool, wants_run: bool) -> None:
        """Go on with the last run, if the request answers it, repeats it or waits for it."""
        answers = self._asked.resume
        waits = any((each.interrupt_id, each.status) == (ELSEWHERE, "resolved") for each in answers)
        is_about_it = was_answered or waits or self._thread.is_retry(self._asked)
        if last.status == "paused":
            if waits and not (was_answered or wants_run):
                last = await self._wait(last)
            goes_on = was_answered or (is_due(last) and (wants_run or bool(answers)))
        else:
            goes_on = is_about_it and not wants_run
        # A step may fail after its effect, and a stale tab or a proxy must not have that repeated.
        has_ended = last.status in ("finished", "aborted", "failed") and not is_due(last)
        if goes_on and not (has_ended or await self._thread.was_stopped_in_a_tool(last)):
            await self._resume(last, or_abort=wants_run)
        elif is_about_it and not _is_live(last):
            self._run_id = last.run_id

    async def _history(self) -> list[ui.Message]:
        return (await self._chat.reader.read(self._thread)).messages

    async def _wait(self, run: RunInfo) -> RunInfo:
        """Keep the client until something happens to a run that it can do nothing about."""
        pause = await self._thread.pause()
        if pause is not None and not (pause.own or pause.calls):
            self._begin()
            now = run
            while (now.status, now.updated) == (run.status, run.updated) and not is_due(now):
                await anyio.sleep(LOOK)
                now = await self._thread.store.run(run.run_id)
            await self._thread.load()
            return now
        return run

    async def _options(self) -> dict[str, Any]:
        thread = self._thread
        tags = {"thread": thread.id}
        client = self._asked.client
        options = await self._chat.service.call_options(thread.user, tags, client, self._hear)
        return options | {"memory": thread.memory}

    async def _resume(self, run: RunInfo, *, or_abort: bool) -> None:
        try:
            async with self._owning():
                self._run_id = run.run_id
                await self._thread.flow.resume(run.run_id, **await self._options())
        except OwnershipError:  # a supervisor or another request has it
            await self._follow(run)
        except ReplayError as error:
            logged = failure(error)
            if or_abort:
                await self._thread.store.abort(run.run_id)
            else:
                text = f"This run no longer fits the flow, so cancel it. {logged}"
                self._problem = Refusal(409, "outdated", text)

    async def _start(self) -> None:
        for _ in range(_TRIES):
            with suppress(OwnershipError):
                async with self._owning(), AsyncExitStack() as stack:
                    if (run := await self._begin_run(stack)) is not None:
                        await run.result()
                return
            await anyio.sleep(0.05)
        message = "This thread is busy, so the message was not taken. Send it again afterwards."
        raise Refusal(409, "busy", message)

    async def _begin_run(self, stack: AsyncExitStack) -> Run[Any] | None:
        thread = self._thread
        options = await self._options()
        with anyio.CancelScope(shield=True):  # or a client that leaves would leave half an edit
            async with thread.locked():
                if (new := await thread.next_run(self._asked, self._history)) is None:
                    return None
                self._run_id = new.run_id
                self._problem = None
                options["tags"] |= new.tags
                run = thread.flow.start(new.message, run_id=new.run_id, **options)
                await stack.enter_async_context(run)
        return run

    @asynccontextmanager
    async def _owning(self) -> AsyncIterator[None]:
        """Do a run in this request, and note its error if the store will not tell of it."""
        outlives = self._chat.outlives_client
        try:
            with self._stream.outliving() if outlives else nullcontext():
                yield
        except (Paused, RunAbortedError, BudgetExceeded, OutcomeUnknown):
            pass
        except (Refusal, OwnershipError, ReplayError):
            raise
        except AnswerError as error:
            self._problem = Refusal(422, "invalid_answer", str(error))
        except Exception as error:
            if not self._stream.has_begun:
                raise
            self._problem = failure(error)
        except BaseException:  # with `outlives`, it is the server that is going down
            if outlives and self._run_id is not None:
                with anyio.move_on_after(2, shield=True):
                    await self._hand_on(self._run_id)
            raise

    async def _hand_on(self, run_id: str) -> None:
        """Leave a cancelled run for a supervisor, as a kill would."""
        store = self._thread.store
        with suppress(OwnershipError, RunAbortedError, UnknownRunError):
            if (await store.run(run_id)).status == "cancelled":
                await store.release(await store.claim(run_id), "cancelled", due=datetime.now(UTC))

    async def _follow(self, run: RunInfo) -> None:
        """Show the thread up to this run's message, and then all the run's events."""
        self._run_id = run.run_id
        history = await self._chat.reader.read(self._thread)
        messages = history.messages
        ids = [each.id for each in messages]
        if (message_id := run.tags["message"]) in ids:
            *earlier, own = messages[: ids.index(message_id) + 1]
            messages = [*earlier, own.model_copy(update={"metadata": None})]
        self._begin()
        self._stream.put(self._snapshots(messages, history))
        async with anyio.create_task_group() as tasks:
            heard = 0

            async def end_if_deserted() -> None:
                looks = 0
                before = -1
                while looks < 2:  # by the second, a supervisor would have taken it
                    await anyio.sleep(QUIET)
                    is_quiet = heard == before
                    before = heard
                    looks = looks + 1 if is_quiet and await self._is_deserted(run) else 0
                tasks.cancel_scope.cancel()

            tasks.start_soon(end_if_deserted)
            with suppress(UnknownRunError):  # it has been erased
                async for event in self._thread.store.follow(run.run_id):
                    heard += 1
                    self._hear(event)
            tasks.cancel_scope.cancel()

    async def _is_deserted(self, run: RunInfo) -> bool:
        due = await self._thread.store.due_runs([run.flow], 10_000)
        return any(each.run_id == run.run_id for each in due)

    def _hear(self, event: Event) -> None:
        if not self._stream.has_begun:
            self._begin()
        self._stream.put(self._live.translate(event))

    def _begin(self) -> None:
        if not self._stream.has_begun:
            self._stream.put(
                [ui.RunStartedEvent(**self._ids, protocol_version=ui.PROTOCOL_VERSION)]
            )

    async def _conclude(self) -> None:
        thread = self._thread
        problem = self._problem
        await thread.load()
        # By now, another request may have begun a later run.
        run_id = self._run_id or (thread.last.run_id if thread.last else None)
        history = await self._chat.reader.read(thread, run_id)
        messages = history.messages
        run = history.run
        if (pause := await thread.pause()) is not None:
            messages = pause.shown_in(messages)
        if problem is not None and problem.code in _STREAMED_REFUSALS:
            messages += thread.unsent(self._asked)  # which come again with the next request
        self._begin()
        self._stream.put(self._live.close())
        if self._run_id and run is not None and run.info.status == "finished":
            text = text_of(run.result.output)
            message_id = reply_id(run)
            if text and not (self._live.has_said(text) or message_id in self._client_ids):
                self._stream.put(_whole_text(message_id, text))
                self._client_ids.append(message_id)
        self._stream.put(self._snapshots(messages, history))

        ending = _ending(run, pause)
        if isinstance(ending, Refusal):
            problem = problem or ending
            ending = {"outcome": ui.RunFinishedCancelledOutcome()}
        # A client learns only from RUN_FINISHED which interrupts are open, and sends nothing while
        # it believes that one is. The protocol lets an error follow that event.
        if problem is None or pause is not None or self._asked.resume:
            self._stream.put([ui.RunFinishedEvent(**self._ids, **ending)])
        if problem is not None:
            self._stream.put([_error(problem)])

    def _snapshots(self, messages: list[ui.Message], history: History) -> Events:
        """A client appends the messages that it lacks, so if it lacks an early one, empty it."""
        ids = [message.id for message in messages]
        kept = list(filter(set(ids).__contains__, self._client_ids))
        self._client_ids = ids
        if kept != ids[: len(kept)]:
            yield encoded_snapshot([], _OUR_ACTIVITIES)
        yield encoded_snapshot(map(history.json_of, messages), _OUR_ACTIVITIES)


async def stop(thread: Thread) -> bool:
    """End the last run for good, wherever it runs, and say whether it was under way."""
    last = thread.last
    if last is None or not (_is_live(last) or last.status == "paused"):
        return False
    await thread.store.abort(last.run_id)
    with anyio.move_on_after(5), suppress(UnknownRunError):  # so that the next message is taken
        async for _ in thread.store.follow(last.run_id):
            pass
    await thread.load()
    return True


def _is_live(run: RunInfo) -> bool:
    return run.status in ("running", "pending") or is_due(run)


def _ending(run: StoredRun | None, pause: Pause | None) -> dict[str, Any] | Refusal:
    """Return the fields of RUN_FINISHED, or else the error."""
    if pause is not None:
        if interrupts := pause.interrupts():
            return {"outcome": ui.RunFinishedInterruptOutcome(interrupts=interrupts)}
        ids = [call.id for call in pause.calls.values()]
        return {"outcome": ui.RunFinishedSuccessOutcome(pending_tool_call_ids=ids)}
    if run is None:
        return {"outcome": ui.RunFinishedSuccessOutcome()}
    result = run.result
    status = run.info.status
    if isinstance(result.stopped, StoppedByGuard):
        return Refusal(200, "stopped_by_guard", STOPPED_BY_GUARD)
    if status == "finished":
        is_cut_short = isinstance(result.stopped, StoppedByBudget)
        outcome = ui.RunFinishedCancelledOutcome if is_cut_short else ui.RunFinishedSuccessOutcome
        return {"outcome": outcome(), "result": summary(result) | {"unread": len(result.unread)}}
    if isinstance(result.error, BudgetExceeded) and status == "failed":
        return Refusal(200, "budget_exceeded", "The budget is spent.")
    if isinstance(result.error, OutcomeUnknown) and status == "failed":
        text = "An action was cut short, and may have had its effect. It was not repeated."
        return Refusal(200, "outcome_unknown", text)
    if status == "failed":
        return Refusal(200, "failed", "The run failed.")
    if _is_live(run.info):
        return Refusal(200, "interrupted", "The server stopped before this reply was finished.")
    return {"outcome": ui.RunFinishedCancelledOutcome()}


def _error(problem: Refusal) -> ui.RunErrorEvent:
    return ui.RunErrorEvent(message=str(problem), code=problem.code)


def _whole_text(message_id: str, text: str) -> Events:
    yield ui.TextMessageStartEvent(message_id=message_id, role="assistant")
    yield ui.TextMessageContentEvent(message_id=message_id, delta=text)
    yield ui.TextMessageEndEvent(message_id=message_id)
