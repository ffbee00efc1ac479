"""Saved evaluations: their rows, and the difference between two."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from loopwright import ConfigError
from loopwright.datasets import Evaluation, FlowEvaluation, RowEvaluation, load_evaluation

from ..service import Refusal
from .visit import Visit

PAGE = 50
_MARK = b'"loopwright evaluation"'  # the format's name, with which such a file begins
_LARGEST_PREVIEW = 2_000_000  # bytes of a file that the list opens for its scores
_MOST_PREVIEWS = 12

_FILTERS: dict[str, Callable[[RowEvaluation], bool]] = {
    "all": lambda row: True,
    "failed": lambda row: not row.passed,
    "passed": lambda row: row.passed,
    "errors": lambda row: row.error is not None,
    "false approvals": lambda row: row.false_approval,
}
_ORDERS: dict[str, Callable[[RowEvaluation], float]] = {
    "score": lambda row: row.score,
    "cycles": lambda row: len(row.drafts),
    "cost": lambda row: row.usage.cost or 0,
}


class SavedFile(NamedTuple):
    path: Path
    time: datetime
    size: int


class Numbered(NamedTuple):
    """A row with its place in the input, by which a link names it. A key may be of any type."""

    number: int
    row: RowEvaluation


def _saved_in(folder: Path | None) -> dict[str, SavedFile]:
    """Return the folder's evaluations by name, newest first. No other file is ever opened whole."""
    found = []
    for path in folder.glob("*.json") if folder else ():
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    is_ours = _MARK in file.read(200)
                if is_ours:
                    facts = path.stat()
                    time = datetime.fromtimestamp(facts.st_mtime, UTC)
                    found.append(SavedFile(path, time, facts.st_size))
    return {each.path.name: each for each in sorted(found, key=lambda s: s.time, reverse=True)}


@lru_cache(maxsize=16)
def _load(saved: SavedFile) -> Evaluation:
    return load_evaluation(saved.path)


async def _open(visit: Visit, name: str) -> Evaluation:
    saved = await run_in_threadpool(_saved_in, visit.console.evaluations)
    if name not in saved:
        raise Refusal(404, "unknown", f"There is no saved evaluation {name!r}.")
    return await run_in_threadpool(_load, saved[name])


def _flow(evaluation: Evaluation, name: str | None) -> FlowEvaluation:
    if name and name not in evaluation:
        raise Refusal(404, "unknown", f"This evaluation has no flow {name!r}.")
    return evaluation[name or next(iter(evaluation))]


def _numbered(flow: FlowEvaluation) -> list[Numbered]:
    return [Numbered(*pair) for pair in enumerate(flow.rows.values(), 1)]


def _paged(visit: Visit, rows: Sequence[Any]) -> dict[str, Any]:
    number = visit.number("page") or 1
    shown = rows[(number - 1) * PAGE : number * PAGE]
    return {"rows": shown, "total": len(rows), "page": number, "page_size": PAGE}


async def list_page(visit: Visit) -> Response:
    def listed() -> list[tuple[SavedFile, Evaluation | None]]:
        found: list[tuple[SavedFile, Evaluation | None]] = []
        for saved in _saved_in(visit.console.evaluations).values():
            evaluation = None
            if len(found) < _MOST_PREVIEWS and saved.size <= _LARGEST_PREVIEW:
                with suppress(ConfigError, OSError):  # its own page says what is wrong with it
                    evaluation = _load(saved)
            found.append((saved, evaluation))
        return found

    return await visit.page("evaluations.html", saved=await run_in_threadpool(listed))


async def page(visit: Visit) -> Response:
    name = visit.needed("name")
    evaluation = await _open(visit, name)
    if "findings" in visit.query:
        return await visit.page("findings.html", name=name, evaluation=evaluation)
    flow = _flow(evaluation, visit.query.get("flow"))
    show = visit.query.get("show", "all")
    sort = visit.query.get("sort", "")
    if show not in _FILTERS or sort.removeprefix("-") not in ("", *_ORDERS):
        raise Refusal(400, "invalid", "The rows cannot be filtered or sorted in that way.")
    every = await run_in_threadpool(_numbered, flow)
    if wanted := visit.query.get("search", "").strip().casefold():
        every = await run_in_threadpool(lambda: [e for e in every if wanted in _words(e.row)])
    rows = [each for each in every if _FILTERS[show](each.row)]
    if order := _ORDERS.get(sort.removeprefix("-")):
        rows.sort(key=lambda each: order(each.row), reverse=sort.startswith("-"))
    return await visit.page(
        "an_evaluation.html",
        name=name,
        evaluation=evaluation,
        flow=flow,
        counts={kind: sum(test(each.row) for each in every) for kind, test in _FILTERS.items()},
        show=show,
        sort=sort,
        **_paged(visit, rows),
    )


def _words(row: RowEvaluation) -> str:
    values = (row.key, *row.input.values(), row.output, row.error or "", row.feedback or "")
    texts = (v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
    return "\n".join(texts).casefold()


async def row_page(visit: Visit) -> Response:
    name = visit.needed("name")
    flow = _flow(await _open(visit, name), visit.query.get("flow"))
    rows = await run_in_threadpool(_numbered, flow)
    if (number := visit.number("number") or 1) > len(rows):
        raise Refusal(404, "unknown", f"This evaluation has only {len(rows):,} rows.")
    return await visit.page("row.html", name=name, flow=flow, row=rows[number - 1].row)


async def difference_page(visit: Visit) -> Response:
    names = [visit.needed("a"), visit.needed("b")]
    one, other = [await _open(visit, name) for name in names]
    before = _flow(one, visit.query.get("a_flow"))
    # Of two files, the same flow. Of one file, two flows.
    likely = [name for name in other if (name == before.name) == (names[0] != names[1])]
    after = _flow(other, visit.query.get("b_flow") or next(iter(likely), None))
    comparison = await run_in_threadpool(other.compare, after, before)
    pairs = await run_in_threadpool(_changed_rows, before, after)
    return await visit.page(
        "difference.html",
        sides=list(zip(("a", "b"), names, (one, other), (before, after), strict=True)),
        comparison=comparison,
        **_paged(visit, pairs),
    )


def _changed_rows(before: FlowEvaluation, after: FlowEvaluation) -> list[tuple[Numbered, Numbered]]:
    """Return the rows whose score changed, the largest falls first."""
    old = {each.row.key: each for each in _numbered(before)}
    new = {each.row.key: each for each in _numbered(after)}
    pairs = [(old[one.key], new[other.key]) for one, other in before.paired_rows(after)]
    changed = [(one, other) for one, other in pairs if one.row.score != other.row.score]
    return sorted(changed, key=lambda pair: pair[1].row.score - pair[0].row.score)
