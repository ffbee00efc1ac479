"""Keeping an exception's keys out of the store when a flow passes its text on.

The problem is that a live exception keeps its keys, while its replayed copy has them hidden. A flow
that hands the text to a repair step would then store the key with that step's output, and on a
resume give the step a message with another hash. The invariant is that such a quote is hashed and
stored as a replay will see it. Hiding all that looks like a key in every value would spoil honest
data, such as a page token, so a key counts only together with the words before it in its line.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..kernel.call import Call
from ..values.messages import Message, message_from_json, message_to_json
from ..values.redaction import HIDDEN, redact, secret_spans
from ..values.snapshot import snapshot
from .format.errors import error_to_json


class Redactions:
    """The pieces of text in which one run's exceptions have held a key."""

    def __init__(self) -> None:
        self.rewrite: Callable[[Any], Any] | None = None  # `hide`, once there is something to hide
        self._hidden: dict[str, str] = {}  # each piece, and what stands for it
        self._keys: set[str] = set()

    def record(self, error: Exception, call: Call) -> dict[str, Any]:
        """Return an exception's stored form, and watch from now on for quotes of its keys."""

        def hide(text: str) -> str:
            self._learn(text, secret_spans(text), call)
            return redact(text)

        return error_to_json(error, hide)

    def follow(self, call: Call, stored: Any) -> None:
        """Watch also for a key in the output of a call that was given a quote of it."""
        if (given := snapshot(call.message)) != self.hide(given) and self._keys:
            pattern = re.compile("|".join(map(re.escape, sorted(self._keys, key=len)[::-1])))
            for text in _texts(stored):
                self._learn(text, [found.span() for found in pattern.finditer(text)], None)

    def hide(self, tree: Any) -> Any:
        """Return a plain value without the keys that it quotes."""
        if type(tree) is list:
            return list(map(self.hide, tree))
        if type(tree) is dict:
            return {self.hide(name): self.hide(item) for name, item in tree.items()}
        if type(tree) is str:
            for piece in sorted(filter(tree.__contains__, self._hidden), key=len, reverse=True):
                tree = tree.replace(piece, self._hidden[piece])
        return tree

    def hide_in_message(self, message: Message) -> Message:
        """Like `hide`, for a message that goes into a memory."""
        if not self._hidden or (hidden := self.hide(plain := message_to_json(message))) == plain:
            return message
        return message_from_json(hidden)

    def _learn(self, text: str, spans: Iterable[tuple[int, int]], call: Call | None) -> None:
        done = 0
        for start, end in spans:
            lead = text[done:start].rpartition("\n")[2]
            key = text[start:end]
            done = end
            if key != HIDDEN and lead + key not in self._hidden and not _is_given(lead + key, call):
                self._hidden[lead + key] = lead + HIDDEN
                self._keys.add(key)
                self.rewrite = self.hide


def _is_given(piece: str, call: Call | None) -> bool:
    """Say whether a message above the call holds the text, as it then does in a replay too."""
    messages = [snapshot(each.message) for each in call.lineage()] if call else []
    return any(piece in text for text in _texts(messages))


def _texts(tree: Any) -> Iterator[str]:
    if type(tree) is str:
        yield tree
    elif type(tree) in (list, dict):
        for item in tree.values() if type(tree) is dict else tree:
            yield from _texts(item)
