"""What both protocols share: who is calling, what they may answer, and what they are told."""

from __future__ import annotations

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from inspect import isawaitable, iscoroutinefunction, signature
from typing import Any

import anyio
from pydantic import TypeAdapter
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from loopwright import (
    BaseAgent,
    Client,
    ConfigError,
    Event,
    File,
    Image,
    Message,
    Question,
    Result,
    StoreError,
    ToolCall,
    UnknownRunError,
    approval_patterns,
    supervise,
)
from loopwright.stores import RunInfo, SQLStore, StoredQuestion, StoredRun, read_client, read_run

Identify = Callable[[Request], str | int | Awaitable[str | int | None] | None]
Options = Callable[..., Mapping[str, Any] | Awaitable[Mapping[str, Any]]]
MayAnswer = Callable[[Question], bool]

logger = logging.getLogger("loopwright")
STOPPED_BY_GUARD = "A guardrail stopped this."  # a check's own reason may quote what it stopped
CALL_FAILED = "The call failed."  # what the model is told may hold an inner agent's error
WAITING = "This waits for someone else's decision."
_RETRY_WAIT = 5  # seconds before a supervisor tries again a store that was down at its start
HEAD_START = 5.0  # seconds that a request has to resume the run which it has answered
_OURS = ("store", "run_id", "memory", "answers")


class Refusal(Exception):
    """A request that is turned down. Its text is written for the client."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def response(self) -> JSONResponse:
        return JSONResponse({"code": self.code, "message": str(self)}, self.status)


class Service:
    """The application's choices, which hold for every call."""

    def __init__(
        self,
        flows: Sequence[BaseAgent[Any, Any]],
        store: SQLStore,
        options: Options | None,
        may_answer: MayAnswer | None,
    ) -> None:
        if not hasattr(store, "memory"):
            raise ConfigError('store must be a store, such as store=SQLiteStore("runs.db").')
        if options is not None and not callable(options):
            example = 'lambda user: {"budget": Budget(usd=1)}'
            raise ConfigError(f"options must be a function, such as options={example}.")
        check_function("may_answer", may_answer, "lambda question: False")
        for flow in flows if may_answer is None else ():
            if patterns := approval_patterns(flow):
                raise ConfigError(
                    f"{flow.name!r} asks before {', '.join(patterns)}, so say who approves. For "
                    "your staff, pass may_answer=lambda question: False (or --may-answer none). "
                    "For the user, pass may_answer=lambda question: True (or --may-answer all)."
                )
        self.flows = flows
        self.store = store
        self._options = options
        self._may_answer = may_answer
        self._takes_client = options is not None and not _takes_one_argument(options)

    async def call_options(
        self,
        user: str,
        tags: Mapping[str, str],
        client: Client | None = None,
        listener: Callable[[Event], object] | None = None,
    ) -> dict[str, Any]:
        given = await self._given_options(user, client)
        if listener is not None:
            others = given.get("on_event") or []
            given["on_event"] = [
                *(others if isinstance(others, list | tuple) else [others]),
                listener,
            ]
        tags = {**(given.get("tags") or {}), **tags, "user": user}
        return {"client": client, **given, "store": self.store, "tags": tags}

    async def _given_options(self, user: str, client: Client | None) -> dict[str, Any]:
        arguments = (user, client or Client()) if self._takes_client else (user,)
        made = self._options(*arguments) if self._options else {}
        given = dict(await made if isawaitable(made) else made)
        if taken := [name for name in _OURS if name in given]:
            raise ConfigError(f"options returned {taken[0]}, which the server sets. Leave it out.")
        return {"context": user, **given}

    async def supervise(self, *, once: bool = False) -> None:
        await supervise(
            self.flows,
            store=self.store,
            options=self._options_to_resume,
            once=once,
            only=self._is_to_resume,
        )

    async def _is_to_resume(self, run: RunInfo) -> bool:
        """Say whether a run was served, and no request of its user's is about to go on with it.

        That request has the client's latest context, and the keys that a store does not keep.
        """
        if "user" not in run.tags or run.tags.keys().isdisjoint(("thread", "said")):
            return False
        if run.status != "paused":
            return True
        now = datetime.now(UTC)
        try:
            answered = await self.store.questions(run_id=run.run_id, answered=True)
        except UnknownRunError:  # it has just been erased
            return False
        return not any(
            each.answered and abs((now - each.answered).total_seconds()) < HEAD_START
            for each in answered
            if each.answered_by == run.tags["user"]
        )

    async def _options_to_resume(self, run: RunInfo) -> dict[str, Any]:
        client = await read_client(run.run_id, store=self.store)
        return await self._given_options(run.tags["user"], client)

    def is_for_client(self, asked: StoredQuestion) -> bool:
        # A guard's check shows what has not passed, and only staff know if a step had its effect.
        if asked.kind != "question":
            return False
        if self._may_answer is None:
            # An agent that a function calls may ask for an approval that start-up could not find.
            return not is_approval(asked)
        plain = Question(asked.id, asked.text, asked.data, asked.returns, asked.path, asked.expires)
        return bool(self._may_answer(plain))

    async def read(self, run_id: str, *, steps: bool = False) -> StoredRun:
        """Read a run whose output has no reasoning, nor the text of collected errors."""
        run = await read_run(run_id, store=self.store, steps=steps, unchecked=True)
        objects = list(_objects_in(run.result.output))
        for message in filter(_is_message, objects):
            message.update(reasoning="", provider_data={})
        if found := list(filter(_is_like_error, objects)):
            whole = (await read_run(run_id, store=self.store)).result
            raised = {
                type(call.error).__name__ for _, call in whole.walk() if call.error is not None
            }
            for each in found:
                if each["type"] in raised:
                    each.update(type="Error", message=CALL_FAILED)
        return run


