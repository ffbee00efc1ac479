"""The front end that a call is made for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .messages import File, Image
from .request import ToolSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class Client:
    """What a user's front end has sent beside the message. The user can forge all of it.

    Pass one as `client=`. It is for the model agents that do the flow's own work, and not for a
    judge, a check, a selector or a tool's agent. A stored run keeps it for its resumes.

    Attributes:
        context: Pairs of a description and a text, which those models get as marked data.
        state: Any JSON value, for `current_call().client.state`.
        forwarded_props: Likewise. Fields that are named like keys are not stored.
        tools: Tools that the front end runs. A call to one is a question whose `data` is the
            `ToolCall`, and whose answer is a `ClientResult`. One that has the name of any of the
            flow's own tools is left out.
    """

    context: Sequence[tuple[str, str]] = ()
    state: Any = None
    forwarded_props: Any = field(default=None, repr=False)
    tools: Sequence[ToolSpec] = ()


@dataclass(frozen=True, slots=True)
class ClientResult:
    """What came of a call to one of a `Client`'s tools."""

    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    files: tuple[File, ...] = ()
