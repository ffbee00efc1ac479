"""JSON with no spaces, in ASCII, for the many small values that a stored run writes and hashes."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any


def compact_encoder(*, sort_keys: bool = False, allow_nan: bool = True) -> Callable[[Any], str]:
    """Return what `json.JSONEncoder(separators=(",", ":"), ...).encode` would be.

    That sets up the encoder in C anew for each value, which takes as long as writing a small one.
    This sets it up once, and so without the notes by which it knows a value that holds itself.
    """
    encode = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
        None,  # the notes
        json.JSONEncoder().default,
        json.encoder.encode_basestring_ascii,
        None,  # the indent
        ":",
        ",",
        sort_keys,
        False,  # whether to skip keys that JSON cannot have
        allow_nan,
    )

    def dump(value: Any) -> str:
        try:
            return "".join(encode(value, 0))
        except RecursionError:
            raise ValueError("The value holds itself, or is nested too deeply.") from None

    return dump
