"""A tool that runs shell commands, and asks a person about those that are not allowed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from ..core.values import checks
from ..core.values.errors import ConfigError
from ..llm.errors import ToolError
from ..llm.permissions import ask_first
from ..llm.tools import Tool, tool
from .running import checked_variables, end_of, run_here

_LONGEST_OUTPUT = 20_000
# One command and its words: nothing that a shell would run, expand, join or redirect.
_PLAIN = re.compile(r"""(?:[^;&|<>`$(){}\\'"\x00-\x1f]|'[^'\x00]*'|"[^"`$\\\x00]*")*+""")


def shell_tool(
    allow: Iterable[str] = (), *, timeout: float = 600, env: Mapping[str, str] | None = None
) -> Tool:
    """Return the tool `shell`, which runs a command in the workspace.

    It is no sandbox: a command, and any code that it runs, can do all that this process may.

    Args:
        allow: Commands that need no approval, such as `"pytest *"`. A `*` stands for plain words,
            or none, and never for `;`, `|`, `>` or `$()`. `"*"` by itself allows everything.
            A person is asked about any other command, as with `ask_first`.
        timeout: Seconds after which the command and all that it has started are ended.
        env: Variables for the command. It inherits only a few, such as `PATH`, and so no keys.
    """
    patterns = [allow] if isinstance(allow, str) or not isinstance(allow, Iterable) else list(allow)
    if not all(isinstance(pattern, str) and pattern.strip() for pattern in patterns):
        raise ConfigError('allow takes a list of commands, such as allow=["pytest *"].')
    seconds = checks.amount("timeout", timeout)
    variables = checked_variables(env)

    async def shell(command: str) -> str:
        if "\0" in command:
            raise ToolError("A command cannot hold a null character.")
        status, output = await run_here(command, seconds, variables)
        ending = (
            f"Stopped after {seconds:g} seconds." if status is None else f"Exit status {status}."
        )
        return f"{end_of(output, _LONGEST_OUTPUT)}\n[{ending}]".lstrip()

    description = "Run a shell command in the project's folder, and get the end of its output."
    if patterns and "*" not in patterns:
        description += f" Commands other than these need approval: {', '.join(patterns)}."
    asks = ask_first("*", when=lambda call: not is_allowed(call.args["command"], patterns))
    return tool(
        shell, description=description, sequential=True, permissions=[asks], needs_workspace=True
    )


def is_allowed(command: str, patterns: Iterable[str]) -> bool:
    command = command.strip()
    for pattern in patterns:
        if pattern in ("*", command):
            return True
        fits = fnmatchcase(command, pattern) or command == pattern.removesuffix(" *")
        if fits and _PLAIN.fullmatch(command):
            return True
    return False
