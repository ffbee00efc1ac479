"""`node` and `route`: functions and agents as nodes."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from inspect import Parameter, isasyncgenfunction, signature
from typing import Any, Protocol, TypedDict, Unpack, cast, overload

from ..core.agents.base import Agent, BaseAgent
from ..core.agents.functions import as_agent, awaitable
from ..core.agents.structure import input_hint, unwrapped
from ..core.journal.format.codec import PLAIN, Codec
from ..core.kernel.call import CURRENT, Call
from ..core.kernel.protocols import RunsFunction
from ..core.values import text
from ..core.values.checks import nearest
from ..core.values.hints import resolve, return_hint
from ..core.values.result import Result
from .errors import GraphConfigError
from .graph import Graph, interface_of
from .nodes import END, AnyNode, Node, NodeSpec, P, R, name_of, names_in, spec_of

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # A parameter's annotation may name a class that is defined further down.
    signature = partial(signature, annotation_format=Format.FORWARDREF)

Names = str | Sequence[str] | None
Targets = Iterable[str | AnyNode]


class NodeOptions(TypedDict, total=False):
    """The options that `node` and `route` share."""

    name: str | None
    input_name: Names
    emit: Names
    wait_for: Names
    after_loop: bool | None
    blocking: bool
    at_most_once: bool


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Node[P, R]: ...


@overload
def node(
    source: Agent[Any, Any], /, *, output_name: Names = ..., **options: Unpack[NodeOptions]
) -> AnyNode: ...
@overload
def node(
    source: Callable[P, R], /, *, output_name: Names = ..., **options: Unpack[NodeOptions]
) -> Node[P, R]: ...
@overload
def node(*, output_name: Names = ..., **options: Unpack[NodeOptions]) -> _Decorator: ...
def node(source: Any = ..., /, *, output_name: Names = None, **options: Unpack[NodeOptions]) -> Any:
    """Make a graph node of a function, an agent or a graph. Also a decorator.

    A function reads the values that its parameters name. An agent is sent the value named by
    `input_name`, or a dict if that is a tuple. `output_name` names the return value, or each item
    of a returned tuple. `emit` and `wait_for` order nodes that share no data. A node that only
    reads a loop's values runs once the loop has ended if `after_loop` is true, and in every pass
    if it is false. `blocking` and `at_most_once` are as for `as_agent`. Given a node, it returns
    a copy with these changes. Raises `GraphConfigError`.
    """
    if source is ...:
        return partial(node, output_name=output_name, **options)
    return _make(source, output_name, (), options)


@overload
def route(
    source: Agent[Any, Any], /, *, targets: Targets, **options: Unpack[NodeOptions]
) -> AnyNode: ...
@overload
def route(
    source: Callable[P, R], /, *, targets: Targets, **options: Unpack[NodeOptions]
) -> Node[P, R]: ...
@overload
def route(*, targets: Targets, **options: Unpack[NodeOptions]) -> _Decorator: ...
def route(source: Any = ..., /, *, targets: Any = None, **options: Unpack[NodeOptions]) -> Any:
    """Make a node that decides what runs next, by returning one of `targets`. Also a decorator.

    A target is a node, a node's name or `END`. The other options are those of `node`. Raises
    `GraphConfigError`.
    """
    several = isinstance(targets, Iterable) and not isinstance(targets, str)
    names = [name_of(target) for target in targets] if several else []
    if not names or not all(isinstance(name, str) for name in names):
        raise GraphConfigError(
            "A route needs a list of the nodes that it may choose, such as "
            f'@route(targets=["write", END]), not {targets!r}.'
        )
    if source is ...:
        return partial(route, targets=names, **options)
    return _make(source, (), tuple(dict.fromkeys(map(str.__str__, names))), options)


def _make(source: Any, output_name: Names, targets: tuple[str, ...], options: NodeOptions) -> Any:
    for option in options.keys() - NodeOptions.__annotations__:
        known = [*NodeOptions.__annotations__, "targets" if targets else "output_name"]
        raise GraphConfigError(
            f"A {'route' if targets else 'node'} has no option {option!r}.{nearest(option, known)} "
            f"Its options are {', '.join(known)}."
        )
    if isinstance(source, Node):  # a copy, with whatever is not given anew
        old = spec_of(source)
        if output_name is None:
            output_name = old.single_output or old.data_outputs
            targets = old.targets
        options = cast(NodeOptions, {**old.options, **options})
        source = old.source
    if not callable(source) and not hasattr(source, "call"):
        raise GraphConfigError(
            f"A node is made of a function or an agent, not {source!r}. "
            'Give options by keyword: @node(output_name="draft").'
        )
    name = options.get("name")
    input_name = options.get("input_name")
    blocking = options.get("blocking", True)
    once = options.get("at_most_once", False)
    if input_name is None and not hasattr(source, "call"):
        name = text.name_of(source) if name is None else name
        spec = _new_spec(source, name, output_name, targets, options)
        _take_function(spec, source)
        spec.agent = _FunctionNode(spec, awaitable(source, blocking=blocking, is_step=True), once)
    else:
        agent = as_agent(source, name=name, blocking=blocking, at_most_once=once)
        if isinstance(agent, Graph):
            output_name = interface_of(agent).output_names(output_name)
        spec = _new_spec(source, unwrapped(agent).name, output_name, targets, options)
        _take_agent(spec, agent, input_name)
    _check_signals(spec)
    return Node(spec, _remake)


def _remake(spec: NodeSpec, source: Any) -> Any:
    """Make the same node of another function or agent."""
    outputs = spec.single_output or spec.data_outputs
    return _make(source, outputs, spec.targets, cast(NodeOptions, spec.options))


def _new_spec(
    source: Any, name: Any, output_name: Names, targets: tuple[str, ...], options: NodeOptions
) -> NodeSpec:
    if not isinstance(name, str) or not name.strip() or name == END:
        raise GraphConfigError(f'A node cannot be named {name!r}. Give it a name="...".')
    if not isinstance(after_loop := options.get("after_loop"), bool | None):
        raise GraphConfigError(
            f"The after_loop of {name!r} must be True or False, not {after_loop!r}."
        )
    return NodeSpec(
        name,
        source,
        options,
        names_in(f"The output_name of {name!r}", output_name),
        output_name if isinstance(output_name, str) else None,
        names_in(f"The emit of {name!r}", options.get("emit")),
        names_in(f"The wait_for of {name!r}", options.get("wait_for")),
        targets,
        after_loop,
    )


def _check_signals(spec: NodeSpec) -> None:
    for name in spec.emit:
        if name in spec.data_outputs:
            raise GraphConfigError(
                f"Node {spec.name!r} has {name!r} as both emit and output_name. "
                "Give the signal a name of its own."
            )
    for name in spec.wait_for:
        if name in spec.inputs:
            raise GraphConfigError(
                f"Node {spec.name!r} has {name!r} as both wait_for and a parameter. "
                "A node already waits for its parameters: remove it from wait_for."
            )


def _take_function(spec: NodeSpec, function: Callable[..., Any]) -> None:
    if isasyncgenfunction(function):
        raise GraphConfigError(
            f"Node {spec.name!r} is an async generator, but a node returns once. "
            "Send the pieces with current_call().emit(piece) and return the whole."
        )
    parameters = _parameters_of(function)
    for parameter in parameters:
        if parameter.kind not in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
            raise GraphConfigError(
                f"Node {spec.name!r} has the parameter {str(parameter)!r}, which cannot be wired "
                "by name. Give it ordinary named parameters, or pass input_name."
            )
    spec.inputs = tuple(p.name for p in parameters)
    if optional := [p.name for p in parameters if p.default is not p.empty]:
        spec.defaults = frozenset(optional)
    spec.hints = partial(_hints_of, function)  # only a store asks, so no signature is kept


def _parameters_of(function: Callable[..., Any]) -> Collection[Parameter]:
    try:
        return signature(function).parameters.values()
    except ValueError:  # some built-ins have no signature
        return signature(lambda *args: None).parameters.values()


def _hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    annotated = (p for p in _parameters_of(function) if p.annotation is not p.empty)
    return {p.name: resolve(function, p.annotation) for p in annotated}


def _take_agent(spec: NodeSpec, agent: BaseAgent[Any, Any], input_name: Names) -> None:
    spec.agent = agent
    spec.inputs = names_in(f"The input_name of {spec.name!r}", input_name)
    if isinstance(agent, Graph):
        inner = interface_of(agent)
        spec.hints = inner.hints
        spec.may_omit = inner.output is None
        if input_name is None:
            # What the graph's own loops carry starts afresh in each call, unless it is asked for.
            settings = [name for name in agent.inputs.optional if name not in inner.producers]
            spec.inputs = (*agent.inputs.required, *settings)
        spec.defaults = frozenset(agent.inputs.optional).intersection(spec.inputs)
    elif input_name is None:
        raise GraphConfigError(
            f"Node {spec.name!r} is an agent, so it needs to be told which value is its message: "
            'node(agent, input_name="topic", output_name="draft").'
        )
    if isinstance(input_name, str):
        spec.bare_input = input_name
        spec.defaults = frozenset()
        spec.hints = lambda: {input_name: input_hint(agent)}


class _FunctionNode(BaseAgent[dict[str, Any], Any], RunsFunction):
    """A function whose message is its keyword arguments."""

    def __init__(self, spec: NodeSpec, run: Callable[..., Awaitable[Any]], once: bool) -> None:
        super().__init__(name=spec.name)
        self._spec = spec
        self._function = run
        self._at_most_once = once
        if spec.single_output:
            self._codec = Codec.returned_by(spec.source)
        elif spec.data_outputs:
            self._codec = Codec(self._tuple_hint)
        else:
            self._codec = PLAIN

    async def handle(self, arguments: dict[str, Any], /) -> Any:
        return self.value_of(CURRENT.get(), await self._function(**arguments))

    def value_of(self, call: Call | None, returned: Any) -> Any:
        spec = self._spec
        if spec.single_output:
            return returned
        if isinstance(returned, Result) and call:
            returned = call.adopt(returned)
        # A wrong value fails here, before it is recorded, so that a mended function can resume.
        if spec.targets:
            return spec.choice(returned)
        return returned if spec.unpack(returned) else None

    def _tuple_hint(self) -> Any:
        hint = return_hint(self._spec.source)
        return tuple[Any, ...] if hint is Any else hint
