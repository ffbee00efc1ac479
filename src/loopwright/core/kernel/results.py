"""The results of a call's children: which a loop keeps, and what they say of usage."""

from __future__ import annotations

from typing import Any

from ..values.result import Result
from ..values.stops import StoppedByBudget
from ..values.usage import NOTHING_SPENT, Usage

KEPT_DESCENDANTS = 1000
TRIM_ABOVE = 1100  # so that results are dropped in batches


def trim(result: Result[Any]) -> None:
    """Forget the oldest steps of a result, so that a loop runs in constant memory."""
    span = result.span
    if (kept := span.descendants) <= TRIM_ABOVE:
        return
    steps = result.steps
    dropped = 0
    last = len(steps) - 1
    if kept == len(steps):  # they are all leaves
        dropped = kept - KEPT_DESCENDANTS
        kept = KEPT_DESCENDANTS
    while kept > KEPT_DESCENDANTS and dropped < last:
        kept -= steps[dropped].span.descendants + 1
        dropped += 1
    span.forget_steps(dropped, kept)


def met_budget(result: Result[Any]) -> bool:
    """Say whether a budget stopped this call or one beneath it, in any process."""
    if isinstance(result.stopped, StoppedByBudget) or result.span.hides_refusal:
        return True
    return any(map(met_budget, result.steps))


def is_counted(usage: Usage, result: Result[Any]) -> bool:
    """Whether usage that an agent reports is only its children's, which it passes on.

    Equal figures cannot tell: an agent's own request may cost just what its child's did. So one
    child's usage is known by identity, and the sum of several by its value.
    """
    steps = result.steps
    if usage == NOTHING_SPENT or (len(steps) > 1 and usage == result.usage):
        return True
    return any(usage is each.usage for each in (result, *steps))
