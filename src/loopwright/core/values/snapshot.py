"""A value's canonical form and hash. Both are part of the stored format: never change them.

A hash is the first 32 hex digits of the SHA-256 of a value's canonical JSON: ASCII, with sorted
keys and no spaces. In that JSON:

- a dataclass or pydantic model is an object, without the fields that are null, false, 0 or empty;
- a tuple is a list, a set a sorted list, an enum its value, and bytes their hex digits;
- an exception is "<error>", and an iterator "<iterator>";
- a value inside itself, or over 100 deep, is "<nested>";
- anything else is pydantic's JSON for it, or else "<ClassName>";
- a list of 16 items or more, in the top four levels, is {"<list>": H}, where H is the whole
  SHA-256 of its items' JSON, each followed by a comma.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, lru_cache
from itertools import chain, compress
from operator import is_, is_not
from typing import Any

from .compact_json import compact_encoder
from .redaction import names_a_secret

SCALARS = frozenset({str, int, float, bool, type(None)})
LONG_LIST = 16  # items in a list whose hash is worth resuming
_DEEPEST = 100
_dumps = compact_encoder(sort_keys=True)
_flat = chain.from_iterable

# Hashing all of a growing list at every step would take quadratic time, so the hashers of the
# latest long lists are kept, to be continued by a list that extends one. With each goes whether
# it holds only texts, for which Python's own comparison is strict, and ten times as fast.
_recent: deque[tuple[list[Any], Any, bool]] = deque(maxlen=4)

# Set in a stored run: gives those of a record's fields that count. See `journal/fields.py`.
COUNTED_FIELDS: ContextVar[Callable[[Any, list[str]], list[str]] | None] = ContextVar(
    "loopwright.fields", default=None
)


def snapshot(value: Any) -> Any:
    """Return a copy in plain JSON values that is the same in every process.

    An object with no such form counts by its class name alone.
    """
    return _Copier(lean=False).copy(value)


def fingerprint(value: Any, rewrite: Callable[[Any], Any] | None = None) -> str:
    """Hash a value. A record's empty fields do not count, so that a class can gain one.

    `rewrite` changes the plain copy that is hashed.
    """
    tree = value if type(value) in SCALARS else _Copier(lean=True).copy(value)
    return _digest(tree if rewrite is None else rewrite(tree))


def capture(value: Any, rewrite: Callable[[Any], Any] | None = None) -> tuple[Any, str]:
    """Return a value's snapshot and its fingerprint, in one pass if it holds no record."""
    if rewrite is not None:
        return snapshot(value), fingerprint(value, rewrite)
    if type(value) in SCALARS:
        return value, _digest(value)
    if type(value) is list and SCALARS.issuperset(map(type, value)):  # such as a chat's history
        return (tree := value.copy()), _digest(tree)
    copier = _Copier(lean=True)
    tree = copier.copy(value)
    return snapshot(value) if copier.left_out else tree, _digest(tree)


def identity(value: Any) -> str:
    """Hash a value with the classes and object ids that `fingerprint` ignores. Never store it."""
    return _digest(_Identifier(lean=False).copy(value))


def hash_of_insides(value: Any) -> str:
    """Hash what the objects with no JSON form in a value were built with, if it has any.

    Only attributes that are named after a parameter of the constructor count, and no secret.
    Others tend to change as an object is used, which a replay does not repeat.
    """
    copier = _Insides(lean=True)
    copier.copy(value)
    return _digest(sorted(copier.found))[:16] if copier.found else ""


def legible(value: Any) -> tuple[Any, bool]:
    """Return a snapshot with bytes as text, and whether it is whole: an iterator shows nothing."""
    copier = _Legible(lean=False)
    return copier.copy(value), copier.is_whole


class ListHash:
    """The hash of a long list of plain values, which needs none of the earlier items to go on."""

    def __init__(self, hasher: Any = None) -> None:
        self._hasher = hasher or _sha256()()

    def plus(self, items: list[Any]) -> ListHash:
        hasher = self._hasher.copy()
        if items:
            hasher.update(f"{_dumps(snapshot(items))[1:-1]},".encode())
        return ListHash(hasher)

    @property
    def stand_in(self) -> dict[str, str]:
        """A value that `fingerprint` takes for the list, in the top four levels."""
        return {"<list>": self._hasher.hexdigest()}


