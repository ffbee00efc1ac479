"""What `check_flow` reads from a trial, and how it words that."""

from __future__ import annotations

import re
from typing import Any

from ..core.agents.flow import Flow
from ..core.kernel.call import Call
from ..core.values.result import Result
from ..core.values.span import Role
from ..core.values.stops import StoppedByGuard
from ..core.values.text import shorten, to_plain
from .trials import PATIENCE, FlowTrial, Step


def calls_of(trial: FlowTrial) -> list[Call]:
    """Return the calls of the stand-ins, and of all the flows above them."""
    return list({each: None for step in trial.steps for each in step.call.lineage()})


def lost_output(call: Call, went_well: bool) -> bool:
    """Say whether a flow gave None, which neither a part nor its annotation accounts for."""
    result = call.result
    if not isinstance(call.agent, Flow) or result.output is not None:
        return False
    if not call.done or call.span.interrupted or isinstance(result.stopped, StoppedByGuard):
        return False
    declared = str(type(call.agent).orchestrate.__annotations__.get("return", ""))
    outputs = [step.output for step in result.steps if not step.span.interrupted]
    has_work = bool(outputs) and all(output is not None for output in outputs)
    return has_work and (went_well or result.completed) and not re.search("None|Optional", declared)


def causes_of(error: BaseException | None) -> list[BaseException]:
    """Return an error and those that it was raised from. A group of errors stands for none."""
    found: list[BaseException] = []
    while error is not None and error not in found and not isinstance(error, BaseExceptionGroup):
        found.append(error)
        error = error.__cause__ or error.__context__
    return found


def recorded_steps(trial: FlowTrial) -> list[Step]:
    return [step for step in trial.steps if step.is_recorded]


def request_of(step: Step) -> tuple[str, str]:
    return step.call.agent.name, repr(step.call.message)


def root_of(step: Step) -> Result[Any]:
    *_, root = step.call.lineage()
    return root.result


def drafts_in(value: Any) -> list[str]:
    return re.findall(r"<draft \d+>", repr(value))


def made_by(step: Step) -> list[str]:
    return [] if step.call.parts else drafts_in(step.call.result.output)


def ending_of(result: Result[Any]) -> object:
    stopped = type(result.stopped)  # not its fields, which can hold an exception
    return to_plain(result.output), result.completed, stopped


def where(step: Step | None) -> str:
    return "a step" if step is None else repr(step.call.path)


def shown(value: Any) -> str:
    return shorten(repr(value), 300)


def outcome_of(trial: FlowTrial) -> str:
    if trial.is_stuck:
        return f"was still waiting after {PATIENCE // 60} simulated minutes"
    if trial.error is not None or trial.result is None:
        return f"raised {shown(trial.error)}"
    return f"returned {shown(trial.result.output)}"


def wrong_files(trial: FlowTrial, author: Step, left: set[str]) -> str:
    """Say how the files that are `left` differ from those of this step's draft, if they do."""
    if any(call.span.role is Role.JUDGE for call in author.call.lineage()):
        return ""
    seen = f"the flow returned the draft of {where(author)}"
    if author.own_file not in left:
        return f"{seen}, without its files"
    for step in trial.steps:
        if step.call.agent is author.call.agent and step.own_file in left - author.files:
            return f"{seen}, with the files of {where(step)}"
    return ""
