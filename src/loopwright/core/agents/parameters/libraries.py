"""Looking into the objects of other libraries, Python's own among them.

Most are values, such as a template or an XML tree. All that `pickle` would save of one is its
content, private or not. The others are *live*, such as a client, a lock or a logger. What those
hold differs between processes and changes with use, so only their settings and their prose count.
"""

from __future__ import annotations

import copyreg
import gc
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from importlib.util import find_spec
from typing import Any

from ...values.redaction import redact
from .secrets import is_secret_attribute

Attributes = list[tuple[str, Any]]

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_CACHE = re.compile(r"cache|memo(?!ry)|lazy", re.IGNORECASE)
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/]*@|\?.*")  # where an address may have a key
_LIVE_METHODS = ("close", "aclose", "acquire", "release", "__aenter__", "__next__", "__anext__")
_LIVE_NAMES = ("Client", "Session", "Connection", "Pool")
# Modules, in any package, whose objects are live although they may have none of those methods.
_LIVE_MODULES = frozenset(
    {"thread", "threading", "asyncio", "anyio", "trio", "concurrent", "multiprocessing", "queue"}
    | {"contextvars", "weakref", "weakrefset", "random", "os", "ssl", "http", "logging", "mock"}
    | {"sched", "subprocess", "tempfile", "contextlib", "cachetools"}
)
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")
_IMMUTABLE_TYPE = 1 << 8  # a flag that only types in C have


def origin_of(module: str) -> str:
    """Say where a module is from: "ours", "standard", "installed" or "user"."""
    top = module.partition(".")[0]
    if top == "loopwright":
        return "ours"
    if top == "__main__":
        return "user"
    if (loaded := sys.modules.get(top)) is not None:
        place = vars(loaded).get("__file__") or next(iter(vars(loaded).get("__path__", ())), "")
    else:
        spec = find_spec(top) if top.isidentifier() else None
        place = (spec.origin or "") if spec and spec.has_location else ""
    if "site-packages" in place or "dist-packages" in place:
        return "installed"
    is_standard = place.startswith(_STANDARD_LIBRARY) if place else top in sys.stdlib_module_names
    return "standard" if is_standard else "user"


def is_record(cls: type) -> bool:
    return is_dataclass(cls) or hasattr(cls, "__pydantic_fields__")


def attributes_of(value: Any) -> Attributes:
    """Return an object's own attributes by name, without those that a property has cached."""
    cls = type(value)
    found = {}
    with suppress(AttributeError):
        found = dict(object.__getattribute__(value, "__dict__"))
    for base in cls.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if inspect.ismemberdescriptor(member):
                with suppress(AttributeError):
                    found[name] = member.__get__(value)
    for name in ("__pydantic_extra__", "__pydantic_private__"):
        found |= found.get(name) or {}
    return [
        (name, found[name])
        for name in sorted(found)
        if not _is_cached_property(inspect.getattr_static(cls, name, None))
        and (name == "__wrapped__" or not name.startswith("__"))
    ]


def _is_cached_property(member: Any) -> bool:
    """Many libraries have one of their own."""
    kind = type(member)
    return hasattr(kind, "__get__") and _CACHE.search(kind.__name__) is not None


def is_live(value: Any) -> bool:
    cls = type(value)
    if any(part.lstrip("_") in _LIVE_MODULES for part in str(cls.__module__).split(".")):
        return True
    if cls.__name__.endswith(_LIVE_NAMES) or any(hasattr(cls, name) for name in _LIVE_METHODS):
        return True
    # A lock is there to guard something that changes.
    return any(
        type(item).__module__ in ("_thread", "threading") for _, item in attributes_of(value)
    )


def content_of(value: Any) -> tuple[list[Any], Attributes]:
    """Return what a value would be rebuilt from: its arguments or items, and its attributes."""
    cls: Any = type(value)
    reduce: Any = copyreg.dispatch_table.get(cls)
    has_own_way = any(getattr(cls, name) is not getattr(object, name) for name in _PICKLING)
    if reduce or (has_own_way and not is_record(cls)):
        with suppress(Exception):  # it refuses to be pickled
            reduced = reduce(value) if reduce else cls.__reduce_ex__(value, 4)
            if isinstance(reduced, str):  # the name of a constant
                return [reduced], []
            build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
            parts = [build, arguments, list(items or ()), dict(pairs or ())]
            if type(state) is dict and all(type(name) is str for name in state):
                return parts, _lasting(sorted(state.items()))
            return [*parts, state], []
    if attributes := attributes_of(value):
        return [], _lasting(attributes)
    return held_in_c(value), _lasting(_texts_in_c(value))


def held_in_c(value: Any) -> list[Any]:
    """Return the objects that one of a type in C holds, such as the function of a `cmp_to_key`."""
    if not type(value).__flags__ & _IMMUTABLE_TYPE:
        return []
    own = (type(value), getattr(value, "__dict__", value))
    return [each for each in gc.get_referents(value) if all(each is not other for other in own)]


def _texts_in_c(value: Any) -> Attributes:
    """Return the texts that an object of a type in C shows, such as the format of a `Struct`."""
    found = []
    for name, member in vars(type(value)).items():
        is_field = inspect.isgetsetdescriptor(member) or inspect.ismemberdescriptor(member)
        with suppress(Exception):  # it has no value at present
            if is_field and type(text := getattr(value, name)) is str:
                found.append((name, text))
    return found


def has_hidden_content(cls: type) -> bool:
    """Say whether a class is built on a type in C that pickles what no attribute shows."""
    hooks = (vars(base).get(name) for base in cls.__mro__[:-1] for name in _PICKLING)
    return cls in copyreg.dispatch_table or any(map(inspect.ismethoddescriptor, hooks))


def _lasting(attributes: Attributes) -> Attributes:
    """Leave out the caches and the keys."""
    return [
        (name, item)
        for name, item in attributes
        if not (_is_cache(name) or is_secret_attribute(name, item))
    ]


def _is_cache(name: str) -> bool:
    return bool(_CACHE.search(name)) if name.startswith("_") else name.endswith("cache")


def buffer_of(value: Any) -> Any:
    """Return what a file in memory, a view or an image holds, or `None` for any other object."""
    for name in ("getvalue", "tobytes"):
        if hasattr(type(value), name):
            with suppress(Exception):  # it is closed
                return getattr(value, name)()
    return None


def prose_in(live: Any, is_state: Callable[..., bool]) -> Iterator[str]:
    """Yield a live object's texts of several words, such as the prompts of another library's agent.

    Ids, addresses and keys are single words. A model's name and a client's `base_url` count all
    the same, since they say who answers.
    """
    seen = {id(live): live}
    waiting: list[tuple[Any, Any]] = [(live, _lasting(attributes_of(live)))]
    while waiting:
        owner, items = waiting.pop()
        for name, item in items:
            if id(item) in seen or is_state(owner, name) or is_state(item):
                continue
            if str(name).endswith("base_url"):
                yield redact(_LOGIN_OR_QUERY.sub("", str(item)))
                continue
            if isinstance(item, str):
                is_telling = len(item.split()) > 1 or "model" in str(name)
                if is_telling and not is_secret_attribute(str(name), item):
                    yield redact(item)
                continue
            seen[id(item)] = item
            if isinstance(item, dict):
                waiting.append((item, list(item.items())))
            elif isinstance(item, list | tuple):
                waiting.append((item, list(enumerate(item))))
            elif is_record(type(item)):
                waiting.append((item, _lasting(attributes_of(item))))
