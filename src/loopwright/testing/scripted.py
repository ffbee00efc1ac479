"""Models that give prepared replies."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, replace
from itertools import count
from typing import Any, Literal, Unpack

import anyio

from ..core.values import checks
from ..core.values.errors import ConfigError, LoopwrightError
from ..core.values.messages import Message, ToolCall
from ..core.values.usage import Usage
from ..models.base import ModelBase, ModelOptions, as_given
from ..models.choose import ModelChoice, Models, as_models, overridden
from ..models.estimate import conversation_tokens, message_tokens, output_limit
from ..models.protocol import Model, Reply, Request

_WORDS = re.compile(r"\s*\S+|\s+")
_NO_LISTENERS: dict[str, Any] = dict.fromkeys(["on_text", "on_reasoning", "on_arguments"])


class ScriptError(LoopwrightError, AssertionError):
    """A `ScriptedModel` was asked for more replies than it has."""


@dataclass(frozen=True, slots=True)
class ScriptedReply:
    """A reply with more than a text.

    `chunks` are the pieces in which the text streams; given alone, they make up the text.
    `delay` is a wait in seconds before the reply. `error` is raised after the chunks, as by a
    stream that breaks. `reasoning` is the model's thought, which streams before the text.
    """

    text: str = ""
    _: KW_ONLY
    tool_calls: Sequence[ToolCall] = ()
    usage: Usage | None = None
    chunks: Sequence[str] | None = None
    delay: float = 0
    finish: Literal["stop", "length", "filtered"] = "stop"
    error: BaseException | None = None
    reasoning: str = ""

    def __post_init__(self) -> None:
        checks.choice("finish", self.finish, ("stop", "length", "filtered"))
        if self.chunks is not None:
            if self.text not in ("", "".join(self.chunks)):
                raise ConfigError("The chunks do not add up to the text. Give only the chunks.")
            object.__setattr__(self, "text", "".join(self.chunks))


def tool_call(name: str, /, **args: Any) -> ToolCall:
    """A scripted request to run the tool `name`. A list of them is one reply."""
    return ToolCall(name, args)


class ScriptedModel(ModelBase):
    """A model that gives prepared replies, and keeps the `requests` that it was sent.

    `replies` is a list, or a plain or async function of the `Request`. A reply is a text, a
    `tool_call(...)` or a list of them, an exception to raise, a `ScriptedReply`, a `Message`,
    a `Reply`, or a dict, dataclass or pydantic model, which is sent as JSON. Tokens are counted
    at about four characters each, and a reply with no `usage` of its own is cut at the request's
    `max_tokens`. Retries wait only for an error's `retry_after`.
    Raises `ScriptError` when the list runs out.
    """

    is_scripted = True
    _first_wait = 0.0

    def __init__(
        self,
        replies: Iterable[Any] | Callable[[Request], Any],
        *,
        name: str = "scripted",
        **options: Unpack[ModelOptions],
    ) -> None:
        options.setdefault("timeout", None)
        super().__init__(name, **options)
        self.requests: list[Request] = []
        self._ids = count(1)
        self._cut: list[tuple[Request, int, ScriptedReply]] = []  # each with its output limit
        if callable(replies):
            self._next: Callable[[Request], Any] = replies
        elif isinstance(replies, Iterable) and not isinstance(replies, str | dict):
            self._left = iter(replies)
            self._next = self._from_list
        else:
            raise ConfigError(
                "ScriptedModel takes a list of replies, such as ['Hello'], or a function of the "
                f"request, not {type(replies).__name__}."
            )

    def _from_list(self, request: Request) -> Any:
        for reply in self._left:
            return reply
        last = request.messages[-1].text[:200] if request.messages else ""
        raise ScriptError(
            f"{self!r} has no reply left for request {len(self.requests)}, which ends with "
            f"{last!r}. Add a reply to its list, or give it a function."
        )

    async def complete(self, request: Request) -> Reply:
        self.requests.append(replace(request, **_NO_LISTENERS) if request.on_text else request)
        value = self._cut_earlier(request) or self._next(request)
        if inspect.isawaitable(value):
            value = await value
        if isinstance(value, Message | Reply):
            return value if isinstance(value, Reply) else Reply(value)
        script = self._within_limit(_as_scripted(value), request)
        if script.delay:
            await anyio.sleep(script.delay)
        if request.on_reasoning:
            for chunk in _WORDS.findall(script.reasoning):
                await request.on_reasoning(chunk)
        if request.on_text:
            for chunk in script.chunks or _WORDS.findall(script.text):
                await request.on_text(chunk)
        if script.error is not None:
            raise script.error
        calls = tuple(
            call if call.id else replace(call, id=f"call_{next(self._ids)}")
            for call in script.tool_calls
        )
        message = Message("assistant", script.text, tool_calls=calls)
        usage = script.usage
        if usage is None:
            thinking = -(-len(script.reasoning) // 4)
            output = message_tokens(message) + thinking
            output = min(output, output_limit(request) or output)
            usage = Usage(
                self._input_tokens(request), output, reasoning_tokens=min(thinking, output)
            )
        if script.reasoning:
            message = replace(message, reasoning=script.reasoning)
        return Reply(message, usage, script.finish)

    def _within_limit(self, script: ScriptedReply, request: Request) -> ScriptedReply:
        """Cut a reply at the request's output limit, as a provider would."""
        limit = output_limit(request)
        if limit is None or script.usage is not None or script.error is not None:
            return script
        whole = Message("assistant", script.text, tool_calls=tuple(script.tool_calls))
        if message_tokens(whole) + len(script.reasoning) // 4 <= limit:
            return script
        if self._next == self._from_list:
            self._cut.append((request, limit, script))
        reasoning = script.reasoning[: 4 * limit]
        return ScriptedReply(
            script.text[: 4 * limit - len(reasoning)],
            usage=Usage(self._input_tokens(request), limit, reasoning_tokens=len(reasoning) // 4),
            delay=script.delay,
            finish="length",
            reasoning=reasoning,
        )

    def _cut_earlier(self, request: Request) -> ScriptedReply | None:
        """Return a listed reply that was cut, if the same request has come back with more room."""
        for index, (earlier, limit, script) in enumerate(self._cut):
            is_same = earlier.system == request.system and earlier.messages == request.messages
            if is_same and (output_limit(request) or math.inf) > limit:
                del self._cut[index]
                return script
        return None

    def _input_tokens(self, request: Request) -> int:
        return conversation_tokens(request.messages) + len(request.system or "") // 4


def _as_scripted(value: Any) -> ScriptedReply:
    if isinstance(value, str):
        return ScriptedReply(value)
    if isinstance(value, ScriptedReply):
        return value
    if isinstance(value, ToolCall):
        return ScriptedReply(tool_calls=[value])
    if isinstance(value, list | tuple) and value and all(isinstance(v, ToolCall) for v in value):
        return ScriptedReply(tool_calls=value)
    if isinstance(value, BaseException):
        raise value
    if isinstance(value, type) and issubclass(value, BaseException):
        raise value()

    from pydantic_core import PydanticSerializationError, to_json

    try:
        if value is not None:
            return ScriptedReply(to_json(value).decode())
    except PydanticSerializationError:
        pass
    raise ConfigError(
        "A scripted reply is a text, a tool_call(...), a list of those calls, an exception, a "
        f"ScriptedReply, or a value that can be sent as JSON, not {type(value).__name__}."
    )


def override_model(
    model: ModelChoice, *, where: Callable[[Model], bool] | None = None
) -> AbstractContextManager[None]:
    """Put `model` under every model agent, for the length of a `with` block.

    With `where`, only agents whose first model passes that test are affected. The override
    reaches other threads too, such as a test server's. Tasks that each enter their own keep
    their own.
    """
    models = as_models(model)

    def override(own: Models) -> Models | None:
        return models if where is None or where(as_given(own[0])) else None

    return overridden(override)
