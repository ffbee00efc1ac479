"""Where a flow has an agent, in words that hold in another process too.

A nameless agent's conversation, and an agent's own `Memory()`, belong to an object. A resume builds
new objects, and must give each the conversation of the one that stood in its place. That place is
the names of the parts that lead to it or, if only a function calls it, the variables that do.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..kernel.call import Call
from ..layers.memory.conversation import Speaker, is_short_lived
from ..values.built import is_ours
from ..values.snapshot import SCALARS, fingerprint

_MOST_OBJECTS = 2000  # that are looked into, nearest first
_MOST_ITEMS = 200  # a larger container is data

Named = Iterator[tuple[str, Any]]


def agents_of(call: Call) -> Named:
    """Yield a flow's parts at every depth, and then the model agents that their code refers to."""
    parts = list(_parts_of(call.agent))
    yield from parts
    waiting = deque(parts)
    seen = {id(part) for _, part in parts}
    while waiting and len(seen) < len(parts) + _MOST_OBJECTS:
        place, holder = waiting.popleft()
        for name, value in _held_by(holder):
            if type(value) in SCALARS:
                continue
            # One that a step has made is not there when a resume skips that step.
            if isinstance(value, Speaker) and not is_short_lived(value, call):
                yield f"@{fingerprint([place, name])[:16]}", value  # a dict's key may be private
            if id(value) not in seen:
                seen.add(id(value))
                waiting.append((f"{place}.{name}", value))


def _parts_of(flow: Any) -> Named:
    """Yield each part once. Indexes would not do, since a deploy may put a new step first."""
    waiting: list[tuple[str, Any]] = [("", flow)]
    seen = set()
    while waiting:
        place, agent = waiting.pop()
        if id(agent) not in seen:
            seen.add(id(agent))
            yield place, agent
            namesakes: Counter[str] = Counter()
            for part in getattr(agent, "parts", ()):
                namesakes[part.name] += 1
                waiting.append((f"{place}/{part.name} {namesakes[part.name]}", part))


def _held_by(holder: Any) -> Named:
    """Yield what an object refers to, and run none of its code. Ours keep the user's as source."""
    kind = type(holder)
    if kind is FunctionType:
        yield from _variables_of(holder)
    elif kind is MethodType:
        yield from (("self", holder.__self__), ("function", holder.__func__))
    elif kind is partial:
        yield from (("function", holder.func), ("args", holder.args), ("named", holder.keywords))
    elif kind in (dict, list, tuple):
        if len(holder) <= _MOST_ITEMS:
            items = list(holder.items() if kind is dict else enumerate(holder))
            yield from ((str(key), item) for key, item in items if type(key) in SCALARS)
    elif not issubclass(kind, (type, ModuleType)):
        attributes: dict[str, Any] = {}
        with suppress(AttributeError):
            attributes = dict(object.__getattribute__(holder, "__dict__"))
        if is_ours(kind):
            yield "source", attributes.get("_source")
            yield from _parts_of(holder)
            return
        yield from attributes.items()
        for base in kind.__mro__[:-1]:
            yield from () if is_ours(base) else list(vars(base).items())


def _variables_of(function: FunctionType) -> Named:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            yield name, cell.cell_contents
    yield "defaults", function.__defaults__
    yield "named defaults", function.__kwdefaults__
    names = list(dict.fromkeys(_names_in(code)))
    for name in names:
        yield name, (value := function.__globals__.get(name))
        if type(value) is ModuleType:  # as in `agents.writer`
            yield from ((f"{name}.{each}", vars(value).get(each)) for each in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)
