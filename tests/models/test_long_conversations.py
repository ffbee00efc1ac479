"""A request measures only what is new in its conversation, and finds what measuring all would."""

import json

import anyio
import pytest

from loopwright import BestOf, Budget, Cache, LLMAgent, Memory, Message, ToolCall
from loopwright.core.values.snapshot import fingerprint
from loopwright.models import ModelBase, Reply, caching, ceiling, estimate
from tests.support.one_loop import one_loop

pytestmark = pytest.mark.anyio


class Counter(ModelBase):
    """Calls a tool for each message, and then answers. It reports no usage."""

    def __init__(self):
        super().__init__("counter", context_window=10**6)
        self.requests = []

    async def complete(self, request):
        self.requests.append(request)
        size = len(request.messages)
        if request.messages[-1].role == "tool":
            return Reply(Message("assistant", f"réponse {size}"))
        return Reply(
            Message("assistant", tool_calls=(ToolCall("double", {"n": size}, f"c{size}"),))
        )


async def double(n: int) -> int:
    return 2 * n


def chatting():
    model = Counter()
    return LLMAgent(name="chat", model=model, tools=[double]), model, Memory()


@pytest.mark.parametrize(
    ("module", "measure"),
    [(estimate, "_message_size"), (ceiling, "_message_size"), (caching, "message_to_json")],
)
@pytest.mark.parametrize("is_contest", [False, True])
@one_loop
async def test_a_late_turn_measures_no_more_than_an_early_one(
    module, measure, is_contest, monkeypatch, tmp_path
):
    measured, real, counts = [], getattr(module, measure), []
    monkeypatch.setattr(module, measure, lambda each: measured.append(each) or real(each))
    agent, _, memory = chatting()
    if is_contest:
        agent = BestOf(agent, 3, judge=len)
    for _ in range(20):
        measured.clear()
        await agent.call("go", memory=memory, cache=Cache(tmp_path), budget=Budget(tokens=10**7))
        counts.append(len(measured))
    assert 0 < counts[-1] <= counts[8]


async def test_the_running_totals_are_those_of_the_whole():
    agent, model, memory = chatting()
    for _ in range(4):
        result = await agent.call("gö", memory=memory, budget=Budget(tokens=10**7))
    whole = [type(each)(list(each.messages), tools=each.tools) for each in model.requests]
    assert result.usage.input_tokens == sum(map(estimate.request_tokens, whole[-2:]))
    for kept, anew in zip(model.requests, whole, strict=True):
        assert estimate.request_tokens(kept) == estimate.request_tokens(anew)
        most = await ceiling.most_input_tokens(model, anew)
        assert await ceiling.most_input_tokens(model, kept) == most


async def test_a_long_chat_has_the_cache_keys_that_release_0_2_gave_it(tmp_path):
    agent, _, memory = chatting()
    for _ in range(8):
        await agent.call("go", memory=memory, cache=Cache(tmp_path))
    shown = {path.stem: json.loads(path.read_bytes())["request"] for path in tmp_path.iterdir()}
    assert fingerprint(sorted(shown)) == "2ae7acfa740e6a3720f4708ff4b5e62d"
    assert fingerprint(shown) == "8fc9784f39f681e758d95096e1e03197"


async def test_a_change_early_in_a_chat_is_a_new_request(tmp_path):
    agent, model, memory = chatting()
    for _ in range(8):
        await agent.call("go", memory=memory, cache=Cache(tmp_path))
    _, *rest = memory["chat"][:-4]
    memory.clear()
    await memory.extend("chat", [Message.user("no"), *rest])
    await agent.call("go", memory=memory, cache=Cache(tmp_path))
    assert len(model.requests) == 18


async def test_branches_of_one_chat_do_not_take_each_others_totals():
    agent, model, memory = chatting()
    first_has_ended, is_first = anyio.Event(), iter([True, False])

    async def talk(_):
        if next(is_first):
            await agent.call("go")
            first_has_ended.set()
            return 1
        await first_has_ended.wait()
        await agent.call("word " * 100)
        return 0

    await BestOf(talk, 2, judge=float).call("", memory=memory)
    await agent.call("go", memory=memory)
    assert [each.text for each in memory["chat"] if each.role == "user"] == ["go", "go"]
    kept = [request.messages for request in model.requests]
    found = [estimate.conversation_tokens(messages) for messages in kept[::-1]]
    assert found == [estimate.conversation_tokens(list(messages)) for messages in kept[::-1]]
