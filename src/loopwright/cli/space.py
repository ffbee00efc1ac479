"""A tuning's space as text: `--try`, `--rewrite` and `--space`.

It is someone's data, so each value is held to the rules of a parameters file.
"""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.agents.parameters.copying import Change, with_changes
from ..core.agents.parameters.files import changes_in_option, changes_in_table, read_table
from ..core.agents.parameters.keys import AnyAgent, Parameters
from ..core.agents.parameters.models import with_models
from ..core.values.errors import ConfigError
from ..core.values.redaction import redact
from ..datasets.tuning.rewrite import Rewrite

_REWRITE_OPTIONS = ("rewrite", "tries", "columns", "instructions")


def read_space(
    flow: AnyAgent, file: Path | None, tries: Sequence[str], rewrites: Sequence[str]
) -> dict[str, Any]:
    """Return what `tune` takes as its `space`. An option replaces the file's entry for its key."""
    parameters = Parameters(flow)
    space: dict[str, Any] = {}
    if file is not None:
        table, place_of = read_table(file)
        for steps, entry in _entries(table, ()):
            key, value = _read_entry(parameters, ".".join(steps), entry, place_of(steps))
            if key in space:
                raise ConfigError(f"{place_of(steps)}: {key} is given twice. Delete one of them.")
            space[key] = value
        if not space:
            raise ConfigError(f"{file} has nothing to try. Add a line such as cycles = [1, 2, 4].")
    tried: dict[str, list[Any]] = {}
    for option in tries:
        key, values = _read_try(parameters, option)
        tried.setdefault(key, []).extend(values)
    space |= tried
    for option in rewrites:
        key, _, model = option.partition("=")
        key, rewrite = _read_entry(parameters, key.strip(), {"rewrite": model.strip()}, "--rewrite")
        if key in tried:
            raise ConfigError(f"{key} has both --try and --rewrite. Drop one of them.")
        space[key] = rewrite
    return space


def _entries(table: Mapping[str, Any], outer: tuple[str, ...]) -> Iterator[tuple[Any, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and not isinstance(value.get("rewrite"), str) and len(outer) < 9:
            yield from _entries(value, (*outer, name))
        else:
            yield (*outer, name), value


def _read_try(parameters: Parameters, option: str) -> tuple[str, list[Any]]:
    key, equals, text = (part.strip() for part in option.partition("="))
    if not (equals and text):
        raise ConfigError(redact(f"--try takes KEY=A,B, such as cycles=1,2,4, not {option!r}."))
    if not text.startswith(("'", '"', "[")):
        own = _at("--try", lambda: parameters.find(key))
        if not all(words := [word.strip() for word in text.split(",")]):
            raise ConfigError(f'--try {key} has an empty value. Write an empty text as "".')
        changes = [each for w in words for each in changes_in_option(parameters, f"{key}={w}")]
        return own.key, _checked(parameters, changes, "--try")
    try:
        [values] = tomllib.loads(f"values = [{text}]").values()
    except ValueError:
        raise ConfigError(
            f'--try {key}: put every value in quotes or none, as in \'{key}="Yes, sir","No"\'.'
        ) from None
    if len(values) == 1 and isinstance(values[0], list):  # as in cycles=[1,2,4]
        [values] = values
    return _read_entry(parameters, key, values, "--try")


def _read_entry(parameters: Parameters, key: str, entry: Any, place: str) -> tuple[str, Any]:
    key = _at(place, lambda: parameters.find(key)).key
    if isinstance(entry, dict):
        return key, _at(place, lambda: _rewrite(parameters, key, entry))
    if not isinstance(entry, list) or not entry:
        raise ConfigError(
            f"{place}: {key} takes a list of the values to try, in square brackets, or "
            '{rewrite = "a model\'s name"}.'
        )
    changes = [
        change
        for value in entry
        for change in changes_in_table(parameters, (), {key: value}, lambda _: place)
    ]
    if [each.parameter.key for each in changes] != [key] * len(entry):
        raise ConfigError(f"{place}: vary what is within {key} one by one, as {key}.NAME.")
    return key, _checked(parameters, changes, place)


def _checked(parameters: Parameters, changes: Sequence[Change], place: str) -> list[Any]:
    for each in changes:
        with_changes(parameters.flow, [Change(each.parameter, each.value, lambda: place)])
    return [each.value for each in changes]


def _rewrite(parameters: Parameters, key: str, options: Mapping[str, Any]) -> Rewrite:
    """As for any model that is named in a file, the server and the key are the agent's own."""
    if unknown := options.keys() - _REWRITE_OPTIONS:
        raise ConfigError(f"A rewrite takes {', '.join(_REWRITE_OPTIONS)}, not {min(unknown)!r}.")
    if not options["rewrite"]:
        raise ConfigError(f"Name the model that rewrites, as in {key}=openai/gpt-5.6.")
    owner = key.rpartition(".")[0]
    model, settings = (parameters.get(f"{owner}.{n}".lstrip(".")) for n in ("model", "settings"))
    chosen = with_models(
        model and model.value,
        options["rewrite"],
        settings and settings.value,
        kept=(),
        is_data=True,
    )
    return Rewrite(chosen, **{name: options[name] for name in options.keys() - {"rewrite"}})


def _at(place: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except ConfigError as error:
        raise ConfigError(redact(f"{place}: {error}")) from None
