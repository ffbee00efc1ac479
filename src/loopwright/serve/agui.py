"""Serving a flow to chat front ends, over AG-UI."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ag_ui import core as ui
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from loopwright import (
    AnswerError,
    BaseAgent,
    ConfigError,
    OwnershipError,
    Paused,
    ReplayError,
    RunAbortedError,
    StoppedByGuard,
    as_agent,
)
from loopwright.stores import SQLStore, StoredRun

from .history import History, interrupts_of, reply_id
from .inputs import ChatRequest, read_request
from .live import DRAFT, RETRACTED, Events, Show, Translator
from .responders import Responder
from .service import (
    STOPPED_BY_GUARD,
    Identify,
    MayAnswer,
    Options,
    Refusal,
    Service,
    check_function,
    check_identify,
    error_response,
    failure,
    summary,
    text_of,
    user_of,
)
from .sse import EventStream
from .threads import Thread, Turn, busy

# A client keeps the activities that a snapshot leaves out, unless the snapshot claims their types.
_CLAIM = {"@ag-ui/client": {"authoritativeActivityTypes": [DRAFT, RETRACTED]}}


def agui_app(
    flow: Any,
    *,
    store: SQLStore,
    identify: Identify,
    options: Options | None = None,
    may_answer: MayAnswer | None = None,
    show: Show | None = None,
    max_body: int = 10_000_000,
) -> Starlette:
    """Return an ASGI application that serves a flow over AG-UI, to mount or to run by itself.

    Threads, runs and answers belong to the user, and history comes from the store. A client that
    leaves cancels its run. A flow's exception is logged, and the client gets only an id for it.

    Args:
        identify: A plain or async function of the `Request`. It returns the user's id, and refuses
            by returning `None` or raising `HTTPException`.
        options: A function of the user's id that returns call options, such as a `budget`. The
            `context` is the user's id unless it says otherwise.
        may_answer: A function of a `Question` that says whether the client may see and answer it.
            By default it may answer all, including approvals.
        show: A function of an `Event` that says whether the client gets it although it is an inner
            agent's, or holds a prompt or an error.
        max_body: The most bytes in a request.
    """
    check_identify(identify)
    check_function("show", show, 'lambda event: event.path.endswith("writer")')
    if type(max_body) is not int or max_body < 1:
        raise ConfigError(f"max_body must be a number of bytes, not {max_body!r}.")
    agent = as_agent(flow)
    service = Service(store, options, may_answer)
    responder = Responder.of(agent)
    endpoint = _Endpoint(agent, responder, History(responder), service, identify, show, max_body)
    return Starlette(routes=[Route("/{anywhere:path}", endpoint, methods=["POST"])])


@dataclass(frozen=True)
class _Endpoint:
    flow: BaseAgent[Any, Any]
    responder: Responder
    history: History
    service: Service
    identify: Identify
    show: Show | None
    max_body: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            user = await user_of(request, self.identify)
            asked = await read_request(request, self.max_body)
            thread = Thread(self.service, self.flow, user, asked.thread_id)
            turn = await thread.plan(asked)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = busy() if isinstance(error, OwnershipError) else error
            await error_response(refusal)(scope, receive, send)
        else:
            stream = EventStream(scope, receive, send)
            await stream.run(_Response(self, asked, thread, turn, stream).write)


class _Response:
    """The events that answer one request: the run's if there is one, and then the history."""

    def __init__(
        self,
        app: _Endpoint,
        asked: ChatRequest,
        thread: Thread,
        turn: Turn | None,
        stream: EventStream,
    ) -> None:
        self._history = app.history
        self._asked, self._thread, self._turn, self._stream = asked, thread, turn, stream
        self._live = Translator(app.responder, app.show)
        self._ids: dict[str, Any] = {"thread_id": asked.thread_id, "run_id": asked.run_id}

    async def write(self) -> None:
        try:
            problem = await self._run(self._turn) if self._turn else None
            if problem is None or self._stream.has_begun:
                await self._conclude(problem)
                return
        except Exception as error:
            problem = busy() if isinstance(error, OwnershipError) else failure(error)
        if self._stream.has_begun:
            await self._stream.send([ui.RunErrorEvent(message=str(problem), code=problem.code)])
        else:
            await problem.response()(*self._stream.asgi)

    async def _begin(self) -> None:
        if not self._stream.has_begun:
            started = ui.RunStartedEvent(**self._ids, protocol_version=ui.PROTOCOL_VERSION)
            await self._stream.send([started])

    async def _run(self, turn: Turn) -> Refusal | None:
        """Stream the run, and return what went wrong, if anything did."""
        message = () if turn.message is None else (turn.message,)
        try:
            async with self._thread.flow.stream(*message, **self._thread.call_options(turn)) as run:
                async for event in run:
                    await self._begin()
                    await self._stream.send(self._live.translate(event))
        except Paused:
            pass
        except AnswerError as error:
            return Refusal(422, "invalid_answer", str(error))
        except Exception as error:
            was_overtaken = isinstance(error, OwnershipError | RunAbortedError) or (
                bool(message) and isinstance(error, ReplayError)
            )
            return busy() if was_overtaken and not self._stream.has_begun else failure(error)
        return None

    async def _conclude(self, problem: Refusal | None) -> None:
        thread, turn = self._thread, self._turn
        await thread.load()
        # By now, another request may have begun a later turn.
        messages, run = await self._history.read(thread, turn.run_id if turn else None)
        interrupts, calls = interrupts_of(await thread.questions(), thread.service, messages)
        if run is not None and isinstance(run.result.stopped, StoppedByGuard):
            problem = Refusal(200, "stopped_by_guard", STOPPED_BY_GUARD)
        events = list(self._live.close())
        held = list(self._asked.message_ids)
        if run is not None and run.info.status == "finished":
            text, message_id = text_of(run.result.output), reply_id(run)
            if text and not (self._live.has_said(text) or message_id in held):
                events += _whole_text(message_id, text)
                held.append(message_id)
        events += _snapshots([*messages, *calls], held)
        if problem is not None:
            events.append(ui.RunErrorEvent(message=str(problem), code=problem.code))
        else:
            events.append(self._finished(run, interrupts))
        await self._begin()
        await self._stream.send(events)

    def _finished(self, run: StoredRun | None, interrupts: list[ui.Interrupt]) -> ui.BaseEvent:
        outcome: Any = ui.RunFinishedSuccessOutcome()
        result = None
        if interrupts:
            outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif run.info.status == "aborted" if run else self._thread.was_abandoned:
            outcome = ui.RunFinishedCancelledOutcome()
        elif run is not None and run.info.status == "finished":
            result = summary(run.result) | {"unread": len(run.result.unread)}
        return ui.RunFinishedEvent(**self._ids, outcome=outcome, result=result)


def _whole_text(message_id: str, text: str) -> Events:
    yield ui.TextMessageStartEvent(message_id=message_id, role="assistant")
    yield ui.TextMessageContentEvent(message_id=message_id, delta=text)
    yield ui.TextMessageEndEvent(message_id=message_id)


def _snapshots(messages: list[ui.Message], held: list[str]) -> Events:
    """A client appends the messages that it lacks, so one that lacks an early one starts afresh."""
    ids = [message.id for message in messages]
    kept = list(filter(set(ids).__contains__, held))
    if kept != ids[: len(kept)]:
        yield ui.MessagesSnapshotEvent(messages=[], metadata=_CLAIM)
    yield ui.MessagesSnapshotEvent(messages=messages, metadata=_CLAIM)
