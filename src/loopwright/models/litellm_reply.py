"""Reading litellm's reply, with what the provider sent beside it.

litellm drops refusals, signed reasoning and the order of blocks. It makes up usage where there was
none, and a finish for a stream that ends early. A whole reply's own text comes through its
`logger_fn` option. A stream's takes its internals: if one has moved, replies are asked for whole.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeAlias
from uuid import uuid4

from .decode import Decoder, Piece
from .encode import ORDER, Json
from .finish_reasons import kind_of
from .litellm_setup import finish_reasons

Emit: TypeAlias = Callable[[list[Piece]], Awaitable[None]]

_KINDS = {"thinking": "thinking", "redacted_thinking": "thinking", "tool_use": "call"}
_CONVERSE = {"reasoningContent": "thinking", "toolUse": "tool_use"}  # Bedrock's blocks
_CHARGES = ("cost", "cost_details", "is_byok")  # OpenRouter's, which litellm drops from a stream
_USUAL_ORDER = ["thinking", "text", "call"]


class LiteLLMReader:
    """Feeds one reply to a `Decoder`."""

    def __init__(self, decoder: Decoder, provider: str) -> None:
        self.cost: float | None = None
        self._decoder = decoder
        self._provider = provider
        self._finishes: list[str] = []
        self._raw: list[str] = []
        self._log: Json = {}
        self._blocks: list[tuple[Json, list[str]]] = []  # Claude's, each with its text
        self._saw_choices = self._saw_finish = self._saw_whole = False
        self._sent_usage: Any = None
        self._thinking_tokens: int | None = None  # litellm puts its own guess where none came

    def watch(self, litellm: Any, arguments: Json) -> Json:
        """Start to watch the request of the current task, and return its arguments."""
        finish_reasons.set(self._finishes)
        if arguments["stream"]:
            return arguments
        if "/responses/" in arguments["model"]:
            return self._watch_bridge(litellm, arguments)
        theirs = arguments.get("logger_fn")
        raw = self._raw

        def note(details: Json) -> None:
            if isinstance(body := details.get("original_response"), str):
                raw.append(body)
            if theirs:
                theirs(details)

        return arguments | {"logger_fn": note}

    def _watch_bridge(self, litellm: Any, arguments: Json) -> Json:
        """litellm loses `logger_fn` on its way to the Responses API, so we make its log for it."""
        try:
            log, arguments = litellm.utils.function_setup(
                "acompletion",
                litellm.utils.Rules(),
                datetime.now(),
                **{"litellm_call_id": str(uuid4()), **arguments},
            )
            self._log = log.model_call_details
        except Exception:  # a refusal is then reported as an empty reply
            return arguments
        return {**arguments, "litellm_logging_obj": log}

    def read_whole(self, response: Any) -> None:
        """Read a reply that did not stream."""
        reply = response.model_dump(warnings=False)
        if isinstance(body := self._log.get("original_response"), str):
            self._raw.append(body)
        if self._raw:
            with suppress(AttributeError, LookupError, TypeError, ValueError):  # another shape
                self._restore(reply["choices"][0]["message"], json.loads(self._raw[-1]))
        self._add(reply, whole=True)
        self._finish()
        self.cost = getattr(response, "_hidden_params", {}).get("response_cost")

    def _restore(self, message: Json, raw: Json) -> None:
        if raw.get("type") == "message" or "stopReason" in raw:
            self._see_claude_usage(raw["usage"])
        if raw.get("type") == "message":
            self._blocks = [(block, [block.get("text", "")]) for block in raw["content"]]
            return
        if "stopReason" in raw:
            for block in raw["output"]["message"]["content"]:
                kind = next((_CONVERSE[name] for name in block if name in _CONVERSE), "text")
                self._blocks.append(({"type": kind}, [block.get("text", "")]))
            return
        if raw.get("object") == "response":
            parts = (part for item in raw["output"] for part in item.get("content") or ())
            message["refusal"] = "".join(part.get("refusal", "") for part in parts)
            return
        sent = raw["message"] if "message" in raw else raw["choices"][0]["message"]
        message |= {name: sent[name] for name in ("reasoning_details", "refusal") if sent.get(name)}
        apart = any(sent.get(name) for name in ("reasoning_content", "reasoning", "thinking"))
        if not apart and sent.get("content") and message.get("content") != sent["content"]:
            message |= {"content": sent["content"], "reasoning_content": None}  # ours to split

    async def read_stream(self, stream: Any, emit: Emit) -> bool:
        """Read a stream and close it. Returns false if the reply has to be asked for whole.

        That is so if the server sent one JSON body instead, or if we cannot watch the stream.
        """
        source = getattr(stream, "completion_stream", None)
        has_parser = hasattr(source, "chunk_parser")
        needs_parser = self._provider in ("anthropic", "ollama_chat")
        if not hasattr(stream, "chunk_creator") or (needs_parser and not has_parser):
            await stream.aclose()
            return False
        hooked = [_hook(stream, "chunk_creator", self._see_chunk)]
        if has_parser:
            hooked.append(_hook(source, "chunk_parser", self._see_event))
        try:
            async for chunk in stream:
                await emit(self._add(chunk.model_dump(warnings=False)))
        finally:
            for owner, name in hooked:
                delattr(owner, name)  # a cycle, which would keep the conversation alive
            await stream.aclose()
        decoder = self._decoder
        if held := decoder.end():
            await emit(held)
        recorded = getattr(stream, "chunks", ())
        if not (self._sent_usage or any(getattr(chunk, "usage", None) for chunk in recorded)):
            decoder.usage = None
        elif decoder.usage is None and self._sent_usage:  # unasked for, so litellm held it back
            decoder.usage = self._sent_usage.model_dump(warnings=False)
        self.cost = (decoder.usage or {}).pop("cost", None)  # litellm's sum, not the provider's
        finished = getattr(stream, "received_finish_reason", True) or getattr(
            stream, "intermittent_finish_reason", None
        )
        self._finish()
        # For some providers the end marker alone passes for a finish.
        if not (self._saw_finish or (finished and (decoder.usage or not self._saw_choices))):
            decoder.finishes, decoder.usage = [], None  # figures so far are no final count
        is_empty = not (decoder.finishes or self._saw_choices)
        return not (self._saw_whole or (is_empty and _is_json(stream)))

    def _add(self, chunk: Json, *, whole: bool = False) -> list[Piece]:
        for cited in chunk.get("vertex_ai_citation_metadata") or ():
            self._decoder.cite(cited.get("citationSources") or cited.get("citations") or [])
        return self._decoder.add(chunk, whole=whole)

    def _see_chunk(self, chunk: Any, convert: Callable[[], Any]) -> Any:
        if tier := getattr(chunk, "service_tier", None):
            self._decoder.add({"service_tier": tier})
        if usage := getattr(chunk, "usage", None):
            self._sent_usage = usage
            if not self._blocks or self._provider == "bedrock":
                details = getattr(usage, "completion_tokens_details", None)
                self._thinking_tokens = getattr(details, "reasoning_tokens", None) or 0
        for choice in getattr(chunk, "choices", None) or ():
            self._saw_choices = True
            if self._provider == "bedrock":
                self._see_converse_delta(choice.delta)
            if finish := getattr(choice, "finish_reason", None):
                self._saw_finish = True
                self._finishes.append(str(finish))
            if refusal := getattr(getattr(choice, "delta", None), "refusal", None):
                self._refuse(refusal)
                choice.delta.refusal = None  # in case litellm learns to pass it on
        return convert()

    def _see_converse_delta(self, delta: Any) -> None:
        """Note Bedrock's blocks from litellm's pieces, as its raw events cannot be watched."""
        for thought in getattr(delta, "thinking_blocks", None) or ():
            if thought.get("signature") or thought.get("data"):  # which ends a thought
                self._blocks.append(({"type": "thinking"}, []))
        if delta.content:
            self._blocks.append(({"type": "text"}, [delta.content]))
        self._blocks += (({"type": "tool_use"}, []) for call in delta.tool_calls or () if call.id)

    def _see_event(self, event: Any, parse: Callable[[], Any]) -> Any:
        raw = event if isinstance(event, dict) else getattr(event, "__dict__", {})
        with suppress(AttributeError, LookupError, TypeError):  # another provider's shape
            self._note_event(event, raw)
        parsed = parse()
        if self._provider == "ollama_chat" and parsed.choices:  # litellm removes think tags
            delta = parsed.choices[0].delta
            sent = raw.get("message") or {}
            delta.content = sent.get("content")
            delta.reasoning_content = sent.get("thinking")
        return parsed

    def _note_event(self, event: Any, raw: Json) -> None:
        kind = getattr(raw.get("type"), "value", raw.get("type"))
        if kind == "response.refusal.delta":
            self._refuse(getattr(event, "delta", None) or raw["delta"])
        elif kind == "message_delta":
            self._see_claude_usage(raw.get("usage") or {})
        elif kind == "content_block_start":
            block = raw["content_block"]
            citations = list(block.get("citations") or ())
            self._blocks.append((block | {"citations": citations}, [block.get("text", "")]))
        elif kind == "content_block_delta" and self._blocks:
            block, texts = self._blocks[-1]
            texts.append(raw["delta"].get("text", ""))
            block["citations"] += filter(None, [raw["delta"].get("citation")])
        for choice in raw.get("choices") or ():
            self._saw_whole |= "delta" not in choice and "message" in choice
            if kind_of(native := str(choice.get("native_finish_reason"))) != "unknown":
                self._finishes.append(native)

    def _see_claude_usage(self, usage: Json) -> None:
        self._thinking_tokens = (usage.get("output_tokens_details") or {}).get("thinking_tokens", 0)

    def _refuse(self, text: object) -> None:
        self._decoder.add({"choices": [{"delta": {"refusal": text}}]})

    def _finish(self) -> None:
        decoder = self._decoder
        if decoder.finishes:
            decoder.finishes += self._finishes
        if decoder.usage and (sent := self._sent_usage):
            decoder.usage |= {name: getattr(sent, name) for name in _CHARGES if hasattr(sent, name)}
        if decoder.usage and self._thinking_tokens is not None:
            decoder.usage["completion_tokens_details"] = {"reasoning_tokens": self._thinking_tokens}
        order: list[list[Any]] = []
        start = 0
        for block, texts in self._blocks:
            length = sum(map(len, texts))
            decoder.cite(block.get("citations") or [], start, start + length)
            start += length
            if kind := _KINDS.get(block["type"]):
                order.append([kind, 0])
            elif length and order and order[-1][0] == "text":
                order[-1][1] += length
            elif length:
                order.append(["text", length])
        kinds = [kind for kind, _ in order]
        if "thinking" in kinds and kinds != sorted(kinds, key=_USUAL_ORDER.index):
            decoder.kept[ORDER] = order


def _hook(owner: Any, name: str, see: Callable[..., Any]) -> tuple[Any, str]:
    """Pass the calls of one object's method through `see(chunk, call)`."""
    method = getattr(owner, name)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        return see((*args, *kwargs.values())[0], partial(method, *args, **kwargs))

    setattr(owner, name, hooked)
    return owner, name


def _is_json(stream: Any) -> bool:
    headers = getattr(stream, "_hidden_params", {}).get("additional_headers") or {}
    kind, length = (headers.get(f"llm_provider-content-{name}") for name in ("type", "length"))
    return "application/json" in str(kind) and length != "0"
