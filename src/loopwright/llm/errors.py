"""The errors of model agents."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..core.values.errors import AnswerError, ConfigError, LoopwrightError, ReplayError
from ..models.errors import ModelError

Location = Sequence[str | int]


class Invalid(Exception):
    """A value is not of its type. The text says why, and `mistyped` says where."""

    def __init__(self, why: str, mistyped: Iterable[Location] = ()) -> None:
        super().__init__(why)
        self.mistyped = list(mistyped)


class ToolError(LoopwrightError):
    """Raise it in a tool to tell the model what went wrong, and let the run go on."""


class InvalidOutputError(ModelError):
    """The model's reply did not fit `output_type`, even after it was shown the errors."""


class AnswerNeedsContextError(ConfigError, AnswerError):
    """An approval came without the context that its tool needs, so the question stays open."""


class ResumeNeedsContextError(ConfigError, ReplayError):
    """A paused run was resumed without the context that a tool needs, so it stays paused."""


class MCPServerError(LoopwrightError):
    """An MCP server could not be started or reached, refused a request, or went away.

    `status` is the HTTP status, such as 401, if that is how it refused.
    """

    status: int | None = None
