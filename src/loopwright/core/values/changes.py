"""What a call, or a cycle, has done to the files of its workspace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .value import Value

Displaced = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class FileChanges(Value):
    """How the files differ from those that the call began with. It is false if they do not.

    Attributes:
        files: The paths that were added, changed or removed, sorted and with `/` between folders.
        diff: Git's unified diff of them, cut after a million characters. Binary files are named.
        snapshot: The id of the files as they now are, for `loopwright snapshots --restore`.
        base: The id of the files as they were.
        displaced: In a call's result, the files that were taken out of the folder although they
            may hold a person's work, or an edit that nothing had scored. Each key is the id of a
            snapshot that has them.
    """

    files: tuple[str, ...]
    diff: str = field(repr=False)
    snapshot: str = field(repr=False)
    base: str = field(repr=False)
    displaced: Mapping[str, tuple[str, ...]] = field(
        default_factory=dict, repr=False, compare=False
    )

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
    data: dict[str, Any] = {
        "files": list(changes.files),
        "diff": changes.diff,
        "snapshot": changes.snapshot,
        "base": changes.base,
    }
    if changes.displaced:
        data["displaced"] = {name: list(paths) for name, paths in changes.displaced.items()}
    return data


def add_displaced(entry: dict[str, Any], displaced: Displaced) -> None:
    """Have the `changes` of a stored run's header or outcome name these displaced files too."""
    if displaced and "changes" in entry:
        named = entry["changes"].setdefault("displaced", {})
        named.update((name, list(paths)) for name, paths in displaced.items())


def changes_from_json(data: dict[str, Any] | None) -> FileChanges | None:
    if data is None:
        return None
    displaced = {name: tuple(paths) for name, paths in data.get("displaced", {}).items()}
    files = tuple(data["files"])
    return FileChanges(files, data["diff"], data["snapshot"], data["base"], displaced)
