"""What a call, or a cycle, has done to the files of its workspace."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class FileChanges:
    """How the files differ from those that the call began with. It is false if they do not.

    Attributes:
        files: The paths that were added, changed or removed, sorted and with `/` between folders.
        diff: Git's unified diff of them, cut after a million characters. Binary files are named.
        snapshot: The id of the files as they now are, for `loopwright snapshots --restore`.
        base: The id of the files as they were.
    """

    files: tuple[str, ...]
    diff: str = field(repr=False)
    snapshot: str = field(repr=False)
    base: str = field(repr=False)

    def __bool__(self) -> bool:
        return bool(self.files)

    def excerpt(self, limit: int = 30_000) -> str:
        """Return the diff or, if it has over `limit` characters, its start and the files' names."""
        if not self.files:
            return "No file has changed."
        if self.diff and len(self.diff) <= limit:
            return self.diff.removesuffix("\n")
        start = self.diff[:limit].rpartition("\n")[0]
        return f"{start}\n[Not all is shown. These changed: {some_of(self.files, 50)}.]".lstrip()


def some_of(paths: tuple[str, ...] | list[str], limit: int = 10) -> str:
    """Return the first paths for a message, and how many more there are."""
    named = ", ".join(map(repr, paths[:limit]))
    return named if len(paths) <= limit else f"{named} and {len(paths) - limit:,} more"


def changes_to_json(changes: FileChanges) -> dict[str, Any]:
    return {
        "files": list(changes.files),
        "diff": changes.diff,
        "snapshot": changes.snapshot,
        "base": changes.base,
    }


def changes_from_json(data: dict[str, Any] | None) -> FileChanges | None:
    if data is None:
        return None
    return FileChanges(tuple(data["files"]), data["diff"], data["snapshot"], data["base"])
