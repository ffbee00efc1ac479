"""What a call has spent."""

from __future__ import annotations

from dataclasses import dataclass

from .value import Value


@dataclass(frozen=True, slots=True, repr=False)
class Usage(Value):
    """Tokens, requests and dollars, for a call and everything beneath it. Add them with `+`.

    `cached_tokens` are the part of `input_tokens` that was read from the provider's cache, and
    `cache_write_tokens` the part written to it. `reasoning_tokens` are a part of `output_tokens`.
    `requests` counts every attempt, failed ones too. `cost` is in USD, and is `None` when any
    price is unknown. `estimated` is true when a provider gave no figures or a request was
    cancelled.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    requests: int = 0
    cost: float | None = None
    estimated: bool = False
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0

    def __post_init__(self) -> None:
        if self.cost is None and not (self.input_tokens or self.output_tokens or self.requests):
            object.__setattr__(self, "cost", 0.0)

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        if not isinstance(other, Usage):
            return NotImplemented
        # Rounded, so that a total does not depend on the order in which branches finished.
        cost = (
            None if self.cost is None or other.cost is None else round(self.cost + other.cost, 12)
        )
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.requests + other.requests,
            cost,
            self.estimated or other.estimated,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )

    def __str__(self) -> str:
        cost = "cost unknown" if self.cost is None else f"${self.cost:.4f}"
        requests = f"{self.requests:,} request{'' if self.requests == 1 else 's'}"
        about = "about " if self.estimated else ""
        return f"{requests}, {about}{self.total_tokens:,} tokens, {cost}"


NOTHING_SPENT = Usage()


def spent_since(before: Usage, now: Usage) -> Usage:
    """Return what must be added to `before` to make `now`."""
    cost = None if now.cost is None or before.cost is None else round(now.cost - before.cost, 12)
    return Usage(
        now.input_tokens - before.input_tokens,
        now.output_tokens - before.output_tokens,
        now.cached_tokens - before.cached_tokens,
        now.requests - before.requests,
        cost,
        now.estimated,
        now.reasoning_tokens - before.reasoning_tokens,
        now.cache_write_tokens - before.cache_write_tokens,
    )
