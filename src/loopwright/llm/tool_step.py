"""One tool call as a child call: admitted, perhaps approved, and then run."""

from __future__ import annotations

import json
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from ..core.agents.ask import Vet
from ..core.agents.base import BaseAgent
from ..core.agents.options import CONTEXT
from ..core.journal import JOURNAL
from ..core.journal.format.codec import PLAIN
from ..core.kernel.call import Call
from ..core.kernel.effects import effect
from ..core.kernel.once import Claim, Once, StartWatcher
from ..core.kernel.protocols import RunsFunction
from ..core.kernel.series import Start
from ..core.layers import events
from ..core.layers.events.channels import publish
from ..core.layers.memory.session import starting_clean
from ..core.values import checks
from ..core.values.approval import Allow, Deny
from ..core.values.errors import AnswerError, ConfigError
from ..core.values.messages import NOT_RUN, Message, ToolCall
from ..core.values.snapshot import snapshot
from ..core.values.stops import StoppedByPermission
from ..core.values.text import error_text, shorten, to_plain
from ..core.values.traits import Shape, Traits
from .config import Config, Configured, config_of
from .content import cut
from .context import CallContext
from .dialogue import Changes, Host
from .errors import AnswerNeedsContextError, ResumeNeedsContextError, ToolError
from .outcome import ToolOutcome, outcome_codec
from .permissions import Permission, Ruling, approval, judge, refusal
from .state import State, dialogue_of
from .tool_order import Ticket
from .toolbox import MAX_RESULT_CHARS, Arguments, Usable, legal_name

_CANCELLED = "This call was cancelled before it finished. It may have had an effect."
_STOPPED_FIRST = f"{NOT_RUN} The run was cancelled or stopped first."
_EDITED = "\n[A person changed the arguments of this call to {}.]"


class _CallAgain(ToolError):
    """The tool still takes the allowed arguments, but would now do more than they show."""


