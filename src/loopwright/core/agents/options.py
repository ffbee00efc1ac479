"""The options of a call, and what each opens for it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypedDict

import anyio

from ..journal import JOURNAL
from ..journal.basics import CLIENT, STORE, STORED_MESSAGE
from ..kernel.call import Call
from ..kernel.deadlines import budget_deadline
from ..kernel.failure import attach
from ..kernel.scope import Key
from ..layers import events
from ..layers.abort import controller_of
from ..layers.cache import CACHE, Cache
from ..layers.events.channels import add_channel
from ..layers.events.listeners import Listener
from ..layers.memory.memory import Memory
from ..values import checks
from ..values.budget import Budget, checked_budget
from ..values.errors import ConfigError
from ..values.result import Result
from ..workspace import files_of
from . import features
from .stack import compose_layers

CONTEXT: Key[Any] = Key(None)
HUMAN: Key[Callable[[features.Question], Any] | None] = Key(None)


class ResumeOptions(TypedDict, total=False):
    """The options that `resume` shares with `call`."""

    memory: Memory | None
    budget: Budget | None
    cache: Cache | None
    workspace: features.Workspace | str | os.PathLike[str] | None
    context: Any
    client: features.Client | None
    on_event: Callable[[events.Event], object] | Sequence[Callable[[events.Event], object]] | None
    human: Callable[[features.Question], Any] | None
    answers: Mapping[str, Any] | None
    retry_failed: bool
    tags: Mapping[str, str] | None
    max_iterations: int | None


class CallOptions(ResumeOptions, total=False):
    """The options of `call`, `call_sync`, `start` and `stream`. Nested calls inherit them.

    Attributes:
        memory: The conversations to continue.
        budget: A limit on what this call spends.
        cache: Recorded model replies, to use in place of new requests.
        workspace: A folder whose files are the draft, as a `Workspace` or a path.
        context: Any object of the application's, for `current_call().context`.
        client: What a front end has sent beside the message, as a `Client`.
        on_event: A plain or async function that hears every event, or a list of them.
        human: A plain or async function that answers a `Question`.
        store: Where to record the run, so that it can resume.
        run_id: The run's id in the store. A known id resumes; without one, an id is made up.
        answers: Answers to a paused run's questions, by id.
        retry_failed: Whether a resumed run retries the failures that it collected.
        tags: Labels of a stored run, by which `store.runs(tags=...)` finds it.
        max_iterations: For a `Graph` only: its most passes in this call.
    """

    store: features.Store | None
    run_id: str | None


# An agent that takes `max_iterations` says so in `_own_options`. It is in the types above only
# because they were released with it.
_SHARED = [name for name in CallOptions.__annotations__ if name != "max_iterations"]
_INHERITED: dict[str, Key[Any]] = {
    "cache": CACHE,
    "client": CLIENT,
    "context": CONTEXT,
    "human": HUMAN,
    "store": STORE,
}


def accept(call: Call, options: Mapping[str, Any], own_names: Sequence[str]) -> None:
    """Check the options, and put what is inherited into the call's scope."""
    given = {name: value for name, value in options.items() if value is not None}
    known = [*_SHARED, *own_names]
    for name in given:
        if name not in known:
            raise ConfigError(
                f"{call.agent.name!r} has no call option {name!r}.{checks.nearest(name, known)} "
                f"The message is one value, and the options are {', '.join(known)}."
            )
    if not isinstance(given.get("on_event", ()), list | tuple):
        given["on_event"] = [given["on_event"]]
    for listener in given.get("on_event", ()):
        checks.function("on_event", listener)
    if "human" in given:
        checks.function("human", given["human"])
    checked_budget(given.get("budget"))
    if "memory" in given and not isinstance(given["memory"], Memory):
        raise ConfigError("memory must be a Memory: pass memory=Memory() or store.memory(id).")
    if "cache" in given and not isinstance(given["cache"], Cache):
        raise ConfigError('cache must be a Cache, such as cache=Cache("replies").')
    if "client" in given and not isinstance(given["client"], features.Client):
        raise ConfigError('client must be a Client, such as client=Client(state={"tab": 2}).')
    if not isinstance(given.get("answers", {}), Mapping):
        raise ConfigError("answers must map question ids to answers: answers={question.id: True}.")
    if "workspace" in given:
        from ..workspace.settings import as_workspace

        given["workspace"] = as_workspace(given["workspace"])
    if "store" in given:
        from ..journal.store import checked_store

        checked_store(given["store"])
    if given.keys() & {"store", "cache"} and (files := files_of(call)) is not None:
        from ..workspace.session import refuse_data_in_draft

        refuse_data_in_draft(files, [given.get("store"), given.get("cache")])
    for name in given.keys() & _INHERITED:
        _INHERITED[name].set(call, given[name])
    call.options = given
    call.is_named_run = "run_id" in given
    if "tags" in given:
        from ..journal.store import checked_tags

        given["tags"] = checked_tags(given["tags"])
    if STORE.of(call) is None:
        for name in filter(given.get, ("run_id", "answers", "retry_failed", "tags")):
            raise ConfigError(f'{name} needs a store: add store=SQLiteStore("runs.db").')
    elif given.get("tags") and JOURNAL.of(call) and "run_id" not in given:
        raise ConfigError(
            "tags label a whole run, and this call is a part of one. "
            "Pass them to the outermost call, or give this one a run_id."
        )
    if call.message is STORED_MESSAGE and "run_id" not in given:
        raise ConfigError("Pass a message, or store= and run_id= to resume a stored run.")
    if "store" in given and JOURNAL.of(call) is None:
        given.setdefault("run_id", os.urandom(12).hex())


async def begin_with_options(
    call: Call, message_hint: Callable[[], Any], opened: Callable[[], Awaitable[None]] | None = None
) -> Result[Any]:
    """Open what must outlast the call's own ending, await `opened()`, and run the call."""
    options = call.options
    journal = JOURNAL.of(call)
    async with AsyncExitStack() as stack:
        stack.push(partial(_keep_work, call))
        for listener in map(Listener, options.get("on_event", ())):
            add_channel(call, listener)
            stack.push_async_callback(listener.close, partial(_is_cut_short, call))
        if "store" in options:
            from ..layers.accounts import BOOKKEEPER, Bookkeeper

            bookkeeper = Bookkeeper(lambda account: options["store"].reservation(account))
            BOOKKEEPER.set(call, bookkeeper)
            stack.push_async_callback(bookkeeper.close)
        if "run_id" in options:
            from ..journal.runs import recorded_run
            from .given_parameters import keep_parameters

            await stack.enter_async_context(recorded_run(call, message_hint))
            await keep_parameters(call)
        elif journal and STORE.of(call) is not journal.store:
            raise ConfigError("To record a nested call in another store, give it a run_id too.")
        compose_layers(call)
        if opened is not None:
            await opened()
        return await call.begin()


def _keep_work(call: Call, _: object, error: BaseException | None, __: object) -> None:
    """Attach the work so far to a cancellation that arrives while the call is closing."""
    if error is not None and not isinstance(error, Exception | GeneratorExit) and call.done:
        attach(error, call)


def _is_cut_short(call: Call) -> bool:
    controller = controller_of(call)
    late = budget_deadline(call) <= anyio.current_time()
    cancelled = call.span.interrupted and call.result.error is None
    return late or cancelled or (controller is not None and controller.fired)
