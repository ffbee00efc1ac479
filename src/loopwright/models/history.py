"""A stored conversation, put in the order that a provider takes. The stored one never changes.

Each step depends only on the messages before it, so that a longer conversation starts with the
same bytes. Providers' caches and Claude's signatures both rely on that.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

from ..core.values.messages import Message, ToolCall
from .profiles import Profile

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_BEGIN = "(The conversation begins.)"
_CONTINUE = "Continue."
_NOTED = "(I have the results.)"


def fit_history(messages: Sequence[Message], profile: Profile) -> list[Message]:
    """Return user, assistant and tool messages, in which every tool call has its one result."""
    fitter = _Fitter(profile)
    for message in messages:
        if message.role == "assistant":
            fitter.add_reply(message)
        elif message.role == "tool":
            fitter.add_result(message)
        elif message.role == "notice":
            # Not a system message: providers move those to the front, which breaks their cache.
            fitter.add_user(replace(message, role="user", text=f"<notice>{message.text}</notice>"))
        else:
            fitter.add_user(message)
    return fitter.end()


class _Fitter:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._is_valid_id = re.compile(profile.call_id).fullmatch
        self._fitted: list[Message] = []
        self._ids: set[str] = set()
        self._owed: dict[str | None, str] = {}  # calls with no result yet: stored id, sent id
        self._attached: list[Message] = []  # results with pictures or files
        self._waiting: list[Message] = []  # what the user said since the last reply

    def add_user(self, message: Message) -> None:
        self._waiting.append(message)

    def add_reply(self, message: Message) -> None:
        self._end_turn()
        if not self._fitted:
            self._fitted.append(Message("user", _BEGIN))
        elif self._fitted[-1].role == "assistant":
            self._fitted.append(Message("user", _CONTINUE))
        if message.tool_calls:
            calls = tuple(map(self._fit_call, message.tool_calls))
            if calls != message.tool_calls:
                message = replace(message, tool_calls=calls)
        self._fitted.append(message)

    def add_result(self, message: Message) -> None:
        text = message.text
        id = self._owed.pop(message.call_id, None)
        if message.is_error and not text.startswith("Error"):
            text = f"Error: {text}"
        if not text or text.isspace():  # which Bedrock refuses
            text = "(no output)"
        if id is None:
            self.add_user(replace(message, role="user", text=f"A tool returned: {text}"))
            return
        if message.images or message.files:  # a result can hold only text
            self._attached.append(message)
        elif text is message.text and id == message.call_id:
            self._fitted.append(message)
            return
        self._fitted.append(Message("tool", text, call_id=id))

    def end(self) -> list[Message]:
        self._end_turn()
        if self._profile.ends_with_user and self._fitted and self._fitted[-1].role == "assistant":
            self._fitted.append(Message("user", _CONTINUE))
        return self._fitted

    def _fit_call(self, call: ToolCall) -> ToolCall:
        id = call.id
        # Some servers count from zero in each reply, and others want no id to come twice.
        while id in self._ids or not self._is_valid_id(id):
            id = sha256(f"{len(self._ids)} {id!a}".encode()).hexdigest()[:9]
        self._ids.add(id)
        self._owed[id if call.id in self._owed else call.id] = id
        # A model can invent a name that a provider would then refuse in every later request.
        name = _NOT_IN_A_NAME.sub("_", call.name)[:64] or "_"
        return call if id == call.id and name == call.name else replace(call, id=id, name=name)

    def _end_turn(self) -> None:
        fitted = self._fitted
        said = self._waiting
        if self._owed:
            missing = "Error: no result of this call was recorded."
            fitted += (Message("tool", missing, call_id=id) for id in self._owed.values())
            self._owed.clear()
        if self._attached:
            kind = "Files" if any(result.files for result in self._attached) else "Pictures"
            said.insert(0, _joined(self._attached, f"{kind} from the tool results above:"))
            self._attached.clear()
        if not said:
            return
        if self._profile.replies_to_tools and fitted and fitted[-1].role == "tool":
            fitted.append(Message("assistant", _NOTED))
        if self._profile.alternates and len(said) > 1:
            fitted.append(_joined(said, "\n\n".join(each.text for each in said if each.text)))
        else:
            fitted += said
        said.clear()


def _joined(messages: list[Message], text: str) -> Message:
    images = [image for message in messages for image in message.images]
    files = [file for message in messages for file in message.files]
    return Message.user(text, images=images, files=files)
