"""What an agent declares about itself, so that nothing needs to know it by name."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from .value import Value


class Shape(StrEnum):
    """What sort of call a result is of, which decides how it is shown.

    Attributes:
        FUNCTION: A function, or an agent with a `handle` of its own.
        MODEL: A model agent. Its steps are its tool calls.
        TOOL: One call of a tool by a model.
        QUESTION: A question to a person.
        REMOTE: A flow that a worker runs.
        GRAPH: A graph.
        LOOP: A flow that drafts in rounds.
        CONTEST: A flow whose parallel branches are judged, so that one can be chosen.
        MAP: A flow with a parallel branch for each item, which starts with no conversation.
        PARALLEL: Any other flow of parallel branches.
        FLOW: Any other flow.
    """

    FUNCTION = "function"
    MODEL = "model"
    TOOL = "tool"
    QUESTION = "question"
    REMOTE = "remote"
    GRAPH = "graph"
    LOOP = "loop"
    CONTEST = "contest"
    MAP = "map"
    PARALLEL = "parallel"
    FLOW = "flow"


@dataclass(frozen=True, slots=True, kw_only=True, eq=False, repr=False)
class Traits(Value):
    """What a class of flows declares about itself, as `traits = Traits(...)`.

    Attributes:
        kind: A word for events, reports and journals. It is also the flow's default name. Stored
            runs hold it, so it must not change later.
        shape: How its calls are shown. By default that follows from how it runs its children:
            `context.rounds` makes it a loop, for example.
        wraps: The flow changes only how its first part is called. Unless it is given a name, it
            takes that part's name and description as a tool or a node.
        fixed_parts: A resume is refused if the flow finished with other parts than it has now.
        one_branch: After its first step the flow runs just one other, so a journal keeps that
            under one key, whatever its index.
        keeps_time: The flow calls `context.within_budget` itself, to return its work when a
            budget's seconds run out. Otherwise the whole call is cancelled then.
        hides_message: The flow checks its message, so its own event, its `task` and a stored run's
            description leave that out. So do those of a flow whose `arrows` lead in to it.
        judges_files: It needs a workspace, so an evaluation with none refuses it as a scorer.
        hooks: Names that `hook()` accepts beside the usual ones, for `context.alter` and
            `context.notify`.
    """

    kind: str = "flow"
    shape: Shape | None = None
    wraps: bool = False
    fixed_parts: bool = False
    one_branch: bool = False
    keeps_time: bool = False
    hides_message: bool = False
    judges_files: bool = False
    hooks: tuple[str, ...] = ()


class Arrow(NamedTuple):
    """An arrow in a flow's diagram, between two of its parts by index.

    `None` is the flow's way in or out. A `back` arrow is dotted. With `choice`, the source is
    drawn as a decision.
    """

    source: int | None
    target: int | None
    label: str = ""
    back: bool = False
    choice: bool = False
