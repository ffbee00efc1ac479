"""Runs and memories in a Postgres database."""

from __future__ import annotations

import math
import os
from collections.abc import Generator, Mapping, Sequence
from functools import cache
from time import monotonic
from typing import Any

from ..core.values import checks
from ..core.values.errors import StoreError
from ..core.values.redaction import redact
from ..core.values.snapshot import fingerprint
from .database import FORMAT, Connection, Database, EventRow, check_format
from .encoding import checksum
from .postgres_url import parse_dsn
from .schema import version_3
from .sql import SQLStore

# Ids and keys are indexed by hash, because a b-tree refuses long ones.
_VERSION_1 = """
CREATE TABLE loopwright_format (version integer PRIMARY KEY);
INSERT INTO loopwright_format VALUES (1);
CREATE TABLE loopwright_runs (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL, flow text NOT NULL,
    status text NOT NULL, created float8 NOT NULL, updated float8 NOT NULL,
    epoch bigint NOT NULL, owner text, expires float8, EXCLUDE USING hash (id WITH =)
) WITH (fillfactor = 70);
CREATE INDEX loopwright_runs_by_status ON loopwright_runs (status);
CREATE TABLE loopwright_entries (
    position bigint GENERATED ALWAYS AS IDENTITY, run bigint NOT NULL, key text NOT NULL,
    body text NOT NULL, digest bytea NOT NULL, PRIMARY KEY (run, position), UNIQUE (run, digest));
CREATE TABLE loopwright_memories (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL,
    revision bigint NOT NULL, body text NOT NULL, EXCLUDE USING hash (id WITH =));
"""

# The two renamed columns make a process of the first release fail when it next claims a run or
# reads a memory, even on a connection that it opened before. No statement rewrites a table.
_VERSION_2 = """
ALTER TABLE loopwright_runs RENAME epoch TO claims;
ALTER TABLE loopwright_runs ADD tags text NOT NULL DEFAULT '{{}}',
    ADD sent bigint NOT NULL DEFAULT 0, ADD taken bigint NOT NULL DEFAULT 0,
    ADD pings bigint NOT NULL DEFAULT 0;
ALTER TABLE loopwright_entries ADD checksum bigint;
ALTER TABLE loopwright_memories RENAME body TO whole;
ALTER TABLE loopwright_memories ADD generation text NOT NULL DEFAULT '',
    ADD logged integer NOT NULL DEFAULT 0, ADD copied integer NOT NULL DEFAULT 1;
CREATE TABLE loopwright_tags (digest text, run bigint, PRIMARY KEY (digest, run));
CREATE TABLE loopwright_inbox (
    run bigint, position bigint, token text NOT NULL, body text NOT NULL,
    checksum bigint NOT NULL, PRIMARY KEY (run, position));
CREATE TABLE loopwright_log (
    memory text, position bigint, body text NOT NULL, checksum bigint NOT NULL,
    PRIMARY KEY (memory, position));
CREATE TABLE loopwright_turns (
    memory text PRIMARY KEY, owner text NOT NULL, expires float8 NOT NULL);
UPDATE loopwright_format SET version = 2;
"""
_VERSION_3 = ";".join(
    [
        *version_3(integer="bigint", real="float8", small_rows="", any_length="USING hash"),
        "UPDATE loopwright_format SET version = 3;",
    ]
)
_MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3)

# One statement: one round trip, and no lock that a frozen owner could keep from its successor.
_WRITE_ENTRIES = """
WITH held AS (
    UPDATE loopwright_runs SET updated = {now}, expires = {now} + ?, spent = coalesce(?, spent)
    WHERE number = ? AND owner = ? RETURNING number, status, sent, pings
), written AS (
    INSERT INTO loopwright_entries (run, key, body, checksum, digest)
    SELECT number, key, body, checksum, sha256(convert_to(key, 'UTF8'))
    FROM held, unnest(%b::text[], %b::text[], %b::bigint[])
        WITH ORDINALITY AS given (key, body, checksum, place)
    ORDER BY place
    ON CONFLICT (run, digest) DO UPDATE SET body = excluded.body, checksum = excluded.checksum
)"""
_WRITE_EVENTS = """, told AS (
    INSERT INTO loopwright_events (run, position, body, checksum, created)
    SELECT number, position, body, checksum, {now}
    FROM held, unnest(%b::bigint[], %b::text[], %b::bigint[]) AS given (position, body, checksum)
    ON CONFLICT DO NOTHING
)"""
_APPEND = f"{_WRITE_ENTRIES} SELECT status, sent, pings FROM held"
_APPEND_WITH_EVENTS = f"{_WRITE_ENTRIES}{_WRITE_EVENTS} SELECT status, sent, pings FROM held"

