"""Agent loops that stop when they should, keep their work and say why they stopped."""

import logging
from typing import TYPE_CHECKING, Any

from .core.agents.base import Agent, BaseAgent
from .core.agents.context import FlowContext
from .core.agents.current_cycle import CycleInfo, current_cycle
from .core.agents.flow import Flow
from .core.agents.functions import as_agent
from .core.agents.options import CallOptions
from .core.agents.rounds import Rounds
from .core.kernel.failure import partial_result
from .core.layers.cache import Cache
from .core.layers.memory.memory import Memory, TranscriptEntry
from .core.values.approval import Allow, Deny
from .core.values.budget import Budget
from .core.values.changes import FileChanges
from .core.values.display import implements_display as _implements_display
from .core.values.errors import (
    AnswerError,
    BudgetExceeded,
    CacheMissError,
    ConfigError,
    InboxFullError,
    LoopwrightError,
    OutcomeUnknown,
    OwnershipError,
    Paused,
    QuestionExpired,
    ReplayError,
    RunAbortedError,
    RunFinishedError,
    StoreError,
    UnknownRunError,
    WorkspaceError,
)
from .core.values.history import CycleRecord
from .core.values.hooks import StepInfo
from .core.values.lazy import lazy_exports as _lazy_exports
from .core.values.messages import Citation, File, Image, Message, ToolCall
from .core.values.result import Result
from .core.values.span import Role
from .core.values.stops import (
    Stopped,
    StoppedByAbort,
    StoppedByBudget,
    StoppedByError,
    StoppedByFinish,
    StoppedByGuard,
    StoppedByLimit,
    StoppedByPermission,
    StoppedBySignal,
    StoppedByStall,
    StoppedByUntil,
    StoppedByVerdict,
)
from .core.values.traits import Arrow, Shape, Traits
from .core.values.usage import Usage
from .core.values.verdict import Check, Review, Verdict
from .core.values.warnings import LoopwrightWarning
from .flows.cycle import CycleFlow
from .flows.sequential import SequentialFlow

if TYPE_CHECKING:
    from .core.agents.ask import ask
    from .core.agents.current import CallInfo, current_call
    from .core.agents.run import Run
    from .core.agents.sleep import sleep
    from .core.agents.supervisor import supervise
    from .core.journal.answers import RUN_AGAIN
    from .core.journal.store import Store
    from .core.values.client import Client, ClientResult
    from .core.values.events import (
        CallFinished,
        CallStarted,
        CycleFinished,
        Emitted,
        Event,
        PartialOutput,
        QuestionAsked,
        ReasoningDelta,
        RequestFinished,
        RequestStarted,
        Retrying,
        TextDelta,
        ToolArgumentsDelta,
        ToolCalled,
        ToolReturned,
    )
    from .core.values.provenance import Draft
    from .core.values.question import Question
    from .core.workspace.settings import Workspace
    from .flows.best_of import BestOf
    from .flows.branch import BranchFlow
    from .flows.escalate import Escalate
    from .flows.guard import Guard
    from .flows.limits import Throttle, Timeout
    from .flows.panel import Panel
    from .flows.parallel import BroadcastFlow, MapFlow
    from .flows.person import ask_verdict
    from .flows.race import Race
    from .flows.recovery import Fallback, Retry
    from .graph import (
        END,
        Graph,
        GraphConfigError,
        GraphError,
        GraphInputError,
        InfiniteLoopError,
        Node,
        node,
        route,
    )
    from .llm import (
        CompactIfFull,
        Context,
        Critic,
        HandoffFlow,
        InvalidOutputError,
        LLMAgent,
        Loop,
        MCPPrompt,
        MCPResource,
        MCPServerError,
        MCPTools,
        ModelError,
        Permission,
        State,
        Tool,
        ToolError,
        Writer,
        allow_only,
        approval_patterns,
        ask_first,
        compact_if_full,
        default_loop,
        loop,
        tool,
        waiting_for_user,
        wrap_up_loop,
    )
    from .observe import (
        Progress,
        Tracing,
        ask_terminal,
        draw,
        read_result,
        report,
        report_templates,
    )
