"""Runs and memories in one SQLite file."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from threading import Lock, Timer
from typing import Any
from urllib.parse import quote

from ..core.journal.store import Signals
from ..core.values.errors import ConfigError, StoreError
from .backfill import index_batch
from .database import FORMAT, Connection, Database, EventRow, Pair, check_format
from .encoding import checksum
from .pool import Pool
from .schema import version_3
from .sql import SQLStore

APPLICATION_ID = int.from_bytes(b"LOOP")
_LOG_BYTES = 2 << 20  # of write-ahead log, between checkpoints
_COMMITS_A_LOOK = 8  # at the size of the log
_TRUNCATION_DELAY = 1.0  # seconds from emptying entries to truncating the log, and between tries
_TRIES_AT_CLOSE = 3
_RENEWAL_GAP = 0.01  # as a share of the lease
_VERSION_1 = (
    """CREATE TABLE loopwright_runs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, flow TEXT NOT NULL,
        status TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL,
        epoch INTEGER NOT NULL, owner TEXT, expires REAL)""",
    """CREATE TABLE loopwright_entries (
        position INTEGER PRIMARY KEY, run INTEGER NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL,
        UNIQUE (run, key))""",
    "CREATE INDEX loopwright_entries_in_order ON loopwright_entries (run)",
    """CREATE TABLE loopwright_memories (
        id TEXT PRIMARY KEY, revision INTEGER NOT NULL, body TEXT NOT NULL)""",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
# The two renamed columns make a process of the first release fail when it next claims a run or
# reads a memory, even on a connection that it opened before. No statement rewrites a table.
_VERSION_2 = (
    "ALTER TABLE loopwright_runs RENAME epoch TO claims",
    "ALTER TABLE loopwright_runs ADD tags TEXT NOT NULL DEFAULT '{{}}'",
    "ALTER TABLE loopwright_runs ADD sent INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE loopwright_runs ADD taken INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE loopwright_runs ADD pings INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE loopwright_entries ADD checksum INTEGER",
    "ALTER TABLE loopwright_memories RENAME body TO whole",
    "ALTER TABLE loopwright_memories ADD generation TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE loopwright_memories ADD logged INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE loopwright_memories ADD copied INTEGER NOT NULL DEFAULT 1",
    """CREATE TABLE loopwright_tags (
        digest TEXT, run INTEGER, PRIMARY KEY (digest, run)) WITHOUT ROWID""",
    """CREATE TABLE loopwright_inbox (
        run INTEGER, position INTEGER, token TEXT NOT NULL, body TEXT NOT NULL,
        checksum INTEGER NOT NULL, PRIMARY KEY (run, position))""",
    """CREATE TABLE loopwright_log (
        memory TEXT, position INTEGER, body TEXT NOT NULL, checksum INTEGER NOT NULL,
        PRIMARY KEY (memory, position))""",
    """CREATE TABLE loopwright_turns (
        memory TEXT PRIMARY KEY, owner TEXT NOT NULL, expires REAL NOT NULL) WITHOUT ROWID""",
)
_VERSION_3 = version_3(integer="INTEGER", real="REAL", small_rows="WITHOUT ROWID", any_length="")
_MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3)
_INSERT = "INSERT INTO loopwright_entries (run, key, body, checksum)"
_OR_REPLACE = (
    "ON CONFLICT (run, key) DO UPDATE SET body = excluded.body, checksum = excluded.checksum"
)
_APPEND = f"{_INSERT} VALUES (?, ?, ?, ?) {_OR_REPLACE}"
_ADD_EVENTS = (
    "INSERT INTO loopwright_events (run, position, body, checksum, created) "
    "VALUES (?, ?, ?, ?, {now}) ON CONFLICT DO NOTHING"
)
_APPEND_IF_USUAL = (
    f"{_INSERT} SELECT number, ?, ?, ? FROM loopwright_runs WHERE number = ? AND owner = ? "
    "AND status <> 'aborted' AND sent = ? AND pings = ? AND abs(expires - {now} - ?) <= ? "
    + _OR_REPLACE
)
_FAULTS = {
    sqlite3.SQLITE_BUSY: "is locked by another program. End its transaction, or raise timeout=",
    sqlite3.SQLITE_FULL: "cannot grow, because the disk is full. Free some space and resume",
    sqlite3.SQLITE_READONLY: "is read-only. Allow this user to write to it and to its folder",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. It must be a file that this user may read and "
    "write, in a folder that this user may write to",
    sqlite3.SQLITE_IOERR: "could not be read or written. Check the disk, its free space and quota",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore a backup, or try the sqlite3 command's .recover",
    sqlite3.SQLITE_NOTADB: "is not a loopwright store, or is damaged. Check the path",
    sqlite3.SQLITE_TOOBIG: "cannot hold so large a value. Keep it elsewhere and pass a reference",
}

# Closing any descriptor of a file drops all of this process's locks on it, SQLite's included.
_creating = Lock()


class SQLiteStore(SQLStore):
    """A store in one file, which any number of processes on one machine can share.

    The file is created on first use, readable by its owner only, unless `create` is false.
    `timeout` is how many seconds a call waits for a locked file. `lease` is for how many seconds
    a silent owner keeps its run.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        timeout: float = 30,
        lease: float = 15,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", ":memory:"):
            raise ConfigError("SQLiteStore needs the path of a file, such as 'runs.db'.")
        if "://" in os.fspath(path):  # not shown: a URL can hold a password
            raise ConfigError("SQLiteStore takes a path. For a URL, use open_store(url).")
        self.path = Path(path).expanduser().absolute()
        file = _File(self.path, create)
        super().__init__(file, 1, timeout, lease)
        file.pool = self._pool


