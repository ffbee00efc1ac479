"""Taking turns on a folder, and clearing away what nobody uses.

The locks are the system's own, so they end with a process that is killed.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from threading import Event

from ..values.errors import WorkspaceError
from .snapshots import DAY, KEPT_DAYS, SnapshotStore
from .tree import remove_tree

if sys.platform == "win32":
    raise WorkspaceError("A workspace needs Linux or macOS. On Windows, run in WSL.")

import fcntl


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[int | None]:
    """Try to lock a folder of ours without waiting, and yield the lock's handle if that worked."""
    handle = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, kind | fcntl.LOCK_NB)
            is_held = os.path.samestat(os.fstat(handle), path.stat())  # or it was cleared away
        except (BlockingIOError, FileNotFoundError):
            is_held = False
        yield handle if is_held else None
    finally:
        os.close(handle)


def _wait_for(path: Path, kind: int, held: ExitStack, stop: Event) -> int:
    while True:
        with ExitStack() as trying, suppress(FileNotFoundError):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if handle := trying.enter_context(_locked(path, kind)):
                held.push(trying.pop_all())
                return handle
        if stop.wait(0.02):
            raise WorkspaceError("The call was cancelled while it waited for its workspace.")


def open_store(store: SnapshotStore, held: ExitStack, stop: Event) -> Path:
    """Keep the store from being cleared while `held` lasts, and return a place for copies."""
    _clear_unused(store)
    _wait_for(store.home, fcntl.LOCK_SH, held, stop)
    os.utime(store.home)
    copies = Path(mkdtemp(dir=store.home, prefix="scratch-"))
    held.callback(remove_tree, copies)
    return copies


def take_turn(store: SnapshotStore, held: ExitStack, stop: Event) -> None:
    """Wait until no other call has the folder, and keep it while `held` lasts."""
    # Git outlives a process that is killed, so it must hold the turn too until it has finished.
    store.locks.append(_wait_for(store.home / "turn", fcntl.LOCK_EX, held, stop))
    held.callback(store.locks.clear)
    store.create()


def try_turn(store: SnapshotStore, held: ExitStack) -> bool:
    """Like `take_turn`, if no other call has the folder now."""
    if handle := held.enter_context(_locked(store.home / "turn", fcntl.LOCK_EX)):
        store.locks.append(handle)
        held.callback(store.locks.clear)
    return bool(handle)


def clear_all(store: SnapshotStore) -> None:
    with suppress(FileNotFoundError), _locked(store.home, fcntl.LOCK_EX) as is_unused:
        if not is_unused:
            raise WorkspaceError(f"A call is working on {str(store.path)!r}. Wait until it ends.")
        remove_tree(store.home)


def _clear_unused(store: SnapshotStore) -> None:
    """Remove old snapshots, the copies that a kill has left, and the stores of idle folders."""
    since = time.time() - KEPT_DAYS * DAY
    with suppress(FileNotFoundError), _locked(store.home, fcntl.LOCK_EX) as is_unused:
        if is_unused:
            for scratch in store.home.glob("scratch-*"):
                remove_tree(scratch)
            for note in store.home.glob("run-*"):
                if note.stat().st_mtime < since:
                    note.unlink()
            if not store.kill_note.exists():  # which may name snapshots that are not in the log
                store.clear_old()
    for home in store.home.parent.glob("[0-9a-f]" * len(store.home.name)):
        with suppress(OSError):  # another process is clearing it
            if home.stat().st_mtime < since and (home / "turn").is_dir():
                with _locked(home, fcntl.LOCK_EX) as is_unused:
                    if is_unused:
                        remove_tree(home)
