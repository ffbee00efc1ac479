"""`--workspace`, and the options that go with it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from ..core.workspace.settings import Workspace
from .exits import CommandError

_COLUMN = re.compile(r"\{([^{}]+)\}")

WORKSPACE_OPTIONS = (
    click.option(
        "--workspace",
        metavar="FOLDER",
        help="Its files are the draft. For rows, it may hold a {column}.",
    ),
    click.option("--protect", multiple=True, metavar="PATTERN", help="Must not be changed there."),
    click.option("--setup", metavar="COMMAND", help="Prepares each copy of the workspace."),
)


def take_workspace(settings: dict[str, Any]) -> Workspace | Callable[[Any], Workspace] | None:
    """Remove those options from a command's settings, and return the call's `workspace`."""
    folder = settings.pop("workspace")
    protect = settings.pop("protect")
    setup = settings.pop("setup")
    if folder is None:
        if protect or setup:
            raise CommandError("--protect and --setup need a folder: add --workspace repo.")
        return None
    has_rows = "key" in settings
    if not (has_rows and _COLUMN.search(folder)) or Path(folder).is_dir():
        return Workspace(folder, protect=protect, setup=setup)

    def of_row(row: Mapping[str, Any]) -> Workspace:
        from ..datasets.cases import cell

        def filled(column: re.Match[str]) -> str:
            value = str(cell(row, column[1])).strip()
            # An empty cell would name the folder that holds all the others.
            if not value or ".." in Path(value).parts:
                raise CommandError(f"The row's {column[1]!r} is {value!r}, which names no folder.")
            return value

        return Workspace(_COLUMN.sub(filled, folder), protect=protect, setup=setup)

    return of_row


def workspace_arguments(workspace: object) -> str:
    """Return what a command that goes on with a run must repeat. The run keeps `--protect`."""
    if not isinstance(workspace, Workspace):
        return ""
    setup = ["--setup", workspace.setup] if workspace.setup else []
    return " " + shlex.join(["--workspace", str(workspace.path), *setup])
