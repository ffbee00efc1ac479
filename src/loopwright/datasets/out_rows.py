"""An evaluation's rows as a table or as JSON Lines: a line for each row and flow."""

from __future__ import annotations

from dataclasses import asdict

from ..core.values.text import to_plain
from .evaluation import Evaluation
from .formats import InputColumns
from .out_file import OutFile

VERSION = 1

_OUTCOME = ("flow", "output", "score", "passed", "false_approval", "feedback", "cycles", "error")
_USAGE = ("requests", "input_tokens", "output_tokens", "cost")


def write_rows(evaluation: Evaluation, file: OutFile) -> None:
    """Replace the file's contents with every row, in the order of the input."""
    flows = list(evaluation.values())
    metrics = {name: f"metric.{name}" for flow in flows for name in flow.metrics}
    fields = [*_OUTCOME, *metrics.values(), *_USAGE, "run_id", "version"]
    columns = dict.fromkeys(column for row in flows[0].rows.values() for column in row.input)
    inputs = InputColumns(columns, [*fields, "usage"])
    with file, file.rewriting(inputs.names, fields):
        for place, key in enumerate(flows[0].rows):
            for flow in flows:
                row = flow.rows[key]
                outcome = {
                    "flow": flow.name,
                    "output": to_plain(row.output),
                    "score": row.score,
                    "passed": row.passed,
                    "false_approval": row.false_approval,
                    "feedback": row.feedback,
                    "cycles": len(row.drafts),
                    "error": row.error,
                    **{field: row.metrics.get(name) for name, field in metrics.items()},
                    "usage": asdict(row.usage),
                    "run_id": row.run_id,
                    "version": VERSION,
                }
                file.write({"key": key} | inputs.of(row.input) | outcome, place)
