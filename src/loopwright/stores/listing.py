"""Describing runs, one or a page at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..core.journal.store import RunInfo, RunStatus
from .backfill import spent_by
from .database import Connection
from .encoding import digest, escape
from .pool import Pool
from .runs import INFO, info_of

_ALL = 2**62


async def describe(pool: Pool, run_id: str) -> RunInfo | None:
    found = await _select(pool, "loopwright_runs WHERE id = ?", [escape(run_id)])
    return found[0] if found else None


async def page(
    pool: Pool,
    *,
    flow: str | None,
    status: RunStatus | None,
    tags: Mapping[str, str],
    limit: int | None,
    after: int | None,
    newest_first: bool,
) -> list[RunInfo]:
    """Each filter has an index in the order of `number`, so a page reads only its own rows."""
    tables = "loopwright_runs"
    order = "number"
    conditions: list[tuple[str, object]] = []
    for index, pair in enumerate(tags.items()):
        tables += f" JOIN loopwright_tags t{index} ON t{index}.run = number"
        conditions.append((f"t{index}.digest = ?", digest(*pair)))
        order = "t0.run"
    if newest_first:
        conditions.append((f"{order} < ?", after or _ALL))
        order += " DESC"
    else:
        conditions.append((f"{order} > ?", after or 0))
    if status is not None:
        conditions.append(("status = ?", status))
    if flow is not None:
        conditions.append(("substr(flow, 1, 200) = ?", escape(flow)[:200]))
        # A plain `flow = ?` would have SQLite rewrite the line above, and lose its index.
        conditions.append(("flow || '' = ?", escape(flow)))
    where, values = zip(*conditions, strict=True)
    source = f"{tables} WHERE {' AND '.join(where)} ORDER BY {order} LIMIT ?"
    return await _select(pool, source, [*values, min(limit or _ALL, _ALL)])


async def _select(pool: Pool, source: str, values: Sequence[object]) -> list[RunInfo]:
    def work(db: Connection) -> list[RunInfo]:
        found = []
        sql = f"SELECT indexed, number, status, {INFO} FROM {source}"
        for indexed, number, status, *row, spent in db.execute(sql, values).fetchall():
            if not indexed and spent is None:  # worked out here, because a reader may not write
                spent = spent_by(db, pool.database, number, status)
            found.append(info_of([*row, spent]))
        return found

    return await pool.submit(work, transaction=False).finish()
