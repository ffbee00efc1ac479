"""The folder that each row works on. A row has a copy, and the original is never changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from inspect import isawaitable
from os import PathLike
from typing import Any, TypeAlias

from ..core.kernel.call import CURRENT
from ..core.workspace import files_of
from ..core.workspace.settings import Workspace, as_workspace

WorkspaceOfRow: TypeAlias = Callable[[Any], Any] | Workspace | str | PathLike[str] | None


class RowWorkspaces:
    """Looks at each folder once, so that all the runs on a row begin with the same files."""

    def __init__(self, given: WorkspaceOfRow, own_data: Iterable[object]) -> None:
        caller = CURRENT.get()
        self._outer = None if caller is None else files_of(caller)
        if given is None and self._outer is not None:
            given = self._outer.project.workspace
        self._given = given if given is None or callable(given) else as_workspace(given)
        self._frozen: dict[object, Workspace] = {}
        self.own_data = list(own_data)  # the store, the cache and the output, if they are in it

    @property
    def is_in_use(self) -> bool:
        return self._given is not None

    @property
    def varies(self) -> bool:
        return callable(self._given)

    async def of(self, row: Mapping[str, Any]) -> Workspace:
        from ..core.workspace.session import frozen

        given = self._given(row) if callable(self._given) else self._given
        workspace = as_workspace(await given if isawaitable(given) else given)
        key = workspace.path, *settings_of(workspace), workspace.ignore
        if key not in self._frozen:
            self._frozen[key] = await frozen(workspace, self._outer, self.own_data)
        return self._frozen[key]


def settings_of(workspace: Workspace) -> tuple[Any, ...]:
    """Return what decides a row's outcome. The path does not, so a checkout may move."""
    return workspace.start and workspace.start.snapshot, workspace.protect, workspace.setup
