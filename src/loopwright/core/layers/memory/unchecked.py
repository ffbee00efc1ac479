"""Cutting the turns that were made beneath a guard down to what may stay in a conversation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...values.messages import Message, ToolCall
from ...values.result import Result, work_steps
from ...values.text import to_text
from .forks import ConversationFork, ConversationKey, History, is_same_context, messages_added
from .log import Messages

_NO_REPLY = "A guardrail withheld the reply, so the user has not seen it."
_LEFT_OUT = "A guardrail left the reply out of this record."
_NO_TASK = "A guardrail withheld the message that began this work."
_WITHHELD = "(withheld by a guardrail)"


class UncheckedTurns:
    """Keeps tool calls with their results, the flow's own message, and the reply that is released.

    Where several model calls did the work, one's message may be another's draft. Then no other
    user message or notice stays either, and no summary.
    """

    def __init__(self, outer: ConversationFork, keeps_turns: bool) -> None:
        self._outer = outer
        self._keeps_turns = keeps_turns
        self._task: str | None = None
        self._work: list[Result[Any]] = []
        self._released: str | None = None

    def watch(self, message: Any, result: Result[Any]) -> None:
        """Take note of a child that is starting."""
        if self._task is None:
            self._task = to_text(message)
        self._work.append(result)

    def release(self, output: Any) -> None:
        self._released = to_text(output)

    def so_far(self, key: ConversationKey, history: History) -> History | None:
        """Return what a transcript may show while the work goes on."""
        return self._apply(key, history, _Cut()) if self._keeps_turns else None

    def merge(self, fork: ConversationFork, *, is_over: bool) -> Message | None:
        """Pass the conversations on, and return the end of the one that the output came from."""
        writes = fork.outgoing()
        if not (writes and self._work):
            return None
        last = self._work[-1]
        endings = [ending for result in self._work for ending in _model_calls(result)]
        final = _final_reply(last.output, endings, writes.values())
        stopped = last.output if last.text != self._released else None
        closing = ""
        if is_over:
            closing = _LEFT_OUT if self._released else _NO_REPLY
        last_said = None
        for key, history in writes.items():
            cut = _Cut(stopped, closing=closing)
            if any(message is final for message in reversed(history.messages)):
                cut.is_sole = len(endings) == 1
                cut.is_alone = cut.is_sole and self._outer.read(key) is fork.base_of(key)
                cut.reply = final
                cut.released = self._released
            kept = self._apply(key, history, cut)
            self._outer.write(key, kept)
            if cut.reply and kept.messages:
                last_said = kept.messages[-1]
        return last_said

    def _apply(self, key: ConversationKey, history: History, cut: _Cut) -> History:
        """Return the conversation as it was outside the guard, and then what the cut keeps."""
        before = self._outer.read(key)
        if before is None or not is_same_context(before.context, history.context):
            before = History(history.origin, history.origin)
        if history.said is None:
            new = messages_added(before.messages, history.messages)
        else:
            new = messages_added(before.added, history.said)
        kept = {id(message): cut.keep(message, self._task) for message in new}
        added = _mapped(new, kept)
        if not (cut.is_sole or cut.reply or any(each.role == "assistant" for each in added)):
            added = ()  # nothing is left of it but the task, as of a critic's
        if added and added[0].role == "assistant":  # a provider wants a message before a reply
            added = (Message.notice(_NO_TASK), *added)
        closing: Messages = ()
        lost_reply = new and new[-1].role == "assistant" and kept[id(new[-1])] is None
        if added and lost_reply and cut.closing and not (cut.reply and cut.released):
            closing = (Message.notice(cut.closing),)
        # An agent that was alone may keep its summary, so it goes on from its own messages.
        messages = _mapped(history.messages, kept) if cut.is_alone else before.messages + added
        said = None if history.said is None else before.added + added + closing
        return history._replace(messages=messages + closing, said=said)


def _final_reply(
    output: Any, endings: list[tuple[Any, Message]], histories: Iterable[History]
) -> Message | None:
    """Return the message that the work's output came from, or else the last that was kept."""
    ends = {id(history.messages[-1]) for history in histories if history.messages}
    standing = [ending for ending in endings if id(ending[1]) in ends]  # so not a loser's
    # A cycle may return an earlier draft, with which no conversation ends any more.
    for its_output, message in [*reversed(standing), *endings]:
        if its_output is output:
            return message
    return standing[-1][1] if standing else None


class _Cut:
    """What becomes of the new messages of one conversation."""

    is_sole = False  # whether it is that of the only model call that did the work
    is_alone = False  # and no task outside the guard has added to it meanwhile
    reply: Message | None = None  # its last message, if the output came from it
    released: str | None = None

    def __init__(self, stopped: Any = None, *, closing: str = "") -> None:
        self.closing = closing  # the notice that stands for a last reply that is left out
        self._stopped = to_text(stopped) or None  # the output, unless it passed as it was

    def keep(self, message: Message, task: str | None) -> Message | None:
        if message.role == "tool":
            return replace(message, text=_WITHHELD) if message.text == self._stopped else message
        if message.tool_calls:
            return Message("assistant", tool_calls=tuple(map(self._call, message.tool_calls)))
        if message.role != "assistant":
            return message if self.is_sole or message.text == task else None
        if message is not self.reply or not self.released:
            return None
        citations = message.citations if message.text == self.released else ()
        return Message("assistant", self.released, citations=citations)

    def _call(self, call: ToolCall) -> ToolCall:
        """Take the output out of the call of a tool that hands it in."""
        stopped = [name for name, value in call.args.items() if to_text(value) == self._stopped]
        return (
            replace(call, args=call.args | dict.fromkeys(stopped, _WITHHELD)) if stopped else call
        )


def _mapped(messages: Iterable[Message], kept: Mapping[int, Message | None]) -> Messages:
    return tuple(filter(None, (kept.get(id(message), message) for message in messages)))


def _model_calls(result: Result[Any]) -> Iterator[tuple[Any, Message]]:
    """Yield the output and the last message of each model call that did a result's work."""
    if (said := result.span.last_said) is not None:  # an inner guard has emptied that call
        yield result.output, said
    elif result.state is not None and all(step.state is not result.state for step in result.steps):
        yield result.output, result.state.messages[-1]
    else:
        for step in work_steps(result):
            if step.error is None or result.error is not None:  # else an attempt that is gone
                yield from _model_calls(step)
