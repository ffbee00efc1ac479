"""A thread as AG-UI's messages, made from the store alone."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from threading import Lock
from typing import Any, NamedTuple

from ag_ui import core as ui

from loopwright import (
    File,
    HandoffFlow,
    Image,
    Message,
    StoppedByGuard,
    TranscriptEntry,
    UnknownRunError,
)
from loopwright.stores import RunInfo, StoredRun

from .inputs import ANSWERED, IMPORTED, picture_tag
from .interrupts import tool_call
from .responders import Responder, Voice
from .service import CALL_FAILED, stored_message, text_of
from .sse import as_json
from .threads import Thread

_WITHHELD = "(A guardrail withheld this message.)"

_MOST_KEPT = 32_000_000  # characters of rendered runs
_ENDED = ("finished", "failed", "cancelled")


class _Rendered(NamedTuple):
    source: tuple[RunInfo, list[str]]  # the run, and the ids of its entries in the transcript
    messages: list[ui.Message]
    encoded: dict[int, str]  # the JSON of each of those, by its `id()`
    size: int


class History(NamedTuple):
    """A thread's messages, and the run that was asked for if it is one of the thread's."""

    messages: list[ui.Message]
    run: StoredRun | None
    encoded: Mapping[int, str]  # as in `_Rendered`, since encoding them all is most of a reply

    def json_of(self, message: ui.Message) -> str:
        return self.encoded.get(id(message)) or as_json(message)


class ThreadReader:
    """Reads threads, and keeps the messages of the runs that it has read most recently.

    Every response ends with the whole thread, and reading a run takes several queries. A
    kept run is used only while the store lists the same run and entries, so an edit, a resume or
    a deletion in any process shows at once.
    """

    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._kept: OrderedDict[str, _Rendered] = OrderedDict()
        self._size = 0
        self._lock = Lock()  # an application may serve on several event loops

    async def read(self, thread: Thread, run_id: str | None = None) -> History:
        said = defaultdict(list)
        imported = deque[TranscriptEntry]()
        voices = self._responder.speakers()
        for entry in await thread.memory.transcript():
            if not entry.imported:
                said[entry.run_id].append(entry)
            elif entry.agent in voices and entry.message.role != "notice":
                imported.append(entry)
        messages = list[ui.Message]()
        encoded: dict[int, str] = {}
        wanted = None
        for info in thread.runs:
            entries = said[info.run_id]
            began = (entries[0].at if entries else None) or info.created
            while imported and (imported[0].at or began) <= began:
                messages.append(_imported(imported.popleft(), voices))
            source = info, [entry.id for entry in entries]
            kept = self._take(info.run_id)
            if kept is None or kept.source != source or info.run_id == run_id:
                try:
                    run = await self._read_run(thread, info, entries)
                except UnknownRunError:  # deleted since the request began
                    continue
                wanted = run if info.run_id == run_id else wanted
                own = list(_messages_of(run, entries, self._responder))
                texts = {id(each): as_json(each) for each in own}
                size = len(repr(own)) + len(repr(source)) + sum(map(len, texts.values()))
                kept = _Rendered(source, own, texts, size)
            if info.status in _ENDED:
                self._keep(info.run_id, kept)
            messages += kept.messages
            encoded |= kept.encoded
        messages += (_imported(entry, voices) for entry in imported)
        return History(messages, wanted, encoded)

    async def _read_run(
        self, thread: Thread, info: RunInfo, entries: list[TranscriptEntry]
    ) -> StoredRun:
        # Only a run's steps tell what came from the responder, and what from an inner agent.
        responder = self._responder
        is_in_doubt = bool(entries) or info.status != "finished"
        has_inner_calls = bool(responder.parts) and not isinstance(responder.agent, HandoffFlow)
        steps = is_in_doubt and has_inner_calls
        return await thread.service.read(info.run_id, steps=steps)

    def _take(self, run_id: str) -> _Rendered | None:
        with self._lock:
            if (kept := self._kept.pop(run_id, None)) is not None:
                self._size -= kept.size
            return kept

    def _keep(self, run_id: str, rendered: _Rendered) -> None:
        with self._lock:
            if run_id not in self._kept:
                self._kept[run_id] = rendered
                self._size += rendered.size
            while self._size > _MOST_KEPT:
                self._size -= self._kept.popitem(last=False)[1].size


def reply_id(run: StoredRun) -> str:
    return f"reply-{run.info.run_id.rpartition('/')[2]}"


def _messages_of(
    run: StoredRun, said: list[TranscriptEntry], responder: Responder
) -> Iterator[ui.Message]:
    tags = run.info.tags
    result = run.result
    voices = responder.conversations(result)
    said = [entry for entry in said if entry.agent in voices]
    # What another flow leaves when it is cut short may be an inner step's output.
    is_finished = run.info.status == "finished"
    reply = text_of(result.output) if is_finished or responder.has_draft(result) else ""
    is_answered = is_finished and bool(reply)

    # The user is shown their own words, since a hook or a wrapper may have made a prompt of them.
    heard = next((entry for entry in said if entry.message.role == "user"), None)
    is_replaced = responder.hears_checked_message or run.message is None
    if heard is not None and is_replaced:  # but not what a guard has replaced
        yield _user(tags["message"], heard.message, tags, is_answered=is_answered)
    elif heard is not None or not isinstance(result.stopped, StoppedByGuard):
        # A run that was killed before its first write has no message either.
        is_withheld = run.message is None and is_finished
        message = stored_message(_WITHHELD if is_withheld else run.message)
        yield _user(tags["message"], message, tags, is_answered=is_answered)

    said = [each for each in said if each is not heard and each.message.role != "notice"]
    ending = said[-1].message if said and reply else None
    if ending is not None and ending.role == "assistant" and not ending.tool_calls:
        said.pop()  # the output stands in its place, because a hook may have changed it
    for entry in said:
        yield _message(entry, is_open=voices[entry.agent] == "chat")
    if reply:
        yield ui.AssistantMessage(id=reply_id(run), content=reply)


def _imported(entry: TranscriptEntry, voices: Mapping[str, Voice]) -> ui.Message:
    if entry.message.role == "user":
        return _user(IMPORTED + entry.id, entry.message, {})
    return _message(entry, is_open=voices[entry.agent] == "chat")


def _user(
    message_id: str, message: Message, tags: Mapping[str, str], *, is_answered: bool = False
) -> ui.UserMessage:
    parts: list[Any] = [ui.TextPart(text=message.text)]
    attached: list[Image | File] = [*message.images, *message.files]
    for each in attached:
        kind, found, data = each.url.removeprefix("data:").partition(";base64,")
        if found:
            part = ui.ImagePart if kind.startswith("image/") else ui.DocumentPart
            name = each.name if isinstance(each, File) else tags.get(picture_tag(each))
            metadata = {"filename": name} if name else None
            parts.append(part(source=ui.DataSource(value=data, mime_type=kind), metadata=metadata))
    return ui.UserMessage(
        id=message_id,
        content=parts if len(parts) > 1 else message.text,
        metadata=ANSWERED if is_answered else None,
    )


def _message(entry: TranscriptEntry, *, is_open: bool) -> ui.Message:
    message = entry.message
    if message.role == "user":  # sent to the run by the application
        return ui.UserMessage(id=entry.id, content=message.text)
    if message.role == "tool":
        error = CALL_FAILED if message.is_error else None
        text = error or (message.text if is_open else "")
        call_id = message.call_id or ""
        return ui.ToolMessage(id=entry.id, tool_call_id=call_id, content=text, error=error)
    calls = [tool_call(call, is_open=is_open) for call in message.tool_calls]
    return ui.AssistantMessage(id=entry.id, content=message.text or None, tool_calls=calls or None)
