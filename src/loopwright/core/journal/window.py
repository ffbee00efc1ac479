"""Reading some of a long loop's cycles, at a cost that does not grow with the rest."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable

from ..values.errors import ConfigError
from ..values.usage import NOTHING_SPENT, Usage, spent_since
from .checkpoints import Checkpoint, last_checkpoint, read_checkpoint
from .format.entries import PAID, ROOT, holders_of, load, round_of, usage_of
from .reader import Range, each_page
from .store import Row, Store

Cycles = int | range | None  # so many of the latest, those with these numbers, or all

_CALL = re.compile("[^:#]*")
_TO_SETTLE = 2  # of a loop's latest rounds show its work so far, since the last may have no draft


def checked_cycles(cycles: Cycles) -> Cycles:
    is_count = type(cycles) is int and cycles > 0
    if not (cycles is None or is_count or (isinstance(cycles, range) and cycles.step == 1)):
        raise ConfigError(
            "cycles must be how many of the latest to read, such as cycles=20, or their numbers, "
            f"such as cycles=range(1, 21), not {cycles!r}."
        )
    return cycles


class Window:
    """The entries of a run that lie in the wanted cycles of its loops, or in no loop.

    Attributes:
        unread: What the other entries spent, by the key of a loop. Pruned ones count too.
        unwanted: The keys of the steps that were read only to work out how their loop stands.
    """

    def __init__(self, store: Store, run_id: str, cycles: Cycles) -> None:
        self.unread: dict[str, Usage] = {}
        self.unwanted: list[str] = []
        self._store = store
        self._run_id = run_id
        self._cycles = cycles
        self._latest = Checkpoint()
        self._covered_and_read = NOTHING_SPENT

    async def read(self, visit: Callable[[str, str], None]) -> None:
        """Give `visit` the key and the body of each entry, in order."""

        def take(rows: Iterable[Row]) -> None:
            for position, key, body in rows:
                if '"usage":' in body and self._latest.covers(position):
                    self._covered_and_read += self._paid(key, body)
                visit(key, body)

        self._latest = await read_checkpoint(self._store, self._run_id) or self._latest
        if self._cycles is None:
            await each_page(self._store, self._run_id, take)
        else:
            take(self._inside(await self._rows_round_about()))
        rest = spent_since(self._covered_and_read, self._latest.spent.get(ROOT, NOTHING_SPENT))
        if rest.requests or rest.total_tokens or round(rest.cost or 0, 9):
            loops = {name.partition("#")[0] for name in self._latest.loops}
            self._leave_unread(loops.pop() if len(loops) == 1 else ROOT, rest)

    async def _rows_round_about(self) -> list[Row]:
        """Return what no checkpoint covers, and the covered rows round the wanted cycles."""
        store = self._store
        run_id = self._run_id
        latest = self._latest
        rows: list[Row] = []
        await each_page(store, run_id, rows.extend, skip=latest.covered)
        rounds = self._last_rounds(rows)
        more: list[Row] = []
        for name, loop in latest.loops.items():
            key = name.partition("#")[0]
            last = rounds[key]
            for wanted in {self._wanted(key, rounds), range(last - _TO_SETTLE + 1, last + 1)}:
                if wanted and wanted.start <= loop["round"]:
                    after, through = await self._positions(name, wanted)
                    beyond = [Range(through, sys.maxsize)]
                    await each_page(store, run_id, more.extend, after=after, skip=beyond)
        return sorted({row.position: row for row in rows + more}.values()) if more else rows

    async def _positions(self, name: str, wanted: range) -> Range:
        """Return the positions between the checkpoints that lie round these rounds of a loop."""

        async def round_about(number: int) -> tuple[Checkpoint | None, Checkpoint | None]:
            def is_early(checkpoint: Checkpoint) -> bool:
                return bool(checkpoint.loops.get(name, {}).get("round", 0) < number)

            return await last_checkpoint(self._store, self._run_id, self._latest, is_early)

        before, _ = await round_about(wanted[0])
        _, after = await round_about(wanted[-1])
        start = before.loops[name]["since"] if before and name in before.loops else 0
        return Range(start, (after or self._latest).loops[name]["since"])

    def _last_rounds(self, rows: list[Row]) -> dict[str, int]:
        """Return the number of each loop's latest round, by its key."""
        rounds = {
            name.partition("#")[0]: loop["round"] for name, loop in self._latest.loops.items()
        }
        for _, key, body in rows:
            if ":" not in key and "#" not in key:
                parent, _, segment = key.rpartition("/")
                if parent in rounds:
                    rounds[parent] = max(rounds[parent], round_of(segment)[1])
                if '"kind":"cycle"' in body or '"shape":"loop"' in body:
                    rounds.setdefault(key, 0)
        return rounds

    def _wanted(self, loop: str, rounds: dict[str, int]) -> range:
        """Numbers are those of the outermost loop. One inside it shows as many of its latest."""
        cycles = self._cycles
        assert cycles is not None
        if isinstance(cycles, range):
            above = loop.rpartition("/")[0]
            while above and above not in rounds:
                above = above.rpartition("/")[0]
            if not above:
                return cycles
            cycles = len(cycles)
        return range(rounds[loop] - cycles + 1, rounds[loop] + 1)

    def _inside(self, rows: list[Row]) -> Iterable[Row]:
        rounds = self._last_rounds(rows)
        wanted = {loop: self._wanted(loop, rounds) for loop in rounds}
        needed = {loop: last - _TO_SETTLE + 1 for loop, last in rounds.items()}
        saved = {name.partition("#")[0]: loop["round"] for name, loop in self._latest.loops.items()}
        left_out: dict[str, str] = {}  # the key of each such call, and of its loop
        for row in rows:
            position, key, body = row
            call = _CALL.match(key)[0]  # type: ignore[index]
            parent, _, segment = call.rpartition("/")
            if key in rounds and '"returns":"best"' in body:  # its state has the best of the rest
                needed[key] = min(needed[key], saved.get(key, 0) + 1)
            if parent in left_out:
                left_out[call] = left_out[parent]
            elif parent in rounds and (number := round_of(segment)[1]):
                if number not in wanted[parent] and number < needed[parent]:
                    left_out[call] = parent
                elif number not in wanted[parent] and key == call:
                    self.unwanted.append(key)
            if call not in left_out:
                yield row
            elif '"usage":' in body and not self._latest.covers(position):
                self._leave_unread(left_out[call], self._usage(key, body))

    def _usage(self, key: str, body: str) -> Usage:
        is_spending = key.startswith(ROOT) and "#" not in key
        return usage_of(load(self._run_id, key, body)) if is_spending else NOTHING_SPENT

    def _paid(self, key: str, body: str) -> Usage:
        """Return an entry's part in what a checkpoint has as the run's spending."""
        if PAID in key or '"in_row":' in body:
            entry = load(self._run_id, key, body)
            return usage_of(entry) if ROOT in holders_of(entry) else NOTHING_SPENT
        return self._usage(key, body)

    def _leave_unread(self, loop: str, usage: Usage) -> None:
        self.unread[loop] = self.unread.get(loop, NOTHING_SPENT) + usage
