"""The tables of format 3, written once for both databases.

Each database fills in the words in braces. Times are seconds since 1970 by the database's clock.
`run` is a run's `number`, and `memory` and `account` are digests of their names.

`sqlite.py` and `postgres.py` create format 1 (runs, entries, memories) and format 2 (tags, inbox,
log, turns). SQLite keeps the version in `PRAGMA user_version`, with `application_id` 0x4C4F4F50,
and Postgres in `loopwright_format.version`.

Ids, names and `answered_by` are escaped with `unicode_escape`, so that both databases can hold NUL
characters and lone surrogates. A `checksum` is a CRC-32 of the key or else the position, a NUL and
the body; it is null if written in format 1. `spent` is a usage, as in a journal. Each table's name
begins with `loopwright_`, and these are the columns that do not explain themselves:

runs
    number            the primary key, in order of creation
    flow              the name of its outermost agent
    updated           on SQLite, writes within a hundredth of the lease share one, and one renewal
    claimed           how often it has been claimed (`epoch` in format 1, `claims` in 2)
    owner, expires    null, or a JSON list of host name, boot and namespace ids, pid, process start
                      time and a random token; and when that lease ends
    tags              a JSON object
    sent, taken       the positions of its last message, and of the last that it took
    pings, followed   how often its owner has been asked to look for news; 1 if a follower waits
    due, inside       when a supervisor should resume it; the id of the run of which it is a step
    indexed           1 if created in format 3; for an older run 0, and 2 once it is backfilled
entries
    position          rises, with gaps, in the order in which a run's keys were first written
    key, body         one journal entry, in ASCII
    digest            Postgres only: the key's SHA-256, which indexes keys of any length
questions
    state             started, open, answered, taken, expired or withdrawn
    body              the question as JSON, with its `kind`, any `schemas` and any `refusal`
    answer            {"answer": value} or {"again": true}
events
    position          that of the row's last event, from 1
    body              JSON: `events`, each [type, path, call's key, fields] and then true if
                      replayed; the owner's time `at`; and `is_whole` if it lost none
inbox
    position, body    a sent message's place from 1, and the message as a journal's value
    token             a random text that tells a repeated write from a new one
tags, memory_tags
    digest            a hash of one tag's name and value
accounts, reservations
                      what an account has spent, and each request's hold on it until `expires`
    taken, estimate   when the hold began, and as JSON what it counts as if its owner dies
    run               the id of the remote run that it is for, if any
memories
    logged, whole     1 if it is a log. If 0, `whole` (`body` in format 1) is its JSON, escaped
    revision          the position of its last write
    generation        a random text that changes when readers must start again
    copied            1 while journals from format 1 may hold copies of it
    indexed           0 until an older one has been linked to the runs that added to it
    number            Postgres only: the primary key
memory_runs           the runs that use a memory
log                   a memory's rows, as `core/journal/stored_log.py` describes them
turns                 who has a memory's lock, and until when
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
        taken {real} NOT NULL, estimate text NOT NULL, run text,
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
