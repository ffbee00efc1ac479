"""What a model is: one method from a request to a reply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol

from ..core.values.messages import Message
from ..core.values.request import Request as Request
from ..core.values.request import ToolSpec as ToolSpec
from ..core.values.usage import Usage
from ..core.values.value import Value


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Reply(Value):
    """A model's answer to a request.

    Without `usage`, tokens are estimated; without `usage.cost`, the model's price gives it.
    A `finish` of `"length"` or `"filtered"` is paid for, and then raised as an error. `id`
    and `model` are the provider's names for this response and for the model that wrote it.
    """

    message: Message
    usage: Usage | None = None
    finish: Literal["stop", "length", "filtered"] = "stop"
    id: str | None = None
    model: str | None = None


class Model(Protocol):
    """Anything with a `name` that turns a `Request` into a `Reply`.

    Retries, budgets, events and the counting of usage are done around it. It may also have a
    `price` and a `context_window`; derive from `ModelBase` for those and for limits.
    """

    @property
    def name(self) -> str: ...

    async def complete(self, request: Request) -> Reply:
        """Make one attempt, raise a `ModelError` if it fails, and hang up if cancelled."""
        ...
