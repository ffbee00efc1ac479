"""What a graph takes and returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, get_origin

from ..core.agents.structure import holds_guard
from ..core.values.checks import nearest
from ..core.values.value import Value
from .errors import GraphError, GraphInputError
from .nodes import NodeSpec
from .order import members, union
from .schedule import Schedule


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class GraphInputs(Value):
    """What a graph takes.

    `required` and `optional` are names of inputs. `entrypoints` maps the name of each node that
    reads a value from the previous pass to those parameters.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...]
    entrypoints: Mapping[str, tuple[str, ...]]


class Interface:
    """Turns a graph's message into named values, and its final values into its output."""

    def __init__(self, nodes: Sequence[NodeSpec], schedule: Schedule, output: str | None) -> None:
        self._nodes = nodes  # as listed
        self._schedule = schedule
        self._readers = {name: node for node in reversed(nodes) for name in node.inputs}
        self.producers = {name: node for node in nodes for name in node.data_outputs}
        self.inputs = self._find_inputs()
        self.output = output
        self._dropped, self._always_made = self._find_dropped()

    def result(self, graph: str, values: dict[str, Any]) -> Any:
        """Return the graph's output. Raises `GraphError` if no node produced it."""
        if self.output is not None and self.output not in values:
            raise GraphError(
                f"Graph {graph!r} ended without its output {self.output!r}: "
                f"{(self.producers.get(self.output) or self._readers[self.output]).name!r} did "
                "not produce it. Produce it on every branch, or leave out output=."
            )
        return values if self.output is None else values[self.output]

    def starting_values(self, graph: str, message: Any) -> dict[str, Any]:
        """Return a message as values by name. Raises `GraphInputError`."""
        required = self.inputs.required
        only = self._only_input()
        if isinstance(message, Mapping) and not self._is_a_value(message):
            values = dict(message)
        elif message is None and not required:
            values = {}
        elif only is not None:
            values = {only: message}
        else:
            raise GraphInputError(
                f"Graph {graph!r} takes a mapping of its inputs "
                f"({', '.join(required + self.inputs.optional) or 'it has none'}), "
                f"not a {type(message).__name__}."
            )
        for name in values:
            if name not in self._readers and name not in self.producers:
                known = required + self.inputs.optional
                raise GraphInputError(
                    f"Graph {graph!r} has no input {name!r}.{nearest(name, known)} "
                    f"Its inputs are: {', '.join(known) or 'none'}."
                )
        if missing := [name for name in required if name not in values]:
            raise GraphInputError(
                f"Graph {graph!r} is missing {'; '.join(map(self._need_of, missing))}. "
                "Add it to the inputs, or give the parameter a default."
            )
        return values

    def check_none_is_dropped(self, graph: str, values: Mapping[str, Any]) -> None:
        """Raise `GraphInputError` for an input that a node would replace before any reads it."""
        # A graph accepts its own result, which it knows by the values that every result has.
        if self._dropped.isdisjoint(values) or values.keys() >= self._always_made:
            return
        name = min(self._dropped.intersection(values))
        producer = self.producers[name].name
        raise GraphInputError(
            f"Graph {graph!r} would drop the input {name!r}: node {producer!r} produces that "
            f"name, and no node reads it before then. Leave it out, or give {producer!r} a "
            f"parameter {name!r} to start from it."
        )

    def _only_input(self) -> str | None:
        names = self.inputs.required or self.inputs.optional
        return names[0] if len(names) == 1 else None

    def _is_a_value(self, message: Mapping[Any, Any]) -> bool:
        """Say whether a mapping is itself the one input, whose annotation asks for a mapping."""
        only = self._only_input()
        if only not in self.inputs.required or only in message:
            return False
        hint = self.hints().get(only)
        kind = get_origin(hint) or hint
        return isinstance(kind, type) and issubclass(kind, Mapping)

    def _need_of(self, name: str) -> str:
        reader = next(
            step.node.name
            for step in self._schedule.steps
            if (name, 0) in step.reads and name not in step.node.defaults
        )
        need = f"the input {name!r}, which node {reader!r} needs"
        if name in self.producers:
            return f"{need} before {self.producers[name].name!r} has produced it"
        return need

    def output_names(self, given: str | Sequence[str] | None) -> str | Sequence[str] | None:
        """Return the `output_name` of this graph as a node. A tuple picks from its values."""
        if self.output is not None:
            return self.output if given is None else given
        if given is None:
            return tuple(self.producers)
        return (given,) if isinstance(given, str) and given in self.producers else given

    def hints(self) -> dict[str, Any]:
        """Return the type of each value that a node reads, by its first annotation."""
        pairs = (pair for node in reversed(self._nodes) for pair in node.hints().items())
        return {name: hint for name, hint in pairs if hint is not Any}

    def input_hint(self) -> Any:
        """Return the type of the graph's message."""
        from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

        # Only the inputs: as a tool, a graph must not invite a model to fill in its inner values.
        known = self.hints()
        hints = {name: known.get(name, Any) for name in self.inputs.required + self.inputs.optional}
        make: Any = TypedDict
        named = make("Inputs", hints, total=False)
        named.__pydantic_config__ = {"extra": "forbid", "arbitrary_types_allowed": True}
        only = self._only_input()
        if only is None:
            return named
        return named | (str | int | float | list[Any] if hints[only] is Any else hints[only])

    def _find_inputs(self) -> GraphInputs:
        order = self._schedule.order
        steps = self._schedule.steps
        required: dict[str, None] = {}
        optional: dict[str, None] = {}
        entrypoints: dict[str, tuple[str, ...]] = {}
        for node in self._nodes:
            unfed = [name for name, fed in steps[order.index[node.name]].reads if not fed]
            for name in unfed:
                (optional if name in node.defaults else required)[name] = None
            if carried := tuple(name for name in unfed if order.producers[name]):
                entrypoints[node.name] = carried
        only_optional = tuple(name for name in optional if name not in required)
        return GraphInputs(tuple(required), only_optional, MappingProxyType(entrypoints))

    def _find_dropped(self) -> tuple[set[str], set[str]]:
        """Return the outputs that are of no use as inputs, and those that every result has."""
        order = self._schedule.order
        targets = union(order.targets(route)[0] for route in members(order.routes))
        uncertain = order.reached_from(targets)
        uncertain |= order.reached_from(
            union(node.may_omit << i for i, node in enumerate(order.nodes))
        )
        always = {name for name in self.producers if order.producers[name] & ~uncertain}
        # An input stands in for a producer that is skipped, if a reader can run all the same.
        used = {self.output, *(name for node in order.nodes for name in node.defaults)}
        used.update(name for index in members(targets) for name in order.nodes[index].inputs)
        taken = {*self.inputs.required, *self.inputs.optional, *(used - always)}
        guards = (step for step in self._schedule.steps if holds_guard(step.node.agent))
        checked = union(step.earlier for step in guards)  # whose values a result may leave out
        kept = {name for name in always if order.producers[name] & ~checked}
        return self.producers.keys() - taken, kept
