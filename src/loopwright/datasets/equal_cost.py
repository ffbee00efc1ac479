"""Comparing two flows at the same spending, by capping the cycles of the dearer one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from ..core.values.usage import Usage
from .results import Estimate, FlowEvaluation, as_run, runs_by_row

Unit = Literal["cost", "total_tokens", "requests"]


def capped(flow: FlowEvaluation, cycles: int | None) -> Estimate:
    """Return the flow under a cap, or as it ran if the cap would not have bound it."""
    if cycles is None or cycles > len(flow.by_cycle):
        return as_run(flow)
    return flow.by_cycle[cycles - 1]


def unit_of(*usages: Usage) -> Unit | None:
    """Return the best measure of spending that all of these have, if anything was spent."""
    units: tuple[Unit, ...] = ("cost", "total_tokens", "requests")
    for unit in units:
        amounts = [getattr(usage, unit) for usage in usages]
        if None not in amounts and any(amounts):
            return unit
    return None


def at_equal_cost(
    flows: Sequence[FlowEvaluation], cycles: int | None
) -> tuple[list[Estimate], str | None]:
    """Cap the dearer of two flows at what the other spends, and say why not if that fails."""
    sides = [capped(flow, cycles) for flow in flows]
    if (unit := unit_of(*(side.usage for side in sides))) is None:
        return sides, "neither flow reported any usage"

    def of_one_repeat(flow: FlowEvaluation, estimate: Estimate) -> float:
        return float(getattr(estimate.usage, unit) / len(runs_by_row(flow)[0]))

    amounts = list(map(of_one_repeat, flows, sides))
    if amounts[0] == amounts[1]:
        return sides, None
    index = amounts.index(max(amounts))
    dearer = flows[index]
    if not dearer.by_cycle:
        return sides, f"{dearer.name} costs more, and has no loop to cap"
    affordable = [
        cap for cap in dearer.by_cycle[:cycles] if of_one_repeat(dearer, cap) <= min(amounts)
    ]
    sides[index] = affordable[-1] if affordable else dearer.by_cycle[0]
    return sides, None if affordable else f"even one cycle of {dearer.name} costs more"
