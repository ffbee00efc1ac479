"""A flow's version: a hash of its arguments, its code, and the values that the code reads.

A fingerprint that changes for no reason costs a second evaluation. One that stays after an edit
gives the old flow's results for the new one. So where there is doubt, a value counts.
"""

from __future__ import annotations

import hashlib
import inspect
import os
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, MappingView, Set
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial  # noqa: TID251
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, get_args, get_origin

from ...layers.hooks import hooks_of
from ...values.built import (
    Built,
    arguments_of,
    base_arguments_of,
    constructor_of,
    is_ours,
    library_base,
)
from ...values.errors import ConfigError
from ...values.hints import resolve
from ...values.redaction import redact
from ...values.tables import exported, is_table
from ..base import BaseAgent
from ..structure import Extras, extras_of, outline
from .bytecode import accesses_of, digest_of
from .iterators import sources_of
from .libraries import (
    attributes_of,
    buffer_of,
    content_of,
    has_hidden_content,
    is_live,
    is_record,
    origin_of,
    prose_in,
)
from .secrets import holds_a_key, is_header_with_key, is_surely_secret, without_keys
from .state import MISSING, Scope, State

_SCALARS = (int, float, bool, complex, bytes, range, slice, type(None), type(...))
# Standard modules whose objects only hold a user's own data, such as a namespace or a ChainMap.
_PLAIN_RECORDS = frozenset({"types", "argparse", "collections"})
# Their tables are in memory. In other libraries, a method such as `to_list` may run a query.
_TABLE_LIBRARIES = frozenset({"array", "numpy", "pandas", "polars", "pyarrow"})
_DEEPEST = 12  # of libraries' objects within each other, before the rest is put off
_BOOKKEEPING = re.compile(r"__\w+__|_abc_impl|_recorded_(class|base)|_call_(kind|traits)")


def fingerprint_of(agent: BaseAgent[Any, Any]) -> str:
    return Survey(agent).digest[:32]


