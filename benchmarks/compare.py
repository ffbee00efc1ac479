"""Measuring the peers side by side. They take turns, so that a noisy minute costs them all."""

import random
import statistics
import sys
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any

from .child import Child, ChildFailed, ask_once
from .peers import PEERS
from .release import unpack_source
from .sample import Sample
from .work import FIRST_CALLS

ROUNDS = 25
SECONDS = 1.5  # for one peer on one workload: a slow one sits out some of the rounds
SECONDS_IF_JUDGED = 5.0  # for the peers on either side of a bar
FEWEST = 2  # samples, however slow

_TIMED_IMPORT = """
from time import perf_counter, process_time
wall, cpu = perf_counter(), process_time()
{imports}
wall, cpu = perf_counter() - wall, process_time() - cpu
print('{{"wall_ms": %f, "cpu_ms": %f}}' % (wall * 1e3, cpu * 1e3), flush=True)
"""


def compare(
    workload: str, names: list[str], judged: Container[str], url: str, scratch: str
) -> dict[str, dict[str, Any]]:
    """Return each peer's medians and samples, or its error."""
    with ExitStack() as children:

        def sampler(name: str) -> Callable[[], Sample]:
            if workload == "import":
                code = _TIMED_IMPORT.format(imports=PEERS[name].imports)
                return partial(ask_once, "-c", code, scratch=scratch)
            if workload in FIRST_CALLS:
                arguments = "-m", "benchmarks.first_call", name, workload, url
                return partial(ask_once, *arguments, scratch=scratch)
            arguments = "-m", "benchmarks.sample", name, workload, url
            commit = PEERS[name].commit
            source = unpack_source(commit, scratch) if commit else None
            return children.enter_context(Child(*arguments, scratch=scratch, source=source)).ask

        samplers = {name: sampler(name) for name in names if PEERS[name].does(workload)}
        return take_turns(samplers, judged)


def take_turns(
    samplers: dict[str, Callable[[], Sample]], judged: Container[str] = ()
) -> dict[str, dict[str, Any]]:
    """Sample in shuffled rounds, after a round of warm-ups."""
    samples: dict[str, list[Sample]] = {name: [] for name in samplers}
    spent = dict.fromkeys(samplers, 0.0)
    errors: dict[str, str] = {}
    shuffled = partial(random.Random(0).sample, list(samplers), len(samplers))
    for number in range(ROUNDS + 1):
        share = number / ROUNDS
        for name in shuffled():
            seconds = SECONDS_IF_JUDGED if name in judged else SECONDS
            has_had_enough = spent[name] > seconds * share and len(samples[name]) >= FEWEST * share
            if name in errors or has_had_enough:
                continue
            started = monotonic()
            try:
                figures = samplers[name]()
            except ChildFailed as error:
                errors[name] = str(error)
                print(f"{name} failed: {error}", file=sys.stderr)
                continue
            if number:
                samples[name].append(figures)
                spent[name] += monotonic() - started
    return {
        name: {"error": errors[name]} if name in errors else medians(taken)
        for name, taken in samples.items()
    }


def medians(samples: list[Sample]) -> dict[str, Any]:
    middle = {key: statistics.median(each[key] for each in samples) for key in samples[0]}
    return middle | {"samples": samples}
