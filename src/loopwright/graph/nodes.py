"""Nodes: agents with named inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import update_wrapper
from inspect import isfunction
from types import MethodType
from typing import Any, Final, Generic, ParamSpec, Self, TypeVar

from ..core.agents.base import BaseAgent
from ..core.agents.structure import holds_verdict, is_judge
from ..core.values.built import Built
from ..core.values.checks import nearest
from ..core.values.hints import return_hint
from ..core.values.text import shorten
from .errors import GraphConfigError, GraphError

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class _End(StrEnum):
    # It is text, so that a route is annotated `-> str` and its choice is stored as it is.
    END = "END"

    def __repr__(self) -> str:
        return "END"


END: Final = _End.END
"""The target of a route that chooses no branch and starts no pass."""


@dataclass(slots=True, eq=False, repr=False)
class NodeSpec:
    """What the planner and the scheduler know about a node. `node` and `route` fill it in."""

    name: str
    source: Any  # the function or agent that the user gave
    options: Mapping[str, Any]  # as given, for making a copy
    data_outputs: tuple[str, ...]
    single_output: str | None  # returned by itself, and not in a tuple or a mapping
    emit: tuple[str, ...]
    wait_for: tuple[str, ...]
    targets: tuple[str, ...]
    after_loop: bool | None
    agent: BaseAgent[Any, Any] = field(init=False)
    inputs: tuple[str, ...] = ()
    defaults: frozenset[str] = frozenset()
    hints: Callable[[], Mapping[str, Any]] = dict  # the types of the inputs, for a store
    bare_input: str | None = None  # sent by itself, and not in a dict
    may_omit: bool = False  # a graph's result lacks the outputs of its skipped nodes

    def is_judge(self) -> bool:
        """Say whether the node is declared to return a `Verdict`, alone or in a tuple."""
        if isinstance(self.source, BaseAgent):
            return is_judge(self.source)
        return holds_verdict(return_hint(getattr(self.source, "call", self.source)))

    def fits(self, returned: Any) -> bool:
        """Say whether a value can be taken as the node's choice or its outputs."""
        try:
            if self.targets:
                self.choice(returned)
            elif not self.single_output:
                self.unpack(returned)
        except GraphError:
            return False
        return True

    def choice(self, returned: Any) -> str:
        """Return the name of the target that a route returned."""
        if type(returned) is str and returned in self.targets:
            return returned
        choice = name_of(returned)
        if isinstance(choice, str) and choice not in self.targets:
            choice = choice.strip()  # a model's reply often ends in a newline
        if isinstance(choice, str) and choice in self.targets:
            return self.targets[self.targets.index(choice)]  # as plain text, even for an enum
        fix = nearest(shorten(str(choice), 80), self.targets)
        raise GraphError(
            f"Route {self.name!r} returned {shorten(repr(returned), 80)}, but its targets are "
            f"{', '.join(self.targets)}.{fix} Return one of them, or add it to targets."
        )

    def unpack(self, returned: Any) -> dict[str, Any]:
        """Return the outputs by name, for a node that has none or several."""
        names = self.data_outputs
        if not names:
            return {}
        if isinstance(returned, tuple | list) and len(returned) == len(names):
            return dict(zip(names, returned, strict=True))
        if isinstance(returned, Mapping) and (self.may_omit or returned.keys() >= set(names)):
            return {name: returned[name] for name in names if name in returned}
        size = f" of {len(returned)}" if isinstance(returned, tuple | list | Mapping) else ""
        raise GraphError(
            f"Node {self.name!r} returned a {type(returned).__name__}{size}, but its outputs are "
            f"{', '.join(names)}. Return a tuple of {len(names)}, or change its output_name."
        )


class Node(Built, Generic[P, R]):
    """A step of a `Graph`, made by `node` or `route`. Calling it calls its function directly.

    Attributes:
        name: What targets and edges call it.
        inputs: The names that it reads.
        defaults: The inputs that it can do without.
        data_outputs: The names of the values that it produces.
        outputs: Those, and the signals in `emit`.
        emit: The signals that it gives when it has run.
        wait_for: The signals and outputs that it waits for.
        targets: What a route may return. Empty for any other node.
    """

    _keeps_arguments = False  # its spec has them

    def __init__(self, spec: NodeSpec, remake: Callable[[NodeSpec, Any], AnyNode]) -> None:
        if callable(spec.source):
            update_wrapper(self, spec.source, updated=())
        self._spec = spec
        self._remake = remake  # makes the same node of another function
        self.name = spec.name
        self.inputs = spec.inputs
        self.defaults = spec.defaults
        self.data_outputs = spec.data_outputs
        self.outputs = spec.data_outputs + spec.emit
        self.emit = spec.emit
        self.wait_for = spec.wait_for
        self.targets = spec.targets

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._spec.source(*args, **kwargs)  # type: ignore[no-any-return]

    def __get__(self, instance: object, owner: type | None = None) -> AnyNode:
        """Bind a decorated method, so that `self` is not taken for an input."""
        if instance is None or not isfunction(self._spec.source):
            return self
        return self._remake(self._spec, MethodType(self._spec.source, instance))

    def _build_arguments(self) -> dict[str, Any]:
        spec = self._spec
        outputs = spec.single_output or spec.data_outputs
        return {**spec.options, "source": spec.source, "outputs": outputs, "targets": spec.targets}

    def _build_again(self, changes: Mapping[str, Any]) -> Self:
        return self._remake(self._spec, changes["source"])  # type: ignore[return-value]

    def __repr__(self) -> str:
        arrow, after = ("=>", self.targets) if self.targets else ("->", self.data_outputs)
        return f"<node {self.name}({', '.join(self.inputs)}) {arrow} ({', '.join(after)})>"


AnyNode = Node[..., Any]


def spec_of(node: AnyNode) -> NodeSpec:
    """Return the record behind a public node."""
    return node._spec


def name_of(target: Any) -> Any:
    """Return the name of a node, and anything else as it is."""
    return target.name if isinstance(target, Node) else target


def names_in(option: str, given: Any) -> tuple[str, ...]:
    """Return the names in an option that takes none, one or several."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = tuple(given) if several else () if given is None else (given,)
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise GraphConfigError(
            f'{option} must be a name or a tuple of different names, such as ("draft", "notes"), '
            f"not {given!r}."
        )
    return names
