"""Waits between attempts, and a model's own limits, on a clock that skips ahead."""

from itertools import pairwise

import anyio
import pytest
import trio.testing

from loopwright import ConfigError, LLMAgent, MapFlow, Message, Usage
from loopwright.models import (
    LiteLLMModel,
    ModelBase,
    OpenAIModel,
    RateLimitError,
    Reply,
    UnavailableError,
)
from loopwright.testing import ScriptedModel, ScriptedReply
from tests.support.provider import Say


def on_fake_clock(work, *args):
    return trio.run(work, *args, clock=trio.testing.MockClock(autojump_threshold=0))


class Timed(ModelBase):
    """Notes when each request arrives, and raises its errors before it answers."""

    def __init__(self, *errors, **options):
        super().__init__("timed", **options)
        self.errors, self.times = list(errors), []

    async def complete(self, request):
        self.times.append(anyio.current_time())
        if self.errors:
            raise self.errors.pop(0)
        return Reply(Message("assistant", "42"), Usage(400, 100))

    @property
    def waits(self):
        return [later - earlier for earlier, later in pairwise(self.times)]


def test_retry_after_is_one_wait_of_at_least_that_long():
    model = Timed(RateLimitError(retry_after=2))
    assert on_fake_clock(LLMAgent(model=model).call, "Hi").output == "42"
    [wait] = model.waits
    assert 2 <= wait <= 2.5


def test_waits_double_with_jitter_up_to_a_ceiling():
    model = Timed(*(UnavailableError() for _ in range(9)), attempts=10)
    on_fake_clock(LLMAgent(model=model).call, "Hi")
    least = [0.5, 1, 2, 4, 8, 16, 30, 30, 30]
    jitter = [wait - base for wait, base in zip(model.waits, least, strict=True)]
    assert all(0 <= extra <= 0.5 for extra in jitter) and len(set(jitter)) > 1


def test_requests_per_minute_holds_in_every_minute():
    model = Timed(requests_per_minute=10)
    on_fake_clock(MapFlow(LLMAgent(model=model)).call, ["Hi"] * 35)
    assert all(b - a >= 59 for a, b in zip(model.times, model.times[10:], strict=False))
    assert len(model.times) == 35 and model.times[-1] <= 240


def test_tokens_per_minute_counts_what_was_really_used():
    model = Timed(tokens_per_minute=1000)  # 500 tokens each, of which it can foresee only a few
    on_fake_clock(MapFlow(LLMAgent(model=model), concurrency=1).call, ["Hi"] * 10)
    assert [round(time / 60) for time in model.times] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_tokens_per_minute_holds_in_every_minute_the_first_included():
    model = Timed(tokens_per_minute=2100, settings={"max_tokens": 500})
    on_fake_clock(MapFlow(LLMAgent(model=model), concurrency=12).call, ["Hi"] * 12)
    assert [round(time / 60) for time in model.times] == [0] * 4 + [1] * 4 + [2] * 4


def test_tokens_that_a_request_did_not_need_go_to_the_next_at_once():
    reply = ScriptedReply("Hi", usage=Usage(5, 5), delay=1)
    model = ScriptedModel(lambda _: reply, tokens_per_minute=1000, settings={"max_tokens": 900})

    async def work():
        await MapFlow(LLMAgent(model=model)).call(["Hi"] * 3)
        return anyio.current_time()

    assert on_fake_clock(work) == 3


def test_a_request_larger_than_tokens_per_minute_still_goes_through():
    model = Timed(tokens_per_minute=10)
    assert on_fake_clock(LLMAgent(model=model).call, "word " * 100).output == "42"


def test_a_slow_reader_does_not_use_up_the_timeout():
    async def read_slowly(event):
        await anyio.sleep(5)

    agent = LLMAgent(model=ScriptedModel(["One two three"], timeout=1))
    assert on_fake_clock(lambda: agent.call("Hi", on_event=read_slowly)).output == "One two three"


def test_a_sign_of_life_puts_off_the_timeout_and_is_no_text():
    async def think(request):
        for _ in range(5):
            await anyio.sleep(4)
            await request.on_text("")
        return "42"

    agent, events = LLMAgent(model=ScriptedModel(think, timeout=5, attempts=1)), []
    on_fake_clock(lambda: agent.call("Hi", on_event=events.append))
    assert [event.text for event in events if event.type == "text_delta"] == ["42"]


def test_a_timeout_is_per_attempt():
    model = ScriptedModel([ScriptedReply("Late", delay=9), ScriptedReply("Hi", delay=4)], timeout=5)
    assert on_fake_clock(LLMAgent(model=model).call, "Hi").output == "Hi"


@pytest.mark.anyio
async def test_concurrency_holds_across_a_wide_fan_out(fake, adapter):
    fake.script = lambda body: Say("Hi", after=0)
    flow = MapFlow(LLMAgent(model=fake.model(adapter, concurrency=3)), concurrency=12)
    async with flow.start(["Hi"] * 12) as run:
        await fake.until(lambda: fake.in_flight >= 3)
        fake.release()
        assert (await run.result()).output == ["Hi"] * 12
    assert fake.peak == 3


@pytest.mark.anyio
async def test_a_map_of_a_hundred_keeps_its_order_and_its_limit(fake):
    fake.script = lambda body: Say(body["messages"][-1]["content"], delay=0.002)
    items = [str(number) for number in range(100)]
    assert (await MapFlow(LLMAgent(model=fake.model()), concurrency=5).call(items)).output == items
    assert 1 < fake.peak <= 5


@pytest.mark.parametrize("kind", [OpenAIModel, LiteLLMModel])
@pytest.mark.parametrize("value", [0, -1, "3", True])
@pytest.mark.parametrize(
    "option",
    [
        "timeout",
        "attempts",
        "concurrency",
        "context_window",
        "requests_per_minute",
        "tokens_per_minute",
    ],
)
def test_a_wrong_limit_is_refused_at_construction(kind, option, value):
    with pytest.raises(ConfigError, match=option):
        kind("gpt-4o", **{option: value})


@pytest.mark.parametrize(
    "settings", [{"max_tokens": "500"}, {"extra_body": "top_k=3"}, {"extra_headers": {"x-try": 1}}]
)
def test_settings_that_cannot_be_read_are_refused_at_construction(settings):
    with pytest.raises(ConfigError, match=f"{min(settings)} in settings must be"):
        OpenAIModel("gpt-4o", settings=settings)


def test_a_wrong_address_or_key_is_refused_without_being_repeated():
    with pytest.raises(ConfigError, match="must start with http"):
        OpenAIModel("local", base_url="localhost:8000")
    with pytest.raises(ConfigError, match="one line") as caught:
        LiteLLMModel("gpt-4o", api_key="secret\nsecret")
    assert "secret" not in str(caught.value)
