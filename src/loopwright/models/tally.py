"""Running totals over a conversation, such as its tokens or its hash.

Each request holds the whole conversation. If each also measured all of it, a chat would take
quadratic time, so a conversation that only grows keeps its totals for the next request.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..core.values.messages import Message
from ..core.values.request import Prefix

T = TypeVar("T")

# By the function that adds to a total: how many messages it covers, and the total.
Tallies = dict[Callable[..., Any], tuple[int, Any]]


class Tallied(Prefix):
    """Messages with the totals of their conversation."""

    __slots__ = ("tallies",)

    tallies: Tallies


def tally(
    messages: Sequence[Message],
    add: Callable[[T, Sequence[Message]], T],
    start: T,
    *,
    but_last: int = 0,
) -> T:
    """Return `add(start, messages)`, going on from an earlier total if there is one.

    `add` returns a new total, and leaves the one that it is given as it was.
    """
    end = len(messages) - but_last
    tallies = messages.tallies if isinstance(messages, Tallied) else {}
    total: T
    covered, total = tallies.get(add, (0, start))
    if covered > end:  # an earlier request, which someone has kept
        return add(start, messages[:end])
    if covered < end:
        total = add(total, messages[covered:end])
        tallies[add] = (end, total)
    return total
