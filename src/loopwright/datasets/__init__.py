"""Run a flow over many rows, measure whether its loop is worth the money, and tune it.

Where to look:

    files.py                   picks a reader: `delimited.py`, `workbook.py` or `json_rows.py`. The
                               two for tables share `header.py` and `records.py`
    cases.py                   checks the rows before any runs, and holds them on disk
    runner.py, versions.py     run rows beneath one call, each under an id with the flow's version
    out_file.py, formats.py    write any results beside their rows, safely and in order
    batch_output.py, lines.py  a batch's own fields, and which of its earlier lines stay
    evaluator.py               scores any flows on any rows, and holds the replies that they share
    scoring.py, trials.py      score one run and its drafts, and say how stricter rules would end it
    results.py, stats.py       a flow's figures; `equal_cost.py` compares two at the same spending
    findings.py, tables.py     an evaluation in words and tables; `page.py` and `chart.py` draw it
    saved.py, out_rows.py      an evaluation as a file to load, and as a line for each row
    tuning/                    `tune`, on the same evaluator
"""

from typing import TYPE_CHECKING

from ..core.layers.cache import Cache
from ..core.values.lazy import lazy_exports

if TYPE_CHECKING:
    from .batch import BatchSummary, run_rows
    from .evaluation import Evaluation, evaluate
    from .files import read_rows
    from .results import (
        Comparison,
        Confusion,
        CycleEstimate,
        Estimate,
        FlowEvaluation,
        RowEvaluation,
        ScoredDraft,
    )
    from .saved import load_evaluation
    from .tuning.result import Candidate, Tuning
    from .tuning.rewrite import Rewrite
    from .tuning.tuner import tune
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        batch="BatchSummary run_rows",
        evaluation="Evaluation evaluate",
        files="read_rows",
        results="Comparison Confusion CycleEstimate Estimate FlowEvaluation RowEvaluation "
        "ScoredDraft",
        saved="load_evaluation",
        **{
            "tuning.result": "Candidate Tuning",
            "tuning.rewrite": "Rewrite",
            "tuning.tuner": "tune",
        },
    )

__all__ = [
    "BatchSummary",
    "Cache",
    "Candidate",
    "Comparison",
    "Confusion",
    "CycleEstimate",
    "Estimate",
    "Evaluation",
    "FlowEvaluation",
    "Rewrite",
    "RowEvaluation",
    "ScoredDraft",
    "Tuning",
    "evaluate",
    "load_evaluation",
    "read_rows",
    "run_rows",
    "tune",
]
