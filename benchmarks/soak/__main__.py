"""Soak one flow object in faults and cancellations. Exits with 1 if an invariant breaks."""

import argparse
import asyncio
import faulthandler
import logging
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from pathlib import Path

from loopwright.stores import SQLiteStore

from ..child import Child
from ..process import check_nothing_was_refused, stay_on_loopback
from ..tables import table
from .audit import Complaints, Holdings, disagreements, leaks, stuck_workers
from .editors import Editors
from .ledger import Account
from .runs import SHARES, perform
from .shapes import SHAPES, build
from .sleepers import Sleepers
from .witness import Record

WARM_UP = 400  # runs that load the SDKs and fill their pools, before anything is counted
BATCH = 1000  # runs in one audit, so that the soak's own records do not pass for a leak
SLEEPERS = 10  # for so many of those runs, one more sleeps and asks under a supervisor
EDITORS = 100  # and for so many, two more edit a folder


class Soak:
    def __init__(self, options: argparse.Namespace, provider: Child) -> None:
        self.options, self.provider = options, provider
        self.flow = build(provider.ask(), options.timeout)
        self.problems: list[str] = []
        self.tally: Counter[str] = Counter()

    async def phase(self, numbers: range) -> Holdings:
        """Do these runs, audit them, and return what is held while the event loop still runs."""
        self.tally.clear()
        tasks = asyncio.all_tasks()
        with tempfile.TemporaryDirectory() as folder:
            async with SQLiteStore(f"{folder}/runs.db") as store:
                for done in range(0, len(numbers), BATCH):
                    if done:
                        print(f"{done:,} of {len(numbers):,} runs", file=sys.stderr)
                    records = await self._perform(numbers[done : done + BATCH], store)
                    self._audit(records, await asyncio.to_thread(self.provider.ask))
                    records.clear()
                    await self._sleep(numbers[done : done + BATCH : SLEEPERS], store)
                    await self._edit(numbers[done : done + BATCH : EDITORS], store)
        await asyncio.sleep(0)
        self.problems += [f"a task is left: {task}" for task in asyncio.all_tasks() - tasks]
        return Holdings.now(self.provider)

    async def _perform(self, numbers: range, store: SQLiteStore) -> list[Record]:
        waiting = iter(numbers)

        async def work() -> list[Record]:
            return [await perform(self.flow, number, self.options, store) for number in waiting]

        shares = await asyncio.gather(*(work() for _ in range(self.options.concurrency)))
        return [record for share in shares for record in share]

    async def _sleep(self, numbers: range, store: SQLiteStore) -> None:
        sleepers = Sleepers(store, self.options.seed + numbers.start)
        await sleepers.run([f"sleeper{number}" for number in numbers])
        self.problems += sleepers.problems
        self.tally += sleepers.tally

    async def _edit(self, numbers: range, store: SQLiteStore) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            editors = Editors(store, Path(scratch), self.options.seed)
            await editors.run(numbers)
        self.problems += editors.problems
        self.tally += editors.tally

    def _audit(self, records: list[Record], statement: dict) -> None:
        self.problems += [f"a request mixes runs: {each}" for each in statement["mixed"]]
        self.problems += [f"a conversation is invalid: {each}" for each in statement["invalid"]]
        if statement["in_flight"]:
            self.problems.append(f"requests are left open: {statement['in_flight']}")
        for record in records:
            account = Account(**statement["accounts"].get(record.marker, {}))
            which = f"{record.marker}, {record.shape} on {record.adapter}"
            self.problems += [
                f"{problem} ({which}, cancelled by {record.way})"
                for problem in (*record.problems, *disagreements(record, account))
            ]
            self.tally.update([f"runs {record.ending}", f"runs on {record.adapter}"])
            self.tally[f"{record.shape}: runs {record.ending}"] += 1
            self.tally.update([f"resumes {record.resumed}"] if record.resumed else [])
            self.tally.update([f"notes {record.note}"] if record.note else [])
            self.tally.update(f"faults: {fault}" for fault in account.faults)
            self.tally["runs stored"] += record.stored
            self.tally["requests"] += account.requests
            self.tally["requests hung up on"] += record.hang_ups


def soak(options: argparse.Namespace) -> list[str]:
    started, last = time.monotonic(), options.warm_up + options.runs
    with Child("-m", "benchmarks.soak.ledger", str(options.seed)) as provider:
        test = Soak(options, provider)
        asyncio.run(test.phase(range(options.warm_up)))
        before = Holdings.now(provider)
        running = asyncio.run(test.phase(range(options.warm_up, last)))
        after = Holdings.now(provider)

    counts = ([name, f"{count:,}"] for name, count in sorted(test.tally.items()))
    print(table([f"in {time.monotonic() - started:.0f} s", "count"], counts), end="\n\n")
    rows = zip(Holdings._fields, before, running, after, strict=True)
    head = ["held", "after the warm-up", "after the last run", "after the event loop"]
    print(table(head, ([name, *(f"{n:,}" for n in values)] for name, *values in rows)), end="\n\n")
    if test.tally["runs finished"] < options.runs * (1 - options.cancelled) / 2:
        # A flow that always fails would break no other invariant.
        test.problems.append("most runs did not finish: on a busy machine, raise --timeout")
    return [
        *test.problems,
        *stuck_workers(),
        *leaks(before, after, options.runs, options.concurrency),
    ]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.soak",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--runs", type=positive, default=10_000, help="after the warm-up")
    parser.add_argument("--warm-up", type=positive, default=WARM_UP, help="runs")
    parser.add_argument("--concurrency", type=positive, default=100, help="runs at once")
    parser.add_argument("--timeout", type=float, default=5, help="seconds that a stall lasts")
    parser.add_argument("--limit", type=positive, default=2400, help="seconds for the whole soak")
    parser.add_argument("--adapters", nargs="+", choices=SHARES, default=[*SHARES], help="to use")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES], help="of flow")
    parser.add_argument("--cancelled", type=float, default=0.1, help="the share of the runs")
    parser.add_argument("--seed", type=int, default=0, help="of the faults and cancellations")
    options = parser.parse_args()

    faulthandler.dump_traceback_later(options.limit, exit=True)  # works even in a deadlock
    stay_on_loopback()
    logging.getLogger().addHandler(complaints := Complaints())
    logging.captureWarnings(True)
    warnings.simplefilter("always", ResourceWarning)
    sys.unraisablehook = lambda lost: logging.error("unraisable: %s", repr(lost.exc_value))

    problems = soak(options)
    check_nothing_was_refused()
    problems += complaints.heard
    kinds = defaultdict(list)
    for problem in dict.fromkeys(problems):  # each statement repeats the provider's
        kinds[problem.partition(":")[0]].append(problem)
    for found in kinds.values():
        print(f"BROKEN, {len(found):,} times:", *found[:3], sep="\n  ")
    if not problems:
        print("Every invariant held.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
