"""Which run in a store is a row's, now that flows are edited and contexts differ.

A row's *name* covers the flow's name, the row's key and its message. A *version* covers the rest of
what decides the outcome. A run's id is both, so that nothing stale is replayed. A cache knows a row
by its name alone, since it tells requests apart itself, and an edit should keep the hits it can.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ..core.agents.base import BaseAgent
from ..core.journal.store import RunInfo
from ..core.values.snapshot import fingerprint, snapshot

# Release 0.2 gave a run the row's name alone. The first version that meets such a run takes it for
# its own, and leaves this tag, so that a later edit is noticed there too.
ADOPTED_BY = "flow_version"


def version_of(flow: BaseAgent[Any, Any], context: Any, options: Mapping[str, Any]) -> str:
    """Hash a flow with its options. An object that is not plain data counts by its class alone."""
    if isinstance(context, SimpleNamespace):
        context = vars(context)
    tags = options.get("tags") or {}
    return fingerprint(
        [flow.fingerprint(), snapshot(context), tags, options.get("max_iterations")]
    )[:16]


def run_id_of(name: str, version: str) -> str:
    return f"{name}.{version}"


def can_adopt(run: RunInfo, version: str, tags: Mapping[str, str]) -> bool:
    """Say whether a run of release 0.2 is this version's: none of its tags says otherwise."""
    wanted = {**tags, ADOPTED_BY: version}
    return all(run.tags.get(name, value) == value for name, value in wanted.items())
