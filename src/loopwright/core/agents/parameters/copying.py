"""`replace`: building a flow again with other arguments.

The flow itself is built again, and so is each agent on the way to a change. The other parts are
shared with the original, as are all memories, so that whatever refers to them still does.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ...layers.hooks import hooks_of
from ...layers.memory.memory import Memory
from ...values import checks
from ...values.built import Built, arguments_of, first_attributes_of, is_ours, rebuilt
from ...values.errors import ConfigError
from ...values.redaction import redact
from ...values.text import shorten
from ..base import BaseAgent
from ..structure import copy_extras, extras_of, mark_as_unchanged_copy
from .fingerprint import Survey
from .keys import (
    AnyAgent,
    Parameter,
    Parameters,
    contents_of,
    is_out_of_bounds,
    mapped,
    options_of,
    setting_hint,
    with_options,
)
from .kinds import accepts, describe, is_plain, is_unchanged
from .models import SETTINGS, with_models
from .secrets import is_secret


@dataclass(frozen=True)
class Change:
    """A new value for a parameter.

    `place` gives the line or the option that it came from. A change that has one is someone's
    data, and is trusted less than code.
    """

    parameter: Parameter
    value: Any
    place: Callable[[], str] | None = None


def replace(flow: AnyAgent, changes: Mapping[str, Any] | str | os.PathLike[str]) -> AnyAgent:
    parameters = Parameters(flow)
    if isinstance(changes, str | os.PathLike):
        from .files import changes_in_file

        return with_changes(flow, changes_in_file(parameters, changes))
    if not isinstance(changes, Mapping):
        raise ConfigError(
            'replace takes a dict, such as {"cycles": 3}, or the path of a parameters file, '
            f"not a {type(changes).__name__}."
        )
    return with_changes(flow, [Change(parameters.find(k), new) for k, new in changes.items()])


def with_changes(flow: AnyAgent, changes: Sequence[Change]) -> AnyAgent:
    """Return a copy of a flow. Of two changes to one parameter, the later holds."""
    by_agent: dict[int, list[Change]] = {}
    for change in {each.parameter.key: each for each in changes}.values():
        with blamed([change]):
            _check(change)
        by_agent.setdefault(id(change.parameter.agent), []).append(change)
    copier = _Copier(flow, by_agent)
    copy: AnyAgent = copier.copy(flow)
    if not copier.made:
        mark_as_unchanged_copy(copy, flow)
    for agent_id in by_agent.keys() - copier.copies.keys():
        with blamed(by_agent[agent_id]):
            raise ConfigError("Another change takes that agent out of the flow. Drop one of them.")
    copier.check_code_uses_no_original(copy)
    return copy


@contextmanager
def blamed(changes: Sequence[Change]) -> Iterator[None]:
    """Start an error with the keys, and the lines, of the changes that may have caused it."""
    try:
        yield
    except (ValueError, TypeError) as error:  # a user's constructor may raise either
        if not changes:
            raise
        named = [each for each in changes if each.parameter.path[-1] in str(error)] or changes
        places = [
            f"{each.place()} ({each.parameter.key})" if each.place else each.parameter.key
            for each in named[:4]
        ]
        kind = type(error) if isinstance(error, ConfigError) else ConfigError
        raise kind(redact(f"{', '.join(places)}: {error}")) from error


def _check(change: Change) -> None:
    """Check the type of plain data. Constructors check the rest, but a user's may check nothing."""
    parameter = change.parameter
    value = change.value
    if parameter.is_settings:
        if not isinstance(value, Mapping | None):
            raise ConfigError("Settings are a table, such as settings = {max_tokens = 500}.")
        if any(is_secret(*entry) for entry in (value or {}).items()):
            raise ConfigError("A secret is no parameter. Give it in the code or the environment.")
    if change.place is None:
        return
    if parameter.hint is None:
        near = checks.nearest(parameter.path[-1], SETTINGS) if parameter.owner is None else ""
        raise ConfigError(
            f"Only the code can set this, because it could name code or a server.{near}"
        )
    if not (is_plain(value) and accepts(parameter.hint, value)) and not parameter.is_settings:
        raise ConfigError(
            f"It takes {describe(parameter.hint)}, not {shorten(repr(value), 60)}."
            f"{_fix(parameter.hint, value)}"
        )
    if not parameter.is_model and is_out_of_bounds("", value):
        raise ConfigError("Only the code can give an address, a command or a key.")


def _fix(hint: Any, value: Any) -> str:
    if accepts(hint, [value]):
        return " Put it in square brackets."
    if value is not None and not isinstance(value, str | list | dict) and accepts(hint, "?"):
        return " Put it in quotes."
    if isinstance(value, str) and accepts(hint, 1) and re.fullmatch(r"-?\d+(,\d+)+", value):
        return " Write it without quotes or commas, as in 0.5 or 1000."
    if isinstance(value, str) and (accepts(hint, 1) or accepts(hint, True)):
        return " Write it without quotes."
    return " Write none as {none = true}." if accepts(hint, None) else ""