class _Copier:
    def __init__(self, *, lean: bool) -> None:
        self.left_out = False
        self._lean = lean
        self._holders: set[int] = set()

    def copy(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) in self._holders or len(self._holders) > _DEEPEST:
            return "<nested>"
        if type(value) is dict and (not value or _is_flat(value)):  # such as a chat's message
            return value.copy()
        self._holders.add(id(value))
        tree = self._convert(value)
        self._holders.remove(id(value))
        return tree

    def _convert(self, value: Any) -> Any:
        copy = self.copy
        if isinstance(value, (list, tuple)):
            if SCALARS.issuperset(map(type, value)):
                return list(value)
            is_shallow = len(value) >= LONG_LIST and len(self._holders) <= _DEEPEST
            if is_shallow and are_flat(value) and {str}.issuperset(map(type, _flat(value))):
                return list(map(dict.copy, value))
            return list(map(copy, value))
        kind: Any = type(value)
        if (names := _fields_of(kind)) is not None:
            return self._record(value, names)
        if isinstance(value, Mapping):
            return {_key(copy(key)): copy(item) for key, item in value.items()}
        if isinstance(value, set | frozenset):
            return sorted(map(copy, value), key=_dumps)
        if isinstance(value, BaseException):  # a replayed one may differ in class and text
            return self._opaque(value, "error")
        if isinstance(value, Enum):
            return copy(value.value)
        if isinstance(value, bytes | bytearray):
            return value.hex()
        if hasattr(type(value), "model_fields"):
            return self._record(value, [*type(value).model_fields, *(value.model_extra or ())])
        return self._other(value)

    def _record(self, value: Any, names: list[str]) -> dict[str, Any]:
        if self._lean and (counted := COUNTED_FIELDS.get()) is not None:
            every = names
            names = counted(value, names)
            self.left_out |= len(names) < len(every)
        tree = {}
        for name in names:
            item = getattr(value, name, None)
            if type(item) not in SCALARS:
                item = self.copy(item)
            if item or not self._lean:
                tree[name] = item
        self.left_out |= len(tree) < len(names)
        return tree

    def _other(self, value: Any) -> Any:
        if hasattr(value, "__next__"):  # pydantic would use it up
            return self._opaque(value, "iterator")
        from pydantic_core import to_jsonable_python

        try:
            return to_jsonable_python(value, fallback=self._opaque)
        except ValueError:
            return self._opaque(value)

    def _opaque(self, value: Any, word: str = "") -> str:
        return f"<{word or type(value).__name__}>"


class _Identifier(_Copier):
    def _record(self, value: Any, names: list[str]) -> dict[str, Any]:
        return {type(value).__qualname__: super()._record(value, names)}

    def _opaque(self, value: Any, word: str = "") -> str:
        return f"<{id(value)}>"


class _Insides(_Copier):
    def __init__(self, *, lean: bool) -> None:
        super().__init__(lean=lean)
        self.found: list[str] = []

    def _opaque(self, value: Any, word: str = "") -> str:
        code = getattr(type(value).__init__, "__code__", None)
        if code is not None and not word:
            attributes = getattr(value, "__dict__", {})
            for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]:
                spellings = (name, f"_{name}", f"{name}_id", f"_{name}_id")
                held = next((attributes[each] for each in spellings if each in attributes), None)
                if held and type(held) in SCALARS and not names_a_secret(name, held):
                    self.found.append(_digest([name, held]))
        return super()._opaque(value, word)


class _Legible(_Copier):
    is_whole = True

    def _convert(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray):
            return value.decode(errors="replace")
        if isinstance(value, deque):
            return super()._convert(list(value))
        if hasattr(value, "__next__"):
            self.is_whole = False
        return super()._convert(value)


@lru_cache(maxsize=256)
def _fields_of(kind: Any) -> list[str] | None:
    """Return the fields of a dataclass, unless it is also something that has a form of its own."""
    own_forms = (Mapping, set, frozenset, BaseException, Enum, bytes, bytearray, type)
    if issubclass(kind, own_forms) or not is_dataclass(kind):
        return None
    return [field.name for field in fields(kind)]


def _is_flat(table: dict[Any, Any]) -> bool:
    return SCALARS.issuperset(map(type, table.values())) and {str}.issuperset(map(type, table))