class ToolStep(BaseAgent[ToolCall, str], StartWatcher, RunsFunction):
    """Runs one tool call. At every moment, `outcome` is what to tell the model if it ends then."""

    _call_traits = Traits(kind="tool", shape=Shape.TOOL)
    _keeps_arguments = False
    _changes: Changes  # that the tool has asked for, once it has started
    _limit: int  # on the characters of its result

    def __init__(self, config: Config, state: State, asked: ToolCall) -> None:
        dialogue = dialogue_of(state)
        self.name = legal_name(asked.name) or "tool"
        self.asked = asked
        self.outcome = ToolOutcome(_STOPPED_FIRST, True)
        # A loop may have one agent think and another use the tools. Both have a say.
        self.permissions = (*(dialogue.asker or config).permissions, *config.permissions)
        self._toolbox = dialogue.toolbox(config)
        self.sequential = self._toolbox.sequential(asked.name)
        self._config = config
        self._state = state
        self._arguments: Arguments | None = None
        self._edit_note = ""
        self.ticket = Ticket()

    async def before_start(self) -> None:
        await dialogue_of(self._state).report_pending()

    def as_result(self) -> Message:
        """Return what the model is told."""
        result = self.outcome.as_result(self.asked)
        return replace(result, text=result.text + self._edit_note) if self._edit_note else result

    async def _run(self, call: Call, message: ToolCall) -> str:
        call.span.note_arguments(message.args)
        call.identity = [message.name, message.args]  # a provider makes up a new id each attempt
        await publish(call, events.ToolCalled, call=message)
        try:
            # Tools that run in order share a branch, but each must start clean.
            with starting_clean(call) if self.sequential else nullcontext():
                self.outcome = await self._settle(call)
        except Exception as error:
            # Not its text, which was not written for a model and may hold a secret.
            self.outcome = ToolOutcome(f"This call failed with {type(error).__name__}.", True)
            raise
        finally:
            call.keep(None)
        text = self.outcome.text + self._edit_note
        await publish(
            call, events.ToolReturned, call=message, text=text, is_error=self.outcome.is_error
        )
        return text

    async def _settle(self, call: Call) -> ToolOutcome:
        # Recorded even when there is no permission: a deploy may add or remove one, or a tool.
        given = call.recorder and call.recorder.given_hash
        ruling = await effect(call, partial(self._admit, call, ()), given, "admit", wait=False)
        # A permission of the user's own may have asked, as well as `ask_first`.
        was_asked = any(step.shape is Shape.QUESTION for step in call.result.steps)
        if "question" in ruling:
            was_asked = True
            ruling = await self._seek_approval(call, ruling)
        is_live = call.recorder is None or call.recorder.is_yet_to_run
        was_admitted_earlier = self._arguments is None
        if is_live and was_admitted_earlier and ruling.keys().isdisjoint(("refusal", "repeat")):
            ruling = await self._confirm(call, ruling)
        if is_live and "refusal" not in ruling and not await self.ticket.wait(call):
            ruling = ruling | {"refusal": _STOPPED_FIRST}
        return await self._carry_out(call, ruling, was_asked=was_asked)

    async def _carry_out(self, call: Call, ruling: Ruling, *, was_asked: bool) -> ToolOutcome:
        self._at_most_once = ruling.get("once", False)  # not before, or it could not have paused
        limit = ruling.get("limit", MAX_RESULT_CHARS)
        codec = (
            outcome_codec(self.asked, self._config.output.codec, limit) if call.recorder else PLAIN
        )
        # A refusal is recorded as the outcome too. A permission that called an agent runs again
        # on a resume, and if it now rules otherwise, what happened must stand.
        once = None
        if "refusal" in ruling:
            work = partial(_refuse, ruling)
        elif "repeat" in ruling:  # nobody was asked, so whatever happens, it must not start
            work = partial(_refuse, {"refusal": "This call needs approval. Call it again."})
            once = self._once(ruling)
            self._edit_note = ruling["repeat"]
        else:
            work = partial(self._use, call, ruling.get("args"), limit)
            once = self._once(ruling) if was_asked or self._at_most_once else None
        outcome = await effect(call, work, self.asked, "", codec, once or False)
        return ToolOutcome.of(outcome, limit, self.name)

    def _once(self, ruling: Ruling) -> Once:
        """Return the rule under which it starts once. It is known by the model's arguments."""
        used = ruling.get("args", self.asked.args)
        return Once(
            is_approval=not ruling.get("once"),
            only_delegates=self._toolbox.is_agent(self.asked.name),
            given=self.asked.args,
            about=shorten(json.dumps(used, ensure_ascii=False), 1000),
            used=used,
            instead=self._tell_of,
        )

    def _tell_of(self, call: Call, other: Start) -> ToolOutcome:
        return ToolOutcome(
            f"{NOT_RUN} An earlier attempt at this task already called {self.name} with "
            f"{other.about}, which may have had its effect. Call it again only if one more call "
            "is needed beside that one.",
            is_error=True,
        )

    async def _seek_approval(self, call: Call, ruling: Ruling) -> Ruling:
        """Ask a person. An edit is admitted anew, and may raise another permission's question."""
        asked_about: tuple[ToolCall, ...] = ()
        while "question" in ruling:
            question = ruling["question"]
            shown = replace(self.asked, args=ruling["args"])
            vetting = partial(self._vetting, call, shown)
            answer = await approval(
                question,
                shown,
                editable="editable" in ruling,
                vetting=vetting,
                expires=ruling.get("expires"),
            )
            if isinstance(answer, Deny):
                return refusal(answer, "ask_first")
            if (edited := shown.args | (answer.args or {})) == shown.args:
                return ruling
            asked_about = (*asked_about, shown)
            self._arguments = None
            admit = partial(self._admit, call, asked_about)
            ruling = await effect(call, admit, edited, "edit", wait=False)
            edited = ruling.get("args", edited)
            call.identity = [self.asked.name, edited]
            self._edit_note = _EDITED.format(json.dumps(edited, ensure_ascii=False))
        return ruling | {"question": question}

    async def _vetting(self, call: Call, shown: ToolCall) -> Vet:
        """Return the test that keeps the question open while an approval could not be acted on."""
        tool = (await self._toolbox.tools()).get(shown.name)

        def vet(answer: object) -> None:
            if tool is None or not answer or isinstance(answer, Deny):
                return
            if complaint := _lacking_context(call, tool):
                raise AnswerNeedsContextError(complaint)
            try:
                if isinstance(answer, Allow) and answer.args:
                    tool.check(shown.args | answer.args)
            except ToolError as error:
                raise AnswerError(
                    f"The edit does not fit {shown.name!r}. {error} Answer it again."
                ) from None

        return vet

    async def _admit(self, call: Call, asked_about: tuple[ToolCall, ...], given: Any) -> Ruling:
        """Judge the model's call or, if a person was `asked_about` it, the `given` edit."""
        try:
            tool = await self._find(call)
            self._arguments = tool.check(given if asked_about else self.asked.args)
        except ToolError as error:
            return {"refusal": f"{error} The tool did not run."}
        ruling: Ruling = {"once": True} if tool.rules.at_most_once else {}
        if tool.rules.max_result_chars != MAX_RESULT_CHARS:
            ruling["limit"] = tool.rules.max_result_chars
        if permissions := [*_in_force(call), *tool.rules.permissions]:
            args = ruling["args"] = self._arguments.shown
            verdict = await judge(permissions, replace(self.asked, args=args), asked_about)
            if "question" in verdict and not asked_about and (repeat := self._repeat(call, ruling)):
                return ruling | repeat
            if "question" in verdict and tool.rules.preview is not None:
                try:
                    preview = await tool.rules.preview(replace(self.asked, args=deepcopy(args)))
                except ToolError as error:
                    return {"refusal": f"{error} The tool did not run."}
                verdict["question"] += f"\n{preview}"
            return verdict if "refusal" in verdict else ruling | verdict
        return ruling

    def _repeat(self, call: Call, ruling: Ruling) -> Ruling:
        """Rule that nobody need be asked, if an earlier attempt's start stands for this call."""
        once = self._once(ruling)
        if (claim := Claim.of(call, once)) is None:
            return {}
        match = claim.match()
        if (other := match or claim.clash()) is None or not other.tries:
            return {}
        was_edited = match is not None and match.about != once.about
        return {"repeat": _EDITED.format(other.about) if was_edited else ""}  # the note to add

    async def _confirm(self, call: Call, ruling: Ruling) -> Ruling:
        """Judge again, by today's permissions, a call that was allowed but did not finish."""
        try:
            tool, arguments = await self._prepare(call, ruling.get("args"))
        except ToolError as error:
            if "question" in ruling and call.recorder and not isinstance(error, _CallAgain):
                call.recorder.diverge(f"a person has approved this call, but now: {error}")
            return ruling | {"refusal": str(error)}
        permissions = [*_in_force(call), *tool.rules.permissions]
        verdict = await judge(permissions, replace(self.asked, args=arguments.shown))
        if "question" in verdict and "question" not in ruling:
            # Asking here would put a child into the journal that no later replay comes past.
            verdict = {"refusal": "This call now needs a person's approval. Call it again."}
        return ruling | verdict | ({"once": True} if tool.rules.at_most_once else {})

    async def _find(self, call: Call) -> Usable:
        asked = self.asked
        tools = await self._toolbox.tools()
        if asked.name not in tools:
            raise ToolError(
                f"There is no tool {shorten(asked.name, 80)!r}.{checks.nearest(asked.name, tools)} "
                f"The tools are: {', '.join(tools) or 'none'}."
            )
        if asked.malformed is not None:
            raise ToolError(
                f"The arguments are not a valid JSON object: {shorten(asked.malformed, 200)!r}."
            )
        tool = tools[asked.name]
        if tool.contexts and (complaint := _lacking_context(call, tool)):
            if (journal := JOURNAL.of(call)) is not None and journal.was_paused:
                journal.fail(ResumeNeedsContextError(complaint))
            raise ConfigError(complaint)
        return tool

    async def _use(self, call: Call, judged: Any, limit: int, _: ToolCall) -> ToolOutcome:
        changes = self._changes = call.local = Changes()
        self._limit = limit
        try:
            tool, arguments = await self._prepare(call, judged)
            self.outcome = ToolOutcome(_CANCELLED, True)
            supplied = {State: self._state, CallContext: CONTEXT.of(call), ToolCall: self.asked}
            returned = await tool.use(arguments.values, supplied)
            outcome = ToolOutcome.of(call.unwrap(returned), limit, self.name)
        except ToolError as error:
            outcome = ToolOutcome(cut(error_text(error) or "The tool failed.", limit), True)
        # Kept here, because a cancellation that waited for this tool arrives before its value.
        outcome.changes = changes
        self.outcome = outcome
        return outcome

    def value_of(self, call: Call, returned: Any) -> ToolOutcome:
        outcome = ToolOutcome.of(returned, self._limit, self.name)
        outcome.changes = self._changes
        return outcome

    async def _prepare(self, call: Call, judged: Any) -> tuple[Usable, Arguments]:
        """Return the tool and the arguments that were allowed, though a deploy may change both."""
        try:
            tool = await self._find(call)
            arguments = self._arguments or tool.check(self.asked.args)
            if judged is None or (self._arguments is None and _is_in_hex(judged, arguments)):
                return tool, arguments
            if judged != arguments.shown:
                arguments = tool.check(judged)
            if judged != arguments.shown:
                raise _CallAgain("The tool has changed since this call was allowed. Call it again.")
        except ToolError as error:
            if call.recorder is not None and call.recorder.has_ended:
                call.recorder.diverge(f"it ran before, but now: {error}")
            raise
        return tool, arguments


