"""Running a command for the step or tool in progress."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..core.agents.current import current_call
from ..core.kernel.call import CURRENT
from ..core.runtime.threads import insist_on_finishing
from ..core.values.errors import ConfigError
from ..core.workspace import files_of
from ..core.workspace.commands import Command, Ran, stoppable
from ..core.workspace.judges import judge_in_users_folder
from ..core.workspace.tree import WorkingTree


def current_files() -> WorkingTree:
    """Return the files of the call in progress, with their folder ready."""
    call = CURRENT.get()
    files = None if call is None else files_of(call)
    if files is None:
        _ = current_call().workspace  # which raises, and says what to pass
    assert files is not None
    insist_on_finishing()
    files.path(is_tame=True)
    return files


def declare_writes(*paths: str) -> None:
    """Say that the tool in progress writes these files and no others."""
    current_files().declare(CURRENT.get(), *paths)


async def run_here(text: str, seconds: float, variables: Mapping[str, str]) -> Ran:
    command = Command(text, current_files().project.workspace.path, seconds, variables)
    return await stoppable(partial(command.run, current_call().workspace))


async def run_to_judge(text: str, seconds: float, variables: Mapping[str, str]) -> Ran:
    """Like `run_here`, but keep what a person saves meanwhile."""
    files = current_files()
    use = files.use_by(CURRENT.get())
    if use is None or not (use.judges and files.is_users_folder):
        return await run_here(text, seconds, variables)
    command = Command(text, files.project.workspace.path, seconds, variables)
    return await stoppable(partial(judge_in_users_folder, files, use, command))


def checked_variables(given: Any) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(each, str) for pair in given.items() for each in pair
    ):
        raise ConfigError('env must map names to texts, such as env={"DEBUG": "1"}.')
    return dict(given)


def end_of(output: str, limit: int) -> str:
    """Return the last whole lines that fit, since that is where a command sums up."""
    output = output.strip()
    if len(output) <= limit:
        return output
    end = output[-limit:]
    return "[...]\n" + (end.partition("\n")[2] or end)
