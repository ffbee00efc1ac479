"""Dropping the values that hold what a guard has taken out, once no node is left to read them.

`SharedValues` is for a graph with no loop. The passes of any other are emptied at its checkpoints.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

from ..core.agents.current_cycle import notes_round
from ..core.journal.record import CallRecord
from ..core.journal.shared_messages import SharedMessage
from ..core.journal.unchecked import SEAL
from ..core.kernel.call import Call
from ..core.values.span import Place
from .scheduler import INPUT, Scheduler, Value


def note_unchecked(record: CallRecord, scheduler: Scheduler) -> None:
    """Store which values those are. In a replay, guards may be skipped or see only stand-ins."""
    record.journal.note(_key(record, scheduler), {"unchecked": sorted(scheduler.unchecked)})


async def recall_unchecked(record: CallRecord, scheduler: Scheduler) -> None:
    entry = await record.journal.find(_key(record, scheduler)) or {}
    scheduler.unchecked = frozenset(map(tuple, entry.get("unchecked", ())))


def _key(record: CallRecord, scheduler: Scheduler) -> str:
    return f"{record.key}{SEAL}values-{scheduler.number}"


class SharedValues(SharedMessage):
    """The layer round a stored graph's nodes. A replay gives `None` for a value that has gone."""

    def __init__(self, record: CallRecord, scheduler: Scheduler) -> None:
        super().__init__(record, self._inputs_without, list(notes_round(record.call)))
        self._scheduler = scheduler

    def has_text(self) -> bool:
        return bool(self._scheduler.unchecked_values())

    def choose_skipped(self, outputs: Mapping[Place, Any]) -> Mapping[Place, Any]:
        """Skip the nodes that have made or read a value which can then go."""
        scheduler = self._scheduler
        places = {place[2]: place for place in outputs}
        chosen: dict[int, Any] = {}
        for value in scheduler.unchecked_values():
            maker, name = value
            users = self._readers(value, self.spent.keys()) | ({maker} - {INPUT})
            if not users <= places.keys():
                continue
            chosen |= {index: outputs[places[index]] for index in users - chosen.keys()}
            if maker != INPUT:
                node = scheduler.steps[maker].node
                rest = None if node.single_output else node.unpack(chosen[maker]) | {name: None}
                chosen[maker] = rest
        return {places[index]: output for index, output in chosen.items()}

    def needs_what_has_gone(self, step: Call) -> bool:
        scheduler = self._scheduler
        gone = filter(scheduler.is_gone, scheduler.unchecked)
        return any(step.span.place[2] in scheduler.readers_of(value) for value in gone)

    def _readers(self, value: Value, spent: Set[Place]) -> set[int]:
        return self._scheduler.readers_of(value) - {index for _, _, index in spent}

    def _inputs_without(self, spent: Set[Place]) -> Any:
        inputs = (value for value in self._scheduler.unchecked_values() if value[0] == INPUT)
        gone = dict.fromkeys(value[1] for value in inputs if not self._readers(value, spent))
        return self._scheduler.carried | gone if gone else self.record.call.message
