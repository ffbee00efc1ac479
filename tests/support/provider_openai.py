"""The fake provider's side of chat completions, in the dialect of each vendor that serves them."""

import json
import re
from dataclasses import dataclass
from itertools import pairwise

from tests.support.provider_anthropic import binds_thinking
from tests.support.provider_gemini import SKIP_SIGNATURE, signature
from tests.support.provider_rules import digest, event, need, need_closed_objects, only, subschemas

STREAM_TYPE = "text/event-stream"
DONE = "data: [DONE]\n\n"
ERROR = event({"error": {"message": "The server is overloaded.", "type": "server_error"}})

NOT_AT_THE_TOP = {"oneOf", "anyOf", "allOf", "enum", "not"}
_FINISH = {"length": "length", "filtered": "content_filter"}
# openai SDK, types/chat/chat_completion_*_message_param.py
_FIELDS = "role content name tool_calls tool_call_id refusal"


@dataclass(frozen=True)
class Dialect:
    """How one vendor departs from the common format."""

    fields: str | None = None  # all that a message may have; None where others are ignored
    reasoning: str | None = None  # where a reply carries its reasoning
    returned: str | None = None  # the field that must bring reasoning back with its tool call
    new_id: str = "call_{}"
    ids: str = r".+"
    formats: str = "text json_object json_schema"
    format_with_tools: bool = True
    alternates: bool = False
    always_usage: bool = False  # a stream has usage unasked, in the chunk that finishes it


# Of a tool call's id: "string too long. Expected a string with maximum length 40".
_OPENAI = Dialect(_FIELDS, ids=r".{1,40}")
DIALECTS = {
    # No vendor in particular: what a careful compatible server takes.
    None: Dialect(
        f"{_FIELDS} reasoning_content", "reasoning_content", "reasoning_content", ids=_OPENAI.ids
    ),
    "openai": _OPENAI,
    "azure": _OPENAI,
    # mistralai SDK, models/assistantmessage.py, and any other field is "extra_forbidden". The ids:
    # mistral_common, protocol/instruct/validator.py. Reasoning is a part of the content.
    "mistral": Dialect(
        "role content name tool_calls tool_call_id prefix",
        "parts",
        new_id="m{:08}",
        ids=r"[a-zA-Z0-9]{9}",
        always_usage=True,
    ),
    # groq SDK, types/chat/chat_completion_assistant_message_param.py, and
    # "json mode cannot be combined with tool/function calling".
    "groq": Dialect(
        "role content name tool_calls tool_call_id reasoning", "reasoning", format_with_tools=False
    ),
    # cerebras SDK, types/chat/completion_create_params.py, and
    # '"tools" is incompatible with "response_format"'.
    "cerebras": Dialect(
        "role content name tool_calls tool_call_id reasoning",
        "reasoning",
        format_with_tools=False,
        always_usage=True,
    ),
    "xai": Dialect(reasoning="reasoning_content"),
    # api-docs.deepseek.com/guides/thinking_mode; "This response_format type is unavailable now".
    "deepseek": Dialect(
        None,
        "reasoning_content",
        "reasoning_content",
        formats="text json_object",
        always_usage=True,
    ),
    # openrouter SDK, components/chatassistantmessage.py: reasoning_details go back as they came.
    "openrouter": Dialect(None, "reasoning", "reasoning_details", always_usage=True),
    # The compatible endpoints of providers that have a format of their own.
    "anthropic": Dialect(new_id="toolu_{}", ids=r"[a-zA-Z0-9_-]+"),
    "gemini": Dialect(),
    "ollama": Dialect(reasoning="reasoning"),
    # The chat templates of Gemma, Mistral and Llama 2: "Conversation roles must alternate". This
    # vLLM has no reasoning parser, so the tags stay in the text.
    "vllm": Dialect(reasoning="tags", new_id="chatcmpl-tool-{:032}", alternates=True),
    "llamacpp": Dialect(reasoning="reasoning_content", new_id="{:032}", alternates=True),
}


def new_id(asked, number):
    return DIALECTS[asked.vendor].new_id.format(number)


