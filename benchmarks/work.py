"""The work that every peer is given."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

TEXT = "x" * 1024


@dataclass(frozen=True)
class Work:
    """`runs` simultaneous runs, each going `rounds` times through the steps in `names`."""

    names: tuple[str, ...]
    rounds: int
    runs: int = 1
    sleep: float = 0.0
    db: Path | None = None  # when set, every step also appends TEXT and is persisted
    url: str = ""  # when set, every step is a request to this provider, or a token of its reply

    @property
    def steps(self) -> int:
        return len(self.names) * self.rounds

    async def step(self, n: int) -> int:
        if self.sleep:
            await asyncio.sleep(self.sleep)
        return n + 1


WORKLOADS = {
    "cycle": Work(("a", "b"), rounds=1000),
    "watched": Work(("a", "b"), rounds=1000),
    "graph": Work(("generate", "evaluate"), rounds=250),  # routing isn't a node run
    "concurrent": Work(("a", "b", "c"), rounds=1, runs=1000, sleep=0.01),
    "durable": Work(("a", "b"), rounds=500),
    "replay": Work(("a", "b"), rounds=300),
    "model": Work(("ask",), rounds=50),
    "model-anthropic": Work(("ask",), rounds=20),
    "model-gemini": Work(("ask",), rounds=20),
    "stream": Work(("token",), rounds=1000),
}
# Each of these times a new process up to the first call of another workload.
FIRST_CALLS = {
    "first": "model",
    "first-anthropic": "model-anthropic",
    "first-gemini": "model-gemini",
}

# What each workload reports.
COLUMNS = {  # the first is the one that ranks the peers
    "cycle": {"cpu_us": "CPU µs a step", "wall_us": "wall µs"},
    "watched": {"cpu_us": "CPU µs a step", "wall_us": "wall µs"},
    "graph": {"cpu_us": "CPU µs a node", "wall_us": "wall µs"},
    "concurrent": {"wall_ms": "wall ms", "cpu_ms": "CPU ms", "rss_mb": "peak MB"},
    "durable": {"cpu_us": "CPU µs a step", "wall_us": "wall µs", "db_mb": "MB on disk"},
    "replay": {"cpu_us": "CPU µs a step", "wall_us": "wall µs"},
    "model": {"cpu_us": "CPU µs a call", "wall_us": "wall µs"},
    "model-anthropic": {"cpu_us": "CPU µs a call", "wall_us": "wall µs"},
    "model-gemini": {"cpu_us": "CPU µs a call", "wall_us": "wall µs"},
    **{name: {"cpu_ms": "CPU ms", "rss_mb": "peak MB"} for name in FIRST_CALLS},
    "stream": {"cpu_us": "CPU µs a token", "wall_us": "wall µs"},
    "import": {"wall_ms": "wall ms", "cpu_ms": "CPU ms"},
}

# An adapter builds the flow, then yields a function that runs it once and returns the counter,
# and (if it can persist) a function that reads the history back from storage.
Flow = tuple[Callable[[], Awaitable[int]], Callable[[], Awaitable[list[str]]] | None]
