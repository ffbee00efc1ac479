"""The chart of a run: a panel for each workload, a dot for each peer, on a logarithmic scale."""

import math
from collections.abc import Iterator
from typing import Any

from .bars import Results, number
from .tables import ranked
from .work import COLUMNS

TITLES = {
    "cycle": "Cycle",
    "graph": "Graph",
    "concurrent": "1,000 simultaneous runs",
    "import": "Import",
    "durable": "Durable step",
    "model": "Model call",
    "stream": "Streamed token",
    "first": "Import and first call",
}
WIDTH, NAMES, PLOT, ROW = 440, 140, 230, 19
STYLE = """
svg { font: 12px system-ui, sans-serif; --paper: #fff; --ink: #1f2328; --faint: #656d76;
  --grid: #e3e6ea; --ours: #0b62d6 }
@media (prefers-color-scheme: dark) { svg { --paper: #0d1117; --ink: #e6edf3; --faint: #9198a1;
  --grid: #2a313c; --ours: #58a6ff } }
rect { fill: var(--paper) } line { stroke: var(--grid) } g { fill: var(--ink) }
.title { font-size: 14px; font-weight: 600 } .faint { fill: var(--faint); font-weight: 400 }
.ours { fill: var(--ours); font-weight: 600 }
.value { paint-order: stroke; stroke: var(--paper); stroke-width: 4px }
"""


def chart(results: Results) -> str:
    parts = [
        '<text x="16" y="24">Further left is faster, and each line is ten times the one before. '
        "Grey rows use no agent library.</text>"
    ]
    top, workloads = 56, list(TITLES)
    for pair in zip(workloads[::2], workloads[1::2], strict=True):
        for column, workload in enumerate(pair):
            marks = "\n".join(panel(workload, results[workload]))
            parts.append(f'<g transform="translate({column * WIDTH} {top})">\n{marks}\n</g>')
        top += ROW * max(len(results[workload]) for workload in pair) + 64
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * WIDTH} {top - 20}" role="img">'
        f"\n<title>The overhead of loopwright and its peers</title>\n<style>{STYLE}</style>\n"
        '<rect width="100%" height="100%"/>\n<g>\n' + "\n".join(parts) + "\n</g>\n</svg>\n"
    )


def panel(workload: str, peers: dict[str, Any]) -> Iterator[str]:
    key, unit = next(iter(COLUMNS[workload].items()))
    rows = [(name, found[key]) for name, found in ranked(workload, peers)]
    low, high = math.floor(math.log10(rows[0][1])), math.floor(math.log10(rows[-1][1])) + 1
    bottom = ROW * len(rows) + 12

    def x(value: float) -> float:
        return round(NAMES + PLOT * (math.log10(value) - low) / (high - low), 1)

    heading = f'{TITLES[workload]} <tspan class="faint">{unit}</tspan>'
    yield f'<text class="title" x="16">{heading}</text>'
    for tick in (10.0**power for power in range(low, high + 1)):
        yield f'<line x1="{x(tick)}" x2="{x(tick)}" y1="10" y2="{bottom}"/>'
        label = f'x="{x(tick)}" y="{bottom + 14}" text-anchor="middle"'
        yield f'<text class="faint" {label}>{number(tick)}</text>'
    for index, (name, value) in enumerate(rows, 1):
        family = name.partition("-")[0]
        kind = {"loopwright": "ours", "bare": "faint"}.get(family, "peer")
        y = ROW * index + 5
        yield (
            f'<g class="{kind}"><text x="{NAMES - 10}" y="{y}" text-anchor="end">{name}</text>'
            f'<circle cx="{x(value)}" cy="{y - 4}" r="4"/>'
            f'<text class="value" x="{x(value) + 9:.1f}" y="{y}">{number(value)}</text></g>'
        )
