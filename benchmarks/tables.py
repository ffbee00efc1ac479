"""A run's figures as Markdown tables, for the terminal and (the bars aside) for the docs."""

import statistics
from collections.abc import Iterable
from typing import Any

from .bars import Bar
from .peers import PEERS
from .scaling import SCALES
from .work import COLUMNS


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [head, *(row + [""] * (len(head) - len(row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def ranked(workload: str, peers: dict[str, Any]) -> list[tuple[str, Any]]:
    key = next(iter(COLUMNS[workload]))
    return sorted(peers.items(), key=lambda item: item[1].get(key, float("inf")))


def workload_table(workload: str, results: dict[str, Any]) -> str:
    if workload == "scaling":
        return _scaling_table(results)
    if workload == "workspace":
        rows = (f"| {name} | {number(each['wall_ms'])} |" for name, each in results.items())
        return "\n".join(["| on 20,000 files | ms |", "|---|--:|", *rows])
    first, *others = columns = COLUMNS[workload]
    stored = workload == "durable"

    def row(name: str, found: dict[str, Any]) -> list[str]:
        if "error" in found:
            return [name, "FAILED"]
        values = [sample[first] for sample in found["samples"]]
        low, _, high = statistics.quantiles(values, method="inclusive")
        cells = [name, number(found[first]), f"{number(low)} to {number(high)}"]
        cells += [*(number(found[key]) for key in others), str(len(values))]
        return cells + [PEERS[name].storage] * stored

    head = ["peer", columns[first], "middle half", *map(columns.get, others), "samples"]
    return table(head + ["journal"] * stored, (row(*each) for each in ranked(workload, results)))


def _scaling_table(results: dict[str, Any]) -> str:
    def row(name: str, found: dict[str, Any]) -> list[str]:
        each = SCALES[name]
        if "error" in found:
            return [each.title, "FAILED"]
        sizes = [
            (f"{n:,}", number(found[size]["cpu_s"] * 1e6 / n), f"{found[size]['grew_mb']:.1f}")
            for size, n in each.sizes.items()
        ]
        return [each.title, each.unit, *map(" → ".join, zip(*sizes, strict=True))]

    head = ["work", "unit", "size", "CPU µs a unit", "MB of memory added"]
    return table(head, (row(*each) for each in results.items()))


def bars_table(bars: Iterable[Bar]) -> str:
    def row(bar: Bar) -> list[str]:
        limit = f"at most {number(bar.limit)}{bar.unit}"
        return [bar.title, number(bar.value) + bar.unit, limit, "met" if bar.met else "**missed**"]

    return table(["measure", "found", "bar", "verdict"], map(row, bars))
