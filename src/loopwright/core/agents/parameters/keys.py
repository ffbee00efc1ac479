"""A flow's parameters, and the keys that name them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass, fields, is_dataclass, replace
from difflib import get_close_matches
from typing import Any

from ...values.built import (
    Built,
    arguments_of,
    constructor_of,
    declared_by,
    not_parameters_of,
    rebuilt,
)
from ...values.errors import ConfigError
from ...values.redaction import redact
from ..base import BaseAgent
from ..structure import has_own_name, unwrapped
from .kinds import as_plain, describe, hint_for, is_plain
from .models import SETTINGS, holds_models, is_model, names_of
from .secrets import is_secret

AnyAgent = BaseAgent[Any, Any]
# Arguments that say where to connect or what to run. Only code may change them.
_PLACE = re.compile(
    r"(^|_)(url|uri|base|host|hostname|port|endpoint|server|address|proxy|dsn|provider|api"
    r"|command|cmd|script|module|header|env)s?$",
    re.IGNORECASE,
)
_VIEWS = (ValuesView, KeysView)
_ADDRESS = re.compile(r"\s*[\w+.-]+://\S*\s*")


@dataclass(frozen=True)
class Parameter:
    """One thing that `replace` can change.

    Attributes:
        path: The agent's argument, and then any option or setting within it.
        owner: The class that takes the last of those, or `None` for a setting.
        hint: The plain data that it takes, or `None` if only code can give it.
    """

    agent: AnyAgent
    label: str  # the agent's part of the key; empty for the flow itself
    path: tuple[str, ...]
    value: Any
    owner: type | None
    hint: Any

    @property
    def key(self) -> str:
        return ".".join(filter(None, (self.label, *self.path)))

    @property
    def is_model(self) -> bool:
        return self.owner is not None and holds_models(self.path[-1], self.value)

    @property
    def is_settings(self) -> bool:
        return _is_settings(self.path[-1], self.value)

    @property
    def is_listed(self) -> bool:
        if self.is_settings:  # its entries are listed instead, if it has any
            return not any(setting_hint(*entry) for entry in (self.value or {}).items())
        return self.hint is not None and not _holds_a_key(self.shown)

    @property
    def shown(self) -> Any:
        if self.is_settings:
            return {}
        return as_plain(names_of(self.value) if self.is_model else self.value)


class Parameters:
    """All of a flow's parameters, by key."""

    def __init__(self, flow: AnyAgent) -> None:
        self.flow = flow
        self.by_key: dict[str, Parameter] = {}
        self._add(_parameters_of(flow, ""))
        taken = {each.path[0] for each in self.by_key.values() if len(each.path) > 1}
        found = [(name, list(_parameters_of(agent, name))) for agent, name in _named_agents(flow)]
        totals = Counter([*taken, *(name for name, own in found if own)])
        self._repeated = {name for name, total in totals.items() if total > 1}
        numbers: Counter[str] = Counter()
        for name, own in found:
            while own and name in self._repeated:
                numbers[name] += 1
                if (label := f"{name}-{numbers[name]}") not in totals:
                    own = [replace(each, label=label) for each in own]
                    break
            self._add(iter(own))
        self._own_prefix = "" if flow.name in totals else f"{flow.name}."

    def _add(self, parameters: Iterator[Parameter]) -> None:
        self.by_key.update((each.key, each) for each in parameters)

    def listed(self) -> list[Parameter]:
        return [each for each in self.by_key.values() if each.is_listed]

    def get(self, key: str) -> Parameter | None:
        """Return what a key names. That may be a setting which has no value yet."""
        for spelling in (key, key.removeprefix(self._own_prefix)):
            outer, _, name = spelling.rpartition(".")
            if spelling in self.by_key:
                return self.by_key[spelling]
            if name and (settings := self.by_key.get(outer)) and settings.is_settings:
                return None if is_secret(name, "") else _setting(settings, name, None)
        return None

    def find(self, key: Any) -> Parameter:
        """Return what a key names, or raise an error that lists the near ones."""
        if not isinstance(key, str):
            raise ConfigError(f'A key is a text, such as "writer.model", not {key!r}.')
        if found := self.get(key):
            return found
        owner, _, last = key.rpartition(".")
        if is_secret(last, ""):
            raise ConfigError(
                f"{key!r} is a secret, and so no parameter. Give it in the code or the environment."
            )
        meant = [
            each.key
            for each in self.by_key.values()
            if key == ".".join((each.label.rpartition("-")[0], *each.path))
        ]
        if len(meant) > 1:
            raise ConfigError(
                f"{key!r} is ambiguous, because several agents have that name. Write "
                f"{_either(meant)}, or give each agent its own name=."
            )
        keys = [each.key for each in self.listed()]
        near = [each for each in keys if each.endswith(f".{key}")]
        if last in SETTINGS:
            near += [
                f"{each.key}.{last}"
                for each in self.by_key.values()
                if each.is_settings and len(each.path) == 1 and owner in ("", each.label)
            ]
        near = near or get_close_matches(key, keys, n=3, cutoff=0.7)
        advice = f"Did you mean {_either(near)}?" if near else f"It has {', '.join(keys[:30])}."
        if not keys:
            advice = "It has none: only agents that were given to a flow as arguments have them."
        raise ConfigError(f"{self.flow.name!r} has no parameter {key!r}. {advice}")


def options_of(value: Any) -> Mapping[str, Any]:
    """Return what a model, or a record such as a `Budget`, was made with."""
    if isinstance(value, Built):
        return arguments_of(value) if is_model(value) else {}
    if isinstance(value, type):
        return {}
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value) if each.init}
    return {name: getattr(value, name) for name in getattr(type(value), "__pydantic_fields__", ())}


