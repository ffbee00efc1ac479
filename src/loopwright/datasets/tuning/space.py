"""The candidates of a tuning. Each is built, and so checked, before any money is spent."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from ...core.agents.base import AgentLike
from ...core.agents.functions import as_agent
from ...core.agents.parameters.keys import AnyAgent, Parameter, Parameters
from ...core.agents.parameters.kinds import accepts, is_plain, is_unchanged
from ...core.agents.parameters.models import holds_models, names_of
from ...core.values import checks
from ...core.values.errors import ConfigError
from ...core.values.redaction import redact
from ...flows.cycle import CycleFlow
from ...observe.formatting import one_line
from .rewrite import Rewrite

BASELINE = "baseline"
_CAPS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)  # the values of `cycles` among the stop rules
_PATIENCES = (1, 2, 3)
_LONGEST_LABEL = 48


@dataclass(frozen=True, eq=False)
class Variant:
    """A flow in the race.

    Attributes:
        changes: How it differs from the baseline. A rival has none.
        is_recorded: Whether the baseline's recorded drafts show how it would have ended.
    """

    name: str
    flow: AnyAgent
    changes: Mapping[str, Any] = field(default_factory=dict)
    is_rival: bool = False
    is_recorded: bool = False


class Space:
    """What `space` and `rivals` ask for.

    Attributes:
        variants: The baseline's challengers, before any text is rewritten.
        size: How many combinations the space has, of which `variants` may hold a sample.
    """

    def __init__(
        self,
        flow: AnyAgent,
        space: Mapping[str, Any] | None,
        rivals: Mapping[str, AgentLike] | None,
        most: int,
        seed: int,
    ) -> None:
        checks.count("max_candidates", most)
        checks.count("seed", seed, minimum=0)
        self.baseline = Variant(BASELINE, flow)
        self.parameters = Parameters(flow)
        self.rewrites: dict[str, Rewrite] = {}
        self._choices: dict[str, list[Any]] = {}
        self._texts: dict[str, list[str]] = {}  # that were rewritten, in order, to number them
        self._built: dict[str, Variant] = {}
        self._is_recorded = False
        others = _rivals(rivals)
        self._read({} if space is None else space)
        if not (space or others):
            self._take_stop_rules()
        self.size = math.prod(map(len, self._choices.values()))
        self.is_sampled = self.size > most
        combinations = self._sample(most, seed) if self.is_sampled else self._grid()
        own = dict.fromkeys(map(self.variant, combinations))
        self.variants = [each for each in own if each is not self.baseline]
        for rival in others:
            if rival.name == BASELINE or rival.name in self._built:
                raise ConfigError(f"The name {rival.name!r} is taken. Give that rival another.")
        self.variants += others
        if not (self.variants or self.rewrites):
            raise ConfigError(
                f"There is nothing to try: {flow.name!r} has those values already. Give others, "
                'as in space={"cycles": [1, 2, 4]}.'
            )

    def variant(self, values: Mapping[str, Any]) -> Variant:
        """Return the baseline with these values. Equal values give the very same variant."""
        changes = {
            key: values[key]
            for key in (*self._choices, *self.rewrites)
            if key in values and not self._has_already(key, values[key])
        }
        if not changes:
            return self.baseline
        name = ", ".join(f"{key}={self._label(key, value)}" for key, value in changes.items())
        if name not in self._built:
            flow = self.baseline.flow.replace(changes)
            self._built[name] = Variant(name, flow, changes, is_recorded=self._is_recorded)
        return self._built[name]

    def text_of(self, key: str) -> str:
        """Return the baseline's text for a parameter that is to be rewritten."""
        return self.parameters.find(key).value or ""

    def _read(self, space: Mapping[str, Any]) -> None:
        if not isinstance(space, Mapping):
            raise ConfigError(
                f'space is a dict, such as {{"cycles": [1, 2, 4]}}, not a {type(space).__name__}.'
            )
        spellings: dict[str, str] = {}
        for key, values in space.items():
            parameter = self.parameters.find(key)
            if (other := spellings.setdefault(parameter.key, key)) != key:
                raise ConfigError(f"{other!r} and {key!r} are one parameter. Drop one of them.")
            if isinstance(values, Rewrite):
                _check_is_text(parameter)
                self.rewrites[key] = values
            else:
                self._choices[key] = _listed(key, values)

    def _take_stop_rules(self) -> None:
        """Try each stricter way to stop the flow's outermost loop."""
        caps = [each for each in self.parameters.by_key.values() if each.path == ("cycles",)]
        cap = next((each for each in caps if isinstance(each.agent, CycleFlow)), None)
        if cap is None or cap.value == 1:
            raise ConfigError(
                f"{self.baseline.flow.name!r} has no CycleFlow of several cycles, so it has no "
                'stop rules to try. Say what to vary, as in space={"writer.model": [a, b]}, or '
                'give rivals={"name": flow}.'
            )
        prefix = cap.key.removesuffix("cycles")
        patience, returns, observer = (
            self.parameters.find(prefix + name).value
            for name in ("patience", "returns", "observer")
        )
        # The present value comes first, so that of two equal candidates the plainer one wins.
        self._choices[cap.key] = [cap.value, *(n for n in _CAPS if n < cap.value)]
        stricter = [n for n in _PATIENCES if n < min(patience or math.inf, cap.value - 1)]
        self._choices[prefix + "patience"] = [patience, *stricter]
        if returns == "steps" and observer is not None:
            self._choices[prefix + "returns"] = ["steps", "best"]
        # What comes after an inner loop must really run, to show what it makes of another draft.
        self._is_recorded = cap.agent is self.baseline.flow

    def _grid(self) -> Iterator[dict[str, Any]]:
        for values in product(*self._choices.values()):
            yield dict(zip(self._choices, values, strict=True))

    def _sample(self, count: int, seed: int) -> Iterator[dict[str, Any]]:
        """Draw different combinations, in which each parameter's values come up evenly."""
        dice = random.Random(seed)
        decks: dict[str, list[int]] = {key: [] for key in self._choices}
        drawn: dict[tuple[int, ...], None] = {}
        while len(drawn) < count:
            for key, deck in decks.items():
                if not deck:
                    deck += range(len(self._choices[key]))
                    dice.shuffle(deck)
            drawn[tuple(deck.pop() for deck in decks.values())] = None
        for place, (key, values) in enumerate(self._choices.items()):
            for index in set(range(len(values))) - {each[place] for each in drawn}:
                self.baseline.flow.replace({key: values[index]})  # a bad value is never let pass
        for indexes in drawn:
            pairs = zip(self._choices.items(), indexes, strict=True)
            yield {key: values[index] for (key, values), index in pairs}

    def _has_already(self, key: str, value: Any) -> bool:
        if key in self.rewrites:
            return bool(value == self.text_of(key))
        parameter = self.parameters.find(key)
        return _is_same(value, parameter.value) or _is_same(value, parameter.shown)

    def _label(self, key: str, value: Any) -> str:
        """Return a short name for a value, which no other value of the parameter has."""
        if key in self.rewrites:
            texts = self._texts.setdefault(key, [])
            if value not in texts:
                texts.append(value)
            return f"rewrite {texts.index(value) + 1}"
        values = self._choices[key]
        index = next(index for index, each in enumerate(values) if _is_same(each, value))
        label = one_line(value_as_text(value))
        if len(label) > _LONGEST_LABEL:
            return f"{'text' if isinstance(value, str) else 'choice'} {index + 1}"
        is_taken = any(one_line(value_as_text(each)) == label for each in values[:index])
        return f"{label} #{index + 1}" if is_taken else label


