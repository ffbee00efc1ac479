"""`loopwright batch`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, get_args

import click

from ...datasets.batch import Batch, BatchSummary
from ...datasets.batch_output import IfChanged
from ...observe.formatting import format_count, one_line
from ...observe.status import Status
from ..exits import CODES, FAILURE, CommandError, echo_stderr
from ..loading import load_flow
from ..options import take_spending
from ..outcome import resume_command
from ..rows import OLD_FILE, RowsJob, Work, rows_options
from ..streams import print_result, redirect_user_output


@click.command()
@click.argument("target", metavar="FLOW")
@click.argument("rows", type=OLD_FILE)
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="For the rows and their results: CSV or TSV by its suffix, else JSON Lines.",
)
@click.option(
    "--if-changed",
    type=click.Choice(get_args(IfChanged)),
    default="refuse",
    help="What to do if --out holds rows that another version of the flow made.",
)
@rows_options
def batch(target: str, rows: Path, out: Path, if_changed: IfChanged, **settings: Any) -> None:
    """Run a flow on each row of a CSV, TSV, Excel or JSON file.

    The same command again goes on with the rows that are missing, mended or failed.
    """
    job = RowsJob(take_spending(settings), **settings)
    batches = list[Batch]()

    def start(options: dict[str, Any]) -> Work[BatchSummary]:
        batches.append(each := Batch(flow, job.concurrency, options))
        return each.runner, each.run(job.rows(rows), job.message, job.key, out, if_changed)

    with redirect_user_output():
        flow = load_flow(target)
        job.execute(start, "rows")
    summary = batches[0].summary
    runner = batches[0].runner
    if not (job.signals or runner.total or summary.skipped):
        raise CommandError(f"{rows} has no rows.")
    for key, error in summary.errors.items():
        echo_stderr(f"Row {one_line(key, 80)} failed: {one_line(error, 300)}")
    if summary.paused and job.store:
        resume = resume_command(target, "RUN_ID", job.store)
        echo_stderr(f"Answer a paused row with the ids in {out}, and run this again:")
        echo_stderr(f"  {resume} --answer ID VALUE")
    if summary.skipped and not job.quiet:
        echo_stderr(f"{format_count(summary.skipped, 'row')} had ended in {out} already.")
    if job.signals:
        echo_stderr("Interrupted. Run the same command again to go on.")
    print_result(str(summary))
    status: Status = (
        "paused" if summary.paused else "incomplete" if summary.incomplete else "finished"
    )
    job.exit(FAILURE if summary.failed else CODES[status])