class Survey:
    """One walk over all that a flow is made of. It gives the `digest`, and finds the `state`."""

    def __init__(self, agent: BaseAgent[Any, Any]) -> None:
        self.state = State(self._is_followed)
        self._packages: set[str] = set()  # installed ones that the flow's own code is in
        self._folder = ""  # of the file whose function is being read; empty among the arguments
        self._tables: dict[int, tuple[Any, str]] = {}
        self._depth = 0  # how many objects of libraries are round the value that is being read
        self._put_off: list[Any] = []
        known = None
        # A value may be met before the code that changes it, so go round until nothing is new.
        while known != (known := (len(self.state), len(self._packages))):
            self._memo: dict[int, tuple[Any, str]] = {}
            self._agents = 0
            # Code that names the original of an unchanged copy is, for the copy, naming itself.
            for original in extras_of(agent).originals:
                self._memo[id(original)] = original, "agent 1"
            try:
                self.digest = self._hash(agent)
            except RecursionError:
                raise ConfigError(
                    f"{agent.name!r} uses a value that is nested too deeply to fingerprint. "
                    "Pass that value as the call's context= instead."
                ) from None

    def _hash(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            is_path = len(self._folder) > 1 and value.startswith(self._folder)
            return repr(value.removeprefix(self._folder) if is_path else without_keys(value))
        if kind in _SCALARS:
            return hex(value) if kind is int else repr(value)
        if id(value) in self._memo:
            return self._memo[id(value)][1]
        # An agent that is used twice is not the same as two that are alike.
        is_agent = issubclass(kind, BaseAgent)
        self._agents += is_agent
        self._memo[id(value)] = value, f"agent {self._agents}" if is_agent else "itself"
        text = "\0".join(self._describe(value))
        digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
        if not is_agent:
            self._memo[id(value)] = value, digest
        return digest

    def _describe(self, value: Any) -> Iterable[str]:
        kind = type(value)
        if self.state.changes(value):
            return ["state", repr(value.maxlen)] if kind is deque else ["state"]
        if kind is CodeType:
            return [digest_of(value)]
        if issubclass(kind, Built):
            return self._built(value)
        if kind is FunctionType:
            self._adopt(value)
            self.state.read(value)
            return self._function(value)
        if kind is MethodType:
            self._adopt(value.__func__)
            self.state.read(value)
            return [self._method(value.__func__), self._hash(value.__self__)]
        if issubclass(kind, BuiltinMethodType):  # a pattern's methods are of a subclass
            self.state.read(value)
            return [value.__name__, self._hash(value.__self__)]
        if issubclass(kind, partial):
            self.state.read(value)
            return map(self._hash, (value.func, value.args, value.keywords))
        if issubclass(kind, ModuleType):
            return self._module(value) if self._is_followed(value) else [value.__name__]
        if (origin := get_origin(value)) is not None:
            return ["generic", self._hash(origin), *map(self._hash, get_args(value))]
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, str | dict | list | tuple | Enum) and self._is_followed(kind):
            self.state.read_object(value)
            return [self._hash(kind), *self._data(value)]  # it may have methods
        return self._data(value)

    def _module(self, module: ModuleType) -> Iterator[str]:
        """Describe a module that is passed round whole, as in `getattr(prompts, name)`."""
        members = [
            (name, member)
            for name, member in sorted(vars(module).items(), key=_first)
            if not (name.startswith("__") or isinstance(member, ModuleType))
            and not self.state.changes(vars(module), name)
        ]
        return self._named(module, members)

    def _data(self, value: Any) -> Iterable[str]:
        kind = type(value)
        if issubclass(kind, Enum):
            return [kind.__name__, self._hash(value.name), self._hash(value.value)]
        if issubclass(kind, str):
            return [self._hash(str.__str__(value))]
        if issubclass(kind, PurePath):
            return ["path", self._hash(str(value))]
        if issubclass(kind, defaultdict):  # merely reading a key adds it
            items = [(key, item) for key, item in value.items() if item]
            return [self._hash(value.default_factory), *self._named(value, items)]
        if issubclass(kind, dict) or kind.__name__ == "mappingproxy":
            return self._named(value, list(value.items()))
        if self._depth and is_header_with_key(value):
            return ["key"]
        if issubclass(kind, deque):
            return [repr(value.maxlen), *self._named(value, enumerate(list(value)))]
        if issubclass(kind, list | tuple):
            names = getattr(kind, "_fields", None) or range(len(value))
            return self._named(value, zip(names, list(value), strict=False))
        if issubclass(kind, Set):
            return ["set", *sorted(map(self._hash, list(value)))]
        if issubclass(kind, MappingView):
            return map(self._hash, list(value))
        if kind.__module__ == "typing" or issubclass(kind, int | float):
            return [_shown(value)]
        if kind.__module__.partition(".")[0] in _TABLE_LIBRARIES and is_table(value):
            return [self._table(value)]
        return self._object(value)

    def _table(self, table: Any) -> str:
        """Hash a table or an array. It may be large, so that is done once for all the rounds."""
        if id(table) not in self._tables:
            if type(table).__module__ == "numpy" and not table.dtype.hasobject:
                rows = table.dtype.str, table.shape, hashlib.sha256(table.tobytes()).hexdigest()
            else:
                rows = exported(table)
            self._tables[id(table)] = table, self._hash([rows])
        return self._tables[id(table)][1]

    def _named(self, owner: Any, items: Iterable[tuple[Any, Any]]) -> Iterator[str]:
        """Describe attributes, items or arguments, without the keys and the state among them."""
        for name, value in items:
            if not (is_surely_secret(name, value) or self.state.changes(owner, name)):
                yield f"{self._hash(name)}={self._hash(value)}"

    def _built(self, value: Built) -> Iterator[str]:
        cls = type(value)
        self._adopt(cls)
        yield self._hash(cls)
        self.state.read_object(value)
        for arguments in (arguments_of(value), base_arguments_of(value)):
            # What is None is left out, so that a class can gain an option.
            given = [(name, item) for name, item in arguments.items() if item is not None]
            yield from self._named(None, sorted(given, key=_first))
        if not is_ours(cls):
            # Its constructor may have read a file, or someone may have set an attribute since.
            ours = _attributes_set_by(library_base(cls))
            own = [(name, item) for name, item in attributes_of(value) if name not in ours]
            yield from self._named(value, own)
        if isinstance(value, BaseAgent):
            yield from self._extras(value, extras_of(value))

    def _extras(self, agent: BaseAgent[Any, Any], extras: Extras) -> Iterator[str]:
        yield repr((agent.name, extras.description, extras.at_most_once))
        for name, functions in sorted(hooks_of(extras.hooks).items()):
            yield name + self._hash(functions)
        if not is_ours(type(agent)):
            yield self._hash(outline(agent).parts)

    def _object(self, value: Any) -> Iterator[str]:
        cls = type(value)
        if inspect.getattr_static(cls, "call", None) is not None:  # a step
            self._adopt(cls)
        yield self._hash(cls)
        self.state.read_object(value)
        attributes = attributes_of(value)
        if self._is_followed(cls):
            yield from self._named(value, attributes)
            if has_hidden_content(cls):
                yield from self._content(value)
        elif cls.__module__ in _PLAIN_RECORDS:
            yield from self._named(value, attributes)
        elif is_ours(cls):  # a store or a memory is no part of the version, but a policy is
            if callable(value) or (is_record(cls) and cls.__dataclass_params__.frozen):
                yield from self._named(value, attributes)
        elif "__wrapped__" in dict(attributes):  # such as a function under lru_cache
            yield self._hash(value.__wrapped__)
        elif not holds_a_key(cls):
            yield from self._library_object(value)

    def _library_object(self, value: Any) -> Iterator[str]:
        cls = type(value)
        is_installed = origin_of(cls.__module__) == "installed"
        if is_installed:  # its public settings, which count even if it is live
            settings = object if is_record(cls) else (str, int, float, FunctionType)
            public = [pair for pair in attributes_of(value) if not pair[0].startswith("_")]
            yield from self._named(value, [p for p in public if isinstance(p[1], settings)])
        if is_installed and not is_record(cls) and _is_immutable_value(cls):
            yield redact(_shown(value))
        elif not is_live(value):
            yield from self._content(value)
        else:
            yield self._hash(buffer_of(value))
            yield from map(self._hash, sources_of(value))
            if is_installed:
                yield from dict.fromkeys(prose_in(value, self.state.changes))

    def _content(self, value: Any) -> list[str]:
        """Describe what pickling would save. Each node of a document may lead to the next, which
        is too deep for recursion, so the outermost object reads what the deepest have put off."""
        if self._depth >= _DEEPEST:
            self._put_off.append(value)
            return [f"put off {len(self._put_off)}"]
        outer = self._folder
        self._folder = outer or "."  # the library's functions in it are no steps
        self._depth += 1
        pieces = self._parts(value)
        if self._depth == 1:
            for each in self._put_off:  # which grows meanwhile
                pieces += self._parts(each)
            self._put_off.clear()
        self._depth -= 1
        self._folder = outer
        return pieces

    def _parts(self, value: Any) -> list[str]:
        parts, attributes = content_of(value)
        return [*map(self._hash, parts), *self._named(value, attributes)]

    def _class(self, cls: type) -> Iterator[str]:
        if not self._is_followed(cls):
            yield f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"
            return
        yield cls.__name__
        yield from map(self._hash, cls.__bases__)
        if not (cls.__doc__ or "").startswith(f"{cls.__name__}("):  # as a dataclass makes up
            yield repr(vars(cls).get("__doc__"))
        if issubclass(cls, Enum):
            yield from map(self._hash, cls)
        yield from self._annotations(cls)
        for name, field in getattr(cls, "__pydantic_fields__", {}).items():
            told = field.description, field.alias, field.default, field.examples, field.metadata
            yield name + self._hash(told)
        members = {**vars(cls), "__init__": constructor_of(cls)}
        for name, member in sorted(members.items()):
            for attribute in ("__func__", "fget", "func"):  # a static method, a property
                if isinstance(member, staticmethod | classmethod | property | cached_property):
                    member = getattr(member, attribute, member)
            if isinstance(member, FunctionType):
                yield name + self._method(member)
            elif not (_BOOKKEEPING.fullmatch(name) or issubclass(cls, Enum)):
                yield from self._named(cls, [(name, member)])

    def _method(self, function: Any) -> str:
        """Hash a method. What it changes is state only if the flow calls it, unlike a setter's."""
        if not isinstance(function, FunctionType):
            return self._hash(function)
        text = "\0".join(self._function(function)).encode(errors="backslashreplace")
        return hashlib.sha256(text).hexdigest()

    def _function(self, function: FunctionType) -> list[str]:
        code = function.__code__
        scope = Scope(function, {})
        outer = self._folder
        self._folder = os.path.dirname(function.__globals__.get("__file__") or "") or "."
        if self._is_followed(function):
            pieces = [function.__name__, repr(function.__doc__), digest_of(code)]
            pieces += self._named(function, _defaults(function))
            pieces += self._named(function, sorted(vars(function).items()))
            pieces += self._annotations(function)
            pieces += self._outer_values(function, scope)
            pieces += self._imports(function)
        else:
            package = str(function.__globals__.get("__name__")).partition(".")[0]
            pieces = [package, function.__name__]
            if hasattr(function, "__wrapped__"):  # a decorator's own variables are its state
                self._folder = outer
                pieces.append(self._method(function.__wrapped__))
                pieces.append(self._hash(vars(function).get("registry")))  # of `singledispatch`
            else:
                pieces += self._named(None, [(n, scope.outer_value(n)) for n in code.co_freevars])
        self._folder = outer
        return pieces

    def _outer_values(self, function: FunctionType, scope: Scope) -> Iterator[str]:
        """Describe the variables, of closures and of modules, that a function reads."""
        seen = set()
        accesses = accesses_of(function.__code__)
        passed = {path for _, arguments in accesses.calls for path in arguments.values()}
        for path in accesses.reads:
            name, *steps = path
            if name.startswith("__") or self.state.changes(*scope.place_of(name)):
                continue
            value = scope.outer_value(name)
            for step in steps:  # as in `prompts.SHORT`
                if not (type(value) is ModuleType and self._is_followed(value)):
                    break
                module = value
                name = step
                is_state = self.state.changes(module, name) or self.state.changes(
                    vars(module), name
                )
                value = MISSING if is_state else vars(module).get(name, MISSING)
            if type(value) is ModuleType and self._is_followed(value) and path not in passed:
                continue  # only what is read from it counts
            if value is not MISSING and (name, id(value)) not in seen:
                seen.add((name, id(value)))
                yield from self._named(None, [(name, value)])

    def _imports(self, function: FunctionType) -> Iterator[str]:
        """Describe a user's modules that a function imports when it runs, by their text."""
        for name in accesses_of(function.__code__).imports:
            top = name.partition(".")[0]
            with suppress(ImportError, ValueError, AttributeError, OSError):
                # The top package comes first, because finding a module imports its parents.
                if top and top not in self._packages and origin_of(top) != "user":
                    continue
                spec = find_spec(name, function.__globals__.get("__package__"))
                if spec is not None and spec.origin:
                    yield repr(Path(spec.origin).read_bytes().splitlines())

    def _annotations(self, owner: Any) -> Iterator[str]:
        """Describe type hints, since those of tools and outputs are shown to the model."""
        with suppress(NameError):
            for name, hint in inspect.get_annotations(owner).items():
                if isinstance(hint, str) and isinstance(owner, type):
                    module = sys.modules.get(owner.__module__)
                    words = re.findall(r"\w+", hint)
                    hint = hint, [getattr(module, word, None) for word in words]
                elif isinstance(hint, str):
                    hint = hint, resolve(owner, hint)
                yield name + self._hash(hint)

    def _adopt(self, code: Any) -> None:
        """Count the package of a step as the user's own, even if it was installed."""
        module = str(getattr(code, "__module__", ""))
        if not self._folder and origin_of(module) == "installed":
            self._packages.add(module.partition(".")[0])

    def _is_followed(self, code: Any) -> bool:
        """Say whether a function, class or module counts by its code, and not just by name."""
        if isinstance(code, FunctionType):  # a decorator overwrites __module__
            module = str(code.__globals__.get("__name__"))
        else:
            module = str(code.__name__ if isinstance(code, ModuleType) else code.__module__)
        return origin_of(module) == "user" or module.partition(".")[0] in self._packages


def _shown(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def _is_immutable_value(cls: Any) -> bool:
    """Say whether a class compares and hashes by content, as a URL or a timestamp does."""
    return cls.__hash__ not in (None, object.__hash__) and cls.__repr__ is not object.__repr__


@lru_cache
def _attributes_set_by(cls: type) -> frozenset[str]:
    """Return the attributes that one of our classes keeps for itself."""
    names = set(dir(cls))
    for base in cls.__mro__:
        for member in (constructor_of(base), *vars(base).values()):
            for path in accesses_of(member.__code__).writes if inspect.isfunction(member) else ():
                names.update(path[1:2] if path[0] == "self" else ())
    return frozenset(names)


def _defaults(function: FunctionType) -> Iterable[tuple[str, Any]]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)
    return [*positional, *(function.__kwdefaults__ or {}).items()]


def _first(pair: tuple[str, Any]) -> str:
    return pair[0]
