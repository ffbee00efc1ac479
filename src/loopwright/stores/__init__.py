"""Databases that keep runs and memories: a SQLite file for one machine, Postgres for many."""

from ..core.store import Lease, Row, RunInfo
from .location import open_store
from .postgres import PostgresStore
from .sql import SQLStore
from .sqlite import SQLiteStore

__all__ = ["Lease", "PostgresStore", "Row", "RunInfo", "SQLStore", "SQLiteStore", "open_store"]
