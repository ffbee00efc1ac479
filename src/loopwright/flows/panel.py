"""One verdict from several judges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from ..core.agents.base import AgentLike, BaseAgent
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.agents.structure import judges_files
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.text import to_text
from ..core.values.traits import Arrow, Shape, Traits
from ..core.values.verdict import Check, Review, Verdict
from .replies import judgement_of


class Panel(Flow[Any, Review]):
    """Gives one `Verdict` from several judges, each of which returns a `Verdict` or a bool.

    The feedback joins that of the rejections. The score is the judges' mean: an approval counts
    as 1, and a rejection as less, in the order of its own score.

    Args:
        agree: Who must approve: `"all"`, a `"majority"` (more than half) or `"any"`.
        short_circuit: Run the judges in order, and stop at the first rejection. A draft that
            fails an earlier judge then scores below any that passed it.
    """

    traits = Traits(kind="panel", shape=Shape.FLOW, fixed_parts=True)

    def __init__(
        self,
        judges: Iterable[AgentLike],
        *,
        agree: Literal["all", "majority", "any"] = "all",
        short_circuit: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(judges, name=name)
        needed = {"all": len(self.parts), "majority": len(self.parts) // 2 + 1, "any": 1}
        checks.choice("agree", agree, needed)
        if short_circuit and agree != "all":
            raise ConfigError(
                f"With short_circuit the first rejection decides, so agree={agree!r} cannot hold. "
                f"Nest two panels: Panel([check, Panel(judges, agree={agree!r})], "
                "short_circuit=True)."
            )
        self._needed = needed[agree]
        self._short_circuit = short_circuit
        self._names = Counter(judge.name for judge in self.parts)

    async def orchestrate(self, context: FlowContext, message: Any) -> Review:
        async def ask(branch: FlowContext, judge: BaseAgent) -> Review:
            label = "judge" if self._names[judge.name] > 1 else ""
            result = await branch.step(judge, message, label=label, is_work=False, keep_going=True)
            reply = judgement_of(result)
            if not (result.completed or isinstance(reply, Verdict)):  # as when a budget is spent
                reply = Verdict(False, f"The judge {judge.name} did not finish.")
            return self._as_review(judge.name, reply)

        if self._short_circuit:
            reviews = []
            for branch, judge in zip(context.rounds("judge"), self.parts, strict=False):
                reviews.append(await ask(branch, judge))
                if not reviews[-1].done:
                    break
        else:
            reviews = await context.parallel(self.parts, ask)
        return Review(
            done=sum(review.done for review in reviews) >= self._needed,
            feedback="\n".join(dict.fromkeys(each.feedback for each in reviews if not each.done)),
            score=sum(map(_credit, reviews)) / len(self.parts),
            checks=tuple(check for review in reviews for check in review.checks),
        )

    def _as_review(self, judge: str, reply: Any) -> Review:
        if not isinstance(reply, Verdict):
            raise ConfigError(
                f"The judge {judge!r} of {self.name!r} returned a {type(reply).__name__}. Return "
                "Verdict(done, feedback) or a bool. For a model, use Critic(model=, criteria=)."
            )
        said = to_text(reply.feedback).strip()
        own = reply.checks if isinstance(reply, Review) else (Check(judge, bool(reply.done), said),)
        return Review(reply.done, said or f"The draft failed the check {judge}.", reply.score, own)

    def _judges_files(self) -> bool:
        return all(map(judges_files, self.parts))

    def arrows(self) -> Iterable[Arrow]:
        for index in range(len(self.parts)):
            is_next = self._short_circuit and index > 0
            yield Arrow(index - 1, index, "passes") if is_next else Arrow(None, index)
            yield Arrow(index, None)

    def caption(self) -> str:
        agree = f"{self._needed} of {len(self.parts)} must approve"
        return "in order, until one rejects" if self._short_circuit else agree


def _credit(verdict: Verdict) -> float:
    """Return 1 for an approval. Fit a rejection's score, of any scale, into 0 to 0.99 in order."""
    if verdict.done or verdict.score is None:
        return float(verdict.done)
    if (score := float(verdict.score)) < 0:
        return 0.05 / (1 - score)
    return 0.05 + 0.9 * score if score <= 1 else 0.99 - 0.04 / score