def _is_in_hex(judged: dict[str, Any], arguments: Arguments) -> bool:
    """Say whether these are the arguments as journal format 2 has them, with inner bytes in hex."""
    in_hex = to_plain(snapshot(arguments.values))
    return judged.keys() == in_hex.keys() and all(
        value in (arguments.shown[name], in_hex[name]) for name, value in judged.items()
    )


def _lacking_context(call: Call, tool: Usable) -> str:
    for parameter in tool.contexts:
        if complaint := parameter.complaint(CONTEXT.of(call)):
            return (
                f"The tool {tool.spec.name!r} did not run: its parameter {parameter.name!r} takes "
                f"the context, and {complaint}. Pass context= to the call, and to every resume."
            )
    return ""


async def _refuse(ruling: Ruling, asked: ToolCall) -> ToolOutcome:
    ending = StoppedByPermission(asked, ruling["stop"]) if "stop" in ruling else None
    return ToolOutcome(ruling["refusal"], True, changes=Changes(ending=ending))


def _in_force(call: Call) -> list[Permission]:
    """Return the permissions of every agent above, the outermost first."""
    found: list[Permission] = []
    for each in call.lineage():
        agent = each.agent
        if isinstance(agent, ToolStep):
            found[:0] = agent.permissions
        elif isinstance(agent, Configured):
            found[:0] = config_of(agent).permissions
        elif isinstance(each.local, Host):
            found[:0] = each.local.permissions
    return list({id(each): each for each in found}.values())
