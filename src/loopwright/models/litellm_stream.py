"""Reading a litellm stream, without believing what litellm adds to it.

It drops refusals, and makes up usage where there was none and a finish for a stream that ends
early. Telling those apart takes its internals, so each of them may be missing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .background import OnText
from .decode import Decoder


class _Witness:
    """What the provider sent, seen on its way into litellm."""

    def __init__(self, convert: Callable[..., Any], decoder: Decoder) -> None:
        self.choices = self.finish = self.usage = False
        self._convert = convert
        self._decoder = decoder

    def __call__(self, chunk: Any, *args: Any, **kwargs: Any) -> Any:
        self.usage |= bool(getattr(chunk, "usage", None))
        for choice in getattr(chunk, "choices", None) or ():
            self.choices = True
            self.finish |= bool(getattr(choice, "finish_reason", None))
            if refusal := getattr(getattr(choice, "delta", None), "refusal", None):
                self._decoder.add({"choices": [{"delta": {"refusal": refusal}}]})
                choice.delta.refusal = None  # in case litellm learns to pass it on
        return self._convert(chunk, *args, **kwargs)


async def read(stream: Any, decoder: Decoder, emit: OnText) -> None:
    """Feed `stream` to `decoder` and its text to `emit`, and close it."""
    convert: Any = getattr(stream, "chunk_creator", None)
    sent = stream.chunk_creator = _Witness(convert, decoder)
    try:
        async for chunk in stream:
            await emit(decoder.add(chunk.model_dump(warnings=False)))
    finally:
        del stream.chunk_creator  # a cycle, which would keep the conversation alive
        await stream.aclose()
    recorded = getattr(stream, "chunks", ())
    if not (sent.usage or any(getattr(chunk, "usage", None) for chunk in recorded)):
        decoder.usage = None
    finished = getattr(stream, "received_finish_reason", True) or getattr(
        stream, "intermittent_finish_reason", None
    )
    # For some providers the end marker alone passes for a finish.
    if not (sent.finish or (finished and (decoder.usage or not sent.choices))):
        decoder.finish = decoder.usage = None  # figures so far are no final count
