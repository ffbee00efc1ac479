"""The questions that runs wait on, and the answers that any process hands in.

A question is `open`, then `answered`, then `taken` by its run. Or it is `expired`, or `withdrawn`
because its run no longer waits for it. That of an at-most-once effect is first `started`, and
counts as open only once the run's owner has died.

Every change holds the lock of the run's row, so of two answers, or of an answer and an expiry, only
one wins.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from ..core.journal.answers import RUN_AGAIN, check_listed, emptied_offer, offer_of
from ..core.journal.format.entries import Entry, dump
from ..core.journal.questions import StoredQuestion, question_from_json
from ..core.journal.store import News
from ..core.values.errors import AnswerError, ConfigError, RunFinishedError
from .database import Connection
from .encoding import checksum, decoding, digest, escape, unescape, verified
from .owner import Owner
from .pool import Pool
from .runs import LockedRun, Runs, SQLLease, aborted, lock

LARGEST_ANSWER = 10_000_000  # characters of JSON

_COLUMNS = (
    "r.id, flow, tags, number, q.id, body, checksum, asked, q.expires, answer, answered, "
    "answered_by"
)
_LISTED = f"SELECT {_COLUMNS} FROM loopwright_questions q JOIN loopwright_runs r ON number = q.run"
# CROSS JOIN keeps SQLite going from the few runs that are running to their questions.
_STARTED = (
    f"SELECT {_COLUMNS}, owner, r.expires - {{now}} FROM loopwright_runs r "
    "CROSS JOIN loopwright_questions q "
    "WHERE status = 'running' AND number = q.run AND state = 'started'"
)
_IS_OPEN = "state = 'open' AND (q.expires IS NULL OR q.expires > {now})"
_HAS_TAG = "EXISTS (SELECT 1 FROM loopwright_tags t WHERE t.digest = ? AND t.run = q.run)"
HAS_ANSWER = "EXISTS (SELECT 1 FROM loopwright_questions WHERE run = number AND state = 'answered')"


class Questions:
    """The table `loopwright_questions`."""

    def __init__(self, pool: Pool, runs: Runs) -> None:
        self._pool = pool
        self._runs = runs

    async def page(
        self,
        tags: Mapping[str, str],
        run_id: str | None,
        answered: bool,
        limit: int | None,
        after: StoredQuestion | None,
    ) -> list[StoredQuestion]:
        conditions: list[str] = []
        values: list[object] = []
        if run_id is not None:
            conditions.append("r.id = ?")
            values.append(escape(run_id))
        for pair in tags.items():
            conditions.append(_HAS_TAG)
            values.append(digest(*pair))
        if after is not None:
            conditions.append("(asked, q.run, q.id) > (?, ?, ?)")
            values += [*after.position, after.id]
        # These come first: a claim between the two queries makes them open, and so loses none.
        killed = [] if answered else await self._killed(conditions, values)
        where = " AND ".join(["answered IS NOT NULL" if answered else _IS_OPEN, *conditions])
        sql = f"{_LISTED} WHERE {where} ORDER BY asked, q.run, q.id LIMIT ?"
        rows = await self._pool.select(sql, *values, min(limit or 2**62, 2**62))
        found = {(each.position, each.id): each for each in map(_listed, [*killed, *rows])}
        return [found[place] for place in sorted(found)][:limit]

    async def _killed(self, conditions: list[str], values: list[object]) -> list[Sequence[Any]]:
        """Return the rows of effects whose process died, in runs that nobody has claimed since."""
        rows = await self._pool.select(" AND ".join([_STARTED, *conditions]), *values)
        return [row for *row, holder, seconds_left in rows if _has_died(holder, seconds_left)]

    async def answer(self, run_id: str, answers: Mapping[str, Any], by: str | None) -> None:
        if not isinstance(answers, Mapping) or not answers:
            raise ConfigError("answers must map question ids to answers: {question.id: True}.")
        if by is not None and not isinstance(by, str):
            raise ConfigError('by must be text that says who answers, such as by="ann".')
        name = escape(run_id)
        who = None if by is None else escape(by)
        offers = {escape(key): offer_of(key, value) for key, value in answers.items()}
        texts = {key: dump(offer) for key, offer in offers.items()}
        if any(len(text) > LARGEST_ANSWER for text in texts.values()):
            raise ConfigError(f"An answer takes at most {LARGEST_ANSWER:,} characters of JSON.")
        # Checking a type may import a library, so it is done before the run is locked.
        # For a question that is closed, a wrong type would hide the cause.
        for key, offer in offers.items():
            sql = f"{_LISTED} WHERE r.id = ? AND q.id = ? AND {_IS_OPEN}"
            for row in await self._pool.select(sql, name, key):
                check_listed(_body(unescape(row[0]), *row[4:7]), offer)

        def work(db: Connection) -> None:
            if (run := lock(db, name)) is None:
                raise self._runs.unknown(run_id)
            number = run.info.position
            new = [key for key, text in texts.items() if _needs_answer(db, run, key, text)]
            for key in new:
                db.execute(
                    "UPDATE loopwright_questions SET state = 'answered', answer = ?, "
                    "answered = {now}, answered_by = ? WHERE run = ? AND id = ?",
                    (texts[key], who, number, key),
                )
            if new:  # a run that was cancelled on purpose has no `due`, and gets none
                db.execute(
                    "UPDATE loopwright_runs SET pings = pings + 1, updated = {now}, "
                    "due = CASE WHEN status = 'cancelled' AND due IS NULL THEN due ELSE {now} END "
                    "WHERE number = ?",
                    (number,),
                )

        await self._pool.write(work)

    async def news(self, claim: SQLLease) -> News:
        sql = (
            "SELECT followed, q.id, answer FROM loopwright_runs LEFT JOIN loopwright_questions q "
            "ON run = number AND state = 'answered' WHERE number = ?"
        )
        rows = await self._pool.select(sql, claim.before.position)
        answers = {key: answer for _, key, answer in rows if key is not None}
        return News(answers, is_followed=any(row[0] for row in rows))


def _needs_answer(db: Connection, run: LockedRun, key: str, text: str) -> bool:
    """Say whether a question is open, or else has this very answer. Otherwise say why not."""
    run_id = run.info.run_id
    rows = db.execute(
        "SELECT state, expires, expires <= {now}, answer, answered, answered_by "
        "FROM loopwright_questions WHERE run = ? AND id = ?",
        (run.info.position, key),
    ).fetchall()
    if rows and rows[0][3] in (text, dump(emptied_offer(json.loads(text)))):
        return False  # a second click, or a write that is repeated
    if run.info.status == "aborted":
        raise aborted(run_id)
    what = f"The question {unescape(key)!r} of run {run_id!r}"
    for state, expires, is_late, _, answered, by in rows:
        if state in ("answered", "taken"):
            who = f" by {unescape(by)!r}" if by else ""
            when = f" at {_time(answered):%Y-%m-%d %H:%M:%S} UTC" if answered else ""
            raise AnswerError(f"{what} was already answered{who}{when}. That answer stands.")
        if state == "expired" or is_late:
            when = f" at {_time(expires):%Y-%m-%d %H:%M:%S} UTC" if expires else ""
            raise AnswerError(f"{what} expired{when}, so this answer was not taken.")
        if state == "open" or (state == "started" and _has_died(run.holder, run.seconds_left)):
            return True
        if state == "started":
            raise AnswerError(f"{what} needs no answer: its step is still at work.")
    if run.info.status == "finished":
        raise RunFinishedError(f"Run {run_id!r} has finished, so it takes no answer.")
    if rows:
        raise AnswerError(f"{what} needs no answer: the step that asked it was cancelled.")
    raise AnswerError(
        f"Run {run_id!r} has no question {unescape(key)!r}. "
        "`await store.questions()` lists those that wait."
    )


def _has_died(holder: str | None, seconds_left: float | None) -> bool:
    if holder is None:
        return True
    with decoding("The owner of a run"):
        return not Owner.parse(holder).is_alive(lease_is_fresh=(seconds_left or 0) > 0)


def open_question(
    db: Connection, run: int, body: str, key: str, expires: float | None, *, again: bool
) -> None:
    """List a question. Only `again` takes back an answer that it has been given."""
    kept = "" if again else "WHERE loopwright_questions.state <> 'answered'"
    db.execute(
        "INSERT INTO loopwright_questions (run, id, state, body, checksum, asked, expires) "
        "VALUES (?, ?, 'open', ?, ?, {now}, ?) ON CONFLICT (run, id) DO UPDATE SET state = 'open', "
        "body = excluded.body, checksum = excluded.checksum, expires = excluded.expires, "
        f"answer = NULL, answered = NULL, answered_by = NULL {kept}",
        (run, key, body, checksum(key, body), expires),
    )
    if again:
        _forget_due(db, run)


def note_start(db: Connection, run: int, body: str, key: str) -> None:
    """Keep a question that nobody sees unless the run's owner dies."""
    open_question(db, run, body, key, None, again=False)
    db.execute(
        "UPDATE loopwright_questions SET state = 'started' WHERE run = ? AND id = ?", (run, key)
    )


