"""What tokens cost."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

from ..core.values.errors import ConfigError
from ..core.values.value import Value


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Price(Value):
    """A model's price, in USD per million tokens.

    `cached` is for input read from the provider's cache and `cache_write` for input written to
    it. Both default to `input`. `Price(0, 0)` says that a model is free.
    """

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if type(value) is bool or not (
                isinstance(value, int | float) and 0 <= value < math.inf
            ):
                raise ConfigError(
                    f"A price's {field.name} is USD per million tokens, 0 or more, not {value!r}. "
                    "For example: Price(input=2.50, output=10.00)."
                )

    def cost(
        self, input_tokens: int, output_tokens: int, cached_tokens: int = 0, written_tokens: int = 0
    ) -> float:
        """Return the cost in USD. Cached and written tokens are a part of `input_tokens`."""
        total = (
            max(input_tokens - cached_tokens - written_tokens, 0) * self.input
            + cached_tokens * (self.input if self.cached is None else self.cached)
            + written_tokens * (self.input if self.cache_write is None else self.cache_write)
            + output_tokens * self.output
        )
        return round(total / 1e6, 12)


def as_price(value: Price | tuple[float, float] | None) -> Price | None:
    """Understand a `price=` argument."""
    if value is None or isinstance(value, Price):
        return value
    if isinstance(value, tuple | list) and len(value) == 2:
        return Price(*value)
    raise ConfigError(
        "price is Price(input=2.50, output=10.00) or the pair (2.50, 10.00), in USD per million "
        f"tokens, not {value!r}."
    )
