"""`evaluate`: flows on the same rows, scored by something other than their own observers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Unpack

from ..core.agents.base import AgentLike, BaseAgent, outline, unwrapped
from ..core.agents.functions import as_agent
from ..core.agents.options import CallOptions
from ..core.values import checks
from ..core.values.errors import ConfigError, ReplayError
from ..core.values.result import Result
from ..core.values.snapshot import fingerprint
from ..core.values.text import shorten
from ..core.values.traits import Shape
from ..core.values.usage import Usage
from ..core.values.warnings import warn
from ..observe.notebook import Page
from .cases import Cases, Column, Rows
from .findings import Findings
from .page import evaluation_page
from .results import Comparison, FlowEvaluation, at_equal_cost, capped, paired
from .runner import Runner
from .scoring import ScoredLoop, Scorer, TrialScoring, unscored
from .trials import Trial


class Evaluation(Mapping[str, FlowEvaluation]):
    """What `evaluate` gives: each flow's `FlowEvaluation`, by name. `str()` gives the findings.

    `rows` and `repeats` are counts, and `scorer_usage` is what the scorer spent.
    """

    def __init__(
        self, flows: Mapping[str, FlowEvaluation], rows: int, repeats: int, scorer_usage: Usage
    ) -> None:
        self._flows = dict(flows)
        self.rows = rows
        self.repeats = repeats
        self.scorer_usage = scorer_usage
        self._findings = Findings(list(flows.values()), rows, repeats, scorer_usage)

    def compare(
        self, a: str, b: str, cycles: int | None = None, equal_cost: bool = False
    ) -> Comparison:
        """Pair two flows row by row, with any loop of theirs capped at `cycles`.

        `equal_cost` caps the dearer flow at the cycles that the other's spending would buy, in
        dollars, or else in tokens or requests. If no cap can do that, it takes the nearest and
        warns.
        """
        for name in (a, b):
            checks.choice("The flow", name, self._flows)
        if cycles is not None:
            checks.count("cycles", cycles)
        if not equal_cost:
            return paired(capped(self[a], cycles), capped(self[b], cycles))
        sides, obstacle = at_equal_cost([self[a], self[b]], cycles)
        if obstacle is not None:
            warn(
                f"{a!r} and {b!r} cannot be compared at equal cost: {obstacle}. The comparison's "
                "usage shows what each costs. Evaluate a cheaper or a dearer variant of one."
            )
        return paired(*sides)

    def to_html(self) -> str:
        """Return the page that `report(evaluation)` writes."""
        return evaluation_page(self._findings)

    def _repr_html_(self) -> str:
        return Page(self.to_html())._repr_html_()

    def __getitem__(self, name: str) -> FlowEvaluation:
        return self._flows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._flows)

    def __len__(self) -> int:
        return len(self._flows)

    def __str__(self) -> str:
        return "\n".join([*self._findings.answers, *self._findings.cautions])

    def __repr__(self) -> str:
        means = ", ".join(f"{name!r}: {flow.mean:.4g}" for name, flow in self.items())
        return f"Evaluation({{{means}}}, rows={self.rows})"


def findings_of(evaluation: Evaluation) -> Findings:
    return evaluation._findings


async def evaluate(
    flows: Mapping[str, AgentLike] | AgentLike,
    rows: Rows,
    *,
    scorer: Callable[[Any, Any], Any],
    message: Column = None,
    key: Column = None,
    repeats: int = 1,
    loop: str | None = None,
    failure_score: float = 0,
    concurrency: int = 16,
    **options: Unpack[CallOptions],
) -> Evaluation:
    """Run each flow on every row, and score its output and each draft of its loop.

    `rows`, `message`, `key`, `concurrency` and the options of a call are as in `run_rows`. Raises
    `ConfigError` for a scorer that never works, and `ReplayError` if a store or a cache that may
    only replay does not fit the flow.

    Args:
        flows: The flows by name, or one flow.
        scorer: A plain or async function of the output and the row, which returns a number or a
            bool. Higher is better. It may call agents, whose cost is kept apart.
        repeats: How often each flow runs on each row.
        loop: The name of a loop inside a flow, for `by_cycle` and `what_if`.
        failure_score: The score of a row on which the flow or the scorer failed.
    """
    job = Evaluator(flows, scorer, repeats, loop, failure_score, concurrency, options)
    evaluation = await job.run(rows, message, key)
    for problem in findings_of(evaluation).problems:
        warn(problem)
    return evaluation


class Evaluator:
    """One call of `evaluate`. The command reads its `runner` while it runs."""

    def __init__(
        self,
        flows: Mapping[str, AgentLike] | AgentLike,
        scorer: Callable[[Any, Any], Any],
        repeats: int,
        loop: str | None,
        failure_score: float,
        concurrency: int,
        options: Mapping[str, Any],
    ) -> None:
        self._flows = _named(flows)
        self._loops = {name: _loop_of(flow, loop) for name, flow in self._flows.items()}
        if loop is not None and all(not each or each.name != loop for each in self._loops.values()):
            names = [each.name for flow in self._flows.values() for each in _possible_loops(flow)]
            raise ConfigError(
                f"No flow has a loop named {loop!r} among its parts."
                f"{checks.nearest(loop, names)} Give that loop name={loop!r}."
            )
        if not isinstance(failure_score, int | float) or not math.isfinite(failure_score):
            raise ConfigError(f"failure_score must be a finite number, not {failure_score!r}.")
        self._scorer = Scorer(scorer)
        self._repeats = checks.count("repeats", repeats)
        self._failure_score = float(failure_score)
        self._keys: dict[int, Any] = {}
        self._trials: dict[tuple[int, int, str], Trial] = {}
        self.runner = Runner(concurrency, options, evaluates=True)

    async def run(self, rows: Rows, message: Column, key: Column) -> Evaluation:
        repeats = range(self._repeats)
        with Cases(message, key) as cases:
            await cases.load(rows)
            if not cases.count:
                raise ConfigError("There are no rows to evaluate.")
            if message is None:
                self._refuse_to_show_answers(list(cases.columns))
            # Row by row, so that a budget which runs out cuts every flow short alike.
            jobs = ((n, r, name) for n in cases.pending() for r in repeats for name in self._flows)
            total = cases.count * self._repeats * len(self._flows)
            await self.runner.work_through(jobs, partial(self._try, cases), total)
        self._scorer.check()
        numbers = sorted(self._keys)
        keys = [self._keys[number] for number in numbers]
        flows = {
            name: FlowEvaluation(
                name, keys, [[self._trials[n, r, name] for r in repeats] for n in numbers]
            )
            for name in self._flows
        }
        return Evaluation(flows, len(keys), self._repeats, self._scorer.usage)

    def _refuse_to_show_answers(self, columns: list[Any]) -> None:
        if len(columns) > 1 and any(map(_starts_with_model, self._flows.values())):
            names = shorten(", ".join(map(str, columns)), 200)
            raise ConfigError(
                f"A model would be sent each whole row ({names}), and so any column that holds "
                "the answer. Name the column to send, with message= or --message. If all may be "
                "seen, pass message=dict or --message '*'."
            )

    async def _try(self, cases: Cases, job: tuple[int, int, str]) -> None:
        number, repeat, name = job
        case, flow = await cases.case(number), self._flows[name]
        self._keys[number] = str(case.key) if isinstance(case.key, list | dict) else case.key
        # The first repeat under the flow's own name is the very run that `run_rows` makes,
        # except on a worker, which keeps the drafts only for an evaluation.
        is_plain = (name, repeat) == (flow.name, 0) and not _is_remote(flow)
        digest = case.digest if is_plain else fingerprint([case.digest, flow.name, repeat])[:24]
        run_id, results = f"{name}-{digest}", list[Result[Any]]()
        try:
            await self.runner.run_row(flow, case, run_id, results.append)
            if isinstance(results[0].error, ReplayError):  # a score of 0 would blame the flow
                raise results[0].error
            row, cache = (await cases.case(number)).row, self.runner.cache_for(f"score {run_id}")
            score = partial(self._scorer.score, row=row, cache=cache)
            scoring = TrialScoring(score, self._failure_score)
            self._trials[job] = await scoring.trial(results[0], self._loops[name])
        except BaseException:  # the budget's seconds may have run out, which ends no evaluation
            self._trials[job] = unscored(results[0], self._failure_score)
            raise


def _named(flows: Mapping[str, AgentLike] | AgentLike) -> dict[str, BaseAgent[Any, Any]]:
    if isinstance(flows, Mapping) and flows and all(isinstance(name, str) for name in flows):
        return {name: as_agent(flow) for name, flow in flows.items()}
    if isinstance(flows, Mapping | list | tuple):
        raise ConfigError('flows must be one flow, or flows by name: {"loop": refine, "wide": b}.')
    flow = as_agent(flows)
    return {flow.name: flow}


def _loop_of(flow: BaseAgent[Any, Any], name: str | None) -> ScoredLoop | None:
    """Return the loop of this name, or else the flow itself if it may be a loop, or wraps one."""
    whole = unwrapped(flow)
    found = next((each for each in _possible_loops(flow) if each.name == name), whole)
    is_loop = _may_be_loop(found) or _is_remote(found)
    return ScoredLoop(found.name, found is whole) if is_loop else None


def _may_be_loop(flow: BaseAgent[Any, Any]) -> bool:
    """A flow that declares no shape shows whether it is a loop only when it runs."""
    return outline(flow).shape in (Shape.LOOP, None)


def _possible_loops(flow: BaseAgent[Any, Any]) -> Iterator[BaseAgent[Any, Any]]:
    if _may_be_loop(flow):
        yield flow
    for part in outline(flow).parts:
        yield from _possible_loops(part)


def _starts_with_model(flow: BaseAgent[Any, Any]) -> bool:
    """Say whether a model gets the flow's message as it is."""
    shape, parts, _, arrows = outline(flow)
    if shape in (Shape.MODEL, Shape.GRAPH, Shape.MAP):
        return shape is Shape.MODEL
    if shape is None and not list(arrows()):  # a user's flow may hand it to any of its parts
        return any(map(_starts_with_model, parts))
    # A part that only chooses the way hands the message on as it came.
    first = {arrow.target for arrow in arrows() if arrow.source is None}
    chosen = {arrow.target for arrow in arrows() if arrow.choice and arrow.source in first}
    return any(_starts_with_model(part) for n, part in enumerate(parts) if n in first | chosen)


def _is_remote(flow: BaseAgent[Any, Any]) -> bool:
    return outline(unwrapped(flow)).shape is Shape.REMOTE
