"""Prices and context windows, from the list that ships inside litellm. Nothing is downloaded."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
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
    """What the list says of one model. `tiers` are the prices above so many input tokens."""

    price: Price | None = None
    tiers: tuple[tuple[int, Price], ...] = ()
    context_window: int | None = None
    knows_schema: bool = False

    def price_for(self, price: Price | None, input_tokens: int) -> Price | None:
        """Return the rate for a request of this size, unless `price` is the user's own."""
        if price is self.price:
            for above, tier in self.tiers:
                if input_tokens > above:
                    price = tier
        return price


def listing(entry: Mapping[str, Any]) -> Listing:
    """Read one entry of the list."""

    def rates(suffix: str = "") -> dict[str, float]:
        found = {ours: entry.get(theirs + suffix) for ours, theirs in _RATES.items()}
        return {name: round(rate * 1e6, 9) for name, rate in found.items() if rate is not None}

    known = Listing(
        context_window=entry.get("max_input_tokens") or None,
        knows_schema=bool(entry.get("supports_response_schema")),
    )
    if not {"input", "output"} <= rates().keys():
        return known
    price = Price(**rates())
    steps = (re.fullmatch(r"input_cost_per_token(_above_(\d+)k_tokens)", key) for key in entry)
    tiers = {int(step[2]) * 1000: replace(price, **rates(step[1])) for step in steps if step}
    return replace(known, price=price, tiers=tuple(sorted(tiers.items())))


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
