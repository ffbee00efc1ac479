"""Which folder a call works on, and how."""

from __future__ import annotations

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..values.changes import FileChanges
from ..values.errors import ConfigError, WorkspaceError


class Workspace:
    """A folder whose files are the draft of a call: pass it as `workspace=`. It needs `git`.

    Args:
        protect: Paths that a draft must leave alone, such as `"tests/**"`. A pattern covers all
            beneath what it matches, and one with no `/` matches at any depth.
        setup: A shell command that prepares each copy of the folder, which has no ignored files.
            `$LOOPWRIGHT_ORIGINAL` is the folder itself. What it writes is no part of a draft.
        copy: Work in a copy, and leave the folder as it is. `result.changes` has the outcome.
        ignore: Further paths that are no part of a draft, as lines of a `.gitignore`.
    """

    # To look at an earlier call's files, a copy starts from these in place of the folder's.
    start: FileChanges | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        protect: Iterable[str] = (),
        setup: str | None = None,
        copy: bool = False,
        ignore: Iterable[str] = (),
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError(
                f'A workspace is a folder\'s path, such as workspace="repo", not {path!r:.80}.'
            )
        if setup is not None and not (isinstance(setup, str) and setup.strip()):
            raise ConfigError(f'setup must be a command, such as setup="npm ci", not {setup!r}.')
        self.path = Path(path).expanduser().resolve()
        self.protect = _patterns("protect", protect)
        self.setup = setup
        self.copy = copy
        self.ignore = _patterns("ignore", ignore)
        for pattern in self.protect:
            if ".." in pattern.split("/") or pattern.startswith((f"{self.path}/", "!")):
                raise ConfigError(
                    f"protect has {pattern!r}, which can match nothing. Give paths from the "
                    'top of the workspace, such as protect=["tests/**"].'
                )

    def __repr__(self) -> str:
        return f"Workspace({str(self.path)!r})"

    def protects(self, path: str) -> bool:
        """Say whether a draft must leave this path alone. It is relative, with `/`."""
        parts = path.split("/")
        # A new ignore rule would hide a new file from the check.
        if self.protect and parts[-1] == ".gitignore":
            return True
        return any(_covers(_parts_of(pattern), parts) for pattern in self.protect)


def as_workspace(given: Any) -> Workspace:
    return given if isinstance(given, Workspace) else Workspace(given)


def copy_of_workspace(
    workspace: Workspace, start: FileChanges, ignore: Iterable[str] = ()
) -> Workspace:
    """Return a workspace that leaves the folder alone, and begins with these files."""
    copied = Workspace(
        workspace.path,
        protect=workspace.protect,
        setup=workspace.setup,
        copy=True,
        ignore=[*workspace.ignore, *ignore],
    )
    copied.start = start
    return copied


def refuse_if_missing(path: Path) -> None:
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise WorkspaceError(
            f"The workspace {str(path)!r} {problem}. Name a folder, or make it first."
        )


def refuse_mistyped_protection(workspace: Workspace) -> None:
    """Refuse `test/**` beside a folder `tests`. Others that match nothing may bar new files."""
    names = [each.name for each in workspace.path.iterdir() if each.is_dir()]
    for pattern in workspace.protect:
        top, *rest = _parts_of(pattern) or ["**"]
        if any(fnmatchcase(name, top) for name in names) or top == "**":
            continue
        from difflib import get_close_matches

        meant = ["/".join([near, *rest]) for near in get_close_matches(top, names, cutoff=0.8)]
        if rest and top == workspace.path.name:
            meant.append("/".join(rest))
        if unprotected := [each for each in meant if not workspace.protects(each)]:
            raise ConfigError(
                f"protect has {pattern!r}, which matches nothing in {str(workspace.path)!r}. Did "
                f"you mean {unprotected[0]!r}? If it is to bar a new folder, make that first."
            )


def _patterns(name: str, given: Any) -> tuple[str, ...]:
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    listed = [given] if is_one else list(given)
    if not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in listed):
        raise ConfigError(f'{name} takes a list of paths, such as {name}=["tests/**"].')
    return tuple(map(os.fspath, listed))


def _parts_of(pattern: str) -> list[str]:
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    return parts if "/" in pattern.rstrip("/") else ["**", *parts]


def _covers(pattern: list[str], path: list[str]) -> bool:
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_covers(pattern[1:], path[skip:]) for skip in range(len(path) + 1))
    if not path or not (path[0] == pattern[0] or fnmatchcase(path[0], pattern[0])):
        return False
    return _covers(pattern[1:], path[1:])