# Other transactions do hold locks between statements, so the server ends one that goes quiet.
# A short wait for locks, which the pool repeats, keeps cancellation prompt.
_BEGIN = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = '5s'; SET LOCAL lock_timeout = '100ms'
"""
_SESSION = "SET lock_timeout = '100ms'; SET default_transaction_isolation = 'read committed'"

# By default a role's own schema comes first, from the day that someone creates it. The tables may
# be older than that. Any other first schema was chosen, and is not passed over for another's store.
_SCHEMA = """
SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass('loopwright_format')
AND (
    relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
    OR current_schema() = current_user AND strpos(current_setting('search_path'), '$user') > 0
)
"""

# Without these, a server that vanishes is waited for as long as TCP cares to.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "20000",
    "fallback_application_name": "loopwright",
}
_LEAST_PATIENCE = 5.0  # seconds; a short `timeout` is meant for locks, not for a busy server
_SILENT = "the server did not answer for"
_FIXES = {
    "53100": "The server's disk is full. Free some space and resume.",
    "25006": "The database is read-only. Connect to the primary server.",
    "42501": "Grant this user the right to use the loopwright tables. To create them, or to "
    "upgrade them after a new release, open the store once as their owner.",
    "55P03": "Another program has locked it. End its transaction, or raise timeout=.",
    "42P07": "A table of that name is not loopwright's. Use another database or schema.",
    "3F000": "Create the schema that search_path names.",
}


class PostgresStore(SQLStore):
    """A store in Postgres, which any number of machines can share. Needs `loopwright[postgres]`.

    `dsn` is a URL or a `key=value` connection string. The tables are created on first use, unless
    `create` is false. Up to `connections` are open at once. `timeout` is how many seconds a call
    waits for a lock, for a lost server to return, or (5 at least) for a silent one to answer.
    `lease` is for how many seconds a silent owner keeps its run.
    """

    def __init__(
        self,
        dsn: str,
        *,
        create: bool = True,
        connections: int = 4,
        timeout: float = 30,
        lease: float = 15,
    ) -> None:
        size = checks.count("connections", connections)
        super().__init__(_Server(dsn, create, timeout), size, timeout, lease)


class _Connection(Connection):
    same_key = "digest = sha256(convert_to(?, 'UTF8'))"

    def __init__(self, parameters: dict[str, Any]) -> None:
        import psycopg

        self._native = psycopg.connect(autocommit=True, prepare_threshold=None, **parameters)
        self.patience = math.inf  # seconds for which the server may be silent in a statement
        wait = self._native.wait
        # TCP notices nothing while the server's machine is up, and a server that hangs cannot
        # enforce a statement_timeout. So the limit is in the driver's own wait.
        vars(self._native)["wait"] = lambda steps, *more, **named: wait(
            _until_silent(steps, self.patience), *more, **named
        )

    def keep_session(self) -> bool:
        """Use settings and prepared statements if the session is ours alone, and say if it is.

        A pooler such as PgBouncer may lend the session to another program after each transaction.
        It greets a client with a process id of its own making, which is how it shows.
        """
        [(pid,)] = self._native.execute(b"SELECT pg_backend_pid()").fetchall()
        if is_ours := bool(pid == self._native.info.backend_pid):
            self._native.prepare_threshold = 5
            self.execute(_SESSION)
        return is_ours

    def execute(self, sql: str, values: Sequence[object] = ()) -> Any:
        return self._native.execute(_translate(sql), values or None)

    def begin(self) -> None:
        self._native.execute(_BEGIN.encode())

    def rollback(self) -> None:
        self._native.rollback()

    def close(self) -> None:
        self._native.close()


def _until_silent(steps: Generator[Any, Any, Any], seconds: float) -> Generator[Any, Any, Any]:
    """Pass on a statement's waits for its socket, each of which ends within a tenth of a second."""
    silent_since = None
    try:
        wanted = next(steps)
        while True:
            if ready := (yield wanted):
                silent_since = None
            elif monotonic() - (silent_since := silent_since or monotonic()) > seconds:
                import psycopg

                raise psycopg.OperationalError(f"{_SILENT} {seconds:g} seconds")
            wanted = steps.send(ready)
    except StopIteration as end:
        return end.value