def check(asked):
    body, dialect = asked.body, DIALECTS[asked.vendor]
    need(body.get("messages"), "messages must not be empty")
    need(body.get("tools") != [], "tools must not be empty")
    need("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
    # openai SDK, types/chat/completion_create_params.py
    need(asked.stream or not body.get("stream_options"), "stream_options needs stream")
    for tool in body.get("tools", ()):  # types/shared_params/function_definition.py
        need(re.fullmatch(r"[\w-]{1,64}", tool["function"]["name"], re.A), "invalid tool name")
    _check_messages(asked, dialect)
    _check_format(asked, dialect)
    if vendor_rules := _VENDOR_RULES.get(asked.vendor):
        vendor_rules(asked)


def _check_messages(asked, dialect):
    # "An assistant message with 'tool_calls' must be followed by tool messages responding to each
    # 'tool_call_id'". Mistral's validator says the same.
    messages, owed = asked.body["messages"], set()
    for index, message in enumerate(messages):
        if dialect.fields:
            only(message, dialect.fields, "a message")
        if message["role"] == "tool":
            need(message.get("tool_call_id") in owed, "a tool message must answer a tool call")
            need(_plain(message.get("content")) is not None, "a tool message holds only text")
            owed.remove(message["tool_call_id"])
            continue
        need(not owed, f"tool calls without a result: {sorted(owed)}")
        calls = message.get("tool_calls") or ()
        need(message.get("content") is not None or calls, "a message needs content or tool calls")
        for call in calls:
            id = call.get("id") or ""
            need(re.fullmatch(dialect.ids, id), f"tool call id {id!r} must match {dialect.ids}")
            need(id not in owed, "tool call ids must be unique")
            owed.add(id)
            if dialect.returned and id in asked.thoughts:
                _check_returned(asked, dialect, index, asked.thoughts[id])
            need(_is_json(call["function"]["arguments"]), "arguments must be valid JSON")
    need(not owed, f"tool calls without a result: {sorted(owed)}")
    if dialect.alternates:
        roles = [message["role"] for message in messages]
        roles = roles[roles[0] == "system" :]
        repeated = any(a == b != "tool" for a, b in pairwise(roles))
        need(
            roles[0] == "user" and "system" not in roles and not repeated,
            "Conversation roles must alternate user/assistant/user/assistant/...",
        )


def _check_returned(asked, dialect, index, thought):
    returned = asked.body["messages"][index].get(dialect.returned)
    if returned or not binds_thinking(asked.model):  # a bound thought may have to be left out
        sent = _reasoning(dialect, thought, _signature(asked, index))[dialect.returned]
        need(returned == sent, f"{dialect.returned} must come back as it was, in its place")


def _signature(asked, length):
    """Sign a thought that follows `length` messages, as the Claude behind OpenRouter would."""
    before = [_plain(message.get("content")) for message in asked.body["messages"][:length]]
    return f"sig{digest(before)}" if binds_thinking(asked.model) else "signed"


def _plain(content):
    """Return content that is a text or a list of text parts, and otherwise `None`."""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else None


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _check_format(asked, dialect):
    body = asked.body
    format = body.get("response_format") or {"type": "text"}
    need(format["type"] in dialect.formats.split(), "This response_format type is unavailable now")
    if format["type"] != "text" and "tools" in body:
        need(dialect.format_with_tools, "json mode cannot be combined with tool/function calling")
    if format["type"] == "json_object":  # openai SDK, response_format_json_object.py
        need("json" in json.dumps(body["messages"]).lower(), "the prompt must ask for JSON")


def check_strict(format):
    """Check a `json_schema` format as OpenAI does: see its SDK's lib/_pydantic.py."""
    need(re.fullmatch(r"[\w-]{1,64}", format["name"], re.A), "invalid name for a schema")
    need(format["schema"].get("type") == "object", "the schema must be of type object")
    if format.get("strict"):
        need_closed_objects(format["schema"])
        for part in subschemas(format["schema"]):
            fields = set(part.get("properties", ()))
            need(fields == set(part.get("required", ())), "every property must be required")


def check_parameters(schema):
    """Check a tool's parameters as OpenAI does, in the words of its errors."""
    need(
        schema.get("type") == "object" and not schema.keys() & NOT_AT_THE_TOP,
        "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the "
        "top level",
    )
    for part in subschemas(schema):
        if part.get("type") == "array":
            need("items" in part, "array schema missing items")
            need(not isinstance(part["items"], list), "items is not of type 'object', 'boolean'")


def _openai_rules(asked):
    body = asked.body
    for tool in body.get("tools", ()):
        check_parameters(tool["function"].get("parameters", {"type": "object"}))
    if format := (body.get("response_format") or {}).get("json_schema"):
        check_strict(format)
    if re.match(r"o\d|gpt-[5-9]", asked.model):  # openai SDK, completion_create_params.py
        need("max_tokens" not in body, "Unsupported parameter: 'max_tokens'")
    # litellm, responses/bridge_check.py
    if re.match(r"gpt-(5\.[6-9]|[6-9])", asked.model) and "tools" in body:
        need(
            body.get("reasoning_effort") == "none",
            "Function tools with reasoning_effort are not supported in /v1/chat/completions",
        )


def _mistral_rules(asked):
    # mistralai SDK, models/chatcompletionrequest.py
    fields = """model messages temperature top_p max_tokens stream stop random_seed metadata
        response_format tools tool_choice presence_penalty frequency_penalty n prediction
        parallel_tool_calls reasoning_effort prompt_mode prompt_cache_key service_tier
        safe_prompt"""
    only(asked.body, fields, "the request")
    # mistral_common, protocol/instruct/validator.py
    need(asked.body["messages"][-1]["role"] in ("user", "tool"), "Expected last role User or Tool")


def _deepseek_rules(asked):
    for message in asked.body["messages"]:  # api-docs.deepseek.com/guides/thinking_mode
        need(
            not message.get("tool_calls") or isinstance(message.get("reasoning_content"), str),
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
        )


def _gemini_rules(asked):
    # ai.google.dev/gemini-api/docs/thought-signatures: the first call of each step since the last
    # user message needs its signature.
    for message in reversed(asked.body["messages"]):
        if message["role"] == "user":
            break
        for call in (message.get("tool_calls") or ())[:1]:
            given = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            need(
                given in (signature(call["function"]["name"]), *SKIP_SIGNATURE),
                "Function call is missing a thought_signature in functionCall parts.",
            )


_VENDOR_RULES = {
    "openai": _openai_rules,
    "azure": _openai_rules,
    "mistral": _mistral_rules,
    "deepseek": _deepseek_rules,
    "gemini": _gemini_rules,
}


def error(fault):
    kind = fault.code or ("server_error" if fault.status >= 500 else "invalid_request_error")
    return {"error": {"message": fault.message, "type": kind, "param": None, "code": fault.code}}


def _usage(asked, step):
    given, made, cached, written = step.tokens
    usage = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    if written:
        usage["prompt_tokens_details"]["cache_write_tokens"] = written
    if step.reasoning_tokens:
        usage["completion_tokens_details"] = {"reasoning_tokens": step.reasoning_tokens}
        if asked.vendor == "xai":  # counted apart: see litellm, llms/xai/chat/transformation.py
            usage["completion_tokens"] -= step.reasoning_tokens
    return usage | step.billing


def _finish(step, calls):
    return _FINISH.get(step.finish, "tool_calls" if calls else "stop")


def _head(asked, step, kind):
    head = {"id": "chatcmpl-1", "object": kind, "created": 1, "model": asked.model}
    return head | ({"service_tier": step.tier} if step.tier else {})


def _call(asked, index, id, name, arguments):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    if asked.vendor == "gemini" and index == 0:
        call["extra_content"] = {"google": {"thought_signature": signature(name)}}
    return call


def _reasoning(dialect, text, signed):
    """Return the fields of a message that carry `text`, which may be a piece of the reasoning."""
    if dialect.reasoning == "parts":
        return {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]}
    if dialect.reasoning in (None, "tags"):
        return {}
    fields = {dialect.reasoning: text}
    if dialect.returned == "reasoning_details":
        detail = {"type": "reasoning.text", "text": text, "format": "anthropic-claude-v1"}
        detail |= {"index": 0} | ({"signature": signed} if signed else {})
        fields["reasoning_details"] = [detail]
    return fields


