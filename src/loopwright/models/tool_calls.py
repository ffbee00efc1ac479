"""A reply's tool calls, put together from pieces and read as far as they have one meaning."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.values.messages import ToolCall
from .json_values import storable, without_conflicts
from .protocol import ToolSpec

_EXTRAS = ("provider_specific_fields", "extra_content")
_MARKUP = re.compile(  # with which the open models' templates begin a call
    r"^(<tool_call>|\[TOOL_CALLS\]|<function=|<\|(python_tag|tool_calls_section_begin)\|>"
    r"|<\uff5c(DSML|tool.calls.begin)\uff5c|<minimax:tool_call>)",
    re.MULTILINE,
)
_FENCE = re.compile(r"```\w*\s(.*)```", re.DOTALL)


@dataclass(slots=True)
class _PartialCall:
    given_id: str = ""
    id: str = ""  # settled when it is first shown
    name: str = ""
    parts: list[str] = field(default_factory=list)
    shown: int = 0
    kept: dict[str, Any] = field(default_factory=dict)


class ToolCalls:
    """Collects the tool calls of one reply."""

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._at: dict[object, _PartialCall] = {}
        self._ids: set[str] = set()

    def add(self, delta: dict[str, Any], *, whole: bool) -> tuple[str, str, str] | None:
        """Take in a call or a piece of one. Returns its id, name and new arguments, if any."""
        function = delta.get("function") or {}
        index = delta.get("index")
        id = str(delta.get("id") or "")
        name = str(function.get("name") or "")
        id = "" if id == "null" else id  # as Mistral writes it
        call = self._at.get(index)
        if whole or call is None or (name and _is_another(call, id, name, function)):
            call = self._at[index] = _PartialCall()
            self._calls.append(call)
        call.given_id = call.given_id or id
        # gpt-oss leaks its own marks into names.
        call.name = call.name or name.partition("<|")[0].removeprefix("functions.").strip()
        if (arguments := function.get("arguments")) not in (None, ""):
            call.parts.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        call.kept |= {extra: delta[extra] for extra in _EXTRAS if delta.get(extra)}
        if not call.name or call.shown == len(call.parts):
            return None
        text = "".join(call.parts[call.shown :])
        call.shown = len(call.parts)
        return self._id(call), call.name, text

    def finished(self, origin: str) -> tuple[ToolCall, ...]:
        """Return the calls. Raises `ValueError` if their provider data could not be stored."""
        calls = []
        for call in self._calls:
            # litellm hides Gemini's signature in the id, where other providers refuse it.
            if signature := call.given_id.partition("__thought__")[2]:
                call.kept.setdefault("provider_specific_fields", {})["thought_signature"] = (
                    signature
                )
            args, malformed = read_arguments("".join(call.parts))
            data = {origin: storable(call.kept)} if call.kept else {}
            calls.append(ToolCall(call.name or "unnamed", args, self._id(call), malformed, data))
        return tuple(calls)

    def _id(self, call: _PartialCall) -> str:
        if not call.id:
            call.id = call.given_id.partition("__thought__")[0]
            if not call.id or call.id in self._ids:
                call.id = f"call_{os.urandom(12).hex()}"
            self._ids.add(call.id)
        return call.id


def _is_another(call: _PartialCall, id: str, name: str, function: dict[str, Any]) -> bool:
    """Some servers give every call one index, or none. Others repeat the name in each piece."""
    if id and call.given_id:
        return id != call.given_id
    if not (call.parts and call.name) or not call.parts[-1].rstrip().endswith("}"):
        return False
    is_whole = read_arguments("".join(call.parts))[1] is None
    return is_whole and (name != call.name or str(function.get("arguments")).startswith("{"))


def is_unparsed_call(text: str, tools: Sequence[ToolSpec], *, typed: bool) -> bool:
    """Whether a text holds a call to one of `tools` that the server failed to read as one."""
    if not typed and text.lstrip().startswith("{"):  # a call that has lost its markup
        bare = read_arguments(text.rstrip().removesuffix("</tool_call>"))[0]
        if bare.keys() - {"type", "id"} in ({"name", "arguments"}, {"name", "parameters"}):
            return any(tool.name == bare["name"] for tool in tools)
    found = _MARKUP.search(text)
    if found is None or text.count("```", 0, found.start()) % 2:
        return False
    return any(tool.name in text[found.end() :] for tool in tools)


def read_arguments(text: str) -> tuple[dict[str, Any], str | None]:
    """Return a call's arguments, or else nothing and the text that was no JSON object."""
    try:
        args = _one_value(text)
        if isinstance(args, str):  # encoded twice
            args = _one_value(args)
        if args is None or args == []:
            return {}, None
        return (storable(args), None) if isinstance(args, dict) else ({}, text)
    except (ValueError, RecursionError):
        return {}, text


def _one_value(text: str) -> Any:
    """Read JSON that may be fenced, follow an empty object, or be sent twice, as servers do."""
    text = text.strip()
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1].strip()
    value = None
    for _ in range(3):
        if not text:
            return value
        found, end = _DECODER.raw_decode(text)
        if value and found and found != value:
            break
        value = value or found
        text = text[end:].lstrip()
    raise ValueError("more than one value")


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=without_conflicts)
