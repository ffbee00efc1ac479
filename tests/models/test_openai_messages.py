"""Importing and exporting chat-completions messages."""

from importlib import import_module

import pytest
from pydantic import TypeAdapter

from loopwright import ConfigError, File, Image, LLMAgent, Memory, Message, ToolCall
from loopwright.models import messages_from_openai, messages_to_openai
from loopwright.testing import ScriptedModel

PICTURE, PDF = "data:image/png;base64,AAAA", "data:application/pdf;base64,JVBERi0="


def sdk_types():
    """Import them late, so that only the worker which runs these tests does."""
    return import_module("openai.types.chat")


def call(arguments, id="1"):
    return {"id": id, "type": "function", "function": {"name": "look", "arguments": arguments}}


CHAT = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Refund this"},
            {"type": "image_url", "image_url": {"url": PICTURE}},
            {"type": "file", "file": {"filename": "bill.pdf", "file_data": PDF}},
        ],
    },
    {"role": "assistant", "content": None, "tool_calls": [call('{"é": 7}'), call("{7", "2")]},
    {"role": "tool", "tool_call_id": "1", "content": "paid"},
    {"role": "tool", "tool_call_id": "2", "content": "Not JSON."},
    {"role": "assistant", "content": "Done."},
]


@pytest.mark.anyio
async def test_an_imported_chat_goes_on_and_exports_as_it_came():
    memory, model = Memory(), ScriptedModel(["Yes."])
    await memory.extend("desk", messages_from_openai(CHAT))
    await LLMAgent(name="desk", model=model).call("Sure?", memory=memory)
    notice, asked, reply, *_ = model.requests[0].messages
    assert notice == Message.notice("Be brief.")
    assert (asked.images, asked.files) == ((Image(PICTURE),), (File(PDF, "bill.pdf"),))
    assert reply.tool_calls == (ToolCall("look", {"é": 7}, "1"), ToolCall("look", {}, "2", "{7"))
    exported = messages_to_openai(memory["desk"])
    assert exported[:-2] == CHAT
    sdk = TypeAdapter(list[sdk_types().ChatCompletionMessageParam])
    for message in sdk.validate_python(exported):  # which checks the parts only as they are read
        assert all(map(bool, [*(message["content"] or ()), *message.get("tool_calls", ())]))


def test_the_sdks_objects_and_other_forms_are_read():
    refusal = sdk_types().ChatCompletionMessage(role="assistant", refusal="No.")
    asks = sdk_types().ChatCompletionMessage(role="assistant", tool_calls=[call("")])
    bare = {"type": "file", "file": {"file_data": "JVBERi0="}}
    parts = {"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]}
    assert messages_from_openai([refusal, asks, {"role": "user", "content": [bare]}, parts]) == [
        Message("assistant", "No."),
        Message("assistant", tool_calls=(ToolCall("look", {}, "1"),)),
        Message.user("", files=[File(PDF)]),
        Message.notice("a\n\nb"),
    ]


def test_a_tools_pictures_follow_all_the_results_of_its_turn():
    results = [Message("tool", "Seen", (Image(PICTURE),), call_id=n) for n in "123"]
    *tools, pictures, last = messages_to_openai([*results, Message("assistant", "Done.")])
    assert [each["tool_call_id"] for each in tools] == ["1", "2", "3"]
    assert (pictures["role"], len(pictures["content"]), last["content"]) == ("user", 3, "Done.")


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ("Hi", "is a str, not a dict"),
        ({"role": "user", "text": "Hi"}, "lacks the field 'content'"),
        ({"role": "human", "content": "Hi"}, "role 'human'"),
        ({"role": "user", "content": 7}, "neither a text nor a list"),
        ({"role": "tool", "content": "paid"}, "tool_call_id"),
        ({"role": "assistant", "function_call": {"name": "look"}}, "function_call"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "'input_audio' part"),
        ({"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}, "'file' part"),
    ],
)
def test_what_would_be_lost_is_refused_by_its_place(bad, complaint):
    with pytest.raises(ConfigError, match=f"Message 1 .*{complaint}"):
        messages_from_openai([CHAT[0], bad])


def test_the_wrong_container_names_the_fix():
    with pytest.raises(ConfigError, match="list of messages"):
        messages_from_openai({"messages": CHAT})
    with pytest.raises(ConfigError, match="not a Message"):
        messages_to_openai(CHAT)
