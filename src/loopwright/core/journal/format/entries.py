"""Journal entries: their keys, their text, and the JSON forms of usage and endings."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, get_args

from ...values.compact_json import compact_encoder
from ...values.errors import StoreError
from ...values.messages import ToolCall
from ...values.result import Result
from ...values.span import NOWHERE, Place
from ...values.stops import Stopped, StoppedByError
from ...values.text import to_plain
from ...values.usage import NOTHING_SPENT, Usage
from .errors import error_from_json, error_to_json

Entry = dict[str, Any]
ROOT = "r"
HEADER = "run"
OUTCOME = "outcome"
QUESTION = "#question"  # after the key of a call that waits for a person, for its question's id
PAID = "#paid-"  # after the key of a stage, for one payment: see `stages.py`
REPLY = "#reply-"  # after the key of a call, for a reply that rows share: see `replies.py`

TOO_WIDE = "it holds a whole number of thousands of digits. Pass that as text"

dump = compact_encoder(allow_nan=False)
_parse = json.JSONDecoder().raw_decode
_OF_THE_HEADER = itemgetter("format")
_OF_AN_EFFECT = itemgetter("state")
_OF_A_CALL = itemgetter("state", "name", "kind", "at")
_STOPS = {kind.__name__: kind for kind in get_args(Stopped)}


def load(run_id: str, key: str, body: str) -> Entry:
    try:
        entry, end = _parse(body)
        _required(key)(entry)
        if end == len(body) and type(entry) is dict:
            return entry
    except (ValueError, LookupError, TypeError):
        pass
    raise StoreError(
        f"The entry {key!r} of run {run_id!r} is damaged. Restore the store from a backup, "
        "or start the work again under a new run_id."
    )


def _required(key: str) -> Callable[[Entry], object]:
    """Return what reads the fields that an entry with this key must have."""
    if key in (HEADER, OUTCOME) or "#" in key:
        return _OF_THE_HEADER if key == HEADER else len
    return _OF_AN_EFFECT if ":" in key or key[0] == "?" else _OF_A_CALL


def segment_of(*places: Place) -> str:
    """Return the last part of a child's key, from its place and the places round that."""
    return "+".join([f"{number}.{index}" for _, number, index in places])


def places_of(key: str, entry: Entry) -> list[Place]:
    """The reverse of `segment_of`, with the words that the entry holds."""
    segment = key.rpartition("/")[2]
    if "." not in segment:
        return [NOWHERE]
    words = [*entry.get("outer", ()), entry.get("label", "")]
    pairs = (part.split(".") for part in segment.split("+"))
    return [(word, int(n), int(index)) for word, (n, index) in zip(words, pairs, strict=True)]


def round_of(segment: str) -> tuple[str, int]:
    """Return which group of rounds or branches a child is in, and its number there, or else 0."""
    if "." not in segment:
        return "", 0
    if not segment.startswith("0."):  # the flow's first group
        return "", int(segment.partition(".")[0])
    group, _, rest = segment.partition("+")
    number = rest.partition(".")[0]
    return group, int(number) if number.isdigit() else 0


def is_replaceable(entry: Entry) -> bool:
    """A step that failed its run, or never finished, may change: that is how a bug gets fixed."""
    if entry.get("kind") == "ask" and entry["state"] in ("begun", "open") and "calls" not in entry:
        return True  # an open question, which has an entry only for the sake of its expiry
    return (
        entry["state"] == "open" and ("error" in entry or "check" in entry) and "once" not in entry
    )


def usage_to_json(usage: Usage) -> list[Any]:
    tokens = [usage.input_tokens, usage.output_tokens, usage.cached_tokens]
    figures = [*tokens, usage.requests, usage.cost, usage.estimated]
    if usage.reasoning_tokens or usage.cache_write_tokens:
        figures += usage.reasoning_tokens, usage.cache_write_tokens
    return figures


def usage_of(entry: Mapping[str, Any], field: str = "usage") -> Usage:
    return Usage(*entry[field]) if field in entry else NOTHING_SPENT


def holders_of(entry: Mapping[str, Any]) -> set[str]:
    """Return the keys of the calls whose budgets an entry's usage counts against."""
    holders = set(entry.get("budgets", ()))
    return holders if "in_row" in entry else holders | {ROOT}


def stopped_to_json(stopped: Stopped) -> Entry:
    fields = {"type": type(stopped).__name__, **to_plain(stopped)}
    if isinstance(stopped, StoppedByError):
        fields["error"] = error_to_json(stopped.error)
    return fields


def stopped_from_json(entry: Entry) -> Stopped:
    fields = dict(entry)
    if "call" in fields:
        fields["call"] = ToolCall(**fields["call"])
    if "error" in fields:
        fields["error"] = error_from_json(fields["error"])
    stopped: Stopped = _STOPS[fields.pop("type")](**fields)
    return stopped


def ending_to_json(result: Result[Any]) -> Entry:
    """Return how a call ended, leaving out what is usual."""
    ending: Entry = {}
    if result.stopped is not None:
        ending["stopped"] = stopped_to_json(result.stopped)
    if result.score is not None:
        ending["score"] = to_plain(float(result.score))  # an infinite one is stored as text
    if not result.completed:
        ending["completed"] = False
    if result.rejected:
        ending["rejected"] = True
    if result.cycles:
        ending["cycles"] = result.cycles
    return ending


def restore_ending(result: Result[Any], entry: Entry) -> None:
    if "stopped" in entry:
        result.stopped = stopped_from_json(entry["stopped"])
    result.completed = entry.get("completed", True)
    if "rejected" in entry:
        result.rejected = True
    if "cycles" in entry:
        result.cycles = entry["cycles"]
    if "score" in entry:
        result.score = float(entry["score"])
