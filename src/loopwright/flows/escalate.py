"""A cycle's step that turns to a stronger agent when the work stops improving."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..core.agents.base import Agent, In, Out
from ..core.agents.context import FlowContext
from ..core.agents.current import current_call
from ..core.agents.flow import Flow
from ..core.agents.rounds import Rounds
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.loop_rules import LoopRules, has_stalled
from ..core.values.traits import Arrow, Traits
from ..core.values.warnings import warn


class Escalate(Flow[In, Out]):
    """A step of a loop that runs its first agent, and moves on when the work stalls.

    It takes the next agent after `patience` cycles in a row with no progress, and never goes
    back. Progress is a better score or, without scores, a changed draft.
    """

    traits = Traits(kind="escalate")

    def __init__(
        self,
        agents: Iterable[Agent[In, Out] | Callable[[Any], Any]],
        *,
        patience: int = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(agents, name=name)
        self._patience = checks.count("patience", patience)

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        if not (loops := current_call().shared(Rounds)):
            raise ConfigError(
                f"{self.name!r} moves on when a loop stalls, so it must be a step of one: "
                "CycleFlow([Escalate([cheap, strong])], observer=critic, cycles=6). "
                "To move on after a failure, use Fallback."
            )
        level = min(self._stalls(loops[0]), len(self.parts) - 1)
        # A label only where the name does not tell the agents apart.
        is_alike = sum(part.name == self.parts[level].name for part in self.parts) > 1
        label = f"level {level + 1}" if is_alike else ""
        return await context.step(self.parts[level], message, index=level, label=label)

    def _stalls(self, loop: Rounds) -> int:
        """Return how often the work has stalled since this step first ran in the loop."""
        state = loop.state
        # Two of one name that wait equally long move on together, so they can share a note.
        key = f"{self.name} {self._patience} {[part.name for part in self.parts]}"
        if key not in state.notes:
            self._warn_if_loop_ends_first(loop.rules)
        loop.remember(self._patience + 1)
        stalls, since = state.notes.setdefault(key, [0, state.number])
        if state.number - since >= self._patience and has_stalled(state.records, self._patience):
            stalls += 1
            state.notes[key] = [stalls, state.number]
        return int(stalls)

    def _warn_if_loop_ends_first(self, rules: LoopRules) -> None:
        if rules.patience is not None and rules.patience <= self._patience:
            warn(
                f"The loop round {self.name!r} gives up after patience={rules.patience}, before "
                f"it can move on. Give the CycleFlow a patience above {self._patience}, or none."
            )
        if len(self.parts) > 1 and rules.cycles < self._patience + 2:
            warn(
                f"The loop round {self.name!r} ends after cycles={rules.cycles}, before it can "
                f"move on. Give the CycleFlow at least cycles={self._patience + 2}."
            )

    def arrows(self) -> Iterable[Arrow]:
        for index in range(len(self.parts)):
            yield Arrow(index - 1, index, "stalls", back=True) if index else Arrow(None, 0)
            yield Arrow(index, None)

    def caption(self) -> str:
        return f"patience {self._patience}"
