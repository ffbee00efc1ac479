"""Functions and agents as tools."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import update_wrapper
from inspect import isasyncgenfunction, isfunction, isgeneratorfunction
from typing import Any, Generic, Protocol, TypedDict, Unpack, cast, overload

from typing_extensions import ParamSpec, TypeVar

from ..core.agents.base import Agent, BaseAgent
from ..core.agents.functions import FunctionAgent, as_agent, awaitable, is_async
from ..core.agents.structure import input_hint, unwrapped
from ..core.kernel.call import CURRENT
from ..core.values import checks
from ..core.values.built import Built
from ..core.values.cached import cached_property
from ..core.values.errors import ConfigError
from ..core.values.hints import first_parameter
from ..core.values.messages import ToolCall
from ..core.values.result import Result, is_usable
from ..core.values.text import name_of
from ..core.workspace import files_of
from ..models.protocol import ToolSpec
from .docstrings import documentation
from .errors import ToolError
from .parameters import Signature, ToolParameters
from .permissions import Permission, checked_permissions
from .state import State
from .toolbox import MAX_RESULT_CHARS, Arguments, Rules, Usable, legal_name

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)

# The options that a tool keeps inside a wrapper such as `Retry`. Its step takes the others.
_KEPT_WHEN_WRAPPED = (
    "description",
    "sequential",
    "max_result_chars",
    "permissions",
    "preview",
    "needs_workspace",
)


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    sequential: bool
    at_most_once: bool
    blocking: bool
    max_result_chars: int
    permissions: Sequence[Permission]
    preview: Callable[[ToolCall], str | Awaitable[str]]
    needs_workspace: bool


class Tool(Built, Generic[P, R]):
    """A function or an agent that a model can call, as `@tool` makes it.

    A function stays directly callable. `spec` is what the model is shown.
    """

    def __init__(self, source: Any, options: ToolOptions) -> None:
        for option in options.keys() - ToolOptions.__annotations__.keys():
            known = list(ToolOptions.__annotations__)
            raise ConfigError(f"A tool has no option {option!r}.{checks.nearest(option, known)}")
        self._source = source
        self._options = options
        self._agent: BaseAgent[Any, Any] | None = None
        if callable(getattr(source, "call", None)):
            self._agent = as_agent(source)
            if isinstance(inner := _function_of(self._agent), Tool):
                kept = {k: v for k, v in inner._options.items() if k in _KEPT_WHEN_WRAPPED}
                options = self._options = cast(ToolOptions, kept | options)
        else:
            checks.function("A tool", source)
            update_wrapper(self, source, updated=())
        usual = unwrapped(self._agent).name if self._agent else name_of(source)
        self.name = options.get("name", legal_name(usual))
        # Plain functions are seldom written to run in several threads at once.
        function = _function_of(self._agent) if self._agent else source
        while isinstance(function, Tool):
            function = function._source
        is_plain = function is not None and not is_async(function)
        self.sequential = options.get("sequential", is_plain)
        self.at_most_once = options.get("at_most_once", False)
        self.max_result_chars = checks.count(
            "max_result_chars", options.get("max_result_chars", MAX_RESULT_CHARS)
        )
        if not isinstance(self.name, str) or not self.name or self.name != legal_name(self.name):
            raise ConfigError(
                f"A tool's name has 1 to 64 letters, digits, _ or -, unlike {self.name!r}."
            )
        if isgeneratorfunction(source) or isasyncgenfunction(source):
            raise ConfigError(
                f"The tool {self.name!r} is a generator. Make it return its whole result."
            )
        # A method's parameters are known once it is bound.
        self._is_method = _is_unbound_method(source)
        if not self._is_method:
            _ = self.spec  # so that a mistake shows where it was made

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._agent is not None:
            raise TypeError(f"{self.name!r} is an agent: use its call(), or list it in tools=.")
        result: R = self._source(*args, **kwargs)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        if instance is None or not self._is_method:
            return self
        return Tool(self._source.__get__(instance, owner), self._options)

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def parse(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return JSON arguments as the tool receives them, or raise `ToolError` with the reason."""
        return self._usable.check(dict(args)).values

    @cached_property
    def spec(self) -> ToolSpec:
        return self._usable.spec

    @cached_property
    def _usable(self) -> Usable:
        if self._is_method:
            raise ConfigError(
                f"The tool {self.name!r} is a method. Take it from an instance of its class."
            )
        return _FunctionTool(self) if self._agent is None else _AgentTool(self, self._agent)

    def _step_options(self) -> tuple[str, bool, bool]:
        """Return its name, `blocking` and `at_most_once`, for whatever makes a step of it."""
        if self._agent is not None:
            raise ConfigError(
                f"The tool {self.name!r} is made of an agent, and is no step. Wrap the agent "
                "first, and make a tool of that: tool(Retry(agent), name=...)."
            )
        return self.name, self._options.get("blocking", True), self.at_most_once


def _is_unbound_method(source: Any) -> bool:
    if not isfunction(source) or not source.__code__.co_argcount:
        return False
    return source.__code__.co_varnames[0] in ("self", "cls")


def usable(made: Tool) -> Usable:
    return made._usable


def agent_in(made: Tool) -> BaseAgent[Any, Any] | None:
    return made._agent


