"""Getting one usable reply: the request, and the repair of a bad reply."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import isawaitable
from typing import Any

from ..core.kernel.effects import effect
from ..core.layers import events
from ..core.layers.events.channels import publish, wants_text
from ..core.layers.withholding import WITHHELD
from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..core.values.text import shorten
from ..models.choose import in_force
from ..models.errors import ContextOverflowError, EmptyReplyError, ModelError, TruncatedReplyError
from ..models.protocol import Reply, Request
from ..models.send import send
from .client import with_context
from .compaction import can_compact, compact
from .config import Config
from .dialogue import Dialogue
from .errors import Invalid, InvalidOutputError
from .fitting import limit_after_overflow, limit_to_fit, with_results_cut
from .replies import well_formed
from .revisions import REVISE_PROMPT, lacks_what_to_revise, revision_request, with_assignments
from .streaming import announcing_output
from .thought import Thought, thought_codec
from .toolbox import Usable
from .transcript import Transcript

_REPAIRS = 2
_EMPTY = "Your reply was empty. Give your answer now, or call a tool if you have one."
_NO_TOOLS = "You have no tools now. Give your answer from what you already know."


async def think(config: Config, dialogue: Dialogue, *, tools: bool) -> Message:
    dialogue.skip_pending()
    if config not in dialogue.prompts:  # once a call: a changing prompt would defeat the cache
        dialogue.prompts[config] = await _system_prompt(config)
        if len(dialogue.messages) == 1:
            _say_what_to_revise(config, dialogue)
    if dialogue.inbox:
        await dialogue.take_messages()
    attempt = _ReplyAttempt(config, dialogue, tools)
    while True:
        thought = await attempt.within_window()
        if thought.cut:
            dialogue.rewrite(with_results_cut(dialogue.messages, thought.cut))
        if thought.notice:
            dialogue.transcript.messages.append(Message.notice(thought.notice))
        dialogue.unseen_tokens = max(0, thought.input_tokens - dialogue.transcript.tokens)
        dialogue.add_reply(thought.message, config)
        if not thought.problem:
            if not thought.message.tool_calls:
                dialogue.set_answer(thought.answer, truncated=thought.truncated)
            return thought.message
        dialogue.skip_pending()
        dialogue.transcript.messages.append(Message.notice(thought.problem))
        await publish(
            dialogue.call, events.Retrying, attempt=attempt.number, error=attempt.error(thought)
        )
        attempt.number += 1


async def _system_prompt(config: Config) -> str | None:
    prompt: Any = config.system_prompt
    if callable(prompt):
        prompt = prompt()
        prompt = await prompt if isawaitable(prompt) else prompt
        if not isinstance(prompt, str):
            raise ConfigError(
                f"The system_prompt function of {config.name!r} must return text, "
                f"not {type(prompt).__name__}."
            )
    return prompt or None


def _say_what_to_revise(config: Config, dialogue: Dialogue) -> None:
    """Give a model with no conversation the task and the draft, if it is sent only feedback."""
    message = dialogue.call.message
    if lacks_what_to_revise(message, f"{dialogue.prompts[config] or ''} {dialogue.task.text}"):
        request = partial(revision_request, message, REVISE_PROMPT)
        dialogue.task = with_assignments(config.name, request)
        dialogue.transcript = Transcript([dialogue.task])


@dataclass(slots=True, eq=False, repr=False)
class _ReplyAttempt:
    """One try at a reply. It changes nothing itself: its recorded `Thought` says what to change."""

    config: Config
    dialogue: Dialogue
    offers_tools: bool
    number: int = 1

    async def within_window(self) -> Thought:
        try:
            return await self._recorded(compacted=False)
        except ContextOverflowError:
            if not await compact(self.config, self.dialogue):
                raise
        return await self._recorded(compacted=True)

    def _recorded(self, *, compacted: bool) -> Awaitable[Thought]:
        call = self.dialogue.call
        codec = thought_codec(self.config.output)
        # Prompts and tools stay out of the hash, so that a deploy does not strand a waiting run.
        given = call.recorder and call.recorder.given_hash
        return effect(call, partial(self._ask, compacted), given, "request", codec)

    async def _ask(self, compacted: bool, _: object) -> Thought:
        config = self.config
        dialogue = self.dialogue
        toolbox = dialogue.toolbox(config)
        notice = dialogue.failures.notice
        tools = await toolbox.tools() if self.offers_tools else {}
        for check in (config.pattern_check, *dialogue.pattern_checks):
            if check.unmatched:
                await check.finish(tools)
        messages = with_context(dialogue.call, dialogue.messages, dialogue.task)
        request = Request(
            [*messages, Message.notice(notice)] if notice else messages,
            "\n\n".join(filter(None, [dialogue.prompts[config], *toolbox.instructions])) or None,
            tuple([each.spec for each in tools.values()]),
            config.output.schema,
            self._settings(tools),
        )
        cut = (
            await limit_to_fit(request, dialogue.task, config.models) if dialogue.used_tools else 0
        )
        while True:
            try:
                reply = await self._send(request, cut)
                break
            except ContextOverflowError:
                cut = limit_after_overflow(request.messages, cut)
                if not cut or (not compacted and can_compact(dialogue)):
                    raise
        tokens = reply.usage.input_tokens if reply.usage else 0
        thought = Thought(well_formed(reply.message, tools), tokens, cut=cut, notice=notice)
        if reply.finish == "length":
            thought.truncated = max(reply.usage.output_tokens if reply.usage else 0, 1)
        self._judge(thought)
        if thought.problem and self.number > _REPAIRS:
            raise self.error(thought)  # within the effect, so that a resume tries it again
        return thought

    def _settings(self, tools: Mapping[str, Usable]) -> Mapping[str, Any]:
        config = self.config
        dialogue = self.dialogue
        if not tools:
            return config.settings_without_tools
        if dialogue.used_tools and dialogue.needs_answer:
            # A model that must call a tool in every turn could never give that answer.
            given = [config.settings, *(model.settings for model in in_force(config.models))]
            if _forces_a_tool(given) and not any(each.may_finish for each in tools.values()):
                return {**config.settings, "tool_choice": "auto"}
        return config.settings

    async def _send(self, request: Request, cut: int) -> Reply:
        config = self.config
        call = self.dialogue.call
        if cut:
            request = replace(request, messages=with_results_cut(request.messages, cut))
        is_failure = self._is_unusable if self.number > _REPAIRS else None
        if config.output.schema is not None and wants_text(call):
            with announcing_output(call, config.output):
                return await send(call, config.models, request, is_failure=is_failure)
        try:
            return await send(call, config.models, request, is_failure=is_failure)
        except TruncatedReplyError as error:
            said = error.reply if config.accepts_truncated else None
            if said is None or said.tool_calls or not said.text.strip():
                raise
            return Reply(said, error.usage, "length")

    def _is_unusable(self, reply: Reply) -> bool:
        self._judge(thought := Thought(reply.message))
        return bool(thought.problem)

    def _judge(self, thought: Thought) -> None:
        if thought.message.tool_calls:
            thought.problem = "" if self.offers_tools else _NO_TOOLS
        elif not thought.message.text.strip():
            thought.problem = _EMPTY
        else:
            try:
                thought.answer = self.config.output.read(thought.message.text)
            except Invalid as why:
                thought.problem = (
                    f"Your reply does not fit the schema: {why}. Reply again, with the JSON alone."
                )

    def error(self, thought: Thought) -> ModelError:
        model = f"The model of {self.config.name!r}"
        message = thought.message
        when = f"in try {self.number} of {_REPAIRS + 1}"
        if message.tool_calls or not message.text.strip():
            what = (
                "a tool call, not an answer"
                if message.tool_calls
                else "neither text nor a tool call"
            )
            return EmptyReplyError(
                f"{model} replied with {what}, {when}. Reword the prompt, or use another model."
            )
        wrote = f" It wrote {shorten(message.text, 200)!r}, and the verdict was: {thought.problem}"
        return InvalidOutputError(
            f"{model} gave no valid {self.config.output.name} {when}. Use another model, or "
            f"ask for a simpler answer.{'' if WITHHELD.of(self.dialogue.call) else wrote}"
        )


def _forces_a_tool(settings: Sequence[Mapping[str, Any]]) -> bool:
    """Say whether the agent's `tool_choice`, or else a model's, is "required" or names a tool."""
    choices = [each["tool_choice"] for each in settings if "tool_choice" in each]
    for choice in choices[:1] if "tool_choice" in settings[0] else choices:
        kind = choice.get("type") if isinstance(choice, Mapping) else choice
        if kind in ("required", "any", "function", "tool"):
            return True
    return False
