"""The console's routes, and what every request passes through."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from loopwright import (
    AnswerError,
    BaseAgent,
    ConfigError,
    LoopwrightError,
    StoreError,
    UnknownRunError,
    as_agent,
)
from loopwright.stores import RunInfo, SQLStore

from ..service import Identify, Refusal, check_identify, failure, supervising, user_of
from . import evaluations, forks, inbox, run, runs
from .visit import Console, Visit, templates

VisitHandler = Callable[[Visit], Awaitable[Response]]

# Every page is one step from the root, with its run in the query: a run's id may be any text.
_PAGES: dict[str, VisitHandler] = {
    "": runs.page,
    "run": run.page,
    "request": run.request_page,
    "fork": forks.page,
    "compare": forks.comparison_page,
    "inbox": inbox.page,
    "evaluations": evaluations.list_page,
    "evaluation": evaluations.page,
    "row": evaluations.row_page,
    "difference": evaluations.difference_page,
}
_ACTIONS: dict[str, VisitHandler] = {
    "start": runs.start,
    "send": run.send,
    "abort": run.abort,
    "resume": run.resume,
    "fork": forks.fork,
    "answer": inbox.answer,
}
_ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # with no-referrer, a form would not name its origin
    "cache-control": "no-store",
}


def console_app(
    store: SQLStore,
    *,
    identify: Identify,
    flows: Iterable[Any] | Mapping[str, Any] = (),
    options: Mapping[str, Any] | Callable[[RunInfo], Any] | None = None,
    evaluations: str | os.PathLike[str] | None = None,
) -> Starlette:
    """Return the console as an ASGI application, to mount or to run by itself.

    It is for operators: whoever `identify` lets in sees every run in the store, and can answer,
    steer and abort it.

    Args:
        identify: A plain or async function of the `Request`. It returns the person's id, which is
            kept with their answers, and refuses by returning `None` or raising `HTTPException`.
        flows: Those that it may also start, resume and fork. It supervises their runs: all the
            time if it gets the server's lifespan, and otherwise after each action.
        options: The call options for those runs, as in `supervise`.
        evaluations: A folder of saved evaluations.
    """
    if not hasattr(store, "questions"):
        raise ConfigError('store must be a store, such as SQLiteStore("runs.db").')
    check_identify(identify)
    if not (options is None or callable(options) or isinstance(options, Mapping)):
        raise ConfigError('options must be call options, such as {"context": user}, or a function.')
    if evaluations is not None and not Path(evaluations).is_dir():
        raise ConfigError(f"evaluations must be a folder, and {os.fspath(evaluations)!r} is none.")
    folder = None if evaluations is None else Path(evaluations).resolve()
    console = Console(store, _by_name(flows), options, folder)

    def route(path: str, handler: VisitHandler, method: str) -> Route:
        return Route(
            f"/{path}", _ConsoleEndpoint(console, identify, handler).respond, methods=[method]
        )

    routes = [
        *(route(path, handler, "GET") for path, handler in _PAGES.items()),
        *(route(path, handler, "POST") for path, handler in _ACTIONS.items()),
        *(_asset(name, kind) for name, kind in _ASSETS.items()),
        route("{other:path}", _no_such_page, "GET"),
    ]
    return Starlette(routes=routes, lifespan=lambda _: supervising(console.supervise))


def _by_name(flows: Any) -> dict[str, BaseAgent[Any, Any]]:
    if isinstance(flows, Mapping):
        return {name: as_agent(flow, name=name) for name, flow in flows.items()}
    if isinstance(flows, str) or not isinstance(flows, Iterable):
        raise ConfigError("flows must be a list, such as flows=[refine].")
    named: dict[str, BaseAgent[Any, Any]] = {}
    for agent in map(as_agent, flows):
        if named.setdefault(agent.name, agent) is not agent:
            raise ConfigError(f"Two flows are named {agent.name!r}. Give each its own name=.")
    return named


def _asset(name: str, media_type: str) -> Route:
    text = files(__package__).joinpath("templates", name).read_text(encoding="utf-8")
    if name == "console.css":
        text = templates().from_string("{{ stylesheet() | safe }}").render() + text

    async def respond(_: Request) -> Response:
        return Response(text, media_type=media_type, headers=_HEADERS)

    return Route(f"/{name}", respond)


async def _no_such_page(_: Visit) -> Response:
    raise Refusal(404, "unknown", "There is no such page.")


@dataclass(frozen=True)
class _ConsoleEndpoint:
    console: Console
    identify: Identify
    handler: VisitHandler

    async def respond(self, request: Request) -> Response:
        visit = Visit(self.console, request)
        try:
            visit.user = await user_of(request, self.identify)
            if request.method == "POST":
                _check_origin(request)
                await visit.read_form()
            response = await self.handler(visit)
        except Exception as error:
            refusal = _refusal(error, visit)
            response = visit.problem(refusal)
            if isinstance(error, HTTPException):  # such as a redirect to a page that signs in
                response.headers.update(error.headers or {})
        response.headers.update(_HEADERS)
        return response


def _check_origin(request: Request) -> None:
    """Refuse a form that another site's page has sent, with the cookies of someone signed in."""
    headers = request.headers
    if "sec-fetch-site" in headers:  # which stays right behind a proxy that changes the Host
        is_ours = headers["sec-fetch-site"] == "same-origin"
    else:
        origin = headers.get("origin", "").lower().partition("://")[2]
        is_ours = bool(origin) and origin == headers.get("host", "").lower()
    if not is_ours:
        raise Refusal(403, "refused", "Only the console's own pages may do this.")


def _refusal(error: Exception, visit: Visit) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, "refused", error.detail)
    if not visit.user or not isinstance(error, LoopwrightError):
        return failure(error)
    if isinstance(error, UnknownRunError):
        return Refusal(404, "unknown", "This store has no such run. It may have been deleted.")
    if isinstance(error, ConfigError | AnswerError):
        return Refusal(400, "invalid", str(error))
    if type(error) is StoreError:
        return Refusal(503, "store", f"The store cannot be used just now. {error}")
    return Refusal(409, "conflict", str(error))