def value_as_text(value: Any) -> str:
    """Return a parameter's value for people to read. An object goes by its name."""
    if holds_models("", value):
        value = names_of(value)
    if isinstance(value, str) and not value:
        return '""'
    if is_plain(value):
        return redact(value if isinstance(value, str) else repr(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(value_as_text, value))}]"
    return str(getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__))


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (is_plain(a) and is_plain(b) and is_unchanged(a, b))


def _listed(key: str, values: Any) -> list[Any]:
    if values is Rewrite:
        raise ConfigError(f"{key}: give Rewrite a model, as in Rewrite(model='openai/gpt-5.6').")
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise ConfigError(
            f"{key}: give a list of values to try, or a Rewrite, not a {type(values).__name__}. "
            "Put a single value in square brackets."
        )
    if not 0 < len(values) <= 1000:
        raise ConfigError(f"{key}: give from 1 to 1,000 values to try, not {len(values):,}.")
    if any(isinstance(each, Rewrite) for each in values):
        raise ConfigError(f"{key}: a Rewrite stands in the place of the list, not inside it.")
    return list(values)


def _check_is_text(parameter: Parameter) -> None:
    takes_any_text = accepts(parameter.hint, "Any text at all.") and not parameter.is_model
    if not (takes_any_text and isinstance(parameter.value, str | None)):
        raise ConfigError(
            f"{parameter.key} is not a free text, so Rewrite cannot write it. "
            "Give a list of values to try."
        )


def _rivals(rivals: Mapping[str, AgentLike] | None) -> list[Variant]:
    if rivals is None:
        return []
    if not isinstance(rivals, Mapping) or not all(isinstance(name, str) for name in rivals):
        raise ConfigError('rivals are flows by name, such as rivals={"wide": BestOf(...)}.')
    return [Variant(name, as_agent(flow), is_rival=True) for name, flow in rivals.items()]
