"""A call's shape and role in its entry. Each is written only where the rest does not imply it."""

from __future__ import annotations

from ...values.span import OBSERVER, Place, Role, Span
from ...values.traits import Shape
from .entries import Entry

# The kinds of formats 1 and 2, which hold no shapes. Any other kind is a plain flow.
_SHAPES = {
    "function": Shape.FUNCTION,
    "compact": Shape.FUNCTION,
    "llm": Shape.MODEL,
    "tool": Shape.TOOL,
    "ask": Shape.QUESTION,
    "remote": Shape.REMOTE,
    "graph": Shape.GRAPH,
    "cycle": Shape.LOOP,
    "best_of": Shape.CONTEST,
    "map": Shape.MAP,
    "broadcast": Shape.PARALLEL,
}


def add_shape_and_role(entry: Entry, span: Span) -> None:
    if span.shape is not shape_of(entry):
        entry["shape"] = span.shape.value
    if not span.is_work and span.place[2] != OBSERVER:
        entry["role"] = span.role.value


def shape_of(entry: Entry) -> Shape:
    return Shape(entry["shape"]) if "shape" in entry else _SHAPES.get(entry["kind"], Shape.FLOW)


def role_of(entry: Entry, place: Place, parent: Entry | None) -> Role:
    if "role" in entry:
        return Role(entry["role"])
    if place[2] == OBSERVER:
        return Role.JUDGE
    # Formats 1 and 2 hold no roles.
    is_selector = parent is not None and parent["kind"] == "branch" and place[2] == 0
    return Role.HELPER if is_selector or shape_of(entry) is Shape.QUESTION else Role.WORK
