"""What `batch`, `eval` and `tune` share: their options, and running rows under a progress bar."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from ..datasets.cases import Column
from ..datasets.files import read_rows
from ..datasets.runner import Runner
from .bar import progress_bar
from .exits import FAILURE, CommandError, cancelled_by_signals, echo_stderr, exit_process
from .message import cell_as_message
from .options import (
    check_store_folder,
    opened_store,
    quiet_option,
    spending_options,
    store_option,
    with_options,
)
from .outcome import refuse_question
from .workspace import workspace_of_rows, workspace_options

T = TypeVar("T")
Work = tuple[Runner, Coroutine[Any, Any, T]]

OLD_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
rows_options = with_options(
    click.option(
        "--message",
        metavar="COLUMN",
        callback=lambda _context, _option, column: dict if column == "*" else column,
        help="Or '*' for the whole row. By default the row, or its only column.",
    ),
    click.option("--key", metavar="COLUMN", help="Tells rows apart. By default they are numbered."),
    click.option("--encoding", metavar="NAME", help="Of the rows, if not Unicode."),
    click.option("--delimiter", metavar="CHARACTER", help="Of the rows, if that is ambiguous."),
    click.option("--header", type=click.IntRange(1), metavar="LINE", help="Likewise."),
    click.option("--no-header", is_flag=True, help="The first line is a row."),
    click.option("--quotes/--no-quotes", default=None, help="Whether they enclose cells."),
    click.option("--sheet", metavar="NAME", help="Of a workbook that has several."),
    click.option(
        "--concurrency", type=click.IntRange(1), default=16, metavar="N", help="Rows at once (16)."
    ),
    store_option(required=False),
    workspace_options,
    spending_options,
    quiet_option,
)


@dataclass(frozen=True)
class RowsJob:
    """One `batch`, `eval` or `tune`, with the options that they all take."""

    spending: dict[str, Any]
    message: Column
    key: str | None
    encoding: str | None
    delimiter: str | None
    header: int | None
    no_header: bool
    quotes: bool | None
    sheet: str | None
    concurrency: int
    store: str | None
    quiet: bool
    workspace: str | None
    protect: tuple[str, ...]
    setup: str | None
    signals: list[int] = field(default_factory=list)  # that interrupted it
    _threads: set[threading.Thread] = field(default_factory=lambda: set(threading.enumerate()))

    def rows(self, path: Path) -> Iterable[dict[str, Any]]:
        delimiter = "\t" if self.delimiter == "\\t" else self.delimiter
        if self.no_header and self.header:
            raise CommandError("Give --header or --no-header, not both.")
        return read_rows(
            path,
            encoding=self.encoding,
            delimiter=delimiter,
            header=False if self.no_header else self.header,
            quotes=self.quotes,
            sheet=self.sheet,
        )

    def execute(
        self, start: Callable[[dict[str, Any]], Work[T]], noun: str, knows_total: bool = True
    ) -> T | None:
        """Run what `start` makes of the call's options. After a signal, return nothing."""
        check_store_folder(self.store)
        with file_errors():
            return asyncio.run(self._execute(start, noun, knows_total))

    def exit(self, code: int) -> NoReturn:
        exit_process(128 + self.signals[0] if self.signals else code, self._threads, self.signals)

    def exit_interrupted(self) -> NoReturn:
        is_kept = self.store or self.spending["cache"]
        hint = "The same command goes on." if is_kept else "--store or --cache would keep the work."
        echo_stderr(f"Interrupted. {hint}")
        self.exit(FAILURE)

    async def _execute(
        self, start: Callable[[dict[str, Any]], Work[T]], noun: str, knows_total: bool
    ) -> T | None:
        async with opened_store(self.store) as store:
            human = refuse_question if store is None else None
            workspace = workspace_of_rows(self.workspace, self.protect, self.setup)
            options = {"store": store, "human": human, "workspace": workspace}
            runner, work = start(self.spending | options)
            runner.convert = cell_as_message
            try:
                with (
                    cancelled_by_signals(self.signals),
                    progress_bar(runner, noun, self.quiet, knows_total),
                ):
                    return await work
            except asyncio.CancelledError:
                if not self.signals:
                    raise
                return None


@contextmanager
def file_errors() -> Iterator[None]:
    """End the command with one line if a file cannot be read or written."""
    try:
        yield
    except OSError as error:
        raise CommandError(f"{error.filename or 'A file'}: {error.strerror}.", FAILURE) from None


def check_files(read: Mapping[str, Path | None], written: Mapping[str, Path | None]) -> None:
    """Refuse a file that cannot be written, or that would replace another, before any row runs.

    Each is given by its option. An evaluation may be saved over its own baseline.
    """
    taken = {option: path.resolve() for option, path in read.items() if path is not None}
    for option, path in written.items():
        if path is None:
            continue
        if not path.parent.is_dir():
            raise CommandError(f"There is no folder {path.parent} for {option}.")
        for other, other_path in taken.items():
            if path.resolve() == other_path and (option, other) != ("--save", "--baseline"):
                raise CommandError(f"{option} would replace the file of {other}. Name another.")
        taken[option] = path.resolve()


def names_for(targets: Sequence[str]) -> list[str]:
    """Name each flow as the command does, with its file only where two would be alike."""
    names = [target.rpartition(":")[2] for target in targets]
    pairs = zip(names, targets, strict=True)
    return [name if names.count(name) == 1 else target for name, target in pairs]
