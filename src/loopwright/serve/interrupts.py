"""A paused run's questions as AG-UI's interrupts and front-end tool calls, and their answers."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ag_ui import core as ui

from loopwright import ClientResult, ToolCall
from loopwright.stores import StoredQuestion

from .service import WAITING, Refusal, Service, answer_schema, is_approval

ELSEWHERE = "waiting"  # the id of the one interrupt that stands for all that the client cannot do


class Pause:
    """What a paused run waits for.

    Attributes:
        own: The questions that the client may answer, by id.
        calls: The calls to the client's own tools, by the id of their question.
        waits_elsewhere: Whether it waits for someone else, for a time, or to be resumed.
    """

    def __init__(self, questions: Sequence[StoredQuestion], service: Service) -> None:
        self._questions = questions
        self.calls: dict[str, ToolCall] = {
            each.id: each.data for each in questions if each.returns is ClientResult
        }
        others = [each for each in questions if each.id not in self.calls]
        self.own = {each.id: each for each in others if service.is_for_client(each)}
        self.waits_elsewhere = len(self.own) < len(others) or not questions

    def interrupts(self) -> list[ui.Interrupt]:
        found = list(map(_interrupt, self.own.values()))
        if self.waits_elsewhere:
            found.append(ui.Interrupt(id=ELSEWHERE, reason="loopwright:waiting", message=WAITING))
        return found

    def shown_in(self, history: list[ui.Message]) -> list[ui.Message]:
        """End the history with the calls that the client is to decide or run, with no result.

        If another call of the same reply has run, the conversation has them as not run.
        """
        asked = [each for each in self._questions if isinstance(each.data, ToolCall)]
        ids = {each.data.id for each in asked}
        start = max((i for i, each in enumerate(history) if each.role == "user"), default=0)
        messages = history[:start]
        for message in history[start:]:
            if isinstance(message, ui.AssistantMessage) and message.tool_calls:
                calls = [call for call in message.tool_calls if call.id not in ids]
                if calls or message.content:  # or else it would be an empty bubble
                    messages.append(message.model_copy(update={"tool_calls": calls or None}))
            elif getattr(message, "tool_call_id", None) not in ids:
                messages.append(message)
        for each in asked:
            if each.id in self.own or each.id in self.calls:
                calls = [tool_call(each.data, is_open=True)]
                messages.append(ui.AssistantMessage(id=f"call-{each.id}", tool_calls=calls))
        return messages


def tool_call(call: ToolCall, *, is_open: bool) -> ui.ToolCall:
    arguments = json.dumps(call.args if is_open else {})
    return ui.ToolCall(id=call.id, function=ui.FunctionCall(name=call.name, arguments=arguments))


def _interrupt(question: StoredQuestion) -> ui.Interrupt:
    interrupt = ui.Interrupt(id=question.id, reason="input_required", message=question.text)
    if question.expires is not None:
        interrupt.expires_at = question.expires.isoformat()
    if is_approval(question):
        fields: dict[str, Any] = {"approved": {"type": "boolean"}}
        if question.returns is not bool:  # these tell a client that it may offer to edit
            fields |= {"editedArgs": {"type": "object"}, "reason": {"type": "string"}}
        interrupt.reason = "tool_call"
        interrupt.tool_call_id = question.data.id
        interrupt.response_schema = {
            "type": "object",
            "properties": fields,
            "required": ["approved"],
        }
        return interrupt
    interrupt.response_schema = answer_schema(question)
    if question.returns is bool:
        interrupt.reason = "confirmation"
    if question.data is not None:
        interrupt.metadata = {"data": question.data}
    return interrupt


def answer_of(question: StoredQuestion, entry: ui.ResumeEntry) -> Any:
    """Return the JSON answer that an entry stands for. The store checks its type."""
    if entry.status == "cancelled":
        if is_approval(question):
            return False
        raise _invalid(f"The run needs {question.id!r}. Answer it, or cancel all interrupts.")
    payload = entry.payload
    if not (is_approval(question) or question.returns is bool):
        return payload
    if isinstance(payload, str):  # CopilotKit passes on a tool message's text, where it has one
        with suppress(ValueError, RecursionError):
            payload = json.loads(payload)
    if not isinstance(payload, dict) or "approved" not in payload:
        return payload
    if not isinstance(payload["approved"], bool):
        raise _invalid("`approved` must be true or false.")
    is_editable = question.returns is not bool
    if not payload["approved"]:
        return {"reason": payload["reason"]} if is_editable and payload.get("reason") else False
    edited = payload.get("editedArgs")
    if edited is None or not is_approval(question) or edited == question.data.args:
        return True
    if not is_editable:
        raise _invalid("The arguments of this call cannot be edited.")
    # They replace the arguments, whereas our own edits are merged into them.
    if not isinstance(edited, dict) or question.data.args.keys() - edited.keys():
        raise _invalid("`editedArgs` must have every argument of the call.")
    return {"args": edited}


def _invalid(message: str) -> Refusal:
    return Refusal(422, "invalid_answer", message)
