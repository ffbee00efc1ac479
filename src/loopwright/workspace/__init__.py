"""Files as the draft: a folder for a call to work on, tools to edit it, and a judge to test it."""

from ..core.values.changes import FileChanges
from ..core.values.errors import WorkspaceError
from ..core.workspace.settings import Workspace
from .files import file_tools
from .judge import passes
from .shell import shell_tool

__all__ = ["FileChanges", "Workspace", "WorkspaceError", "file_tools", "passes", "shell_tool"]
