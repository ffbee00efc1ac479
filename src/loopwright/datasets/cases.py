"""A dataset's rows, checked before any is run, and held on disk so that memory stays flat."""

from __future__ import annotations

import pickle
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from inspect import isawaitable
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import anyio.lowlevel

from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.snapshot import SCALARS, fingerprint
from ..core.values.text import shorten, to_plain, to_text
from ..core.workspace.settings import Workspace
from .columns import TableRow, find_column
from .files import RowFile
from .workspaces import RowWorkspaces, settings_of

if TYPE_CHECKING:
    from sqlite3 import Connection

InputRow = Mapping[str, Any]
Rows = Iterable[InputRow] | AsyncIterable[InputRow]
Column = str | Callable[[Any], Any] | None

_SCHEMA = """
CREATE TABLE cases (
    number INTEGER PRIMARY KEY, name TEXT UNIQUE, content TEXT, copy INTEGER, digest TEXT UNIQUE,
    body BLOB, done INTEGER DEFAULT 0
);
CREATE INDEX copies ON cases (content, copy) WHERE copy > 0;
"""


class Case(NamedTuple):
    """One row. Its `digest` covers its key, message and files, but not its place in the dataset."""

    number: int
    key: Any
    digest: str
    row: InputRow
    message: Any
    problem: Exception | None  # why it has no message, or no workspace
    workspace: Workspace | None = None


class UnknownColumn(ConfigError):
    """A row lacks the column that was named."""


def temporary_database(schema: str) -> Connection:
    """Return a database that holds little in memory, and is deleted even after a kill."""
    import sqlite3

    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA temp_store = FILE; PRAGMA cache_size = -1000; {schema}")
    return database


