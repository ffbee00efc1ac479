"""Classes by name. Only those that are already loaded are found, so nothing is ever imported."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

_PACKAGE = "loopwright"
# Our own classes, once found. A search from `object` visits every class in the process.
_found: dict[tuple[str, tuple[type, ...]], type] = {}


class StandIn:
    """Marks a subclass that a replay made, to stand for its first base."""

    __slots__ = ()


def class_name(kind: type) -> str:
    if StandIn in kind.__bases__:
        kind = kind.__bases__[0]
    return f"{_PACKAGE if _is_ours(kind.__module__) else kind.__module__}:{kind.__qualname__}"


def loaded_class(name: str, *bases: type) -> Any:
    """Return the loaded subclass of one of `bases` that has this name, or `None`."""
    module, _, path = name.partition(":")
    known = (kind for base in bases for kind in _subclasses(base) if StandIn not in kind.__bases__)
    if _is_ours(module):  # the first release wrote the path of the file, which may have moved
        if (path, bases) not in _found:
            named = (kind for kind in known if class_name(kind) == f"{_PACKAGE}:{path}")
            # Making a class with slots leaves behind others of its name, which no module holds.
            if ours := next((kind for kind in named if _held(kind.__module__, path) is kind), None):
                _found[path, bases] = ours
        return _found.get((path, bases))
    found = _held(module, path)
    if isinstance(found, type) and issubclass(found, bases):
        return found
    # It was defined in a function, or in a script that is now imported (or the reverse).
    alike = [
        kind
        for kind in known
        if kind.__qualname__ == path
        and (kind.__module__ in (module, "__main__") or module == "__main__")
    ]
    return alike[-1] if alike else None


def _held(module: str, path: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _subclasses(subclass)


def _is_ours(module: object) -> bool:
    """The library's own classes are stored by name alone, so that its files can move."""
    # Cython makes a metaclass whose `__module__` is a descriptor.
    return isinstance(module, str) and module.partition(".")[0] == _PACKAGE
