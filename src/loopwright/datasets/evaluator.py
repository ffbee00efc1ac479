"""Runs and scores flows on rows, in one go for `evaluate` and in stages for `tune`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from ..core.agents.base import AgentLike, BaseAgent
from ..core.agents.functions import as_agent
from ..core.agents.structure import judges_files, outline, unwrapped
from ..core.kernel.call import CURRENT
from ..core.layers.replies import RowReplies, RunReplies, row_sample
from ..core.runtime.semaphore import Semaphore
from ..core.values import checks
from ..core.values.budget import Budget
from ..core.values.changes import FileChanges
from ..core.values.errors import BudgetExceeded, ConfigError, ReplayError
from ..core.values.result import Result
from ..core.values.snapshot import fingerprint
from ..core.values.text import shorten, to_text
from ..core.values.traits import Shape
from ..core.values.usage import NOTHING_SPENT, Usage, spent_since
from .cases import Case, Cases, Column, Rows
from .results import FlowEvaluation, total_usage
from .runner import Runner
from .scoring import Grade, ScoredLoop, Scorer, ScorerLike, TrialScoring, unscored
from .trials import Example, Trial
from .versions import row_name

_EARLY_RUNS = 20  # within which a negative score is refused even before any run has failed


class _Job(NamedTuple):
    number: int
    repeat: int
    flow: str


class _SharedRow:
    """What the runs on one row share, in one repeat."""

    def __init__(self, digest: str, repeat: int, marks: dict[Any, str]) -> None:
        sample = row_sample(digest, repeat)
        self.of_flows = RowReplies(sample, marks)
        # Apart, or a critic that is both observer and scorer would only ever agree with itself.
        self.of_scorer = RowReplies([*sample, "scorer"], marks)
        self.waiting: dict[str, RunReplies] = {}  # by flow, until its run starts
        self.opening = Semaphore(1)


class Evaluator:
    """Scores any flows on any of its rows, as often as it is asked, and pays for no reply twice.

    Use it in a `with` block, and `load` the rows first. A name must stand for one flow throughout.
    The budget among the `options` holds for all that it does. The command reads its `runner`.
    """

    def __init__(
        self,
        scorer: ScorerLike,
        *,
        message: Column = None,
        key: Column = None,
        repeats: int = 1,
        loop: str | None = None,
        failure_score: float | None = None,
        concurrency: int = 16,
        options: Mapping[str, Any],
    ) -> None:
        given = 0 if failure_score is None else failure_score
        if not isinstance(given, int | float) or not math.isfinite(given):
            raise ConfigError(f"failure_score must be a finite number, not {failure_score!r}.")
        self._failure_score = float(given)
        self._has_failure_score = failure_score is not None
        self._scorer = Scorer(scorer, self._failure_score)
        self._sends_whole_rows = message is None
        self.repeats = checks.count("repeats", repeats)
        self._loop = loop
        self.runner = Runner(concurrency, options, evaluates=True)
        needs_files = isinstance(scorer, BaseAgent) and judges_files(scorer)
        if needs_files and not self.runner.workspaces.is_in_use:
            raise ConfigError(
                'The scorer judges files, and the rows have no folder. Pass workspace="repo" '
                "(--workspace repo), or a function that gives each row's."
            )
        self._concurrency = concurrency
        self.cases = Cases(message, key, self.runner.workspaces)
        self._flows: dict[str, BaseAgent[Any, Any]] = {}
        self._loops: dict[str, ScoredLoop | None] = {}
        self._examples: dict[int, Example] = {}
        self._shared: dict[tuple[int, int], _SharedRow] = {}
        self._trials: dict[_Job, Trial] = {}
        self._calls: dict[str, list[Usage]] = defaultdict(list)  # unscored ones, by content
        self._may_share = True  # whether another run may yet want a reply
        self._lowest_score = 0.0
        self._first_failure: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.cases.__exit__(*details)

    async def load(self, rows: Rows) -> None:
        await self.cases.load(rows)
        if not self.cases.count:
            raise ConfigError("There are no rows to evaluate.")

    @property
    def spent(self) -> Usage:
        """What has been paid, for the scorer too."""
        return self.runner.spent

    @property
    def spent_from_scratch(self) -> Usage:
        """What the runs so far cost with shared replies, had none come from a store or a cache."""
        alone = total_usage([trial.ending.usage for trial in self._trials.values()])
        saved = total_usage([each for row in self._shared.values() for each in row.of_flows.saved])
        unscored = total_usage([usage for each in self._calls.values() for usage in each])
        return spent_since(saved, alone) + self.scorer_usage + unscored

    @property
    def scorer_usage(self) -> Usage:
        """What the scorer has cost, a reply from a store or a cache at its first price."""
        alone = total_usage([trial.scorer_usage for trial in self._trials.values()])
        saved = total_usage([each for row in self._shared.values() for each in row.of_scorer.saved])
        return spent_since(saved, alone)

    async def score(
        self,
        flows: Mapping[str, AgentLike] | AgentLike,
        numbers: Sequence[int] | None = None,
        cap: Budget | None = None,
        *,
        is_last: bool = False,
    ) -> dict[str, FlowEvaluation]:
        """Return the flows' figures on the rows with these numbers, or on all.

        Only what is missing is run: new flows, new rows, and runs that a budget cut short. `cap`
        limits the dollars, tokens or requests that this call pays. `is_last` says that no other
        call follows.
        """
        names = self._admit(_named(flows))
        self._may_share = len(self._flows) > 1 or not is_last
        numbers = range(1, self.cases.count + 1) if numbers is None else numbers
        jobs = [job for job in self._in_order(names, numbers, cap) if self._is_missing(job)]
        for shared in self._shared.values():
            shared.waiting.clear()  # left by a call that was cut short
        if jobs:
            await self.runner.work_through(iter(jobs), partial(self._try, names), len(jobs), cap)
        if is_last:
            self.check_scorer()
        examples = [await self.example(number) for number in numbers]
        return {
            name: FlowEvaluation(name, examples, [self._runs(name, number) for number in numbers])
            for name in names
        }

    def check_scorer(self) -> None:
        """Raise `ConfigError` if the scorer has only ever failed."""
        self._scorer.check()

    async def call(
        self, agent: BaseAgent[Any, Any], message: Any, cap: Budget | None = None
    ) -> Result[Any]:
        """Make one call that is not scored, under the same budget, store and cache.

        A failure is the result's `error`. An equal call that comes later is a sample of its own.
        """
        content = fingerprint([agent.name, message])
        digest = fingerprint([content, len(self._calls[content])])[:24]
        case = Case(0, digest, digest, {}, message, None)
        name = row_name(agent.name, digest)
        results: list[Result[Any]] = []

        async def work(_: None) -> None:
            await self.runner.run_row(agent, case, name, results.append)

        await self.runner.work_through(iter([None]), work, 1, cap)
        if not results:  # the seconds ran out as it began
            await work(None)
        self._calls[content].append(results[0].usage)
        return results[0]

    def _runs(self, name: str, number: int) -> list[Trial]:
        return [self._trials[_Job(number, repeat, name)] for repeat in range(self.repeats)]

    def _admit(self, flows: Mapping[str, BaseAgent[Any, Any]]) -> list[str]:
        """Check the flows that are new, and return all the names."""
        new = {name: flow for name, flow in flows.items() if name not in self._flows}
        self._flows |= new
        self._loops |= {name: _loop_of(flow, self._loop) for name, flow in new.items()}
        loop = self._loop
        if loop is not None and all(not each or each.name != loop for each in self._loops.values()):
            names = [each.name for flow in self._flows.values() for each in _possible_loops(flow)]
            raise ConfigError(
                f"No flow has a loop named {loop!r} among its parts."
                f"{checks.nearest(loop, names)} Give that loop name={loop!r}."
            )
        columns = list(self.cases.columns) if self._sends_whole_rows else []
        if len(columns) > 1 and any(map(starts_with_model, new.values())):
            shown = shorten(", ".join(map(str, columns)), 200)
            raise ConfigError(
                f"A model would be sent each whole row ({shown}), and so any column that holds "
                "the answer. Name the column to send, with message= or --message. If all may be "
                "seen, pass message=dict or --message '*'."
            )
        return list(flows)

    def _in_order(
        self, names: Sequence[str], numbers: Sequence[int], cap: Budget | None
    ) -> Iterator[_Job]:
        # Flows that start on a row together mostly wait for one request, so each takes a block of
        # rows in turn. But a budget that runs out should leave few rows half done.
        size = 1 if cap or self.runner.budget or self.runner.shared_meters else self._concurrency
        for start in range(0, len(numbers), size):
            for repeat in range(self.repeats):
                for name in names:
                    for number in numbers[start : start + size]:
                        yield _Job(number, repeat, name)

    def _is_missing(self, job: _Job) -> bool:
        return job not in self._trials or self._trials[job].is_out_of_budget

    async def _try(self, names: Sequence[str], job: _Job) -> None:
        results: list[Result[Any]] = []
        try:
            case = await self.cases.case(job.number)
            shared = await self._open_row(case, job, names)
            replies = shared.waiting.pop(job.flow)
            flow = self._flows[job.flow]
            # Knowing a request means hashing it, which is wasted if nobody could want its reply.
            wanted = replies if self._may_share or self.runner.keeps_replies else None
            await self.runner.run_row(flow, case, replies.name, results.append, replies=wanted)
            if isinstance(results[0].error, ReplayError):  # a score of 0 would blame the flow
                raise results[0].error
            case = await self.cases.case(job.number)  # the flow may have changed its own copy
            scoring = TrialScoring(
                _RunScorer(self._scorer, self.runner, case, shared, replies), self._failure_score
            )
            self._trials[job] = await scoring.trial(results[0], self._loops[job.flow])
        except BaseException:  # the budget's seconds may have run out, which ends no evaluation
            self._trials[job] = unscored(
                results[0] if results else Result(None), self._failure_score
            )
            raise
        self._check_scale(self._trials[job])

    async def example(self, number: int) -> Example:
        if number not in self._examples:
            case = await self.cases.case(number)
            key = str(case.key) if isinstance(case.key, list | dict) else case.key
            # A row's number changes with the file's order, so it is then known by its message.
            identity = f"key {to_text(key)}" if self.cases.is_keyed else case.digest
            self._examples[number] = Example(key, identity, case.row)
        return self._examples[number]

    async def _open_row(self, case: Case, job: _Job, names: Sequence[str]) -> _SharedRow:
        """Gather what a store holds of all the flows' runs on a row, before any of them asks."""
        place = job.number, job.repeat
        if place not in self._shared:
            self._shared[place] = _SharedRow(case.digest, job.repeat, self.runner.model_marks)
        shared = self._shared[place]
        if job.flow in shared.waiting:
            return shared
        async with shared.opening:
            if job.flow in shared.waiting:
                return shared
            opened = {}
            for name in names:
                if self._is_missing(job._replace(flow=name)):
                    run_name = self._run_name(name, case, job.repeat)
                    opened[name] = await self.runner.replies_for(
                        self._flows[name], run_name, shared.of_flows, scorer=shared.of_scorer
                    )
            shared.waiting = opened
        return shared

    def _run_name(self, name: str, case: Case, repeat: int) -> str:
        # The first repeat under the flow's own name is the very run that `run_rows` makes,
        # except on a worker, which keeps the drafts only for an evaluation.
        flow = self._flows[name]
        if (name, repeat) == (flow.name, 0) and not _is_remote(flow):
            return row_name(name, case.digest)
        return row_name(name, fingerprint([case.digest, flow.name, repeat])[:24])

    def _check_scale(self, trial: Trial) -> None:
        """Refuse to score a failure 0 once work that did not fail has scored less.

        While little has been paid, do not wait for a failure, which might come in the last row.
        """
        if self._has_failure_score or trial.is_out_of_budget:
            return
        for scored in trial.scored:
            self._lowest_score = min(self._lowest_score, scored.score)
            self._first_failure = self._first_failure or trial.error or scored.scorer_error
        if self._lowest_score < 0 and (self._first_failure or len(self._trials) <= _EARLY_RUNS):
            failure = f" The first failure was {self._first_failure}" if self._first_failure else ""
            raise ConfigError(
                f"A failure would score 0, and so beat an output with {self._lowest_score:g}. "
                "Pass failure_score= (--failure-score) with a number below any real score."
                f"{failure}"
            )


