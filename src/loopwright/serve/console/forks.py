"""Trying a run again from a point with other parameters, and seeing two runs side by side."""

from __future__ import annotations

from typing import Any

from starlette.responses import Response

from loopwright.stores import StoredRun, fork_points, read_run

from .fields import Field, edits
from .run import WINDOW, read, view_options
from .visit import Visit

_MOST_POINTS = 300


def _parameters(visit: Visit, run: StoredRun) -> dict[str, Any]:
    """Return those of the flow's code, if the console has it, with the run's own over them."""
    flow = visit.console.flows.get(run.info.flow)
    return (flow.parameters() if flow else {}) | dict(run.parameters)


def _fields(visit: Visit, run: StoredRun) -> list[Field]:
    return [Field(key, value) for key, value in _parameters(visit, run).items()]


async def page(visit: Visit) -> Response:
    run = await read_run(visit.needed("id"), store=visit.store, steps=False)
    visit.flow(run.info.flow)
    before = visit.query.get("before", "").removeprefix(f"{run.info.flow}/")
    points = await fork_points(run.info.run_id, store=visit.store)
    fields = _fields(visit, run)
    # What people change most comes first. The rest is folded away.
    usual = [each for each in fields if _is_usual(each) or each.name in run.parameters]
    return await visit.page(
        "fork.html",
        run=run,
        before=before or next(iter(points), ""),
        points=points[-_MOST_POINTS:],
        usual=usual,
        others=[each for each in fields if each not in usual],
    )


def _is_usual(field: Field) -> bool:
    argument = field.name.rpartition(".")[2]
    return "prompt" in argument or argument in ("model", "criteria", "cycles")


async def fork(visit: Visit) -> Response:
    run = await read_run(visit.needed("id"), store=visit.store, steps=False)
    new_id = await visit.flow(run.info.flow).submit_fork(
        run.info.run_id,
        store=visit.store,
        before=visit.form.get("before", "").strip(),
        parameters=edits(_fields(visit, run), visit.form),
        repeat_effects="repeat_effects" in visit.form,
    )
    # The page of cycles on which the two part.
    return visit.redirect("compare", a=run.info.run_id, b=new_id, cycle=visit.number("cycle"))


async def comparison_page(visit: Visit) -> Response:
    first = visit.number("cycle")
    runs = [await read(visit, visit.needed(name), first) for name in ("a", "b")]
    one, other = (_parameters(visit, run) for run in runs)
    keys = one | other if runs[0].info.flow == runs[1].info.flow else {}
    return await visit.page(
        "compare.html",
        runs=runs,
        options=[view_options(visit, run, first) for run in runs],
        window=WINDOW,
        changes=[
            (key, Field(key, one.get(key)).text, Field(key, other.get(key)).text)
            for key in keys
            if one.get(key) != other.get(key)
        ],
    )