def _text(dialect, step):
    tagged = step.thinking and dialect.reasoning == "tags"
    return f"<think>\n{step.thinking}\n</think>\n\n{step.text}" if tagged else step.text


def reply(asked, step, calls):
    dialect = DIALECTS[asked.vendor]
    message = {"role": "assistant", "content": None}
    message["refusal" if step.finish == "refusal" else "content"] = _text(dialect, step) or None
    if calls:
        message["tool_calls"] = [_call(asked, index, *call) for index, call in enumerate(calls)]
    if step.thinking:
        message |= _reasoning(
            dialect, step.thinking, _signature(asked, len(asked.body["messages"]))
        )
        if dialect.reasoning == "parts" and step.text:
            message["content"].append({"type": "text", "text": step.text})
    choice = {"index": 0, "message": message, "finish_reason": _finish(step, calls)}
    usage = {"usage": _usage(asked, step)} if step.usage else {}
    return _head(asked, step, "chat.completion") | {"choices": [choice]} | usage


def events(asked, step, calls):
    """Yield each server-sent event, after whether it is a piece of the reply."""
    dialect = DIALECTS[asked.vendor]

    def chunk(delta, finish=None, **more):
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
        return event(_head(asked, step, "chat.completion.chunk") | {"choices": choices} | more)

    if asked.vendor == "openrouter":
        yield False, ": OPENROUTER PROCESSING\n\n"
    yield False, chunk({"role": "assistant", "content": ""})
    thoughts = step.parts(step.thinking) if step.thinking else ()
    for number, part in enumerate(thoughts, 1):
        signed = number == len(thoughts) and _signature(asked, len(asked.body["messages"]))
        if delta := _reasoning(dialect, part, signed):
            yield False, chunk(delta)
    for word in step.words(_text(dialect, step)):
        yield True, chunk({"refusal" if step.finish == "refusal" else "content": word})
    for index, (id, name, arguments) in enumerate(calls):
        yield False, chunk({"tool_calls": [{"index": index} | _call(asked, index, id, name, "")]})
        for part in step.parts(arguments):
            yield True, chunk({"tool_calls": [{"index": index, "function": {"arguments": part}}]})
    usage = {"usage": _usage(asked, step)} if step.usage else {}
    if dialect.always_usage:
        yield False, chunk({}, _finish(step, calls), **usage)
    else:
        groq = {"x_groq": {"id": "req_1"} | usage} if asked.vendor == "groq" else {}
        yield False, chunk({}, _finish(step, calls), **groq)  # groq SDK, chat_completion_chunk.py
        if usage and (asked.body.get("stream_options") or {}).get("include_usage"):
            yield False, chunk({} if step.usage_with_choice else None, **usage)
    yield False, DONE
