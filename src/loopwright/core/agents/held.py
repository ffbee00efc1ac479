"""Knowing unfinished work again when it turns up in another value.

An output is a plain value, and carries no mark. So a call remembers what its children left
unfinished, and looks for that in what it hands on. It looks by content, because a replay gives
copies where the first run had one object.

Content can also match by chance. In doubt the work is held back, since that is seen at once and a
rejected draft that was sent is not. These matches are known to mean nothing, and do not count:

- what the agent was given, since a draft such as "4" may stand in the task too;
- what lies inside the completed output of another step;
- a bool or an empty value inside something else;
- the other values in the dict of a graph.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import count, islice
from typing import Any

from ..values.cached import cached_property
from ..values.result import Result
from ..values.snapshot import SCALARS, are_equal
from ..values.text import to_text
from ..values.traits import Shape
from ..values.verdict import Verdict

REMEMBERED = 1000  # an endless loop must not grow
_DEEPEST = 3  # how far into nested values work is looked for
_SHORT = 20  # a text of fewer characters may be part of another by chance
_MOST_FIELDS = 50  # of one draft, that are looked for
_APART = "\0"  # between two texts, so that no match spans both
_WORD = re.compile("[a-z0-9]+")
_SEQUENCES = (list, tuple, set, frozenset)


class Held:
    """One piece of unfinished work.

    Attributes:
        step: The result that tells how the work ended.
        work: Its output, which a guard may take out of that result later.
        given: The message that the work was made from.
        may_go_on: Whether the flow has said that any step may have it.
        verdict: The rejection by a judge that the flow itself ran, outside any loop.
        was_under_review: Whether the steps of a loop could have it, to revise it.
    """

    def __init__(
        self, step: Result[Any], given: Any, may_go_on: bool = False, verdict: Verdict | None = None
    ) -> None:
        self.step = step
        self.work = step.output
        self.given = given
        self.may_go_on = may_go_on
        self.verdict = verdict
        self.was_under_review = False
        self._whole = _Sought(self.work)
        # A list is not taken apart: it is rejected for one bad item, and the others may be good.
        found = () if isinstance(self.work, _SEQUENCES) else _fields_of(_at_fault(step))
        self._fields = list(map(_Sought, islice(found, _MOST_FIELDS)))

    @cached_property
    def clues(self) -> dict[str, list[str]]:
        """Texts of which one is in the `sketch` of any value that holds the work.

        With each are the words that such a sketch is sure to have whole.
        """
        parts = [self._whole, *self._fields]
        if not isinstance(self.work, str):
            # An equal value has the same first field. With none, any value may be equal.
            parts.append(_Sought(next(_fields_of([self.work], 0), "")))
        clues = {}
        for part in parts:
            for clue in {_plain(part.text), *(part.escaped if part.is_long else ())}:
                words = _WORD.findall(clue)
                may_run_on = part.is_long or not part.text.isascii()  # into the text round it
                clues[clue] = words[1:-1] if may_run_on else words
        return clues

    def is_in(self, contents: Contents) -> bool:
        """Say whether a value holds the work or one of its fields."""
        return self.is_whole_in(contents) or self.has_field_in(contents)

    def is_whole_in(self, contents: Contents) -> bool:
        if contents.value is self.work:
            return True
        if not _is_telling(self.work):
            return is_equal(contents.value, self.work)
        if not contents.has(self._whole):
            return False
        return is_equal(contents.value, self.work) or not Contents(self.given).has(self._whole)

    def has_field_in(self, contents: Contents, others: Collection[Any] = ()) -> bool:
        """Say whether a value was taken from the work's fields, as `draft.body` is.

        A short text or a number counts only if it is the whole value, and no field counts that
        one of these outputs of other steps has too.
        """
        for field in self._fields:
            if contents.has(field) if field.is_long else is_equal(contents.value, field.value):
                sources = (other for other in others if not is_equal(other, self.work))
                if not any(Contents(source).has(field) for source in (self.given, *sources)):
                    return True
        return False


class Pieces:
    """The latest pieces of work, filed so that a value need be searched for only a few.

    A function may await thousands of agents, and searching each message for each piece would cost
    the square of that. So each clue to a piece is filed under its rarest word.
    """

    def __init__(self) -> None:
        self._filed: dict[Held, tuple[int, set[str]]] = {}  # when each came, and under which words
        self._by_word: dict[str, set[Held]] = {}
        self._counter = count()

    def add(self, held: Held) -> None:
        words = set()
        for choices in held.clues.values():
            words.add(min(choices, key=lambda word: len(self._by_word.get(word, ())), default=""))
        for word in words:
            self._by_word.setdefault(word, set()).add(held)
        self._filed[held] = next(self._counter), words
        if len(self._filed) > REMEMBERED:
            self.remove(next(iter(self._filed)))

    def remove(self, held: Held) -> None:
        for word in self._filed.pop(held)[1]:
            self._by_word[word].remove(held)
            if not self._by_word[word]:
                del self._by_word[word]

    def suspects(self, contents: Contents) -> list[Held]:
        """Return, oldest first, the pieces that a value may hold. It holds no other."""
        sketch, words = contents.sketch()
        filed = (held for word in ("", *words) for held in self._by_word.get(word, ()))
        found = {held for held in filed for clue in held.clues if clue in sketch}
        return sorted(found, key=lambda held: self._filed[held][0])


class _Sought:
    """A value to look for, with the forms that it may have in a text."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.is_long = isinstance(value, str) and len(value.strip()) >= _SHORT

    @cached_property
    def text(self) -> str:
        return to_text(self.value)

    @cached_property
    def plain(self) -> str:
        return _plain(self.value)

    @cached_property
    def escaped(self) -> set[str]:
        """The text as JSON would have it."""
        forms = (json.dumps(self.value.strip(), ensure_ascii=each) for each in (True, False))
        return {_plain(form[1:-1]) for form in forms}


