"""The key by which an outside service can tell a repeated request from a new one."""

from __future__ import annotations

import os
from typing import Any

from ..values.snapshot import fingerprint
from .call import Call


def idempotency_key(call: Call) -> str:
    """Hash the call's message and place. A stored run relies on it, so it must never change."""
    if call.identity is not None:
        given = fingerprint(call.identity)
    else:
        given = call.recorder.given_hash if call.recorder else fingerprint(call.message)
    return key_of_place(call, given)


def key_of_place(call: Call, given: str) -> str:
    """Hash a text with the call's place, which all the attempts of a `Retry` share."""
    parts: list[Any] = [given]
    for each in call.lineage():
        if each.parent is None or each.nonce:
            each.nonce = each.nonce or os.urandom(16).hex()
            parts.append(each.nonce)
            break
        span = each.span
        if each.shares_key:
            parts += (place[1:] for place in span.outer)
        else:
            parts.append(each.recorder.segment if each.recorder else (span.outer, span.place))
    return fingerprint(parts)
