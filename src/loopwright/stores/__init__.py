"""Databases that keep runs and memories: a SQLite file for one machine, Postgres for many."""

from .location import open_store
from .postgres import PostgresStore
from .sql import SQLStore
from .sqlite import SQLiteStore

__all__ = ["PostgresStore", "SQLStore", "SQLiteStore", "open_store"]
