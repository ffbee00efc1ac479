"""Finding the runs that a supervisor should resume."""

from __future__ import annotations

from collections.abc import Collection

from ..core.journal.store import RunInfo
from .encoding import decoding, escape
from .owner import Owner
from .pool import Pool
from .runs import INFO, info_of


async def due_runs(pool: Pool, flows: Collection[str], limit: int) -> list[RunInfo]:
    """Return those whose owner has died, and then those that are due, longest due first."""
    names = [escape(flow) for flow in flows]
    # The `|| ''` keeps the planner on the indexes of `status` and `due`, which hold few rows.
    of_flows = f"flow || '' IN ({', '.join('?' * len(names))})"
    running = await pool.select(
        f"SELECT {INFO}, owner, expires - {{now}} FROM loopwright_runs "
        f"WHERE status = 'running' AND owner IS NOT NULL AND {of_flows} ORDER BY number",
        *names,
    )
    with decoding("The owner of a run"):
        killed = [
            row
            for *row, holder, seconds_left in running
            if not Owner.parse(holder).is_alive(lease_is_fresh=seconds_left > 0)
        ]
    due = await pool.select(
        f"SELECT {INFO} FROM loopwright_runs WHERE due <= (SELECT {{now}}) AND owner IS NULL "
        f"AND status || '' NOT IN ('finished', 'aborted') AND {of_flows} ORDER BY due LIMIT ?",
        *names,
        limit,
    )
    return [info_of(row) for row in [*killed, *due][:limit]]
