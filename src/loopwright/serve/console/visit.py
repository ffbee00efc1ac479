"""What a page is given: the console's settings, and one person's request."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from jinja2 import Environment, PackageLoader
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from loopwright import BaseAgent, Budget, StoreError, report_templates, supervise
from loopwright.stores import RunInfo, SQLStore

from ..service import Refusal, logger
from .fields import visible

LIMITS = {"usd": float, "tokens": int, "requests": int, "seconds": float}  # of a budget
_LARGEST_FORM = 5_000_000  # bytes
_MOST_COUNTED = 99  # questions, beside the link to the inbox


@dataclass
class Console:
    store: SQLStore
    flows: Mapping[str, BaseAgent[Any, Any]]
    options: Mapping[str, Any] | Callable[[RunInfo], Any] | None
    evaluations: Path | None
    is_supervising: bool = False

    async def supervise(self) -> None:
        self.is_supervising = True
        try:
            if self.flows:
                await supervise(self.flows.values(), store=self.store, options=self.options)
        finally:
            self.is_supervising = False

    async def catch_up(self) -> None:
        try:
            await supervise(self.flows.values(), store=self.store, options=self.options, once=True)
        except StoreError as error:
            logger.warning("The console's supervisor cannot read its store: %s", error)


class Visit:
    """One request. `user` is empty until the person is known, and `form` until it is read."""

    def __init__(self, console: Console, request: Request) -> None:
        self.console = console
        self.store = console.store
        self.query = request.query_params
        self.user = ""
        self.form: dict[str, str] = {}
        self._request = request

    async def read_form(self) -> None:
        body = bytearray()
        async for piece in self._request.stream():
            body += piece
            if len(body) > _LARGEST_FORM:
                raise Refusal(413, "too_large", "A form takes at most 5 MB. Nothing was changed.")
        pairs = parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
        # A browser sends every line break as CR LF, whatever was typed.
        self.form = {name: text.replace("\r\n", "\n") for name, text in pairs}

    def needed(self, name: str) -> str:
        if name not in self.query:
            raise Refusal(400, "invalid", f"This link is cut short: it has no {name!r}.")
        return self.query[name]

    def number(self, name: str) -> int | None:
        """Return a count from the query, if it is there."""
        if not (text := self.query.get(name, "")):
            return None
        if not (text.isascii() and text.isdigit() and len(text) < 16 and int(text)):
            raise Refusal(400, "invalid", f"The {name} must be a whole number from 1 up.")
        return int(text)

    def budget(self, old: Budget | None = None) -> Budget | None:
        """Return a budget with the limits in the form. Any others stay, and so does an account."""
        limits: dict[str, Any] = {}
        for name, kind in LIMITS.items():
            if text := self.form.get(name, "").strip().removeprefix("$"):
                try:
                    limits[name] = kind(text)
                except ValueError:
                    example = "0.50" if kind is float else "5000"
                    words = f"A budget takes a number, such as {example}, not {text[:40]!r}."
                    raise Refusal(400, "invalid", words) from None
        if not limits:
            return None
        return replace(old, **limits) if old else Budget(**limits)

    def flow(self, name: str) -> BaseAgent[Any, Any]:
        if name not in self.console.flows:
            words = f"The console does not have the code of {name!r}. Start it with that flow."
            raise Refusal(400, "invalid", words)
        return self.console.flows[name]

    def link(self, page: str = "", /, **query: object) -> str:
        """Return the address of a page, wherever the console is mounted."""
        given = {name: value for name, value in query.items() if value is not None}
        rest = f"?{urlencode(given, errors='replace')}" if given else ""
        return f"{self._request.scope.get('root_path', '')}/{page}{rest}"

    def link_with(self, **changes: object) -> str:
        """Return the address of this page with other values in its query. `None` removes one."""
        page = self._request.url.path.rpartition("/")[2]
        return self.link(page, **{**self.query, "done": None, **changes})

    async def page(self, template: str, /, **values: Any) -> Response:
        waiting = len(await self.store.questions(limit=_MOST_COUNTED + 1))
        count = f"{_MOST_COUNTED}+" if waiting > _MOST_COUNTED else waiting
        # Comparing long drafts takes a while, and runs share this event loop.
        return HTMLResponse(await run_in_threadpool(self._render, template, count, values))

    def problem(self, refusal: Refusal) -> Response:
        is_action = self._request.method == "POST"
        page = self._render("problem.html", 0, {"refusal": refusal, "is_action": is_action})
        return HTMLResponse(page, refusal.status)

    def redirect(self, page: str, /, **query: object) -> Response:
        """End an action. Starlette gives a mounted application no lifespan, hence the task."""
        console = self.console
        is_needed = console.flows and not console.is_supervising
        task = BackgroundTask(console.catch_up) if is_needed else None
        return RedirectResponse(self.link(page, **query), 303, background=task)

    def _render(self, template: str, waiting: int | str, values: Mapping[str, Any]) -> str:
        shared = {"visit": self, "link": self.link, "flows": self.console.flows, "waiting": waiting}
        return templates().get_template(template).render(**shared, **values)


@cache
def templates() -> Environment:
    jinja = report_templates(PackageLoader(__package__))
    jinja.filters |= {"from_now": _from_now, "json": json.dumps, "visible": visible}
    return jinja


def _from_now(moment: datetime) -> str:
    seconds = (moment - datetime.now(UTC)).total_seconds()
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if count := int(abs(seconds) // length):
            return f"in {count} {unit}" if seconds > 0 else f"{count} {unit} ago"
    return "within a minute" if seconds > 1 else "just now"
