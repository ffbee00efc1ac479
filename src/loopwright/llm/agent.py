"""A model as an agent."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable, Mapping
from inspect import signature
from itertools import count
from typing import Any, Literal, TypedDict, Unpack, overload

from ..core.agents.base import BaseAgent, Out
from ..core.kernel.call import CURRENT, Call
from ..core.layers.abort import is_aborted
from ..core.layers.memory.conversation import Conversation
from ..core.layers.memory.memory import Memory
from ..core.layers.withholding import WITHHELD
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..core.values.stops import StoppedByAbort
from ..core.values.traits import Shape, Traits
from ..core.workspace import files_of
from ..models.base import check_settings
from ..models.choose import ModelChoice, as_models
from .config import Config, Configured, SystemPrompt, tools_within
from .content import as_message
from .dialogue import Dialogue, Host
from .loops import Block, check_block, default_loop
from .output import OutputType
from .owners import claim_conversation, refuse_unread_import
from .patterns import PatternCheck
from .permissions import Permission, asked_patterns, checked_permissions, listed_functions
from .revisions import in_words
from .state import State, dialogue_of
from .thinking import think
from .toolbox import Served, ToolServer, Usable, by_name, close_all, is_about_handoffs, server_of
from .unanswered import keep_unanswered

_serials = count(1)


class AgentOptions(TypedDict, total=False):
    name: str | None
    system_prompt: SystemPrompt
    tools: Iterable[object]
    permissions: Iterable[Permission]
    loop: Block
    settings: Mapping[str, Any] | None
    on_truncated: Literal["raise", "accept"]


class _Options(AgentOptions, total=False):
    memory: Memory | None
    remember: bool


class LLMAgent(BaseAgent[Any, Out], Configured):
    """A model with a prompt, tools and a turn loop.

    Its message is text, a `Message`, an `Image`, a `File`, a list of texts, images and files, or
    any value, which is sent as JSON. A call raises `ModelError` when the model gives no usable
    reply. However it ends, a cancellation included, it leaves a valid conversation, which is
    `result.state.messages`.

    Args:
        model: A litellm name, a `Model`, or a list of them to fall back through.
        system_prompt: A text, or a plain or async function that gives one, once in each call.
        output_type: Any type that pydantic validates. An invalid reply goes back to the model
            twice at most, and is then an `InvalidOutputError`.
        tools: Functions, `@tool`s, agents and `MCPTools`.
        permissions: Functions that judge each tool call, here and in every agent beneath.
        loop: The turn loop, made with `@loop`.
        memory: A `Memory` of its own, in which it remembers across calls until `reset()`.
        remember: If false, every call starts with an empty conversation.
        settings: Passed to the provider, such as `{"max_tokens": 500}`.
        on_truncated: `"accept"` keeps a text that the token limit cut off, as an answer that is
            not `completed` and has `StoppedByLimit(tokens)`. By default that is a
            `TruncatedReplyError`.
    """

    _call_traits = Traits(kind="llm", shape=Shape.MODEL)

    @overload
    def __init__(
        self: LLMAgent[str], *, model: ModelChoice, **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self, *, model: ModelChoice, output_type: type[Out], **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: LLMAgent[Any], *, model: ModelChoice, output_type: object, **options: Unpack[_Options]
    ) -> None: ...
    def __init__(
        self,
        *,
        name: str | None = None,
        model: ModelChoice,
        system_prompt: SystemPrompt = None,
        output_type: Any = str,
        tools: Iterable[object] = (),
        permissions: Iterable[Permission] = (),
        loop: Block = default_loop,
        memory: Memory | None = None,
        remember: bool = True,
        settings: Mapping[str, Any] | None = None,
        on_truncated: Literal["raise", "accept"] = "raise",
    ) -> None:
        super().__init__(name=name)
        _check_prompt(system_prompt)
        _check_memory(memory, remember)
        check_block("loop", loop)
        checks.choice("on_truncated", on_truncated, ("raise", "accept"))
        if on_truncated == "accept" and output_type is not str:
            raise ConfigError(
                'on_truncated="accept" is for text, because JSON that was cut off is no valid '
                "output. Drop it or output_type=. PartialOutput events show how far a reply came."
            )
        if not isinstance(settings or {}, Mapping):
            raise ConfigError('settings must be a dict, such as settings={"max_tokens": 500}.')
        check_settings(settings := dict(settings or {}))
        permissions = checked_permissions(permissions)
        listed = listed_functions("tools", tools)
        named: dict[str, Usable] = {}
        if functions := [each for each in listed if not isinstance(each, Served)]:
            from .tools import agent_in, tool, usable

            own = [tool(each) for each in functions]
            named = by_name(self.name, map(usable, own))
            self._parts = tuple(filter(None, map(agent_in, own)))
        servers = tuple(server_of(each) for each in listed if isinstance(each, Served))
        self._config = Config(
            name=self.name,
            models=as_models(model),
            settings=settings,
            system_prompt=system_prompt,
            output=OutputType(output_type),
            tools=named,
            servers=servers,
            permissions=permissions,
            pattern_check=self._check_patterns(asked_patterns(permissions), named, servers),
            accepts_truncated=on_truncated == "accept",
        )
        on_files = (name for name, each in named.items() if each.rules.needs_workspace)
        self._file_tool = next(on_files, None)
        self._loop = loop
        self._serial = next(_serials)
        if (maker := CURRENT.get()) is not None:
            self._made_in = maker.id
        self._memory = memory
        self._remember = remember

    def _check_patterns(
        self, patterns: list[str], own: Iterable[str], servers: Iterable[ToolServer]
    ) -> PatternCheck:
        names, servers_within = tools_within(self._parts if patterns else ())
        names.update(own)
        # A `HandoffFlow` adds its tools later, and then checks the patterns for those.
        patterns = [each for each in patterns if not is_about_handoffs(each, names)]
        return PatternCheck(self.name, patterns, names, [*servers, *servers_within])

    def _reply_type(self) -> Any:
        return self._config.output.hint

    async def think(self, state: State, *, tools: bool = True) -> Message:
        """Ask the model for its next reply, add that to the conversation, and return it.

        An empty or invalid reply is sent back twice at most, and an overflow of the context
        window compacts once. Calls still pending are answered as not run. Raises `ModelError`
        or `BudgetExceeded`. A cancellation hangs up, and half a reply is never kept. With
        `tools=False` the model is offered no tools, and so has to answer.
        """
        dialogue = dialogue_of(state)
        with dialogue.block("think"):
            record_move = await dialogue.make_move("think")
            reply = await think(self._config, dialogue, tools=tools)
            record_move()
            return reply

    async def use_tools(self, state: State) -> list[Message]:
        """Run the pending tool calls, add their results to the conversation, and return those.

        An exception other than `ToolError` cancels the other calls and is raised. Even then, and
        after a cancellation, every call has a result. After `state.finish` or a permission's
        stop, the calls are answered as not run.
        """
        from .batch import use_tools

        dialogue = dialogue_of(state)
        with dialogue.block("use_tools"):
            if dialogue.pending:
                await dialogue.make_move("tools")
            results = await use_tools(self._config, state)
        # A tool that ends the call may have been handed the output, which a guard has yet to see.
        is_unchecked = dialogue.ending is not None and WITHHELD.of(dialogue.call)
        if results and dialogue.conversation is not None and not is_unchecked:
            await dialogue.conversation.report_tools(dialogue.transcript.messages)
        return results

    def reset(self) -> None:
        """Forget the conversation in its own memory, and reset the agents that are its tools."""
        if self._memory is not None:
            self._memory.clear(self.name)
        super().reset()

    async def _run(self, call: Call, message: Any) -> Any:
        if self._file_tool is not None and files_of(call) is None:
            raise ConfigError(
                f"The tool {self._file_tool!r} of {self.name!r} works on files, and the call has "
                'no folder. Pass workspace="repo", or --workspace on the command line.'
            )
        host = call.parent and call.parent.local
        if isinstance(host, Host) and host.hosts(call):
            dialogue = await host.begin(call, message)
        else:
            own = await self._open_conversation(call) if self._remember else None
            dialogue = Dialogue(call, own, self._opening(message))
        if (conversation := dialogue.conversation) is not None:
            refuse_unread_import(call, conversation)
        state = call.local = call.result.state = State(dialogue)
        early_failure = None  # before the model's first reply
        try:
            if conversation is not None and call.recorder is not None and not call.replaying:
                await conversation.report_message(dialogue.task)
            await self._loop(self, state)
            await dialogue.make_move("end")
        except BaseException as error:
            if isinstance(error, Exception) and dialogue.asker is None:
                early_failure = error
            elif is_aborted(call):
                state.stopped = StoppedByAbort()
            raise
        finally:
            toolboxes = dialogue.toolboxes.values()
            transcript = dialogue.close()
            if conversation is not None and early_failure is None:
                conversation.save(transcript.release())
            elif conversation is not None and early_failure is not None:
                keep_unanswered(conversation, transcript.messages, early_failure)
                early_failure = None  # or this frame and the error would hold each other
            await close_all(toolboxes)
        if conversation is not None:
            await conversation.report_end()
        call.result.stopped = dialogue.stopped
        call.result.completed = dialogue.completed
        if dialogue.is_cut_off:
            call.span.cut_off()
        return dialogue.answer

    def _opening(self, message: Any) -> Message:
        """Return what the model is sent for the call's message."""
        return as_message(in_words(message))

    def _open_conversation(self, call: Call) -> Awaitable[Conversation]:
        name = self.name
        is_named = "name" in vars(self)
        if is_named or self._memory is None:
            name = claim_conversation(call, self, name, is_named=is_named)
        return Conversation.open(call, name, self._memory)

    def _conversation_owners(self) -> Mapping[str, BaseAgent[Any, Any]]:
        return {self.name: self} if self._remember and "name" in vars(self) else {}

    def _input_hint(self) -> Any:
        return Any

    def _work_so_far(self, call: Call) -> Any:
        return call.local.answer if call.local else None

    def _caption(self) -> str:
        return self._config.models[0].name


def keeps_the_calls_memory(agent: LLMAgent[Any]) -> bool:
    return agent._remember and agent._memory is None


def _check_prompt(prompt: Any) -> None:
    try:
        if prompt is not None and not isinstance(prompt, str):
            signature(prompt).bind()
    except TypeError:
        raise ConfigError(
            "system_prompt must be a text, or a function of no arguments that returns one. "
            "Inside it, current_call().context and current_cycle() tell about the call."
        ) from None


def _check_memory(memory: Any, remember: bool) -> None:
    if memory is not None and not isinstance(memory, Memory):
        raise ConfigError("memory must be a Memory: pass memory=Memory() or store.memory(id).")
    if memory is not None and not remember:
        raise ConfigError("An agent with remember=False would never use its memory=. Drop one.")
