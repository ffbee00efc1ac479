"""When a worker tells Temporal that a run is alive."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

FASTEST = 1.0  # seconds; the SDK holds back heartbeats that come more often
_ALERT_SECONDS = 10


class Heartbeat:
    """Beats three times in each `takeover`, because Temporal Cloud bills every heartbeat.

    But Temporal reports a cancellation only in its reply to one. So `Fleet.cancel` also pings the
    run in the store, which the run hears within a second, and the beat is then fast for a while.
    It is also fast while `pings` gives `None`, as a ping could not be heard.
    """

    def __init__(self, takeover: float, pings: Callable[[], int | None]) -> None:
        self._period = takeover / 3
        self.tick = min(FASTEST, self._period) / 2  # how often to ask `is_due`
        self._pings = pings
        self._heard = 0
        self._last = self._alert_until = monotonic()

    def is_due(self) -> bool:
        """Say whether to send a heartbeat now, and if so count it as sent."""
        now = monotonic()
        pings = self._pings()
        if pings is not None and pings != self._heard:
            self._heard = pings
            self._alert_until = now + _ALERT_SECONDS
        is_alert = pings is None or now < self._alert_until
        if is_due := is_alert or now + self.tick > self._last + self._period:
            self._last = now
        return is_due
