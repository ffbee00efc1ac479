"""The tables of format 3, written once for both databases.

Each database fills in the words in braces. Times are seconds since 1970 by the database's clock.
`run` is a run's `number`, and `memory` and `account` are digests of their names.
"""

from __future__ import annotations

# No statement rewrites a table or reads a journal, so the upgrade is one short transaction. What
# must be worked out from old journals is left to `backfill.py`, for the runs with `indexed = 0`.
_VERSION_3 = (
    # This makes a process of release 0.2 fail at its next claim, even on an open connection.
    "ALTER TABLE loopwright_runs RENAME claims TO claimed",
    "ALTER TABLE loopwright_runs ADD indexed integer NOT NULL DEFAULT 0",
    "ALTER TABLE loopwright_runs ADD due {real}",
    "ALTER TABLE loopwright_runs ADD inside text",
    "ALTER TABLE loopwright_runs ADD spent text",
    "ALTER TABLE loopwright_runs ADD followed integer NOT NULL DEFAULT 0",
    "CREATE INDEX loopwright_runs_to_index ON loopwright_runs (number) WHERE indexed = 0",
    "CREATE INDEX loopwright_runs_by_due ON loopwright_runs (due) WHERE due IS NOT NULL",
    "CREATE INDEX loopwright_runs_inside ON loopwright_runs {any_length} (inside) "
    "WHERE inside IS NOT NULL",
    "DROP INDEX IF EXISTS loopwright_runs_by_status",
    "CREATE INDEX loopwright_runs_by_status ON loopwright_runs (status, number)",
    # Postgres refuses to index a long text.
    "CREATE INDEX loopwright_runs_by_flow ON loopwright_runs (substr(flow, 1, 200), number)",
    """CREATE TABLE loopwright_questions (
        run {integer}, id text, state text NOT NULL, body text NOT NULL,
        checksum {integer} NOT NULL, asked {real} NOT NULL, expires {real},
        answer text, answered_by text, answered {real}, PRIMARY KEY (run, id))""",
    """CREATE INDEX loopwright_questions_open ON loopwright_questions (asked, run, id)
        WHERE state = 'open'""",
    """CREATE TABLE loopwright_events (
        run {integer}, position {integer}, body text NOT NULL, checksum {integer} NOT NULL,
        created {real} NOT NULL, PRIMARY KEY (run, position))""",
    # An account has no link to a run, so erasing a user erases no spending.
    """CREATE TABLE loopwright_accounts (
        account text PRIMARY KEY, name text NOT NULL, spent text NOT NULL)""",
    """CREATE TABLE loopwright_reservations (
        account text, token text, owner text NOT NULL, expires {real} NOT NULL,
        usd {real} NOT NULL, tokens {integer} NOT NULL, requests {integer} NOT NULL,
        PRIMARY KEY (account, token)) {small_rows}""",
    "ALTER TABLE loopwright_memories ADD indexed integer NOT NULL DEFAULT 0",
    "CREATE INDEX loopwright_memories_to_index ON loopwright_memories (indexed) WHERE indexed = 0",
    "ALTER TABLE loopwright_memories ADD updated {real}",
    """CREATE TABLE loopwright_memory_runs (
        memory text, run {integer}, name text NOT NULL, PRIMARY KEY (run, memory)) {small_rows}""",
    "CREATE INDEX loopwright_runs_by_memory ON loopwright_memory_runs (memory)",
    # A memory takes the tags of each run that uses it, and keeps them when the run has gone.
    """CREATE TABLE loopwright_memory_tags (
        digest text, memory text, name text NOT NULL, PRIMARY KEY (digest, memory)) {small_rows}""",
    "CREATE INDEX loopwright_tags_by_memory ON loopwright_memory_tags (memory)",
)

# The tables whose rows go when their run does.
TABLES_OF_A_RUN = (
    "loopwright_entries",
    "loopwright_inbox",
    "loopwright_questions",
    "loopwright_events",
    "loopwright_memory_runs",
)


def version_3(**words: str) -> tuple[str, ...]:
    """Return the statements that turn format 2 into format 3, in one database's words."""
    return tuple(statement.format(**words) for statement in _VERSION_3)
