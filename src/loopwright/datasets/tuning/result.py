"""What a tuning found."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.agents.base import BaseAgent
from ...core.agents.parameters.files import as_toml
from ...core.values.errors import ConfigError
from ...core.values.usage import Usage
from ...core.values.warnings import warn
from ...observe.notebook import Page
from ..equal_cost import Unit
from ..results import Comparison, Estimate
from .findings import TuningFindings
from .goals import Goal, TuningVerdict
from .page import tuning_page


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """One flow in a tuning's search. Its figures helped to choose the winner, so they may flatter.

    Attributes:
        changes: How it differs from the baseline. A rival has none.
        score: Its mean on the `rows` that it reached, or `None` if it crashed or never ran.
        cost: The mean for a run, in dollars. With no prices it is in tokens, or else requests.
        dropped: Why it left the race, if it did.
        error: What it crashed with.
    """

    name: str
    flow: BaseAgent[Any, Any] = field(repr=False)
    changes: Mapping[str, Any] = field(repr=False)
    score: float | None
    cost: float | None
    rows: int
    dropped: str | None
    error: str | None


@dataclass(frozen=True, slots=True)
class FinalTest:
    """The winner and the baseline on the held-out rows. `costs` are their means for a run."""

    verdict: TuningVerdict
    winner: Estimate
    baseline: Estimate
    costs: tuple[float, float]
    comparison: Comparison
    rows_needed: int | None
    crash: str | None
    misses_on_cost: bool


class Tuning:
    """What `tune` gives. `str()` says what to change, what that saves, and how sure it is.

    Attributes:
        flow: The flow to use: the winner's, or the baseline if the verdict is `"worse"`.
        name: Its name among the candidates.
        changes: What `replace` takes to make it from the baseline. A rival has none.
        verdict: `"better"`, `"as good"`, `"cannot tell"` or `"worse"`: the winner against the
            baseline, on the held-out rows.
        score: The mean score of `flow` on the held-out rows.
        interval: The 95% interval of `score`.
        comparison: The winner less the baseline, on the held-out rows.
        rows_needed: With `"cannot tell"`, about how many rows in all would tell.
        winner: The candidate that the search chose, whatever the verdict.
        baseline: The flow as it was given.
        candidates: All of them, the baseline first.
        front: Those whose score no other matches for less, from the cheapest up.
        spent: What this call paid, the scorer and `Rewrite` included.
    """

    def __init__(
        self,
        *,
        goal: Goal,
        unit: Unit,
        candidates: Sequence[Candidate],
        winner: Candidate,
        front: Sequence[Candidate],
        test: FinalTest,
        searched: int,
        spent: Usage,
        took: Usage,
        cautions: Sequence[str],
    ) -> None:
        self.candidates = tuple(candidates)
        self.baseline = candidates[0]
        self.winner = winner
        self.front = tuple(front)
        self.spent = spent
        self.verdict = test.verdict
        self.comparison = test.comparison
        self.rows_needed = test.rows_needed
        is_kept = test.verdict != "worse"
        chosen, estimate = (winner, test.winner) if is_kept else (self.baseline, test.baseline)
        self.flow = chosen.flow
        self.name = chosen.name
        self.changes = dict(chosen.changes)
        self.score = estimate.mean
        self.interval = estimate.interval
        self._findings = TuningFindings(self, goal, unit, test, searched, took, tuple(cautions))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters file of `flow`, which `replace` and `--parameters` take.

        It warns if the file cannot make that flow, since a value is one that only code can give.
        """
        Path(path).write_text(as_toml(self.flow), encoding="utf-8")
        if self.changes and not self._is_made_by(path):
            warn(
                f"{path} does not give the tuned flow by itself: it cannot hold a function, "
                "a tool, or a model's server and key. Make those changes in the code: they are "
                f"among {', '.join(self.changes)}."
            )

    def to_html(self) -> str:
        """Return the page that `report(tuning)` writes."""
        return tuning_page(self._findings)

    def _is_made_by(self, path: str | os.PathLike[str]) -> bool:
        try:
            return self.baseline.flow.replace(path).fingerprint() == self.flow.fingerprint()
        except ConfigError:
            return False

    def _repr_html_(self) -> str:
        return Page(self.to_html())._repr_html_()

    def __str__(self) -> str:
        return str(self._findings)

    def __repr__(self) -> str:
        return f"Tuning(name={self.name!r}, verdict={self.verdict!r}, score={self.score:.4g})"
