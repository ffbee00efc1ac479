"""Objects that know the arguments that they were built with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from inspect import BoundArguments, Parameter, Signature, signature, unwrap
from types import GeneratorType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

_MUTABLE = frozenset({list, dict, set})
_READ_ONCE = frozenset(
    {GeneratorType, map, filter, zip, reversed, type(iter([])), type(iter(())), type(reversed([]))}
)


@dataclass(slots=True, eq=False, repr=False)
class Construction:
    """One call of a constructor. For a user's class, `attributes` are those that it left."""

    values: list[Any]
    keywords: tuple[str, ...]  # of the last of the values
    attributes: Mapping[str, Any]

    def bind(self, cls: type) -> BoundArguments:
        count = len(self.values) - len(self.keywords)
        named = dict(zip(self.keywords, self.values[count:], strict=True))
        return _signature(cls).bind(None, *self.values[:count], **named)


class Declared(NamedTuple):
    """A constructor's parameter, and the class whose constructor names it."""

    parameter: Parameter
    owner: type


class Built:
    """The base of agents and of the objects that they are given. It records its constructor's call.

    Building only keeps the arguments. Matching them with their names waits until someone asks.
    """

    _not_parameters: ClassVar[tuple[str, ...]] = ("name",)  # plain data, but not for tuning
    _keeps_arguments: ClassVar[bool] = True  # unless nobody ever asks for them
    _recorded_class: ClassVar[type | None] = None
    _built_with: Construction | None = None
    _base_built_with: Construction | None = None  # what a user's class passed on to ours

    if not TYPE_CHECKING:  # which would take this for the constructor's signature

        def __new__(cls, /, *args, **kwargs):
            # Not in __init_subclass__: a dataclass gets its constructor later than that.
            if cls._recorded_class is not cls and cls._keeps_arguments:
                _start_recording(cls)
            return object.__new__(cls)

    def _finish_building(self) -> None:
        """Work out what needs the whole object, now that its own class's constructor has run."""

    def _build_arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments by name, with their defaults."""
        return _by_name(type(self), self._built_with)

    def _build_again(self, changes: Mapping[str, Any]) -> Self:
        """Call the constructor again, with some other arguments."""
        cls: Any = type(self)
        bound = (self._built_with or Construction([], (), {})).bind(cls)
        bound.apply_defaults()
        rest = next((p for p in bound.signature.parameters.values() if _takes_keywords(p)), None)
        for name, value in changes.items():
            if rest is None or name in bound.arguments:
                bound.arguments[name] = value
            else:
                bound.arguments[rest.name][name] = value
        copy: Self = cls(*bound.args[1:], **bound.kwargs)
        return copy

    def _carry_over(self, original: Self) -> None:
        """Take over what a copy must share with its original, such as the count of a limit."""


def arguments_of(built: Built) -> dict[str, Any]:
    """Return the arguments that an object was built with, by name, with their defaults."""
    return built._build_arguments()


def base_arguments_of(built: Built) -> dict[str, Any]:
    """Return what a user's constructor passed on to that of the library's class."""
    passed = built._base_built_with
    return {} if passed is None else _by_name(library_base(type(built)), passed)


def first_attributes_of(built: Built) -> Mapping[str, Any]:
    """Return the attributes that a user's constructor left, or nothing for one of ours."""
    return built._built_with.attributes if built._built_with else {}


def not_parameters_of(built: Built) -> tuple[str, ...]:
    return built._not_parameters


def rebuilt(built: Built, changes: Mapping[str, Any]) -> Any:
    """Return a new object like this one, with some other arguments."""
    copy = built._build_again(changes)
    copy._carry_over(built)
    return copy


def is_ours(cls: Any) -> bool:
    return str(cls.__module__).startswith("loopwright.")


def library_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if is_ours(base))


def constructor_of(cls: type) -> Callable[..., None] | None:
    """Return the constructor that a class itself defines, without the recording round it."""
    own = vars(cls).get("__init__")
    return getattr(own, "recorded", own)


