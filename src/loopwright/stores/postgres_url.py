"""Reading a Postgres connection string, without ever repeating it."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import unquote

from ..core.values.errors import ConfigError

# Hosts hand out URLs with these settings of other clients, which libpq refuses.
_OF_OTHER_CLIENTS = frozenset(
    {
        *("pgbouncer", "connection_limit", "pool_timeout", "socket_timeout"),
        *("statement_cache_size", "prepared_statement_cache_size", "pool_mode", "supa", "schema"),
    }
)


def parse_dsn(dsn: str) -> dict[str, Any]:
    """Return libpq's parameters for a URL or a `key=value` string."""
    try:
        import psycopg
        from psycopg.conninfo import conninfo_to_dict
    except ImportError as error:
        raise ConfigError(
            "PostgresStore needs psycopg. Install the extra loopwright[postgres]."
        ) from error
    given = None
    if isinstance(dsn, str):
        dsn, schema = _without_foreign_settings(dsn)
        try:
            given = conninfo_to_dict(dsn)
        except (psycopg.Error, UnicodeError):
            given = None
    # An unescaped @ or / moves part of a password into the fields that messages show.
    if (
        given is None
        or any("@" in str(given.get(part, "")) for part in ("host", "dbname"))
        or str(given.get("port", "")).strip("0123456789,")
    ):
        raise ConfigError(
            "That is not a Postgres connection string (it is not shown, as it may hold a "
            "password). Write postgresql://user:password@host:5432/database, and percent-encode "
            "any @, /, ? or % in the password."
        )
    if schema != "public":
        quoted = re.sub(r"([\\\s])", r"\\\1", '"' + schema.replace('"', '""') + '"')
        given["options"] = f"{given.get('options', '')} -csearch_path={quoted}".lstrip()
    return given


def _without_foreign_settings(dsn: str) -> tuple[str, str]:
    """Return a URL as libpq takes it, and the schema that it names."""
    from psycopg import pq

    dsn = re.sub(r"^(postgres(?:ql)?)\+\w+://", r"\1://", dsn)  # SQLAlchemy names a driver
    address, _, query = dsn.partition("?")
    # With an @ after it, the question mark may be a part of the password.
    if not re.match(r"postgres(ql)?://", address) or ("@" in query and "@" not in address):
        return dsn, "public"
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} | {"ssl"}
    kept = []
    schema = "public"
    for setting in filter(None, query.split("&")):
        name, _, value = setting.partition("=")
        if name == "schema":
            schema = unquote(value)
        if name in _OF_OTHER_CLIENTS:
            continue
        if name not in known and name.isidentifier() and "@" in address and "@" not in query:
            raise ConfigError(
                f"The Postgres URL has the setting {name!r}, which libpq does not know. "
                "Correct it or take it out."
            )
        kept.append(setting)
    return f"{address}?{'&'.join(kept)}" if kept else address, schema
