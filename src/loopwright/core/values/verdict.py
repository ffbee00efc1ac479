"""An observer's judgement of a draft."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .errors import ConfigError
from .value import Value

if TYPE_CHECKING:
    from .result import Result


# The docstring is part of the JSON schema that a judging model reads, so it stays this plain.
@dataclass(frozen=True, slots=True)
class Verdict:
    """A judgement of a draft: is it done, what to improve, and a score (higher is better)."""

    done: bool
    feedback: str = ""
    score: float | None = None

    def __post_init__(self) -> None:
        if self.done not in (True, False):
            raise ConfigError(
                f"Verdict's done must be True or False, not a {type(self.done).__name__}. "
                'Write Verdict(done=False, feedback="...").'
            )
        if self.feedback is None:
            object.__setattr__(self, "feedback", "")
        if not isinstance(self.feedback, str):
            raise ConfigError(
                f"Verdict's feedback must be text, not a {type(self.feedback).__name__}. "
                "Pass str(feedback), or a number as score=."
            )
        if self.score is not None and (isinstance(self.score, str) or math.isnan(self.score)):
            raise ConfigError(f"Verdict's score must be a number or None, not {self.score!r}.")

    def __bool__(self) -> bool:
        return bool(self.done)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Check(Value):
    """One criterion of a `Critic`, or one judge of a `Panel`, and how a draft fared on it."""

    name: str
    passed: bool
    reason: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class Review(Verdict):
    """A `Verdict` with the `checks` behind it. It equals any verdict that says the same."""

    checks: tuple[Check, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Verdict) and _gist(self) == _gist(other)

    def __hash__(self) -> int:
        return hash(_gist(self))


def _gist(verdict: Verdict) -> tuple[bool, str, float | None]:
    return verdict.done, verdict.feedback, verdict.score


def is_bool(value: Any) -> bool:
    """Whether a value is a bool, Python's or the kind that comparing NumPy's numbers gives."""
    is_scalar = hasattr(value, "item") and getattr(value, "ndim", None) == 0
    return isinstance(value.item() if is_scalar else value, bool)


def verdict_from_json(data: Mapping[str, Any]) -> Verdict:
    if isinstance(data.get("score"), str):  # an infinite one
        data = {**data, "score": float(data["score"])}
    if "checks" not in data:
        return Verdict(**data)
    return Review(**{**data, "checks": tuple(Check(**each) for each in data["checks"])})


def standing(judgement: Verdict | float | None, work: Result[Any]) -> tuple[float, ...]:
    """Return a key that sorts candidates from worst to best: by approval, and then by score."""
    done = False
    score = judgement
    if isinstance(score, Verdict):
        done = score.done
        score = score.score
    score = -math.inf if score is None else score
    return judgement is not None, done, score, work.completed, work.output is not None


def verdict_in(reply: Any) -> Verdict | None:
    """Return a judge's reply as a verdict, unless it is only advice or a score."""
    if isinstance(reply, Verdict):
        return reply
    return Verdict(bool(reply)) if is_bool(reply) else None
