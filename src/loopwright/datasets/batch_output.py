"""A batch's `out`: which of its earlier lines stay, and when it belongs to another batch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio.lowlevel

from ..core.values.errors import ConfigError
from ..core.values.result import Result
from ..core.values.usage import Usage
from ..observe.formatting import format_count
from .cases import Case, Cases
from .formats import InputColumns, Line
from .lines import COLUMNS, FIELDS, earlier_columns, earlier_lines, outcome_of, usage_in
from .out_file import OutFile
from .versions import row_name, run_id_of

IfChanged = Literal["refuse", "redo", "keep"]

_SAMPLED_LINES = 3  # each costs a pass over the rows
_REDO = 'if_changed="redo" (--if-changed redo)'
_KEEP = 'if_changed="keep" (--if-changed keep)'


@dataclass
class _Tally:
    """The earlier lines that hold paid work, by how they fit today's flow and rows."""

    same_row: int = 0  # today's rows have its key and its message
    replaced: int = 0  # they have its key, for another message
    other_version: int = 0
    unmatched: list[tuple[Any, str]] = field(default_factory=list)  # a few keys and digests


class BatchOutput:
    """Puts each row's outcome in the file, after the row's own columns."""

    def __init__(self, file: OutFile, cases: Cases, flow_name: str, version: str) -> None:
        self._file = file
        self._cases = cases
        self._flow_name = flow_name
        self._version = version
        self._file_columns = ("diff", "snapshot") if cases.workspaces.is_in_use else ()
        self._inputs = InputColumns(cases.columns, [*FIELDS, *self._file_columns])
        self._paused_under: dict[int, str] = {}  # the versions of kept rows that wait, by number

    def version_for(self, number: int) -> str:
        """A paused row that is kept goes on in its own run, which has its questions and effects."""
        return self._paused_under.get(number, self._version)

    def add(self, case: Case, result: Result[Any]) -> None:
        version = self.version_for(case.number)
        name = row_name(self._flow_name, case.digest)
        run_id = name if result.run_id == name else run_id_of(name, version)  # see `ADOPTED_BY`
        files = {each: getattr(result.changes, each, None) for each in self._file_columns}
        self._write(case.number, files | outcome_of(result, run_id, version))

    async def keep_earlier(self, if_changed: IfChanged, skip: Callable[[str, Usage], None]) -> None:
        """Keep the lines of rows that have ended for good, and of rows that are not in `cases`.

        `skip` is told the status and usage of each row that need not run. Raises `ConfigError`,
        and leaves the file as it is, if going on would lose results or pay for them again.
        """
        columns = dict.fromkeys(
            [*self._inputs.names, *self._file_columns, *earlier_columns(self._file)]
        )
        tally = _Tally()
        place = 0  # of the latest line that is of one of today's rows
        with (
            self._file.rewriting(list(columns), COLUMNS),
            closing(earlier_lines(self._file, self._version)) as lines,
        ):
            for count, line in enumerate(lines):
                digest = self._digest_in(line)
                has_ended = line["error"] is None
                is_paused = line["status"] == "paused"
                is_stale = line["flow_version"] != self._version
                tally.other_version += is_stale and (has_ended or is_paused)
                if (number := self._cases.number_with_digest(digest)) is not None:
                    tally.same_row += has_ended
                    may_stay = not is_stale or if_changed == "keep"
                    if may_stay and has_ended and self._cases.mark_done(number):
                        self._write(number, line)
                        skip(line["status"], usage_in(line))
                    elif may_stay and is_paused and is_stale:
                        self._paused_under[number] = line["flow_version"]
                else:
                    if has_ended and len(tally.unmatched) < _SAMPLED_LINES:
                        tally.unmatched.append((line["key"], digest))
                    if (number := self._cases.number_with_key(line["key"])) is not None:
                        tally.replaced += has_ended
                    else:
                        self._file.write(line, place + 0.5)  # it stays after its neighbour
                place = number or place
                if count % 100 == 0:
                    await anyio.lowlevel.checkpoint()
            if if_changed != "redo":
                self._check_rows(tally)
            if if_changed == "refuse" and tally.other_version:
                rows = format_count(tally.other_version, "row")
                raise ConfigError(
                    f"{self._file.name} holds {rows} of another version of {self._flow_name!r}: "
                    "its code, a prompt, a setting, the tags or the context changed. To run them "
                    f"again, pass {_REDO}. To keep them and run only the rest, pass {_KEEP}. "
                    "Or name another file."
                )

    def _check_rows(self, tally: _Tally) -> None:
        """Refuse rows that are not those of the file, with a few mended."""
        if not tally.same_row and tally.unmatched:
            found = sum(self._cases.has_under_another_key(*each) for each in tally.unmatched)
            if found * 2 > len(tally.unmatched):
                raise ConfigError(
                    f"{self._file.name} has these rows under other keys, so they would all be paid "
                    "for again. To go on with that batch, give the key that it had, or none if its "
                    f"rows are numbered. To run them again, name another file or pass {_REDO}."
                )
        if tally.replaced > 1 and tally.replaced >= tally.same_row:
            cause = "have the same keys" if self._cases.is_keyed else "are numbered from 1 too"
            raise ConfigError(
                f"{self._file.name} holds the output of other rows, and {tally.replaced:,} of them "
                f"would be lost, since these rows {cause}. Name another file or, to replace them, "
                f"pass {_REDO}."
            )

    def _digest_in(self, line: Line) -> str:
        name = str(line["run_id"]).removesuffix(run_id_of("", line["flow_version"]))
        flow_name, _, digest = name.rpartition("-")
        if flow_name != self._flow_name:
            raise ConfigError(
                f"{self._file.name} holds the output of the flow {flow_name!r}, not of "
                f"{self._flow_name!r}. Name another file, or delete it."
            )
        return digest

    def _write(self, number: int, outcome: Line) -> None:
        """Write a line with the row's columns as they are today."""
        key, row = self._cases.row(number)
        front = {"key": key} | self._inputs.of(row)
        self._file.write(front | outcome | front, number)  # first in order, and last to count
