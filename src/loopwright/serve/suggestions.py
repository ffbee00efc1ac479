"""CopilotKit's requests for what the user might say next, which must not run the flow."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

from ag_ui import core as ui

from loopwright import LLMAgent

from .inputs import ChatRequest, words_of
from .service import Service, failure
from .sse import EventStream

_PROMPT = "Suggest what the user of this chat could say next. Its last message says what is wanted."
_MOST_CHAT = 20_000  # characters, from its end


@dataclass
class Suggestion:
    title: str
    message: str


@dataclass
class Suggestions:
    suggestions: list[Suggestion]


def suggester(model: Any) -> LLMAgent[Suggestions]:
    """It has no tool and no prompt of the flow's, since the client writes all that it is sent."""
    return LLMAgent(name="suggest", model=model, system_prompt=_PROMPT, output_type=Suggestions)


async def suggest(
    agent: LLMAgent[Suggestions] | None,
    service: Service,
    user: str,
    asked: ChatRequest,
    stream: EventStream,
) -> None:
    ids: dict[str, Any] = {"thread_id": asked.thread_id, "run_id": asked.run_id}
    stream.put([ui.RunStartedEvent(**ids, protocol_version=ui.PROTOCOL_VERSION)])
    if agent is not None:
        said = [each for each in asked.messages if each.role in ("user", "assistant")]
        chat = "\n".join(f"{each.role}: {words_of(each)}" for each in said)[-_MOST_CHAT:]
        try:
            client = asked.client and replace(asked.client, tools=())
            result = await agent.call(chat, **await service.call_options(user, {}, client))
        except Exception as error:
            problem = failure(error)
            stream.put([ui.RunErrorEvent(message=str(problem), code=problem.code)])
            return
        call: dict[str, Any] = {"tool_call_id": os.urandom(8).hex()}
        stream.put(
            [
                ui.ToolCallStartEvent(**call, tool_call_name="copilotkitSuggest"),
                ui.ToolCallArgsEvent(**call, delta=json.dumps(asdict(result.output))),
                ui.ToolCallEndEvent(**call),
            ]
        )
    stream.put([ui.RunFinishedEvent(**ids, outcome=ui.RunFinishedSuccessOutcome())])
