"""A reply from the chat-completions shape, whole or piece by piece."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

from ..core.values.messages import Citation, Message
from ..core.values.usage import Usage
from . import ollama
from .bill import Tariff
from .citations import placed, read_citation
from .dialect import Dialect, Fitted
from .encode import Json
from .errors import ContextOverflowError, ModelError, UnavailableError
from .finish_reasons import FOR_TOOLS, FinishKind, gravest, kind_of
from .json_values import storable
from .protocol import Reply, Request
from .reasoning import ThinkTags, began_in_thought, split
from .signatures import PREFIX
from .tool_calls import ToolCalls, is_unparsed_call

# ("text", piece), ("reasoning", piece) or ("arguments", id, name, piece)
Piece: TypeAlias = tuple[str, ...]

_LISTENERS = {"text": "on_text", "reasoning": "on_reasoning", "arguments": "on_arguments"}

# What providers need to see again on later turns.
_BLOCKS = ("thinking_blocks", "reasoning_details", "reasoning_items")
_BLOCK_TEXTS = ("thinking", "text", "summary")


async def relay(request: Request, pieces: Sequence[Piece]) -> None:
    """Pass pieces to the request's listeners. With none to pass, give a sign of life."""
    heard = False
    for piece in pieces:
        if listener := getattr(request, _LISTENERS[piece[0]]):
            heard = True
            await listener(*piece[1:])
    if request.on_text and not heard:
        await request.on_text("")