class Cases:
    """The rows, numbered from 1. `columns` has the names of all their columns, in order."""

    def __init__(self, message: Column, key: Column, workspaces: RowWorkspaces) -> None:
        for name, value in (("message", message), ("key", key)):
            if not (value is None or isinstance(value, str) or callable(value)):
                raise ConfigError(f"{name} must be a column's name or a function of the row.")
        self._message = message
        self.key = key
        self.workspaces = workspaces
        self._database = temporary_database(_SCHEMA)
        self._objects: dict[int, tuple[Any, InputRow]] = {}  # rows that a copy could not stand for
        self._problem_of_all: Exception | None = None  # the first, while no row has a message
        self.count = 0
        self.columns: dict[Any, None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    async def load(self, rows: Rows) -> None:
        """Take in every row. Raises `ConfigError` for a repeated key or an unknown column."""
        if isinstance(rows, str | bytes | PathLike | Mapping) or not isinstance(
            rows, Iterable | AsyncIterable
        ):
            raise ConfigError(
                f"rows must be an iterable of mappings, not a {type(rows).__name__}. "
                'For a file, pass read_rows("cases.csv").'
            )
        if isinstance(rows, RowFile):
            named = [each for each in (self._message, self.key) if isinstance(each, str)]
            rows = rows.with_columns(*named)
        if isinstance(rows, AsyncIterable):
            async for row in rows:
                await self._take(row)
        else:
            for row in rows:
                await self._take(row)
        if isinstance(problem := self._problem_of_all, UnknownColumn):
            raise ConfigError(f"No row has a message. {problem}")
        if isinstance(problem, KeyError):
            raise ConfigError(
                f"No row has a message: the message function asks for the column {problem}."
            ) from problem

    def pending(self) -> Iterator[int]:
        """Yield the numbers of the rows that are not marked done."""
        query = "SELECT number FROM cases WHERE number > ? AND NOT done ORDER BY number LIMIT 500"
        number = 0
        while page := self._database.execute(query, (number,)).fetchall():
            for (number,) in page:
                yield number

    async def case(self, number: int) -> Case:
        """Return a row with its message. Plain values are fresh copies each time."""
        query = "SELECT digest, body FROM cases WHERE number = ?"
        digest, body = self._database.execute(query, (number,)).fetchone()
        key, row, *kept = self._objects[number] if body is None else pickle.loads(body)
        message, problem = (kept[0], None) if kept else await self._message_of(row)
        if not self.workspaces.is_in_use:
            return Case(number, key, digest, row, message, problem)
        workspace, lack = await self._workspace_of(row)
        return Case(number, key, digest, row, message, problem or lack, workspace)

    def row(self, number: int) -> tuple[Any, InputRow]:
        """Return a row's key and the row, which no step has seen if it is plain data."""
        query = "SELECT body FROM cases WHERE number = ?"
        (body,) = self._database.execute(query, (number,)).fetchone()
        key, row, *_ = self._objects[number] if body is None else pickle.loads(body)
        return key, row

    def number_with_digest(self, digest: str) -> int | None:
        found = self._database.execute("SELECT number FROM cases WHERE digest = ?", (digest,))
        return next((int(number) for (number,) in found), None)

    def number_with_key(self, key: Any) -> int | None:
        found = self._database.execute("SELECT number FROM cases WHERE name = ?", (_name(key),))
        return next((int(number) for (number,) in found), None)

    def mark_done(self, number: int) -> bool:
        """Leave a row out of `pending`, and say whether it was in there."""
        query = "UPDATE cases SET done = 1 WHERE number = ? AND NOT done"
        return self._database.execute(query, (number,)).rowcount > 0

    def has_under_another_key(self, key: Any, digest: str) -> bool:
        """Say whether this is the digest of some row's message, under this key or under none."""
        return any(
            _digest(label, content) == digest
            for (content,) in self._database.execute("SELECT content FROM cases")
            for label in (_name(key), 1)
        )

    @property
    def is_keyed(self) -> bool:
        return self.key is not None

    async def _take(self, row: Any) -> None:
        self.count += 1
        if not isinstance(row, Mapping):
            raise ConfigError(
                f"Row {self.count} is a {type(row).__name__}, but rows must be mappings, such "
                'as {"question": "Why?"}. For a data frame, pass frame.to_dict("records").'
            )
        self.columns.update(dict.fromkeys(row))
        key = await self._key_of(row)
        message, problem = await self._message_of(row)
        content = fingerprint(message)
        if self.workspaces.is_in_use:
            workspace, _ = await self._workspace_of(row)
            content = fingerprint([content, workspace and settings_of(workspace)])
        self._add(key, row, message, content, problem)
        if self.count == 1 or problem is None:
            self._problem_of_all = problem
        if self.count % 100 == 0:
            await anyio.lowlevel.checkpoint()

    async def _workspace_of(self, row: InputRow) -> tuple[Workspace | None, Exception | None]:
        try:
            return await self.workspaces.of(row), None
        except Exception as error:
            if not self.workspaces.varies:  # one error, and not one for each row
                raise
            return None, error

    def _add(
        self, key: Any, row: InputRow, message: Any, content: str, problem: Exception | None
    ) -> None:
        execute = self._database.execute
        name = _name(key)
        copy = 0
        if not self.is_keyed:  # its number would change with the order, so equal rows are counted
            query = "SELECT max(copy) FROM cases WHERE content = ? AND copy > 0"
            copy = (execute(query, (content,)).fetchone()[0] or 0) + 1
        body = None
        if _is_plain(row):
            kept = [message] if problem is None and _is_plain(message) else []
            body = pickle.dumps((key, row, *kept))
        else:
            self._objects[self.count] = key, row
        digest = _digest(copy or name, content)
        values = (self.count, name, content, copy, digest, body)
        if not execute("INSERT OR IGNORE INTO cases VALUES (?, ?, ?, ?, ?, ?, 0)", values).rowcount:
            raise ConfigError(
                f"Rows {self.number_with_key(key)} and {self.count} have the same key, "
                f"{shorten(repr(key), 80)}. Give each row a key of its own, or name no key to have "
                "the rows numbered."
            )

    async def _key_of(self, row: InputRow) -> Any:
        if self.key is None:
            return self.count
        try:
            key = to_plain(await _pick(row, self.key))
        except (UnknownColumn, KeyError) as error:
            cause = error if isinstance(error, UnknownColumn) else f"There is no column {error}."
            raise ConfigError(f"Row {self.count} has no key. {cause}") from None
        if _is_blank(key):
            raise ConfigError(f"Row {self.count} has an empty key. Give every row a key.")
        return key.strip() if isinstance(key, str) else key

    async def _message_of(self, row: InputRow) -> tuple[Any, Exception | None]:
        if self._message is None and len(row) != 1:
            return dict(row), None
        try:
            column = next(iter(row)) if self._message is None else self._message
            message = await _pick(row, column)
        except Exception as error:
            return None, error
        if not callable(column) and _is_blank(message):
            return None, ConfigError(f"The row's {column!r} is empty.")
        return dict(message) if isinstance(message, TableRow) else message, None


def cell(row: InputRow, column: str) -> Any:
    """Return a row's value, or raise `UnknownColumn` with the names that it has."""
    if (own := find_column(row, column)) is None:
        names = list(map(str, row))
        raise UnknownColumn(
            f"There is no column {column!r}.{checks.nearest(column, names)} "
            f"The columns are {shorten(', '.join(map(repr, names)), 500)}."
        )
    return row[own]


async def _pick(row: InputRow, column: str | Callable[[Any], Any]) -> Any:
    value = column(row) if callable(column) else cell(row, column)
    return await value if type(value) is not str and isawaitable(value) else value


def _digest(label: str | int, content: str) -> str:
    return fingerprint([label, content])[:24]


def _name(key: Any) -> str:
    """Keys that read alike in a table, such as 7 and "7", are one key."""
    return ascii(to_text(key))


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (dict, TableRow):
        value = [*value, *value.values()]
    if type(value) in (list, tuple):
        if SCALARS.issuperset(map(type, value)):  # as in any row of a table
            return True
        return depth < 20 and all(_is_plain(item, depth + 1) for item in value)
    return type(value) in SCALARS
