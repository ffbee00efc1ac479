"""What arrives from a model: its pieces, and a reply that does not stop."""

import anyio
import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    File,
    LLMAgent,
    Message,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    partial_result,
)
from loopwright.models import ModelBase, Reply, TruncatedReplyError, UnavailableError
from loopwright.testing import ScriptedModel
from tests.support.provider import Say

pytestmark = pytest.mark.anyio

CAPPED = {"max_tokens": 100}
BOUND = 16 * 100 + 10_000


class Streams(ModelBase):
    def __init__(self, write, **options):
        super().__init__("streams", attempts=1, price=(0, 1), **options)
        self.write = write

    async def complete(self, request):
        return Reply(await self.write(request))


def pieces(events):
    kinds = ReasoningDelta | TextDelta | ToolArgumentsDelta
    return [(type(event), event.text) for event in events if isinstance(event, kinds)]


@pytest.mark.steady_clock
async def test_each_kind_of_piece_is_published_and_restarts_the_timeout():
    deadlines = []

    async def write(request):
        for piece in (
            lambda: request.on_reasoning("Hm."),
            lambda: request.on_arguments("c1", "add", "{"),
            lambda: request.on_text("Hi"),
        ):
            await anyio.sleep(0.03)  # more than the step by which a deadline moves
            await piece()
            deadlines.append(anyio.current_effective_deadline())
        return Message("assistant", "Hi", reasoning="Hm.")

    events = []
    await LLMAgent(model=Streams(write, timeout=2)).call("Hello", on_event=events.append)
    assert pieces(events) == [(ReasoningDelta, "Hm."), (ToolArgumentsDelta, "{"), (TextDelta, "Hi")]
    assert deadlines[0] < deadlines[1] < deadlines[2]


async def test_what_did_not_stream_is_published_whole():
    async def write(request):
        await request.on_reasoning("Hm.")
        return Message("assistant", "Hi there", reasoning="Hm.")

    for model in Streams(write), ScriptedModel([Message("assistant", "Hi there", reasoning="Hm.")]):
        events = []
        await LLMAgent(model=model).call("Hello", on_event=events.append)
        assert pieces(events) == [(ReasoningDelta, "Hm."), (TextDelta, "Hi there")]


async def test_reasoning_that_breaks_off_is_paid_for():
    async def write(request):
        await request.on_reasoning("Hmm " * 500)
        raise UnavailableError("Gone.")

    with pytest.raises(UnavailableError) as caught:
        await LLMAgent(model=Streams(write)).call("Hello", on_event=lambda event: None)
    assert partial_result(caught.value).usage.output_tokens == 504


@pytest.mark.parametrize(
    ("kind", "bound"), [("text", BOUND), ("arguments", BOUND), ("reasoning", BOUND + 1_000_000)]
)
async def test_an_endless_stream_is_cut_at_the_bound_and_counted(kind, bound):
    async def write(request):
        on_piece = getattr(request, f"on_{kind}")
        while True:
            await on_piece(*(("c1", "add") if kind == "arguments" else ()), "word" * 400)

    events = []
    agent = LLMAgent(model=Streams(write), settings=CAPPED)
    with pytest.raises(TruncatedReplyError, match="far past its limit of 100 tokens") as caught:
        await agent.call("Hello", on_event=events.append)
    assert bound - 1_600 < sum(len(text) for _, text in pieces(events)) <= bound
    usage = partial_result(caught.value).usage
    assert usage.estimated and bound / 4 < usage.output_tokens < bound / 4 + 500
    assert usage.cost == pytest.approx(usage.output_tokens / 1e6)


async def test_a_server_that_ignores_the_limit_is_cut_off_whole_or_streamed(
    fake, adapter, listener
):
    text = "".join(f"{number:04}" * 250 + " " for number in range(40))
    fake.script = [Say(text, usage=None, after=30 if listener else None)]
    with pytest.raises(TruncatedReplyError) as caught:
        await LLMAgent(model=fake.model(adapter), settings=CAPPED).call("Hi", on_event=listener)
    assert caught.value.reply.text == text[:BOUND]
    assert partial_result(caught.value).usage.output_tokens > BOUND / 4
    await fake.until(lambda: fake.hung_up == bool(listener))


async def test_a_reply_at_the_bound_is_whole(listener):
    agent = LLMAgent(model=ScriptedModel([Message("assistant", "a" * BOUND)]), settings=CAPPED)
    assert len((await agent.call("Hi", on_event=listener)).output) == BOUND


async def test_streamed_text_that_was_not_the_answer_is_taken_back():
    async def write(request):
        await request.on_text("Let me think.")
        await request.on_text("Hi")
        return Message("assistant", "Hi", reasoning="Let me think.")

    events = []
    await LLMAgent(model=Streams(write)).call("Hello", on_event=events.append)
    [at] = [index for index, event in enumerate(events) if event.type == "retrying"]
    assert pieces(events[at:]) == [(ReasoningDelta, "Let me think."), (TextDelta, "Hi")]


async def test_a_budget_reserves_for_a_text_file():
    agent = LLMAgent(model=ScriptedModel(["Read."]), settings=CAPPED)
    message = Message.user("Read it.", files=[File.from_bytes(b"word " * 4_000)])
    with pytest.raises(BudgetExceeded):
        await agent.call(message, budget=Budget(tokens=15_000))
    assert (await agent.call(message, budget=Budget(tokens=30_000))).output == "Read."
