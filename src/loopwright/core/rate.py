"""Spacing work out in time, across runs."""

from __future__ import annotations

from time import monotonic

import anyio

from .gate import Gate


class RateLimit:
    """A token bucket that refills at `per_second` and holds `burst`. First come, first served."""

    def __init__(self, per_second: float, burst: float = 1) -> None:
        self._per_second = per_second
        self._burst = self._level = burst
        self._filled = monotonic()  # each event loop has a clock of its own
        self._queue = Gate(1)

    async def take(self, amount: float = 1) -> None:
        """Wait until `amount` may be used. More than the bucket holds leaves it in debt."""
        async with self._queue:
            needed = min(amount, self._burst)
            self._refill()
            if self._level < needed:
                await anyio.sleep((needed - self._level) / self._per_second)
                self._refill()
                self._level = max(self._level, needed)
            self._level -= amount

    def adjust(self, amount: float) -> None:
        """Use `amount` more, or give it back if negative, once the true figure is known."""
        self._level = min(self._burst, self._level - amount)

    def _refill(self) -> None:
        now = monotonic()
        self._level = min(self._burst, self._level + (now - self._filled) * self._per_second)
        self._filled = now