class _Copier:
    def __init__(self, flow: AnyAgent, changes: Mapping[int, list[Change]]) -> None:
        self._flow = flow
        self._changes = changes
        self._survey: Survey | None = None
        self.copies: dict[int, Any] = {}  # so that an agent which is used twice stays one
        self.made: list[Change] = []  # those that give another value than there was

    def copy(self, built: Built) -> Any:
        if id(built) in self.copies:
            return self.copies[id(built)]
        self.copies[id(built)] = built
        old = arguments_of(built)
        given = self._changes.get(id(built), [])
        made = [each for each in given if not _is_idle(each)]
        self.made += made
        new = dict(old)
        # An argument comes before what is within it: a model, and then its timeout.
        for change in sorted(made, key=lambda each: len(each.parameter.path)):
            with blamed([change]):
                name, *rest = change.parameter.path
                new[name] = _put(new.get(name), rest, _new_value(change, given, old))
        new = {name: mapped(value, self.copy) for name, value in new.items()}
        changed = {name: value for name, value in new.items() if value is not old.get(name)}
        if changed or built is self._flow:
            with blamed(made or self.made):
                self.copies[id(built)] = copy = rebuilt(built, changed)
            if isinstance(built, BaseAgent):
                self._carry_over(built, copy, changed)
        return self.copies[id(built)]

    def _carry_over(self, original: AnyAgent, copy: AnyAgent, changed: Mapping[str, Any]) -> None:
        """Give the copy what the original got after it was built."""
        first = first_attributes_of(original)
        # The constructor has attached its own hooks again, perhaps as methods of the copy.
        own = hooks_of(first.get("_interceptor"))
        for name, functions in hooks_of(extras_of(original).hooks).items():
            if later := functions[len(own.get(name, ())) :]:
                copy.hook(**{name: later})
        copy_extras(original, copy, first)
        if is_ours(type(original)):
            return
        for name, value in vars(original).items():
            is_memory = isinstance(value, Memory) and isinstance(vars(copy).get(name), Memory)
            if is_memory and not any(isinstance(each, Memory) for each in changed.values()):
                vars(copy)[name] = value
            elif name not in changed and self._was_set_later(original, name, first):
                vars(copy)[name] = mapped(value, self.copy)

    def _was_set_later(self, agent: AnyAgent, name: str, first: Mapping[str, Any]) -> bool:
        """Say whether someone set an attribute. What runs left there, or a cache, stays behind."""
        if name.startswith("_") or (name in first and first[name] is vars(agent)[name]):
            return False
        if hasattr(getattr(type(agent), name, None), "__get__"):
            return False
        self._survey = self._survey or Survey(self._flow)
        return not self._survey.state.changes(agent, name)

    def check_code_uses_no_original(self, copy: AnyAgent) -> None:
        """Refuse a change to an agent that a function calls by itself, since it would miss it."""
        changed = {id(each.parameter.agent): each for each in self.made}
        for referred, function in Survey(copy).state.referred.values() if changed else ():
            for agent_id in contents_of(referred).keys() & changed.keys():
                with blamed([changed[agent_id]]):
                    raise ConfigError(
                        f"The function {function!r} uses {changed[agent_id].parameter.agent.name!r}"
                        " by itself, and would go on using the unchanged one. Make the change in "
                        "the code, or write that step as a Flow that takes the agent as a part."
                    )


def _is_idle(change: Change) -> bool:
    parameter = change.parameter
    if parameter.is_settings:
        return is_unchanged(_visible(parameter.value), dict(change.value or {}))
    return is_unchanged(parameter.shown if parameter.is_model else parameter.value, change.value)


def _visible(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (settings or {}).items() if setting_hint(name, value)}


def _new_value(change: Change, beside: list[Change], arguments: Mapping[str, Any]) -> Any:
    parameter = change.parameter
    value = change.value
    if parameter.is_model:
        kept = {
            each.parameter.path[-1] for each in beside if each.parameter.path[:-1] == parameter.path
        }
        settings = arguments.get("settings")
        is_data = change.place is not None
        return with_models(parameter.value, value, settings, kept=kept, is_data=is_data)
    if parameter.is_settings:  # keys and addresses were never shown, so they are not replaced
        shown = _visible(parameter.value)
        return {k: v for k, v in (parameter.value or {}).items() if k not in shown} | dict(
            value or {}
        )
    return tuple(value) if type(parameter.value) is tuple and type(value) is list else value


def _put(holder: Any, path: list[str], value: Any) -> Any:
    """Return a copy of an argument, with a value at a path within it."""
    if not path:
        return value
    name, *rest = path
    if isinstance(holder, Mapping | None):  # settings, in which None takes an entry away
        if value is None:
            return {key: item for key, item in (holder or {}).items() if key != name}
        return {**(holder or {}), name: value}
    if name not in (options := options_of(holder)):
        raise ConfigError(f"Another change gives a value that has no {name}. Drop one of them.")
    return with_options(holder, {name: _put(options[name], rest, value)})