def with_options(value: Any, changes: Mapping[str, Any]) -> Any:
    """Return a copy of what `options_of` reads, made by its constructor."""
    if isinstance(value, Built):
        return rebuilt(value, changes)
    if is_dataclass(value):
        return replace(value, **changes)  # type: ignore[type-var]
    return type(value).model_validate({**options_of(value), **changes}, by_name=True)


def mapped(value: Any, change: Callable[[Built], Any]) -> Any:
    """Apply `change` to each agent, tool, node and model in an argument.

    The argument itself comes back unless something in it was changed.
    """
    if isinstance(value, Built):
        return change(value)
    if isinstance(value, _VIEWS) or type(value) in (list, tuple, set, frozenset):
        items = [mapped(item, change) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return items if isinstance(value, _VIEWS) else type(value)(items)
    if isinstance(value, dict):
        pairs = list(value.items())
        return value if (new := mapped(pairs, change)) is pairs else dict(new)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value if (new := mapped(items := list(value), change)) is items else value._make(new)
    if is_dataclass(value) and not isinstance(value, type) and value.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        options = options_of(value)
        return value if (new := mapped(options, change)) is options else with_options(value, new)
    return value


def contents_of(built: Built) -> dict[int, Built]:
    """Return an object, and all that was given to it at any depth, in order and by id."""
    found: dict[int, Built] = {}

    def visit(each: Built) -> Built:
        if id(each) not in found:
            found[id(each)] = each
            mapped(list(arguments_of(each).values()), visit)
        return each

    visit(built)
    return found


def setting_hint(name: Any, value: Any) -> Any:
    """Return the plain data that a setting takes, or `None` if only code can give it."""
    if name in SETTINGS:
        return SETTINGS[name] | None if is_plain(value) else None
    is_number = type(value) in (int, float, bool) and isinstance(name, str)
    if not is_number or _PLACE.search(name) or "verify" in name:
        return None
    return (bool if type(value) is bool else float) | None


def _named_agents(flow: AnyAgent) -> Iterator[tuple[AnyAgent, str]]:
    names: dict[int, str] = {}
    for each in contents_of(flow).values():
        if isinstance(each, BaseAgent):
            if each is not flow:
                yield each, names.get(id(each), each.name)
        elif isinstance(source := arguments_of(each).get("source"), BaseAgent):
            inner = unwrapped(source)  # of a node or a tool, whose name it takes if it has none
            if not has_own_name(inner):
                names.setdefault(id(inner), getattr(each, "name", inner.name))


def _parameters_of(agent: AnyAgent, label: str) -> Iterator[Parameter]:
    return _options(Parameter(agent, label, (), agent, None, None), arguments_of(agent))


def _options(outer: Parameter, options: Mapping[str, Any]) -> Iterator[Parameter]:
    holder = outer.value
    hidden = not_parameters_of(holder) if isinstance(holder, Built) else ()
    for name, value in options.items():
        if name in hidden or is_secret(name, value):
            continue
        owner, hint = _declaration(type(holder), name, value)
        yield (
            each := replace(outer, path=(*outer.path, name), value=value, owner=owner, hint=hint)
        )
        if each.is_settings:
            entries = [entry for entry in (value or {}).items() if isinstance(entry[0], str)]
            yield from (_setting(each, *entry) for entry in entries if not is_secret(*entry))
        elif len(each.path) < 4 and not _PLACE.search(name):
            yield from _options(each, options_of(value))


def _setting(settings: Parameter, name: str, value: Any) -> Parameter:
    hint = setting_hint(name, value)
    return replace(settings, path=(*settings.path, name), value=value, owner=None, hint=hint)


def _declaration(cls: type, name: str, value: Any) -> tuple[type, Any]:
    """Return the class that declares an argument, and the plain data that it takes, if any."""
    declared = declared_by(cls).get(name)
    owner = declared.owner if declared else cls
    if holds_models(name, value):
        return owner, str | list[str] | None if value is None else str | list[str]
    if _is_settings(name, value):
        return owner, dict[str, Any]
    if not is_plain(value) or is_out_of_bounds(name, value):
        return owner, None
    if field := getattr(cls, "__pydantic_fields__", {}).get(name):
        hint = hint_for(None, field.annotation, value)
        return owner, hint if describe(hint) else None
    if declared is None:
        return owner, hint_for(None, None, value, is_annotated=False)
    annotation = declared.parameter.annotation
    is_annotated = annotation is not declared.parameter.empty
    hint = hint_for(constructor_of(owner), annotation, value, is_annotated=is_annotated)
    return owner, hint if describe(hint) else None


def is_out_of_bounds(name: str, value: Any) -> bool:
    """Say whether plain data holds a key, an address or a command, which no file may give."""
    if _PLACE.search(name) or is_secret(name, value):
        return True
    if isinstance(value, dict):
        return any(is_out_of_bounds(*entry) for entry in value.items())
    if isinstance(value, list | tuple):
        return any(is_out_of_bounds("", item) for item in value)
    return isinstance(value, str) and _ADDRESS.fullmatch(value) is not None


def _is_settings(name: str, value: Any) -> bool:
    return name == "settings" and isinstance(value, Mapping | None)


def _holds_a_key(value: Any) -> bool:
    return isinstance(value, str | list | dict) and redact(text := repr(value)) != text


def _either(keys: list[str]) -> str:
    return " or ".join(map(repr, list(dict.fromkeys(keys))[:8]))
