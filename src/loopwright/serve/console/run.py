"""One run: watching it, reading its requests, and steering it."""

from __future__ import annotations

from functools import partial
from typing import Any

from starlette.responses import Response

from loopwright import StoppedByBudget
from loopwright.stores import StoredRun, read_run

from ..service import Refusal
from .inbox import QuestionForm
from .visit import LIMITS, Visit

WINDOW = 20  # cycles to a page
_MOST_QUESTIONS = 20


async def read(visit: Visit, run_id: str, first: int | None) -> StoredRun:
    """Read a page of a run's cycles: those from `first` on, or else the latest."""
    cycles = range(first, first + WINDOW) if first else WINDOW
    return await read_run(run_id, store=visit.store, cycles=cycles)


def view_options(visit: Visit, run: StoredRun, first: int | None) -> dict[str, Any]:
    """Return what `run_view` needs in order to draw a run with links to the console's pages."""
    link = partial(visit.link, id=run.info.run_id, cycle=first)
    can_fork = run.info.flow in visit.console.flows
    return {
        "window": True,
        "is_live": run.info.status in ("pending", "running"),
        "fork_link": (lambda path: link("fork", before=path)) if can_fork else None,
        "request_link": lambda sent: link("request", path=sent.path, at=sent.at),
    }


async def page(visit: Visit) -> Response:
    first = visit.number("cycle")
    run = await read(visit, visit.needed("id"), first)
    run_id = run.info.run_id
    if first and not any(call.drafts for _, call in run.result.walk()):
        words = f"This run has no cycle {first:,}: it has not come so far, or it has been pruned."
        raise Refusal(404, "unknown", words)
    questions = await visit.store.questions(run_id=run_id, limit=_MOST_QUESTIONS)
    return await visit.page(
        "a_run.html",
        run=run,
        options=view_options(visit, run, first),
        window=WINDOW,
        questions=list(map(QuestionForm, questions)),
        answers=await visit.store.questions(run_id=run_id, answered=True, limit=_MOST_QUESTIONS),
        can_resume=_can_resume(run),
        limits=_limits(run),
    )


def _can_resume(run: StoredRun) -> bool:
    """Say whether a run could go on, but no supervisor would take it up unasked."""
    if run.info.status == "finished" and not run.result.completed:
        return any(isinstance(call.stopped, StoppedByBudget) for _, call in run.result.walk())
    return run.info.status in ("failed", "cancelled")


def _limits(run: StoredRun) -> dict[str, float]:
    limits = {name: getattr(run.budget, name, None) for name in LIMITS}
    return {name: limit for name, limit in limits.items() if limit is not None}


async def request_page(visit: Visit) -> Response:
    run_id = visit.needed("id")
    path = visit.needed("path")
    # By the cycle in its path, so that the link still holds when the run has moved on.
    numbers = (step.removeprefix("cycle ") for step in path.split("/") if step.startswith("cycle "))
    cycle = next((int(each) for each in numbers if each.isdecimal() and len(each) < 16), None)
    run = await read(visit, run_id, cycle or visit.number("cycle"))
    for sent in run.requests:
        if (sent.path, str(sent.at)) == (path, visit.needed("at")):
            return await visit.page("request.html", run=run, sent=sent)
    raise Refusal(404, "unknown", "This run has no such request. It may have been pruned.")


async def send(visit: Visit) -> Response:
    run_id = visit.needed("id")
    if not (message := visit.form.get("message", "")).strip():
        raise Refusal(400, "invalid", "Write a message to send.")
    await visit.store.send(run_id, message)
    return visit.redirect("run", id=run_id, done="sent")


async def abort(visit: Visit) -> Response:
    run_id = visit.needed("id")
    await visit.store.abort(run_id)
    if (await visit.store.run(run_id)).status != "aborted":
        raise Refusal(409, "conflict", "The run has already finished, and stays so.")
    return visit.redirect("run", id=run_id)


async def resume(visit: Visit) -> Response:
    run_id = visit.needed("id")
    run = await read_run(run_id, store=visit.store, steps=False)
    budget = visit.budget(run.budget)
    if budget == run.budget:
        budget = None
    await visit.flow(run.info.flow).submit_resume(run_id, store=visit.store, budget=budget)
    return visit.redirect("run", id=run_id)