class _LocalTool(Usable):
    def __init__(self, made: Tool, description: str, parameters: ToolParameters) -> None:
        description = made._options.get("description", description)
        self.spec = ToolSpec(made.name, description, parameters.schema)
        sequential = made._options.get("sequential", None if made.sequential else False)
        is_agent = made._agent is not None
        if (preview := made._options.get("preview")) is not None:
            checks.function("preview", preview)
        self.rules = Rules(
            sequential,
            made.at_most_once,
            made.max_result_chars,
            is_agent,
            permissions=checked_permissions(made._options.get("permissions")),
            preview=None if preview is None else awaitable(preview),
            needs_workspace=made._options.get("needs_workspace", False),
        )
        self._parameters = parameters

    def check(self, args: dict[str, Any]) -> Arguments:
        return self._parameters.check(args)

    def _finished(self, result: Result[Any]) -> Result[Any]:
        """Raise `ToolError` for an agent's unfinished work, which must not pass for an answer."""
        if result.completed:
            return result
        why = f", because {result.stopped}".rstrip(".") if result.stopped else ""
        work = "" if result.output is None else f" Its work so far:\n{result.text}"
        raise ToolError(f"{self.spec.name} did not finish{why}.{work}")


class _FunctionTool(_LocalTool):
    def __init__(self, made: Tool) -> None:
        blocking = made._options.get("blocking", True)
        self._function = awaitable(made._source, blocking=blocking, is_step=True)
        self._signature = Signature(made.name, made._source)
        self.may_finish = State in self._signature.supplied.values()
        self.contexts = self._signature.contexts
        super().__init__(made, self._signature.description, self._signature.parameters)

    async def use(self, values: dict[str, Any], supplied: Mapping[type, object]) -> Any:
        args, kwargs = self._signature.bind(values, supplied)
        returned = await self._function(*args, **kwargs)
        if isinstance(returned, Result) and returned.span.is_call:  # not the tool's own making
            return self._finished(returned)
        if (call := CURRENT.get()) is not None and call.held is not None:
            returned = call.unwrap(returned)  # it may be an agent's rejected or missing work
            call.keep(returned)
            if not is_usable(call.result):
                self._finished(call.result)
        return returned


class _AgentTool(_LocalTool):
    def __init__(self, made: Tool, agent: BaseAgent[Any, Any]) -> None:
        self._agent = agent
        hint = input_hint(agent)
        purpose, docs = _purpose(unwrapped(agent))
        name, default = _message_of(agent)
        field = {name: (str if hint is Any else hint, default)}
        super().__init__(made, purpose, ToolParameters(made.name, field, docs))

    async def use(self, values: dict[str, Any], supplied: Mapping[type, object]) -> Any:
        [message] = values.values()
        if (call := CURRENT.get()) is not None and (files := files_of(call)) is not None:
            files.declare(call)  # only the agent's steps write, and each answers for itself
        return self._finished(await self._agent.call(message)).output


def _function_of(agent: BaseAgent[Any, Any]) -> Callable[..., Any] | None:
    face = unwrapped(agent)
    if not isinstance(face, FunctionAgent) or hasattr(face._source, "call"):
        return None
    return face._function


def _message_of(agent: BaseAgent[Any, Any]) -> tuple[str, Any]:
    """Return the parameter's name and default. A function keeps its own, for permissions."""
    function = _function_of(agent)
    if function is None or (first := first_parameter(function)) is None:
        return "message", ...
    return first.name, ... if first.default is first.empty else first.default


def _purpose(agent: BaseAgent[Any, Any]) -> tuple[str, dict[str, str]]:
    """Return the agent's documentation, unless that is only the docstring of a built-in class."""
    is_own = "__doc__" in vars(agent) or not type(agent).__module__.startswith("loopwright.")
    written, docs = documentation(agent) if is_own else ("", {})
    if written or _function_of(agent):
        return written, docs
    return f"Send a message to the agent {agent.name!r}, and get its answer.", docs


class _Decorator(Protocol):
    def __call__(self, source: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(source: Agent[Any, Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(source: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(source: Any = ..., /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function, a method or an agent. Also a decorator, with or without options.

    Its schema comes from type hints and the docstring; what can have none is a `ConfigError`.

    Args:
        name: What the model calls it. By default the function's or the agent's name.
        description: What the model is told it does. By default the docstring.
        sequential: Such calls in one reply run one after another, in the model's order. Plain
            functions do by default. If it is given as true, each is also judged only then.
        at_most_once: A cancellation waits for it, and neither a retry nor a resume repeats it.
        blocking: A plain function runs in a worker thread, where a cancellation abandons it,
            unless this is false.
        max_result_chars: A longer result is cut, and the model is told. By default 30,000.
        permissions: Apply to this tool, beside those of the agent that has it.
        preview: A function of the `ToolCall` that says what it would do. A person who is asked
            about the call sees that too. If it raises `ToolError`, nobody is asked.
        needs_workspace: Its agent refuses to start in a call that has no `workspace=`.
    """
    if source is ...:
        return lambda source: tool(source, **options)
    if isinstance(source, Tool):
        return Tool(source._source, source._options | options) if options else source
    return Tool(source, options)
