"""Functions, and objects with a `call` method, as agents."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from contextlib import nullcontext
from functools import partial
from inspect import isasyncgenfunction, isawaitable, iscoroutinefunction
from typing import Any, Protocol, TypeVar, overload

from ..journal import JOURNAL
from ..journal.format.codec import Codec
from ..kernel.call import CURRENT
from ..kernel.protocols import RunsFunction
from ..runtime.threads import in_thread
from ..values import checks
from ..values.errors import ConfigError
from ..values.hints import first_parameter_hint, return_hint
from ..values.result import Result
from ..values.text import name_of
from .base import Agent, AgentLike, BaseAgent, variant

A = TypeVar("A")
B = TypeVar("B")


def is_async(function: Any) -> bool:
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


def awaitable(
    function: Callable[..., Any], *, blocking: bool = True, is_step: bool = False
) -> Callable[..., Any]:
    """Return an async form of any function. A plain one runs in a thread if it is `blocking`.

    `is_step` says that it is the work of an agent that `RunsFunction`.
    """
    if is_async(function):
        return function

    async def run(*args: Any, **kwargs: Any) -> Any:
        if blocking:
            call = CURRENT.get()
            journal = JOURNAL.of(call) if is_step and call and call.recorder else None
            watching = nullcontext if journal is None else journal.leftovers.watching
            outcome = await in_thread(partial(function, *args, **kwargs), watching)
        else:
            outcome = function(*args, **kwargs)
        return await outcome if isawaitable(outcome) else outcome  # as from a lambda

    return run


class FunctionAgent(BaseAgent[Any, Any], RunsFunction):
    _not_parameters = ("name", "source", "blocking", "at_most_once")

    def __init__(self, source: Any, name: str | None, blocking: bool, at_most_once: bool) -> None:
        function = source
        if isinstance(source, type) and hasattr(source, "call"):
            raise ConfigError(
                f"{source.__name__} is a class. Pass an instance: {source.__name__}()."
            )
        if callable(getattr(source, "call", None)):
            function = source.call
            own_name = getattr(source, "name", None)
            usual = own_name if own_name and isinstance(own_name, str) else type(source).__name__
        elif callable(source):
            usual = name_of(source)
        else:
            raise ConfigError(
                f"A step must be an agent, a function or an object with a call method, not "
                f"{type(source).__name__}. {_way_to_a_step(source)}"
            )
        if isasyncgenfunction(function):
            raise ConfigError(
                f"{usual!r} is an async generator, but a step returns one value. "
                "Send the pieces with current_call().emit(piece) and return the whole."
            )
        checks.takes_one_argument(f"The step {usual!r}", function)
        if hasattr(type(source), "_step_options"):  # a tool brings its own
            usual, may_block, once = source._step_options()
            blocking = blocking and may_block
            at_most_once = at_most_once or once
        super().__init__(name=usual if name is None else name)
        self.__doc__ = getattr(source, "__doc__", None)
        self.handle = awaitable(function, blocking=blocking, is_step=True)  # type: ignore[method-assign]
        self._source = source
        self._function: Callable[..., Any] = function
        self._codec = Codec.returned_by(function)
        self._at_most_once = at_most_once

    def reset(self) -> None:
        if callable(reset := getattr(self._source, "reset", None)):
            reset()

    def _input_hint(self) -> Any:
        return first_parameter_hint(self._function)

    def _output_hint(self) -> Any:
        return return_hint(self._function)


def _way_to_a_step(source: Any) -> str:
    if callable(getattr(source, "complete", None)):
        return "A model needs an agent round it: LLMAgent(model=...)."
    if isinstance(source, list | tuple):
        return "Join judges with Panel([...]), and steps with SequentialFlow([...])."
    named = " For a model's name, write LLMAgent(model=...)." if isinstance(source, str) else ""
    return f"Pass the function itself, without calling it.{named}"


class _Decorator(Protocol):
    @overload
    def __call__(self, x: Callable[[A], Awaitable[Result[B]]], /) -> BaseAgent[A, B]: ...
    @overload
    def __call__(self, x: Callable[[A], Awaitable[B]], /) -> BaseAgent[A, B]: ...
    @overload
    def __call__(self, x: Callable[[A], Result[B]], /) -> BaseAgent[A, B]: ...
    @overload
    def __call__(self, x: Callable[[A], B], /) -> BaseAgent[A, B]: ...


# fmt: off
@overload
def as_agent(x: Agent[A, B], /, *, name: str | None = ..., blocking: bool = ..., at_most_once: bool = ...) -> BaseAgent[A, B]: ...  # noqa: E501
@overload
def as_agent(x: Callable[[A], Awaitable[Result[B]]], /, *, name: str | None = ..., blocking: bool = ..., at_most_once: bool = ...) -> BaseAgent[A, B]: ...  # noqa: E501
@overload
def as_agent(x: Callable[[A], Awaitable[B]], /, *, name: str | None = ..., blocking: bool = ..., at_most_once: bool = ...) -> BaseAgent[A, B]: ...  # noqa: E501
@overload
def as_agent(x: Callable[[A], Result[B]], /, *, name: str | None = ..., blocking: bool = ..., at_most_once: bool = ...) -> BaseAgent[A, B]: ...  # noqa: E501
@overload
def as_agent(x: Callable[[A], B], /, *, name: str | None = ..., blocking: bool = ..., at_most_once: bool = ...) -> BaseAgent[A, B]: ...  # noqa: E501
@overload
def as_agent(x: AgentLike, /, *, name: str | None = ..., blocking: bool = ..., at_most_once: bool = ...) -> BaseAgent[Any, Any]: ...  # noqa: E501
@overload
def as_agent(*, name: str | None = ..., blocking: bool = ..., at_most_once: bool = ...) -> _Decorator: ...  # noqa: E501
# fmt: on
def as_agent(
    x: Any = ..., /, *, name: str | None = None, blocking: bool = True, at_most_once: bool = False
) -> Any:
    """Make an agent of a function or of an object with a `call` method. Also a decorator.

    A plain function runs in a worker thread unless `blocking=False`, and a cancellation abandons
    it there. With `at_most_once=True` a cancellation waits for the step, and neither a retry nor a
    resume repeats it. An agent is returned as it is, or as a renamed copy.
    """
    if x is ...:
        return partial(as_agent, name=name, blocking=blocking, at_most_once=at_most_once)
    if isinstance(x, BaseAgent):
        return variant(x, name, at_most_once)
    return FunctionAgent(x, name, blocking, at_most_once)


def as_agents(steps: Any, owner: str) -> list[BaseAgent[Any, Any]]:
    """Adapt a flow's steps. One step by itself counts as a list of one."""
    if callable(steps) or hasattr(steps, "call"):
        steps = [steps]
    if isinstance(steps, str | bytes | Mapping | Set) or not isinstance(steps, Iterable):
        raise ConfigError(
            f"{owner} takes a list of agents or functions, not a {type(steps).__name__}: "
            f"write {owner}([first, second])."
        )
    agents = [as_agent(step) for step in steps]
    if not agents:
        raise ConfigError(f"{owner} needs at least one step: write {owner}([first, second]).")
    return agents
