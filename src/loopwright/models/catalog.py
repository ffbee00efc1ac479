"""Prices and context windows, from the list that ships inside litellm. Nothing is downloaded."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .price import Price

_RATES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cached": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}


@dataclass(frozen=True, slots=True)
class Listing:
    """What the list says of one model.

    `tiers` are the prices above so many input tokens, and `services` those of service tiers.
    """

    price: Price | None = None
    tiers: tuple[tuple[int, Price], ...] = ()
    context_window: int | None = None
    knows_schema: bool = False
    services: dict[str, Listing] = field(default_factory=dict)

    def price_for(self, input_tokens: int, service: object = None) -> Price | None:
        """Return the rate for a request of this size."""
        listed = self.services.get(str(service), self)
        tiers = (tier for above, tier in reversed(listed.tiers) if input_tokens > above)
        return next(tiers, listed.price)


def listing(entry: Mapping[str, Any]) -> Listing:
    """Read one entry of the list."""
    services = {name: _prices(entry, f"_{name}") for name in ("priority", "flex")}
    return replace(
        _prices(entry, ""),
        context_window=entry.get("max_input_tokens") or None,
        knows_schema=bool(entry.get("supports_response_schema")),
        services={name: listed for name, listed in services.items() if listed.price},
    )


def _prices(entry: Mapping[str, Any], service: str) -> Listing:
    def rates(step: str = "") -> dict[str, float]:
        found = {ours: entry.get(theirs + step + service) for ours, theirs in _RATES.items()}
        return {name: round(rate * 1e6, 9) for name, rate in found.items() if rate is not None}

    if not {"input", "output"} <= rates().keys():
        return Listing()
    price = Price(**rates())
    pattern = re.compile(rf"input_cost_per_token(_above_(\d+)k_tokens){service}")
    steps = filter(None, map(pattern.fullmatch, entry))
    tiers = {int(step[2]) * 1000: replace(price, **rates(step[1])) for step in steps}
    return Listing(price, tuple(sorted(tiers.items())))


@cache
def openai_listings() -> dict[str, Listing]:
    """Return OpenAI's models, without the seconds that importing litellm takes. It blocks."""
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        return {}
    path = Path(spec.origin).with_name("model_prices_and_context_window_backup.json")
    entries = json.loads(path.read_bytes()) if path.exists() else {}
    return {
        name: listing(entry)
        for name, entry in entries.items()
        if entry.get("litellm_provider") == "openai"
    }
