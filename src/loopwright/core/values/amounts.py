"""What budgets count."""

from __future__ import annotations

from typing import NamedTuple

from .usage import Usage


class Amounts(NamedTuple):
    """So much of each thing that a budget can count."""

    requests: float = 0
    tokens: float = 0
    usd: float = 0

    @classmethod
    def of(cls, usage: Usage) -> Amounts:
        return cls(usage.requests, usage.total_tokens, usage.cost or 0)

    def plus(self, other: Amounts, times: float = 1) -> Amounts:
        return Amounts(
            self.requests + times * other.requests,
            self.tokens + times * other.tokens,
            # Rounded as a cost is, so that reserving and releasing leave no dust behind.
            round(self.usd + times * other.usd, 12),
        )

    def minus(self, other: Amounts) -> Amounts:
        return self.plus(other, -1)

    def times(self, factor: float) -> Amounts:
        return NOTHING.plus(self, factor)


NOTHING = Amounts()


def lacking(available: Amounts, wanted: Amounts) -> str | None:
    """Return the first thing that is used up, or of which less than `wanted` is there."""
    for resource, there, more in zip(Amounts._fields, available, wanted, strict=True):
        if there <= 0 or more > there:
            return resource
    return None