@lru_cache(maxsize=256)
def declared_by(cls: type) -> Mapping[str, Declared]:
    """Return a class's parameters. Where it takes `**options`, its base's keywords count too."""
    found: dict[str, Declared] = {}
    taken: set[Any] | None = None
    for owner in cls.__mro__[:-1]:
        if (constructor := constructor_of(owner)) is None:
            continue
        parameters = list(signature(constructor).parameters.values())[1:]
        for each in parameters:
            is_open = taken is None or (each.kind is each.KEYWORD_ONLY and each.name not in taken)
            if is_open and not _takes_keywords(each):
                found.setdefault(each.name, Declared(each, owner))
        code = getattr(unwrap(constructor), "__code__", None)
        if code is None or not any(map(_takes_keywords, parameters)):
            break
        # A keyword that the constructor spells out is one that it sets or refuses itself.
        taken = taken or set()
        for constant in code.co_consts:
            taken.update(constant if isinstance(constant, tuple | frozenset) else [constant])
    return found


def _takes_keywords(parameter: Parameter) -> bool:
    return parameter.kind is parameter.VAR_KEYWORD


@lru_cache(maxsize=256)
def _signature(cls: type) -> Signature:
    return signature(cls.__init__)  # type: ignore[misc]


def _by_name(cls: type, built: Construction | None) -> dict[str, Any]:
    if built is None:  # it was made without its constructor
        return {}
    bound = built.bind(cls)
    given: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        given |= value if _takes_keywords(bound.signature.parameters[name]) else {name: value}
    usual = {name: each.parameter.default for name, each in declared_by(cls).items()}
    return {name: value for name, value in (usual | given).items() if value is not Parameter.empty}


def _start_recording(cls: Any) -> None:
    """Wrap a class's constructor, and for a user's class that of its nearest base of ours."""
    own = constructor_of(cls)
    is_users = not is_ours(cls)

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)

    constructor = own or inherited

    @wraps(cls.__init__)
    def record(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if type(self) is cls:
            slot = "_built_with"
        elif type(self)._recorded_base is cls and self._base_built_with is None:
            slot = "_base_built_with"
        else:
            return constructor(self, *args, **kwargs)
        # The caller may go on to change a list, so keep a copy. A generator is used up by then.
        kept: list[Any] = []
        needs_care = is_users
        for value in (*args, *kwargs.values()):
            kind = type(value)
            kept.append(value.copy() if kind in _MUTABLE else value)
            needs_care = needs_care or kind in _READ_ONCE
        if needs_care:
            _build_with_care(
                partial(constructor, self), args, kwargs, kept, self if is_users else None
            )
        else:
            constructor(self, *args, **kwargs)
        if type(self) is cls:
            self._finish_building()
        made = Construction(kept, tuple(kwargs), dict(vars(self)) if is_users else {})
        return object.__setattr__(self, slot, made)  # a frozen dataclass refuses the usual way

    record.recorded = own  # type: ignore[attr-defined]
    base: Any = library_base(cls)
    if is_users and base._recorded_class is not base:
        _start_recording(base)
    cls.__init__ = record
    cls._recorded_base = base
    cls._recorded_class = cls


def _build_with_care(
    build: Callable[..., None],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    kept: list[Any],
    users_object: Any,
) -> None:
    """Run a constructor, and mend the `kept` arguments so that they would build the same again.

    A generator that it reads to the end becomes a list. A list that a user's object holds on to,
    such as a log, stays that very list, unless the constructor has added to it.
    """
    given = [*args, *kwargs.values()]
    for index, value in enumerate(given):
        if type(value) in _READ_ONCE:
            given[index] = _Reading(value, kept, index)
    count = len(args)
    build(*given[:count], **dict(zip(kwargs, given[count:], strict=True)))
    for index, value in enumerate(given):
        if type(value) is _Reading:
            value.items = None  # an endless one must not be kept for ever
        elif users_object is not None and type(value) in _MUTABLE:
            is_held = not value or any(value is each for each in vars(users_object).values())
            if is_held and len(value) == len(kept[index]):
                kept[index] = value


class _Reading:
    """An iterator that puts its items in `kept[index]` if the constructor reads them all."""

    def __init__(self, source: Iterator[Any], kept: list[Any], index: int) -> None:
        self._source = source
        self._kept = kept
        self._index = index
        self.items: list[Any] | None = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._source)
        except StopIteration:
            if self.items is not None:
                self._kept[self._index] = self.items
            raise
        if self.items is not None:
            self.items.append(item)
        return item

    def __getattr__(self, name: str) -> Any:  # a generator's `send` and `close`
        return getattr(vars(self).get("_source"), name)
