"""How loopwright's time and memory grow when the work is ten times larger."""

import sys
import tempfile
from functools import partial
from typing import Any, NamedTuple

from .child import ChildFailed, ask_once


class Scale(NamedTuple):
    title: str
    unit: str
    small: int
    flat: bool = False  # whether memory must stay level, and not only in proportion

    @property
    def sizes(self) -> dict[str, int]:
        return {"small": self.small, "large": 10 * self.small}


SCALES = {  # by scenario
    "cycles": Scale("endless cycle", "cycle", 50_000, flat=True),
    "steps": Scale("sequence, built and run", "step", 1_000),
    "nodes": Scale("graph, built and run twice round", "node", 100),
    "fan_in": Scale("graph with one wide join, built", "node", 1_000),
    "rewrites": Scale("graph of rewriting nodes, built and drawn", "node", 100),
    "items": Scale("map", "item", 5_000),
    "rows": Scale("`run_rows`, from a CSV file to an output file", "row", 5_000, flat=True),
    "turns": Scale("tool loop", "turn", 200),
    "stored_turns": Scale("tool loop, stored", "turn", 200),
    "chat": Scale("chat, a stored run for each turn", "turn", 202),
    "picture_chat": Scale("that chat, with a new picture in each turn", "turn", 202),
    "cached_chat": Scale("chat under a cache, recorded and replayed", "turn", 100),
    "guessed_chat": Scale("chat under a budget, with estimated tokens", "turn", 200),
    "guarded": Scale("guarded model loop, likewise", "cycle", 200),
    "records": Scale("50 cycles on a list of dicts", "dict", 1_000),
    "stored_cycles": Scale("endless cycle, stored", "cycle", 4_000, flat=True),
    "replay": Scale("resume of that cycle, from its checkpoint", "cycle", 4_000, flat=True),
    "shuffled": Scale("stored map that finishes out of order, and its replay", "item", 1_000),
    "queued": Scale("map whose requests all wait for room in a budget", "request", 200),
    "kilobytes": Scale("one message, sent, echoed, stored and replayed", "kilobyte", 1_000),
}


def scale(url: str, scratch: str) -> dict[str, dict[str, Any]]:
    """Return each scenario's figures at both sizes, or its error. A sample is a new process."""
    found: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory(dir=scratch) as root:
        for name, each in SCALES.items():
            ask = partial(ask_once, "-m", "benchmarks.scenarios", name)
            try:
                found[name] = {
                    size: ask(str(n), f"{root}/{size}", url) for size, n in each.sizes.items()
                }
            except ChildFailed as error:
                found[name] = {"error": str(error)}
                print(f"{name} failed: {error}", file=sys.stderr)
    return found
