"""Telling a model's thoughts from its answer, where both come as one text with tags."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

Part: TypeAlias = tuple[Literal["text", "reasoning"], str]

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<budget:thinking>": "</budget:thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
_PLAIN_WORDS = ("<thinking>", "<thought>", "<reasoning>")  # which prompts use for formats too
_CLOSING = "</think>"  # the one that templates leave a model to write alone
_STARTS = (*_TAGS, _CLOSING)
_LONGEST_LEAD = 200  # blanks before a tag; more is no reason to hold a stream back
# The tag spoken of: in quotes or backticks, or as a word in a sentence.
_MENTION = re.compile(r"""[`'"(*]</think>[`'")*]|[\w:,] </think>(?: [a-z]|[.,;:?)]|\Z)""")


class ThinkTags:
    """Splits a text that comes in pieces, with the same result wherever it is cut.

    Only tags before the answer count, since an answer may speak of them. With `opened`, the text
    is expected to begin inside a thought. A plain word's tag that was `asked` for is a part of the
    answer.
    """

    def __init__(self, *, opened: bool, asked: Callable[[str], bool]) -> None:
        self.closed = False  # a thought has ended
        self._opened = opened
        self._asked = asked
        self._answering = False
        self._closing: str | None = None  # inside a thought
        self._held = ""

    def feed(self, piece: str) -> Iterator[Part]:
        """Yield what is certain after `piece`, holding back what may be the start of a tag."""
        text = self._held + piece
        self._held = ""
        while text:
            if self._answering:
                yield "text", text
                return
            if self._closing is None:
                text = self._begin(text)
                continue
            thought, tag, rest = text.partition(self._closing)
            if tag:
                self._closing = None
                self.closed = True
            else:
                held = _start_of(self._closing, thought)
                thought = thought[: len(thought) - len(held)]
                self._held = held
            if thought:
                yield "reasoning", thought
            text = rest

    def end(self) -> Iterator[Part]:
        """Yield what was held back."""
        held = self._held
        self._held = ""
        if self._closing is None and self.closed:
            held = held.lstrip()
        if held:
            yield "text" if self._closing is None else "reasoning", held

    def _begin(self, text: str) -> str:
        """Decide what begins here, and return the text that is left to read."""
        rest = text.lstrip()
        if len(text) - len(rest) > _LONGEST_LEAD:
            self._answering = True
            return text
        for tag in _STARTS:
            if rest.startswith(tag):
                if tag in _PLAIN_WORDS and self._asked(tag):
                    break
                self._closing = _TAGS.get(tag)
                self.closed |= tag == _CLOSING
                return rest[len(tag) :]
            if tag.startswith(rest):
                self._held = text
                return ""
        if self._opened and not self.closed:
            self._closing = _CLOSING
        else:
            self._answering = True
        return rest if self.closed else text


def _start_of(tag: str, text: str) -> str:
    """Return the end of `text` that may turn out to be `tag`."""
    for index in range(max(len(text) - len(tag) + 1, 0), len(text)):
        if tag.startswith(text[index:]):
            return text[index:]
    return ""


def split(text: str, *, opened: bool, asked: Callable[[str], bool]) -> tuple[str, str]:
    """Return the reasoning and the answer in a whole text."""
    if not opened and not text.lstrip().startswith(_STARTS):
        return "", text
    tags = ThinkTags(opened=opened, asked=asked)
    parts = [*tags.feed(text), *tags.end()]
    thoughts = "".join(part for kind, part in parts if kind == "reasoning")
    return thoughts, "".join(part for kind, part in parts if kind == "text")


def began_in_thought(text: str) -> bool:
    """Whether a text closes a thought that it never opened, as a chat template did that."""
    before, tag, after = text.partition(_CLOSING)
    if not tag or "<think>" in before or before.count("```") % 2:
        return False
    if _MENTION.search(f"{before[-2:]}{tag}{after[:2]}"):
        return False
    in_json = (
        before.lstrip().startswith(("{", "[", '"')) and len(re.findall(r'(?<!\\)"', before)) % 2
    )
    return not in_json
