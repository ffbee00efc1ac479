"""The list of runs, and starting one."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from starlette.responses import Response

from loopwright import StoreError
from loopwright.stores import RunInfo, RunSummary, read_summary

from ..service import Refusal
from .fields import from_json
from .visit import Visit

PAGE = 25
STATUSES = ("running", "paused", "pending", "finished", "failed", "cancelled", "aborted")


async def page(visit: Visit) -> Response:
    filters: dict[str, Any] = {
        "flow": visit.query.get("flow", "").strip() or None,
        "status": visit.query.get("status") or None,
        "tags": _tags(visit.query.get("tag", "")),
    }
    after = visit.query.get("after")
    found = await visit.store.runs(**filters, after=after, limit=PAGE + 1, newest_first=True)
    return await visit.page(
        "runs.html",
        runs=[(info, await _summary(visit, info)) for info in found[:PAGE]],
        has_more=len(found) > PAGE,
        is_filtered=any(filters.values()),
        flow_names=sorted({*visit.console.flows, *(info.flow for info in found)}),
        statuses=STATUSES,
    )


async def _summary(visit: Visit, info: RunInfo) -> RunSummary | None:
    # One run that is damaged must not hide the others.
    with suppress(StoreError):
        return await read_summary(info, store=visit.store)
    return None


def _tags(text: str) -> dict[str, str]:
    name, equals, value = text.partition("=")
    if text.strip() and not equals:
        raise Refusal(400, "invalid", "Write a tag as name=value, such as tenant=acme.")
    return {name.strip(): value.strip()} if equals else {}


async def start(visit: Visit) -> Response:
    flow = visit.flow(visit.form.get("flow", ""))
    message = visit.form.get("message", "")
    if not message.strip():
        raise Refusal(400, "invalid", "Write a message for the flow to start on.")
    if "json" in visit.form:
        message = from_json(message, "The message")
    run_id = await flow.submit(message, store=visit.store, budget=visit.budget())
    return visit.redirect("run", id=run_id)
