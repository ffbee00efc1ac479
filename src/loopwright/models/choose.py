"""Which models an agent talks to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import iscoroutinefunction
from typing import TypeAlias

from ..core.values.errors import ConfigError
from .base import ModelBase, adopt
from .protocol import Model

ModelChoice: TypeAlias = str | Model | Sequence[str | Model]
Models: TypeAlias = tuple[ModelBase, ...]
Override: TypeAlias = Callable[[Models], Models | None]  # None: it does not apply

# A test's own tasks see its own overrides. A server that it runs in another thread has none in
# its context, and must not reach a real provider, so that one gets all in the process.
_own_overrides: ContextVar[tuple[Override, ...]] = ContextVar("loopwright_overrides", default=())
_overrides: list[Override] = []


def as_models(choice: ModelChoice) -> Models:
    """Understand a `model=` argument: a name, a `Model`, or a list to fall back through."""
    listed = choice if isinstance(choice, list | tuple) else [choice]
    if not listed:
        raise ConfigError("The list of models is empty. Name one, such as model='openai/gpt-5.6'.")
    return tuple(map(_as_model, listed))


def _as_model(model: object) -> ModelBase:
    if isinstance(model, str):
        from .named import model_named

        return model_named(model)
    if isinstance(model, type):
        raise ConfigError(f"model is the class {model.__name__}. Pass {model.__name__}(...).")
    if not iscoroutinefunction(getattr(model, "complete", None)):
        raise ConfigError(
            "model must be a name such as 'openai/gpt-5.6', an object with "
            f"`async def complete(self, request)`, or a list of those, not {type(model).__name__}."
        )
    return adopt(model)  # type: ignore[arg-type]


@contextmanager
def overridden(override: Override) -> Iterator[None]:
    """Pass every agent's models through `override` for the length of the block."""
    outer = _own_overrides.get()
    _own_overrides.set((*outer, override))
    _overrides.append(override)
    try:
        yield
    finally:
        _overrides.remove(override)
        _own_overrides.set(outer)  # not reset(): a fixture may end in another context


def in_force(models: Models) -> Models:
    """Return `models`, or what a test has put in their place."""
    if _overrides:
        own = [override for override in _own_overrides.get() if override in _overrides]
        for override in reversed(own or _overrides[:]):
            if replaced := override(models):
                return replaced
    return models


async def context_window(models: Models) -> int | None:
    """Return the context window of the first of `models` that knows its own."""
    for model in in_force(models):
        if model.context_window is None:
            await model.prepare()
        if model.context_window is not None:
            return model.context_window
    return None
