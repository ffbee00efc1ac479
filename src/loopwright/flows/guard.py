"""Guardrails: checks on what goes into an agent, and on what comes out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, overload

from ..core.agents.base import Agent, AgentLike, BaseAgent, In, Out
from ..core.agents.context import FlowContext
from ..core.agents.flow import Flow
from ..core.agents.functions import as_agents
from ..core.agents.structure import checks_message, reply_type
from ..core.values.approval import Allow, Deny
from ..core.values.assignment import CheckedInput, is_same
from ..core.values.client import Client
from ..core.values.errors import ConfigError
from ..core.values.events import TextDelta
from ..core.values.loop_rules import looks_like_verdict
from ..core.values.messages import Message
from ..core.values.result import Result
from ..core.values.stops import StoppedByFinish, StoppedByGuard
from ..core.values.text import to_text
from ..core.values.traits import Arrow, Shape, Traits
from ..core.values.verdict import Verdict, is_bool
from .sequential import in_line

Checks = Iterable[AgentLike] | AgentLike

# The agent's place does not depend on the checks, so a paused run outlives the adding of one.
_AGENT = 1000
_CONTEXT = _AGENT - 2  # of the two steps that read and check a client's context
_STOPPED = "A guardrail stopped a further message from the user."
_STOPPED_TASK = "(stopped by a guardrail)"


class Guard(Flow[In, Out]):
    """Checks an agent's message with `input`, and its output with `output`, each in order.

    A check is a function or an agent. It returns `None` to pass, another value to replace what it
    was given, or `Deny(reason)`, which ends the call with `StoppedByGuard` and no output. If a
    check raises, nothing passes. A model that checks gives a `Verdict`. The `input` checks also
    get a client's context, as one text, which is left out if they stop it, and the results of its
    tools. The `output` checks also get those tools' arguments.

    With `output` checks, events and `result.steps` show nothing that
    was said beneath the guard, and conversations keep only tool turns and the reply that passed.
    """

    traits = Traits(kind="guard", wraps=True, hides_message=True)

    @overload
    def __init__(
        self,
        agent: Agent[In, Out],
        *,
        input: Checks = ...,
        output: Checks = ...,
        name: str | None = ...,
    ) -> None: ...
    @overload
    def __init__(
        self, agent: AgentLike, *, input: Checks = ..., output: Checks = ..., name: str | None = ...
    ) -> None: ...
    def __init__(
        self, agent: AgentLike, *, input: Checks = (), output: Checks = (), name: str | None = None
    ) -> None:
        self._input = _as_checks(input)
        self._output = _as_checks(output)
        if not (self._input or self._output):
            raise ConfigError("A Guard needs a check: write Guard(agent, output=[check]).")
        super().__init__([agent, *self._input, *self._output], name=name)

    async def orchestrate(self, context: FlowContext, message: Any) -> Any:
        takes_text = isinstance(message, str | Message)
        if self._input:
            check = partial(self._checked_input, context, message)
            message = await context.seal(check, is_input=True)
        if isinstance(message, Deny):
            return _stop(context, message)
        if self._input:
            context.screen_messages(self._check_sent)
            context.share(CheckedInput())
            if (client := context.client).context:
                context.client = replace(client, context=())  # so that no check is told it
                if takes_text:  # checks that are written for other values cannot judge it
                    passed = await self._checked_context(context, client)
                    context.client = replace(client, context=passed)
        if not self._output:
            return await context.step(self.parts[0], message, index=_AGENT)
        context.keep(None)  # an abort or a failure must leave nothing unchecked
        return await context.seal(partial(self._checked_output, context, message))

    async def _checked_input(self, context: FlowContext, message: Any) -> Any:
        """Check the message and, if that changes it, any task that a step has made it from."""
        checked = await _checked(context, self._input, message, "input")

        async def check_task(task: Any) -> Any:
            if not (isinstance(task, str) and task.strip()) or message in task:
                return task
            if task.strip().casefold() not in message.casefold():
                return task
            passed = await _checked(context, self._input, task, "input")
            return _shown(checked) if isinstance(passed, Deny) else passed

        if is_same(checked, message):
            return checked
        if isinstance(message, str) and not context.is_replay:
            await context.replace_tasks(check_task)
        # Or a loop's judge would be sent it as the task.
        await context.replace_tasks(partial(_substitute, message, checked))
        return checked

    async def _checked_output(self, context: FlowContext, message: Any) -> Any:
        gives_text = reply_type(self.parts[0]) in (None, str)
        with context.withhold(may_leave=self._may_leave if gives_text else None) as held:
            result = await context.step(self.parts[0], message, index=_AGENT, keep_going=True)
            output = result.output
            if output is not None:
                output = await _checked(context, self._output, output, "output")
            if not isinstance(output, Deny):
                held.release(output)
        if isinstance(output, Deny):
            return _stop(context, output)
        if isinstance(output, str) and not context.is_replay and _has_model(result):
            await context.publish(TextDelta, text=output)  # in place of the model's own deltas
        context.result.cycles = result.cycles
        context.result.score = result.score
        is_finish = isinstance(result.stopped, StoppedByFinish)  # whose answer is withheld
        stopped = StoppedByFinish(output) if is_finish else result.stopped
        context.end(stopped, completed=result.completed, rejected=result.rejected)
        return output

    async def _checked_context(
        self, context: FlowContext, client: Client
    ) -> Sequence[tuple[str, str]]:
        """Return the client's context as the input checks leave it. The call goes on in any case.

        A resume may bring another context, which the recorded checks would not fit. So a step
        reads it, and a replay gets the one that was checked.
        """

        async def client_context(_: None) -> list[tuple[str, str]]:
            return list(client.context)

        step = partial(context.step, label="input", is_work=False, keep_going=True)
        with context.withhold(keep_turns=False):
            pairs = (await step(client_context, None, index=_CONTEXT)).output
            # Plain text, since JSON's escapes would hide from a check what a model still reads.
            text = "\n\n".join(f"{description}: {value}" for description, value in pairs)
            result = await step(self._input_guard(), text, index=_CONTEXT + 1)
            if not result.completed:
                return ()
            return pairs if result.text == text else [("context", result.text)]

    def _input_guard(self) -> Guard[Any, Any]:
        return Guard(_as_it_is, input=self._input, name=self.name)

    async def _check_sent(self, message: Any) -> Any:
        """Check a message that was sent to the run, which goes on even if that is stopped."""
        result = await self._input_guard().call(message)
        return (
            Message.notice(_STOPPED)
            if isinstance(result.stopped, StoppedByGuard)
            else result.output
        )

    async def _may_leave(self, text: str) -> bool:
        """Say whether the output checks take nothing out of a text. They may add to it."""
        result = await Guard(_as_it_is, output=self._output, name=self.name).call(text)
        return result.completed and text.strip() in result.text

    def _checks_message(self) -> bool:
        return bool(self._input) or checks_message(self.parts[0])

    def arrows(self) -> Iterable[Arrow]:
        checks = range(1, len(self.parts))
        before = len(self._input)
        return in_line([None, *checks[:before], 0, *checks[before:], None])


def _as_checks(given: Checks) -> list[BaseAgent[Any, Any]]:
    checks = [] if given is None or given in ((), []) else as_agents(given, "Guard")
    for check in checks:
        if reply_type(check) is str:
            raise _not_a_ruling(check.name, "text")
    return checks


def _not_a_ruling(name: str, what: str) -> ConfigError:
    return ConfigError(
        f"The check {name!r} gives a model's {what}, which could be its opinion or a replacement "
        "for what it checked. To have it pass or deny, give it output_type=Verdict, or use a "
        "Critic. To have it rewrite, call it from a function that returns (await ...).output."
    )


async def _checked(
    context: FlowContext, checks: Sequence[BaseAgent[Any, Any]], value: Any, side: str
) -> Any:
    """Return the value as the checks leave it, or the first `Deny`."""
    for check in checks:
        with context.withhold(keep_turns=False) as held:
            said = await context.step(check, value, label=side, is_work=False, keep_going=True)
            value = _ruling(said, value, is_replay=context.is_replay)
            held.release(value)
        if isinstance(value, Deny):
            break
    return value


def _ruling(result: Result[Any], value: Any, *, is_replay: bool) -> Any:
    said = result.output
    if isinstance(result.stopped, StoppedByGuard):
        return Deny(result.stopped.reason)
    if not result.completed:
        return Deny(f"The check {result.name} did not finish.")
    if isinstance(said, Verdict):
        return value if said.done else Deny(f"The check {result.name} did not approve.")
    is_opinion = is_bool(said) and not is_bool(value)
    if not is_replay:  # a run that has finished keeps its result
        is_opinion |= looks_like_verdict(said) and not looks_like_verdict(value)
    if is_opinion or (isinstance(said, Allow) and said.args is not None):
        raise ConfigError(
            f"The check {result.name!r} returned {type(said).__name__}, which would replace what "
            'it checked. Return None to pass, or Deny("why") to stop.'
        )
    if said is None or isinstance(said, Allow):
        return value
    is_rewrite = type(said) is type(value) and not isinstance(said, str)
    if _is_reply(result) and not (is_rewrite or isinstance(said, Deny)):
        raise _not_a_ruling(result.name, type(said).__name__)
    return said


def _is_reply(result: Result[Any]) -> bool:
    """Whether a call ended as a model agent did, so that no code has read the model's reply."""
    return result.state is not None or result.shape is Shape.MODEL


