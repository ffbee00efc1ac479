"""Reading server-sent events from an HTTP response.

The openai SDK has a reader, but leaving it early strands generators of its HTTP stack, which
trio reports as a `ResourceWarning`.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from typing import Any

import anyio


class EventStream:
    """The `data` of each event in an httpx response. It must be closed."""

    def __init__(self, response: Any) -> None:
        self._response = response
        self._bytes = response.aiter_bytes()
        self._lines: deque[bytes] = deque()
        self._unfinished = b""

    async def next(self) -> bytes | None:
        """Return the next event's data, or `None` at the end."""
        data: list[bytes] = []
        while True:
            while self._lines:
                line = self._lines.popleft().rstrip(b"\r")
                if line.startswith(b"data:"):
                    data.append(line[5:].strip())
                elif not line and any(data):
                    return b"\n".join(data)
            received = await anext(self._bytes, None)
            if received is None:
                return b"\n".join(data) or None
            *lines, self._unfinished = (self._unfinished + received).split(b"\n")
            self._lines += lines

    async def close(self, *, patience: float) -> None:
        """Hang up, unless the response ends within `patience` seconds and frees its connection."""
        # A read that is cancelled unwinds every generator beneath it, which aclose() does not.
        with suppress(Exception), anyio.move_on_after(patience, shield=True):
            async for _ in self._bytes:
                pass
        with suppress(Exception), anyio.CancelScope(shield=True):
            await self._response.aclose()
