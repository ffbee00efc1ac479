"""`loopwright tune`."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...observe.formatting import format_usage
from ..exits import echo_stderr
from ..loading import load_flow, load_flow_as_written, load_function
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

if TYPE_CHECKING:
    from ...datasets.tuning.result import Candidate, Tuning


@click.command("tune")
@click.argument("target", metavar="FLOW")
@click.option("--rows", required=True, type=OLD_FILE, help="A CSV, TSV, Excel or JSON file.")
@click.option("--scorer", required=True, metavar="app.py:score", help="Of the output and the row.")
@click.option("--try", "tries", multiple=True, metavar="KEY=A,B", help="A parameter's values.")
@click.option("--rewrite", multiple=True, metavar="KEY=MODEL", help="Have a model write a text.")
@click.option("--space", type=OLD_FILE, help="A TOML file of both, as cycles = [1, 2, 4].")
@click.option("--rival", multiple=True, metavar="app.py:flow", help="Another flow to try.")
@click.option("--goal", type=click.Choice(["best", "cheapest"]), default="best", show_default=True)
@click.option("--tolerance", type=float, default=0.02, metavar="X", help="Of the score (0.02).")
@click.option("--max-cost", type=float, metavar="X", help="Dollars for a run, on average.")
@click.option("--holdout", type=float, default=0.5, metavar="X", help="Share for the test (0.5).")
@click.option("--max-candidates", type=int, default=100, metavar="N", help="Or it samples (100).")
@click.option("--seed", type=int, default=0, metavar="N", help="Of the split and the sample (0).")
@click.option("--repeats", type=click.IntRange(1), default=1, metavar="N", help="Runs of each row.")
@click.option("--loop", metavar="NAME", help="The loop inside the flow whose drafts Rewrite sees.")
@click.option("--failure-score", type=float, metavar="X", help="Of a failed row (0).")
@click.option("--save", type=NEW_FILE, help="Write the tuned flow's parameters to this TOML file.")
@html_option
@json_option
@rows_options
def tune(
    target: str,
    rows: Path,
    scorer: str,
    tries: tuple[str, ...],
    rewrite: tuple[str, ...],
    space: Path | None,
    rival: tuple[str, ...],
    goal: Any,
    tolerance: float,
    max_cost: float | None,
    holdout: float,
    max_candidates: int,
    seed: int,
    repeats: int,
    loop: str | None,
    failure_score: float | None,
    save: Path | None,
    html: Path | None,
    json_: bool,
    **settings: Any,
) -> None:
    """Search for a better or a cheaper flow, and test the winner on fresh rows.

    With nothing to try, it tries the flow's stop rules.
    """
    from ...datasets.evaluator import Evaluator
    from ...datasets.tuning.space import Space
    from ...datasets.tuning.tuner import Tuner, checked_goal
    from ..space import read_space

    job = RowsJob(take_spending(settings), **settings)
    check_files({"--rows": rows, "--space": space}, {"--save": save, "--html": html})

    def start(options: dict[str, Any]) -> Work[Tuning]:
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
        stack.enter_context(evaluator)

        def announce(stage: str) -> None:
            if not job.quiet:
                spent = format_usage(evaluator.spent)
                echo_stderr(f"{stage} ({spent} so far)" if spent else stage)

        tuner = Tuner(
            candidates,
            checked_goal(goal, tolerance, max_cost),
            evaluator,
            holdout=holdout,
            seed=seed,
            announce=announce,
        )
        return evaluator.runner, tuner.run(job.rows(rows))

    with redirect_user_output(), ExitStack() as stack:
        flow = load_flow(target)
        score = load_function(scorer, "scorer")
        values = read_space(flow, space, tries, rewrite)
        rivals = dict(zip(names_for(rival), map(load_flow_as_written, rival), strict=True))
        candidates = Space(flow, values, rivals, max_candidates, seed)
        tuning = job.execute(start, "runs", knows_total=False)
    if tuning is None:
        job.exit_interrupted()
    if json_:
        print_json(_as_json(tuning))
    else:
        print_result(str(tuning))
    if save is not None:
        with file_errors():
            tuning.save(save)
    if html is not None:
        write_report(tuning, html)
    job.exit(0)


def _as_json(tuning: Tuning) -> dict[str, Any]:
    own = ("name", "changes", "verdict", "score", "interval", "rows_needed")
    return {name: getattr(tuning, name) for name in own} | {
        "findings": str(tuning).splitlines(),
        "comparison": asdict(tuning.comparison),
        "spent": asdict(tuning.spent),
        "winner": tuning.winner.name,
        "front": [each.name for each in tuning.front],
        "candidates": list(map(_candidate_as_json, tuning.candidates)),
    }


def _candidate_as_json(candidate: Candidate) -> dict[str, Any]:
    names = ("name", "changes", "score", "cost", "rows", "dropped", "error")
    return {name: getattr(candidate, name) for name in names}
