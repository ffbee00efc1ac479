"""Reading from a user's source which loops a frame is in, and which item each has come to."""

from __future__ import annotations

import ast
import inspect
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import count, cycle, islice
from types import CodeType, FrameType, NoneType
from typing import Any, NamedTuple

_TAKERS = ("get", "get_nowait", "pop", "popleft", "receive", "receive_nowait")
_COUNTERS = {count, cycle}  # what these give says only how far this process has come
_Taking = tuple[ast.expr, ast.expr]  # what is given a loop's next item, and where that comes from


class Item(NamedTuple):
    value: Any
    is_of_a_set: bool  # as far as the loop's own line shows


class _Variable(NamedTuple):
    name: str
    sources: list[str]  # the names of what gives it its items, in their order


class _Loop(NamedTuple):
    line: int
    start: tuple[int, int]  # the line and the column at which its repeated part begins
    end: tuple[int, int]
    variables: list[_Variable]
    has_taker: bool  # such as `queue.pop()`, whether or not a variable is given its item


def may_be_in_a_loop(frame: FrameType) -> bool:
    return _loops_at(frame.f_code, frame.f_lasti) != []


def takes_from_a_queue(frame: FrameType) -> bool:
    """Say whether a frame is in a loop whose items other tasks could take too."""
    return any(
        loop.has_taker
        or any(
            isinstance(source, Iterator | AsyncIterator)
            for variable in loop.variables
            for source in _sources_of(variable, frame)
        )
        for loop in _loops_at(frame.f_code, frame.f_lasti) or ()
    )


def items_of_loops(frames: Iterable[FrameType]) -> Iterator[Item]:
    """Yield what the variables of the loops round these frames now hold."""
    for frame in frames:
        for loop in _loops_at(frame.f_code, frame.f_lasti) or ():
            for variable in loop.variables:
                kinds = set(map(type, _sources_of(variable, frame))) - {NoneType}
                is_a_count = bool(kinds) and kinds <= _COUNTERS
                is_a_setting = loop.has_taker and kinds == {ContextVar}  # its `get` takes nothing
                if variable.name in frame.f_locals and not (is_a_count or is_a_setting):
                    is_of_a_set = "set" in variable.sources or bool(kinds & {set, frozenset})
                    yield Item(frame.f_locals[variable.name], is_of_a_set)


def _sources_of(variable: _Variable, frame: FrameType) -> list[object]:
    known = frame.f_locals
    return [known.get(name, frame.f_globals.get(name)) for name in variable.sources]


@lru_cache(maxsize=1024)
def _loops_at(code: CodeType, offset: int) -> list[_Loop] | None:
    """Return the loops round an instruction, or `None` if there is no source to tell."""
    try:
        source, _ = inspect.findsource(code)
        loops = _loops_of_module("".join(source))
    except (OSError, SyntaxError):
        return None
    line, _, column, _ = next(islice(code.co_positions(), max(offset, 0) // 2, None))
    position = line or 0, column or 0
    own = (loop for loop in loops if loop.line >= code.co_firstlineno)
    return [loop for loop in own if loop.start <= position < loop.end]


@lru_cache(maxsize=16)
def _loops_of_module(source: str) -> list[_Loop]:
    loops = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.For() | ast.AsyncFor():
                loops.append(_loop(node.lineno, node.body, _taken_by([node])))
            case ast.While():
                loops.append(_loop(node.lineno, [node.test, *node.body], _taken_in(node)))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                loops.append(_loop(node.lineno, [node.elt], _taken_by(node.generators)))
            case ast.DictComp():
                loops.append(_loop(node.lineno, [node.key, node.value], _taken_by(node.generators)))
    return loops


def _loop(line: int, body: Sequence[ast.stmt | ast.expr], takings: Iterable[_Taking]) -> _Loop:
    start = body[0].lineno, body[0].col_offset
    end = body[-1].end_lineno or 0, body[-1].end_col_offset or 0
    variables = [
        _Variable(name, list(_names_in(source)))
        for target, source in takings
        for name in _names_in(target)
    ]
    has_taker = any(_is_taker(node) for part in body for node in ast.walk(part))
    return _Loop(line, start, end, variables, has_taker)


def _names_in(expression: ast.AST) -> Iterator[str]:
    """Yield the names in an expression. A set that is written with braces counts as "set"."""
    match expression:
        case ast.Call(ast.Name("sorted")) | ast.Compare():  # a set in these decides no order
            return
        case ast.Name(name):
            yield name
        case ast.Set() | ast.SetComp():
            yield "set"
    for part in ast.iter_child_nodes(expression):
        yield from _names_in(part)


def _taken_by(loops: Iterable[ast.For | ast.AsyncFor | ast.comprehension]) -> Iterator[_Taking]:
    """A count says only how far a `for` has come, and is left out."""
    for loop in loops:
        match loop.iter, loop.target:
            case ast.Call(ast.Name("range")), _:
                continue
            case ast.Call(ast.Name("enumerate")), ast.Tuple([_, item]):
                yield item, loop.iter
            case _:
                yield loop.target, loop.iter


def _taken_in(loop: ast.While) -> Iterator[_Taking]:
    """Find such statements as `user = await queue.get()`."""
    for node in ast.walk(loop):
        match node:
            case ast.Assign([target], value) | ast.NamedExpr(target, value):
                if _is_taker(value.value if isinstance(value, ast.Await) else value):
                    yield target, value


def _is_taker(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(attr=method), [] | [ast.Constant(0)]):
            return method in _TAKERS
        case ast.Call(ast.Name(function)):
            return function in ("next", "anext")
    return False
