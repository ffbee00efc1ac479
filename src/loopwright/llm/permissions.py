"""Deciding whether a tool call may run."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from datetime import timedelta
from fnmatch import fnmatchcase
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, TypeAlias

from ..core.values import checks
from ..core.values.approval import Allow, Approval, Deny
from ..core.values.errors import ConfigError, QuestionExpired
from ..core.values.messages import ToolCall
from ..core.values.text import name_of
from ..core.values.times import seconds_in

if TYPE_CHECKING:
    from ..core.agents.ask import Vetting

Permission: TypeAlias = Callable[[ToolCall], Allow | Deny | Awaitable[Allow | Deny | None] | None]
"""A plain or async function of a `ToolCall` that gives `Allow()`, `Deny(...)` or `None`."""

Ruling = dict[str, Any]  # as it is stored
DECLINED = Deny("A person declined this call.")
EXPIRED = Deny("Nobody approved this call in time.")


class _AskFirst:
    __name__ = "ask_first"

    def __init__(
        self,
        patterns: tuple[str, ...],
        when: Callable[[ToolCall], object] | None,
        editable: bool,
        expires: float | None,
    ):
        self.expires = expires
        self.editable = editable
        self.patterns = patterns
        self._when = when

    async def applies(self, call: ToolCall) -> bool:
        if not _matches(call, self.patterns):
            return False
        met = self._when is None or self._when(deepcopy(call))
        return bool(await met if isawaitable(met) else met)

    async def __call__(self, call: ToolCall) -> Allow | Deny | None:
        if not await self.applies(call):
            return None
        return await approval(
            question_about(call), call, editable=self.editable, expires=self.expires
        )

    def __repr__(self) -> str:
        return f"ask_first({', '.join(map(repr, self.patterns))})"


def ask_first(
    *patterns: str,
    when: Callable[[ToolCall], object] | None = None,
    editable: bool = False,
    expires: float | timedelta | None = None,
) -> Permission:
    """Return a permission that asks a person before a tool that matches, such as `"delete_*"`.

    With `when`, a plain or async function of the `ToolCall`, it asks only if that is true.
    The question's `data` is the call and its answer is a bool, from `human=` or after a pause.
    With `editable`, it may also be `Deny(reason)`, or `Allow(args=...)` to change arguments.
    A call that nobody has approved within `expires` seconds is denied.
    Nobody is asked about a call that another permission denies. An approval allows one start.
    A pattern that matches no tool of the agent, or of those in it, is a `ConfigError`.
    """
    _check_patterns("ask_first", patterns)
    if when is not None:
        checks.function("when", when)
        checks.takes_one_argument("when", when)
    seconds = None if expires is None else seconds_in("expires", expires)
    return _AskFirst(patterns, when, editable, seconds)


def allow_only(*patterns: str) -> Permission:
    """Return a permission that denies every tool but those that match, such as `"read_*"`."""
    _check_patterns("allow_only", patterns)

    def allow_only(call: ToolCall) -> Deny | None:
        if _matches(call, patterns):
            return None
        return Deny(f"Only these tools may be used: {', '.join(patterns)}.")

    return allow_only


def listed_functions(name: str, given: Any) -> tuple[Any, ...]:
    """Return the items of `tools=` or `permissions=`. A single one counts as a list of one."""
    if isinstance(given, str | Mapping):
        raise ConfigError(f"{name} takes a list of functions, such as {name}=[first, second].")
    if given is None:
        return ()
    return tuple(given) if isinstance(given, Iterable) else (given,)


def checked_permissions(given: Any) -> tuple[Permission, ...]:
    listed = listed_functions("permissions", given)
    for permission in listed:
        checks.function("A permission", permission)
        checks.takes_one_argument("A permission", permission)
    return listed


def asked_patterns(permissions: Iterable[Permission]) -> list[str]:
    """Return the patterns of the `ask_first`s among these."""
    askers = (each for each in permissions if isinstance(each, _AskFirst))
    return [pattern for asker in askers for pattern in asker.patterns]


def _matches(call: ToolCall, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(call.name, pattern) for pattern in patterns)


def _check_patterns(owner: str, patterns: tuple[str, ...]) -> None:
    if not patterns or not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise ConfigError(
            f'{owner} takes tool names or patterns, such as {owner}("pay", "delete_*"), '
            f'or {owner}("*") for every tool.'
        )
    for pattern in patterns:  # one that can never match would let its tool run unasked
        if pattern != (legal := re.sub(r"[^A-Za-z0-9_*?!\[\]-]", "_", pattern)):
            raise ConfigError(
                f"No tool can match {pattern!r}: a name has only letters, digits, _ and -. Give "
                f"each pattern as its own argument, spelled as the model sees it, as in {legal!r}."
            )


def question_about(call: ToolCall) -> str:
    """Never shortened: a person must see all that they approve."""
    return f"Allow {call.name} with {json.dumps(call.args, ensure_ascii=False)}?"


async def approval(
    question: str,
    call: ToolCall,
    *,
    editable: bool,
    vetting: Vetting | None = None,
    expires: float | None = None,
) -> Allow | Deny:
    """Ask a person about a call."""
    from ..core.agents.ask import ask_vetted

    returns = Approval if editable else bool
    try:
        answer = await ask_vetted(question, returns, deepcopy(call), vetting, expires)
    except QuestionExpired:
        return EXPIRED
    return answer if isinstance(answer, Allow | Deny) else Allow() if answer else DECLINED


def refusal(denial: Deny, permission: str) -> Ruling:
    stop = {"stop": permission} if denial.stop else {}
    return {"refusal": f"Not allowed: {denial.reason}", **stop}


async def judge(
    permissions: Iterable[Permission], call: ToolCall, asked_about: Sequence[ToolCall] = ()
) -> Ruling:
    """Return a "refusal", with the permission that said "stop", or a "question", or nothing.

    `asked_about` are the forms that the call had before a person edited it. A permission that
    asked about one of those has had its answer.
    """
    askers = []
    denied: Deny | None = None
    for permission in permissions:
        if isinstance(permission, _AskFirst):
            askers.append(permission)
            continue
        opinion = permission(deepcopy(call))  # so that none can change what the others judged
        opinion = await opinion if isawaitable(opinion) else opinion
        if isinstance(opinion, Deny):
            if opinion.stop:
                return refusal(opinion, name_of(permission))
            denied = denied or opinion  # a later one may yet say stop
        elif isinstance(opinion, Allow) and opinion.args is not None:
            raise ConfigError(
                f"The permission {name_of(permission)!r} returned Allow(args=...), so "
                f"{call.name!r} did not run. Only a person edits a call: list "
                "ask_first(..., editable=True) itself in permissions=."
            )
        elif opinion is not None and not isinstance(opinion, Allow):
            raise ConfigError(
                f"The permission {name_of(permission)!r} returned {opinion!r:.60}, so "
                f'{call.name!r} did not run. Return Allow(), Deny("why") or None.'
            )
    if denied is not None:
        return refusal(denied, "")
    asking = [
        asker
        for asker in askers
        if await asker.applies(call) and not any([await asker.applies(old) for old in asked_about])
    ]
    if not asking:
        return {}
    is_editable = all(asker.editable for asker in asking)
    ruling: Ruling = {"question": question_about(call)}
    if is_editable:
        ruling["editable"] = True
    if limits := [asker.expires for asker in asking if asker.expires is not None]:
        ruling["expires"] = min(limits)
    return ruling
