"""A package's names that are imported at first use, so that a program loads only what it needs."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(
    package: dict[str, Any], /, **modules: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for a module's globals.

    Each keyword is a module of its package, with its names between spaces.
    """
    homes = {name: module for module, names in modules.items() for name in names.split()}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        module = import_module(f".{homes[name]}", package["__package__"])
        return package.setdefault(name, getattr(module, name))

    return get, lambda: sorted({*package, *homes})
