"""Dividing the rows between the search and the final test."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...core.values.errors import ConfigError
from ...core.values.snapshot import fingerprint
from ..cases import Cases
from ..columns import find_column
from ..workspaces import settings_of

FEWEST_ON_A_SIDE = 5

# The numbers of the rows that have one message. They stay together and count as one row, since a
# copy of a row is no new evidence.
Group = tuple[int, ...]


class Split(NamedTuple):
    search: list[Group]
    held_out: list[Group]


async def split_rows(cases: Cases, holdout: float, seed: int) -> Split:
    """Shuffle the rows by a hash of their messages, so that the order of a file changes nothing."""
    numbers: dict[str, list[int]] = {}
    for number in range(1, cases.count + 1):
        case = await cases.case(number)
        message = case.message
        if isinstance(message, Mapping) and isinstance(cases.key, str) and len(message) > 1:
            key = find_column(message, cases.key)
            message = {name: value for name, value in message.items() if name != key}
        content = [seed, _normalized(message)]
        if case.workspace is not None:  # "Make the tests pass" is another task in another folder
            content.append(settings_of(case.workspace))
        numbers.setdefault(fingerprint(content), []).append(number)
    groups = [tuple(numbers[digest]) for digest in sorted(numbers)]
    held = round(len(groups) * holdout)
    if min(held, len(groups) - held) < FEWEST_ON_A_SIDE:
        needed = math.ceil(round(FEWEST_ON_A_SIDE / min(holdout, 1 - holdout), 6))
        copies = f" among {cases.count:,}" if len(groups) < cases.count else ""
        raise ConfigError(
            f"There are too few rows to split: {len(groups):,} different ones{copies}. The search "
            f"and the final test need {FEWEST_ON_A_SIDE} each, which with holdout={holdout:g} "
            f"takes {needed:,} rows. A clear verdict usually takes a few hundred."
        )
    return Split(groups[held:], groups[:held])


def _normalized(message: Any) -> Any:
    """Texts that differ only in case or spacing are duplicates."""
    if isinstance(message, str):
        return " ".join(unicodedata.normalize("NFKC", message).casefold().split())
    if isinstance(message, Mapping):
        return {name: _normalized(message[name]) for name in sorted(message, key=str)}
    if isinstance(message, list | tuple):
        return list(map(_normalized, message))
    return message