def are_flat(items: Sequence[Any], leaves: frozenset[Any] = SCALARS) -> bool:
    """Say whether all these are dicts that hold only `leaves`, with no Python call for each."""
    if not {dict}.issuperset(map(type, items)):
        return False
    return leaves.issuperset(map(type, _flat(map(dict.values, items))))


def _key(tree: Any) -> str:
    return tree if type(tree) is str else _dumps(tree)


def same(a: Any, b: Any) -> bool:
    """Compare plain values strictly: 1, 1.0 and True differ, and so do keys in another order."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is list:
        return len(a) == len(b) and starts_with(a, b)
    if type(a) is dict:
        return list(a) == list(b) and all(map(same, a.values(), b.values()))
    return repr(a) == repr(b) if type(a) is float else bool(a == b)  # JSON tells 0.0 from -0.0


def is_pydantic_model(value: Any) -> bool:
    """Say whether it is an instance of one, without importing pydantic."""
    return hasattr(type(value), "model_fields")


def is_record(value: Any) -> bool:
    """Say whether it is an instance of a dataclass or of a pydantic model."""
    return is_pydantic_model(value) or (is_dataclass(value) and not isinstance(value, type))


def are_equal(one: Any, other: Any) -> bool:
    """Compare any two values of the user's, without raising."""
    try:
        return one is other or (one == other) is True
    except Exception:  # a dict that holds an array or a tensor refuses, each with its own error
        return False


def starts_with(items: list[Any], start: list[Any]) -> bool:
    if len(items) < len(start):
        return False
    if all(map(is_, items, start)):
        return True
    if len(start) < LONG_LIST:
        return all(map(same, items, start))
    # A stored step compares a whole history with its copy. So that this takes no Python call for
    # each item, their contents are compared all together, a level at a time.
    differ = list(map(is_not, items, start))
    ours = list(compress(items, differ))
    theirs = list(compress(start, differ))
    kinds = set(map(type, ours + theirs))
    if kinds not in ({dict}, {list}) or not same(ours[0], theirs[0]):
        return all(map(same, ours, theirs))
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    if kinds == {list}:
        return starts_with(list(_flat(ours)), list(_flat(theirs)))
    values = (list(_flat(map(dict.values, each))) for each in (ours, theirs))
    return list(_flat(ours)) == list(_flat(theirs)) and starts_with(*values)


@cache
def _sha256() -> Any:
    from hashlib import sha256  # slow to import, and most programs never get here

    return sha256


def _digest(tree: Any) -> str:
    # The first two give what the encoder would, at less cost.
    try:
        if type(tree) is int:
            text = str(tree)
        elif type(tree) is list and len(tree) >= LONG_LIST:
            text = f'{{"<list>":"{_list_digest(tree)}"}}'
        else:
            text = _dumps(tree if type(tree) is str else _condensed(tree, 0))
    except ValueError:  # Python refuses to write thousands of decimal digits
        text = _dumps(_in_hex(tree))
    digest: str = _sha256()(text.encode()).hexdigest()
    return digest[:32]


def _in_hex(tree: Any) -> Any:
    if type(tree) is dict:
        return {key: _in_hex(item) for key, item in tree.items()}
    return (
        list(map(_in_hex, tree)) if type(tree) is list else hex(tree) if type(tree) is int else tree
    )


def _condensed(tree: Any, depth: int) -> Any:
    """Replace the long lists near the top with their hashes."""
    if depth >= 4 or type(tree) not in (dict, list):
        return tree
    if type(tree) is list and len(tree) >= LONG_LIST:
        return {"<list>": _list_digest(tree)}
    condensed = tree.copy()
    for key, item in tree.items() if type(tree) is dict else enumerate(tree):
        if item and type(item) not in SCALARS:
            condensed[key] = _condensed(item, depth + 1)
    return condensed


def _list_digest(items: list[Any]) -> str:
    for earlier, state, is_text in tuple(_recent):
        if items[: len(earlier)] == earlier if is_text else starts_with(items, earlier):
            hasher = state.copy()
            done = len(earlier)
            break
    else:
        hasher = _sha256()()
        done = 0
        is_text = True
    if done < len(items):
        added = items[done:]
        hasher.update(f"{_dumps(added)[1:-1]},".encode())
        _recent.appendleft((items, hasher, is_text and {str}.issuperset(map(type, added))))
    return str(hasher.hexdigest())
