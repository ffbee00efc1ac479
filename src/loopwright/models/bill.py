"""What a request used and cost: the provider's figures, at the rates that apply to it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from ..core.values.usage import Usage
from .listing import Listing

_TICKS_PER_USD = 1e10  # xAI's unit
_MOST_TOKENS = 10**12


@dataclass(slots=True, eq=False, repr=False)
class Tariff:
    """The rates for one request, whose `settings` may ask for a service tier, a speed or a region.

    A price that `is_own`, given by the user, is flat and overrides whatever a provider reports.
    """

    listing: Listing
    settings: Mapping[str, Any]
    is_own: bool = False

    def read_usage(self, figures: Any, tier: object, summed: float | None = None) -> Usage | None:
        """Read figures in the chat-completions shape. Returns `None` if they make no sense.

        Raises `OverflowError` for a count that no request could have had.

        `tier` is the service tier that the reply names, and `summed` the cost by litellm's count,
        which knows of more charges than ours.
        """
        try:
            if (usage := _tokens(figures or {})) is None:
                return None
            cost = None if self.is_own else _reported_cost(figures)
            long_writes = _long_writes(figures)
        except (AttributeError, TypeError, ValueError):
            return None
        # In a stream, litellm can charge for the tier that was asked for though another served.
        asked = self._asked().get("service_tier")
        was_moved = tier and asked and tier != asked and self.listing.price
        if cost is None and summed and not (self.is_own or was_moved):
            cost = summed
        if cost is None:
            served = {"speed": figures.get("speed"), "inference_geo": figures.get("inference_geo")}
            # Only here: a reservation cannot count on a discount that may end before the reply.
            now = self
            if self.listing.off_peak:
                now = replace(self, listing=self.listing.at(datetime.now(UTC)))
            cost = now.cost(usage, served | {"service_tier": tier}, long_writes)
        return usage if cost is None else replace(usage, cost=round(cost, 12))

    def cost(
        self, usage: Usage, served: Mapping[str, object] | None = None, long_writes: int = 0
    ) -> float | None:
        """Return the cost in USD, for the service that was `served` or else the one asked for.

        `long_writes` are those of the tokens written to the cache that stay there for hours.
        """
        asked = self._asked()
        tier, speed, region = [
            str((served or {}).get(name) or asked.get(name)).lower()
            for name in ("service_tier", "speed", "inference_geo")
        ]
        if (price := self.listing.price_for(usage.input_tokens, tier)) is None:
            return None
        cost = price.cost(
            usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens
        )
        long = min(long_writes, usage.cache_write_tokens)
        if long and self.listing.long_cache:
            dearer = self.listing.long_cache.price_for(usage.input_tokens, tier) or price
            cost += dearer.cost(long, 0, 0, long) - price.cost(long, 0, 0, long)
        if self.listing.reasoning:
            cost += usage.reasoning_tokens * max(self.listing.reasoning - price.output, 0) / 1e6
        surcharges = self.listing.surcharges
        return round(cost * surcharges.get(speed, 1) * surcharges.get(region, 1), 12)

    def most(self, input_tokens: int, output_tokens: int) -> float:
        """Return the most that so many tokens can cost, or 0 if the price is unknown."""
        # A provider may fall back to its standard tier, which can be dearer; "auto" lets it choose.
        asked = self._asked()
        tiers: list[str | None] = [None, "default"] if asked.get("service_tier") else [None]
        if asked.get("service_tier") == "auto":
            tiers.append("priority")
        # Each provider has a setting of its own for a longer cache, with a "ttl" somewhere in it.
        may_last = any("cache" in name and "ttl" in str(value) for name, value in asked.items())
        return max(
            self.cost(
                Usage(
                    input_tokens,
                    output_tokens,
                    reasoning_tokens=output_tokens,
                    cache_write_tokens=written,
                ),
                {"service_tier": tier},
                written if may_last else 0,
            )
            or 0.0
            for written in (0, input_tokens)
            for tier in tiers
        )

    def _asked(self) -> dict[str, Any]:
        asked = {**self.settings, **(self.settings.get("extra_body") or {})}
        if isinstance(bedrock := asked.get("serviceTier"), Mapping):
            asked["service_tier"] = bedrock.get("type")
        return asked


def _tokens(figures: Any) -> Usage | None:
    given, made = int(figures.get("prompt_tokens") or 0), int(figures.get("completion_tokens") or 0)
    if given <= 0 or made < 0:
        return None
    # Gemini and xAI charge for reasoning as output, but count it only in the total.
    made = max(made, int(figures.get("total_tokens") or 0) - given)
    if given + made > _MOST_TOKENS:
        raise OverflowError
    details = figures.get("prompt_tokens_details") or {}
    cached = int(details.get("cached_tokens") or figures.get("prompt_cache_hit_tokens") or 0)
    written = int(details.get("cache_creation_tokens") or details.get("cache_write_tokens") or 0)
    thought = int((figures.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    cached = min(max(cached, 0), given)
    return Usage(
        given,
        made,
        cached,
        requests=1,
        reasoning_tokens=min(max(thought, 0), made),
        cache_write_tokens=min(max(written, 0), given - cached),
    )


def _long_writes(figures: Any) -> int:
    """Return the tokens that were cached for hours, in OpenAI's words or else in litellm's."""
    details = figures.get("prompt_tokens_details") or {}
    by_life = details.get("cache_write_tokens_details") or details.get(
        "cache_creation_token_details"
    )
    names = ("ttl_12h_tokens", "ephemeral_12h_input_tokens", "ephemeral_1h_input_tokens")
    return sum(max(int((by_life or {}).get(name) or 0), 0) for name in names)


def _reported_cost(figures: Any) -> float | None:
    """Return what the provider says that it charged, as OpenRouter and xAI do."""
    if (ticks := _amount(figures.get("cost_in_usd_ticks"))) is not None:
        return ticks / _TICKS_PER_USD
    cost = _amount(figures.get("cost"))
    if cost is None or "is_byok" not in figures:
        return cost or None  # a gateway may write 0 for a model that it does not know
    # With the user's own key, OpenRouter's cost is its fee, and the provider bills the rest.
    upstream = (figures.get("cost_details") or {}).get("upstream_inference_cost")
    return cost + (_amount(upstream) or 0) if figures["is_byok"] else cost


def _amount(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < math.inf else None
