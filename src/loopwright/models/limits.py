"""A model's limits on requests in flight, and on requests and tokens in a minute."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from threading import Lock
from time import monotonic

import anyio

from ..core.runtime.rate import RateLimit
from ..core.runtime.semaphore import Semaphore
from ..core.runtime.tasks import Future
from ..core.values import checks
from ..core.values.usage import Usage
from . import estimate
from .protocol import Request


class Limits:
    """The limits of one model object. They hold across runs, threads and event loops."""

    def __init__(
        self, concurrency: int | None, requests: float | None, tokens: float | None
    ) -> None:
        self._places = self._requests = self._tokens = None
        if concurrency is not None:
            self._places = Semaphore(checks.count("concurrency", concurrency))
        if requests is not None:
            # Spread out, with a burst small enough that no minute holds more than the limit.
            burst = max(1, checks.amount("requests_per_minute", requests) // 60)
            self._requests = RateLimit((requests - burst + 1) / 60, burst)
        if tokens is not None:
            self._tokens = TokenWindow(checks.amount("tokens_per_minute", tokens))

    @asynccontextmanager
    async def admit(
        self, request: Request, used: Callable[[], Usage | None]
    ) -> AsyncIterator[None]:
        """Wait until `request` may start. Afterwards, `used()` corrects its count of tokens."""
        async with self._places or nullcontext():
            if self._requests:
                await self._requests.take()
            if self._tokens is None:
                yield
                return
            expected = estimate.request_tokens(request) + (estimate.output_limit(request) or 0)
            share = await self._tokens.take(expected)
            try:
                yield
            finally:
                self._tokens.correct(share, (used() or Usage()).total_tokens)


@dataclass(slots=True)
class TokenShare:
    """What one request took from a `TokenWindow`."""

    tokens: int
    until: float
    counted: bool = True


class TokenWindow:
    """A sliding window of so many tokens in any minute. First come, first served.

    A token bucket cannot serve. One request can need most of a minute's tokens, and a bucket
    that holds so many lets twice the limit through in one minute.
    """

    def __init__(self, per_minute: float) -> None:
        self._limit = per_minute
        self._used = 0
        self._shares: deque[TokenShare] = deque()
        self._lock = Lock()
        self._queue = Semaphore(1)
        self._corrected: Future[None] = Future()
        self._ahead = 0.0  # how far a loop's own clock, such as a test's, has outrun the real one

    async def take(self, tokens: int) -> TokenShare:
        """Wait until `tokens` fit. More than the limit gets a minute to itself."""
        async with self._queue:
            while True:
                with self._lock:
                    now = monotonic() + self._ahead
                    while self._shares and self._shares[0].until <= now:
                        old = self._shares.popleft()
                        old.counted = False
                        self._used -= old.tokens
                    if not self._used or self._used + tokens <= self._limit:
                        self._used += tokens
                        self._shares.append(share := TokenShare(tokens, now + 60))
                        return share
                    due = self._shares[0].until
                    corrected = self._corrected = Future()
                with anyio.move_on_after(due - now) as waited:
                    await corrected.wait()
                if waited.cancelled_caught:
                    self._ahead = max(self._ahead, due - monotonic())

    def correct(self, share: TokenShare, tokens: int) -> None:
        """Replace what `share` was expected to need with what it used."""
        with self._lock:
            if share.counted:
                self._used += tokens - share.tokens
                share.tokens = tokens
            corrected = self._corrected
        corrected.resolve(None)
