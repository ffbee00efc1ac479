"""What can be known of an agent without running it: its parts, its types and its names.

These members are private, so that they take no names from a user's subclass. The library's own
agents override them, and the rest of the library reads them through the functions below.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, get_args, get_origin

from ..kernel.call import Callee
from ..values.built import Built
from ..values.errors import ConfigError
from ..values.hints import first_parameter_hint, return_hint
from ..values.traits import Arrow, Shape
from ..values.verdict import Verdict

if TYPE_CHECKING:
    from .base import BaseAgent


class Structure(Callee, Built):
    """The half of `BaseAgent` that describes it."""

    _parts: tuple[BaseAgent[Any, Any], ...] = ()
    _owners_in_parts: Mapping[str, BaseAgent[Any, Any]] = {}
    _unchanged_copy_of: tuple[BaseAgent[Any, Any], ...] = ()

    if TYPE_CHECKING:

        async def handle(self, message: Any, /) -> Any: ...

    def _hold(self, parts: Iterable[BaseAgent[Any, Any]]) -> None:
        """Set the agent's parts, and refuse two that would share a conversation by name."""
        self._parts = tuple(parts)
        owners: dict[str, BaseAgent[Any, Any]] = {}
        for part in self._parts:
            for name, owner in part._conversation_owners().items():
                if owners.setdefault(name, owner) is not owner:
                    raise ConfigError(
                        f"Two different model agents in {self.name!r} are named {name!r}, and "
                        "conversations are kept by name. Give each its own name=."
                    )
        self._owners_in_parts = owners

    def _finish_building(self) -> None:
        """Hide the message if it goes straight to a part that checks it, as in `guard >> x`."""
        traits = self._call_traits
        parts = self._parts
        if traits.shape is Shape.MODEL:  # its parts are tools, which never get its message
            return
        if any(part._holds_guard or part._call_traits.hides_message for part in parts):
            vars(self)["_holds_guard"] = True
        if not any(map(checks_message, parts)):  # as is usual, so arrows are seldom worked out
            return
        entries = {arrow.target for arrow in self._arrows() if arrow.source is None}
        if any(checks_message(part) for index, part in enumerate(parts) if index in entries):
            vars(self)["_call_traits"] = replace(traits, hides_message=True)

    def _checks_message(self) -> bool:
        """Say whether the message that the agent is given has yet to pass a check in it."""
        return self._call_traits.hides_message

    def _judges_files(self) -> bool:
        """Say whether the agent scores the workspace's files, and ignores its message."""
        traits = self._call_traits
        return self._parts[0]._judges_files() if traits.wraps else traits.judges_files

    def _conversation_owners(self) -> Mapping[str, BaseAgent[Any, Any]]:
        """Return the agents in this one that keep a conversation, by name."""
        return self._owners_in_parts

    def _input_hint(self) -> Any:
        """Return the type by which a stored run's first message is decoded."""
        return first_parameter_hint(self.handle)

    def _output_hint(self) -> Any:
        """Return the type that the agent is declared to give."""
        if self._call_traits.wraps:
            return self._parts[0]._output_hint()
        for base in getattr(self, "__orig_bases__", ()):  # as in `class Panel(Flow[Any, Review])`
            if (types := get_args(base)) and isinstance(types[-1], type):
                return types[-1]
        return self._reply_type() or return_hint(self.handle)

    def _reply_type(self) -> Any:
        """Return the type of the output if that is a model's own reply, and otherwise `None`."""
        return self._parts[0]._reply_type() if self._call_traits.wraps else None

    def _arrows(self) -> Iterable[Arrow]:
        """Return the arrows between `_parts`, for a diagram. By default they stand side by side."""
        for index in range(len(self._parts)):
            yield from (Arrow(None, index), Arrow(index, None))

    def _caption(self) -> str:
        """Return a few words on the agent's settings, for a diagram."""
        return ""


class Outline(NamedTuple):
    """An agent as a diagram or the command sees it, without running it."""

    shape: Shape | None  # as its traits declare it
    parts: tuple[BaseAgent[Any, Any], ...]
    caption: str
    arrows: Callable[[], Iterable[Arrow]]


def outline(agent: BaseAgent[Any, Any]) -> Outline:
    return Outline(agent._call_traits.shape, agent._parts, agent._caption(), agent._arrows)


class Extras(NamedTuple):
    """What an agent can be given after it was built, beside a name."""

    description: str | None
    at_most_once: bool
    hooks: Any
    originals: tuple[BaseAgent[Any, Any], ...]  # of which it is an unchanged copy


def extras_of(agent: BaseAgent[Any, Any]) -> Extras:
    description = vars(agent).get("__doc__")
    return Extras(description, agent._at_most_once, agent._interceptor, agent._unchanged_copy_of)


def copy_extras(
    original: BaseAgent[Any, Any], copy: BaseAgent[Any, Any], first: Mapping[str, Any]
) -> None:
    """Give a copy the original's name, description and mark, unless they are its `first` ones."""
    for name in vars(original).keys() & {"name", "__doc__", "_at_most_once"}:
        if name not in first or first[name] != vars(original)[name]:
            vars(copy)[name] = vars(original)[name]


def mark_as_unchanged_copy(copy: BaseAgent[Any, Any], original: BaseAgent[Any, Any]) -> None:
    vars(copy)["_unchanged_copy_of"] = (original, *original._unchanged_copy_of)


def has_own_name(agent: BaseAgent[Any, Any]) -> bool:
    return "name" in vars(agent)


def input_hint(agent: BaseAgent[Any, Any]) -> Any:
    """Return the type of the agent's message."""
    return agent._input_hint()


def is_judge(agent: BaseAgent[Any, Any]) -> bool:
    """Say whether an agent is declared to give a `Verdict`."""
    return holds_verdict(agent._output_hint())


def checks_message(agent: BaseAgent[Any, Any]) -> bool:
    """Say whether the message that an agent is given has yet to pass a check in it."""
    return agent._checks_message()


def holds_guard(agent: BaseAgent[Any, Any]) -> bool:
    """Say whether an agent is a guard, or has one among its parts."""
    return agent._holds_guard or agent._call_traits.hides_message


def judges_files(agent: BaseAgent[Any, Any]) -> bool:
    """Say whether an agent scores the workspace's files, and ignores its message."""
    return agent._judges_files()


def holds_verdict(hint: Any) -> bool:
    """Say whether a type is a `Verdict`, alone or in a tuple."""
    hints = get_args(hint) if get_origin(hint) is tuple else (hint,)
    return any(isinstance(each, type) and issubclass(each, Verdict) for each in hints)


def reply_type(agent: BaseAgent[Any, Any]) -> Any:
    """Return the type of the agent's output if that is a model's own reply, or else `None`."""
    return agent._reply_type()


def conversation_names(agent: BaseAgent[Any, Any]) -> Iterable[str]:
    """Return the names of the conversations that an agent's parts are known to keep."""
    return agent._conversation_owners().keys()


def unwrapped(agent: BaseAgent[Any, Any]) -> BaseAgent[Any, Any]:
    """Return the agent by which a tool or a node is known: the one inside a nameless wrapper."""
    while agent._call_traits.wraps and is_nameless(agent):
        agent = agent._parts[0]
    return agent


def is_bare(agent: BaseAgent[Any, Any]) -> bool:
    """Say whether an agent has neither a name nor hooks, so that its parts can stand for it."""
    return is_nameless(agent) and agent._interceptor is None


def is_nameless(agent: BaseAgent[Any, Any]) -> bool:
    usual = (agent._call_traits.kind, type(agent).__name__)
    return "name" not in vars(agent) and agent.name in usual
