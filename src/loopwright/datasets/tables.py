"""An evaluation's figures as tables of text, for the report and for the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ..observe.formatting import one_line
from .results import FlowEvaluation

if TYPE_CHECKING:
    from .findings import Findings


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        """The table for a terminal, with its figures aligned on the right."""
        rows = [[one_line(cell) for cell in row] for row in (self.head, *self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = (
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )
        return "\n  ".join([one_line(self.title), *map(str.rstrip, lines)])


def flows_table(findings: Findings) -> Table:
    """Return a row for each flow, the best first."""
    metrics = list(dict.fromkeys(name for flow in findings.flows for name in flow.metrics))
    head = [
        "flow",
        metrics[0] if metrics else "score",
        "95% interval",
        *metrics[1:],
        f"{findings.unit_name} per run",
        "errors",
        "false approvals",
    ]
    rows = [
        [
            flow.name,
            findings.score(flow.mean),
            findings.interval(flow.interval),
            *(f"{flow.metrics[name]:.4g}" if name in flow.metrics else "" for name in metrics[1:]),
            findings.spending(findings.per_run(flow.usage)) if findings.unit else "",
            f"{flow.failed:,}",
            "" if (count := flow.false_approvals) is None else f"{count:,}",
        ]
        for flow in findings.ranked
    ]
    title = f"{len(rows):,} flows, best first" if len(rows) > 1 else "Flow"
    return _without_empty_columns(Table(title, head, rows))


def confusion_table(flow: FlowEvaluation) -> Table | None:
    if (counts := flow.confusion) is None:
        return None
    rows = [
        ["approved", f"{counts.approved_passed:,}", f"{counts.approved_failed:,}"],
        ["not approved", f"{counts.rejected_passed:,}", f"{counts.rejected_failed:,}"],
    ]
    head = ["drafts", "scorer passed", "scorer failed"]
    return Table(f"The observer of {flow.name} against the scorer", head, rows)


def matchups_table(findings: Findings) -> Table:
    head = [
        "flows",
        "difference (95% interval)",
        "won / lost / tied",
        "p",
        f"{findings.unit_name} per run",
    ]
    rows = [
        [
            " vs ".join(matchup.sides),
            findings.difference(each := matchup.comparison),
            f"{each.wins:,} / {each.losses:,} / {each.ties:,}",
            "< 0.001" if each.p_value < 0.001 else f"{each.p_value:.2g}",
            " vs ".join(findings.spending(cost) for cost in matchup.costs if findings.unit),
        ]
        for matchup in findings.matchups
    ]
    return _without_empty_columns(Table("Row by row", head, rows))


def cycles_table(findings: Findings, flow: FlowEvaluation) -> Table:
    head = ["cycles", "score", "95% interval", "observer", "improved", "worsened", "unscored"]
    rows = [
        [
            str(cap.number),
            findings.score(cap.mean),
            findings.interval(cap.interval),
            "" if cap.observer_mean is None else f"{cap.observer_mean:.3g}",
            *(f"{count:,}" if cap.number > 1 else "" for count in (cap.improved, cap.worsened)),
            f"{cap.unscored:,}" if cap.unscored else "",
            findings.spending(findings.per_run(cap.usage)) if findings.unit else "",
        ]
        for cap in flow.by_cycle
    ]
    table = Table(f"{flow.name}, if it were capped", [*head, f"{findings.unit_name} per run"], rows)
    return _without_empty_columns(table)


def _without_empty_columns(table: Table) -> Table:
    kept = [0] + [n for n in range(1, len(table.head)) if any(row[n] for row in table.rows)]
    head, *rows = ([row[index] for index in kept] for row in (table.head, *table.rows))
    return Table(table.title, head, rows)
