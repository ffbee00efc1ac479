"""Choosing a store from one piece of text, as a command line or a setting gives it."""

from __future__ import annotations

import os
import re

from ..core.values.errors import ConfigError
from .postgres import PostgresStore
from .sql import SQLStore
from .sqlite import SQLiteStore

_POSTGRES = re.compile(
    r"postgres(ql)?(\+\w+)?://|\s*(\w+\s*=.*\s)?(host|hostaddr|port|dbname|user|password|service)\s*=",
    re.DOTALL,
)


def open_store(location: str | os.PathLike[str], *, create: bool = True) -> SQLStore:
    """Return the store at a file path, a `postgresql://` URL or a Postgres connection string.

    With `create=False` nothing is created, and using a store that is not there raises
    `StoreError`. Any other kind of URL is a `ConfigError`.
    """
    if isinstance(location, str):
        if _POSTGRES.match(location):
            return PostgresStore(location, create=create)
        # A mistyped URL must not become a file name, which messages show, password and all.
        if re.search(r"://|^postgres\w*:|password\s*=", location):
            raise ConfigError(
                "A store is the path of a SQLite file, such as runs.db, or a URL that starts with "
                "postgresql://."
            )
    return SQLiteStore(location, create=create)
