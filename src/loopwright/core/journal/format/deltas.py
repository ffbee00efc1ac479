"""Storing only what a step added to its input, so that a growing value is not stored again.

A replayed step is given its input anew, so an entry refers to that and never to another entry.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...values.snapshot import same, snapshot, starts_with

Path = list[str | int]
Sources = dict[type, list[tuple[Path, Any]]]  # the parts of an input that are worth sharing
_SHORTEST: dict[type, int] = {list: 4, dict: 16, str: 256}
_DEEPEST = 3
_WIDEST = 8  # a longer list is data, not a structure to look into


def pack(value: Any, given: Any) -> tuple[Any, list[Any]]:
    """Return `value` without the parts of `given` that it extends, and where those go."""
    if type(value) not in _SHORTEST or (type(value) is str and len(value) < _SHORTEST[str]):
        return value, []
    sources: Sources = {}
    _find_sources(given, [], sources)
    for found in sources.values():
        if len(found) > 1:
            found.sort(key=lambda source: -len(source[1]))
    shared: list[Any] = []
    return (_packed(value, [], sources, shared) if sources else value), shared


def _packed(node: Any, path: Path, sources: Sources, shared: list[Any]) -> Any:
    # Not a closure: one that calls itself is a cycle, which keeps the value until a collection.
    for source_path, source in sources.get(type(node), ())[:_WIDEST]:
        if len(source) <= len(node):
            side, rest = _beside(node, source)
            if side:
                shared.append([path, source_path, side])
                return rest
    if not _is_structure(node, path):
        return node
    if type(node) is dict:
        return {key: _packed(item, [*path, key], sources, shared) for key, item in node.items()}
    return [_packed(item, [*path, index], sources, shared) for index, item in enumerate(node)]


def unpack(value: Any, shared: list[Any], given: Any) -> Any:
    """The reverse of `pack`. It changes `value`, and shares nothing with `given`."""
    return _joined(value, shared, lambda source_path, _: snapshot(_at(given, source_path)))


def with_gaps(value: Any, shared: list[Any]) -> Any:
    """Like `unpack`, for a reader who lacks the input: `...` stands for each part of that."""
    gaps: dict[type, Any] = {str: "...", list: ["..."], dict: {"...": "..."}}
    return _joined(value, shared, lambda _, rest: gaps[type(rest)])


def _joined(value: Any, shared: list[Any], source_for: Callable[[Path, Any], Any]) -> Any:
    top = [value]
    for path, source_path, side in shared:
        keys = [0, *path]
        holder = _at(top, keys[:-1])
        last = keys[-1]
        source = source_for(source_path, holder[last])
        first, second = (source, holder[last]) if side == "start" else (holder[last], source)
        holder[last] = first | second if type(source) is dict else first + second
    return top[0]


def _find_sources(node: Any, path: Path, sources: Sources) -> None:
    if type(node) in _SHORTEST and len(node) >= _SHORTEST[type(node)]:
        sources.setdefault(type(node), []).append((path, node))
    if _is_structure(node, path):
        for key, item in node.items() if type(node) is dict else enumerate(node):
            _find_sources(item, [*path, key], sources)


def _is_structure(node: Any, path: Path) -> bool:
    return len(path) < _DEEPEST and (
        type(node) is dict or (type(node) is list and len(node) <= _WIDEST)
    )


def _beside(node: Any, source: Any) -> tuple[str, Any]:
    """Return the end of `node` that `source` makes up, if either, and the rest of `node`."""
    if type(node) is dict:
        items = list(node.items())
        begins = same(dict(items[: len(source)]), source)
        return ("start", dict(items[len(source) :])) if begins else ("", node)
    if _begins(node, source):
        return "start", node[len(source) :]
    extra = len(node) - len(source)
    return ("end", node[:extra]) if _begins(node[extra:], source) else ("", node)


def _begins(node: Any, start: Any) -> bool:
    return node.startswith(start) if type(node) is str else starts_with(node, start)


def _at(node: Any, path: Path) -> Any:
    for key in path:
        node = node[key]
    return node
