"""The bars that loopwright holds itself to, judged on the figures of one run."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .peers import RELEASE
from .scaling import SCALES
from .work import COLUMNS

Results = dict[str, dict[str, dict[str, Any]]]  # by workload, then by peer or scenario

SYNC_AND_AWAITED = "loopwright-sync", "loopwright"
FLAT_MB = 3  # of which SQLite's page cache can take 2
LEAST_MB = 1  # less growth than this is the allocator's noise, and cannot be divided by


class Bar(NamedTuple):
    title: str
    value: float
    limit: float  # infinite for a figure that is only reported
    unit: str = "x"
    figures: str = ""  # those that a ratio was taken from

    @property
    def met(self) -> bool:
        return self.value <= self.limit


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def ratio(title: str, ours: float, base: float, unit: str, limit: float) -> Bar:
    return Bar(title, ours / base, limit, figures=f"{number(ours)} / {number(base)} {unit}")


AGENT_LIBRARIES = "pydantic-ai", "openai-agents"

# Workload, figure, title, the peers to divide by, and the highest ratio allowed. Of several peers
# the fastest counts, also where the figure is their memory.
RATIOS = [
    ("cycle", "cpu_us", "cycle: CPU per step", ("pocketflow",), 1),
    ("cycle", "cpu_us", "cycle: CPU per step", (RELEASE,), 1.2),
    ("graph", "cpu_us", "graph: CPU per node", ("pocketflow",), 3),
    ("concurrent", "wall_ms", "1,000 runs: wall time", ("bare-await",), 1.5),
    ("concurrent", "rss_mb", "1,000 runs: peak memory", ("bare-await",), 1.25),
    ("durable", "cpu_us", "durable step: CPU", ("langgraph-delta",), 1 / 3),
    ("durable", "cpu_us", "durable step: CPU", ("bare-await",), 3.5),
    ("import", "wall_ms", "import: wall time", ("bare-pydantic",), 2),
    ("first", "cpu_ms", "import and first call: CPU", AGENT_LIBRARIES, 0.6),
    ("first", "rss_mb", "import and first call: peak memory", AGENT_LIBRARIES, 0.8),
    ("model", "cpu_us", "later model call: CPU", AGENT_LIBRARIES, 0.5),
    ("model", "cpu_us", "later model call: CPU", ("bare-openai",), 1.25),
    ("stream", "cpu_us", "streamed token: CPU", AGENT_LIBRARIES, 0.5),
]


def judged(workload: str) -> set[str]:
    """Return the peers whose figures decide a bar."""
    rivals = (peer for each, _, _, peers, _ in RATIOS if each == workload for peer in peers)
    return {*SYNC_AND_AWAITED, *rivals}


def fastest(results: Results, workload: str, peers: Sequence[str]) -> str | None:
    """Return the one of `peers` that took the least, or None unless all were measured."""
    key = next(iter(COLUMNS[workload]))
    figures = {peer: figure(results, workload, peer, key) for peer in peers}
    return None if None in figures.values() else min(figures, key=figures.__getitem__)


def figure(results: Results, workload: str, name: str, key: str) -> Any:
    """Return a median, or None if it failed or was not measured."""
    return results.get(workload, {}).get(name, {}).get(key)


def peer_bars(results: Results) -> Iterator[Bar]:
    for workload, key, title, peers, limit in RATIOS:
        ours = figure(results, workload, "loopwright", key)
        peer = fastest(results, workload, peers)
        if ours is not None and peer is not None:
            theirs = figure(results, workload, peer, key)
            yield Bar(f"{title}, against {peer}", ours / theirs, limit)
    sync, awaited = (figure(results, "model", name, "cpu_us") for name in SYNC_AND_AWAITED)
    if sync is not None and awaited is not None:
        yield Bar("model call: CPU of call_sync, against an awaited call", sync / awaited, 2)
    if (size := figure(results, "durable", "loopwright", "db_mb")) is not None:
        yield Bar("durable run: size on disk", size, 6, " MB")


def scaling_bars(results: Results) -> Iterator[Bar]:
    for name, each in SCALES.items():
        small, large = (figure(results, "scaling", name, size) for size in each.sizes)
        if small is None:
            continue
        slowdown = large["cpu_s"] / small["cpu_s"] / 10
        yield Bar(f"{each.title}: CPU per {each.unit}, large against small", slowdown, 2)
        if each.flat:
            more = max(large["grew_mb"] - small["grew_mb"], 0)
            yield Bar(f"{each.title}: memory, large less small", more, FLAT_MB, " MB")
        else:
            growth = large["grew_mb"] / max(small["grew_mb"], LEAST_MB) / 10
            yield Bar(f"{each.title}: memory per {each.unit}, large against small", growth, 2)
        if name in ("chat", "picture_chat"):
            yield Bar(f"{each.title}: bytes, turn 2,000 against 20", large["late_bytes"], 2)
            yield Bar(f"{each.title}: CPU, turn 2,000 against 20", large["late_cpu"], 3)
        if name == "nodes":
            yield Bar(f"{each.title}: {each.sizes['large']:,} nodes", large["wall_s"], 1, " s")