def _has_model(result: Result[Any]) -> bool:
    """Whether a model took part. A reply from a cache counts as no request."""
    is_model = result.shape is Shape.MODEL or result.usage.requests > 0
    return is_model or any(map(_has_model, result.steps))


def _shown(checked: Any) -> Any:
    return _STOPPED_TASK if isinstance(checked, Deny) else checked


async def _substitute(old: Any, new: Any, task: Any) -> Any:
    """Return a task with `new` wherever it holds `old`, or the very task if it does nowhere."""
    if is_same(task, old):
        return _shown(new)
    if isinstance(task, str) and isinstance(old, str) and old in task and old.strip():
        if isinstance(new, Deny):  # perhaps for its form, as a short draft that is in it by chance
            return task
        return re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", lambda _: to_text(new), task)
    if type(task) not in (list, tuple, dict):
        return task
    items = list(task.values() if type(task) is dict else task)
    changed = [await _substitute(old, new, item) for item in items]
    if all(map(is_same, changed, items)):
        return task
    return dict(zip(task, changed, strict=True)) if type(task) is dict else type(task)(changed)


async def _as_it_is(message: Any) -> Any:
    return message


def _stop(context: FlowContext, denial: Deny) -> None:
    context.end(StoppedByGuard(denial.reason), completed=False)
