"""Finding a break signal in an observer's reply."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, Literal, get_args

from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.warnings import warn

BreakMatch = Literal["phrase", "contains", "first-line", "any-line", "exact"]

DEFAULT_SIGNALS = ("end cycle", "stop", "done")

_DECORATION = r"[\W_]*?(?:\d+[.)][\W_]+?)?"  # Markdown, punctuation and a list's number
_WORD_ENDS = r"(?!_*[^\W_]|[-'\u2019][^\W_])"


class Signals:
    """The break signals of a loop, and the way in which they match."""

    def __init__(self, signals: Any, match: BreakMatch) -> None:
        checks.choice("break_match", match, get_args(BreakMatch))
        if isinstance(signals, str) or not isinstance(signals, Iterable):
            signals = () if signals is None else [signals]
        self._match = match
        self.words: dict[str, str] = {}
        for signal in signals:
            if not isinstance(signal, str) or not signal.strip():
                raise ConfigError(
                    f'A break signal must be some text, such as "done", not {signal!r}. '
                    "To never break, pass break_signals=()."
                )
            self.words[signal] = signal.strip().casefold()
        self._are_default = tuple(self.words) == DEFAULT_SIGNALS

    def find(self, reply: str) -> str | None:
        """Return the first of the signals that the reply matches."""
        text = reply.strip().casefold()
        present = {signal: word for signal, word in self.words.items() if word in text}
        for signal, word in present.items():
            if self._match == "contains" or word == text:
                return signal
        if not present or self._match == "exact":
            return None
        if self._match == "phrase":
            return _meant(reply, present)
        lines = text.splitlines()[: 1 if self._match == "first-line" else None]
        for signal, word in present.items():
            if any(_starts_with(line, word) for line in lines):
                return signal
        return None

    def is_denied_in(self, reply: str) -> bool:
        """Say whether a reply says no to a signal, as "Not done yet" does."""
        # Of the defaults only "done" is an approval: "Don't stop at one example" is advice.
        words = ["done"] if self._are_default else self.words.values()
        text = reply.casefold()
        if not (present := [word for word in words if word in text]):
            return False
        from .phrases import denies

        return any(denies(reply, word) for word in present)

    def objects(self, reply: str) -> bool:
        """Say whether a reply that matches no signal finds fault, and does not only advise.

        An observer that was given a word of its own for approval objects by not saying it.
        """
        if not self._are_default:
            return bool(self.words)
        from .phrases import finds_fault

        return finds_fault(reply)


def _meant(reply: str, signals: dict[str, str]) -> str | None:
    from .phrases import read  # its patterns take milliseconds to compile

    readings = {signal: read(reply, word) for signal, word in signals.items()}
    for signal, reading in readings.items():
        if reading == "meant":
            return signal
    for signal, reading in readings.items():
        if reading == "doubtful":
            warn(
                f"An observer's reply has the break signal {signal!r}, but does not clearly mean "
                "it, so the reply is taken as feedback. Ask the observer for the signal on a line "
                "of its own, or have it return a Verdict."
            )
            break
    return None


def _starts_with(line: str, word: str) -> bool:
    from .phrases import ends_in_a_letter, is_taken_back

    ending = _WORD_ENDS if ends_in_a_letter(word) else ""
    found = re.match(_DECORATION + re.escape(word) + ending, line)
    return found is not None and not is_taken_back(found[0], word, line[found.end() :])
