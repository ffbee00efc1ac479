"""A budget in dollars or tokens is never passed, and changes nothing that it need not."""

import random
from io import BytesIO

import anyio
import pytest
from pypdf import PdfWriter

from loopwright import (
    Budget,
    BudgetExceeded,
    Cache,
    CycleFlow,
    File,
    LLMAgent,
    MapFlow,
    Message,
    StoppedByBudget,
    Timeout,
    Usage,
    as_agent,
    partial_result,
)
from loopwright.datasets import run_rows
from loopwright.models import (
    ContextOverflowError,
    ModelError,
    TruncatedReplyError,
    UnavailableError,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call
from tests.support.nestings import Boom, World, random_shape
from tests.support.seeds import share

pytestmark = pytest.mark.anyio

PRICE = (5, 30)


def limit_of(request):
    return request.settings.get("max_tokens")


def words(tokens):
    return "abc " * tokens


async def outcome(flow, message, **options):
    try:
        return await flow.call(message, **options)
    except (BudgetExceeded, Boom, ModelError) as error:
        return partial_result(error)


class GreedyWorld(World):
    """Its provider bills a token for each byte, writes at any length, and sometimes fails.

    It keeps its own account.
    """

    def __init__(self, seed):
        super().__init__(seed)
        self.model = ScriptedModel(self.billed_reply, price=PRICE)
        self.billed = Usage()
        self.inner = []  # each nested budget, with what a call under it spent

    async def billed_reply(self, request):
        script = await self.reply(request)
        if self.chance.random() < 0.1:
            raise UnavailableError("overloaded")
        given = sum(len(message.text.encode()) for message in request.messages) + 100
        wanted = self.chance.choice([5, 50, 500, 5_000, 50_000])
        made = min(wanted, limit_of(request) or wanted)
        self.billed += Usage(given, made, cost=(5 * given + 30 * made) / 1e6)
        finish = "length" if made < wanted else "stop"
        usage = Usage(given, made)
        return ScriptedReply(script.text, tool_calls=script.tool_calls, usage=usage, finish=finish)

    def build(self, shape):
        flow = super().build(shape)
        if self.chance.random() > 0.15:
            return flow
        budget = random_budget(self.chance)

        async def capped(text):
            try:
                result = await flow.call(text, budget=budget)
            except Exception as error:
                self.inner.append((budget, partial_result(error).usage))
                raise
            self.inner.append((budget, result.usage))
            return result

        return as_agent(capped, name=f"capped_{shape.name}")


def random_budget(chance):
    tokens = int(10 ** chance.uniform(2.5, 5.7))
    usd = round(10 ** chance.uniform(-2.5, 1), 4)
    return Budget(
        **chance.choice([{"tokens": tokens}, {"usd": usd}, {"tokens": tokens, "usd": usd}])
    )


def is_within(usage, budget):
    return usage.total_tokens <= (budget.tokens or 1e99) and usage.cost <= (budget.usd or 1e99)


@pytest.mark.parametrize("first", [0, 60])
async def test_no_nesting_passes_a_budget(first, anyio_backend):
    bound = 0
    for seed in share(range(first, first + 60), anyio_backend):
        world, chance = GreedyWorld(seed), random.Random(seed)
        budget, concurrency = random_budget(chance), chance.choice([1, 2, None])
        flow = MapFlow(world.build(random_shape(seed)), concurrency=concurrency, errors="collect")
        result = await outcome(flow, ["go", "行け", "идти"], budget=budget, human=World.human)
        assert is_within(world.billed, budget), seed
        assert is_within(result.usage, budget), seed
        assert all(is_within(usage, inner) for inner, usage in world.inner), seed
        bound += not is_within(world.billed + world.billed, budget)
    assert bound >= 5  # or the budgets were too large to show anything


async def test_a_batch_stays_within_its_budget():
    model = ScriptedModel(lambda _: ScriptedReply(words(500), delay=0.001), price=PRICE)
    rows = [{"text": f"row {number}"} for number in range(30)]
    summary = await run_rows(LLMAgent(model=model), rows, budget=Budget(usd=0.05))
    assert 0.04 < summary.spent.cost <= 0.05


@pytest.mark.parametrize("tokens", [6_000, 12_000, 20_000])
async def test_summaries_stay_within_the_budget_too(tokens):
    def read() -> str:
        """Read a page."""
        return words(300)

    def reply(request):
        if not request.tools:
            return words(150)
        return ScriptedReply(words(100), tool_calls=[tool_call("read")])

    model = ScriptedModel(reply, context_window=1_500)
    result = await outcome(LLMAgent(model=model, tools=[read]), "go", budget=Budget(tokens=tokens))
    assert isinstance(result.error, BudgetExceeded) and result.usage.total_tokens <= tokens
    summaries = [request for request in model.requests if not request.tools]
    assert all(map(limit_of, summaries)) and (summaries or tokens == 6_000)


@pytest.mark.steady_clock
async def test_a_request_that_is_cancelled_unheard_is_charged_for_its_time():
    model = ScriptedModel([ScriptedReply(delay=60)])
    with pytest.raises(TimeoutError) as raised:
        await Timeout(LLMAgent(model=model), 1.2).call("go")
    assert partial_result(raised.value).usage.output_tokens >= 100


def meeting(count):
    """A model that answers only once so many requests are in flight together."""
    everyone = anyio.Event()

    async def reply(_):
        if len(model.requests) == count:
            everyone.set()
        with anyio.fail_after(20):
            await everyone.wait()
        return "ok"

    model = ScriptedModel(reply, price=PRICE)
    return model


@pytest.mark.parametrize("stored", [False, True])
async def test_twenty_small_requests_share_two_dollars_at_once(stored, tmp_path):
    # The plain function runs in a thread, so the requests do not arrive together.
    flow = MapFlow(as_agent(str.upper) >> LLMAgent(model=(model := meeting(20))), concurrency=20)
    options = {"store": SQLiteStore(tmp_path / "runs.db"), "run_id": "r"} if stored else {}
    result = await flow.call(["x"] * 20, budget=Budget(usd=2), **options)
    assert result.output == ["ok"] * 20
    assert min(map(limit_of, model.requests)) > 3_000


async def test_a_budget_that_covers_the_longest_replies_sends_no_limit():
    flow = MapFlow(LLMAgent(model=(model := meeting(8))))
    await flow.call(["x"] * 8, budget=Budget(usd=50))
    assert [request.settings for request in model.requests] == [{}] * 8


async def test_a_reply_that_outgrows_its_share_is_asked_for_again():
    model = ScriptedModel([words(5_000), *["ok"] * 9], price=PRICE)
    heard = []
    flow = MapFlow(LLMAgent(model=model))
    result = await flow.call(list("abcdefghij"), budget=Budget(usd=1), on_event=heard.append)
    assert (sorted(result.output), result.completed) == ([words(5_000), *["ok"] * 9], True)
    assert [event.type for event in heard].count("retrying") == 1
    assert result.usage.requests == 11


@pytest.mark.parametrize("options", [{}, {"settings": {"max_tokens": 900}}])
async def test_a_cut_is_the_budgets_stop_and_a_larger_budget_gives_the_whole(options, tmp_path):
    model = ScriptedModel(lambda asked: words(20 if len(asked.messages) == 1 else 800))
    flow = CycleFlow([LLMAgent(model=model, **options)], observer=lambda _: "Longer", cycles=2)
    store, cache = SQLiteStore(tmp_path / "runs.db"), Cache(tmp_path / "cache")
    cut = await flow.call("go", budget=Budget(tokens=700), store=store, run_id="r", cache=cache)
    assert (cut.output, cut.stopped) == (words(20), StoppedByBudget())
    assert cut.usage.requests == 2 and cut.usage.total_tokens <= 700

    whole = await flow.resume("r", store=store, budget=Budget(tokens=5_000), cache=cache)
    replayed = await flow.call("go", cache=Cache(tmp_path / "cache", mode="replay"))
    assert whole.output == replayed.output == words(800)
    assert len(model.requests) == 3


async def test_the_cut_reply_is_the_cause_of_the_refusal():
    agent = LLMAgent(model=ScriptedModel([words(900)]))
    with pytest.raises(BudgetExceeded) as raised:
        await agent.call("go", budget=Budget(tokens=500))
    assert raised.value.__cause__.reply.text.startswith(words(300))


@pytest.mark.parametrize(
    ("reply", "settings"),
    [(words(90), {"max_tokens": 50}), (ScriptedReply("Once", finish="length"), {})],
)
async def test_a_cut_at_another_limit_is_not_the_budgets(reply, settings):
    agent = LLMAgent(model=ScriptedModel([reply]), settings=settings)
    with pytest.raises(TruncatedReplyError):
        await agent.call("go", budget=Budget(tokens=5_000))


@pytest.mark.parametrize(
    "settings",
    [{"max_completion_tokens": 900}, {"max_tokens": -1}, {"extra_body": {"max_tokens": 900}}],
)
async def test_the_limit_replaces_a_higher_one_under_its_own_name(settings):
    model = ScriptedModel(["ok"])
    await LLMAgent(model=model, settings=settings).call("go", budget=Budget(tokens=500))
    sent = model.requests[0].settings
    assert sent.keys() == settings.keys()
    assert 300 < next(iter(sent.get("extra_body", sent).values())) < 500


@pytest.mark.parametrize(
    ("kind", "said", "later"),
    [
        (ModelError, "max_tokens is too large: 9. This model supports at most 4096 tokens", 1),
        (ModelError, "max_tokens: 20000 > 4096, which is the maximum allowed", 1),
        (ContextOverflowError, "This model's maximum context length is 4096 tokens.", 1),
        (ModelError, "max_tokens is out of range", 2),
    ],
)
async def test_a_server_that_allows_less_than_the_budget_is_sent_no_limit(kind, said, later):
    model = ScriptedModel(lambda asked: kind(said, status=400) if limit_of(asked) else "ok")
    for requests in 2, later:
        result = await LLMAgent(model=model).call("go", budget=Budget(tokens=20_000))
        assert (result.output, result.usage.requests) == ("ok", requests)


async def test_a_limit_that_leaves_no_room_to_think_is_the_budgets_stop():
    refusal = ModelError("`max_tokens` must be greater than `thinking.budget_tokens`", status=400)
    with pytest.raises(BudgetExceeded):
        await LLMAgent(model=ScriptedModel([refusal])).call("go", budget=Budget(tokens=900))


def pdf_of(pages):
    writer, file = PdfWriter(), BytesIO()
    for _ in range(pages):
        writer.add_blank_page(600, 800)
    writer.write(file)
    return File.from_bytes(file.getvalue())


def recording(media_type, size):
    return Message("user", "Hear", files=(File.from_bytes(bytes(size), media_type=media_type),))


@pytest.mark.parametrize(
    ("name", "message", "billed"),
    [
        ("any", "word " * 10_000, 10_000),
        ("any", "🦜" * 2_000, 8_000),
        ("any", "ﷺ" * 1_000, 18_000),
        ("gpt-4o-mini", Message("user", "See", images=("https://example.com/a.png",)), 48_169),
        ("gpt-5.6", Message("user", "See", images=("https://example.com/a.png",)), 36_000),
        ("claude", Message("user", "Read", files=(pdf_of(30),)), 30 * 1_600),
        ("claude", Message("user", "Read", files=(File("https://example.com/a.pdf"),)), 500_000),
        ("gemini", recording("audio/mpeg", 600_000), 600 * 32),
        ("gemini", recording("audio/flac", 9_000), 2 * 3_600 * 32),
        ("gemini", recording("video/mp4", 9_000), 1_800 * 295),
    ],
    ids=[
        "long",
        "emoji",
        "ligature",
        "picture",
        "unscaled picture",
        "small pdf of many pages",
        "pdf by address",
        "ten minutes of the thinnest mp3",
        "hours of silence",
        "half an hour of one slide",
    ],
)
async def test_input_that_could_pass_the_budget_is_not_sent(name, message, billed):
    agent = LLMAgent(model=(model := ScriptedModel(["ok"], name=name)))
    with pytest.raises(BudgetExceeded, match="needs room for"):
        await agent.call(message, budget=Budget(tokens=billed - 1))
    assert not model.requests
    assert (await agent.call(message, budget=Budget(tokens=6 * billed))).output == "ok"


async def test_sound_is_reserved_at_its_own_rate(fake):
    # 19,200 tokens: $0.0058 as text, and $0.0192 as sound.
    agent = LLMAgent(model=fake.model("anthropic", "gemini/gemini-2.5-flash"))
    with pytest.raises(BudgetExceeded, match="needs room for"):
        await agent.call(recording("audio/mpeg", 600_000), budget=Budget(usd=0.019))
    assert not fake.requests
    await agent.call(recording("audio/mpeg", 600_000), budget=Budget(usd=0.03))
    assert len(fake.requests) == 1


async def test_a_request_that_times_out_is_charged_all_that_it_may_be_billed():
    model = ScriptedModel(lambda _: ScriptedReply(delay=60), price=(5, 25), timeout=0.01)
    agent = LLMAgent(model=model, settings={"max_tokens": 4_000})
    result = await outcome(agent, "go", budget=Budget(usd=0.11))
    assert sum(map(limit_of, model.requests)) * 25e-6 <= result.usage.cost <= 0.11
    assert isinstance(result.error, BudgetExceeded) and result.usage.estimated


async def test_a_timeout_leaves_enough_of_a_large_budget_for_a_fallback():
    silent = ScriptedModel([ScriptedReply(delay=60)], price=PRICE, timeout=0.01, attempts=1)
    agent = LLMAgent(model=[silent, ScriptedModel(["ok"], price=PRICE)])
    assert (await agent.call("go", budget=Budget(usd=2))).output == "ok"