@cache
def _translate(sql: str) -> bytes:
    now = "date_part('epoch', statement_timestamp())"
    return sql.format(now=now, lock="FOR UPDATE").replace("?", "%s").encode()


class _Server(Database):
    groups_writes = False  # the server groups commits itself
    appends_in_transaction = False
    fork_patience = 2.0  # a child never uses an inherited socket, so a hung server can be left
    same_key = _Connection.same_key

    def __init__(self, dsn: str, create: bool, timeout: float) -> None:
        given = parse_dsn(dsn)
        # A parameter overrides its environment variable, so a default must stand back.
        defaults = {k: v for k, v in _DEFAULTS.items() if not os.environ.get(f"PG{k.upper()}")}
        self._parameters = {**defaults, **given, "client_encoding": "utf8"}
        self._create = create
        self._timeout = timeout
        self._has_answered = False
        user = f"{given['user']}@" if "user" in given else ""
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self.identity = fingerprint({k: v for k, v in given.items() if "password" not in k})

    def connect(self) -> Connection:
        db = _Connection(self._parameters)
        try:
            self._has_answered = True
            patience = db.patience = max(self._timeout, _LEAST_PATIENCE)
            if not db.keep_session():
                self.appends_in_transaction = True  # or it would wait for a lock without limit
            version = self._version(db)
            if not (version or self._create):
                raise StoreError(f"There is no loopwright store in {self.name}. Check the URL.")
            if version < FORMAT:
                db.patience = math.inf  # indexing a large store takes as long as it takes
                self._migrate(db)
                db.patience = patience
        except BaseException:
            db.close()
            raise
        return db

    def _migrate(self, db: Connection) -> None:
        db.begin()
        db.execute("SELECT pg_advisory_xact_lock(?)", (int.from_bytes(b"LOOP"),))
        for (schema,) in db.execute(_SCHEMA).fetchall():  # new tables go beside the old
            db.execute("SELECT set_config('search_path', ?, true)", (schema,))
        if missing := _MIGRATIONS[self._version(db) :]:  # another process may have been first
            db.execute("".join(missing))
        db.execute("COMMIT")

    def _version(self, db: Connection) -> int:
        """Return the format of the tables, or 0 if there are none."""
        if not db.execute(_SCHEMA).fetchall():
            return 0
        [(version,)] = db.execute("SELECT max(version) FROM loopwright_format").fetchall()
        return check_format(self.name, version)

    def append(
        self,
        db: Connection,
        fence: tuple[int, str],
        lease: float,
        entries: Mapping[str, str],
        events: Sequence[EventRow],
    ) -> tuple[str, int, int] | None:
        checksums = [checksum(key, body) for key, body in entries.items()]
        spent = events[-1].spent if events else None
        values = [lease, spent, *fence, list(entries), list(entries.values()), checksums]
        if events:
            values.append([row.position for row in events])
            values.append([row.body for row in events])
            values.append([row.checksum for row in events])
        rows = db.execute(_APPEND_WITH_EVENTS if events else _APPEND, values).fetchall()
        return next(iter(rows), None)

    def is_locked(self, error: Exception) -> bool:
        return getattr(error, "sqlstate", None) == "55P03"

    def is_transient(self, error: Exception) -> bool:
        import psycopg

        # A server that has never answered is more likely mistyped than restarting.
        if not (self._has_answered and isinstance(error, psycopg.Error)):
            return False
        if error.sqlstate is None:
            return isinstance(error, psycopg.OperationalError)
        return error.sqlstate.startswith(("08", "40", "57P", "55P03", "53300", "25P03"))

    def explain(self, error: Exception) -> str:
        import psycopg

        state = getattr(error, "sqlstate", None)
        fix = _FIXES.get(state or "", "")
        if state is None and isinstance(error, psycopg.OperationalError):
            fix = "Check that the server is running, and the address, user and password."
        if _SILENT in str(error):
            fix = "Check the server. If it is only slow, raise timeout=."
        if "unsupported startup parameter" in str(error):
            fix = (
                "The pooler passes on no such setting. Take it out of the URL, and choose a schema "
                "with ALTER ROLE ... SET search_path."
            )
        # Later lines can quote a row, and so a conversation.
        passwords = self._parameters.get("password", ""), os.environ.get("PGPASSWORD", "")
        cause = redact(str(error).partition("\n")[0].rstrip("."), passwords)
        return f"The store {self.name} failed: {cause}. {fix}".rstrip()