class _Connection(Connection):
    same_key = "key = ?"

    def __init__(self, path: Path, pool: Pool) -> None:
        # Since Python 3.14, `as_uri` imports an HTTP client, which a fork could cut short.
        self._uri = f"file:{quote(os.fsencode(path), safe='')}?mode=rw"
        self._log = f"{os.path.realpath(path)}-wal"
        self._native = _open(self._uri)
        self._commits = 0
        self._second: sqlite3.Connection | None = None  # for checkpoints
        self._pool = pool
        self._truncation: Timer | None = None  # while the log may hold emptied text

    def execute(self, sql: str, values: Sequence[object] = ()) -> Any:
        return self._native.execute(_translate(sql), values)

    def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        self._native.executemany(_translate(sql), rows)

    def begin(self) -> None:
        self._native.execute("BEGIN IMMEDIATE")

    def rollback(self) -> None:
        self._native.rollback()

    def after_commit(self) -> None:
        """Checkpoint a long write-ahead log, while no other connection can write.

        SQLite's own checkpoints run without the write lock. Before 3.51.3, one that starts just
        as another process resets the log can skip that process's pages, and corrupt the file.
        Only a writer resets the log, so this connection holds the write lock meanwhile. A
        connection cannot checkpoint inside its own transaction, so a second one does it.
        """
        self._commits += 1
        if self._commits % _COMMITS_A_LOOK != 1:
            return
        with suppress(OSError, sqlite3.Error):  # the next look tries again
            if os.path.getsize(self._log) > _LOG_BYTES:
                self._checkpoint()

    def _checkpoint(self) -> None:
        self.begin()
        try:
            # It stays open, because reading the schema costs as much as the checkpoint.
            self._second = self._second or _open(self._uri)
            self._second.execute("PRAGMA synchronous = FULL")
            self._second.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            self.rollback()

    def drop_old_copies(self) -> None:
        def truncate(db: Connection) -> None:
            if db is self and self._truncation:  # one that has closed has tried then
                self._truncation.cancel()
                self._truncation = None
                if not self._truncate_log():
                    self.drop_old_copies()

        # The job of a timer that has rung may have been given up, if the file stayed locked.
        if self._truncation is None or not self._truncation.is_alive():
            submit = partial(self._pool.submit, truncate, transaction=False)
            self._truncation = Timer(_TRUNCATION_DELAY, submit)
            self._truncation.daemon = True
            self._truncation.start()

    def _truncate_log(self) -> bool:
        """Cut the log down to one harmless page, and say whether that worked. It awaits no reader.

        A TRUNCATE checkpoint that cannot get the write lock goes on without it, into the race of
        `after_commit`. But the first write after a whole checkpoint starts the log afresh, unless
        someone is reading it, and cuts it to the limit.
        """
        with suppress(OSError, sqlite3.Error):
            self._checkpoint()
            self.execute("PRAGMA journal_size_limit = 0")
            try:
                self.execute(f"PRAGMA application_id = {APPLICATION_ID}")  # as it was
            finally:
                self.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
            page_size: int = self.execute("PRAGMA page_size").fetchall()[0][0]
            return os.path.getsize(self._log) < 2 * page_size
        return False

    def switch_to_copy(self) -> None:
        """Go on with a private copy of the file, which disappears when the connection closes."""
        with closing(self._native) as original:
            self._native = _open("")
            original.backup(self._native)

    def close(self) -> None:
        with closing(self._native):
            if self._truncation is not None:  # another process may keep the log in being
                self._truncation.cancel()
                any(self._truncate_log() for _ in range(_TRIES_AT_CLOSE))
            if self._second is not None:
                self._second.close()


def _open(uri: str) -> sqlite3.Connection:
    # A short wait for locks, which the pool repeats, keeps cancellation and reads prompt.
    return sqlite3.connect(uri, uri=True, timeout=0.1, isolation_level=None)


