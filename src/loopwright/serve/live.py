"""A run's events as AG-UI's."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from ag_ui import core as ui

from loopwright import (
    CallFinished,
    CallStarted,
    CycleFinished,
    Event,
    Message,
    ReasoningDelta,
    RequestFinished,
    RequestStarted,
    Result,
    Retrying,
    Shape,
    StoppedByGuard,
    TextDelta,
    ToolArgumentsDelta,
    ToolCalled,
    ToolReturned,
)

from .responders import Responder, Voice
from .service import CALL_FAILED, STOPPED_BY_GUARD
from .sse import encoded_text

Events = Iterator[ui.BaseEvent | str]
Show = Callable[[Event], bool]

DRAFT, RETRACTED = "draft", "retracted"  # the types of our activities
_GROWTH = 1.05  # a draft is sent whole, so doing that for every token would take quadratic time
_SAID = (TextDelta, ReasoningDelta, ToolArgumentsDelta, ToolCalled, ToolReturned)


@dataclass
class _StreamedReply:
    """What has been sent of one reply of a model."""

    id: str
    path: str
    message_ids: set[str] = field(default_factory=set)
    pieces: list[str] = field(default_factory=list)
    length: int = 0
    drafted: int = 0
    thought: str | None = None  # the id of its open reasoning
    is_writing: bool = False
    calls: dict[str, bool] = field(default_factory=dict)  # whether each is still open


@dataclass
class _OpenCall:
    parent: _OpenCall | None
    responder: Responder | None
    shape: Shape
    step: str | None = None
    reply: _StreamedReply | None = None


class Translator:
    """Turns one run's events into AG-UI's, and closes whatever it opens."""

    def __init__(self, responder: Responder, show: Show | None) -> None:
        self._responder = responder
        self._show = show
        prefix = os.urandom(6).hex()
        self._ids = (f"{prefix}-{number}" for number in count())
        self._draft_id = next(self._ids)
        self._calls: dict[int, _OpenCall] = {}
        self._steps: set[str] = set()
        self._replies: list[_StreamedReply] = []

    def has_said(self, text: str) -> bool:
        """Say whether this text was the last message to be streamed."""
        return any(r.message_ids and "".join(r.pieces) == text for r in self._replies[-1:])

    def translate(self, event: Event) -> Events:
        if isinstance(event, CallStarted):
            yield from self._start(event)
        if (call := self._calls.get(event.call_id)) is None:
            return
        is_shown = self._show is not None and not event.replayed and self._show(event)
        if isinstance(event, ReasoningDelta) and not is_shown:  # it may quote the system prompt
            return
        if isinstance(event, _SAID):
            speaker = call.parent if call.shape is Shape.TOOL else call
            if speaker is not None and speaker.shape is Shape.MODEL and not event.replayed:
                usual = speaker.responder.voice if speaker.responder else None
                voice: Voice | None = "chat" if is_shown else usual
                if isinstance(event, ToolReturned) and event.is_error and not is_shown:
                    event = replace(event, text=CALL_FAILED)
                if voice is not None:
                    yield from self._say(event, speaker, voice)
            return
        if is_shown:
            yield _raw(event)
        if isinstance(event, RequestStarted | RequestFinished | CallFinished):
            yield from _close(call.reply)
        if isinstance(event, RequestStarted):
            call.reply = None
        elif isinstance(event, Retrying) and not event.replayed:
            yield from self._retract(event, call)
        elif isinstance(event, CycleFinished) and event.draft is not None:
            if call.responder is not None and call.responder.shows_drafts:
                text = Result(_for_client(event.draft)).text
                yield self._draft(text=text, cycle=event.number, score=event.score)
        elif isinstance(event, CallFinished):
            yield from self._finish(self._calls.pop(event.call_id))

    def close(self) -> Events:
        while self._calls:
            _, call = self._calls.popitem()
            yield from _close(call.reply)
            yield from self._finish(call)

    def _start(self, event: CallStarted) -> Events:
        if event.call_id in self._calls:  # a stored run goes on, after a kill that ended no call
            for call in list(self._calls.values()):
                if call.reply is not None and (call.reply.is_writing or call.reply.thought):
                    yield from self._take_back([call.reply])
            yield from self.close()
        parent = self._calls.get(event.parent_id or -1)
        responder = parent.responder and parent.responder.parts.get(event.name) if parent else None
        call = _OpenCall(parent, responder if self._calls else self._responder, event.shape)
        self._calls[event.call_id] = call
        if (
            parent is not None
            and event.shape not in (Shape.TOOL, Shape.QUESTION)
            and not event.replayed
        ):
            is_taken = event.path in self._steps
            call.step = f"{event.path} #{event.call_id}" if is_taken else event.path
            self._steps.add(call.step)
            yield ui.StepStartedEvent(step_name=call.step)

    def _finish(self, call: _OpenCall) -> Events:
        if call.step is not None:
            self._steps.remove(call.step)
            yield ui.StepFinishedEvent(step_name=call.step)

    def _say(self, event: Event, speaker: _OpenCall, voice: Voice) -> Events:
        if (reply := speaker.reply) is None:
            reply = speaker.reply = _StreamedReply(next(self._ids), event.path)
            self._replies.append(reply)
        if isinstance(event, TextDelta):
            if event.text:
                yield from self._write(reply, event.text, voice)
        elif isinstance(event, ReasoningDelta):
            if event.text:
                yield from self._think(reply, event.text)
        elif isinstance(event, ToolArgumentsDelta):
            if voice == "chat" and event.id and event.name and reply.calls.get(event.id, True):
                yield from _call_tool(reply, event.id, event.name, event.text)
        elif voice not in ("chat", "screened"):
            return
        elif isinstance(event, ToolCalled):
            if (asked := event.call).id not in reply.calls:
                arguments = json.dumps(asked.args if voice == "chat" else {})
                yield from _call_tool(reply, asked.id, asked.name, arguments)
                yield from _close(reply)
        elif isinstance(event, ToolReturned):
            reply.message_ids.add(message_id := next(self._ids))
            text = event.text if voice == "chat" else ""
            yield ui.ToolCallResultEvent(
                message_id=message_id, tool_call_id=event.call.id, content=text
            )

    def _write(self, reply: _StreamedReply, text: str, voice: Voice) -> Events:
        reply.pieces.append(text)
        if voice == "draft":
            reply.length += len(text)
            if reply.length >= reply.drafted * _GROWTH:
                reply.drafted = reply.length
                yield self._draft(text="".join(reply.pieces))
            return
        if not reply.is_writing:
            yield from _stop_thinking(reply)
            reply.is_writing = True
            reply.message_ids.add(reply.id)
            yield ui.TextMessageStartEvent(message_id=reply.id, role="assistant")
        yield encoded_text(reply.id, text)

    def _think(self, reply: _StreamedReply, text: str) -> Events:
        if reply.thought is None:
            reply.thought = next(self._ids)
            reply.message_ids.add(reply.thought)
            yield ui.ReasoningStartEvent(message_id=reply.thought)
            yield ui.ReasoningMessageStartEvent(message_id=reply.thought)
        yield ui.ReasoningMessageContentEvent(message_id=reply.thought, delta=text)

    def _draft(self, **content: object) -> ui.BaseEvent:
        return ui.ActivitySnapshotEvent(
            message_id=self._draft_id, activity_type=DRAFT, content=content
        )

    def _retract(self, event: Retrying, call: _OpenCall) -> Events:
        if call.shape is Shape.MODEL:  # only its latest request is made again
            failed = [call.reply] if call.reply else []
            call.reply = None
        else:
            failed = [each for each in self._replies if each.path.startswith(f"{event.path}/")]
        yield from self._take_back(failed)

    def _take_back(self, failed: list[_StreamedReply]) -> Events:
        """Put an empty activity in the place of each of their messages."""
        for reply in failed:
            yield from _close(reply)
            self._replies.remove(reply)
            if reply.drafted:
                yield self._draft(text="")
            for each in sorted(reply.message_ids):
                yield ui.ActivitySnapshotEvent(message_id=each, activity_type=RETRACTED, content={})


def _raw(event: Event) -> ui.RawEvent:
    plain = json.loads(event.to_json())
    result = event.result if isinstance(event, CallFinished) else None
    if result is not None and isinstance(result.stopped, StoppedByGuard):
        plain["result"]["stopped"]["reason"] = STOPPED_BY_GUARD
    return ui.RawEvent(event=plain, source="loopwright")


def _call_tool(reply: _StreamedReply, call_id: str, name: str, arguments: str) -> Events:
    if call_id not in reply.calls:
        yield from _stop_thinking(reply)
        reply.calls[call_id] = True
        reply.message_ids.add(reply.id)
        yield ui.ToolCallStartEvent(
            tool_call_id=call_id, tool_call_name=name, parent_message_id=reply.id
        )
    if arguments:
        yield ui.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)


def _stop_thinking(reply: _StreamedReply) -> Events:
    if (thought := reply.thought) is not None:
        reply.thought = None
        yield ui.ReasoningMessageEndEvent(message_id=thought)
        yield ui.ReasoningEndEvent(message_id=thought)


def _close(reply: _StreamedReply | None) -> Events:
    if reply is None:
        return
    yield from _stop_thinking(reply)
    if reply.is_writing:
        reply.is_writing = False
        yield ui.TextMessageEndEvent(message_id=reply.id)
    for call_id, is_open in reply.calls.items():
        if is_open:
            reply.calls[call_id] = False
            yield ui.ToolCallEndEvent(tool_call_id=call_id)


def _for_client(draft: object) -> object:
    """Return a draft with no reasoning, in which the failures that it collected have no text."""
    if isinstance(draft, Message):
        return draft.text
    if isinstance(draft, BaseException):
        return {"type": "Error", "message": CALL_FAILED}
    if isinstance(draft, list | tuple):
        return list(map(_for_client, draft))
    if isinstance(draft, dict):
        return {key: _for_client(item) for key, item in draft.items()}
    return draft
