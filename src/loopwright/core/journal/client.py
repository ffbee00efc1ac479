"""Keeping a run's `Client` in its header, so that whoever resumes the run need not bring it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..kernel.call import Call
from ..values.client import Client
from ..values.redaction import names_a_secret
from ..values.request import ToolSpec
from ..values.text import to_plain
from .basics import CLIENT
from .format.entries import HEADER, Entry
from .store import Store


def settle_client(call: Call, header: Entry) -> None:
    """Give the call its run's client, or the header the call's."""
    if (given := call.options.get("client")) is None:
        if "client" in header:
            CLIENT.set(call, _client_of(header))
        return
    stored = _client_of(header)
    # A page may have lost a tool, while a call to it still waits for its result.
    names = {each.name for each in given.tools}
    tools = (*given.tools, *(each for each in stored.tools if each.name not in names))
    CLIENT.set(call, replace(given, tools=tools))
    fields = {
        "context": [list(pair) for pair in given.context],
        "state": to_plain(given.state),
        "forwarded_props": _without_keys(to_plain(given.forwarded_props)),
        "tools": [[each.name, each.description, to_plain(each.parameters)] for each in tools],
    }
    header["client"] = {name: value for name, value in fields.items() if value is not None}


async def read_client(run_id: str, *, store: Store) -> Client:
    """Return the latest `client=` that a run was given, or else an empty one."""
    from .stored import find_entry  # every program imports this module, and few read a run

    return _client_of(await find_entry(store, run_id, HEADER) or {})


def _client_of(header: Entry) -> Client:
    stored = header.get("client", {})
    return Client(
        context=tuple(map(tuple, stored.get("context", ()))),
        state=stored.get("state"),
        forwarded_props=stored.get("forwarded_props"),
        tools=tuple(ToolSpec(*each) for each in stored.get("tools", ())),
    )


def _without_keys(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_keys, value))
    if not isinstance(value, dict):
        return value
    return {key: _without_keys(it) for key, it in value.items() if not names_a_secret(key, it)}
