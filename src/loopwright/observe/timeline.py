"""The parts of a report that cover every call: the tree on a timeline, and cost by step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.result import Result
from ..core.text import shorten
from ..core.usage import NOTHING_SPENT, Usage, spent_since
from .markup import Html, tag
from .wording import counted, dollars, elapsed, ending, in_lines

_GROUP = 100  # children to a fold
_OPEN_ROWS = 60  # rows that show before anything is clicked
_MOST_ROWS = 20_000  # beyond these, only calls that went wrong get one
_MOST_TEXT = 4_000_000  # characters of outputs, shared among the rows


def walk(result: Result[Any], path: str = "") -> Iterator[tuple[str, Result[Any]]]:
    """Yield every call with its path, parents first."""
    path = "/".join(filter(None, [path, result._label, result.name]))
    yield path, result
    for step in result.steps:
        yield from walk(step, path)


class Timeline:
    """The call tree as nested `details`, which a browser lays out only when they are opened."""

    def __init__(self, root: Result[Any]) -> None:
        calls = [call for _, call in walk(root)]
        self._root = root
        self._start = min(call._started for call in calls)
        self._span = max(call._started + call.duration for call in calls) - self._start or 1e-9
        self._excerpt = max(min(_MOST_TEXT // len(calls), 20_000), 200)
        self._open_rows, self._rows = _OPEN_ROWS, 0

    def section(self) -> Html:
        scale = [tag("span", elapsed(self._span * part / 2) if part else "0") for part in range(3)]
        head = tag(
            "div.row.head",
            tag("span", "step"),
            tag("span.scale", scale),
            tag("span.n", "time"),
            tag("span.n", "cost"),
        )
        return tag("section.card.timeline", tag("h2", "Timeline"), head, self._call(self._root, 0))

    def _call(self, call: Result[Any], depth: int) -> Html:
        self._rows += 1
        status, reason = ending(call) if call.error or not call.completed else ("finished", "")
        reason = reason or (str(call.stopped) if call.stopped else "")
        rows = len(call.steps) if len(call.steps) <= _GROUP else len(call.steps) // _GROUP
        opened = bool(call.steps) and (depth == 0 or rows <= self._open_rows)
        self._open_rows -= rows if opened else 0
        name = [tag("i", call._label, " ") if call._label else "", call.name]
        style = status if status != "finished" else "llm" if call._kind == "llm" else "flow"
        style = "step" if style == "flow" and not call.steps else style
        output = "" if call.steps else shorten(in_lines(call.output), self._excerpt)
        return tag(
            "details",
            self._row(name, [call], style),
            tag("div.text.said", shorten(reason, self._excerpt)) if reason else None,
            tag("div.text.said.output", output or "No output.") if not call.steps else None,
            self._children(call.steps, depth + 1),
            open=opened,
            style=f"--depth:{depth}",
        )

    def _children(self, steps: Sequence[Result[Any]], depth: int) -> Iterator[Html]:
        if len(steps) <= _GROUP:
            shown = 0
            for step in steps:
                if self._rows < _MOST_ROWS or (step.error and self._rows < _MOST_ROWS * 1.5):
                    shown += 1
                    yield self._call(step, depth)
            if shown < len(steps):
                yield tag("div.said", f"{counted(len(steps) - shown, 'step')} left out for size")
            return
        self._open_rows = 0
        size = _GROUP if len(steps) <= _GROUP**2 else _GROUP**2
        for start in range(0, len(steps), size):
            group = steps[start : start + size]
            failed = sum(step.error is not None for step in group)
            name = f"steps {start + 1:,} to {start + len(group):,}"
            name += f", {failed:,} failed" if failed else ""
            row = self._row([tag("i", name)], group, "failed" if failed else "flow")
            yield tag("details", row, self._children(group, depth + 1), style=f"--depth:{depth}")

    def _row(self, name: list[str], calls: Sequence[Result[Any]], style: str) -> Html:
        start = min(call._started for call in calls)
        took = max(call._started + call.duration for call in calls) - start
        usage = sum((call.usage for call in calls), NOTHING_SPENT)
        place = f"left:{(start - self._start) / self._span:.2%};width:{took / self._span:.2%}"
        return tag(
            f"summary.row.{style}",
            tag("span.name", name),
            tag("span.track", tag("b", style=place)),
            tag("span.n", elapsed(took)),
            tag("span.n", "" if usage.cost == 0 else dollars(usage.cost)),
        )


@dataclass
class _Share:
    calls: int = 0
    seconds: float = 0.0
    usage: Usage = NOTHING_SPENT


def cost_section(root: Result[Any]) -> Html:
    """Add up what each step spent by itself, over all its calls."""
    shares: dict[str, _Share] = {}
    _share_out(root, root.name, shares)
    priced = all(share.usage.cost is not None for share in shares.values()) and root.usage.cost

    def weight(share: _Share) -> float:
        if priced:
            return share.usage.cost or 0
        return share.usage.total_tokens if root.usage.total_tokens else share.seconds

    total = sum(map(weight, shares.values())) or 1
    ranked = sorted(shares.items(), key=lambda pair: (-weight(pair[1]), -pair[1].seconds))
    rows = [
        tag(
            "tr",
            tag("td", name.removeprefix(f"{root.name}/")),
            tag("td", tag("span.track", tag("b", style=f"width:{weight(share) / total:.1%}"))),
            (tag("td.n", figure) for figure in _figures(share)),
        )
        for name, share in ranked[:_GROUP]
    ]
    measure = "cost" if priced else "tokens" if root.usage.total_tokens else "time"
    titles = ("calls", "time", "requests", "tokens in", "tokens out", "cost")
    head = [tag("th", "step"), tag("th", f"share of {measure}"), *(tag("th.n", t) for t in titles)]
    rest = len(ranked) - len(rows)
    return tag(
        "section.card.costs",
        tag("h2", "Cost by step"),
        tag("table", tag("tr", head), rows),
        tag("p.note", f"And {counted(rest, 'cheaper step')}.") if rest else None,
    )


def _share_out(call: Result[Any], name: str, shares: dict[str, _Share]) -> None:
    own = spent_since(sum((step.usage for step in call.steps), NOTHING_SPENT), call.usage)
    if not call.steps or own.requests or own.total_tokens or own.cost:
        if call.steps and call._kind in ("cycle", "graph"):
            key, calls, seconds = f"{name} (steps not kept)", 0, 0.0
        else:
            key, calls, seconds = name, 1, call.duration
        share = shares.setdefault(key, _Share())
        share.calls += calls
        share.seconds += seconds
        share.usage += own
    for step in call.steps:
        _share_out(step, f"{name}/{step.name}", shares)


def _figures(share: _Share) -> list[str]:
    usage = share.usage
    counts = [
        f"{n:,}" if n else "" for n in (usage.requests, usage.input_tokens, usage.output_tokens)
    ]
    calls = [f"{share.calls:,}", elapsed(share.seconds)] if share.calls else ["", ""]
    return [*calls, *counts, "" if usage.cost == 0 else dollars(usage.cost)]
