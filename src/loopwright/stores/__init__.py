"""Databases that keep runs and memories: a SQLite file for one machine, Postgres for many."""

from ..core.journal.store import Lease, LogPage, MemoryLock, Row, RunInfo, Signals
from ..core.journal.stored import StoredRun, read_run
from .location import open_store
from .postgres import PostgresStore
from .sql import SQLStore
from .sqlite import SQLiteStore

__all__ = [
    "Lease",
    "LogPage",
    "MemoryLock",
    "PostgresStore",
    "Row",
    "RunInfo",
    "SQLStore",
    "SQLiteStore",
    "Signals",
    "StoredRun",
    "open_store",
    "read_run",
]
