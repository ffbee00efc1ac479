"""OpenAI's Responses API: a request in its shape, and its output as chat-completion chunks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..core.values.messages import Message
from .decode import Decoder, Piece
from .dialect import Fitted
from .documents import as_text, file_name, takes
from .encode import Json, arguments_text
from .profiles import Profile
from .protocol import Request

_ITEMS = "items"  # the key, in provider data, of a reply's output, less its text and arguments
# Settings of chat completions that have no counterpart here.
_CHAT_ONLY = frozenset(
    {"stop", "seed", "logprobs", "logit_bias", "frequency_penalty", "presence_penalty"}
    | {"prediction", "audio", "modalities"}
)
_GPT = re.compile(r"gpt-(\d+)(?:\.(\d+))?")


def is_needed(model: str, profile: Profile, request: Request) -> bool:
    """Whether chat completions would refuse this request, or could not carry its files."""
    if not profile.responses:
        return False
    settings = request.settings
    if profile.prefers_responses or settings.get("reasoning") is not None:
        return True
    if request.tools and (gpt := _GPT.match(model)) and "search-" not in model:
        # From 5.4 tools and reasoning do not go together there, and from 5.6 reasoning is on.
        version = (int(gpt[1]), int(gpt[2] or 0))
        effort = settings.get("reasoning_effort")
        if effort != "none" and version >= ((5, 6) if effort is None else (5, 4)):
            return True
    return not all(takes(profile, file) for message in request.messages for file in message.files)


def profile_for(profile: Profile) -> Profile:
    """Return the rules of the same provider on this API, which takes more kinds of files."""
    return replace(
        profile,
        documents=r"(application|text)/.+",
        document_urls=True,
        document_part="file",
        refused_settings=profile.refused_settings | _CHAT_ONLY,
        reasoning_fields=("reasoning_items", "provider_specific_fields"),  # as litellm has them
    )


def encode(request: Fitted) -> Json:
    """Return the body of a request, but for `model` and `stream`."""
    # Not `instructions`, which the newest models place after the input, outside their cache.
    items: list[Json] = [{"role": "system", "content": request.system}] if request.system else []
    for message in request.messages:
        if message.role == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message.call_id, "output": message.text}
            )
        elif message.role == "assistant":
            items += _reply_items(message, request.origin)
        else:
            items.append({"role": "user", "content": _content(message)})
    body: Json = {"input": items, "store": False}  # the conversation is ours to keep
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
                "strict": False,  # or every optional parameter becomes a required one
            }
            for tool in request.tools
        ]
    _add_settings(body, dict(request.settings))
    return body


def _add_settings(body: Json, settings: Json) -> None:
    """Add settings, giving those of chat completions the names that they have here."""
    for name in ("max_tokens", "max_completion_tokens"):
        if name in settings:
            body["max_output_tokens"] = settings.pop(name)
    if isinstance(format := settings.get("response_format"), Mapping) and "json_schema" in format:
        settings["response_format"] = {
            "type": "json_schema",
            "strict": False,
            **format["json_schema"],
        }
    for name, (group, field) in {
        "reasoning_effort": ("reasoning", "effort"),
        "verbosity": ("text", "verbosity"),
        "response_format": ("text", "format"),
    }.items():
        if name in settings:
            settings[group] = {field: settings.pop(name), **settings.get(group, {})}
    if isinstance(choice := settings.get("tool_choice"), Mapping) and "function" in choice:
        settings["tool_choice"] = {"type": "function", **choice["function"]}
    if "web_search_options" in settings:
        search = {"type": "web_search", **settings.pop("web_search_options")}
        if place := (search.get("user_location") or {}).get("approximate"):
            search["user_location"] = {"type": "approximate", **place}
        body["tools"] = [*body.get("tools", ()), search]
    options = {**settings.pop("stream_options", {})}
    options.pop("include_usage", None)
    body |= settings | ({"stream_options": options} if options else {})


def _content(message: Message) -> str | list[Json]:
    if not (message.images or message.files):
        return message.text
    parts: list[Json] = []
    for file in message.files:
        if (text := as_text(file)) is not None:
            parts.append({"type": "input_text", "text": text})
        elif file.url.startswith("data:"):
            parts.append({"type": "input_file", "filename": file_name(file), "file_data": file.url})
        else:
            parts.append({"type": "input_file", "file_url": file.url})
    parts += [{"type": "input_text", "text": message.text}] if message.text else []
    parts += (
        {"type": "input_image", "image_url": image.url, "detail": "auto"}
        for image in message.images
    )
    return parts


def _reply_items(message: Message, origin: str) -> Iterator[Json]:
    """Yield a reply as it came, or plainly if another API wrote it or it has been edited."""
    calls = [
        {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": arguments_text(call),
        }
        for call in message.tool_calls
    ]
    text = message.text
    kept = message.provider_data.get(origin, {})
    items = kept.get(_ITEMS, ())
    size = sum(item.get("length", 0) for item in items)
    call_count = sum(item["type"] == "function_call" for item in items)
    if not items or size != len(text) or call_count != len(calls):
        # A reply that came through litellm has its reasoning here, and no other items.
        yield from (each for each in kept.get("reasoning_items", ()) if "encrypted_content" in each)
        if text.strip() or not calls:
            yield {"role": "assistant", "content": text if text.strip() else "(no reply)"}
        yield from calls
        return
    for item in items:
        if item["type"] == "function_call":
            yield item | calls.pop(0)
        elif "length" in item:
            said = text[: item["length"]]
            text = text[item["length"] :]
            content = [{"type": "output_text", "text": said, "annotations": []}]
            yield {name: item[name] for name in item if name != "length"} | {"content": content}
        else:
            yield item


class ResponseReader:
    """Reads a response, or the events of one, into a `Decoder`.

    The reply is built from the finished response alone, so streaming cannot change it. The events
    before that go to a second decoder, only for their pieces.
    """

    def __init__(self, decoder: Decoder, live: Decoder) -> None:
        self._decoder = decoder
        self._live = live
        self._items: dict[object, Json] = {}  # by their place in the output
        self._thought: object = None

    def add(self, event: Any, *, whole: bool = False) -> list[Piece]:
        """Take in an event, or a whole response, and return the pieces that are new."""
        try:
            if whole:
                self._finish(event)
            elif event["type"] in ("response.completed", "response.incomplete"):
                self._finish({"status": event["type"].partition(".")[2], **event["response"]})
            elif delta := self._delta(event):
                return self._live.add({"choices": [{"delta": delta}]})
        except (AttributeError, LookupError, TypeError):
            self._decoder.unreadable()
        return []

    def end(self, *, marked: bool = False) -> list[Piece]:
        """Return the pieces that were held back. No marker stands in for the last event."""
        return self._live.end()

    def _delta(self, event: Json) -> Json | None:
        kind = event["type"]
        place = event.get("output_index")
        if kind in ("response.output_item.added", "response.output_item.done"):
            self._items[place] = event["item"]
            return None
        item = self._items.get(place, {})
        if kind == "response.function_call_arguments.delta":
            function = {"name": item.get("name"), "arguments": event["delta"]}
            return {
                "tool_calls": [{"index": place, "id": item.get("call_id"), "function": function}]
            }
        if kind == "response.output_text.delta" and item.get("phase") != "commentary":
            return {"content": event["delta"]}
        if kind.endswith("_text.delta"):  # reasoning, its summary, or commentary
            last = self._thought
            self._thought = (place, event.get("summary_index"))
            gap = "" if last in (None, self._thought) else "\n\n"
            return {"reasoning": gap + event["delta"]}
        return None

    def _finish(self, response: Json) -> None:
        output = response["output"] or list(self._items.values())
        thoughts: list[str] = []
        calls: list[Json] = []
        text = refusal = ""
        kept: list[Json] = []
        for item in output:
            parts = item.get("content") or ()
            if item["type"] == "function_call":
                calls.append({"id": item.get("call_id"), "function": item})
                item = _only(item, "type", "id", "namespace")
            elif item["type"] == "reasoning" or item.get("phase") == "commentary":
                thoughts += (part["text"] for part in item.get("summary") or parts)
            elif item["type"] == "message":
                start = len(text)
                for part in parts:
                    for note in part.get("annotations") or ():
                        self._decoder.cite([_shifted(note, len(text))])
                    text += part.get("text", "")
                    refusal += str(part.get("refusal") or "")
                item = _only(item, "type", "id", "role", "status", "phase")
                item["length"] = len(text) - start
            kept.append({name: value for name, value in item.items() if value is not None})
        # The server stores nothing, so it would not find reasoning that comes back as an id alone.
        if all(
            i.get("encrypted_content") or i.get("content") for i in kept if i["type"] == "reasoning"
        ):
            self._decoder.kept[_ITEMS] = kept
        self._decoder.add_thought("\n\n".join(thoughts))
        finish = (response.get("incomplete_details") or {}).get("reason") or response.get("status")
        if response.get("status") in ("queued", "in_progress"):
            finish = "incomplete"
        message = {"content": text, "refusal": refusal, "tool_calls": calls}
        chunk = _only(response, "id", "model", "service_tier")
        chunk |= {"usage": _usage(response.get("usage"))}
        chunk["choices"] = [{"message": message, "finish_reason": finish}]
        self._decoder.add(chunk, whole=True)


def _only(item: Json, *names: str) -> Json:
    return {name: item[name] for name in names if name in item}


def _shifted(note: Json, by: int) -> Json:
    places = {name for name, value in note.items() if name.endswith("index") and type(value) is int}
    return note | {name: note[name] + by for name in places}


def _usage(figures: Json | None) -> Json | None:
    return figures and {
        **figures,
        "prompt_tokens": figures.get("input_tokens"),
        "completion_tokens": figures.get("output_tokens"),
        "prompt_tokens_details": figures.get("input_tokens_details"),
        "completion_tokens_details": figures.get("output_tokens_details"),
    }
