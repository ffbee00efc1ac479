"""`loopwright eval`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import click

from ...core.agents.base import BaseAgent
from ...datasets.evaluation import Evaluation, Evaluator, findings_of
from ...datasets.findings import Findings
from ...datasets.results import FlowEvaluation, trials_of
from ...datasets.tables import Table, contests_table, cycles_table, flows_table
from ...observe.formatting import one_line
from ..exits import CODES, FAILURE, CommandError, echo_stderr
from ..loading import load_flows, load_function
from ..options import html_option, json_option, take_spending
from ..outcome import write_report
from ..rows import ROWS_FILE, RowsJob, Work, rows_options
from ..streams import print_json, print_result, redirect_user_output


@click.command("eval")
@click.argument("targets", metavar="FLOW...", nargs=-1, required=True)
@click.option("--rows", required=True, type=ROWS_FILE, help="A CSV, TSV or JSON file.")
@click.option("--scorer", required=True, metavar="app.py:score", help="Of the output and the row.")
@click.option("--repeats", type=click.IntRange(1), default=1, metavar="N", help="Runs of each row.")
@click.option("--loop", metavar="NAME", help="The CycleFlow inside a flow to score by cycle.")
@click.option("--failure-score", type=float, default=0, metavar="X", help="Of a failed row (0).")
@click.option("--fail-under", type=float, metavar="X", help="Exit with 1 if a mean is below X.")
@html_option
@json_option
@rows_options
def evaluate(
    targets: tuple[str, ...],
    rows: Path,
    scorer: str,
    repeats: int,
    loop: str | None,
    failure_score: float,
    fail_under: float | None,
    html: Path | None,
    json_: bool,
    **settings: Any,
) -> None:
    """Score flows on the same rows: does the loop help, and is it worth its cost?

    The first flow is compared with each of the others.
    """
    job = RowsJob(take_spending(settings), **settings)

    def start(options: dict[str, Any]) -> Work[Evaluation]:
        each = Evaluator(flows, score, repeats, loop, failure_score, job.concurrency, options)
        return each.runner, each.run(job.rows(rows), job.message, job.key)

    with redirect_user_output():
        flows, score = _named_flows(targets), load_function(scorer, "scorer")
        evaluation = job.execute(start, "runs")
    if evaluation is None:
        kept = job.store or job.spending["cache"]
        hint = "The same command goes on." if kept else "--store or --cache would keep the work."
        echo_stderr(f"Interrupted. {hint}")
        job.exit(FAILURE)
    findings = findings_of(evaluation)
    for flow in findings.flows:
        for key, error in islice(flow.errors.items(), 3):
            echo_stderr(f"{flow.name}, row {one_line(key, 80)}: {one_line(error, 300)}")
    if json_:
        print_json(_as_json(findings))
    else:
        print_result("\n\n".join([*map(_as_text, _tables(findings)), str(evaluation)]))
    if html is not None:
        write_report(evaluation, html)
    if any(trial.is_out_of_budget for flow in findings.flows for _, trial in trials_of(flow)):
        job.exit(CODES["incomplete"])
    low = [f for f in findings.flows if fail_under is not None and round(f.mean, 12) < fail_under]
    for flow in low:
        echo_stderr(f"{flow.name} scores {flow.mean:.4g}, which is under {fail_under:g}.")
    job.exit(FAILURE if low else 0)


def _named_flows(targets: tuple[str, ...]) -> dict[str, BaseAgent[Any, Any]]:
    """Name each flow as the command does, with its file only where two would be alike."""
    if len(set(targets)) < len(targets):
        raise CommandError("A flow is named twice. To run one several times, pass --repeats.")
    names = [target.rpartition(":")[2] for target in targets]
    return {
        name if names.count(name) == 1 else target: flow
        for name, target, flow in zip(names, targets, load_flows(targets), strict=True)
    }


def _tables(findings: Findings) -> Iterator[Table]:
    yield flows_table(findings)
    yield from (cycles_table(findings, f) for f in findings.flows if f.name in findings.loops)
    if findings.contests:
        yield contests_table(findings)


def _as_text(table: Table) -> str:
    rows = [table.head, *table.rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
    return "\n  ".join([table.title, *map(str.rstrip, lines)])


def _as_json(findings: Findings) -> Any:
    comparisons = [
        {"flows": each.names, "equal_cost": each.obstacle is None, **asdict(each.comparison)}
        for each in findings.contests
    ]
    return _finite(
        {
            "rows": findings.rows,
            "repeats": findings.repeats,
            "findings": findings.answers,
            "cautions": findings.cautions,
            "flows": {flow.name: _flow_as_json(flow) for flow in findings.flows},
            "comparisons": comparisons,
            "scorer_usage": asdict(findings.scorer_usage),
        }
    )


def _flow_as_json(flow: FlowEvaluation) -> dict[str, Any]:
    own = ("mean", "interval", "cost", "failed", "false_approvals", "scores", "errors")
    each = ("number", "mean", "interval", "cost", "improved", "worsened", "observer_mean")
    return {name: getattr(flow, name) for name in own} | {
        "usage": asdict(flow.usage),
        "by_cycle": [{name: getattr(cap, name) for name in each} for cap in flow.by_cycle],
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity, so the ends of an unknown interval become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
