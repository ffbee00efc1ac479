"""A looping graph in a stored run, which saves itself between passes as any loop does."""

from __future__ import annotations

import math

from ..core.journal.basics import WANTS_HISTORY
from ..core.journal.loop_checkpoints import LoopCheckpoints, Saved, forgo_checkpoint
from ..core.journal.record import CallRecord, record_of
from ..core.kernel.call import Call
from ..core.layers.withholding import WITHHELD
from ..core.values.history import LoopState
from ..core.values.snapshot import fingerprint
from ..core.workspace import files_of
from .scheduler import Scheduler

_FEW_PASSES = 1000  # the default limit; saving costs each pass more than a rare replay is worth


class PassCheckpoints:
    """The checkpoints of one call of a graph."""

    def __init__(self, record: CallRecord, scheduler: Scheduler, limit: float) -> None:
        self._journal = record.journal
        self._scheduler = scheduler
        self._is_short = limit <= _FEW_PASSES
        self._checkpoints = LoopCheckpoints(record, (), is_endless=limit == math.inf)
        self._files = files_of(record.call)

    @classmethod
    async def resume(cls, call: Call, scheduler: Scheduler, limit: float) -> PassCheckpoints | None:
        """Skip the passes that have been saved. Return `None` if this call cannot save any."""
        # A guard needs every step beneath it, and an evaluation every draft.
        if (record := record_of(call)) is None or WITHHELD.of(call) or WANTS_HISTORY.of(call):
            forgo_checkpoint(call, ())
            return None
        self = cls(record, scheduler, limit)
        checkpoints = self._checkpoints
        if (saved := await checkpoints.restore(_wiring_of(scheduler))) is not None:
            scheduler.restore(saved.state.number, saved.values)
            if self._files is not None and "files" in saved.values:
                await self._files.load(saved.values["files"])
        checkpoints.begin_with(scheduler.carried)
        return self

    def is_due(self) -> bool:
        """Say whether to save after the latest pass."""
        if self._is_short and "guards" not in self._journal.header:
            return False
        scheduler = self._scheduler
        is_due = self._checkpoints.is_due(scheduler.number, scheduler.carried)
        return is_due and bool(scheduler.starts)

    async def save(self) -> None:
        if (values := self._scheduler.save()) is None:
            return
        if self._files is not None:
            values["files"] = await self._files.save(())
            if values["files"] is None:  # they are too large
                return
        await self._checkpoints.save(Saved(LoopState(None, number=self._scheduler.number), values))


def _wiring_of(scheduler: Scheduler) -> str:
    """Hash what gives the bits of a saved state their meaning."""
    nodes = [
        [step.node.name, hex(step.earlier), sorted(step.ahead), sorted(step.behind)]
        for step in scheduler.steps
    ]
    return fingerprint(nodes)[:16]
