"""`evaluate`: flows on the same rows, scored by something other than their own observers."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from ..core.agents.base import AgentLike
from ..core.values import checks
from ..core.values.errors import BudgetExceeded, ConfigError
from ..core.values.usage import NOTHING_SPENT, Usage
from ..core.values.warnings import warn
from ..observe.notebook import Page
from .cases import Column, Rows
from .equal_cost import at_equal_cost, capped
from .evaluator import Evaluator
from .findings import Findings
from .results import (
    Comparison,
    FlowEvaluation,
    common_rows,
    examples_of,
    on_common_rows,
    paired,
    trials_of,
    without_rows,
)
from .runner import RowOptions
from .scoring import ScorerLike


class Evaluation(Mapping[str, FlowEvaluation]):
    """What `evaluate` gives: each flow's `FlowEvaluation`, by name. `str()` gives the findings.

    Attributes:
        rows: How many rows the figures rest on.
        repeats: How often each flow ran on each.
        spent: What was paid, for the scorer too. A reply that flows shared counts once, and one
            from a cache or a store not at all.
        scorer_usage: What the scorer cost.
        unfinished: The keys of the rows that are left out, because the budget ran out before
            every flow had been scored on them.
    """

    def __init__(
        self,
        flows: Mapping[str, FlowEvaluation],
        spent: Usage = NOTHING_SPENT,
        scorer_usage: Usage = NOTHING_SPENT,
        unfinished: Sequence[Any] = (),
    ) -> None:
        self._flows = dict(flows)
        self.spent = spent
        self.scorer_usage = scorer_usage
        self.unfinished = tuple(unfinished)
        self._findings = Findings(list(flows.values()), spent, scorer_usage, len(unfinished))
        self.rows = self._findings.rows
        self.repeats = self._findings.repeats

    def compare(
        self,
        a: str | FlowEvaluation,
        b: str | FlowEvaluation,
        cycles: int | None = None,
        equal_cost: bool = False,
    ) -> Comparison:
        """Pair two flows by the keys that both have, with any loop of theirs capped at `cycles`.

        A flow is a name, or a part of another evaluation. `equal_cost` caps the dearer flow at the
        cycles that the other's spending would buy, in dollars, or else in tokens or requests.
        Raises `ConfigError` if no cap can do that, or if the flows have no row in common.
        """
        flows = on_common_rows(self._flow(a), self._flow(b))
        if cycles is not None:
            checks.count("cycles", cycles)
        if not equal_cost:
            return paired(*(capped(flow, cycles) for flow in flows))
        sides, obstacle = at_equal_cost(flows, cycles)
        if obstacle is not None:
            raise ConfigError(
                f"{flows[0].name!r} and {flows[1].name!r} cannot be compared at equal cost: "
                f"{obstacle}. Leave out equal_cost to compare them as they ran, or pass cycles=."
            )
        return paired(*sides)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file for `load_evaluation`. It holds the rows, outputs and drafts."""
        from .saved import save_evaluation

        save_evaluation(self, path)

    def to_html(self, *, standalone: bool = True) -> str:
        """Return the page that `report(evaluation)` writes, or its body for a page of your own."""
        from .page import evaluation_page

        return evaluation_page(self._findings, standalone=standalone)

    def _repr_html_(self) -> str:
        return Page(self.to_html())._repr_html_()

    def _flow(self, flow: str | FlowEvaluation) -> FlowEvaluation:
        if isinstance(flow, FlowEvaluation):
            return flow
        if isinstance(flow, Evaluation):
            raise ConfigError(
                f"Name one flow of the other evaluation: other[{next(iter(flow))!r}]."
            )
        checks.choice("The flow", flow, self._flows)
        return self[flow]

    def __getitem__(self, name: str) -> FlowEvaluation:
        return self._flows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._flows)

    def __len__(self) -> int:
        return len(self._flows)

    def __str__(self) -> str:
        return str(self._findings)

    def __repr__(self) -> str:
        means = ", ".join(f"{name!r}: {flow.mean:.4g}" for name, flow in self.items())
        return f"Evaluation({{{means}}}, rows={self.rows})"


def findings_of(evaluation: Evaluation) -> Findings:
    return evaluation._findings


async def evaluate(
    flows: Mapping[str, AgentLike] | AgentLike,
    rows: Rows,
    *,
    scorer: ScorerLike,
    message: Column = None,
    key: Column = None,
    repeats: int = 1,
    loop: str | None = None,
    failure_score: float | None = None,
    concurrency: int = 16,
    **options: Unpack[RowOptions],
) -> Evaluation:
    """Run each flow on every row, and score its output and each draft of its loop.

    Flows that make the same request on a row share its reply. `rows`, `message`, `key`,
    `concurrency` and the options of a call are as in `run_rows`. Raises `ConfigError` for a scorer
    that never works, `BudgetExceeded` if the budget covers not one row, and `ReplayError` if a
    store or a cache that may only replay does not fit the flow.

    Args:
        flows: The flows by name, or one flow.
        scorer: A plain or async function of the output and the row, or a judge such as a `Critic`.
            It returns a number, a bool, a `Verdict`, or a dict of those whose first ranks the
            flows. Higher is better. What its agents cost is kept apart. With a `workspace`, it
            finds the files of what it scores in `current_call().workspace`.
        repeats: How often each flow runs on each row.
        loop: The name of a loop inside a flow, for `by_cycle` and `what_if`.
        failure_score: The score of a row on which the flow or the scorer failed. It is 0 unless
            some scores are negative, and must then be given.
    """
    evaluator = Evaluator(
        scorer,
        message=message,
        key=key,
        repeats=repeats,
        loop=loop,
        failure_score=failure_score,
        concurrency=concurrency,
        options=options,
    )
    evaluation = await evaluate_with(evaluator, flows, rows)
    for problem in findings_of(evaluation).problems:
        warn(problem)
    return evaluation


async def evaluate_with(
    evaluator: Evaluator,
    flows: Mapping[str, AgentLike] | AgentLike,
    rows: Rows,
    baseline: FlowEvaluation | None = None,
) -> Evaluation:
    """Score the flows on all the rows. A row that the budget cut short says nothing of any flow.

    Rows that could not be compared with the `baseline` are refused before any is run.
    """
    with evaluator:
        await evaluator.load(rows)
        if baseline is not None:
            numbers = range(1, evaluator.cases.count + 1)
            common_rows([await evaluator.example(n) for n in numbers], examples_of(baseline))
        found = await evaluator.score(flows, is_last=True)
    cut = {key for flow in found.values() for key, run in trials_of(flow) if run.is_out_of_budget}
    if len(cut) == evaluator.cases.count:
        refusal = evaluator.runner.refusal
        raise BudgetExceeded(
            f"The budget ran out before any row was scored for every flow ({evaluator.spent}). "
            "Give a larger one. With a store or a cache, what was paid for is kept.",
            refusal.resource if refusal else "",
            refusal.limit if refusal else 0,
        )
    unfinished = [key for key in next(iter(found.values())).scores if key in cut]
    finished = {name: without_rows(flow, cut) for name, flow in found.items()}
    return Evaluation(finished, evaluator.spent, evaluator.scorer_usage, unfinished)
