"""Telling a model which files its workspace has."""

from __future__ import annotations

import os
from weakref import WeakKeyDictionary

from ..core.workspace.snapshots import Snapshot
from ..core.workspace.tree import WorkingTree

_LONGEST = 40  # lines
# A writer has it made in a thread, and then asks for it again on the event loop.
_latest: WeakKeyDictionary[WorkingTree, tuple[Snapshot, str]] = WeakKeyDictionary()


def file_outline(files: WorkingTree) -> str:
    """Return the draft's paths or, if they are many, those nearest to the top. It may block."""
    draft = files.draft
    outlined, text = _latest.get(files, (None, ""))
    if outlined != draft:
        store = files.project.store
        with store.explaining():
            text = _outline_of(store.paths(draft))
        _latest[files] = draft, text
    return text


def _outline_of(paths: list[str]) -> str:
    if len(paths) > _LONGEST:
        paths = sorted({"".join(path.partition("/")[:2]) for path in paths})
    if len(paths) > _LONGEST:
        paths = [*paths[:_LONGEST], f"[and {len(paths) - _LONGEST:,} more]"]
    return os.fsencode("\n".join(paths)).decode(errors="replace") or "[There are none yet.]"