@asynccontextmanager
async def supervising(supervisor: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Run a supervisor beside a server. A store that is down must not end that server."""

    async def keep_going() -> None:
        while True:
            try:
                return await supervisor()
            except StoreError as error:
                logger.warning("The supervisor cannot read its store: %s", error)
            await anyio.sleep(_RETRY_WAIT)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(keep_going)
        yield
        tasks.cancel_scope.cancel()


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        signature(function).bind("user")
    except TypeError:
        return False
    return True


def is_approval(question: StoredQuestion) -> bool:
    return isinstance(question.data, ToolCall)


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the objects of a JSON value, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _objects_in(item)


def _is_message(stored: Any) -> bool:
    return isinstance(stored, dict) and {"role", "text", "provider_data"} <= stored.keys()


def _is_like_error(stored: dict[str, Any]) -> bool:
    return stored.keys() == {"type", "message"} and isinstance(stored["type"], str)


def check_function(name: str, given: object, example: str) -> None:
    """Refuse all but a plain function: a coroutine is truthy, so it would allow everything."""
    if given is not None and (not callable(given) or iscoroutinefunction(given)):
        raise ConfigError(f"{name} must be a plain function, such as {name}={example}.")


def check_identify(identify: object) -> None:
    if not callable(identify):
        raise ConfigError("identify must be a function of the request that returns a user's id.")


async def user_of(request: Request, identify: Identify) -> str:
    """Return the id of the request's user, or raise a `Refusal` or `identify`'s own error."""
    is_async = iscoroutinefunction(identify)
    user = identify(request) if is_async else await run_in_threadpool(identify, request)
    if isawaitable(user):
        user = await user
    if user is None or user is False or user == "":
        raise Refusal(401, "unidentified", "Sign in first.")
    if user is True or not isinstance(user, str | int):  # all users might share its text
        raise ConfigError(f"identify returned a {type(user).__name__}. Return the user's id.")
    return str(user)


def error_response(error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        body = {"code": "refused", "message": error.detail}
        return JSONResponse(body, error.status_code, error.headers)
    return (error if isinstance(error, Refusal) else failure(error)).response()


def failure(error: BaseException) -> Refusal:
    """Log an error under a new id, and return what the client is told in its place."""
    error_id = os.urandom(6).hex()
    _failures().error("Serving a flow failed, with error id %s", error_id, exc_info=error)
    return Refusal(500, "failed", f"The run failed. The server's log has it as {error_id}.")


def _failures() -> logging.Logger:
    """Return our logger, or one that writes to standard error if nobody listens to ours.

    An application that configures no logging must still find the error that its client names.
    """
    handlers = [*logger.handlers, *logging.root.handlers]
    is_heard = any(not isinstance(each, logging.NullHandler) for each in handlers)
    return logger if is_heard or not logger.propagate else logging.Logger(logger.name, logger.level)


def answer_schema(question: StoredQuestion) -> dict[str, Any]:
    return dict(question.schema or TypeAdapter(question.returns).json_schema())


def text_of(stored: Any) -> str:
    """Return the text of a stored message or output, which for a `Message` is only its words."""
    return str(stored["text"]) if _is_message(stored) else Result(stored).text


def stored_message(stored: Any) -> Message:
    """Return a user's message from the JSON form in which its run has it."""
    parts = stored if isinstance(stored, dict) else {}
    images = [Image(each["url"]) for each in parts.get("images", ())]
    files = [File(each["url"], each.get("name", "")) for each in parts.get("files", ())]
    return Message.user(text_of(stored), images=images, files=files)


def summary(result: Result[Any]) -> dict[str, Any]:
    """Describe a stored result. A stop reason goes by its name, since it may hold an error."""
    stopped = result.stopped and type(result.stopped).__name__
    return {"output": result.output, "completed": result.completed, "stopped": stopped}
