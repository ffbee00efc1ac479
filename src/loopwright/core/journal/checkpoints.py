"""Checkpoints: which entries of a journal a resume need not read.

A loop that has saved its state has no more use for the entries of its earlier rounds. They cannot
be told by their position alone, because other work may have written between them: a parallel
branch, or a second loop. So a checkpoint goes through the entries since the loop's last one, and
adds the positions of those that it *covers* to a list of ranges. Ranges that touch are joined, so
the list stays short however long the run is.

The invariant is that the entries outside the ranges, with the saved states and the totals of the
`Checkpoint`, replay as the whole journal would. Covered entries stay readable until pruned.

An *interim* checkpoint is one that a loop makes early, to be rid of text that a guard has left.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..values.usage import NOTHING_SPENT, Usage
from .format.entries import PAID, Entry, holders_of, load, usage_of, usage_to_json
from .reader import Range, each_page
from .store import Row, Store

LATEST = "#checkpoint"  # and each is kept under this key, a hyphen and its number


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """What all the loops of a run had saved at one moment.

    Attributes:
        number: Rises with each checkpoint of the run.
        oldest: The number of the first that still holds. A resume that goes back voids them all.
        at: When it was made, by `time.time`.
        covered: The positions of the entries that a resume skips.
        first: The key of the oldest of those, which is the first to be pruned.
        spent: What they spent, by the key of each call whose budget that counts against.
        recorded: The part of that which was spent by effects.
        loops: By loop, its `round`, the key of its `state`, and the position `since` which it
            may have entries that are not covered. `had_text` is there if its guards left any.
        interim: How many interim checkpoints in a row end with this one.
        requests: If it is one, the key of each agent's last request, to which the next may refer.
        emptied: If any covered entries can no longer be replayed, the position of the first, and
            the number of the first checkpoint from which a fork can start after that.
    """

    number: int = 0
    oldest: int = 1
    at: float = 0.0
    covered: tuple[Range, ...] = ()
    first: str = ""
    spent: dict[str, Usage] = field(default_factory=dict)
    recorded: Usage = NOTHING_SPENT
    loops: dict[str, Entry] = field(default_factory=dict)
    interim: int = 0
    requests: dict[str, str] = field(default_factory=dict)
    emptied: Sequence[int] = ()

    def to_json(self) -> Entry:
        entry = {name: getattr(self, name) for name in self.__slots__}
        entry["spent"] = {key: usage_to_json(usage) for key, usage in self.spent.items()}
        entry["recorded"] = usage_to_json(self.recorded)
        return entry

    @classmethod
    def from_json(cls, entry: Entry) -> Checkpoint:
        fields = {name: entry[name] for name in cls.__slots__ if name in entry}
        fields["covered"] = tuple(Range(*each) for each in entry["covered"])
        fields["spent"] = {key: Usage(*usage) for key, usage in entry["spent"].items()}
        fields["recorded"] = usage_of(entry, "recorded")
        return cls(**fields)

    def since(self, loop: str) -> int:
        """Return the position after which a loop may have entries that are not covered."""
        return int(self.loops.get(loop, {}).get("since", 0))

    def covers(self, position: int) -> bool:
        return any(after < position <= through for after, through in self.covered)


async def read_checkpoint(
    store: Store, run_id: str, number: int | None = None
) -> Checkpoint | None:
    """Return a run's latest checkpoint, or the one with this number unless it has been pruned."""
    key = LATEST if number is None else f"{LATEST}-{number}"
    row = await store.find(run_id, key)
    return row and Checkpoint.from_json(load(run_id, key, row.body))


async def is_pruned(store: Store, run_id: str, latest: Checkpoint) -> bool:
    return bool(latest.first) and await store.find(run_id, latest.first) is None


async def last_checkpoint(
    store: Store, run_id: str, latest: Checkpoint, is_early: Callable[[Checkpoint], bool]
) -> tuple[Checkpoint | None, Checkpoint | None]:
    """Return the last checkpoint that `is_early` and the first that is not, by bisection."""
    if is_early(latest):
        return latest, None
    before = None
    after = latest
    low = latest.oldest
    high = latest.number - 1
    middle = high  # readers mostly want the latest cycles
    while low <= high:
        found = await read_checkpoint(store, run_id, middle)
        if found is None or is_early(found):  # one that was pruned is older than all that are left
            before = found
            low = middle + 1
        else:
            after = found
            high = middle - 1
        middle = (low + high) // 2
    return before, after


