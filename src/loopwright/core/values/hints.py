"""Reading the annotations of the user's functions."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature, isroutine, signature, unwrap
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    SimpleNamespace,
    UnionType,
)
from typing import Any, Union, get_args, get_origin, get_type_hints

from .result import Result


def resolve(function: Any, annotation: Any) -> Any:
    """Return the type that one of a function's annotations names, or `Any` if there is none."""
    if type(annotation) is type:
        return annotation
    while isinstance(function, partial):
        function = function.func
    function = unwrap(function if isroutine(function) else type(function).__call__)
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = dict(getattr(function, "__globals__", vars(module) if module else {}))
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # the variable is not assigned yet
            names[function.__code__.co_freevars[index]] = cell.cell_contents
    try:
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, AttributeError, TypeError, ValueError, SyntaxError):
        return Any


def return_hint(function: Any) -> Any:
    """Return the type of a step's output."""
    if isinstance(function, type):
        return function
    try:
        annotation = _return_annotation(function)
    except (TypeError, ValueError, NameError):
        return Any
    if annotation is Signature.empty:
        return Any
    return _output(resolve(function, annotation))


def _return_annotation(function: Any) -> Any:
    """Read it without a whole signature if possible, which is slow to build."""
    if isinstance(function, BuiltinFunctionType | MethodDescriptorType):
        return Signature.empty
    if type(function) is FunctionType and not vars(function):  # it wraps nothing
        return function.__annotations__.get("return", Signature.empty)
    return signature(function).return_annotation


def _output(hint: Any) -> Any:
    origin = get_origin(hint) or hint
    if origin in (Result, Awaitable, Coroutine):
        return _output(get_args(hint)[-1]) if get_args(hint) else Any
    if origin in (Union, UnionType):
        return Union[tuple(map(_output, get_args(hint)))]  # noqa: UP007
    return hint


def first_parameter(function: Any) -> Parameter | None:
    """Return the parameter that takes a step's message. Some built-ins have no signature."""
    try:
        return next(iter(signature(function).parameters.values()), None)
    except (TypeError, ValueError, NameError):
        return None


def first_parameter_hint(function: Any) -> Any:
    """Return the type of a step's message."""
    first = first_parameter(function)
    if first is None or first.annotation is first.empty:
        return Any
    return resolve(function, first.annotation)