class _RunScorer:
    """Scores the outputs of one run. Equal outputs of other flows get the same model replies."""

    def __init__(
        self, scorer: Scorer, runner: Runner, case: Case, shared: _SharedRow, run: RunReplies
    ) -> None:
        self._runner = runner
        self._scorer = scorer
        self._case = case
        self._shared = shared
        self._run = run
        self._count = 0

    async def __call__(
        self, output: Any, changes: FileChanges | None
    ) -> tuple[Grade | Exception, Usage]:
        self._count += 1
        name = self._run.name
        replies = RunReplies(
            self._shared.of_scorer, f"{name} {self._count}", f"score {name}", counts_hits=True
        )
        replies.stored_in = self._run.stored_in
        parent = CURRENT.get()
        assert parent is not None
        if (scoring := await self._runner.scoring(self._scorer, replies, output)) is None:
            late = BudgetExceeded("The time ran out before the row was scored.", "seconds", 0)
            return late, NOTHING_SPENT
        with scoring, replies.in_force(parent):
            return await self._scorer.score(output, self._case, changes)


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


def starts_with_model(flow: BaseAgent[Any, Any]) -> bool:
    """Say whether a model gets the flow's message as it is."""
    shape, parts, _, arrows = outline(flow)
    if shape in (Shape.MODEL, Shape.GRAPH, Shape.MAP):
        return shape is Shape.MODEL
    if shape is None and not list(arrows()):  # a user's flow may hand it to any of its parts
        return any(map(starts_with_model, parts))
    # A part that only chooses the way hands the message on as it came.
    first = {arrow.target for arrow in arrows() if arrow.source is None}
    chosen = {arrow.target for arrow in arrows() if arrow.choice and arrow.source in first}
    return any(starts_with_model(part) for n, part in enumerate(parts) if n in first | chosen)


def _is_remote(flow: BaseAgent[Any, Any]) -> bool:
    return outline(unwrapped(flow)).shape is Shape.REMOTE
