"""`--workspace`, and the options that go with it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ..core.workspace.settings import Workspace
from .exits import CommandError
from .options import with_options

_COLUMN = re.compile(r"\{([^{}]+)\}")

workspace_options = with_options(
    click.option(
        "--workspace",
        metavar="FOLDER",
        help="Its files are the draft. For rows, it may hold a {column}.",
    ),
    click.option("--protect", multiple=True, metavar="PATTERN", help="Must not be changed there."),
    click.option("--setup", metavar="COMMAND", help="Prepares each copy of the workspace."),
)


def workspace_of(folder: str | None, protect: Sequence[str], setup: str | None) -> Workspace | None:
    if folder is None:
        if protect or setup:
            raise CommandError("--protect and --setup need a folder: add --workspace repo.")
        return None
    return Workspace(folder, protect=protect, setup=setup)


def workspace_of_rows(
    folder: str | None, protect: Sequence[str], setup: str | None
) -> Workspace | Callable[[Any], Workspace] | None:
    if folder is None or not _COLUMN.search(folder) or Path(folder).is_dir():
        return workspace_of(folder, protect, setup)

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


def workspace_arguments(folder: str | None, setup: str | None) -> str:
    """Return what a command that goes on with a run must repeat. The run keeps `--protect`."""
    given = {"--workspace": folder, "--setup": setup}
    return "".join(f" {name} {shlex.quote(value)}" for name, value in given.items() if value)
