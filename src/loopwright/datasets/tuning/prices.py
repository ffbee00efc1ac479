"""What can be known of a flow's cost before it runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from inspect import getclosurevars, isfunction
from typing import Any, NamedTuple

from ...core.agents.base import BaseAgent
from ...core.agents.parameters.keys import AnyAgent, Parameter, Parameters, contents_of
from ...core.layers.budget import Amounts
from ...core.values.built import Built, arguments_of
from ...core.values.errors import ConfigError
from ...core.values.messages import Message
from ...core.values.text import to_text
from ...llm.agent import LLMAgent
from ...models.base import ModelBase
from ...models.choose import as_models, in_force
from ...models.estimate import message_tokens


class Need(NamedTuple):
    """Something that counts in dollars, and the way to do without it."""

    what: str
    otherwise: str

    def unmet(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self.what} needs prices, but {cause}. Give each model a price=(input, output) in "
            "dollars for a million tokens, and have other steps return Usage(cost=...). "
            f"Or {self.otherwise}."
        )


CHEAPEST = Need('goal="cheapest"', 'tune with goal="best"')
MAX_COST = Need("max_cost", "leave max_cost out")
DOLLAR_BUDGET = Need("A budget in dollars", "budget in tokens or requests")


async def models_of(flow: AnyAgent) -> list[ModelBase]:
    """Return the models of a flow's parts, and of the agents that its functions name.

    A model that is hidden deeper shows its lack of a price when it first runs.
    """
    called = [agent for part in contents_of(flow).values() for agent in _agents_named_by(part)]
    found = [each for agent in (flow, *called) for each in Parameters(agent).by_key.values()]
    choices = [each.value for each in found if each.is_model and _is_chat_model(each)]
    models = [model for choice in choices for model in in_force(as_models(choice))]
    for model in models:
        if model.price is None:
            await model.prepare()  # which looks the price up
    return models


async def require_prices(flows: Iterable[AnyAgent], need: Need) -> None:
    for flow in flows:
        for model in await models_of(flow):
            if model.price is None:
                raise need.unmet(f"the price of {model.name!r} is unknown")


def least_cost(models: list[ModelBase], message: Any) -> Amounts:
    """Return the least that a run can cost if one of these models reads the message."""
    tokens = message_tokens(Message("user", to_text(message)))
    rate = min((model.price.input if model.price else 0 for model in models), default=0)
    return Amounts(1, tokens, tokens * rate / 1e6)


def _agents_named_by(part: Built) -> Iterator[AnyAgent]:
    for function in filter(isfunction, arguments_of(part).values()):
        with suppress(ValueError):  # a variable that has no value yet
            outer = getclosurevars(function)
            values = [*outer.nonlocals.values(), *outer.globals.values()]
            yield from (each for each in values if isinstance(each, BaseAgent))


def _is_chat_model(parameter: Parameter) -> bool:
    """A user's own agent may have a `model` of any kind, and report what that costs by itself."""
    return isinstance(parameter.agent, LLMAgent) and bool(parameter.value)
