"""A flow as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import count, pairwise, product
from typing import Any, NamedTuple

from ..core.agents.base import AgentLike, BaseAgent
from ..core.agents.functions import as_agent
from ..core.agents.structure import Outline, is_nameless, outline
from ..core.values.traits import Arrow, Shape
from .formatting import one_line

# Mermaid reads Markdown, HTML, maths and icons in a label, and "direction LR" anywhere in a line.
_SYNTAX = re.compile(
    r"[^\w ,./\-]|(?<![^\W_])[_-]|_(?![^\W_])|(?<!\d)\.|\.(?!\d)|(?<=direction) ", re.IGNORECASE
)
_BOXES = {"step": '["{}"]', "model": '(["{}"])', "choice": '{{{{"{}"}}}}'}
# Translucent fills and no text colours, so that light and dark pages both suit it.
_STYLES = {
    "step": "fill:#8882,stroke:#888",
    "model": "fill:#3b82f633,stroke:#3b82f6",
    "choice": "fill:#f59e0b33,stroke:#d97706",
    "flow": "fill:#8881,stroke:#8888",
}


class Diagram(str):
    """Mermaid source, which a notebook shows as a picture."""

    __slots__ = ()

    def _repr_markdown_(self) -> str:
        return as_markdown(self)


def as_markdown(source: str) -> str:
    return f"```mermaid\n{source}\n```"


def draw(flow: AgentLike, *, vertical: bool = False) -> str:
    """Return a flow or graph as Mermaid source, which a notebook shows as a picture.

    Nothing is run, so a function that awaits other agents is a single box. Raises `ConfigError`
    if `flow` is not an agent.
    """
    chart = _Flowchart()
    ends = chart.place(as_agent(flow), 1)
    chart.connect([_Port("start")], ends.entries)
    chart.connect(ends.exits, [_Port("finish")])
    lines = [
        f"flowchart {'TB' if vertical else 'LR'}",
        '  start(("in"))',
        *chart.boxes,
        '  finish(("out"))',
        *chart.arrows,
    ]
    for style, members in chart.members.items():
        lines += [f"  classDef {style} {_STYLES[style]}", f"  class {','.join(members)} {style}"]
    return Diagram("\n".join(lines))


class _Port(NamedTuple):
    """A box at which arrows enter or leave a flow, and what to write on them."""

    box: str
    label: str = ""


class _Ends(NamedTuple):
    entries: list[_Port]
    exits: list[_Port]


class _Flowchart:
    def __init__(self) -> None:
        self.boxes: list[str] = []
        self.arrows: list[str] = []
        self.members = {"step": ["start", "finish"]}
        self._numbers = count(1)

    def place(self, agent: BaseAgent[Any, Any], depth: int, *, chooses: bool = False) -> _Ends:
        indent = "  " * depth
        plan = outline(agent)
        texts = [_label(text) for text in (agent.name, plan.caption) if text]
        if not plan.parts or plan.shape is Shape.MODEL:
            style = "choice" if chooses else "model" if plan.shape is Shape.MODEL else "step"
            box = self._new(style)
            self.boxes.append(indent + box + _BOXES[style].format("<br>".join(texts)))
            for tool in plan.parts:
                self.connect([_Port(box)], self.place(tool, depth).entries, "tool", back=True)
            return _Ends([_Port(box)], [_Port(box)])
        if is_nameless(agent) and not plan.caption and _is_a_line(plan):  # its arrows say it all
            return self._fill(plan, depth)
        self.boxes.append(f'{indent}subgraph {self._new("flow")}["{" · ".join(texts)}"]')
        ends = self._fill(plan, depth + 1)
        self.boxes.append(f"{indent}end")
        return ends

    def _fill(self, plan: Outline, depth: int) -> _Ends:
        arrows = _merged(plan.arrows())
        choosers = {arrow.source for arrow in arrows if arrow.choice}
        parts = [
            self.place(part, depth, chooses=index in choosers)
            for index, part in enumerate(plan.parts)
        ]
        ends = _Ends([], [])
        for source, target, label, back, _ in arrows:
            if source is not None and target is not None:
                self.connect(parts[source].exits, parts[target].entries, label, back=back)
            elif target is not None:
                ends.entries.extend(_labelled(parts[target].entries, label))
            elif source is not None:
                ends.exits.extend(_labelled(parts[source].exits, label))
        return ends

    def connect(
        self, exits: list[_Port], entries: list[_Port], label: str = "", *, back: bool = False
    ) -> None:
        if len(exits) > 1 and len(entries) > 1:  # n + m arrows instead of n * m
            junction = self._new("step")
            self.arrows.append(f'  {junction}((" "))')
            self.connect(exits, [_Port(junction)], label, back=back)
            self.connect([_Port(junction)], entries, back=back)
            return
        for source, target in product(exits, entries):
            text = _joined(source.label, label, target.label)
            arrow = ("-.->" if back else "-->") + (f'|"{_label(text)}"|' if text else "")
            self.arrows.append(f"  {source.box} {arrow} {target.box}")

    def _new(self, style: str) -> str:
        box = f"n{next(self._numbers)}"
        self.members.setdefault(style, []).append(box)
        return box


def _is_a_line(plan: Outline) -> bool:
    """Say whether a flow does nothing but pass its message through its parts in order."""
    stops = [None, *range(len(plan.parts)), None]
    return list(plan.arrows()) == [Arrow(*pair) for pair in pairwise(stops)]


def _merged(arrows: Iterable[Arrow]) -> list[Arrow]:
    """Return one arrow for all the values that go the same way."""
    labels: dict[Arrow, str] = {}
    for arrow in arrows:
        way = arrow._replace(label="")
        labels[way] = _joined(*labels.get(way, "").split(", "), arrow.label)
    return [way._replace(label=label) for way, label in labels.items()]


def _labelled(ports: list[_Port], label: str) -> list[_Port]:
    return [_Port(port.box, _joined(port.label, label)) for port in ports]


def _joined(*labels: str) -> str:
    return ", ".join(dict.fromkeys(label for label in labels if label.strip()))


def _label(text: str) -> str:
    return _SYNTAX.sub(lambda found: f"#{ord(found[0])};", one_line(text, 80))
