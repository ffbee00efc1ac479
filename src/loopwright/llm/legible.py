"""Making sure that a model is sent a value itself, and not its name or a clipped `repr`."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, MappingView, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from io import IOBase
from operator import is_
from pathlib import PurePath
from typing import Any, cast

from ..core.values.errors import ConfigError
from ..core.values.messages import File, Image, Message
from ..core.values.result import Result
from ..core.values.snapshot import is_pydantic_model
from ..core.values.tables import exported, is_table

_DEEPEST = 60  # as for `to_plain`, which writes "..." below that
_AS_THEY_ARE = (str, int, float, type(None), Enum, BaseException)


class IllegibleError(ConfigError):
    """A value has no form that a model could read, or could be meant in two ways."""


class Legible:
    """Rewrites one value so that its text is whole. A part that needs no change stays as it is.

    Attributes:
        attached: The pictures and files that it held. A label such as `[picture 1]` has the place
            of each.
    """

    def __init__(self, tool: str | None) -> None:
        self.attached: list[Image | File] = []
        self._tool = tool  # that returned the value, if it is not a message

    def of(self, value: Any, depth: int = 0, *, is_field: bool = False) -> Any:
        if isinstance(value, _AS_THEY_ARE):
            return value
        if depth > _DEEPEST:
            raise self._refusal(f"a value nested over {_DEEPEST} deep", "Flatten it.")
        if type(value) is dict:  # with lists, nearly all that there is in a large value
            return self._named(value, value, depth, is_field)
        if type(value) is list:
            return self._listed(value, value, depth, is_field)
        if isinstance(value, Image | File):
            self.attached.append(value)
            number = sum(type(each) is type(value) for each in self.attached)
            return f"[{'picture' if isinstance(value, Image) else 'file'} {number}]"
        if isinstance(value, Result):
            return self.of(value.output, depth + 1, is_field=is_field)
        if isinstance(value, bytes | bytearray | memoryview):
            return self._decoded(bytes(value))
        self._refuse_if_ambiguous(value, depth, is_field)
        if isinstance(value, Mapping):
            return self._named(value, dict(value), depth, is_field)
        if isinstance(value, list | tuple | Set | deque | MappingView):
            items = list(cast(Iterable[Any], value))
            has_json_form = isinstance(value, list | tuple | set | frozenset)
            return self._listed(value if has_json_form else items, items, depth, is_field)
        if not isinstance(value, type):
            if (record := _fields_of(value)) is not None:
                return self._named(value, record, depth, True)
            if is_table(value):
                return self.of(exported(value), depth + 1, is_field=True)
        return self._printable(value)

    def _listed(self, value: Any, given: list[Any], depth: int, is_field: bool) -> Any:
        items = [self.of(item, depth + 1, is_field=is_field) for item in given]
        return value if all(map(is_, items, given)) else items

    def _named(self, value: Any, given: dict[Any, Any], depth: int, is_field: bool) -> Any:
        items = {key: self.of(item, depth + 1, is_field=is_field) for key, item in given.items()}
        return value if all(map(is_, items.values(), given.values())) else items

    def _decoded(self, data: bytes) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError:
            fix = "Use Image.from_bytes(data) or File.from_bytes(data), or decode them."
            raise self._refusal("bytes that are not UTF-8 text", fix) from None

    def _refuse_if_ambiguous(self, value: Any, depth: int, is_field: bool) -> None:
        if isinstance(value, IOBase):
            raise self._refusal("an open file", "Use its read(), or File.from_file(path).")
        if isinstance(value, Iterator | AsyncIterable):  # reading it uses it up, and may not end
            raise self._refusal(f"a {type(value).__name__}", "Make a list of its items.")
        # A tool that lists a folder means the names, and so does a record with a path in it.
        if self._tool is not None or is_field:
            return
        if isinstance(value, PurePath):
            fix = "Use File.from_file(path) or Image.from_file(path), or str(path) for the name."
            raise self._refusal("a path", fix)
        if isinstance(value, Message) and depth == 1:
            fix = "To go on with a conversation, give the calls one Memory. Or pass it as a text."
            raise self._refusal("a list of Messages", fix)

    def _printable(self, value: Any) -> Any:
        """Refuse an object whose `repr` stands for its text, and admits to leaving things out."""
        if not any("__str__" in vars(kind) for kind in type(value).__mro__[:-1]):
            shown = repr(value)
            if (shown.startswith("<") and " " in shown) or "..." in shown:
                fix = "Use a text, a dict or a dataclass, or give the class a __str__."
                raise self._refusal(f"an object of type {type(value).__name__}", fix)
        return value

    def _refusal(self, what: str, fix: str) -> IllegibleError:
        source = f", which the tool {self._tool!r} returned" if self._tool else ""
        return IllegibleError(f"A model cannot be sent {what}{source}. {fix}")


def _fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass or a pydantic model."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if not hasattr(type(value), "model_dump"):
        return None
    # The dump obeys the model's own serializers, but makes a dict of a picture.
    return {
        name: own if _has_attachment(own := getattr(value, name, None)) else dumped
        for name, dumped in _named_dump(value).items()
    }


def _named_dump(model: Any) -> dict[str, Any]:
    dump = model.model_dump()
    return dump if isinstance(dump, dict) else {"root": dump}


def _has_attachment(value: Any) -> bool:
    if is_pydantic_model(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_has_attachment, value))
    return isinstance(value, Image | File)
