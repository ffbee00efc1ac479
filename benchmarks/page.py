"""Writing a run into docs/performance.md, its chart and the README's table."""

import re
import textwrap
from pathlib import Path
from typing import Any

from .bars import AGENT_LIBRARIES, Bar, Results, fastest, figure, number
from .chart import TITLES, chart
from .tables import bars_table, summary_table, workload_table

# The README's rows: the first cell, the workload, the figure, its unit, and the peers.
HEADLINES = [
    ("CPU for a step of a cycle", "cycle", "cpu_us", "µs", ("langgraph",)),
    ("CPU for a node of a graph", "graph", "cpu_us", "µs", ("langgraph",)),
    ("1,000 runs at once", "concurrent", "wall_ms", "ms", ("langgraph",)),
    ("CPU for a stored step", "durable", "cpu_us", "µs", ("langgraph", "langgraph-delta")),
    ("CPU for import and a first model call", "first", "cpu_ms", "ms", AGENT_LIBRARIES),
    ("memory after that call", "first", "rss_mb", "MB", AGENT_LIBRARIES),
    ("CPU for a later model call", "model", "cpu_us", "µs", AGENT_LIBRARIES),
    ("CPU for a streamed token", "stream", "cpu_us", "µs", AGENT_LIBRARIES),
]
# The page's tables of peers: by heading, a column's workload and figure.
SUMMARIES = {
    "flows": {
        "step, µs": ("cycle", "cpu_us"),
        "node, µs": ("graph", "cpu_us"),
        "1,000 runs, wall ms": ("concurrent", "wall_ms"),
        "their peak MB": ("concurrent", "rss_mb"),
        "import, wall ms": ("import", "wall_ms"),
    },
    "layers": {"watched, µs": ("watched", "cpu_us"), "replayed, µs": ("replay", "cpu_us")},
    "durable": {
        "step, µs": ("durable", "cpu_us"),
        "wall µs": ("durable", "wall_us"),
        "MB on disk": ("durable", "db_mb"),
    },
    "models": {
        "later call, µs": ("model", "cpu_us"),
        "first call, ms": ("first", "cpu_ms"),
        "its peak MB": ("first", "rss_mb"),
        "token, µs": ("stream", "cpu_us"),
    },
    "providers": {
        "Anthropic: later, µs": ("model-anthropic", "cpu_us"),
        "first, ms": ("first-anthropic", "cpu_ms"),
        "MB": ("first-anthropic", "rss_mb"),
        "Gemini: later, µs": ("model-gemini", "cpu_us"),
        "its first, ms": ("first-gemini", "cpu_ms"),
        "its MB": ("first-gemini", "rss_mb"),
    },
}
NAMES = {
    "langgraph": "LangGraph",
    "langgraph-delta": "LangGraph with delta storage",
    "openai-agents": "OpenAI Agents SDK",
    "pydantic-ai": "pydantic-ai",
}


def write_docs(report: dict[str, Any], parts: dict[str, list[Bar]], docs: Path) -> None:
    """Rewrite each table all of whose workloads were run."""
    results = report["results"]
    sections = {name: bars_table(bars) for name, bars in parts.items()}
    for name, columns in SUMMARIES.items():
        if all(workload in results for workload, _ in columns.values()):
            sections[name] = summary_table(results, columns)
    if "scaling" in results:
        sections["scaling"] = workload_table("scaling", results["scaling"])
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    machine = (
        "Measured on {date}: {processor}, {cpus} CPUs, {system}, Python {python}, SQLite {sqlite}. "
        "The load average was {load} when the run began."
    ).format(**report["machine"])
    sections["machine"] = textwrap.fill(
        f"{machine} Versions: {versions}.", 110, break_on_hyphens=False
    )

    write_sections(sections, docs)
    if results.keys() >= TITLES.keys():
        (docs / "images" / "performance.svg").write_text(chart(results), encoding="utf-8")


def write_sections(sections: dict[str, str], docs: Path) -> None:
    page = docs / "performance.md"
    text = page.read_text(encoding="utf-8")
    for name, content in sections.items():
        start = f"<!-- measured: {name} -->"
        if not (old := re.search(f"{start}.*?<!-- end -->", text, re.DOTALL)):
            raise ValueError(f"{page} needs the markers {start} and <!-- end -->.")
        text = text.replace(old[0], f"{start}\n\n{content}\n\n<!-- end -->")
    page.write_text(text, encoding="utf-8")


def write_readme(results: Results, readme: Path) -> None:
    """Rewrite the rows of the README's table for the workloads that were run."""
    text = readme.read_text(encoding="utf-8")
    for title, workload, key, unit, peers in HEADLINES:
        if (peer := fastest(results, workload, peers)) is None:
            continue
        ours, theirs = (
            number(figure(results, workload, each, key)) for each in ("loopwright", peer)
        )
        row = f"| {title} | {ours} {unit} | {theirs} {unit} | {NAMES[peer]} |"
        text, found = re.subn(rf"(?m)^\| {re.escape(title)} \|.*$", row, text)
        if not found:
            raise ValueError(f"{readme} needs a row that begins '| {title} |'.")
    readme.write_text(text, encoding="utf-8")
