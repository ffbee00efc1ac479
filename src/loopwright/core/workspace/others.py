"""What other people do in the user's folder while a call works there. Every method blocks.

A disk does not say who wrote a file, so that is worked out from who could have. Between two looks
at the folder, each step that ran there has a `Writes`. A change that none of them accounts for is
someone else's: it stays out of the draft, and is laid over every draft that the folder is given.
Where a step may have written anything, all of it is taken for the step's but stays in doubt, and
the result names whatever of that a rollback has displaced.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..values.changes import Displaced, some_of
from ..values.errors import WorkspaceError
from .snapshots import Snapshot, SnapshotStore, parents_of

_MOST_DISPLACED = 100  # rollbacks that a result tells of; the log has them all


class OutsideClash(WorkspaceError):
    """A draft cannot be put in the folder without overwriting someone's edit."""


@dataclass(slots=True)
class Writes:
    """What one step, or several, may have written.

    `patterns` are regular expressions for the new files that get another name in every run.
    """

    paths: set[str] = field(default_factory=set)
    patterns: set[str] = field(default_factory=set)
    anything: bool = False

    @classmethod
    def of_all(cls, several: list[Writes]) -> Writes:
        return cls(
            set().union(*(each.paths for each in several)),
            set().union(*(each.patterns for each in several)),
            anything=any(each.anything for each in several),
        )

    def among(self, store: SnapshotStore, old: Snapshot, new: Snapshot) -> set[str]:
        """Return those of the changes between two snapshots that this accounts for."""
        changed = store.changed_entries(old, new)
        if self.anything:
            return changed
        own = set(self.paths)
        if self.patterns and (named := set(filter(self._fits_a_pattern, changed))):
            own |= named.difference(store.paths(old), store.modes(old))
        # A folder that is given a file is no longer empty.
        return changed & (own | {f"{parent}/" for path in own for parent in parents_of(path)})

    def _fits_a_pattern(self, path: str) -> bool:
        return any(re.fullmatch(pattern, path, re.DOTALL) for pattern in self.patterns)


class OthersWork:
    """The edits of other people in one folder, and those that may be.

    Attributes:
        edits: The folder before and after each, in order.
        log: Where a stored run lists them, for its resume.
    """

    def __init__(self, store: SnapshotStore) -> None:
        self.edits: list[tuple[Snapshot, Snapshot]] = []
        self.log: Path | None = None
        self._store = store
        self._displaced: dict[Snapshot, set[str]] = {}
        self._in_doubt: set[str] = set()
        self._doubts_log: Path | None = None

    def add(self, old: Snapshot, new: Snapshot) -> None:
        if old == new:
            return
        self._store.keep(old, "before someone's edit")
        self._store.keep(new, "someone's edit")
        self._append(old, new)
        if self.log is not None:
            with self.log.open("a") as log:
                log.write(f"{old.id} {new.id}\n")

    def _append(self, old: Snapshot, new: Snapshot) -> None:
        if self.edits and self.edits[-1][1] == old:  # so that an edit which was undone is none
            old = self.edits.pop()[0]
        if old != new:
            self.edits.append((old, new))

    def load(self, lines: Iterable[str]) -> None:
        for line in lines:
            pair = [Snapshot.parse(name) for name in line.split()]
            if len(pair) == 2 and all(map(self._store.has, pair)):
                self._append(*pair)

    def laid_over(self, draft: Snapshot) -> tuple[Snapshot, set[str]]:
        """Return what the folder holds for a draft, and the files that clash and so stay theirs."""
        clashes: set[str] = set()
        for old, new in self.edits:
            draft, clashing = self._store.merge(old, new, draft)
            clashes |= clashing
        return draft, clashes

    def clash(self, draft: Snapshot, paths: set[str]) -> OutsideClash:
        store = self._store
        store.keep(draft, "not applied")
        return OutsideClash(
            f"Someone has changed {some_of(sorted(paths))} in {str(store.path)!r} during the call, "
            "and so has the draft, in another way. Their version is in the folder. To see the "
            f"draft's, run `loopwright snapshots {store.path} --restore {draft.label} --to "
            "NEW_FOLDER`. A new call goes on from the folder as it is."
        )

    def doubt(self, paths: set[str]) -> None:
        if new := paths - self._in_doubt:
            self._in_doubt |= new
            self._record("doubted", new)

    def note_replacement(self, old: Snapshot, changed: Iterable[str]) -> None:
        """Keep what the folder is about to lose, and note the files whose writer is in doubt."""
        self._store.keep(old, "replaced")
        if lost := self._in_doubt.intersection(changed):
            self._in_doubt -= lost
            self.note_displaced(old, lost)
            self._record("settled", lost)

    def keep_doubts_in(self, log: Path) -> None:
        """Go on with a stored run's doubts, and with what it has displaced.

        A replay runs no step, and so raises none of them. An abort after a kill has only this log.
        """
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        for line in lines:
            with suppress(ValueError):  # a full disk may have cut it
                event, paths, kept_in = json.loads(line)
                if event == "doubted":
                    self._in_doubt.update(paths)
                elif event == "settled":
                    self._in_doubt.difference_update(paths)
                elif self._store.has(snapshot := Snapshot.parse(kept_in)):
                    self.note_displaced(snapshot, paths)
        self._doubts_log = log

    def _record(self, event: str, paths: Iterable[str], kept_in: str = "") -> None:
        if self._doubts_log is not None:
            with self._doubts_log.open("a") as log:
                log.write(json.dumps([event, sorted(paths), kept_in]) + "\n")

    def note_displaced(self, snapshot: Snapshot, paths: Collection[str]) -> None:
        self._record("displaced", paths, snapshot.id)
        self._displaced[snapshot] = self._displaced.pop(snapshot, set()).union(paths)
        if len(self._displaced) > _MOST_DISPLACED:
            del self._displaced[next(iter(self._displaced))]

    def displaced(self, now: Snapshot) -> Displaced:
        """Return `FileChanges.displaced`, without the files that have come back as they were."""
        found = {}
        for snapshot, paths in self._displaced.items():
            if lost := paths.intersection(self._store.changed_paths(snapshot, now)):
                found[snapshot.label] = tuple(sorted(lost))
        return found
