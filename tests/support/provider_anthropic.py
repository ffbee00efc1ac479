"""The fake provider's side of Anthropic's messages."""

import json
import re
import zlib

from tests.support.provider_openai import halves, words


def _event(type, **fields):
    return f"event: {type}\ndata: {json.dumps({'type': type} | fields)}\n\n"


DONE = _event("message_stop")
ERROR = _event("error", error={"type": "overloaded_error", "message": "Overloaded"})

_FINISH = {"length": "max_tokens", "filtered": "refusal", "refusal": "refusal"}
_ERRORS = {401: "authentication_error", 429: "rate_limit_error", 529: "overloaded_error"}


def signed(thinking):
    """The blocks in which a thought is sent, and must come back."""
    signature = f"sig{zlib.crc32(thinking.encode())}"
    return [
        {"type": "thinking", "thinking": thinking, "signature": signature},
        {"type": "redacted_thinking", "data": f"secret-{signature}"},
    ]


def problem(body, thoughts):
    """Say why the conversation is invalid, if it is."""
    messages = body.get("messages")
    if not messages or messages[-1]["role"] != "user":
        return "the conversation must end with a user message"
    owed, seen = set(), set()
    markers = sum("cache_control" in block for block in body.get("system", ()))
    for message in messages:
        blocks = message["content"]
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        if not blocks or any(b["type"] == "text" and not b["text"].strip() for b in blocks):
            return "messages and text blocks must not be empty"
        results = [block.get("tool_use_id") for block in blocks if block["type"] == "tool_result"]
        first = {block.get("tool_use_id") for block in blocks[: len(results)]}
        if sorted(results) != sorted(owed) or first != owed:
            return "each tool_use needs one tool_result, at the start of the next message"
        markers += sum("cache_control" in block for block in blocks)
        owed = set()
        for block in blocks:
            if block["type"] == "thinking" and block != signed(block["thinking"])[0]:
                return "invalid signature in a thinking block"
            if block["type"] != "tool_use":
                continue
            id = block["id"]
            if id in seen or not re.fullmatch(r"[\w-]+", id) or type(block["input"]) is not dict:
                return "a tool_use needs a unique id, and an object as its input"
            if id in thoughts and "thinking" in body and blocks[:2] != signed(thoughts[id]):
                return "thinking blocks must be passed back unchanged, before their tool_use"
            seen.add(id)
            owed.add(id)
    return "at most 4 blocks may have cache_control" if markers > 4 else None


def error(fault):
    kind = _ERRORS.get(fault.status, "invalid_request_error" if fault.status < 500 else "api_error")
    if fault.code == "insufficient_quota":
        return error(type(fault)(400, "Your credit balance is too low to access the API."))
    return {"type": "error", "error": {"type": kind, "message": fault.message}}


def _usage(step):
    given, made, cached, written, *_ = (*(step.usage or (0, 0)), 0, 0)
    return {
        "input_tokens": given - cached - written,
        "output_tokens": made,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": written,
    }


def _finish(step, calls):
    return _FINISH.get(step.finish, "tool_use" if calls else "end_turn")


def _message(body, **fields):
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
    return head | {"stop_sequence": None} | fields


def _input(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {}  # only a stream can carry broken JSON in this shape


def reply(body, step, calls):
    content = signed(step.thinking) if step.thinking else []
    if step.text:
        content.append({"type": "text", "text": step.text})
    for id, name, arguments in calls:
        content.append({"type": "tool_use", "id": id, "name": name, "input": _input(arguments)})
    return _message(body, content=content, stop_reason=_finish(step, calls), usage=_usage(step))


def events(body, step, calls):
    """Yield each server-sent event, after whether it is a piece of the reply."""
    blocks = []
    if step.thinking:
        thought, redacted = signed(step.thinking)
        deltas = [{"type": "thinking_delta", "thinking": part} for part in halves(step.thinking)]
        deltas.append({"type": "signature_delta", "signature": thought["signature"]})
        blocks += [({"type": "thinking", "thinking": ""}, deltas), (redacted, [])]
    if step.text:
        deltas = [{"type": "text_delta", "text": word} for word in words(step.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for id, name, arguments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in halves(arguments)]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))

    usage = _usage(step)
    start = _message(body, content=[], stop_reason=None, usage=usage | {"output_tokens": 1})
    yield False, _event("message_start", message=start)
    for index, (block, deltas) in enumerate(blocks):
        yield False, _event("content_block_start", index=index, content_block=block)
        for delta in deltas:
            is_piece = block["type"] != "thinking"
            yield is_piece, _event("content_block_delta", index=index, delta=delta)
        yield False, _event("content_block_stop", index=index)
    end = {"stop_reason": _finish(step, calls), "stop_sequence": None}
    yield False, _event("message_delta", delta=end, usage={"output_tokens": usage["output_tokens"]})
    yield False, DONE
