"""A loop in a stored run: its checkpoints, and the steps that its old rounds had."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..journal.loop_checkpoints import LoopCheckpoints, Saved
from ..journal.record import CallRecord
from ..values.history import CycleRecord
from ..values.loop_rules import without_old_cycles
from ..values.span import Place
from .base import BaseAgent
from .held import Contents, Held
from .rounds import FIRST_MESSAGE, Rounds

if TYPE_CHECKING:
    from .loop_files import LoopFiles


class StoredLoop:
    """What `Rounds.resume` and `Rounds.checkpoint` do when there is a journal.

    Attributes:
        checkpoints: The loop's, if it is one that can be saved.
    """

    def __init__(
        self, record: CallRecord, outer: tuple[Place, ...], files: LoopFiles | None
    ) -> None:
        self.checkpoints: LoopCheckpoints | None = None
        self._record = record
        self._outer = outer
        self._files = files
        self._has_own_task = False
        self._all_steps: Sequence[BaseAgent[Any, Any]] = ()  # while old rounds may lack some

    async def skip_saved_rounds(self, rounds: Rounds[Any], carried: Any) -> Any:
        """Put the loop where its latest checkpoint has it, and return what that carries."""
        self._has_own_task = rounds.state.task is not FIRST_MESSAGE
        is_endless = rounds.rules.cycles == math.inf
        self.checkpoints = LoopCheckpoints(self._record, self._outer, is_endless=is_endless)
        if (saved := await self.checkpoints.restore()) is not None:
            carried = await self._take_up(rounds, saved)
        self.checkpoints.begin_with(carried)
        return carried

    async def _take_up(self, rounds: Rounds[Any], saved: Saved) -> Any:
        state, values = saved
        if self._has_own_task:
            state.task = rounds.state.task
        rounds.restore(state)
        if self._files is not None and "files" in values:
            await self._files.tree.load(values["files"])
        rounds.draft = values["draft"]
        rounds.has_draft = values["has_draft"]
        if "amended" in values:
            rounds.amend(values["amended"])
        if "carried" in values:
            return values["carried"]
        return rounds.draft if values["carries_draft"] else rounds.feedback

    def is_due(self, rounds: Rounds[Any], carried: Any, held: list[Held]) -> bool:
        """Say whether the loop should be saved after its latest round."""
        if self.checkpoints is None or not self.checkpoints.is_due(rounds.state.number, carried):
            return False
        if not rounds.can_go_on or rounds.state.task is FIRST_MESSAGE:
            return False
        # A checkpoint cannot say that work is held back, so it waits until the loop keeps none.
        work = [each for each in reversed(held) if not _is_nothing(each)]
        if not work:
            return True
        kept = Contents(carried), Contents([record.draft for record in rounds.state.records])
        return not any(each.is_in(contents) for each in work for contents in kept)

    async def save(
        self, rounds: Rounds[Any], carried: Any, amended: tuple[CycleRecord, Any] | None, keep: int
    ) -> None:
        """Save the loop with its latest `keep` records, unless its files cannot be saved."""
        assert self.checkpoints is not None
        records = rounds.state.records
        values = {"draft": rounds.draft, "has_draft": rounds.has_draft}
        # A writer knows the draft and the feedback by identity, so neither is stored twice.
        values["carries_draft"] = carried is rounds.draft
        if carried is not rounds.draft and carried is not rounds.feedback:
            values["carried"] = carried
        if amended is not None and amended[0] is records[-1]:
            values["amended"] = amended[1]
        kept = replace(rounds.state, records=without_old_cycles(records, keep))
        if self._has_own_task:  # which a resume has again, and a guard may not have passed
            kept.task = None
        if self._files is not None:
            values["files"] = await self._files.tree.save(each.changes for each in kept.records)
            if values["files"] is None:
                return
        await self.checkpoints.save(Saved(kept, values))

    async def allow_for_added_steps(self, rounds: Rounds[Any]) -> None:
        """Have each recorded round run only the steps that it had, beginning with the next."""
        self._all_steps = rounds.steps
        await self.look_up_steps(rounds)

    async def look_up_steps(self, rounds: Rounds[Any]) -> None:
        """Set the loop's `steps` for its next round."""
        if not self._all_steps:
            return
        from ..journal.added_steps import steps_of_round

        number = rounds.state.number + 1
        rounds.steps = await steps_of_round(self._record, self._outer, number, self._all_steps)
        if self._record.has_new_rounds:
            self._all_steps = ()


def _is_nothing(held: Held) -> bool:
    """Say whether it is the lack of an output, as after a denial, that the flow went on from."""
    return held.work is None and held.may_go_on
