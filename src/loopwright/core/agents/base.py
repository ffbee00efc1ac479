"""`BaseAgent`: the methods that every step, flow, graph and model agent has."""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Protocol,
    Self,
    Unpack,
    get_args,
    get_origin,
    overload,
)

from typing_extensions import TypeVar

from ..journal.format.codec import Codec
from ..journal.store import STORED_MESSAGE, Store
from ..kernel.call import Call, Callee
from ..kernel.effects import Work, effect
from ..kernel.failure import FAILS_ALONE, failing_if_stray
from ..layers.budget import METERS, refuse_if_spent
from ..layers.hooks import with_hooks
from ..values.budget import Budget, checked_budget
from ..values.built import Built
from ..values.cached import cached_property
from ..values.display import Displayed
from ..values.errors import ConfigError
from ..values.hints import first_parameter_hint, return_hint
from ..values.hooks import Hooks
from ..values.result import Result
from ..values.traits import Arrow, Shape
from ..values.verdict import Verdict
from .awaited import note_awaited
from .given_parameters import given_to, with_data
from .options import CallOptions, ResumeOptions, accept, begin_with_options
from .run import Run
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


class BaseAgent(Callee, Built, Displayed, Generic[In, Out]):
    """The base of every agent and flow. To write a simple one, override `handle`.

    `parts` are the agents that it calls, so that `reset`, diagrams and checks of names reach them.
    A combinator is better built on `Flow`.
    """

    name: str = ""
    _own_options: ClassVar[tuple[str, ...]] = ()  # call options that only this class takes
    _parts: tuple[BaseAgent[Any, Any], ...] = ()
    _held_owners: Mapping[str, BaseAgent[Any, Any]] = {}
    _unchanged_copy_of: tuple[BaseAgent[Any, Any], ...] = ()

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
        own, is_ours = vars(cls), cls.__module__.startswith("loopwright.")
        if not is_ours:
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

    def start(self, message: In = STORED_MESSAGE, **options: Unpack[CallOptions]) -> Run[Out]:
        """Run the agent as a task: `async with flow.start(message) as run`.

        With `store=` and `run_id=` and no message, it resumes that run.
        """
        return Run(partial(self._accept, message, options), self._input_hint, streaming=False)

    def stream(self, message: In = STORED_MESSAGE, **options: Unpack[CallOptions]) -> Run[Out]:
        """Like `start`, and `async for event in run` gives the run's events."""
        return Run(partial(self._accept, message, options), self._input_hint, streaming=True)

    async def resume(
        self, run_id: str, *, store: Store, **options: Unpack[ResumeOptions]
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
        store: Store,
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
        store: Store,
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
        self, run_id: str, *, store: Store, budget: Budget | None = None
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
        store: Store,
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

    def _hold(self, parts: Iterable[BaseAgent[Any, Any]]) -> None:
        """Set the agent's parts, and refuse two that would share a conversation by name."""
        self._parts = tuple(parts)
        owners: dict[str, BaseAgent[Any, Any]] = {}
        for part in self._parts:
            for name, owner in part._conversation_owners().items():
                if owners.setdefault(name, owner) is not owner:
                    raise ConfigError(
                        f"Two different model agents in {self.name!r} are named {name!r}, and "
                        "conversations are kept by name. Give each its own name=."
                    )
        self._held_owners = owners

    def _finish_building(self) -> None:
        """Hide the message if it goes straight to a part that checks it, as in `guard >> x`."""
        traits, parts = self._call_traits, self._parts
        if traits.shape is Shape.MODEL:  # its parts are tools, which never get its message
            return
        if not any(map(checks_message, parts)):  # as is usual, so arrows are seldom worked out
            return
        entries = {arrow.target for arrow in self._arrows() if arrow.source is None}
        if any(checks_message(part) for index, part in enumerate(parts) if index in entries):
            vars(self)["_call_traits"] = replace(traits, hides_message=True)

    def _checks_message(self) -> bool:
        """Say whether the message that the agent is given has yet to pass a check in it."""
        return self._call_traits.hides_message

    def _judges_files(self) -> bool:
        """Say whether the agent scores the workspace's files, and ignores its message."""
        traits = self._call_traits
        return self._parts[0]._judges_files() if traits.wraps else traits.judges_files

    def _conversation_owners(self) -> Mapping[str, BaseAgent[Any, Any]]:
        """Return the agents in this one that keep a conversation, by name."""
        return self._held_owners

    def _input_hint(self) -> Any:
        """Return the type by which a stored run's first message is decoded."""
        return first_parameter_hint(self.handle)

    def _output_hint(self) -> Any:
        """Return the type that the agent is declared to give."""
        if self._call_traits.wraps:
            return self._parts[0]._output_hint()
        for base in getattr(self, "__orig_bases__", ()):  # as in `class Panel(Flow[Any, Review])`
            if (types := get_args(base)) and isinstance(types[-1], type):
                return types[-1]
        return self._reply_type() or return_hint(self.handle)

    def _reply_type(self) -> Any:
        """Return the type of the output if that is a model's own reply, and otherwise `None`."""
        return self._parts[0]._reply_type() if self._call_traits.wraps else None

    def _arrows(self) -> Iterable[Arrow]:
        """Return the arrows between `_parts`, for a diagram. By default they stand side by side."""
        for index in range(len(self._parts)):
            yield from (Arrow(None, index), Arrow(index, None))

    def _caption(self) -> str:
        """Return a few words on the agent's settings, for a diagram."""
        return ""


class Outline(NamedTuple):
    """An agent as a diagram or the command sees it, without running it."""

    shape: Shape | None  # as its traits declare it
    parts: tuple[BaseAgent[Any, Any], ...]
    caption: str
    arrows: Callable[[], Iterable[Arrow]]


def outline(agent: BaseAgent[Any, Any]) -> Outline:
    return Outline(agent._call_traits.shape, agent._parts, agent._caption(), agent._arrows)


class Extras(NamedTuple):
    """What an agent can be given after it was built, beside a name."""

    description: str | None
    at_most_once: bool
    hooks: Any
    originals: tuple[BaseAgent[Any, Any], ...]  # of which it is an unchanged copy


def extras_of(agent: BaseAgent[Any, Any]) -> Extras:
    description = vars(agent).get("__doc__")
    return Extras(description, agent._at_most_once, agent._interceptor, agent._unchanged_copy_of)


def copy_extras(
    original: BaseAgent[Any, Any], copy: BaseAgent[Any, Any], first: Mapping[str, Any]
) -> None:
    """Give a copy the original's name, description and mark, unless they are its `first` ones."""
    for name in vars(original).keys() & {"name", "__doc__", "_at_most_once"}:
        if name not in first or first[name] != vars(original)[name]:
            vars(copy)[name] = vars(original)[name]


def mark_as_unchanged_copy(copy: BaseAgent[Any, Any], original: BaseAgent[Any, Any]) -> None:
    vars(copy)["_unchanged_copy_of"] = (original, *original._unchanged_copy_of)


def has_own_name(agent: BaseAgent[Any, Any]) -> bool:
    return "name" in vars(agent)


def input_hint(agent: BaseAgent[Any, Any]) -> Any:
    """Return the type of the agent's message."""
    return agent._input_hint()


def is_judge(agent: BaseAgent[Any, Any]) -> bool:
    """Say whether an agent is declared to give a `Verdict`."""
    return holds_verdict(agent._output_hint())


def checks_message(agent: BaseAgent[Any, Any]) -> bool:
    return agent._checks_message()


def judges_files(agent: BaseAgent[Any, Any]) -> bool:
    return agent._judges_files()


def holds_verdict(hint: Any) -> bool:
    """Say whether a type is a `Verdict`, alone or in a tuple."""
    hints = get_args(hint) if get_origin(hint) is tuple else (hint,)
    return any(isinstance(each, type) and issubclass(each, Verdict) for each in hints)


def reply_type(agent: BaseAgent[Any, Any]) -> Any:
    """Return the type of the agent's output if that is a model's own reply, or else `None`."""
    return agent._reply_type()


def conversation_names(agent: BaseAgent[Any, Any]) -> Iterable[str]:
    """Return the names of the conversations that an agent's parts are known to keep."""
    return agent._conversation_owners().keys()


def unwrapped(agent: BaseAgent[Any, Any]) -> BaseAgent[Any, Any]:
    """Return the agent by which a tool or a node is known: the one inside a nameless wrapper."""
    while agent._call_traits.wraps and is_nameless(agent):
        agent = agent._parts[0]
    return agent


def is_bare(agent: BaseAgent[Any, Any]) -> bool:
    """Say whether an agent has neither a name nor hooks, so that its parts can stand for it."""
    return is_nameless(agent) and agent._interceptor is None


def is_nameless(agent: BaseAgent[Any, Any]) -> bool:
    usual = (agent._call_traits.kind, type(agent).__name__)
    return "name" not in vars(agent) and agent.name in usual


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
