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
from ...core.values.errors import BudgetExceeded
from ...datasets.evaluation import Evaluation, evaluate_with, findings_of
from ...datasets.evaluator import Evaluator
from ...datasets.findings import Findings, is_clear
from ...datasets.out_file import OutFile
from ...datasets.out_rows import write_rows
from ...datasets.results import Comparison, FlowEvaluation, trials_of
from ...datasets.saved import load_evaluation
from ...datasets.tables import Table, confusion_table, cycles_table, flows_table, matchups_table
from ...observe.formatting import escape_controls, format_count, one_line
from ..exits import CODES, FAILURE, CommandError, echo_stderr
from ..loading import load_flows, load_function
from ..options import html_option, json_option, take_spending
from ..outcome import write_report
from ..rows import (
    NEW_FILE,
    OLD_FILE,
    RowsJob,
    Work,
    check_files,
    file_errors,
    names_for,
    rows_options,
)
from ..streams import print_json, print_result, redirect_user_output


@click.command("eval")
@click.argument("targets", metavar="FLOW...", nargs=-1, required=True)
@click.option("--rows", required=True, type=OLD_FILE, help="A CSV, TSV, Excel or JSON file.")
@click.option("--scorer", required=True, metavar="app.py:score", help="A function, or a judge.")
@click.option("--repeats", type=click.IntRange(1), default=1, metavar="N", help="Runs of each row.")
@click.option("--loop", metavar="NAME", help="The CycleFlow inside a flow to score by cycle.")
@click.option("--failure-score", type=float, metavar="X", help="Of a failed row (0).")
@click.option("--out", type=NEW_FILE, help="Gets a line for each row and flow: CSV, TSV or JSONL.")
@click.option("--save", type=NEW_FILE, help="Keep the evaluation in this JSON file.")
@click.option("--baseline", type=OLD_FILE, help="A saved evaluation to compare with.")
@click.option("--fail-if-worse", is_flag=True, help="Exit with 1 if clearly below the baseline.")
@click.option("--fail-under", type=float, metavar="X", help="Exit with 1 if the mean is below X.")
@html_option
@json_option
@rows_options
def evaluate(
    targets: tuple[str, ...],
    rows: Path,
    scorer: str,
    repeats: int,
    loop: str | None,
    failure_score: float | None,
    out: Path | None,
    save: Path | None,
    baseline: Path | None,
    fail_if_worse: bool,
    fail_under: float | None,
    html: Path | None,
    json_: bool,
    **settings: Any,
) -> None:
    """Score flows on the same rows: which is best, does its loop help, and is it worth its cost?

    The first flow is compared with each of the others and with the baseline, and only it can fail
    a gate.
    """
    job = RowsJob(take_spending(settings), **settings)
    if fail_if_worse and baseline is None:
        raise CommandError("--fail-if-worse needs --baseline FILE, which an earlier --save wrote.")
    written = {"--out": out, "--save": save, "--html": html}
    check_files({"--rows": rows, "--baseline": baseline}, written)
    out_file = None if out is None else OutFile(out)
    earlier = None if baseline is None else load_evaluation(baseline)

    def start(options: dict[str, Any]) -> Work[Evaluation]:
        evaluator = Evaluator(
            score,
            message=job.message,
            key=job.key,
            repeats=repeats,
            loop=loop,
            failure_score=failure_score,
            concurrency=job.concurrency,
            options=options,
        )
        return evaluator.runner, evaluate_with(evaluator, flows, job.rows(rows), before)

    with redirect_user_output():
        flows = _named_flows(targets)
        score = load_function(scorer, "scorer")
        name = next(iter(flows))
        # The flow of that name, or else the first, which the gates applied to then.
        before = None if earlier is None else earlier.get(name, next(iter(earlier.values())))
        try:
            evaluation = job.execute(start, "runs")
        except BudgetExceeded as error:
            raise CommandError(str(error), CODES["incomplete"]) from None
    if evaluation is None:
        job.exit_interrupted()
    change = None if before is None else evaluation.compare(name, before)
    _show(evaluation, before, change, as_json=json_)
    failures = list(_failed_gates(evaluation[name], fail_under, change if fail_if_worse else None))
    # A baseline that a bad run replaced would let the next bad run pass.
    replaces_baseline = save and baseline and save.resolve() == baseline.resolve()
    if replaces_baseline and (failures or evaluation.unfinished):
        echo_stderr(f"{save} is left as it was, since this evaluation did not pass.")
        save = None
    _write_files(evaluation, save, out_file, html)
    if evaluation.unfinished:
        job.exit(CODES["incomplete"])
    for failure in failures:
        echo_stderr(failure)
    job.exit(FAILURE if failures else 0)