class Contents:
    """A value, taken apart once so that it can be searched for many pieces of work.

    What lies inside one of the `others`, which are outputs of other steps, is left out.
    """

    def __init__(self, value: Any, others: Collection[Any] = ()) -> None:
        self.value = value.output if isinstance(value, Result) else value
        self._other_texts = [other for other in others if isinstance(other, str)]
        self._skipped = set(map(id, others))
        self._texts: dict[str, None] = {}  # a set that keeps its order
        self._objects: list[Any] = []  # all that is no text
        self._add(self.value, 0)

    def has(self, sought: _Sought) -> bool:
        """Say whether the value is this one, quotes it, or has it as an item or a field."""
        work = sought.value
        if isinstance(work, str):
            return work in self._texts or self._quotes(sought)
        for each in self._objects:
            if each is work or (id(each) not in self._skipped and is_equal(each, work)):
                return True
        return bool(self._texts) and type(work) not in SCALARS and sought.text in self._texts

    def sketch(self) -> tuple[str, set[str]]:
        """Return its texts and numbers as one, down to its deepest items' fields, and the words."""
        text = _APART.join(map(to_text, _fields_of([self.value], -_DEEPEST)))
        plain = _plain(text)
        words = set(_WORD.findall(plain))
        if not text.isascii():  # "ß" ends a word for `_has_words`, but its plain form does not
            words.update(_WORD.findall(text.encode("ascii", "replace").decode().lower()))
        return plain, words

    def _quotes(self, sought: _Sought) -> bool:
        if not sought.plain:
            return False
        if sought.plain not in self._plain_text:
            is_json = sought.is_long and self._has_escapes
            return is_json and any(form in self._plain_text for form in sought.escaped)
        text = self._text
        for other in self._other_texts:
            if other in text and _plain(other) != sought.plain and sought.plain in _plain(other):
                text = text.replace(other, _APART)
        if sought.is_long:
            return sought.plain in _plain(text)
        return _plain(text) == sought.plain or _has_words(text, sought.value.strip())

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, Result):
            value = value.output
        if isinstance(value, str):
            self._texts[value] = None
            return
        self._objects.append(value)
        if depth < _DEEPEST and not (id(value) in self._skipped or isinstance(value, Verdict)):
            for item in _items(value):
                self._add(item, depth + 1)

    @cached_property
    def _text(self) -> str:
        return _APART.join(self._texts)

    @cached_property
    def _plain_text(self) -> str:
        return _plain(self._text)

    @cached_property
    def _has_escapes(self) -> bool:
        return "\\" in self._text


def holds(value: Any, *works: Any) -> bool:
    """Say whether `value` is one of these, quotes one, or has one as an item or a field."""
    return any(map(Contents(value).has, map(_Sought, works)))


def rejection_of(draft: Any) -> Result[Any]:
    """Return a result for a draft that was rejected by the flow itself, and not in a step."""
    ending = Result(draft)
    ending.completed = False
    ending.rejected = True
    return ending


def _at_fault(step: Result[Any]) -> Any:
    """Return a step's output, without the good values if it is the dict of a graph."""
    if not isinstance(step.output, dict):
        return step.output
    source: Result[Any] | None = step
    # Not through a function, whose children a replay may skip.
    while source is not None and source.shape not in (Shape.GRAPH, Shape.FUNCTION):
        source = source.source
    good = () if source is None else source.span.good_values
    return {name: value for name, value in step.output.items() if name not in good}


def _plain(text: str) -> str:
    """Return a text without its case and its spacing, a change of which is no rewrite."""
    return " ".join(text.casefold().split())


def _has_words(text: str, words: str) -> bool:
    """Say whether a text has these whole: "No" is not in "Nothing", nor "draft 1" in "draft 12"."""
    if not (words[0] + words[-1]).isascii():  # a script that may put no spaces between words
        return words in text
    before = "(?<![A-Za-z0-9])" if words[0].isalnum() else ""
    after = "(?![A-Za-z0-9])" if words[-1].isalnum() else ""
    return re.search(before + re.escape(words) + after, text) is not None


def is_equal(a: Any, b: Any) -> bool:
    """Say whether two values are of one type and equal."""
    return type(a) is type(b) and are_equal(a, b)


def _is_telling(value: Any) -> bool:
    """Say whether a value says enough to be known again inside another."""
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, (dict, *_SEQUENCES)):
        return bool(value)
    return not isinstance(value, bool)


def _fields_of(value: Any, depth: int = 1) -> Iterator[Any]:
    """Yield the texts and numbers in a value."""
    for item in _items(value):
        if isinstance(item, Result):
            item = item.output
        if type(item) not in SCALARS and not isinstance(item, str):
            if depth < _DEEPEST:
                yield from _fields_of(item, depth + 1)
        elif item is not None and _is_telling(item):
            yield item


def _items(value: Any) -> Collection[Any]:
    if type(value) in SCALARS:
        return ()
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, _SEQUENCES):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in fields(value)]
    # A pydantic model, which is known without importing pydantic.
    return vars(value).values() if hasattr(type(value), "model_fields") else ()
