"""Which run in a store is a row's, now that flows are edited and contexts differ.

A row's *name* covers the flow's name, the row's key and its message. A *version* covers the rest of
what decides the outcome. A run's id is both, so that nothing stale is replayed. A cache knows a row
by its name alone, since it tells requests apart itself, and an edit should keep the hits it can.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from ..core.agents.base import BaseAgent
from ..core.journal.store import RunInfo
from ..core.values.snapshot import fingerprint, is_pydantic_model, snapshot

# Release 0.2 gave a run the row's name alone. The first version that meets such a run takes it for
# its own, and leaves this tag, so that a later edit is noticed there too.
ADOPTED_BY = "flow_version"


def version_of(flow: BaseAgent[Any, Any], context: Any, options: Mapping[str, Any]) -> str:
    """Hash a flow with the context and the options that its rows get."""
    tags = options.get("tags") or {}
    parts = [flow.fingerprint(), _data_in(context), tags, options.get("max_iterations")]
    return fingerprint(parts)[:16]


def _data_in(context: Any) -> Any:
    """Return plain data whole, and of any other object what says whose it is: its texts and ids.

    Its clients, locks and counters differ from run to run, and would have every row paid again.
    """
    if isinstance(context, SimpleNamespace):
        return snapshot(vars(context))
    if is_dataclass(context) or is_pydantic_model(context) or not hasattr(context, "__dict__"):
        return snapshot(context)
    telling = {
        name: value
        for name, value in vars(context).items()
        if isinstance(value, str) or name.rpartition("_")[2] == "id"
    }
    return snapshot([context, telling])


def row_name(flow_name: str, digest: str) -> str:
    return f"{flow_name}-{digest}"


def run_id_of(name: str, version: str) -> str:
    return f"{name}.{version}"


def can_adopt(run: RunInfo, version: str, tags: Mapping[str, str]) -> bool:
    """Say whether a run of release 0.2 is this version's: none of its tags says otherwise."""
    wanted = {**tags, ADOPTED_BY: version}
    return all(run.tags.get(name, value) == value for name, value in wanted.items())
