"""The part of a report that says which steps the money went to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.values.result import Result
from ...core.values.traits import Shape
from ...core.values.usage import NOTHING_SPENT, Usage, spent_since
from ..formatting import format_cost, format_duration

_ROWS = 100


@dataclass
class _StepTotal:
    calls: int = 0
    seconds: float = 0.0
    usage: Usage = NOTHING_SPENT


class CostRow(NamedTuple):
    step: str
    share: float
    figures: list[str]


class Costs(NamedTuple):
    measure: str  # what the shares are of
    rows: list[CostRow]
    left_out: int


def costs_of(root: Result[Any]) -> Costs:
    """Add up what each step spent by itself, over all its calls."""
    shares: dict[str, _StepTotal] = {}
    _add_shares(root, root.name, shares)
    priced = all(share.usage.cost is not None for share in shares.values()) and root.usage.cost

    def weight(share: _StepTotal) -> float:
        if priced:
            return share.usage.cost or 0
        return share.usage.total_tokens if root.usage.total_tokens else share.seconds

    total = sum(map(weight, shares.values())) or 1
    ranked = sorted(shares.items(), key=lambda pair: (-weight(pair[1]), -pair[1].seconds))
    rows = [
        CostRow(name.removeprefix(f"{root.name}/"), weight(share) / total, _figures(share))
        for name, share in ranked[:_ROWS]
    ]
    measure = "cost" if priced else "tokens" if root.usage.total_tokens else "time"
    return Costs(measure, rows, len(ranked) - len(rows))


def _add_shares(call: Result[Any], name: str, shares: dict[str, _StepTotal]) -> None:
    own = spent_since(sum((step.usage for step in call.steps), NOTHING_SPENT), call.usage)
    if not call.steps or own.requests or own.total_tokens or own.cost:
        if call.steps and call.shape in (Shape.LOOP, Shape.GRAPH):
            key = f"{name} (steps not shown)"
            calls = 0
            seconds = 0.0
        else:
            key = name
            calls = 1
            seconds = call.time_taken
        share = shares.setdefault(key, _StepTotal())
        share.calls += calls
        share.seconds += seconds
        share.usage += own
    for step in call.steps:
        _add_shares(step, f"{name}/{step.name}", shares)


def _figures(share: _StepTotal) -> list[str]:
    usage = share.usage
    counts = [
        f"{n:,}" if n else "" for n in (usage.requests, usage.input_tokens, usage.output_tokens)
    ]
    calls = [f"{share.calls:,}", format_duration(share.seconds)] if share.calls else ["", ""]
    return [*calls, *counts, "" if usage.cost == 0 else format_cost(usage.cost)]