def _show(
    evaluation: Evaluation,
    before: FlowEvaluation | None,
    change: Comparison | None,
    *,
    as_json: bool,
) -> None:
    findings = findings_of(evaluation)
    for flow in findings.featured:
        for key, error in islice(flow.errors.items(), 3):
            echo_stderr(f"{flow.name}, row {one_line(key, 80)}: {one_line(error, 300)}")
    if as_json:
        print_json(_as_json(findings, change))
        return
    parts = [str(evaluation), *map(str, _tables(findings))]
    if before is not None and change is not None:
        parts.append(escape_controls(_of_baseline(findings, before, change)))
    print_result("\n\n".join(parts))


def _of_baseline(findings: Findings, before: FlowEvaluation, change: Comparison) -> str:
    verdict = "shows no clear change from"
    if is_clear(change):
        verdict = f"is clearly {'better' if change.difference > 0 else 'worse'} than"
    rows = format_count(change.wins + change.losses + change.ties, "row")
    return (
        f"{findings.flows[0].name} {verdict} the baseline's {before.name}: "
        f"{findings.difference(change)}. Of {rows} in common, {change.wins:,} rose and "
        f"{change.losses:,} fell."
    )


def _failed_gates(
    flow: FlowEvaluation, fail_under: float | None, change: Comparison | None
) -> Iterator[str]:
    if all(trial.error for _, trial in trials_of(flow)):
        yield f"{flow.name} has an error on every row."
    if fail_under is not None and round(flow.mean, 12) < fail_under:
        yield f"{flow.name} scores {flow.mean:.4g}, which is under {fail_under:g}."
    if change is not None and change.difference < 0 and is_clear(change):
        yield f"{flow.name} scores {-change.difference:.4g} less than the baseline."


def _write_files(
    evaluation: Evaluation, save: Path | None, out: OutFile | None, html: Path | None
) -> None:
    with file_errors():
        if save is not None:
            evaluation.save(save)
        if out is not None:
            write_rows(evaluation, out)
    if html is not None:
        write_report(evaluation, html)


def _named_flows(targets: tuple[str, ...]) -> dict[str, BaseAgent[Any, Any]]:
    if len(set(targets)) < len(targets):
        raise CommandError("A flow is named twice. To run one several times, pass --repeats.")
    return dict(zip(names_for(targets), load_flows(targets), strict=True))


def _tables(findings: Findings) -> Iterator[Table]:
    if len(findings.flows) == 1:  # several are ranked among the findings
        yield flows_table(findings)
    for flow in findings.featured:
        if flow.name in findings.loops:
            yield cycles_table(findings, flow)
        if table := confusion_table(flow):
            yield table
    if findings.matchups:
        yield matchups_table(findings)


def _as_json(findings: Findings, change: Comparison | None) -> Any:
    comparisons = [
        {"flows": each.names, "equal_cost": each.obstacle is None, **asdict(each.comparison)}
        for each in findings.matchups
    ]
    return _finite(
        {
            "rows": findings.rows,
            "repeats": findings.repeats,
            "findings": findings.answers,
            "cautions": findings.cautions,
            "flows": {flow.name: _flow_as_json(flow) for flow in findings.flows},
            "comparisons": comparisons,
            "ranking": [flow.name for flow in findings.ranked],
            "baseline": change and asdict(change),
            "spent": asdict(findings.spent),
            "scorer_usage": asdict(findings.scorer_usage),
        }
    )


def _flow_as_json(flow: FlowEvaluation) -> dict[str, Any]:
    own = ("mean", "interval", "cost", "failed", "false_approvals", "metrics", "scores", "errors")
    each = ("number", "mean", "interval", "cost", "improved", "worsened", "observer_mean")
    return {name: getattr(flow, name) for name in own} | {
        "usage": asdict(flow.usage),
        "confusion": flow.confusion and asdict(flow.confusion),
        "by_cycle": [{name: getattr(cap, name) for name in each} for cap in flow.by_cycle],
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity, so the ends of an unknown interval become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
