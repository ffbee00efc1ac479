"""Databases that keep runs and memories: a SQLite file for one machine, Postgres for many."""

from ..core.journal.client import read_client
from ..core.journal.forks import fork_points
from ..core.journal.questions import StoredQuestion
from ..core.journal.store import Lease, LogPage, MemoryLock, News, Row, RunInfo, Signals
from ..core.journal.stored import ForkOrigin, RunSummary, StoredRun, read_run, read_summary
from ..core.values.request import SentRequest
from .location import open_store
from .postgres import PostgresStore
from .retention import Pruned
from .sql import SQLStore
from .sqlite import SQLiteStore

__all__ = [
    "ForkOrigin",
    "Lease",
    "LogPage",
    "MemoryLock",
    "News",
    "PostgresStore",
    "Pruned",
    "Row",
    "RunInfo",
    "RunSummary",
    "SQLStore",
    "SQLiteStore",
    "SentRequest",
    "Signals",
    "StoredQuestion",
    "StoredRun",
    "fork_points",
    "open_store",
    "read_client",
    "read_run",
    "read_summary",
]