@cache
def _translate(sql: str) -> str:
    return sql.format(now="((julianday('now') - 2440587.5) * 86400)", lock="")


class _File(Database):
    groups_writes = True
    appends_in_transaction = True
    fork_patience = None  # a connection that crosses a fork can corrupt the file
    same_key = _Connection.same_key
    pool: Pool  # that connects to it

    def __init__(self, path: Path, create: bool) -> None:
        self.name = str(path)
        self.identity = str(path.resolve())
        self._path = path
        self._create = create

    def connect(self) -> Connection:
        with _creating:
            if self._create:
                with suppress(FileExistsError):  # SQLite gives -wal and -shm the same mode
                    flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
                    os.close(os.open(os.path.realpath(self._path), flags, 0o600))
            elif not self._path.exists():
                raise StoreError(f"There is no store at {self.name}. Check the path.")
        db = _Connection(self._path, self.pool)
        try:
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA wal_autocheckpoint = 0")  # see after_commit
            db.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
            db.execute("PRAGMA secure_delete = ON")  # a deleted conversation leaves the file
            version = self._version(db)
            try:
                db.execute("PRAGMA journal_mode = WAL")  # a copy made by VACUUM INTO is not in WAL
            except sqlite3.OperationalError:
                if not version:
                    raise
            if version < FORMAT:
                self._upgrade(db, version)
        except BaseException:
            db.close()
            raise
        return db

    def _upgrade(self, db: _Connection, version: int) -> None:
        try:
            self._migrate(db)
        except sqlite3.OperationalError as error:
            if not version or _code(error) != sqlite3.SQLITE_READONLY:
                raise
            db.rollback()
            db.switch_to_copy()  # so that an old backup can still be read
            self._migrate(db)
            while index_batch(db, self):
                pass
            db.execute("PRAGMA query_only = ON")

    def _migrate(self, db: Connection) -> None:
        db.begin()
        for statements in _MIGRATIONS[self._version(db) :]:  # another process may have been first
            for statement in statements:
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {FORMAT}")
        db.execute("COMMIT")

    def _version(self, db: Connection) -> int:
        """Return a store's format, or 0 for a new file. Refuse anything else before changing it."""
        [(application, version, tables)] = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchall()
        if application == APPLICATION_ID:
            return check_format(self.name, version)
        # SQLite takes any file of one byte for an empty database.
        if application or version or tables or not self._create or self._path.stat().st_size == 1:
            raise StoreError(f"{self.name} is not a loopwright store. Check the path.")
        return 0

    def append(
        self,
        db: Connection,
        fence: tuple[int, str],
        lease: float,
        entries: Mapping[str, str],
        events: Sequence[EventRow],
    ) -> tuple[str, int, int] | None:
        sql = (
            "SELECT status, sent, pings, abs(expires - {now} - ?) "
            "FROM loopwright_runs WHERE number = ? AND owner = ?"
        )
        if not (rows := db.execute(sql, (lease, *fence)).fetchall()):
            return None
        status, sent, pings, since_renewal = rows[0]
        # A renewal writes one more page, so appends in quick succession share one.
        spent = events[-1].spent if events else None
        if spent or not entries or since_renewal is None or since_renewal > lease * _RENEWAL_GAP:
            db.execute(
                "UPDATE loopwright_runs SET updated = {now}, expires = {now} + ?, "
                "spent = coalesce(?, spent) WHERE number = ?",
                (lease, spent, fence[0]),
            )
        for row in events:
            db.execute(_ADD_EVENTS, (fence[0], row.position, row.body, row.checksum))
        checked = [(fence[0], key, body, checksum(key, body)) for key, body in entries.items()]
        db.execute_many(_APPEND, checked)
        return status, sent, pings

    def append_if_usual(
        self, db: Connection, fence: tuple[int, str], lease: float, entry: Pair, known: Signals
    ) -> bool:
        values = (*entry, checksum(*entry), *fence, *known, lease, lease * _RENEWAL_GAP)
        return bool(db.execute(_APPEND_IF_USUAL, values).rowcount)

    def is_locked(self, error: Exception) -> bool:
        return _code(error) == sqlite3.SQLITE_BUSY

    def is_transient(self, error: Exception) -> bool:
        return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)

    def explain(self, error: Exception) -> str:
        if isinstance(error, OSError):
            return (
                f"The store {self.name} cannot be created ({error.strerror}). Its folder must "
                "exist, have room, and allow this user to write."
            )
        if "decode to UTF-8" in str(error):  # the driver's message goes on to quote the text
            return f"The store {self.name} {_FAULTS[sqlite3.SQLITE_CORRUPT]}."
        fault = _FAULTS.get(_code(error), "failed")
        return f"The store {self.name} {fault}. ({type(error).__name__}: {error})"


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
