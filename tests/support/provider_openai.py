"""The fake provider's side of OpenAI's chat completions."""

import json
import re

DONE = "data: [DONE]\n\n"
ERROR = 'data: {"error": {"message": "The server is overloaded.", "type": "server_error"}}\n\n'

_FINISH = {"length": "length", "filtered": "content_filter"}
_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "refusal", "reasoning_content"}


def problem(body, thoughts):
    """Say why the conversation is invalid, if it is."""
    if not body.get("messages"):
        return "messages must not be empty"
    if body.get("tools") == [] or ("tool_choice" in body and "tools" not in body):
        return "tools must not be empty, and tool_choice needs them"
    owed = set()
    for message in body["messages"]:
        if unknown := set(message) - _FIELDS:
            return f"unknown fields in a message: {sorted(unknown)}"
        if message["role"] == "tool":
            if message.get("tool_call_id") not in owed:
                return "a tool message must answer a preceding tool call"
            if not isinstance(message.get("content"), str):
                return "a tool message holds only text"
            owed.remove(message["tool_call_id"])
            continue
        if owed:
            break
        if message.get("content") is None and not message.get("tool_calls"):
            return "a message needs content or tool calls"
        for call in message.get("tool_calls") or ():
            if not call.get("id") or call["id"] in owed or len(call["id"]) > 40:
                return "tool call ids must be unique, and of 1 to 40 characters"
            owed.add(call["id"])
            if call["id"] in thoughts and message.get("reasoning_content") != thoughts[call["id"]]:
                return "reasoning_content must be passed back with its tool call"
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                return "a tool call's arguments must be valid JSON"
    return f"tool calls without a result: {sorted(owed)}" if owed else None


def error(fault):
    kind = fault.code or ("server_error" if fault.status >= 500 else "invalid_request_error")
    return {"error": {"message": fault.message, "type": kind, "param": None, "code": fault.code}}


def _usage(step):
    given, made, cached, *_ = (*step.usage, 0)
    return {
        "prompt_tokens": given,
        "completion_tokens": made,
        "total_tokens": given + made,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _finish(step, calls):
    return _FINISH.get(step.finish, "tool_calls" if calls else "stop")


def _head(body, kind):
    return {"id": "chatcmpl-1", "object": kind, "created": 1, "model": body["model"]}


def _call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def reply(body, step, calls):
    message = {"role": "assistant", "content": None}
    message["refusal" if step.finish == "refusal" else "content"] = step.text or None
    if calls:
        message["tool_calls"] = [_call(*call) for call in calls]
    if step.thinking:
        message["reasoning_content"] = step.thinking
    choice = {"index": 0, "message": message, "finish_reason": _finish(step, calls)}
    usage = {"usage": _usage(step)} if step.usage else {}
    return _head(body, "chat.completion") | {"choices": [choice]} | usage


def words(text):
    return re.findall(r"\s*\S+|\s+", text)


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def events(body, step, calls):
    """Yield each server-sent event, after whether it is a piece of the reply."""

    def event(delta, finish=None, **more):
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
        chunk = _head(body, "chat.completion.chunk") | {"choices": choices} | more
        return f"data: {json.dumps(chunk)}\n\n"

    yield False, event({"role": "assistant", "content": ""})
    for part in halves(step.thinking) if step.thinking else ():
        yield False, event({"reasoning_content": part})
    for word in words(step.text):
        yield True, event({"refusal" if step.finish == "refusal" else "content": word})
    for index, (id, name, arguments) in enumerate(calls):
        yield False, event({"tool_calls": [{"index": index} | _call(id, name, "")]})
        for part in halves(arguments):
            yield True, event({"tool_calls": [{"index": index, "function": {"arguments": part}}]})
    yield False, event({}, _finish(step, calls))
    if step.usage and body.get("stream_options", {}).get("include_usage"):
        yield False, event({} if step.usage_with_choice else None, usage=_usage(step))
    yield False, DONE
