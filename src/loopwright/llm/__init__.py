"""Model agents: their state, loops, tools, permissions and compaction."""

from typing import TYPE_CHECKING

from ..core.values.approval import Allow, Deny
from ..core.values.lazy import lazy_exports
from ..models.errors import ModelError
from .agent import LLMAgent
from .compaction import CompactIfFull, compact_if_full
from .context import Context
from .errors import InvalidOutputError, MCPServerError, ToolError
from .loops import Loop, default_loop, loop, waiting_for_user, wrap_up_loop
from .permissions import Permission, allow_only, ask_first
from .state import State
from .tools import Tool, tool

if TYPE_CHECKING:
    from .approvals import approval_patterns
    from .critic import Critic
    from .handoff import HandoffFlow
    from .mcp import MCPTools
    from .mcp_resources import MCPPrompt, MCPResource
    from .writer import Writer
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        approvals="approval_patterns",
        critic="Critic",
        handoff="HandoffFlow",
        mcp="MCPTools",
        mcp_resources="MCPPrompt MCPResource",
        writer="Writer",
    )

__all__ = [
    "Allow",
    "CompactIfFull",
    "Context",
    "Critic",
    "Deny",
    "HandoffFlow",
    "InvalidOutputError",
    "LLMAgent",
    "Loop",
    "MCPPrompt",
    "MCPResource",
    "MCPServerError",
    "MCPTools",
    "ModelError",
    "Permission",
    "State",
    "Tool",
    "ToolError",
    "Writer",
    "allow_only",
    "approval_patterns",
    "ask_first",
    "compact_if_full",
    "default_loop",
    "loop",
    "tool",
    "waiting_for_user",
    "wrap_up_loop",
]
