"""A tuning in sentences, for its text, its page and the command."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ...core.agents.parameters.keys import Parameters
from ...core.values.usage import Usage
from ...observe.formatting import escape_controls, format_count, one_line
from ..equal_cost import Unit
from .goals import Goal
from .space import value_as_text

if TYPE_CHECKING:
    from .result import FinalTest, Tuning

_SHORT_VALUE = 60  # characters that fit in a sentence


def dollars(value: float) -> str:
    """Keep three digits. A run may cost a hundredth of a cent, and two such must still differ."""
    decimals = max(2, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"${value:,.{decimals}f}"


class Changed(NamedTuple):
    key: str
    old: str
    new: str

    @property
    def is_long(self) -> bool:
        """Whether a value is too long, or too like a sentence, to stand inside one."""
        texts = (self.old, self.new)
        return any(len(text) > _SHORT_VALUE or "\n" in text or text.endswith(".") for text in texts)


@dataclass(frozen=True)
class TuningFindings:
    """`searched` counts the rows of the search. Costs are in `unit`.

    `took` is what the whole tuning cost, with the replies that came from a store or a cache.
    """

    tuning: Tuning
    goal: Goal
    unit: Unit
    test: FinalTest
    searched: int
    took: Usage
    cautions: tuple[str, ...]

    @property
    def has_challenger(self) -> bool:
        return self.tuning.winner is not self.tuning.baseline

    @property
    def changed(self) -> list[Changed]:
        """How the winner differs from the baseline."""
        parameters = Parameters(self.tuning.baseline.flow)
        return [
            Changed(key, value_as_text(parameters.find(key).value), value_as_text(value))
            for key, value in self.tuning.winner.changes.items()
        ]

    @property
    def answer(self) -> str:
        """One sentence: what to do."""
        test = self.test
        name = one_line(self.tuning.winner.name)
        if not self.tuning.winner.changes:
            name = f'the rival "{name}"'
        if not self.has_challenger:
            if self.goal.aim == "cheapest":
                return "Keep the flow as it is: no cheaper candidate scored as well."
            limit = " within max_cost" if self.goal.max_cost else ""
            return f"Keep the flow as it is: no candidate{limit} scored better."
        if test.verdict == "worse":
            fault = "scored worse"
            if test.crash:
                fault = "crashed"
            elif test.misses_on_cost:
                fault = "saved nothing" if self.goal.aim == "cheapest" else "passed max_cost"
            return f"Keep the flow as it is: {name} won the search, but {fault} on fresh rows."
        if test.verdict == "cannot tell":
            doubt = "whether it is better"
            if self.goal.aim == "cheapest":
                doubt = f"whether it loses more than {self.tolerance}"
            return (
                f"The search chose {name}{self._for_the_cost}, but {self.held_out:,} fresh rows "
                f"cannot tell {doubt}."
            )
        own, base = test.costs
        if test.verdict == "as good" and round(own, 12) > round(base, 12):
            return (
                f"The search chose {name}{self._for_the_cost}, but on fresh rows it is not "
                "clearly better."
            )
        gain = "as well"
        if test.verdict == "better":
            gain = f"{self.gap(test.comparison.difference).lstrip('+')} higher"
        return f"Use {name}: it scores {gain}{self._for_the_cost}."

    @property
    def changes(self) -> list[str]:
        """One sentence for each change to make."""
        if not self.tuning.changes:
            return []
        return [
            f"Change {each.key} to: {escape_controls(each.new)}"
            if each.is_long
            else f"Change {each.key} from {one_line(each.old)} to {one_line(each.new)}."
            for each in self.changed
        ]

    @property
    def evidence(self) -> list[str]:
        """What the final test showed, and how sure that is."""
        test = self.test
        (own, base) = self.test.costs
        low, high = map(self.score, test.winner.interval)
        scored = (
            f"On {self.held_out:,} rows that the search never saw, it scored "
            f"{self.score(test.winner.mean)} (95% interval {low} to {high})"
        )
        if not self.has_challenger:
            cost = f", at {self.cost(base)} a run" if base else ""
            return [f"{scored}{cost}.", *self._over_the_cap]
        low, high = (self.gap(end).removesuffix(" points") for end in test.comparison.interval)
        sentences = [
            f"{scored}, and the baseline {self.score(test.baseline.mean)}.",
            f"The difference is {self.gap(test.comparison.difference)} ({low} to {high}), and a "
            f"loss of up to {self.tolerance} counts as no loss.",
        ]
        if test.rows_needed:
            sentences.append(f"A tuning on about {test.rows_needed:,} rows would tell.")
        if own or base:
            sentences.append(f"A run costs {self.cost(own)}, and the baseline's {self.cost(base)}.")
        return [*sentences, *self._over_the_cap]

    @property
    def _over_the_cap(self) -> list[str]:
        """The baseline is kept when nothing else will do, even if it breaks the limit."""
        cost = self.test.costs[self.tuning.flow is self.tuning.baseline.flow]
        if self.goal.max_cost is None or cost <= self.goal.max_cost:
            return []
        return [f"Note that {self.cost(cost)} is over max_cost, {self.cost(self.goal.max_cost)}."]

    @property
    def effort(self) -> str:
        tried = sum(each.rows > 0 for each in self.tuning.candidates[1:])
        sentence = f"The search tried {format_count(tried, 'candidate')} on {self.searched:,} rows."
        took = self.took
        if not (took.requests or took.cost):
            return sentence
        paid = f" and {dollars(took.cost)}" if took.cost else ""
        sentence += f" In all, the tuning took {format_count(took.requests, 'request')}{paid}."
        if (reused := took.requests - self.tuning.spent.requests) > 0:
            sentence += f" The store or the cache had {reused:,} of the replies already."
        return sentence

    @property
    def held_out(self) -> int:
        return len(self.test.baseline.scores)

    @property
    def is_share(self) -> bool:
        """Whether scores lie from 0 to 1, and so are shown as percentages."""
        scores = [*self.test.winner.scores, *self.test.baseline.scores]
        scores += [each.score for each in self.tuning.candidates if each.score is not None]
        return min(scores) >= 0 and max(scores) <= 1

    @property
    def tolerance(self) -> str:
        return self.gap(self.goal.tolerance).lstrip("+")

    @property
    def unit_name(self) -> str:
        return self.unit.removeprefix("total_")

    def score(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:,.4g}"

    def gap(self, value: float) -> str:
        return f"{100 * value:+.1f} points" if self.is_share else f"{value:+,.3g}"

    def cost(self, value: float) -> str:
        if self.unit != "cost":
            return f"{value:,.1f} requests" if self.unit == "requests" else f"{value:,.0f} tokens"
        return dollars(value)

    @property
    def _for_the_cost(self) -> str:
        own, base = self.test.costs
        if not base:
            return ""
        what = self.unit_name
        if round(own / base, 2) == 1:
            return f", for the same {what}"
        if own > base:
            return f", for {own / base:.3g} times the {what}"
        return f", for {own / base:.{0 if own > base / 100 else 1}%} of the {what}"

    def __str__(self) -> str:
        return "\n".join([self.answer, *self.changes, *self.evidence, self.effort, *self.cautions])
