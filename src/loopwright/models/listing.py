"""A model's listed prices and limits. `catalog.py` reads them, for the models that have any."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ..core.values.value import Value
from .price import Price

CatalogEntry = Mapping[str, Any]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Listing(Value):
    """What the list says of one model.

    `steps` are the prices above so many input tokens, and `service_tiers` those of each tier.
    `surcharges` are factors, by the speed or the region that brings them. `long_cache` has the
    prices for input that is cached for hours, and `off_peak` those in the `off_peak_hours` of a
    week. `reasoning` is the price of a million tokens of it, where they cost more than output.
    `sound` is the most by which a token of sound costs more than one of text, as a factor.
    `next_change` is the moment for which other prices are announced, with those.
    """

    price: Price | None = None
    steps: tuple[tuple[int, Price], ...] = ()
    context_window: int | None = None
    service_tiers: Mapping[str, Listing] = field(default_factory=dict)
    surcharges: Mapping[str, float] = field(default_factory=dict)
    max_output: int | None = None
    long_cache: Listing | None = None
    off_peak: Listing | None = None
    off_peak_hours: tuple[CatalogEntry, ...] = ()
    reasoning: float | None = None
    sound: float = 1.0
    next_change: tuple[datetime, Listing] | None = None

    def current(self) -> Listing:
        """Return the prices that hold now. A service may run past a change."""
        if self.next_change is None:
            return self
        moment, later = self.next_change
        return later.current() if moment <= datetime.now(UTC) else self

    def at(self, moment: datetime) -> Listing:
        """Return the prices at a moment in UTC."""
        if self.off_peak and any(_is_within(window, moment) for window in self.off_peak_hours):
            return self.off_peak
        return self

    def price_for(self, input_tokens: int, tier: str | None) -> Price | None:
        """Return the rate for a request of this size in this service tier."""
        listed = self.service_tiers.get("priority" if tier == "fast" else tier or "", self)
        steps = (price for above, price in reversed(listed.steps) if input_tokens > above)
        return next(steps, listed.price)


def _is_within(window: CatalogEntry, moment: datetime) -> bool:
    """Say whether a moment is in one of a window's spans, such as "22:00-06:00"."""
    if moment.isoweekday() not in window.get("weekdays", range(1, 8)):
        return False
    spans = window.get("hours_utc", ())
    now = f"{moment:%H:%M}"
    for span in [spans] if isinstance(spans, str) else spans:
        start, _, end = span.partition("-")
        passes_midnight = end <= start
        if (now >= start or now < end) if passes_midnight else start <= now < end:
            return True
    return False
