"""One of several steps, chosen by another."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

from ..core.agents.base import AgentLike, In, Out
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.values import checks
from ..core.values.errors import ConfigError, LoopwrightError
from ..core.values.result import is_usable
from ..core.values.span import Place
from ..core.values.text import shorten
from ..core.values.traits import Arrow, Traits


class BranchFlow(Flow[In, Out]):
    """Lets the selector's output pick a key, and gives that branch the original message.

    A text that is no key as it stands is tried again without its case, its spaces and its final
    full stop, as models write them. With no `default`, an unknown key is a `LoopwrightError`.
    """

    traits = Traits(kind="branch", one_branch=True)
    _shares_message = True

    def __init__(
        self,
        selector: AgentLike,
        branches: Mapping[Any, AgentLike],
        default: AgentLike | None = None,
        *,
        name: str | None = None,
    ) -> None:
        if not isinstance(branches, Mapping) or not branches:
            raise ConfigError('branches must map keys to steps, such as {"billing": billing}.')
        others = [] if default is None else [default]
        super().__init__([selector, *branches.values(), *others], name=name)
        self._indexes = {key: index for index, key in enumerate(branches, 1)}
        self._default = None if default is None else len(self.parts) - 1

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        choice = await context.step(self.parts[0], message, is_work=False)
        if not is_usable(choice):
            context.end(choice.stopped, completed=False)
            return None
        index = self._index(choice.output)
        return await context.step(self.parts[index], message, index=index)

    def _message_without(self, message: Any, spent: Set[Place]) -> Any:
        return None if len(spent) == 2 else message  # the selector and its choice

    def _index(self, key: Any) -> int:
        if isinstance(key, Hashable) and key in self._indexes:
            return self._indexes[key]
        alike = [
            i for k, i in self._indexes.items() if _loosely(k) and _loosely(k) == _loosely(key)
        ]
        if len(alike) == 1:
            return alike[0]
        if self._default is not None:
            return self._default
        raise LoopwrightError(
            f"The selector of {self.name!r} gave {shorten(repr(key), 80)}, but the branches are "
            f"{', '.join(map(repr, self._indexes))}."
            f"{checks.nearest(shorten(str(key), 80), map(str, self._indexes))} "
            "Add that branch, or a default=."
        )

    def arrows(self) -> Iterable[Arrow]:
        yield Arrow(None, 0)
        labels = [*map(str, self._indexes), "otherwise"]
        for index in range(1, len(self.parts)):
            yield from (Arrow(0, index, labels[index - 1], choice=True), Arrow(index, None))


def _loosely(key: Any) -> str:
    return key.strip().removesuffix(".").casefold() if isinstance(key, str) else ""
