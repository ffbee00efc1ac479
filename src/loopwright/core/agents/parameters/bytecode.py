"""What a function does to the values outside it, read from its bytecode.

The source would be easier to read, but a function may have none, or a file that was edited since.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from itertools import zip_longest
from types import CodeType
from typing import Any, NamedTuple

from .secrets import without_keys


class Item(NamedTuple):
    """A subscript in a path. Its `key` is `...` unless it is a constant."""

    key: Any


# A variable's name, then attributes and subscripts: `self.seen[x]` is ("self", "seen", Item(...)).
Path = tuple[Any, ...]

_KINDS = CO_VARARGS | CO_VARKEYWORDS | CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_LAYOUT = frozenset({"NOP", "EXTENDED_ARG", "RESUME", "CACHE", "NOT_TAKEN"})
_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE")
_NO_RESULT = ("POP_", "JUMP", "END_FOR", "LIST_", "SET_", "DICT_", "MAP_ADD", "MAKE_CELL")
_VARIABLES = ("GLOBAL", "DEREF", "FAST", "NAME")


@dataclass
class Accesses:
    """The paths that a function reads, assigns to and calls, its inner functions included."""

    reads: dict[Path, None] = field(default_factory=dict)  # a set that keeps its order
    writes: list[Path] = field(default_factory=list)
    calls: list[tuple[Path, dict[int | str, Path]]] = field(default_factory=list)
    blanks: set[str] = field(default_factory=set)  # attributes set to a constant, `[]` or `{}`
    rebound: set[str] = field(default_factory=set)  # local variables that are assigned to
    imports: list[str] = field(default_factory=list)
    globals: set[str] = field(default_factory=set)


@lru_cache(maxsize=4096)
def digest_of(code: CodeType) -> str:
    """Hash a function's own code. Its comments, its file and its lines do not count."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    pieces = [repr((arguments, code.co_flags & _KINDS))]
    pieces += [name + _text(operand) for name, operand in _instructions(code)]
    return sha256("\0".join(pieces).encode(errors="backslashreplace")).hexdigest()


def _text(operand: Any) -> str:
    if isinstance(operand, CodeType):
        return digest_of(operand)
    if isinstance(operand, frozenset):  # whose order depends on PYTHONHASHSEED
        return repr(sorted(map(_text, operand)))
    if isinstance(operand, tuple):
        return repr(tuple(map(_text, operand)))
    return repr(without_keys(operand) if isinstance(operand, str) else operand)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield a function's instructions, without what depends on how its lines are laid out."""
    listed = list(dis.get_instructions(code))
    numbers = {}
    count = 0
    for each in listed:
        numbers[each.offset] = count
        count += each.opname not in _LAYOUT
    for each in listed:
        if each.opcode in _JUMPS:
            yield each.opname, numbers.get(each.argval)
        elif each.opcode in dis.hasconst:
            yield each.opname, code.co_consts[each.arg or 0]
        elif each.opname not in _LAYOUT:
            yield each.opname, each.argval if isinstance(each.argval, str | tuple) else each.arg
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):  # what each `try` covers
        yield "TRY", [numbers.get(offset) for offset in (entry.start, entry.end, entry.target)]


@lru_cache(maxsize=4096)
def accesses_of(code: CodeType) -> Accesses:
    found = Accesses()
    _Reader(code, found, {}).read()
    return found


