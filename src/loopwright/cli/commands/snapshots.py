"""`loopwright snapshots`."""

from __future__ import annotations

from datetime import datetime
from pathlib import Path

import click

from ...observe.formatting import one_line
from ..exits import CommandError, echo_stderr
from ..streams import print_result


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--restore", metavar="ID", help="Make the folder hold this snapshot.")
@click.option(
    "--to",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    metavar="NEW_FOLDER",
    help="Restore it there, and leave the folder as it is.",
)
@click.option("--clear", is_flag=True, help="Delete all the folder's snapshots.")
def snapshots(folder: Path, restore: str | None, to: Path | None, clear: bool) -> None:
    """List the saved versions of a workspace, or bring one back.

    Whatever a rollback has displaced in the last 14 days is among them, and so is what a restore
    replaces.
    """
    from ...core.values.changes import some_of
    from ...core.workspace.recovery import Recovery

    if (to and not restore) or (clear and restore):
        raise CommandError("Give --restore ID, with or without --to, or else --clear.")
    recovery = Recovery(folder)
    if clear:
        recovery.clear()
    elif restore and to:
        recovery.export(restore, to)
    elif restore:
        echo_stderr(f"The files that it replaced are saved as {recovery.restore(restore)}.")
    else:
        for line, paths in recovery.listing():
            at = datetime.fromtimestamp(line.at).strftime("%Y-%m-%d %H:%M:%S")
            changed = f": {one_line(some_of(paths, 5), 200)}" if paths else ""
            print_result(f"{line.snapshot.label}  {at}  {line.why}{changed}")
