"""OpenTelemetry spans, as an `on_event` listener."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from ..core.kernel.call import CURRENT
from ..core.values.errors import ConfigError, Paused
from ..core.values.events import (
    CallFinished,
    CallStarted,
    CycleFinished,
    Event,
    QuestionAsked,
    RequestFinished,
    RequestStarted,
    Retrying,
    ToolReturned,
)
from ..core.values.text import to_text
from ..core.values.traits import Shape
from ..core.values.usage import Usage
from .span_contents import call_input, call_output, encodable, reply_contents, request_contents
from .tracker import is_pausing

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

# litellm's prefixes, as the conventions spell them. Any other may be part of the model's own name.
_SPELLED_ALIKE = ("anthropic", "cohere", "deepseek", "groq", "openai", "perplexity")
_GATEWAYS = (
    "cerebras",
    "fireworks_ai",
    "hosted_vllm",
    "ollama",
    "ollama_chat",
    "openrouter",
    "together_ai",
)
_PROVIDERS = {
    **{name: name for name in _SPELLED_ALIKE + _GATEWAYS},
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex_ai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}
_FINISH_REASONS: dict[str | None, str] = {"filtered": "content_filter"}


class _TracedCall:
    """The spans of one call in progress."""

    def __init__(self, span: Span, shape: Shape, run: set[int], ids: dict[str, str]) -> None:
        self.span = span
        self.ids = ids  # of its stored run and its conversation, which every span beneath repeats
        self.run = run  # the ids of all its run's calls in progress
        self.is_root = not run
        self.shape = shape
        self.token: Any = None  # set while its span is the current one
        self.requests: list[tuple[str, Span]] = []


class Tracing:
    """Records a run as OpenTelemetry spans: `await flow.call(message, on_event=Tracing())`.

    They follow the GenAI semantic conventions, nest under the caller's current span, and end
    with their calls, cancelled ones too. Prompts, messages, tools, outputs and error texts are
    left out unless `contents=True`. `provider` is the global tracer provider by default. Raises
    `ConfigError` without the `otel` extra.
    """

    wants_text = False

    def __init__(self, provider: TracerProvider | None = None, *, contents: bool = False) -> None:
        try:
            from opentelemetry import context, trace
        except ImportError:
            raise ConfigError(
                "Tracing needs OpenTelemetry. Install loopwright with its extra: loopwright[otel]."
            ) from None
        self._context = context
        self._trace = trace
        self._tracer = trace.get_tracer("loopwright", tracer_provider=provider)
        self._contents = contents
        self._calls: dict[int | None, _TracedCall] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, CallStarted):
            self._start(event)
        elif (call := self._calls.get(event.call_id)) is not None:
            match event:
                case CallFinished():
                    self._finish(self._calls.pop(event.call_id), event)
                case RequestStarted():
                    call.requests.append((event.model, self._request(call, event)))
                case RequestFinished():
                    self._finish_request(call, event)
                case ToolReturned(is_error=True):
                    self._fail(call.span, "tool_error", event.text)
                case _:
                    self._note(call, event)

    def _start(self, event: CallStarted) -> None:
        attributes: dict[str, Any] = {"loopwright.path": event.path, "loopwright.kind": event.kind}
        operation = _operation(event.shape)
        parent = self._calls.get(event.parent_id)
        ids = (parent.ids if parent else {}) | _ids(event)
        attributes |= ids
        if operation == "execute_tool":
            attributes |= {"gen_ai.tool.name": event.name, "gen_ai.tool.type": "function"}
            attributes["gen_ai.tool.call.id"] = event.message.id
        elif operation:
            attributes["gen_ai.agent.name"] = event.name
        if operation == "invoke_workflow":
            attributes["gen_ai.workflow.name"] = event.name
        if operation:
            attributes["gen_ai.operation.name"] = operation
        if self._contents:
            attributes |= call_input(event.shape, event.message)
        # Behind an async listener this runs in another task, whose context is not the call's.
        inside = (current := CURRENT.get()) is not None and current.id == event.call_id
        span = self._tracer.start_span(
            f"{operation} {event.name}".lstrip(),
            self._trace.set_span_in_context(parent.span) if parent and not inside else None,
            attributes=attributes,
        )
        call = self._calls[event.call_id] = _TracedCall(
            span, event.shape, parent.run if parent else set(), ids
        )
        call.run.add(event.call_id)
        if inside:  # so that the step's own spans nest under it
            call.token = self._context.attach(self._trace.set_span_in_context(span))

    def _finish(self, call: _TracedCall, event: CallFinished) -> None:
        span = call.span
        result = event.result
        span.set_attributes(_cost(event.usage) | {"loopwright.replayed": event.replayed})
        if result is not None:
            span.set_attribute("loopwright.completed", result.completed)
            if result.stopped is not None:
                span.set_attribute("loopwright.stopped", type(result.stopped).__name__)
            if self._contents:
                span.set_attributes(call_output(call.shape, result.output))
        elif event.error is None or isinstance(event.error, Paused):
            how = "paused" if event.error or is_pausing() else "cancelled"
            span.set_attribute(f"loopwright.{how}", True)
        else:
            self._fail(span, type(event.error).__qualname__, to_text(event.error))
        if call.token is not None:
            self._context.detach(call.token)
        span.end()
        call.run.discard(event.call_id)
        for call_id in call.run if call.is_root else ():  # in background tasks, and heard no more
            left = self._calls.pop(call_id)
            for each in (*(request for _, request in left.requests), left.span):
                each.end()

    def _request(self, call: _TracedCall, event: RequestStarted) -> Span:
        provider, name = _provider(event)
        attributes: dict[str, Any] = {
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": name,
        }
        if call.shape is Shape.MODEL:
            call.span.set_attributes(attributes)
        attributes["gen_ai.operation.name"] = "chat"
        attributes |= {f"gen_ai.request.{key}": value for key, value in event.sampling.items()}
        attributes |= call.ids
        if event.server is not None:
            attributes["server.address"], attributes["server.port"] = event.server
        if self._contents and event.request is not None:
            attributes |= request_contents(event.request)
        parent = self._trace.set_span_in_context(call.span)
        kind = self._trace.SpanKind.CLIENT
        return self._tracer.start_span(f"chat {name}", parent, kind, attributes)

    def _finish_request(self, call: _TracedCall, event: RequestFinished) -> None:
        request = next(each for each in call.requests if each[0] == event.model)
        call.requests.remove(request)
        span = request[1]
        usage = event.usage
        # Tokens, and the cost that backends add up, stand on requests only,
        # so that a sum over a trace counts each once.
        span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
        span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
        finish = _FINISH_REASONS.get(event.finish, event.finish)
        reported: dict[str, Any] = {
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            "gen_ai.response.id": encodable(event.response_id or ""),
            "gen_ai.response.model": encodable(event.response_model or ""),
            "gen_ai.response.finish_reasons": finish and [finish],
        }
        span.set_attributes({key: value for key, value in reported.items() if value} | _cost(usage))
        if usage.cost is not None:  # or else a backend would guess it from its own price list
            span.set_attribute("gen_ai.usage.cost", usage.cost)
            span.set_attribute(
                "langfuse.observation.cost_details", json.dumps({"total": usage.cost})
            )
        if self._contents and event.reply is not None:
            span.set_attributes(reply_contents(event.reply, finish))
        if event.error is not None:
            self._fail(span, type(event.error).__qualname__, to_text(event.error))
        span.end()

    def _note(self, call: _TracedCall, event: Event) -> None:
        details: dict[str, Any]
        match event:
            case CycleFinished():
                details = {"number": event.number, "score": event.score}
            case Retrying():
                failure = type(event.error).__qualname__
                details = {"attempt": event.attempt, "wait": event.wait, "error.type": failure}
            case QuestionAsked():
                details = {"id": event.question.id}
            case _:
                return
        known = {name: value for name, value in details.items() if value is not None}
        call.span.add_event(f"loopwright.{event.type}", known)

    def _fail(self, span: Span, kind: str, text: str) -> None:
        span.set_attribute("error.type", kind)
        shown = encodable(text) if self._contents else None  # it may quote a message
        span.set_status(self._trace.StatusCode.ERROR, shown)


def _provider(event: RequestStarted) -> tuple[str, str]:
    """Return the provider, and its own name for the model."""
    prefix, _, name = event.model.partition("/")
    # In "openai/gpt-oss-120b" on Groq, the prefix is the model's maker and a part of its name.
    is_maker = prefix in _SPELLED_ALIKE and event.provider not in (None, prefix)
    if name and prefix in _PROVIDERS and not is_maker:
        return _PROVIDERS[prefix], name
    provider = event.provider or "unknown"
    return _PROVIDERS.get(provider, provider), event.model


def _operation(shape: Shape) -> str:
    if shape in (Shape.FUNCTION, Shape.QUESTION):
        return ""
    return {Shape.MODEL: "invoke_agent", Shape.TOOL: "execute_tool"}.get(shape, "invoke_workflow")


def _ids(event: CallStarted) -> dict[str, str]:
    ids = {"loopwright.run_id": event.run_id, "gen_ai.conversation.id": event.memory_id}
    return {name: encodable(value) for name, value in ids.items() if value is not None}


def _cost(usage: Usage) -> dict[str, Any]:
    cost = {"loopwright.cost_usd": usage.cost} if usage.cost else {}
    return cost | ({"loopwright.estimated": True} if usage.estimated else {})
