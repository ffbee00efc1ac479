"""Model agents: their state, loops, tools, permissions and compaction.

Where to look:

    agent.py, config.py        `LLMAgent`, and what it is made of; `writer.py` and `critic.py`
    dialogue.py, state.py      all that changes in one call, and what loops and tools see of it
    loops.py                   the turn loop, whose blocks are the next three
    thinking.py                one usable reply; `thought.py` is what a stored run keeps of it
    batch.py, tool_step.py     the tool calls of one reply, and one of them; `outcome.py` likewise
    compaction.py, fitting.py  making room in the window: by a summary, or by cutting results
    tools.py, toolbox.py       functions and agents as tools, and all the tools of one call
    permissions.py             whether a call may run; `patterns.py` checks what they name
    output.py, lenient.py      typed output, and JSON as models write it
    content.py, legible.py     any value as a message
    revisions.py, markers.py   what a model is told in a loop's later cycles
    file_outline.py            what it is told of a workspace's files
    handoff.py, transfers.py   agents that pass one conversation on
    owners.py, unanswered.py   whose a conversation is, and what a failure leaves in it
    mcp.py, mcp_*.py           the client of MCP servers
"""

from typing import TYPE_CHECKING

from ..core.values.approval import Allow, Deny
from ..core.values.lazy import lazy_exports
from ..models.errors import ModelError
from .agent import LLMAgent
from .compaction import CompactIfFull, compact_if_full
from .errors import InvalidOutputError, MCPServerError, ToolError
from .loops import Loop, default_loop, loop, waiting_for_user, wrap_up_loop
from .permissions import Permission, allow_only, ask_first
from .state import State

if TYPE_CHECKING:
    from .approvals import approval_patterns
    from .context import Context
    from .critic import Critic
    from .handoff import HandoffFlow
    from .mcp import MCPTools
    from .mcp_resources import MCPPrompt, MCPResource
    from .tools import Tool, tool
    from .writer import Writer
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        approvals="approval_patterns",
        context="Context",
        critic="Critic",
        handoff="HandoffFlow",
        mcp="MCPTools",
        mcp_resources="MCPPrompt MCPResource",
        tools="Tool tool",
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
