"""Run a flow over many rows, and measure whether its loop is worth the money."""

from ..core.layers.cache import Cache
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

__all__ = [
    "BatchSummary",
    "Cache",
    "Comparison",
    "Confusion",
    "CycleEstimate",
    "Estimate",
    "Evaluation",
    "FlowEvaluation",
    "RowEvaluation",
    "ScoredDraft",
    "evaluate",
    "load_evaluation",
    "read_rows",
    "run_rows",
]