def forget_start(db: Connection, run: int, key: str) -> None:
    sql = "DELETE FROM loopwright_questions WHERE run = ? AND id = ? AND state = 'started'"
    db.execute(sql, (run, key))


def close_question(db: Connection, run: int, key: str, state: str) -> None:
    sql = "UPDATE loopwright_questions SET state = ? WHERE run = ? AND id = ?"
    # No answer is lost: one that beats an expiry stands, and a run may only be shutting down.
    if state in ("withdrawn", "expired"):
        sql += " AND state = 'open'"
    db.execute(sql, (state, run, key))
    _forget_due(db, run)


def keep_only(db: Connection, run: int, keys: Sequence[str]) -> None:
    """Withdraw the questions of a run, other than these, that it has not settled."""
    sql = "SELECT id FROM loopwright_questions WHERE run = ? AND state IN ('open', 'answered')"
    for key in {key for (key,) in db.execute(sql, (run,)).fetchall()} - set(keys):
        sql = "UPDATE loopwright_questions SET state = 'withdrawn' WHERE run = ? AND id = ?"
        db.execute(sql, (run, key))
    _forget_due(db, run)


def _forget_due(db: Connection, run: int) -> None:
    """Take back the wake-up that an answer set, once the owner has dealt with every answer."""
    sql = "UPDATE loopwright_runs SET due = NULL WHERE number = ? AND due IS NOT NULL"
    db.execute(f"{sql} AND NOT {HAS_ANSWER}", (run,))


def _body(run_id: str, key: str, body: object, stored: object) -> Entry:
    what = f"A question of run {run_id!r}"
    with decoding(what):
        return dict(json.loads(verified(what, key, body, stored)))


def _listed(row: Sequence[Any]) -> StoredQuestion:
    name, flow, tags, number, key, body, stored, asked, expires, answer, answered, by = row
    listing = _body(run_id := unescape(name), key, body, stored)
    with decoding(f"A question of run {run_id!r}"):
        question = question_from_json(listing)
        offer = json.loads(answer or "{}")
        return StoredQuestion(
            run_id=run_id,
            flow=unescape(flow),
            tags=json.loads(tags),
            id=key,
            kind=listing["kind"],
            text=question.text,
            data=question.data,
            returns=question.returns,
            schema=listing.get("schemas", [None])[0],
            path=question.path,
            refusal=listing.get("refusal"),
            asked=_time(asked),
            expires=None if expires is None else _time(expires),
            answer=RUN_AGAIN if "again" in offer else offer.get("answer"),
            answered=None if answered is None else _time(answered),
            answered_by=None if by is None else unescape(by),
            position=(asked, number),
        )


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
