"""A model agent that drafts, and revises its draft in a cycle."""

from __future__ import annotations

from functools import partial
from typing import Any, Unpack, overload

from ..core.agents.base import Out
from ..core.kernel.call import CURRENT, Call
from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..core.workspace import files_of
from ..models.choose import ModelChoice
from .agent import AgentOptions, LLMAgent
from .markers import joined, marked
from .revisions import ABOUT_FILES, EDIT_PROMPT, REVISE_PROMPT, revision_request, with_assignments


class _Options(AgentOptions, total=False):
    revise_prompt: str


class Writer(LLMAgent[Out]):
    """A model agent with no conversation, which is told all that it needs to revise a draft.

    It is sent its message. From a loop's second cycle it is sent the task, the draft and the
    feedback, each between markers, and then `revise_prompt`. So it works in any branch, and a
    late cycle costs no more than the second. The other arguments are those of `LLMAgent`.

    In a workspace it is also sent the draft's diff, and is told to edit the files if it has tools.
    With the file tools or the shell tool, it is told which files there are.
    """

    name = "writer"
    REVISE_PROMPT = REVISE_PROMPT

    @overload
    def __init__(self: Writer[str], *, model: ModelChoice, **options: Unpack[_Options]) -> None: ...
    @overload
    def __init__(
        self, *, model: ModelChoice, output_type: type[Out], **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self: Writer[Any], *, model: ModelChoice, output_type: object, **options: Unpack[_Options]
    ) -> None: ...
    def __init__(
        self,
        *,
        model: ModelChoice,
        output_type: Any = str,
        revise_prompt: str = REVISE_PROMPT,
        **options: Unpack[AgentOptions],
    ) -> None:
        if not isinstance(revise_prompt, str):
            raise ConfigError('revise_prompt must be a text, such as "Change only what is asked."')
        if options.keys() & {"memory", "remember"}:
            raise ConfigError("A Writer has no conversation to remember. For one, use LLMAgent.")
        super().__init__(model=model, output_type=output_type, remember=False, **options)
        self._revise_prompt = revise_prompt
        self._has_tools = bool(self._config.tools or self._config.servers)

    async def _run(self, call: Call, message: Any) -> Any:
        if self._file_tool is not None and (files := files_of(call)) is not None:
            from ..core.workspace.commands import off_loop
            from .file_outline import file_outline

            # `_opening` asks for it, on the event loop.
            await off_loop(partial(file_outline, files))
        return await super()._run(call, message)

    def _opening(self, message: Any) -> Message:
        prompt = self._revise_prompt
        call = CURRENT.get()
        files = None if call is None else files_of(call)
        if prompt == REVISE_PROMPT and self._has_tools and files is not None:
            prompt = EDIT_PROMPT
        request = with_assignments(self.name, partial(revision_request, message, prompt))
        if files is None or self._file_tool is None:
            return request
        from .file_outline import file_outline

        # A weak model that is shown no path makes one up.
        return joined(ABOUT_FILES, marked("files", file_outline(files)), request)
