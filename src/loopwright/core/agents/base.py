"""`BaseAgent`: the methods that every step, flow, graph and model agent has.

This is how an agent is run. What it is made of is in `structure.py`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import copy
from functools import partial
from inspect import iscoroutinefunction
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Protocol,
    Self,
    Unpack,
    overload,
)

from typing_extensions import TypeVar

from ..journal.basics import STORED_MESSAGE
from ..journal.format.codec import Codec
from ..kernel.call import Call
from ..kernel.effects import Work, effect
from ..kernel.failure import FAILS_ALONE, failing_if_stray
from ..layers.budget import METERS, refuse_if_spent
from ..layers.hooks import with_hooks
from ..values.budget import Budget, checked_budget
from ..values.built import is_ours
from ..values.cached import cached_property
from ..values.display import Displayed
from ..values.errors import ConfigError
from ..values.hooks import Hooks
from ..values.result import Result
from . import features
from .awaited import note_awaited
from .options import CallOptions, ResumeOptions, accept, begin_with_options
from .structure import Structure, unwrapped
from .sync import run_from_sync

In = TypeVar("In", contravariant=True, default=Any)
Out = TypeVar("Out", covariant=True, default=Any)
T = TypeVar("T")
_PRIVATE = re.compile("_(?!repr_)[a-z]")  # a subclass may choose how a notebook shows it


class Agent(Protocol[In, Out]):
    """Anything with a `name` and an awaitable `call`."""

    @property
    def name(self) -> str: ...

    async def call(self, message: In, /) -> Result[Out]: ...


class BaseAgent(Structure, Displayed, Generic[In, Out]):
    """The base of every agent and flow. To write a simple one, override `handle`.

    `parts` are the agents that it calls, so that `reset`, diagrams and checks of names reach them.
    A combinator is better built on `Flow`.
    """

    name: str = ""
    _own_options: ClassVar[tuple[str, ...]] = ()  # call options that only this class takes

    def __init__(
        self, *, name: str | None = None, parts: Iterable[BaseAgent[Any, Any]] = ()
    ) -> None:
        # Every call reads these, which is faster from the instance.
        self._interceptor = self._interceptor
        self._call_traits = self._call_traits
        if name is not None:
            if not isinstance(name, str) or not name.strip():
                raise ConfigError(f'name must be some text, such as name="writer", not {name!r}.')
            self.name = name
        if parts := tuple(parts):
            if not all(isinstance(part, BaseAgent) for part in parts):
                raise ConfigError("parts must be agents. Adapt a function with as_agent(function).")
            self._hold(parts)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls)
        if not is_ours(cls):
            _check_subclass(cls)
        if "name" not in own and "_call_traits" in own:
            cls.name = cls._call_traits.kind
        elif "name" not in own and cls.name in ("", *(base.__name__ for base in cls.__mro__)):
            cls.name = cls.__name__

    async def handle(self, message: In, /) -> Out | Result[Out]:
        """Do this agent's work. Agents that it awaits become its children.

        Override it in a subclass, but never call it: use `call`.
        """
        raise ConfigError(
            f"{type(self).__name__} has no handle() of its own. Use `await agent.call(message)`; "
            "a subclass of BaseAgent defines `async def handle(self, message)`."
        )

    async def call(self, message: In, **options: Unpack[CallOptions]) -> Result[Out]:
        """Run the agent on a message.

        Cancellation reaches every child and leaves no task behind. An exception arrives as it
        was raised, with a note that gives its step's path.
        """
        if options:
            return await begin_with_options(self._accept(message, options), self._input_hint)
        call = Call.here(self, message)
        if call.parent is not None:
            call.on_end += (note_awaited,)
        try:
            return await call.begin()
        finally:
            if call.resource is not None:
                await call.resource.close()

    def call_sync(self, message: In, **options: Unpack[CallOptions]) -> Result[Out]:
        """Run the agent from a script, a notebook or a plain step, and wait for it."""
        return run_from_sync(lambda: self.call(message, **options))

    def start(
        self, message: In = STORED_MESSAGE, **options: Unpack[CallOptions]
    ) -> features.Run[Out]:
        """Run the agent as a task: `async with flow.start(message) as run`.

        With `store=` and `run_id=` and no message, it resumes that run.
        """
        return features.Run(
            partial(self._accept, message, options), self._input_hint, streaming=False
        )

    def stream(
        self, message: In = STORED_MESSAGE, **options: Unpack[CallOptions]
    ) -> features.Run[Out]:
        """Like `start`, and `async for event in run` gives the run's events."""
        return features.Run(
            partial(self._accept, message, options), self._input_hint, streaming=True
        )

    async def resume(
        self, run_id: str, *, store: features.Store, **options: Unpack[ResumeOptions]
    ) -> Result[Out]:
        """Continue a stored run with the message that it started with.

        Raises `UnknownRunError`, `OwnershipError`, `RunAbortedError` or `ReplayError` when it
        cannot, and `Paused` while questions are open.
        """
        return await self.call(STORED_MESSAGE, store=store, run_id=run_id, **options)

    async def submit(
        self,
        message: In,
        *,
        store: features.Store,
        run_id: str | None = None,
        budget: Budget | None = None,
        memory_id: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> str:
        """Store a run for `supervise` to take up, and return its id at once.

        Submitting a known `run_id` again changes nothing; with another flow or message it is a
        `ReplayError`. `memory_id` names a `store.memory` for its conversations.
        """
        from ..journal.submit import submit_run
        from .given_parameters import given_to

        return await submit_run(
            store,
            run_id,
            self.name,
            message,
            budget=budget,
            memory_id=memory_id,
            tags=tags,
            parameters=given_to(self),
            hides_message=self._call_traits.hides_message,
        )

    async def fork(
        self,
        run_id: str,
        *,
        store: features.Store,
        before: str,
        new_id: str | None = None,
        repeat_effects: bool = False,
        **options: Unpack[ResumeOptions],
    ) -> Result[Out]:
        """Go on from a point of a stored run, as a new run. This agent may be a changed copy.

        What came before the point is replayed, and costs nothing. The original stays as it is,
        and the fork writes to no memory. Raises `ConfigError` for a point that the run never
        reached, and otherwise what `resume` does.

        Args:
            before: The path of a step or a round, such as `"cycle 3"`, or the end of one.
                `loopwright.stores.fork_points` lists them.
            new_id: The new run's id. Without one, an id is made up.
            repeat_effects: Whether `at_most_once` and approved effects after the point may happen
                again. Without it, such a fork is a `ConfigError`.
        """
        from ..journal.forks import fork_run

        new_id = await fork_run(
            run_id,
            store=store,
            before=before,
            new_id=new_id,
            repeat_effects=repeat_effects,
            flow=self.name,
        )
        return await self.resume(new_id, store=store, **options)

    async def submit_resume(
        self, run_id: str, *, store: features.Store, budget: Budget | None = None
    ) -> None:
        """Have `supervise` resume a run that it would leave alone, such as one that failed.

        With a larger `budget`, that may be one that its budget cut short. Raises `OwnershipError`
        while the run is live, `RunFinishedError`, `RunAbortedError` or `UnknownRunError`.
        """
        from ..journal.submit import make_due

        await make_due(store, run_id, self.name, budget=checked_budget(budget))

    async def submit_fork(
        self,
        run_id: str,
        *,
        store: features.Store,
        before: str,
        parameters: Mapping[str, Any] | None = None,
        new_id: str | None = None,
        repeat_effects: bool = False,
    ) -> str:
        """Store a `fork` for `supervise` to take up, and return its id at once.

        The supervisor runs its own flow of this name, with the original's parameters and then
        these `parameters`. They are checked as those of a file are, so they may come from a form.
        """
        from ..journal.forks import fork_run
        from ..journal.stored import read_run
        from ..journal.submit import make_due
        from .given_parameters import given_to, with_data

        original = await read_run(run_id, store=store, steps=False)
        given = {**given_to(self), **original.parameters, **(parameters or {})}
        if given:
            with_data(self, given, "Parameter")  # so that a bad value leaves no run behind
        new_id = await fork_run(
            run_id,
            store=store,
            before=before,
            new_id=new_id,
            repeat_effects=repeat_effects,
            flow=self.name,
        )
        made = await store.run(new_id)
        if made.status == "pending" and made.due is None:  # or else it was submitted before
            await make_due(store, new_id, self.name, parameters=given)
        return new_id

    def hook(self, **hooks: Unpack[Hooks]) -> Self:
        """Append functions to the hook chains, and return this agent."""
        own_names = self._call_traits.hooks
        self._interceptor = with_hooks(self._interceptor, hooks, own_names, Codec.returned_by)
        return self

    def reset(self) -> None:
        """Make this agent, and every agent in it, forget what it remembers across calls."""
        for part in self._parts:
            part.reset()

    def parameters(self) -> dict[str, Any]:
        """Return the plain data that this agent and its parts were built with, without secrets.

        A key is an argument's name, after the name of the part that has it: `"writer.model"`.
        """
        from .parameters.keys import Parameters

        return {each.key: each.shown for each in Parameters(self).listed()}

    def replace(self, changes: Mapping[str, Any] | str | os.PathLike[str], /) -> Self:
        """Return a copy with other parameters, given as a dict or as the path of a TOML file.

        Hooks, limits and memories carry over, and the parts that do not change are shared. Raises
        `ConfigError` for an unknown key, and for a value that its constructor refuses.
        """
        from .parameters import copying

        return copying.replace(self, changes)  # type: ignore[return-value]

    def fingerprint(self) -> str:
        """Return a hash that changes with any prompt, model, setting, shape or step's code.

        It is the same in every process. Keys do not count, and neither does what runs change.
        """
        from .parameters.fingerprint import fingerprint_of

        return fingerprint_of(self)

    @overload
    def __rshift__(self, other: Agent[Out, T]) -> BaseAgent[In, T]: ...
    @overload
    def __rshift__(self, other: Callable[[Out], Awaitable[Result[T]]]) -> BaseAgent[In, T]: ...
    @overload
    def __rshift__(self, other: Callable[[Out], Awaitable[T]]) -> BaseAgent[In, T]: ...
    @overload
    def __rshift__(self, other: Callable[[Out], Result[T]]) -> BaseAgent[In, T]: ...
    @overload
    def __rshift__(self, other: Callable[[Out], T]) -> BaseAgent[In, T]: ...
    def __rshift__(self, other: Any) -> BaseAgent[In, Any]:
        """Return a flat `SequentialFlow` of this agent and then `other`."""
        return _operators[">>"](self, other)

    @overload
    def __rrshift__(self, other: Callable[[T], Awaitable[In]]) -> BaseAgent[T, Out]: ...
    @overload
    def __rrshift__(self, other: Callable[[T], In]) -> BaseAgent[T, Out]: ...
    def __rrshift__(self, other: Any) -> BaseAgent[Any, Out]:
        return _operators[">>"](other, self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    def _accept(self, message: Any, options: Mapping[str, Any]) -> Call:
        call = Call.here(self, message)
        call.on_end += (note_awaited,)
        accept(call, options, self._own_options)
        return call

    # What follows is for the library's own agents to override.

    def _run(self, call: Call, message: Any) -> Awaitable[Any]:
        if not (call.scope or self._at_most_once):  # nothing records or limits the call
            return self.handle(message)
        work: Work = (
            partial(self._handle_within_budget, call) if METERS in call.scope else self.handle
        )
        if FAILS_ALONE in call.scope:
            work = partial(failing_if_stray, work)
        return effect(call, work, message, "", self._codec, self._at_most_once)

    def _handle_within_budget(self, call: Call, message: Any) -> Awaitable[Any]:
        refuse_if_spent(call)
        return self.handle(message)

    @cached_property
    def _codec(self) -> Codec:
        return Codec.returned_by(self.handle)


def variant(agent: BaseAgent[In, Out], name: str | None, at_most_once: bool) -> BaseAgent[In, Out]:
    """Return the agent, or a copy if it must have another name or become at-most-once."""
    if at_most_once and type(agent)._run is not BaseAgent._run:
        raise ConfigError(
            f"at_most_once is for the function that has the effect, not for all of {agent.name!r}. "
            "Mark that step or tool."
        )
    has_name = name is None or name == agent.name == unwrapped(agent).name
    if has_name and at_most_once <= agent._at_most_once:
        return agent
    agent = copy(agent)
    BaseAgent.__init__(agent, name=name)
    agent._at_most_once |= at_most_once
    return agent


_Join = Callable[[Any, Any], BaseAgent[Any, Any]]
_operators: dict[str, _Join] = {}


def implements_rshift(join: _Join) -> _Join:
    """Register the function behind `a >> b`. The flow that it builds lies above the core."""
    return _operators.setdefault(">>", join)


def _check_subclass(cls: type[BaseAgent[Any, Any]]) -> None:
    own = vars(cls)
    if "call" in own:
        problem = "overrides call(), which would bypass hooks, usage and recording"
    elif clash := [name for name in own if _PRIVATE.match(name) and hasattr(BaseAgent, name)]:
        problem = f"defines {clash[0]}, a name that BaseAgent uses itself"
    elif "handle" in own and not iscoroutinefunction(own["handle"]):
        problem = "has a handle() that is not async"
    elif "handle" in own and cls._run is not BaseAgent._run:
        problem = "has a handle(), which the flow that it extends would never call"
    else:
        return
    raise ConfigError(
        f"{cls.__name__} {problem}. Subclass BaseAgent, and put its work in "
        "`async def handle(self, message)`, or subclass Flow and write `orchestrate`."
    )


if TYPE_CHECKING:

    class _HasCall(Protocol):
        def call(self, message: Any, /) -> Any: ...

    AgentLike = Callable[[Any], Any] | _HasCall
else:
    AgentLike = Any
