"""Bringing back what a rollback has displaced. Every method blocks."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from threading import Event

from ..values.errors import ConfigError
from .folder import Folder
from .locks import clear_all
from .session import holding_folder
from .snapshots import AFTER_A_STEP, END, KEPT_DAYS, START, LogLine, Snapshot, SnapshotStore


class Recovery:
    """The snapshots that are kept of one folder."""

    def __init__(self, path: Path) -> None:
        self._store = SnapshotStore(path)
        self._log = self._store.log()
        if not self._log:
            raise ConfigError(
                f"There are no snapshots of {str(path)!r}. Name a folder that has been a workspace "
                f"in the last {KEPT_DAYS} days."
            )

    def listing(self) -> Iterator[tuple[LogLine, list[str]]]:
        """Yield each snapshot of each call, with the paths that differ from the call's start."""
        start = self._log[0].snapshot
        seen: set[Snapshot] = set()
        better_named = {line.snapshot for line in self._log if line.why != AFTER_A_STEP}
        for line in self._log:
            if line.why == AFTER_A_STEP and line.snapshot in better_named:
                continue
            if line.why == START:
                start = line.snapshot
                seen.clear()
            if line.snapshot not in seen or line.why == END:
                seen.add(line.snapshot)
                yield line, self._store.changed_paths(start, line.snapshot)

    def restore(self, name: str) -> str:
        """Make the folder hold a snapshot, and return the label of the one that this replaces."""
        wanted = self._find(name)
        self._store.path.mkdir(parents=True, exist_ok=True)
        with holding_folder(self._store, Event(), self._store.last_ignored()) as folder:
            folder.add(self._store.paths(wanted))  # git would overwrite those that are now ignored
            before = folder.snapshot
            self._store.keep(before, "replaced by a restore")
            folder.check_out(wanted)
        return before.label

    def export(self, name: str, path: Path) -> None:
        wanted = self._find(name)
        if path.exists() and any(path.iterdir()):
            raise ConfigError(f"{str(path)!r} is not empty. Name a new folder.")
        with self._store.explaining(), self._store.scratch() as notes:
            path.mkdir(parents=True, exist_ok=True)
            Folder(self._store, path, notes, []).fill(wanted)

    def clear(self) -> None:
        clear_all(self._store)

    def _find(self, name: str) -> Snapshot:
        tree, modes = Snapshot.parse(name.strip())
        found = {
            each
            for _, each, _ in self._log
            if each.tree.startswith(tree) and each.modes.startswith(modes)
        }
        found = {each for each in found if name.strip() in (each.id, each.label)} or found
        if len(found) != 1:
            raise ConfigError(
                f"{'Several snapshots' if found else 'No snapshot'} of {str(self._store.path)!r} "
                f"can be {name!r}. Give an id that `loopwright snapshots` lists."
            )
        return found.pop()
