"""Telling a flow's settings from its state.

A step may read `PROMPTS["short"]` and append to `LOG`. Both are values outside it, but the first
is part of the flow's version and the second is not. Their types cannot tell them apart, and
neither can the time of asking, since another process may have run the flow already. So state is
whatever the flow's own code changes, and that is read from the code.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from inspect import getattr_static
from io import IOBase
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from ...values.built import Built
from .bytecode import Item, Path, accesses_of
from .libraries import origin_of

_CONTAINERS = (list, dict, set, deque, bytearray, IOBase)
_CHANGING_METHODS = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate"}
    | {"subtract", "move_to_end", "__setitem__", "write", "writelines"}
)
_CHANGING_FUNCTIONS = (heapq.heappush, heapq.heappop)
_ENTRY_POINTS = (
    *("handle", "orchestrate", "call", "complete", "prepare", "think", "use_tools", "__call__"),
    *("__enter__", "__exit__", "__aenter__", "__aexit__", "__getitem__", "__next__"),
)
MISSING: Any = object()


class State:
    """The places that the code seen so far changes, and the agents that it refers to."""

    def __init__(self, is_followed: Callable[[Any], bool]) -> None:
        self.referred: dict[int, tuple[Built, str]] = {}  # each with the function that does so
        self._is_followed = is_followed
        # The values keep each object alive, so that its id stays its own.
        self._changed: dict[tuple[int, Any], Any] = {}
        self._seen: dict[tuple[Any, ...], Any] = {}

    def __len__(self) -> int:
        return len(self._changed)

    def changes(self, owner: Any, name: Any = ...) -> bool:
        """Say whether the code changes a container or, given a name, one attribute or item."""
        return (id(owner), name) in self._changed

    def read_object(self, value: Any) -> None:
        """Read the methods by which the library, or Python itself, would use an object."""
        defined: set[str] = set()  # most have few of them, and a static look-up is slow
        for cls in type(value).__mro__:
            defined.update(vars(cls))
        with suppress(AttributeError):
            defined.update(object.__getattribute__(value, "__dict__"))
        for name in _ENTRY_POINTS:
            if name in defined and isinstance(method := _attribute(value, name), MethodType):
                self.read(method)

    def read(self, function: Any, given: Mapping[int | str, Any] | None = None) -> None:
        """Note what a function changes. `given` are its known arguments, by place or by name."""
        given = given or {}
        if isinstance(function, MethodType):
            self.read(function.__func__, _after([function.__self__], given))
            self._read_library_method(function)
        elif isinstance(function, partial):
            self.read(function.func, _after(function.args, given) | function.keywords)
        elif isinstance(function, BuiltinMethodType):
            if function in _CHANGING_FUNCTIONS and 0 in given:
                self._note(given[0])
            elif function.__name__ in _CHANGING_METHODS:
                self._note(function.__self__)
        elif callable(function):
            is_function = type(function) is FunctionType
            look_up = getattr if is_function else getattr_static
            if (wrapped := look_up(function, "__wrapped__", None)) is not None:
                self.read(wrapped, given)
            key = (id(function), *((at, id(value)) for at, value in given.items()))
            is_new = is_function and key not in self._seen
            if is_new and self._is_followed(function):
                self._seen[key] = function, given
                self._read_code(function, given)

    def _read_code(self, function: FunctionType, given: Mapping[int | str, Any]) -> None:
        accesses = accesses_of(function.__code__)
        scope = Scope(function, given)
        for path in accesses.writes:
            if len(path) == 1:
                self._note(*scope.place_of(path[0]))
            self._note_growth(scope, path)
            for owner in scope.values_at(path[:-1]):
                self._note(owner, path[-1].key if isinstance(path[-1], Item) else path[-1])
                if isinstance(path[-1], Item):
                    self.read(_attribute(owner, "__setitem__"))
        for path in accesses.reads:
            if len(path) > 1 and path[-1] in _CHANGING_METHODS:
                self._note_growth(scope, path)
                for owner in scope.values_at(path[:-1]):
                    if isinstance(owner, _CONTAINERS):
                        self._note(owner)
            for value in scope.values_at(path):
                if isinstance(value, Built) and value is not given.get(0):
                    self.referred[id(value)] = value, function.__name__
                if isinstance(value, FunctionType | MethodType | partial):
                    self.read(value)
        for path, arguments in accesses.calls:
            known = {at: value for at, p in arguments.items() for value in scope.values_at(p)}
            if path == ("print",) and "file" in known:
                self._note(known["file"])
            for callee in scope.values_at(path) if known else ():
                self.read(callee, known)

    def _read_library_method(self, method: MethodType) -> None:
        """Note what a library's method fills in on its own object: a lazy value, a log or a count.

        Such an attribute starts blank. A write to any other may be on a path that the flow never
        takes, like that of `inplace=True`, and must not hide the object's content.
        """
        function: Any = method.__func__
        owner: Any = method.__self__
        key = (id(function), id(owner))
        if key in self._seen or type(function) is not FunctionType or self._is_followed(function):
            return
        self._seen[key] = method
        code = function.__code__
        if not code.co_argcount or origin_of(str(function.__module__)) == "ours":
            return
        accesses = accesses_of(code)
        scope = Scope(function, {0: owner})
        reads = [path for path in accesses.reads if path[0] == code.co_varnames[0]]
        writes = [path for path in accesses.writes if path[0] == code.co_varnames[0]]
        writes += (path for path in reads if len(path) > 2 and path[-1] in _CHANGING_METHODS)
        cls: type = type(owner)
        for path in writes:
            if len(path) > 1 and path[1] in _blanks_of(cls):
                self._note(owner, path[1])
        for path in reads:
            for value in scope.values_at(path):
                if isinstance(value, MethodType):
                    self._read_library_method(value)

    def _note_growth(self, scope: Scope, path: Path) -> None:
        """Note each defaultdict on the way to a change: it makes the item that is changed."""
        for length in range(1, len(path) - 1):
            for owner in scope.values_at(path[:length]):
                if isinstance(owner, defaultdict):
                    self._note(owner)

    def _note(self, owner: Any, name: Any = ...) -> None:
        self._changed[id(owner), name] = owner


class Scope:
    """The values that a function's names stand for. Looking them up runs none of a user's code."""

    def __init__(self, function: FunctionType, given: Mapping[int | str, Any]) -> None:
        code = function.__code__
        names = code.co_varnames[: code.co_argcount]
        self._globals = function.__globals__
        self._global_names = accesses_of(code).globals
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._arguments = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        self._arguments |= function.__kwdefaults__ or {}
        for at, value in given.items():
            if isinstance(at, str) or at < len(names):
                self._arguments[at if isinstance(at, str) else names[at]] = value

    def place_of(self, name: str) -> tuple[Any, Any]:
        """Return where a variable of an outer scope is kept, as `State.changes` takes it."""
        return (self._cells[name], ...) if name in self._cells else (self._globals, name)

    def outer_value(self, name: str) -> Any:
        if name in self._cells:
            with suppress(ValueError):  # not yet assigned
                return self._cells[name].cell_contents
        return self._globals.get(name, MISSING) if name in self._global_names else MISSING

    def values_at(self, path: Path) -> list[Any]:
        """Return all that a path may lead to."""
        if not path:
            return []
        name, *steps = path
        values = [self._arguments[name] if name in self._arguments else self.outer_value(name)]
        for step in steps:
            values = [found for value in values for found in _step(value, step)]
        return [value for value in values if value is not MISSING]


@lru_cache
def _blanks_of(cls: type) -> frozenset[str]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    functions = (each.__func__ if isinstance(each, classmethod) else each for each in members)
    codes = (each.__code__ for each in functions if type(each) is FunctionType)
    return frozenset(name for code in codes for name in accesses_of(code).blanks)


def _step(owner: Any, step: str | Item) -> Iterator[Any]:
    if not isinstance(step, Item):
        yield _attribute(owner, step)
    elif isinstance(owner, dict) and step.key is not ...:
        yield dict.get(owner, step.key, MISSING)
    elif isinstance(owner, dict | list | tuple):
        items = list(owner.values() if isinstance(owner, dict) else owner)
        yield from (item for item in items if not isinstance(item, str | int | float))


def _attribute(owner: Any, name: str) -> Any:
    found = MISSING if owner is MISSING else getattr_static(owner, name, MISSING)
    is_class = isinstance(owner, type)
    if isinstance(found, staticmethod):
        return found.__func__
    if isinstance(found, classmethod):
        return MethodType(found.__func__, owner if is_class else type(owner))
    if is_class or found is MISSING or found is not getattr_static(type(owner), name, None):
        return found
    if isinstance(found, MemberDescriptorType):  # a slot
        return getattr(owner, name, MISSING)
    if isinstance(found, property) and found.fget is not None:
        return MethodType(found.fget, owner)
    return MethodType(found, owner) if isinstance(found, FunctionType) else found


def _after(first: Any, given: Mapping[int | str, Any]) -> dict[int | str, Any]:
    """Return the known arguments of a call, with some more in front."""
    moved = {at + len(first) if isinstance(at, int) else at: value for at, value in given.items()}
    return {**dict(enumerate(first)), **moved}
