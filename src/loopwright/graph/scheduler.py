"""The scheduler: which nodes may run now, and with which values. It runs nothing itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.values.result import Result, is_denied, is_usable
from ..core.values.verdict import Verdict
from ..core.values.withheld import HoldsValues, TakenOut
from .errors import GraphError
from .order import members
from .rejections import Rejection, Rejections
from .schedule import PassStart, PlannedNode, Schedule

Job = tuple[PlannedNode, Any]  # a node that is due, and its message
Value = tuple[int, str]  # the node that made it, and its name
INPUT = -1  # stands for the node of a value that the graph was given


class Scheduler(HoldsValues):
    """The state of one call of a graph.

    A node sees what its feeders made in this pass, and otherwise what was there when the pass
    began. So no node can tell when an unrelated one finished.

    Attributes:
        drops_unchecked: Whether values can go once a guard has changed them.
        output: The name of the graph's output, which never does.
        unchecked: The values of this pass that hold what a guard has taken out.
        on_unchecked: Hears of more.
    """

    drops_unchecked = True
    output: str | None = None
    unchecked: frozenset[Value] = frozenset()
    on_unchecked: Callable[[Scheduler], object] | None = None

    def __init__(
        self,
        schedule: Schedule,
        values: dict[str, Any],
        keeps_going: Callable[[], bool],
        hidden: frozenset[str],
    ) -> None:
        self.steps = schedule.steps
        self._keeps_going = keeps_going  # whether rejected work may go on to any node
        self._hidden = hidden  # names that stay out of `values`, until a node replaces them
        self._schedule = schedule
        self._rejections: Rejections | None = None  # most calls never need one
        self._inputs = dict(values) if schedule.omissible else values
        self._values = values  # as this pass found them
        self._made: dict[int, dict[str, Any]] = {}  # in this pass, by node
        self._fresh = 0  # the nodes in `_made`
        self._done = 0  # nodes that ran, and choices that were made, when they last had a turn
        self._chosen = 0  # the targets at which this pass starts
        self._going_round = 0  # the nodes that have asked for another pass
        self._choices = -1 << len(self.steps)  # the bits above those of the nodes
        self._lacking: dict[int, str] = {}  # nodes that were due, and the value that they lacked
        self.number = 0
        self.unfinished = 0
        self.cut_short = 0  # the nodes whose latest result is not `completed`
        self.stops: dict[int, Rejection] = {}  # by node; they end the graph after this pass
        self.starts: list[PassStart] = [schedule.first]  # of the next pass

    def begin(self) -> list[Job]:
        """Start the next pass, and return its first jobs."""
        self._end_pass()
        self._fresh = self._chosen = self._going_round = 0
        for start in self.starts:
            self.unfinished |= start.scope
            self._chosen |= start.chosen
            self._done &= ~start.forget
        self.starts = []
        self.number += 1
        return self.due(self.unfinished)

    def _end_pass(self) -> None:
        for index in sorted(self._made):
            self._values.update(self._made[index])
        if self._rejections:
            self._rejections.end_pass(self._made)
        if self._hidden:
            self._hidden = self._hidden.difference(*self._made.values())
        if self.unchecked:
            self._hidden |= self._unchecked_names()
            self.unchecked = frozenset()
        self._made.clear()

    def hide_nothing(self) -> None:
        """Have the result hold all values, whatever guards do."""
        self._hidden = frozenset()
        self.drops_unchecked &= self.output is not None

    @property
    def carried(self) -> dict[str, Any]:
        """The values as the pass in progress found them. It is the same dict in every pass."""
        return self._values

    def save(self) -> dict[str, Any] | None:
        """Return all that the next pass needs, or `None` while a value is rejected work."""
        self._end_pass()
        verdicts = self._rejections.save() if self._rejections else {}
        if verdicts is None:
            return None
        starts = [(each.scope, each.chosen, each.forget, each.cause) for each in self.starts]
        return {
            "carried": self._values,
            "hidden": sorted(self._hidden),
            "nodes": [self._done, self.unfinished, self.cut_short],
            "lacking": self._lacking,
            "starts": starts,
            "verdicts": verdicts,
        }

    def restore(self, number: int, saved: dict[str, Any]) -> None:
        """Go on after the pass with this number. Call it before the first."""
        self.number = number
        self._values = saved["carried"]
        self._hidden = frozenset(saved["hidden"])
        self._done, self.unfinished, self.cut_short = saved["nodes"]
        self._lacking = saved["lacking"]
        self.starts = [PassStart(*start) for start in saved["starts"]]
        for index, verdict in saved["verdicts"].items():
            self._open_rejections().note_verdict(index, verdict)

    def due(self, candidates: int) -> list[Job]:
        """Return the jobs among `candidates` that can start, and skip the nodes that never will."""
        jobs = []
        while candidates := candidates & self.unfinished:
            # The first of them. No set is negated here, which is slow for a wide integer.
            step = self.steps[(candidates ^ (candidates - 1)).bit_length() - 1]
            candidates ^= step.bit
            if not step.earlier & self.unfinished:
                if step.after & self._going_round:  # the next pass has this node in its scope
                    self.unfinished &= ~step.put_off
                    continue
                if (arguments := self._arguments(step)) is None:
                    self.unfinished ^= step.bit
                    continue
                if self._rejections and self._stops_at(step, arguments):
                    continue
                bare = step.node.bare_input
                jobs.append((step, arguments if bare is None else arguments[bare]))
            candidates ^= candidates & step.later
        return jobs

    def before_meeting(self, jobs: list[Job]) -> int:
        """Return the nodes that come before the first one which has to run alone."""
        common = self.unfinished
        for step, _ in jobs:
            common &= step.later
        for index in members(common):
            if not self.steps[index].beside & self.unfinished:
                return self.steps[index].earlier & self.unfinished
        return self.unfinished

    def finish(self, step: PlannedNode, result: Result[Any]) -> None:
        """Take in a node's result. Raises `GraphError` if it does not fit the node."""
        node = step.node
        output = result.output
        if not result.completed and not is_usable(result):
            if is_denied(result) or not node.fits(output):
                self.stops[step.index] = Rejection(output, result.stopped, result.feedback)
                self.unfinished ^= step.bit  # as if skipped, so that nothing runs on its account
                return
            self._open_rejections().note_unusable(step.index, result)
        if not node.targets:
            if name := node.single_output:
                self._made[step.index] = {name: output}
                if isinstance(output, Verdict):
                    self._open_rejections().note_verdict(step.index, output)
            else:
                made = self._made[step.index] = node.unpack(output)
                for value in made.values():
                    if isinstance(value, Verdict):
                        self._open_rejections().note_verdict(step.index, value)
            self._fresh |= step.bit
            for choices, start in step.rewrites:
                if choices & self._done:
                    self.starts.append(start)
                    self._going_round |= step.bit
        elif (choice := node.choice(output)) in step.behind:
            self.starts.append(step.behind[choice])
            self._going_round |= step.bit
        else:
            self._done |= step.ahead.get(choice, 0)
        self.unfinished ^= step.bit
        self._done |= step.bit
        if not result.completed:
            self.cut_short |= step.bit
        elif self.cut_short:
            self.cut_short &= ~step.bit

    def values(self) -> dict[str, Any]:
        """Return every value so far, but for the hidden ones."""
        values = dict(self._values)
        for index in sorted(self._made):
            values.update(self._made[index])
        for name in self._hidden.difference(*self._made.values()) if self._hidden else ():
            values.pop(name, None)
        return values

    def checked_values(self) -> dict[str, Any]:
        """Return `values`, with `None` for those that hold what a guard has taken out."""
        values = self.values()
        return values | dict.fromkeys(self._unchecked_names() & values.keys())

    def final_values(self) -> dict[str, Any]:
        """Return `values` without those, so that no later step takes a `None` for one of them."""
        values = self.values()
        for name in self._unchecked_names() if self.unchecked else ():
            values.pop(name, None)
        return values

    def _unchecked_names(self) -> set[str]:
        latest = {name: index for index in sorted(self._made) for name in self._made[index]}
        return {name for maker, name in self.unchecked if latest.get(name, INPUT) == maker}

    def _made_by(self, maker: int) -> dict[str, Any]:
        return self._values if maker == INPUT else self._made.get(maker, {})

    def _leading_to(self, index: int | None) -> set[Value]:
        """Return the values that a node, or any before it, has made or been given."""
        if index is None or not 0 <= index < len(self.steps):  # as for a guard in a hook
            return set()
        earlier = list(members(self.steps[index].earlier))
        read = (name for each in (*earlier, index) for name, _ in self.steps[each].reads)
        made = {(each, name) for each in earlier for name in self._made_by(each)}
        return made | {(INPUT, name) for name in read if name in self._values}

    def note_taken_out(self, taken_out: TakenOut, step: int | None) -> None:
        if not self.drops_unchecked:
            return
        if self.output is None:  # They are its result, which must not depend on timing or a replay.
            suspects, holds_text = self._leading_to(step), taken_out.is_quoted_in
        else:
            suspects = {(by, name) for by in (INPUT, *self._made) for name in self._made_by(by)}
            holds_text = taken_out.is_in
        values = {(maker, name): self._made_by(maker)[name] for maker, name in suspects}
        found = {
            (maker, name)
            for (maker, name), value in values.items()
            if name != self.output and not isinstance(value, Verdict) and holds_text(value)
        }
        if not found <= self.unchecked:
            self.unchecked |= found
            if self.on_unchecked is not None:
                self.on_unchecked(self)

    def unchecked_values(self) -> list[Value]:
        """Return those that are still there. A larger budget may undo a stop, so none after one."""
        if self.stops or self.cut_short or self._lacking:
            return []
        return [each for each in self.unchecked if not self.is_gone(each)]

    def is_gone(self, value: Value) -> bool:
        maker, name = value
        return self._made_by(maker).get(name, ...) is None

    def readers_of(self, value: Value) -> set[int]:
        """Return the nodes that have been given a value, or may yet be."""
        maker, name = value
        return {
            step.index
            for step in self.steps
            if step.bit & (self.unfinished | self._done)
            for read, feeders in step.reads
            if read == name and (maker == INPUT or feeders >> maker & 1)
        }

    def final_rejection(self, output: str | None) -> Rejection | None:
        """Return what stands against the graph's output, once the last pass has ended."""
        if self._rejections is None:
            return None
        self._rejections.end_pass(self._made)
        return self._rejections.at_end(output, self._done)

    def good_values(self) -> set[str]:
        """Return the names of the values that are no rejected work. A verdict is none."""
        at_fault = self._open_rejections().names_at_fault(self._made, self._done)
        values = self.final_values().items()
        return {
            name for name, value in values if name not in at_fault or isinstance(value, Verdict)
        }

    def check_nothing_is_left(self) -> None:
        """Raise `GraphError` if a node was due at its last turn, and could not run."""
        for index, name in sorted(self._lacking.items()):
            step = self.steps[index]
            feeders = members(dict(step.reads)[name])
            names = " or ".join(repr(self.steps[feeder].node.name) for feeder in feeders)
            raise GraphError(
                f"Node {step.node.name!r} is due but cannot run: it needs {name!r}, and {names} "
                f"did not produce it. Give the parameter a default, or produce {name!r} on every "
                "branch that leads here. To skip the node along with a branch, have it wait_for "
                "a signal that the branch emits."
            )

    def _open_rejections(self) -> Rejections:
        if self._rejections is None:
            self._rejections = Rejections(self._schedule)
        return self._rejections

    def _stops_at(self, step: PlannedNode, arguments: dict[str, Any]) -> bool:
        """End the graph at a node that would be given rejected work, and say whether it was."""
        rejection = self._open_rejections().kept_from(step, arguments, self._fresh, self._done)
        if rejection is None or self._keeps_going():
            return False
        self.stops[step.index] = rejection
        self.unfinished &= ~(step.bit | step.later)
        return True

    def _arguments(self, step: PlannedNode) -> dict[str, Any] | None:
        """Return a node's arguments, or None if it does not run in this pass."""
        if self._lacking:
            self._lacking.pop(step.index, None)
            if any(step.earlier >> index & 1 for index in self._lacking):
                return None
        if not step.bit & self._chosen:
            for need in step.needs:
                if not need & self._done:
                    return None
            # A branch that has gone round does not reach the node, but a route may choose it.
            if step.unless & self._fresh and not step.needs[0] & self._done & self._choices:
                return None
        arguments = {}
        for name, feeders in step.reads:
            ran = feeders & self._fresh
            found = self._values
            if name in step.node.defaults and ran == feeders and name in self._schedule.omissible:
                found = self._inputs  # What a nested graph left out is not its earlier value.
            while ran:  # from the last feeder back, as a nested graph may omit an output
                last = ran.bit_length() - 1
                if name in self._made[last]:
                    found = self._made[last]
                    break
                ran ^= 1 << last
            if name in found:
                arguments[name] = found[name]
            elif name not in step.node.defaults:
                self._lacking[step.index] = name
                return None
        return arguments
