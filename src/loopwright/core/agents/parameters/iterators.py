"""What an iterator or a generator gives, apart from how far it has got.

Running a flow moves them on, and must not change its fingerprint. They have no attributes, and
newer Pythons refuse to pickle most, so they are read by what the garbage collector sees them hold.
One that has come to its end may have let go of that, and its fingerprint then does change.
"""

from __future__ import annotations

import gc
import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from operator import length_hint
from types import AsyncGeneratorType, FunctionType, GeneratorType
from typing import Any

from .bytecode import accesses_of
from .libraries import held_in_c

_MODULES = ("builtins", "itertools", "collections", "_collections")
_MOST_ITEMS = 1_000_000  # that are listed; a range may have far more


def sources_of(value: Any) -> list[Any]:
    """Return what one of Python's own iterators draws on. Any other object has nothing."""
    cls = type(value)
    if cls in (GeneratorType, AsyncGeneratorType):
        return _call_of_generator(value)
    if cls.__module__ not in _MODULES or not isinstance(value, Iterator):
        return []
    held = held_in_c(value)
    if cls is itertools.cycle:
        return _items_of_cycle(*held)
    if cls is itertools.count:
        return held[-1:]  # its step. Its start cannot be told from its position
    if cls.__name__ == "range_iterator":
        rest: Any = value.__reduce__()[1][0]
        return [rest.stop, rest.step]
    # The first is its data or its function. Later ones may be its latest item, as in a `zip`.
    later = () if cls is itertools.chain else held[1:]
    return [*held[:1], *(each for each in later if callable(each) or isinstance(each, Iterator))]


def _items_of_cycle(*held: Any) -> list[Any]:
    """A cycle holds the items that it has given and, in its first round, their source."""
    *sources, given = held
    for source in sources:
        # Such as a `list_iterator`. To read on in any other would use it up, or run a user's code.
        name = type(source).__name__
        is_plain = name.endswith(("_iterator", "keyiterator", "valueiterator", "itemiterator"))
        if is_plain and name != "callable_iterator" and length_hint(source) < _MOST_ITEMS:
            with suppress(Exception):  # such as a dict whose size has changed
                return [*given, *copy(source)]
    return sources or list(given)


def _call_of_generator(generator: Any) -> list[Any]:
    frame = generator.gi_frame if type(generator) is GeneratorType else generator.ag_frame
    if frame is None:
        return [generator.__name__]
    code = frame.f_code
    names, star, stars, values = inspect.getargvalues(frame)
    arguments = {name: values[name] for name in (*names, star, stars) if name and name in values}
    for name in accesses_of(code).rebound:
        if isinstance(arguments.get(name), int | float):  # a position, as in `number += 1`
            del arguments[name]
    held = gc.get_referents(generator)
    function = next((f for f in held if type(f) is FunctionType and f.__code__ is code), None)
    return [code, arguments] if function is None else [partial(function, **arguments)]
