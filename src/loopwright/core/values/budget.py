"""A limit on what a call may spend."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from . import checks
from .errors import ConfigError
from .value import Value


@dataclass(frozen=True, slots=True, kw_only=True, eq=False, repr=False)
class Budget(Value):
    """A limit on one call and everything beneath it. Budgets nest, and each call starts afresh.

    `usd`, `tokens` and `requests` are hard caps: a model is told to stop where the budget would
    be passed, and no request starts that it cannot afford. `seconds` cancels the work under way.

    With `account`, those three caps are on all that any call has spent under that name, in any
    process that uses the same store.
    """

    usd: float | None = None
    tokens: int | None = None
    requests: int | None = None
    seconds: float | None = None
    account: str | None = None

    def __post_init__(self) -> None:
        for name in ("usd", "seconds"):
            if getattr(self, name) is not None:
                checks.amount(name, getattr(self, name))
        for name in ("tokens", "requests"):
            if getattr(self, name) is not None:
                checks.count(name, getattr(self, name))
        if self.account is not None and not (
            isinstance(self.account, str) and self.account.strip()
        ):
            raise ConfigError(f'account must be some text, such as "acme", not {self.account!r}.')
        if self.usd is self.tokens is self.requests is self.seconds is None and not self.account:
            raise ConfigError("A Budget needs usd=, tokens=, requests= or seconds=.")


def checked_budget(budget: Any) -> Budget | None:
    if budget is not None and not isinstance(budget, Budget):
        raise ConfigError(f"budget must be a Budget, such as Budget(usd=0.50), not {budget!r}.")
    return budget
