"""A folder of files as the draft of a call. Read the modules in this order:

    settings.py   `Workspace`, which says which folder and how
    snapshots.py  our own git store: snapshots, and the differences and merges between them
    folder.py     a folder on a disk: taking its snapshot, and making it hold another
    watch.py      sparing git the question whether a small folder has changed
    tree.py       the files as one line of work sees them
    forks.py      what attempts and branches do to them
    others.py     telling other people's edits from the steps', and keeping them
    judges.py     finding out what a judge's command writes
    steps.py      what each step and judge does to them, and how a stored run replays that
    session.py    the start and the end of a call that has `workspace=`
    locks.py      taking turns on a folder, and clearing away what nobody uses
    kills.py      putting a folder right after a kill
    recovery.py   bringing back what a rollback has displaced
    commands.py   running a command in a folder

Only this module and `settings.py` are imported by a program that uses no workspace.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ..kernel.scope import Key, Scoped

if TYPE_CHECKING:
    from ..values.changes import Displaced
    from .forks import FileFork
    from .tree import WorkingTree

FILES: Key[FileFork | None] = Key(None)


def files_of(lane: Scoped) -> WorkingTree | None:
    """Return the files that a call or a branch works on, if it has a workspace."""
    fork = FILES.of(lane)
    return None if fork is None else fork.tree


async def end_killed_run(header: dict[str, Any] | None) -> Displaced:
    """Leave the draft that a stored run reports in its folder, if a kill here kept it from that.

    Returns what the run has displaced there, which a killed process could not put in its store.
    """
    if header is None or not os.path.isdir(header.get("workspace", "")):
        return {}
    from .session import clean_up_after

    return await clean_up_after(header)