else:
    __getattr__, __dir__ = _lazy_exports(
        globals(),
        **{
            "core.agents.ask": "ask",
            "core.agents.current": "CallInfo current_call",
            "core.agents.run": "Run",
            "core.agents.sleep": "sleep",
            "core.agents.supervisor": "supervise",
            "core.journal.answers": "RUN_AGAIN",
            "core.journal.store": "Store",
            "core.values.client": "Client ClientResult",
            "core.values.events": "CallFinished CallStarted CycleFinished Emitted Event "
            "PartialOutput QuestionAsked ReasoningDelta RequestFinished RequestStarted Retrying "
            "TextDelta ToolArgumentsDelta ToolCalled ToolReturned",
            "core.values.provenance": "Draft",
            "core.values.question": "Question",
            "core.workspace.settings": "Workspace",
            "flows.best_of": "BestOf",
            "flows.branch": "BranchFlow",
            "flows.escalate": "Escalate",
            "flows.guard": "Guard",
            "flows.limits": "Throttle Timeout",
            "flows.panel": "Panel",
            "flows.parallel": "BroadcastFlow MapFlow",
            "flows.person": "ask_verdict",
            "flows.race": "Race",
            "flows.recovery": "Fallback Retry",
        },
        graph="END Graph GraphConfigError GraphError GraphInputError InfiniteLoopError Node "
        "node route",
        llm="CompactIfFull Context Critic HandoffFlow InvalidOutputError LLMAgent Loop "
        "MCPPrompt MCPResource MCPServerError MCPTools "
        "ModelError Permission State Tool ToolError Writer "
        "allow_only approval_patterns ask_first compact_if_full default_loop loop tool "
        "waiting_for_user wrap_up_loop",
        observe="Progress Tracing ask_terminal draw read_result report report_templates",
    )


@_implements_display
def _display(value: Any) -> dict[str, str]:
    from .observe.notebook import forms_of

    return forms_of(value)


logging.getLogger("loopwright").addHandler(logging.NullHandler())

__all__ = [
    "END",
    "RUN_AGAIN",
    "Agent",
    "Allow",
    "AnswerError",
    "Arrow",
    "BaseAgent",
    "BestOf",
    "BranchFlow",
    "BroadcastFlow",
    "Budget",
    "BudgetExceeded",
    "Cache",
    "CacheMissError",
    "CallFinished",
    "CallInfo",
    "CallOptions",
    "CallStarted",
    "Check",
    "Citation",
    "Client",
    "ClientResult",
    "CompactIfFull",
    "ConfigError",
    "Context",
    "Critic",
    "CycleFinished",
    "CycleFlow",
    "CycleInfo",
    "CycleRecord",
    "Deny",
    "Draft",
    "Emitted",
    "Escalate",
    "Event",
    "Fallback",
    "File",
    "FileChanges",
    "Flow",
    "FlowContext",
    "Graph",
    "GraphConfigError",
    "GraphError",
    "GraphInputError",
    "Guard",
    "HandoffFlow",
    "Image",
    "InboxFullError",
    "InfiniteLoopError",
    "InvalidOutputError",
    "LLMAgent",
    "Loop",
    "LoopwrightError",
    "LoopwrightWarning",
    "MCPPrompt",
    "MCPResource",
    "MCPServerError",
    "MCPTools",
    "MapFlow",
    "Memory",
    "Message",
    "ModelError",
    "Node",
    "OutcomeUnknown",
    "OwnershipError",
    "Panel",
    "PartialOutput",
    "Paused",
    "Permission",
    "Progress",
    "Question",
    "QuestionAsked",
    "QuestionExpired",
    "Race",
    "ReasoningDelta",
    "ReplayError",
    "RequestFinished",
    "RequestStarted",
    "Result",
    "Retry",
    "Retrying",
    "Review",
    "Role",
    "Rounds",
    "Run",
    "RunAbortedError",
    "RunFinishedError",
    "SequentialFlow",
    "Shape",
    "State",
    "StepInfo",
    "Stopped",
    "StoppedByAbort",
    "StoppedByBudget",
    "StoppedByError",
    "StoppedByFinish",
    "StoppedByGuard",
    "StoppedByLimit",
    "StoppedByPermission",
    "StoppedBySignal",
    "StoppedByStall",
    "StoppedByUntil",
    "StoppedByVerdict",
    "Store",
    "StoreError",
    "TextDelta",
    "Throttle",
    "Timeout",
    "Tool",
    "ToolArgumentsDelta",
    "ToolCall",
    "ToolCalled",
    "ToolError",
    "ToolReturned",
    "Tracing",
    "Traits",
    "TranscriptEntry",
    "UnknownRunError",
    "Usage",
    "Verdict",
    "Workspace",
    "WorkspaceError",
    "Writer",
    "allow_only",
    "approval_patterns",
    "as_agent",
    "ask",
    "ask_first",
    "ask_terminal",
    "ask_verdict",
    "compact_if_full",
    "current_call",
    "current_cycle",
    "default_loop",
    "draw",
    "loop",
    "node",
    "partial_result",
    "read_result",
    "report",
    "report_templates",
    "route",
    "sleep",
    "supervise",
    "tool",
    "waiting_for_user",
    "wrap_up_loop",
]
