"""What the providers' words for the end of a reply mean."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from typing import Literal, TypeAlias

from ..core.values.errors import ConfigError

FinishKind: TypeAlias = Literal["broken", "overflow", "filtered", "length", "unknown", "stop"]

# The gravest first, since litellm and gateways report a milder word beside the provider's own.
_WORDS: dict[FinishKind, str] = {
    "broken": (
        r".*(error|fail|abort|cancel|malformed|invalid|timeout|insufficient|interrupt).*"
        r"|pause_turn|compaction|repetition|other|(un)?load|incomplete|steered|max_messages"
        r"|unexpected_tool_call|too_many_tool_calls|missing_thought_signature"
        r"|reasoning_deadline_exceeded"
    ),
    "overflow": r"model_context_window_exceeded|model_length",
    "filtered": (
        r"content_filter.*|refusal|guardrail_intervened|sensitive|blocklist|spii|language"
        r"|escalation|pup_limited_disabled|no_image|(image_)?(safety|recitation|prohibited_content)"
        r"|image_other|model_armor|jailbreak"
    ),
    "length": r"length|max_(output_)?tokens|max_len|token_limit|continuation",
    "stop": (
        r"stop(_sequence|_word)?|end(_turn)?|eos(_token)?|completed?|finish(ed)?|normal"
        r"|tool_(calls?|use)|function_call"
    ),
}
FOR_TOOLS = frozenset({"tool_calls", "tool_call", "tool_use", "function_call"})
_GRAVITY: tuple[FinishKind, ...] = ("broken", "overflow", "filtered", "length", "unknown", "stop")
_PATTERNS = {ending: re.compile(words, re.IGNORECASE) for ending, words in _WORDS.items()}


def kind_of(word: str) -> FinishKind:
    """Return the meaning of one finish reason."""
    if word in ("stop", "tool_calls"):
        return "stop"
    if word == "ERROR_TOXIC":
        return "filtered"
    return next((each for each, words in _PATTERNS.items() if words.fullmatch(word)), "unknown")


def gravest(words: Iterable[str], whole: Container[str]) -> tuple[FinishKind, str]:
    """Return the gravest meaning among a reply's finish reasons, and the word that has it.

    `whole` has the words that this server is known to use for a whole answer.
    """
    meanings: list[tuple[FinishKind, str]] = [
        ("stop" if word in whole else kind_of(word), word) for word in words
    ]
    return min(meanings, key=lambda meaning: _GRAVITY.index(meaning[0]))


def checked_finish_reasons(words: Iterable[str]) -> frozenset[str]:
    """Understand a `finish_reasons=` argument."""
    if isinstance(words, Iterable) and not isinstance(words, str):
        found = frozenset(words)
        if all(isinstance(word, str) for word in found):
            return found
    raise ConfigError(f'finish_reasons is a list of texts, such as ["done"], not {words!r}.')
