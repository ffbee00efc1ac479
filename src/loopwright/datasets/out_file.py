"""A file of results, which holds each row once however the program ends, and in order if it can.

While rows run, the file is only appended to, a whole line in one write. So a crash can leave at
most a piece of a line at its end. Every other change is made in a new file, which replaces the old
one in one step: choosing the lines that stay before rows run, and sorting them afterwards.

    with OutFile(path) as out:
        with out.rewriting(inputs, fields):
            out.write(line, place)  # what takes the place of the old contents
        out.write(line, place)  # what is added, in any order
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO, Self, TextIO

from ..core.values.errors import ConfigError
from .cases import temporary_database
from .files import NOT_TEXT
from .formats import Delimited, Format, JsonLines, Line, delimiter_for


class OutFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.delimiter = delimiter_for(Path(path).suffix)
        self._path = Path(path).resolve()
        if Path(path).suffix.lower() in NOT_TEXT:
            raise ConfigError(
                f"Results cannot be written to {self.name}. Name a .csv file, which a spreadsheet "
                "opens, or a .tsv or .jsonl file."
            )
        if not self._path.parent.is_dir():
            raise ConfigError(f"There is no folder {Path(path).parent} for {self.name}.")
        if Path(path).exists() and not Path(path).is_file():
            raise ConfigError(f"{self.name} is not a file. Name one, such as out.jsonl or out.csv.")
        self._files = ExitStack()
        self._format: Format = JsonLines()
        self._size = 0
        self._last_place = 0.0
        self._is_sorted = True
        self._is_rewritten = False

    def __enter__(self) -> Self:
        self._file = self._open(self._path)
        # Where each line is, so that sorting parses none and holds none in memory.
        schema = "CREATE TABLE lines (place REAL, start INTEGER, size INTEGER);"
        self._index = self._files.enter_context(closing(temporary_database(schema)))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._files:
            # After an error such as a full disk, the next run sorts the file.
            if self._is_rewritten and not self._is_sorted and not isinstance(error, Exception):
                self._sort()

    def open_text(self) -> TextIO:
        return self._path.open(encoding="utf-8-sig", errors="replace", newline="")

    @contextmanager
    def rewriting(self, inputs: Sequence[str], fields: Sequence[str]) -> Iterator[None]:
        """What the block writes takes the place of the file's contents, unless the block fails.

        A table has the columns `key`, `inputs` and `fields`.
        """
        if self.delimiter is not None:
            self._format = Delimited(self.delimiter, inputs, fields)
        with self._replacing():
            yield
        self._is_rewritten = True

    def write(self, line: Line, place: float) -> None:
        """Add a line. At the end the lines are sorted by `place`, and then by when they came."""
        start = self._size
        self._append(self._format.write(line))
        if self._is_rewritten:
            self._file.flush()
        self._index.execute(
            "INSERT INTO lines VALUES (?, ?, ?)", (place, start, self._size - start)
        )
        self._is_sorted &= place >= self._last_place
        self._last_place = place

    def _sort(self) -> None:
        query = "SELECT start, size FROM lines ORDER BY place, start"
        with self._replacing(), self._path.open("rb") as unsorted:
            for start, size in self._index.execute(query):
                unsorted.seek(start)
                self._file.write(unsorted.read(size))

    @contextmanager
    def _replacing(self) -> Iterator[None]:
        old = self._file
        draft = self._path.with_name(f".{self._path.name}.new")
        draft.unlink(missing_ok=True)
        self._file = self._open(draft)
        self._size = 0
        try:
            draft.chmod(self._path.stat().st_mode)
            self._append(self._format.start)
            yield
            self._file.flush()
            os.fsync(self._file.fileno())
        except BaseException:
            self._file.close()
            draft.unlink()
            raise
        if sys.platform == "win32":  # where an open file cannot be renamed
            old.close()
            self._file.close()
            draft.replace(self._path)
            self._file = self._open(self._path)
        else:
            draft.replace(self._path)

    def _open(self, path: Path) -> BinaryIO:
        """Open a file to append to, and lock it against another batch."""
        file = self._files.enter_context(path.open("ab"))
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_taken = not os.path.samestat(os.fstat(file.fileno()), path.stat())
            except OSError as error:  # some network file systems have no locks
                is_taken = isinstance(error, BlockingIOError)
            if is_taken:
                self._files.close()
                raise ConfigError(
                    f"Another batch is writing to {self.name}. Wait for it, or name another file."
                )
        return file

    def _append(self, text: str) -> None:
        self._size += self._file.write(text.encode("utf-8", "backslashreplace"))
