"""Agent loops that stop when they should, keep their work and say why they stopped."""

import logging
from importlib import import_module
from typing import Any

from .core.agent import Agent, BaseAgent
from .core.budget import Budget
from .core.current import CallInfo, current_call
from .core.errors import (
    AnswerError,
    BudgetExceeded,
    ConfigError,
    LoopwrightError,
    OutcomeUnknown,
    OwnershipError,
    Paused,
    ReplayError,
    RunAbortedError,
    StoreError,
    UnknownRunError,
)
from .core.events import (
    CallFinished,
    CallStarted,
    CycleFinished,
    Emitted,
    Event,
    QuestionAsked,
    RequestFinished,
    RequestStarted,
    Retrying,
    TextDelta,
    ToolCalled,
    ToolReturned,
)
from .core.failure import partial_result
from .core.functions import as_agent
from .core.hooks import Step
from .core.journal.answers import RUN_AGAIN
from .core.memory import Memory
from .core.messages import Image, Message, ToolCall
from .core.options import CallOptions
from .core.question import Question, ask
from .core.result import Result
from .core.run import Run
from .core.stops import (
    Stopped,
    StoppedByAbort,
    StoppedByBudget,
    StoppedByFinish,
    StoppedByLimit,
    StoppedByPermission,
    StoppedBySignal,
    StoppedByStall,
    StoppedByUntil,
    StoppedByVerdict,
)
from .core.store import Store
from .core.usage import Usage
from .core.verdict import Verdict
from .flows.branch import BranchFlow
from .flows.cycle import CycleFlow
from .flows.limits import Throttle, Timeout
from .flows.parallel import BroadcastFlow, MapFlow
from .flows.progress import CycleInfo, current_cycle
from .flows.recovery import Fallback, Retry
from .flows.sequential import SequentialFlow

logging.getLogger("loopwright").addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if not name.startswith("_"):
        for package in ("graph", "llm", "models", "observe"):
            module = import_module(f"{__name__}.{package}")
            if name in getattr(module, "__all__", ()):
                return getattr(module, name)
    raise AttributeError(name)
