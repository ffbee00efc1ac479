"""Putting a folder right after the process that worked in it was killed. Every method blocks.

While a call has the folder, a note says what an abort would leave there, and what its steps may
be writing. The call touches the note once a second and removes it at its end. So whoever gets the
next turn and finds a note finishes that call's work, and takes a file that is newer than the note
for someone else's.
"""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any

from ..values.changes import Displaced, some_of
from .folder import Folder, last_change
from .judges import writes_of_killed_judge
from .locks import open_store, try_turn
from .others import OthersWork, Writes
from .snapshots import END, Snapshot, SnapshotStore
from .tree import WorkingTree

logger = logging.getLogger("loopwright")

VERSION = 1
_BEAT = 1.0
_AFTER_LAST_BEAT = 3.0  # seconds in which a killed call may still have written
_PATIENCE = 3.0  # seconds for which the git of a killed call may still have the turn


class KillNote:
    """The note of a live call. `run` names the file in which a stored run signs off."""

    def __init__(self, store: SnapshotStore, run: Path | None, never: Collection[str]) -> None:
        self._path = store.kill_note
        self._fixed = {"version": VERSION, "run": run and run.name, "never": list(never)}
        self._written: dict[str, Any] = {}
        self._lock = Lock()
        self._has_ended = False

    def write(self, tree: WorkingTree) -> None:
        with self._lock:
            writes = tree.unseen_writes()
            note = self._fixed | {
                "draft": tree.fallback.id,
                "seen": tree.seen.id,
                "writes": [sorted(writes.paths), sorted(writes.patterns), writes.anything],
                "judges": [use.rerun for use in list(tree.uses) if use.rerun],
                "others": [f"{old.id} {new.id}" for old, new in tree.project.others.edits],
            }
            if note != self._written and not self._has_ended:
                _write(self._path, note)
                self._written = note

    @contextmanager
    def kept_current(self) -> Iterator[None]:
        """Touch it until the block ends. A thread goes on while the event loop is held."""
        stop = Event()

        def beat() -> None:
            while not stop.wait(_BEAT):
                with suppress(OSError):
                    os.utime(self._path)

        thread = Thread(target=beat, name="loopwright-workspace", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            with self._lock:
                self._has_ended = True
                self._path.unlink(missing_ok=True)


def clean_up_after_kill(store: SnapshotStore, others: OthersWork, reported: str = "") -> list[str]:
    """If the folder's last call was killed, end it as an abort would have. It needs the turn.

    Returns the files that this displaces, and tells `others`. `reported` is the draft by the run's
    journal, which may be a moment behind the note.
    """
    if not (note := _read(store)):
        return []
    draft = Snapshot.parse(reported or note["draft"])
    seen = Snapshot.parse(note["seen"])
    last_beat = store.kill_note.stat().st_mtime
    killed = last_beat + _AFTER_LAST_BEAT
    folder = Folder(store, store.path, store.home, store.last_ignored())
    folder.scan(never=note["never"])
    folder.add(store.paths(seen))  # a half-done `.gitignore` may hide some
    found = folder.snapshot
    paths, patterns, anything = note["writes"]
    writes = Writes(set(paths), set(patterns), anything)

    def changed_later(now: Snapshot) -> set[str]:
        changes = store.changed_entries(seen, now)
        return {path for path in changes if last_change(store.path, path) > killed}

    for rerun in note.get("judges", ()):
        # It may be what killed the process, and must not kill each one that cleans up.
        _write(store.kill_note, note | {"judges": []}, last_beat)
        at_the_kill = store.apply(found, seen, found, only=changed_later(found))
        writes = writes_of_killed_judge(store, folder, rerun, seen, at_the_kill, writes)
        found = folder.look()  # someone may have written meanwhile

    changed = store.changed_entries(seen, found)
    later = changed_later(found)
    half_done = writes.among(store, seen, found) - later
    during = OthersWork(store)
    during.load(note["others"])
    during.log = note["run"] and outside_log(store.home / note["run"])
    during.add(seen, store.apply(seen, found, seen, only=changed - half_done - later))
    left, _ = during.laid_over(draft)
    wanted, _ = store.merge(seen, store.apply(seen, found, seen, only=later), left)

    displaced = store.changed_paths(found, wanted)
    if wanted != found:
        store.keep(found, "left by a kill")
        others.note_displaced(found, displaced)
        if note["run"]:  # its own result must name them too, whoever is cleaning up
            during.keep_doubts_in(doubts_log(store.home / note["run"]))
            during.note_displaced(found, displaced)
        store.keep(wanted, END)
        folder.check_out(wanted)
    if note["run"]:
        (store.home / note["run"]).write_text(left.id)
    store.kill_note.unlink()
    return displaced


def clean_up_after_run(path: Path, run: str, reported: str) -> None:
    """Put right the folder of an ended run, if it was killed here. A live one does so itself."""
    store = SnapshotStore(path)
    patience = time.monotonic() + _PATIENCE
    while _read(store).get("run") == run and path.is_dir() and time.monotonic() < patience:
        with store.explaining(), ExitStack() as held:
            open_store(store, held, Event())
            if try_turn(store, held) and _read(store).get("run") == run:
                if taken_back := clean_up_after_kill(store, OthersWork(store), reported):
                    logger.warning(
                        "A killed run's changes to %s were taken back. If any are yours, "
                        "`loopwright snapshots %s` has them.",
                        some_of(taken_back),
                        path,
                    )
                return
        time.sleep(0.05)


def displaced_by_run(path: Path, run: str) -> Displaced:
    """Return all that a stored run has displaced here, also by the clean-up after its kill."""
    store = SnapshotStore(path)
    signed_off = store.home / run
    with store.explaining(), ExitStack() as held:
        if not doubts_log(signed_off).exists():
            return {}
        open_store(store, held, Event())
        left = Snapshot.parse(signed_off.read_text()) if signed_off.exists() else None
        if left is None or not store.has(left):
            return {}
        others = OthersWork(store)
        others.keep_doubts_in(doubts_log(signed_off))
        return others.displaced(left)


def doubts_log(run: Path) -> Path:
    return run.with_name(f"{run.name}-doubts")


def outside_log(run: Path) -> Path:
    return run.with_name(f"{run.name}-outside")


def _write(path: Path, note: dict[str, Any], beat: float | None = None) -> None:
    whole = path.with_suffix(".new")
    whole.write_text(json.dumps(note))
    if beat is not None:
        os.utime(whole, (beat, beat))
    whole.replace(path)


def _read(store: SnapshotStore) -> dict[str, Any]:
    try:
        note: dict[str, Any] = json.loads(store.kill_note.read_text())
    except (FileNotFoundError, ValueError):  # a power cut may leave it empty
        return {}
    return note if note.get("version") == VERSION else {}  # and the files stay as they are
