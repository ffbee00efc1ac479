"""`run_rows`: one flow over a dataset, with an output that survives a crash."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Unpack, get_args

from ..core.agents.base import AgentLike
from ..core.agents.functions import as_agent
from ..core.values import checks
from ..core.values.errors import Paused
from ..core.values.question import Question
from ..core.values.result import Result
from ..core.values.usage import NOTHING_SPENT, Usage
from .batch_output import BatchOutput, IfChanged
from .cases import Case, Cases, Column, Rows
from .lines import describe
from .out_file import OutFile
from .runner import RowOptions, Runner, status_of
from .versions import row_name

_KEPT_ERRORS = 10


@dataclass(frozen=True, slots=True)
class BatchSummary:
    """How many rows of a batch ended in each way, those of earlier runs included.

    Attributes:
        completed: Rows whose result is `completed`.
        incomplete: Rows that a limit, a stall or the budget cut short, or never let start.
        paused: Rows that wait for an answer.
        failed: Rows that raised an error.
        usage: What all these rows cost, whenever that was paid.
        spent: What this call paid.
        skipped: How many rows had ended in `out` already.
        errors: The errors of the first ten rows that failed, as text, by key.
        questions: The open questions of the paused rows.
    """

    completed: int
    incomplete: int
    paused: int
    failed: int
    usage: Usage
    spent: Usage
    skipped: int
    errors: Mapping[str, str] = field(hash=False)
    questions: tuple[Question, ...]

    def __str__(self) -> str:
        return (
            f"{self.completed:,} completed, {self.incomplete:,} cut short, {self.paused:,} paused, "
            f"{self.failed:,} failed; {self.usage}"
        )


async def run_rows(
    flow: AgentLike,
    rows: Rows,
    *,
    message: Column = None,
    key: Column = None,
    out: str | os.PathLike[str] | None = None,
    if_changed: IfChanged = "refuse",
    concurrency: int = 16,
    **options: Unpack[RowOptions],
) -> BatchSummary:
    """Run a flow on each row, in constant memory. Running it again does only what is missing.

    A row that fails is counted, and the others go on. A repeated key or an unknown column raises
    `ConfigError` before any row runs. A `budget` covers what this call spends on all the rows
    together, and with a `store` each row is a run of its own. `workspace` may be a function of the
    row. Each row works in a copy, and `out` gets its `diff` and its `snapshot`.

    A row's run is known by its key and its message, the flow's fingerprint, the `tags` and a
    `context` of plain data. So a store replays nothing that another version of the flow made.

    Args:
        rows: Any iterable of mappings, such as `read_rows(path)`.
        message: A column, or a function of the row. By default the row, or its only column.
        key: A column or a function that tells rows apart. By default they are numbered.
        out: A file for the rows and their results: CSV or TSV by its suffix, else JSON Lines.
        if_changed: What to do if `out` holds another version's rows: `"redo"` or `"keep"` them.
        concurrency: The most rows that run at once.
    """
    return await Batch(flow, concurrency, options).run(rows, message, key, out, if_changed)


class Batch:
    """One call of `run_rows`. The command reads its `runner` and `summary` while it runs."""

    def __init__(self, flow: AgentLike, concurrency: int, options: Mapping[str, Any]) -> None:
        self._flow = as_agent(flow)
        self.runner = Runner(concurrency, options)
        self._out: BatchOutput | None = None
        self._counts: Counter[str] = Counter()
        self._usage = NOTHING_SPENT
        self._skipped = 0
        self._errors: dict[str, str] = {}
        self._questions: list[Question] = []

    @property
    def summary(self) -> BatchSummary:
        counts = self._counts
        return BatchSummary(
            completed=counts["completed"],
            incomplete=counts["incomplete"],
            paused=counts["paused"],
            failed=counts["failed"],
            usage=self._usage,
            spent=self.runner.spent,
            skipped=self._skipped,
            errors=dict(self._errors),
            questions=tuple(self._questions),
        )

    async def run(
        self,
        rows: Rows,
        message: Column,
        key: Column,
        out: str | os.PathLike[str] | None,
        if_changed: IfChanged,
    ) -> BatchSummary:
        checks.choice("if_changed", if_changed, get_args(IfChanged))
        file = None if out is None else OutFile(out)
        self.runner.workspaces.own_data.append(out)
        with ExitStack() as stack:
            cases = stack.enter_context(Cases(message, key, self.runner.workspaces))
            await cases.load(rows)
            if file is not None:
                version = self.runner.version_of(self._flow)
                self._out = BatchOutput(stack.enter_context(file), cases, self._flow.name, version)
                await self._out.keep_earlier(if_changed, self._skip)
            work = partial(self._run_row, cases)
            await self.runner.work_through(cases.pending(), work, cases.count - self._skipped)
        return self.summary

    async def _run_row(self, cases: Cases, number: int) -> None:
        case = await cases.case(number)
        name = row_name(self._flow.name, case.digest)
        version = None if self._out is None else self._out.version_for(number)
        await self.runner.run_row(self._flow, case, name, partial(self._end, case), version)

    def _end(self, case: Case, result: Result[Any]) -> None:
        if self._out is not None:
            self._out.add(case, result)
        status = status_of(result)
        self._counts[status] += 1
        self._usage += result.usage
        if isinstance(result.error, Paused):
            self._questions += result.error.questions
        elif result.error and status == "failed" and len(self._errors) < _KEPT_ERRORS:
            self._errors[str(case.key)] = describe(result.error)

    def _skip(self, status: str, usage: Usage) -> None:
        self._counts[status] += 1
        self._usage += usage
        self._skipped += 1
