"""A stored run keeps the parameters that the command gave its flow.

They are in no file of the program, so whoever resumes the run later has the flow without them.
A supervisor, a worker and the command give them to it again. Any other resume is refused.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any

from ..journal import JOURNAL
from ..journal.format.entries import HEADER, Entry
from ..kernel.call import Call
from ..values.errors import ReplayError

if TYPE_CHECKING:
    from .base import BaseAgent

_GIVEN = "_given_parameters"  # an attribute of the flow that the command has made


def mark_as_given(flow: BaseAgent[Any, Any], values: Mapping[str, Any]) -> None:
    vars(flow)[_GIVEN] = dict(values)


def given_to(flow: object) -> dict[str, Any]:
    return dict(vars(flow).get(_GIVEN, {}))


def as_started(
    flow: BaseAgent[Any, Any], header: Entry, *, but: Container[str] = ()
) -> BaseAgent[Any, Any]:
    """Return the flow with the parameters that a run was given, other than those in `but`."""
    recorded = {key: value for key, value in header.get("parameters", {}).items() if key not in but}
    if not (missing := _missing_from(flow, recorded)):
        return flow
    changed = with_data(flow, missing, "The stored run")
    mark_as_given(changed, given_to(flow) | recorded)
    return changed


def with_data(
    flow: BaseAgent[Any, Any], values: Mapping[str, Any], source: str
) -> BaseAgent[Any, Any]:
    """Return a changed copy. The values are data, which can neither name code nor move a server."""
    from .parameters.copying import Change, with_changes
    from .parameters.keys import Parameters

    known = Parameters(flow)
    changes = [Change(known.find(key), new, lambda: source) for key, new in values.items()]
    return with_changes(flow, changes)


async def keep_parameters(call: Call) -> None:
    """Record what the run's flow was given, or raise `ReplayError` if it has lost any of it."""
    journal = JOURNAL.of(call)
    assert journal is not None
    recorded = journal.header.get("parameters", {})
    given = given_to(call.agent)
    others = {key: value for key, value in recorded.items() if key not in given}
    if missing := _missing_from(call.agent, others):
        raise ReplayError(
            f"Run {journal.run_id!r} was started with other values for {', '.join(missing)}. "
            f"Resume it with flow.replace({missing!r}), or with `loopwright resume`, which gives "
            "them again and takes --set to change them."
        )
    if recorded | given != recorded:
        journal.header["parameters"] = recorded | given
        await journal.write(HEADER, journal.header)


def _missing_from(flow: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    if not values:
        return {}
    own = flow.parameters()
    return {key: value for key, value in values.items() if key not in own or own[key] != value}
