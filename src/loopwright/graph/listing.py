"""A graph as its author wrote it, and the checks that its names must pass."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.values.checks import nearest
from .errors import GraphConfigError
from .nodes import END, Node, NodeSpec, name_of, names_in, spec_of


class Edge(NamedTuple):
    """An explicit edge between two named nodes, and the values that it carries."""

    source: str
    target: str
    names: tuple[str, ...]


@dataclass(eq=False, repr=False)
class Listing:
    """A graph as its author wrote it, with every name checked."""

    nodes: Sequence[NodeSpec]
    shared: Collection[str]
    edges: Sequence[Edge] | None
    entrypoint: str | None
    output: str | None

    def ordered_by_edges(self, name: str) -> bool:
        """Return whether explicit edges, and not its name, order a value's readers."""
        return self.edges is not None and (not self.shared or name in self.shared)


def check_listing(nodes: Any, shared: Any, entrypoint: Any, edges: Any, output: Any) -> Listing:
    """Return the arguments of `Graph` as a `Listing`, or raise `GraphConfigError`."""
    named = _by_name(nodes)
    produced = {name: node for node in named.values() for name in node.data_outputs}
    read = {name: node for node in named.values() for name in node.inputs}
    values = {**read, **produced}
    signals = {name for node in named.values() for name in node.data_outputs + node.emit}
    for node in named.values():
        for target in node.targets:
            if target != END:
                _known(target, named, f"Route {node.name!r} has the target", "a node")
        for name in node.wait_for:
            _known(name, signals, f"Node {node.name!r} waits for", "an emit or an output")
        for name in node.emit:
            if name in produced:
                raise GraphConfigError(
                    f"Node {node.name!r} emits {name!r}, which is also an output of "
                    f"{produced[name].name!r}. Give the signal a name of its own."
                )
            if name in read:
                raise GraphConfigError(
                    f"Node {read[name].name!r} has the parameter {name!r}, but {node.name!r} emits "
                    f"that as a signal, which has no value. Use wait_for={name!r}, or rename one."
                )
    shared = names_in("shared", shared)
    for name in shared:
        _known(name, values, "shared has", "a parameter or an output")
    if entrypoint is not None:
        entrypoint = name_of(entrypoint)
        _known(entrypoint, named, "The entrypoint is", "a node")
    if output is not None:
        _known(output, values, "output is", "a parameter or an output")
    checked = None if edges is None else list(_edges(edges, named))
    return Listing(list(named.values()), frozenset(shared), checked, entrypoint, output)


def _by_name(nodes: Any) -> dict[str, NodeSpec]:
    # A set is refused because the listing decides where a loop begins.
    if not isinstance(nodes, Iterable) or isinstance(nodes, str | set | frozenset):
        raise GraphConfigError(
            f"Graph takes a list of nodes, such as Graph([write, grade]), not {nodes!r}."
        )
    named: dict[str, NodeSpec] = {}
    for node in nodes:
        if not isinstance(node, Node):
            shown = getattr(node, "name", None) or getattr(node, "__name__", node)
            raise GraphConfigError(
                f"{shown!r} is not a node. Decorate a function with @node(output_name=...) or "
                "@route(targets=...), or wrap an agent: node(agent, input_name=..., "
                "output_name=...)."
            )
        if node.name in named:
            raise GraphConfigError(
                f"Two nodes are named {node.name!r}. List each node once, and tell nodes of the "
                "same function or agent apart with node(..., name=...)."
            )
        named[node.name] = spec_of(node)
    if not named:
        raise GraphConfigError("A graph needs at least one node, such as Graph([write]).")
    return named


def _edges(edges: Any, named: dict[str, NodeSpec]) -> Iterator[Edge]:
    inputs = {name: set(node.inputs) for name, node in named.items()}
    for edge in edges if isinstance(edges, Iterable) else [edges]:
        if not isinstance(edge, tuple | list) or len(edge) not in (2, 3):
            raise GraphConfigError(
                "edges is a list of (source, target) or (source, target, name_or_names), "
                f"and {edge!r} is neither."
            )
        ends = [name_of(end) for end in edge[:2]]
        for end in ends:
            _known(end, named, f"The edge {ends[0]!r} -> {ends[1]!r} has the end", "a node")
        source = named[ends[0]]
        target = named[ends[1]]
        names = tuple(name for name in source.data_outputs if name in inputs[target.name])
        if len(edge) == 3:
            names = names_in("An edge's third part", edge[2])
            subject = f"The edge {source.name!r} -> {target.name!r} carries"
            for name in names:
                _known(name, source.data_outputs, subject, f"an output of {source.name!r}")
                _known(name, inputs[target.name], subject, f"a parameter of {target.name!r}")
        yield Edge(source.name, target.name, names)


def _known(name: Any, known: Collection[str], subject: str, kind: str) -> None:
    if not isinstance(name, str) or name not in known:
        fix = nearest(name, known) or f" Use one of: {', '.join(sorted(known)[:20]) or 'none'}."
        raise GraphConfigError(f"{subject} {name!r}, which is not {kind} in this graph.{fix}")
