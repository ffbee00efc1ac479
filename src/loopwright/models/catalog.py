"""Prices and context windows, from the list that ships inside litellm. Nothing is downloaded."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .listing import CatalogEntry, Listing
from .price import Price

_RATES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cached": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}
# OpenAI's regional addresses cost more, by a factor that an entry has under these names.
_UPLIFTS = {
    "eu.api.openai.com": "regional_processing_uplift_multiplier_eu",
    "us.api.openai.com": "regional_processing_uplift_multiplier_us",
    "gov.api.openai.com": "fedramp_uplift_multiplier",
}
_LONG_CACHE = re.compile(r"_above_\d+hr")
_SERVICE_TIER = re.compile(r"output_cost_per_token_(priority|flex|balanced|ultrafast)")
# litellm signs in to these merely to resolve a name, and asks the others' servers about a model.
SIGNS_IN = ("github_copilot", "chatgpt")
_LOOKED_UP_ONLINE = (*SIGNS_IN, "ollama", "ollama_chat", "lemonade", "huggingface")


def listing(entry: CatalogEntry, url: str = "") -> Listing:
    """Read one entry of the list, for a server at `url`, with the prices that hold today."""
    listed = _one_listing(entry, url)
    if schedule := entry.get("scheduled_pricing"):
        first, *rest = sorted(schedule, key=_effective_at)
        changed = {**entry, **first, "scheduled_pricing": rest}
        later = {name: value for name, value in changed.items() if value is not None}
        listed = replace(listed, next_change=(_effective_at(first), listing(later, url)))
    return listed.current()


def _effective_at(change: CatalogEntry) -> datetime:
    moment = datetime.fromisoformat(change["effective_at"])
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _one_listing(entry: CatalogEntry, url: str = "") -> Listing:
    if uplift := entry.get(_UPLIFTS.get(urlsplit(url).hostname or "", "")):
        entry = {
            name: value * uplift if "cost" in name and isinstance(value, float) else value
            for name, value in entry.items()
        }
    names = (found[1] for found in map(_SERVICE_TIER.fullmatch, entry) if found)
    tiers = {name: _prices(entry, f"_{name}") for name in names}
    factors = entry.get("provider_specific_entry") or {}
    long_rates = {
        _LONG_CACHE.sub("", name): rate for name, rate in entry.items() if _LONG_CACHE.search(name)
    }
    others = {name: value for name, value in entry.items() if not _LONG_CACHE.search(name)}
    discount = others.pop("off_peak_pricing", None) or {}
    if "weekday_timezone" in discount:  # only providers that litellm serves, and sums, have one
        discount = {}
    reasoning = entry.get("output_cost_per_reasoning_token") or 0
    return replace(
        _ranged_prices(entry) or _prices(entry, ""),
        context_window=entry.get("max_input_tokens") or None,
        max_output=entry.get("max_output_tokens") or None,
        long_cache=_one_listing(others | long_rates) if long_rates else None,
        off_peak=_one_listing({**others, **discount}) if discount else None,
        off_peak_hours=(discount, *discount.get("windows", ())) if discount else (),
        reasoning=reasoning * 1e6 if reasoning > entry.get("output_cost_per_token", 0) else None,
        sound=_sound_factor(entry),
        service_tiers={name: listed for name, listed in tiers.items() if listed.price},
        surcharges={name: by for name, by in factors.items() if isinstance(by, int | float)},
    )


def _sound_factor(entry: CatalogEntry) -> float:
    factors = [1.0]
    for name, rate in entry.items():
        of_text = name.replace("input_cost_per_audio_token", "input_cost_per_token")
        if of_text != name and rate and entry.get(of_text):  # in each tier and step
            factors.append(rate / entry[of_text])
    return max(factors)


def _rates(entry: CatalogEntry, suffix: str) -> dict[str, float]:
    found = {ours: entry.get(theirs + suffix) for ours, theirs in _RATES.items()}
    return {name: round(rate * 1e6, 9) for name, rate in found.items() if rate is not None}


def _prices(entry: CatalogEntry, tier: str) -> Listing:
    if not {"input", "output"} <= (rates := _rates(entry, tier)).keys():
        return Listing()
    price = Price(**rates)
    pattern = re.compile(rf"input_cost_per_token(_above_(\d+)k_tokens){tier}")
    found = filter(None, map(pattern.fullmatch, entry))
    steps = {int(step[2]) * 1000: replace(price, **_rates(entry, step[1] + tier)) for step in found}
    return Listing(price, tuple(sorted(steps.items())))


def _ranged_prices(entry: CatalogEntry) -> Listing | None:
    """Read prices that are listed for ranges of input tokens."""
    ranges = (each for each in entry.get("tiered_pricing") or () if "range" in each)
    prices = {int(each["range"][0]): _prices({**entry, **each}, "").price for each in ranges}
    steps = sorted((start, price) for start, price in prices.items() if price)
    return Listing(steps[0][1], tuple(steps[1:])) if steps else None


def litellm_entry(
    litellm: Any, model: str, provider: str, settings: Mapping[str, Any]
) -> CatalogEntry:
    """Return the entry of a model that litellm serves, or an empty one. It contacts nobody."""
    if provider in _LOOKED_UP_ONLINE:
        entry: CatalogEntry = litellm.model_cost.get(
            f"{provider.removesuffix('_chat')}/{model}", {}
        )
        return entry
    # An Azure deployment has a name of the user's choosing, and base_model says what it runs.
    name = settings.get("base_model") or model.removeprefix("responses/")
    with suppress(Exception):  # an unknown model works all the same
        info = litellm.get_model_info(name, provider)
        # Its summary says 0 where the list has no price, so only the entry is trusted.
        return litellm.model_cost.get(info["key"]) or {"max_input_tokens": info["max_input_tokens"]}
    return {}


@lru_cache(maxsize=1_000)
def listed_entry(provider: str, model: str) -> CatalogEntry:
    """Return the entry of a provider's model, or an empty one. It blocks for milliseconds.

    It reads litellm's file without importing litellm, and parses only that entry: the whole list
    would add a fifth to the CPU of a process's first call, and half to its memory.
    """
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        return {}
    path = Path(spec.origin).with_name("model_prices_and_context_window_backup.json")
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    if model.startswith("ft:"):  # a fine-tune, "ft:base:owner:suffix:id", is listed as "ft:base"
        model = ":".join(model.split(":")[:2])
    for name in f"{provider}/{model}", model:
        for found in re.finditer(re.escape(json.dumps(name)) + r"\s*:\s*(?=\{)", text):
            entry: CatalogEntry = json.JSONDecoder().raw_decode(text, found.end())[0]
            if entry.get("litellm_provider") == provider:
                return entry
    return {}
