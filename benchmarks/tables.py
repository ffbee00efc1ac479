"""A run's figures as Markdown tables, for the terminal and the docs."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

from .bars import Bar, Results, figure, number
from .peers import PEERS
from .scaling import SCALES
from .work import COLUMNS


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


def summary_table(results: Results, columns: dict[str, tuple[str, str]]) -> str:
    """Return a row for each peer, from each column's workload and figure."""
    ranks = (ranked(workload, results[workload]) for workload, _ in columns.values())
    peers = dict.fromkeys(name for each in ranks for name, _ in each)

    def row(name: str) -> list[str]:
        found = (figure(results, workload, name, key) for workload, key in columns.values())
        return [name, *("" if value is None else number(value) for value in found)]

    return table(["peer", *columns], map(row, peers))


def _scaling_table(results: dict[str, Any]) -> str:
    def row(name: str, found: dict[str, Any]) -> list[str]:
        each = SCALES[name]
        if "error" in found:
            return [each.title, "FAILED"]
        sizes = [
            (number(found[size]["cpu_s"] * 1e6 / n), f"{found[size]['grew_mb']:.1f}")
            for size, n in each.sizes.items()
        ]
        return [
            each.title,
            f"{each.small:,} {each.unit}s",
            *map(" → ".join, zip(*sizes, strict=True)),
        ]

    head = ["work", "smaller size", "CPU µs each", "MB added"]
    return table(head, (row(*each) for each in results.items()))


def bars_table(bars: Iterable[Bar]) -> str:
    def row(bar: Bar) -> list[str]:
        found = number(bar.value) + bar.unit
        limit = "" if bar.limit == math.inf else number(bar.limit) + bar.unit
        return [
            bar.title,
            f"{found} ({bar.figures})" if bar.figures else found,
            limit if bar.met else f"{limit} **missed**",
        ]

    return table(["measure", "found", "at most"], map(row, bars))