class Decoder:
    """Builds one reply. A whole response is read as a stream of one chunk, so both agree.

    A reader that sees more than the chunks show may add to `finishes`, `citations` and `kept`.
    """

    def __init__(self, name: str, dialect: Dialect, request: Fitted) -> None:
        self.usage: Json | None = None
        self.finishes: list[str] = []
        self.citations: list[Citation] = []
        self.kept: Json = {}
        self._name = name
        self._dialect = dialect
        self._request = request
        self._head: Json = {}
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._thought_field: str | None = None
        self._refusal: list[str] = []
        self._calls = ToolCalls()
        self._blocks: dict[str, list[Json]] = {}
        self._tags: ThinkTags | None = None
        self._pieces: list[Piece] = []

    def add(self, chunk: Any, *, whole: bool = False) -> list[Piece]:
        """Take in a chunk, or a whole response, and return the pieces that are new."""
        try:
            self._add_chunk(chunk, whole)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            self.unreadable()
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _add_chunk(self, chunk: Json, whole: bool) -> None:
        self.usage = chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage") or self.usage
        for field in ("id", "model", "service_tier"):
            if value := chunk.get(field):
                self._head[field] = value
        if isinstance(cited := chunk.get("citations"), list):
            self.cite(cited)
        if not whole and not chunk.get("choices"):
            return
        choice = chunk["choices"][0]
        if finish := choice.get("finish_reason") or (whole and "stop"):
            self.finishes.append(str(finish))
            extra = choice.get("provider_specific_fields") or choice
            # OpenRouter and litellm pass on the provider's own word beside theirs.
            if kind_of(native := str(extra.get("native_finish_reason"))) != "unknown":
                self.finishes.append(native)
        if choice.get("error"):
            self.finishes.append("error")
        self._add_delta(choice["message"] if whole else choice.get("delta") or {}, whole)

    def _add_delta(self, delta: Json, whole: bool) -> None:
        content = delta.get("content") or ""
        if len(delta) == 1 and content and isinstance(content, str):  # as nearly every chunk is
            self._add_text(content, whole)
            return
        self._add_reasoning(delta, whole)
        if isinstance(content, str):
            self._add_text(content, whole)
        else:
            self._add_parts(content, whole)
        calls = delta.get("tool_calls") or ()
        if not calls and delta.get("function_call"):  # the shape before tools
            calls = [{"function": delta["function_call"]}]
        for call in calls:
            if piece := self._calls.add(call, whole=whole):
                self._pieces.append(("arguments", *piece))
        if refusal := delta.get("refusal"):
            self._refusal.append(refusal if isinstance(refusal, str) else json.dumps(refusal))
        if isinstance(annotations := delta.get("annotations"), list):
            self.cite(annotations)

    def _add_reasoning(self, delta: Json, whole: bool) -> None:
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if isinstance(thought := delta.get(field), str) and thought:
            self._thought_field = self._thought_field or field
            self.add_thought(thought)
        for field in _BLOCKS:
            for block in delta.get(field) or ():
                _add_block(self._blocks.setdefault(field, []), block, whole)
                if not thought and isinstance(
                    text := block.get("text") or block.get("summary"), str
                ):
                    self.add_thought(text)
        if delta.get("extra_content"):
            self.kept["extra_content"] = delta["extra_content"]
        if extra := delta.get("provider_specific_fields"):
            if signatures := extra.get("thought_signatures"):
                kept = self.kept.setdefault("provider_specific_fields", {})
                kept.setdefault("thought_signatures", []).extend(signatures)
            if replay := extra.get("openai_responses_replay"):
                self.kept["provider_specific_fields"] = {"openai_responses_replay": replay}

    def _add_parts(self, parts: list[Json], whole: bool) -> None:
        for part in parts:
            if part["type"] == "text":
                self._add_text(part["text"], whole)
            elif part["type"] == "refusal":
                self._refusal.append(str(part["refusal"]))
            elif part["type"] == "thinking":  # Mistral
                thought = part["thinking"]
                if not isinstance(thought, str):
                    thought = "".join(each.get("text", "") for each in thought)
                self.add_thought(thought)

    def add_thought(self, thought: str) -> None:
        """Take in reasoning that came apart from the text."""
        if thought:
            self._thoughts.append(thought)
            self._pieces.append(("reasoning", thought))

    def _add_text(self, text: str, whole: bool) -> None:
        if not isinstance(text, str):
            raise TypeError
        if text:
            self._text.append(text)
            if not whole:
                self._tags = self._tags or ThinkTags(
                    opened=self._expects_thought(), asked=self._is_asked_for
                )
                self._pieces += self._tags.feed(text)

    def _expects_thought(self) -> bool:
        return self._request.profile.opens_thought and not self._thoughts

    def _is_asked_for(self, tag: str) -> bool:
        """Whether the prompt names the tag, and so the program may look for it in the output."""
        request = self._request
        said = (each.text for each in request.messages if each.role == "user")
        return not request.typed and any(tag in text for text in (request.system or "", *said))

    def cite(self, sources: list[Any], start: int | None = None, end: int | None = None) -> None:
        """Take in citations in any provider's shape."""
        self.citations += filter(None, (read_citation(each, start, end) for each in sources))

    def end(self, *, marked: bool = False) -> list[Piece]:
        """Return the pieces that were held back. `marked` says that the end marker came."""
        if marked and self.usage and not self.finishes:  # final figures, so the server was done
            self.finishes.append("stop")
        return list(self._tags.end()) if self._tags else []

    def reply(self, tariff: Tariff, cost: float | None = None) -> Reply:
        """Return the reply, or raise a `ModelError` if it is not whole and no limit cut it off."""
        try:
            usage = tariff.read_usage(self.usage, self._head.get("service_tier"), cost)
        except OverflowError:
            raise UnavailableError(
                f"{self._name} reported an impossible count of tokens, so its reply is not "
                "trusted. Try again later, or check its server.",
                usage=Usage(estimated=True),
            ) from None
        if usage and self._request.profile.cuts_prompts:
            ollama.check_read_whole(self._name, self._request, usage)
        ending = self._ending(usage or Usage(estimated=True))
        try:
            message = self._message(cut_off=ending == "length")
        except ValueError:
            self.unreadable(usage or Usage(estimated=True))
        id, model = (str(self._head.get(field, "")) or None for field in ("id", "model"))
        if self._refusal or ending == "filtered":
            return Reply(message, usage, "filtered", id, model)
        if ending == "length":
            return Reply(message, usage, "length", id, model)
        if not message.tool_calls and self._request.tools:
            self._check_answer(message.text, usage)
        return Reply(message, usage, "stop", id, model)

    def _check_answer(self, text: str, usage: Usage | None) -> None:
        """Keep a tool call that the server lost from passing for the model's answer."""
        request = self._request
        if is_unparsed_call(text, request.tools, typed=request.typed):
            raise UnavailableError(
                f"{self._name} wrote a tool call that its server passed on as text. If this goes "
                "on, start the server with the tool-call parser for this model.",
                usage=usage or Usage(estimated=True),
            )
        if said := FOR_TOOLS.intersection(self.finishes) - request.profile.finish_reasons:
            raise UnavailableError(
                f"{self._name} ended a reply for a tool call, but its server sent none. Check the "
                "server's tool-call parser. If it ends every answer so, give the model "
                f"finish_reasons={sorted(said)}.",
                usage=usage or Usage(estimated=True),
            )

    def _ending(self, usage: Usage) -> FinishKind:
        whole = self._request.profile.finish_reasons
        ending, word = gravest(self.finishes, whole) if self.finishes else ("broken", "")
        shown = repr(word[:60])
        if ending == "broken":
            raise UnavailableError(
                f"{self._name} broke off its reply, which is incomplete. Try again later."
                + (f" Its reason: {shown}." if word else ""),
                usage=usage,
            )
        if ending == "overflow":
            raise ContextOverflowError(
                f"{self._name} filled its context window before its reply was whole. Send less, "
                "or set context_window= so that long conversations are compacted.",
                usage=usage,
            )
        if ending == "unknown":
            raise ModelError(
                f"{self._name} ended a reply for the unknown reason {shown}, so it may not be "
                "whole. If its provider documents that as a whole answer, give the model "
                f"finish_reasons=[{shown}].",
                usage=usage,
            )
        return ending

    def _message(self, *, cut_off: bool) -> Message:
        written = "".join(self._text)
        opened = not self._thoughts and began_in_thought(written)
        if opened != self._request.profile.opens_thought and written and not cut_off:
            self._dialect.amend(opens_thought=opened)  # the next stream will know from the start
        thought, text = split(
            written,
            opened=opened or (cut_off and self._expects_thought()),
            asked=self._is_asked_for,
        )
        citations: tuple[Citation, ...] = ()
        if self.citations:
            citations = placed(self.citations, written, text)
        origin = self._request.origin
        kept = self._provider_data()
        return Message(
            "assistant",
            "".join(self._refusal) or text,
            tool_calls=self._calls.finished(origin),
            provider_data={origin: storable(kept)} if kept else {},
            reasoning=("".join(self._thoughts) + thought).strip(),
            citations=citations,
        )

    def _provider_data(self) -> Json:
        profile = self._request.profile
        kept = self.kept
        for field, blocks in self._blocks.items():
            if field in profile.reasoning_fields:
                kept[field] = [_joined(block, field) for block in blocks]
        field = profile.reasoning_field or self._thought_field or ""
        if self._thoughts and field in profile.reasoning_fields and "thinking_blocks" not in kept:
            kept[field] = "".join(self._thoughts)
        if kept and self._request.prefix:
            kept[PREFIX] = self._request.prefix
        return kept

    def unreadable(self, usage: Usage | None = None) -> NoReturn:
        """Raise the error for an answer in a shape that is not the API's."""
        raise UnavailableError(
            f"{self._name} answered with something that is not a chat completion. Check its URL, "
            "which for most servers ends in /v1.",
            usage=usage,
        ) from None


class _Parts(list[str]):
    """A text that is still arriving. Adding to a string each time would take quadratic time."""


def _add_block(blocks: list[Json], piece: Json, whole: bool) -> None:
    piece = {name: value for name, value in piece.items() if value is not None}
    last = blocks[-1] if blocks and not whole else None
    if (
        last is None
        or last.get("signature")  # which comes last
        or not any(isinstance(piece.get(name), str) for name in (*_BLOCK_TEXTS, "signature"))
        or (last.get("type"), last.get("index")) != (piece.get("type"), piece.get("index"))
    ):
        blocks.append(last := {})
    for name, value in piece.items():
        if name in _BLOCK_TEXTS and isinstance(value, str):
            last.setdefault(name, _Parts()).append(value)
        else:
            last[name] = value


def _joined(block: Json, field: str) -> Json:
    return {
        name: "".join(value) if isinstance(value, _Parts) else value
        for name, value in block.items()
        if (field, name) != ("thinking_blocks", "index")  # which litellm adds in a stream
    }