class _Reader:
    """Follows the interpreter's stack, with a path, an `Item` for a constant or `None` for each.

    An instruction that it does not know gives `None`. So a miss is a write that goes unseen, which
    makes a fingerprint change too often, and never too seldom.
    """

    def __init__(self, code: CodeType, found: Accesses, aliases: dict[str, Path | None]) -> None:
        self.code = code
        self.found = found
        self.aliases = aliases  # by local variable, the path that it was given
        self.stack: list[Any] = []
        self.keywords: tuple[str, ...] = ()

    def read(self) -> None:
        at_target: dict[int, list[Any]] = {}
        has_ended = False
        for each in dis.get_instructions(self.code):
            if has_ended:
                self.stack = at_target.get(each.offset, [])
            elif (other := at_target.get(each.offset)) is not None:  # two branches meet
                self.stack = [a if a == b else None for a, b in zip_longest(self.stack, other)]
            if each.opcode in _JUMPS:
                kept = len(self.stack) + min(0, dis.stack_effect(each.opcode, each.arg, jump=True))
                at_target[each.argval] = self.stack[:kept]
            self._follow(each)
            has_ended = each.opname.startswith(_ENDS)
        for inner in self.code.co_consts:
            if isinstance(inner, CodeType):
                own = dict.fromkeys((*inner.co_varnames, *inner.co_cellvars))
                _Reader(inner, self.found, self.aliases | own).read()

    def _follow(self, each: dis.Instruction) -> None:
        name = each.opname
        value = each.argval
        stack = self.stack
        verb, _, noun = name.partition("_")
        if name in _LAYOUT or name == "PRECALL":
            return
        effect = dis.stack_effect(each.opcode, each.arg, jump=False)
        if verb in ("LOAD", "STORE") and noun.startswith(_VARIABLES):
            self._variables(name, value, effect)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
            stack.append(Item(value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._push(_longer(self._pop(), value), beside=effect)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and each.argrepr == "[]"):
            self._push(self._pop_subscript())
        elif name in ("STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR"):
            target = _longer(self._pop(), value) if noun == "ATTR" else self._pop_subscript()
            self.found.writes += filter(None, [target])
            stored = self._pop() if verb == "STORE" else None
            if noun == "ATTR" and type(stored) is Item:
                self.found.blanks.add(value)
        elif name in ("BUILD_LIST", "BUILD_MAP") and not value:
            stack.append(Item(None))
        elif name in ("COPY", "SWAP"):
            stack[:0] = [None] * (value - len(stack))
            if name == "COPY":
                stack.append(stack[-value])
            else:
                stack[-1], stack[-value] = stack[-value], stack[-1]
        elif name == "KW_NAMES":
            self.keywords = self.code.co_consts[each.arg or 0]
        elif name in ("CALL", "CALL_KW"):
            if name == "CALL_KW":
                self.keywords = getattr(self._pop(), "key", ())
            self._call(value)
        else:
            if name == "IMPORT_NAME":
                level = getattr(stack[-2], "key", 0) if len(stack) > 1 else 0
                names = getattr(stack[-1], "key", None) if stack else None
                module = "." * level + value
                dot = "." if value else ""
                self.found.imports += [module, *(module + dot + each for each in names or ())]
            has_result = effect <= 0 and not name.startswith(_NO_RESULT)
            del stack[max(0, len(stack) + min(effect, 0) - has_result) :]
            stack += [None] * (max(effect, 0) + has_result)

    def _variables(self, instruction: str, value: Any, effect: int) -> None:
        """Follow a load or a store. From Python 3.13 one instruction may do two."""
        verbs = [word for word in instruction.split("_") if word in ("LOAD", "STORE")]
        is_global = "GLOBAL" in instruction or "NAME" in instruction
        for verb, name in zip(verbs, value if isinstance(value, tuple) else [value], strict=False):
            if is_global:
                self.found.globals.add(name)
            is_outer = is_global or (name in self.code.co_freevars and name not in self.aliases)
            if verb == "LOAD":
                path = (name,) if is_outer else self.aliases.get(name, (name,))
                self._push(path, beside=effect - 1 if is_global else 0)
            elif is_outer:
                self._pop()
                self.found.writes.append((name,))
            else:
                given = self._pop()
                self.found.rebound.add(name)
                self.aliases[name] = given if type(given) is tuple else None

    def _call(self, count: int) -> None:
        given = [self._pop() for _ in range(count)][::-1]
        function = next((p for p in (self._pop(), self._pop()) if type(p) is tuple), None)
        places = [*range(count - len(self.keywords)), *self.keywords]
        self.keywords = ()
        if function is not None:
            paths = {at: p for at, p in zip(places, given, strict=False) if type(p) is tuple}
            self.found.calls.append((function, paths))
        if function and len(function) > 1 and function[-1] in ("get", "setdefault") and given:
            self._push(_longer(function[:-1], _as_item(given[0])))
        else:
            self.stack.append(None)

    def _push(self, path: Path | None, beside: int = 0) -> None:
        """Push a path. A function that is about to be called has one more value `beside` it."""
        self.stack += [*[None] * beside, path]
        if path is not None:
            self.found.reads[path] = None

    def _pop(self) -> Any:
        return self.stack.pop() if self.stack else None

    def _pop_subscript(self) -> Path | None:
        key = _as_item(self._pop())
        return _longer(self._pop(), key)


def _as_item(key: Any) -> Item:
    return key if type(key) is Item and type(key.key) in (str, int) else Item(...)


def _longer(path: Any, step: str | Item) -> Path | None:
    return (*path, step) if type(path) is tuple else None
