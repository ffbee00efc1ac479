"""An evaluation as a JSON file.

It is one object with `format` and `version`, the evaluation's `spent`, `scorer_usage` and
`unfinished`, its `rows` and its `flows`. A row has its `key`, its `input` and the `identity` by
which it is paired. A flow has its `name` and `rows`: for each row, a run for each repeat, as
`_trial_to_json` writes it. A usage is a list, as in a journal.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ..core.journal.format.entries import stopped_from_json, stopped_to_json, usage_to_json
from ..core.journal.history import records_from_json, records_to_json
from ..core.values.changes import changes_from_json, changes_to_json
from ..core.values.errors import ConfigError
from ..core.values.loop_rules import LoopRules
from ..core.values.snapshot import snapshot
from ..core.values.text import to_plain
from ..core.values.usage import Usage
from .evaluation import Evaluation
from .results import FlowEvaluation, examples_of, runs_by_row
from .trials import Example, Scored, Trial

FORMAT = "loopwright evaluation"
VERSION = 1

SavedObject = dict[str, Any]


def save_evaluation(evaluation: Evaluation, path: str | os.PathLike[str]) -> None:
    """Write the file whole or not at all, since it may replace the only baseline."""
    first = next(iter(evaluation.values()))
    document = {
        "format": FORMAT,
        "version": VERSION,
        "spent": usage_to_json(evaluation.spent),
        "scorer_usage": usage_to_json(evaluation.scorer_usage),
        "unfinished": to_plain(evaluation.unfinished),
        "rows": list(map(_example_to_json, examples_of(first))),
        # Where order matters there is a list, since a formatter may sort an object's keys.
        "flows": [
            {"name": name, "rows": [list(map(_trial_to_json, row)) for row in runs_by_row(flow)]}
            for name, flow in evaluation.items()
        ],
    }
    text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(f"{text}\n".encode(errors="backslashreplace"))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load_evaluation(path: str | os.PathLike[str]) -> Evaluation:
    """Read what `Evaluation.save` wrote. Rows, outputs and drafts come in their JSON form.

    Raises `ConfigError` for any other file, and `OSError` from reading.
    """
    name = repr(os.fspath(path))
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{name} is not a saved evaluation, or is cut off: it is not JSON ({error})."
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ConfigError(
            f"{name} is not a saved evaluation. Write one with evaluation.save(path) or --save."
        )
    if document.get("version") != VERSION:
        raise ConfigError(
            f"{name} has version {document.get('version')!r} of the format, and this release "
            f"reads version {VERSION}. Upgrade loopwright."
        )
    try:
        return _evaluation(document)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"The saved evaluation {name} is damaged ({type(error).__name__}: {error}). "
            "Restore the file, or evaluate again."
        ) from None


def _evaluation(document: SavedObject) -> Evaluation:
    examples = [Example(row["key"], row["identity"], row["input"]) for row in document["rows"]]
    flows = {}
    for flow in document["flows"]:
        name = flow["name"]
        rows = flow["rows"]
        if len(rows) != len(examples):
            raise ValueError(f"{name!r} has {len(rows)} of {len(examples)} rows")
        flows[name] = FlowEvaluation(name, examples, [list(map(_trial, row)) for row in rows])
    spent = Usage(*document["spent"])
    return Evaluation(flows, spent, Usage(*document["scorer_usage"]), document["unfinished"])


def _example_to_json(example: Example) -> SavedObject:
    # A snapshot shows an object by its class, so that no client's key gets into the file.
    row = {str(name): to_plain(snapshot(value)) for name, value in example.row.items()}
    return {"key": example.key, "identity": example.identity, "input": row}


def _trial_to_json(trial: Trial) -> SavedObject:
    entry = {
        "ending": _scored_to_json(trial.ending),
        "error": trial.error,
        "out_of_budget": trial.is_out_of_budget,
        "output": to_plain(trial.output),
        "feedback": trial.feedback,
        "metrics": list(trial.metrics.items()),
        "run_id": trial.run_id,
        "approved": trial.approved and _scored_to_json(trial.approved),
        "many_loops": trial.has_many_loops,
    }
    if trial.changes is not None:
        entry["changes"] = changes_to_json(trial.changes)
    if trial.records:
        entry["loop"] = {
            "cycles": records_to_json(list(trial.records)),
            "drafts": {n: _scored_to_json(each) for n, each in trial.drafts.items()},
            "replies": {n: _scored_to_json(each) for n, each in trial.reply_scores.items()},
            "stopped": trial.stopped and stopped_to_json(trial.stopped),
            "returns": trial.rules.returns,
            "whole_flow": trial.is_whole_flow,
        }
    return entry


def _trial(entry: SavedObject) -> Trial:
    loop: SavedObject = {}
    if found := entry.get("loop"):
        loop = {
            "records": tuple(records_from_json(found["cycles"])),
            "drafts": {int(n): _scored(each) for n, each in found["drafts"].items()},
            "reply_scores": {int(n): _scored(each) for n, each in found["replies"].items()},
            "stopped": found["stopped"] and stopped_from_json(found["stopped"]),
            "rules": LoopRules(returns=found["returns"]),
            "is_whole_flow": found["whole_flow"],
        }
    return Trial(
        ending=_scored(entry["ending"]),
        error=entry["error"],
        is_out_of_budget=entry["out_of_budget"],
        output=entry["output"],
        changes=changes_from_json(entry.get("changes")),
        feedback=entry["feedback"],
        metrics=dict(entry["metrics"]),
        run_id=entry["run_id"],
        approved=entry["approved"] and _scored(entry["approved"]),
        has_many_loops=entry["many_loops"],
        **loop,
    )


def _scored_to_json(scored: Scored) -> SavedObject:
    rating = scored.observer_score
    entry = {
        "score": scored.score,
        "usage": usage_to_json(scored.usage),
        "observer_score": None if rating is None else to_plain(float(rating)),
        "passed": scored.passed,
        "scorer_error": scored.scorer_error,
    }
    return {name: value for name, value in entry.items() if value is not None}


def _scored(entry: SavedObject) -> Scored:
    rating = entry.get("observer_score")
    return Scored(
        float(entry["score"]),
        None if rating is None else float(rating),  # an infinite one is stored as text
        Usage(*entry["usage"]),
        entry.get("passed"),
        entry.get("scorer_error"),
    )