async def prunable(store: Store, run_id: str, before: float) -> tuple[Range, ...]:
    """Return the positions of the entries that were covered by this time, oldest first."""
    if (latest := await read_checkpoint(store, run_id)) is None:
        return ()
    old, _ = await last_checkpoint(store, run_id, latest, lambda each: each.at < before)
    if old and old.interim:  # later requests may refer to those that it covers
        old = await read_checkpoint(store, run_id, old.number - old.interim)
    return old.covered if old else ()


class Sweep:
    """Works out the checkpoint that follows `latest`, once one loop has saved its state.

    `is_finished` says of an entry whether it belongs to the rounds that the state stands for, or
    gives `None` for one of a later round, which a resume that goes another way has yet to replace.
    """

    def __init__(
        self, latest: Checkpoint, loop: str, is_finished: Callable[[Row], bool | None]
    ) -> None:
        self.size = 0  # the characters in the steps' entries that it has covered
        self.has_collected = False  # whether `retry_failed` would reopen one of them
        self._latest = latest
        self._loop = loop
        self._is_finished = is_finished
        self._position = latest.since(loop)
        self._since: int | None = None
        self._spans: list[list[int]] = []  # the ranges that it adds, of which the last may grow
        self._keys: dict[str, None] = {}
        self._spent = dict(latest.spent)
        self._recorded = latest.recorded

    async def run(self, store: Store, run_id: str) -> None:
        def take(rows: list[Row]) -> None:
            for row in rows:
                self._take(run_id, row)

        await each_page(store, run_id, take, after=self._position, skip=self._latest.covered)

    def _take(self, run_id: str, row: Row) -> None:
        position, key, body = row
        previous, self._position = self._position, position
        is_finished = self._is_finished(row)
        if is_finished is None and self._since is None:
            self._since = previous
        if not (is_finished or self._is_obsolete(key, body)):
            return
        if self._spans and self._spans[-1][1] == previous:
            self._spans[-1][1] = position
        else:
            self._spans.append([previous, position])
        self._keys[key] = None
        self.size += 0 if "#" in key else len(body)
        self.has_collected |= body.startswith('{"state":"collected"')
        if '"usage":' in body and ("#" not in key or PAID in key):
            entry = load(run_id, key, body)
            usage = usage_of(entry)
            for holder in holders_of(entry):
                self._spent[holder] = self._spent.get(holder, NOTHING_SPENT) + usage
            if "check" in entry:
                self._recorded += usage

    def _is_obsolete(self, key: str, body: str) -> bool:
        if key[0] == "?":
            return body.startswith('{"state":"answered"')
        return key.startswith(f"{LATEST}-") or key == self._own.get("state")

    @property
    def _own(self) -> Entry:
        return self._latest.loops.get(self._loop, {})

    def checkpoint(self, number: int, state_key: str) -> Checkpoint:
        """Return the new checkpoint, for a loop that has finished the round with this number."""
        latest = self._latest
        # A loop or a budget inside a finished round will never be come to again.
        loops = {
            name: each for name, each in latest.loops.items() if each["state"] not in self._keys
        }
        spent = {key: usage for key, usage in self._spent.items() if key not in self._keys}
        since = self._position if self._since is None else self._since
        loops[self._loop] = {"round": number, "state": state_key, "since": since}
        return replace(
            latest,
            number=latest.number + 1,
            at=time.time(),
            covered=_joined([*latest.covered, *map(Range._make, self._spans)]),
            first=latest.first or next(iter(self._keys), ""),
            spent=spent,
            recorded=self._recorded,
            loops=loops,
            interim=0,
            requests={},
        )


def _joined(ranges: Iterable[Range]) -> tuple[Range, ...]:
    joined: list[Range] = []
    for each in sorted(ranges):
        if joined and each.after <= joined[-1].through:
            joined[-1] = Range(joined[-1].after, max(each.through, joined[-1].through))
        else:
            joined.append(each)
    return tuple(joined)
