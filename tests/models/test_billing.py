"""The bill: service tiers, surcharges, reported costs, and names that the price list hides.

Expected costs are worked out from the raw entries of litellm's list, so a new list moves them too.
"""

import json
import re
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from loopwright import Budget, BudgetExceeded, ConfigError, LLMAgent, Usage, partial_result
from loopwright.models import LiteLLMModel, OpenAIModel, UnavailableError
from loopwright.models.bill import Tariff
from loopwright.models.catalog import listed_entry, listing
from tests.support.provider import Say
from tests.support.provider_routes import ROUTES, Route, route

pytestmark = pytest.mark.anyio

OPUS = Route("anthropic", "anthropic/claude-opus-5-5", path="")
NOVA = Route(
    "bedrock",
    "bedrock/us.amazon.nova-2-lite-v1:0",
    path="",
    settings={"aws_region_name": "us-east-1"},
)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@cache
def price_list():
    path = Path(find_spec("litellm").origin).with_name(
        "model_prices_and_context_window_backup.json"
    )
    return json.loads(path.read_bytes())


def entry(name):
    rates = dict(price_list().get(name) or pytest.skip(f"this litellm does not list {name}"))
    for change in rates.get("scheduled_pricing", ()):
        if datetime.fromisoformat(change["effective_at"]) <= datetime.now(UTC):
            rates |= change
    return rates


def listed(rates, suffix="", given=10_000, made=1_000):
    rates = entry(rates) if isinstance(rates, str) else rates
    return (
        given * rates[f"input_cost_per_token{suffix}"]
        + made * rates[f"output_cost_per_token{suffix}"]
    )


def to_openai(name):
    return [
        Route("openai", name, direct=True),
        Route("openai", f"openai/{name}"),
        Route("openai", f"openai/responses/{name}"),
    ]


def limit_in(body):
    """Return the output limit of a request, in any provider's words."""
    found = re.findall(
        r'"(?:max_?(?:completion_|output_?)?tokens|num_predict)": (\d+)', json.dumps(body), re.I
    )
    return max(map(int, found))


async def cost_of(serve, way, listener, *, settings=None, price=None, **reply):
    fake = serve(way.vendor, [Say("Hi", **{"usage": (10_000, 1_000)} | reply)])
    agent = LLMAgent(model=way.model(fake, price=price), settings=settings or {})
    return pytest.approx((await agent.call("Hi", on_event=listener)).usage.cost)


@pytest.mark.parametrize("way", to_openai("gpt-6.2-sol"), ids=str)
@pytest.mark.parametrize(
    ("asked", "served", "suffix"),
    [
        ("fast", "priority", "_priority"),
        ("ultrafast", "ultrafast", "_ultrafast"),
        ("ultrafast", "default", ""),
        (None, "priority", "_priority"),
    ],
)
async def test_the_tier_that_served_sets_the_price(serve, way, listener, asked, served, suffix):
    cost = await cost_of(serve, way, listener, settings={"service_tier": asked}, tier=served)
    assert cost == listed("gpt-6.2-sol", suffix)


@pytest.mark.parametrize("way", to_openai("gpt-6.2-sol")[:2], ids=str)
async def test_a_reply_that_names_no_tier_costs_the_one_asked_for(serve, way, listener):
    cost = await cost_of(serve, way, listener, settings={"service_tier": "fast"})
    assert cost == listed("gpt-6.2-sol", "_priority")


@pytest.mark.parametrize("way", [route("gemini/gemini-3.8-flash"), NOVA], ids=str)
@pytest.mark.parametrize("suffix", ["_priority", ""])
async def test_gemini_and_bedrock_name_the_tier_in_their_own_way(serve, way, listener, suffix):
    served = "priority" if suffix else {"gemini": "standard", "bedrock": "default"}[way.vendor]
    cost = await cost_of(serve, way, listener, settings={"service_tier": "priority"}, tier=served)
    assert cost == listed(way.name.removeprefix("bedrock/"), suffix)


@pytest.mark.parametrize("option", [{"speed": "fast"}, {"inference_geo": "us"}], ids=str)
async def test_claudes_speed_and_region_bring_their_surcharge(serve, listener, option):
    [name] = option.values()
    factor = entry("claude-opus-5-5")["provider_specific_entry"][name]
    cost = await cost_of(serve, OPUS, listener, settings=option, billing=option)
    assert factor > 1 and cost == factor * listed("claude-opus-5-5")


async def test_claude_that_was_not_fast_after_all_costs_its_usual_price(serve, listener):
    asked, served = {"speed": "fast"}, {"speed": "standard"}
    cost = await cost_of(serve, OPUS, listener, settings=asked, billing=served)
    assert cost == listed("claude-opus-5-5")


@pytest.mark.parametrize("way", to_openai("gpt-5.6"), ids=str)
@pytest.mark.parametrize(("given", "step"), [(272_000, ""), (272_001, "_above_272k_tokens")])
async def test_a_long_prompt_with_a_cache_in_a_dearer_tier(serve, way, listener, given, step):
    rates, suffix = entry("gpt-5.6"), f"{step}_priority"
    cached = 1_000 * rates[f"cache_read_input_token_cost{suffix}"]
    written = 8_000 * rates[f"cache_creation_input_token_cost{suffix}"]
    cost = await cost_of(serve, way, listener, usage=(given, 1_000, 1_000, 8_000), tier="priority")
    assert cost == listed(rates, suffix, given - 9_000) + cached + written


async def test_a_broken_reply_is_estimated_at_the_speed_asked_for(serve):
    fake = serve("anthropic", [Say("Several words come", after=2, then="drop")])
    agent = LLMAgent(model=OPUS.model(fake), settings={"speed": "fast"})
    with pytest.raises(UnavailableError) as caught:
        await agent.call("Hi", on_event=lambda event: None)
    usage = partial_result(caught.value).usage
    standard = listed("claude-opus-5-5", "", usage.input_tokens, usage.output_tokens)
    assert usage.estimated and usage.cost == pytest.approx(2 * standard)


@pytest.mark.parametrize(
    ("way", "settings"),
    [
        *((way, {"service_tier": "fast"}) for way in to_openai("gpt-6.2-sol")),
        *((way, {"service_tier": "ultrafast"}) for way in to_openai("gpt-6.2-sol")),
        (to_openai("gpt-6.2-sol")[0], {"extra_body": {"service_tier": "priority"}}),
        (OPUS, {"speed": "fast"}),
        (NOVA, {"serviceTier": {"type": "priority"}}),
        (route("gemini/gemini-3.8-flash"), {"service_tier": "auto"}),  # litellm sends "priority"
        (OPUS, {"inference_geo": "us"}),
        (route("gemini/gemini-3.8-flash"), {"service_tier": "priority"}),
    ],
    ids=str,
)
async def test_a_dollar_cap_holds_for_a_dearer_service(serve, way, settings):
    fake = serve(way.vendor, lambda body: Say("Hi", usage=(10, 10_000)))
    model = way.model(fake, settings={"max_tokens": 10_000})
    await model.prepare()
    assert model.price, "it is listed"
    budget = Budget(usd=1.05 * model.price.cost(10, 10_000))
    await LLMAgent(model=model).call("Hi", budget=budget)
    await LLMAgent(model=model, settings=settings).call("Hi", budget=budget)
    usual, dearer = map(limit_in, fake.requests)
    assert dearer < usual == 10_000


@pytest.mark.parametrize(
    "way",
    [
        Route("openrouter", "openrouter/maker/unlisted"),
        Route("openrouter", "openrouter/anthropic/claude-fable-5.2"),
        Route("openrouter", "maker/unlisted", direct=True),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("billing", "cost"),
    [
        ({"cost": 0.5, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2.0}}, 2.1),
        ({"cost": 0, "is_byok": False}, 0),
    ],
    ids=["credits", "own-key", "free"],
)
async def test_openrouters_own_cost_is_believed(serve, way, listener, billing, cost):
    assert await cost_of(serve, way, listener, billing=billing) == cost


@pytest.mark.parametrize("way", [Route("xai", "xai/grok-4.7"), Route("xai", "new", True)], ids=str)
async def test_xais_own_cost_is_believed_unless_the_user_gave_a_price(serve, way, listener):
    billing = {"cost_in_usd_ticks": 7_000_000_000}
    assert await cost_of(serve, way, listener, billing=billing) == 0.7
    assert await cost_of(serve, way, listener, billing=billing, price=(1, 1)) == 0.011


@pytest.mark.parametrize("cost", [-1, "0.5", {"total": 1}, None])
async def test_a_reported_cost_that_makes_no_sense_gives_way_to_the_list(serve, cost):
    way = Route("openai", "gpt-4o", direct=True)
    assert await cost_of(serve, way, None, billing={"cost": cost}) == listed("gpt-4o")


async def test_cached_tokens_cannot_exceed_the_input(serve):
    fake = serve("openai", [Say("Hi", usage=(10, 5, 999, -3))])
    model = Route("openai", "gpt-4o", direct=True).model(fake, price=(1, 1))
    assert (await LLMAgent(model=model).call("Hi")).usage == Usage(10, 5, 10, 1, 0.000015)


def azure(base_model):
    settings = {"base_model": base_model, "api_version": "2024-10-21"}
    return Route("azure", "azure/our-deployment", path="", settings=settings)


@pytest.mark.parametrize(
    ("way", "name"),
    [
        (azure("azure/gpt-4o"), "azure/gpt-4o"),
        (azure("gpt-4o"), "azure/gpt-4o"),
        (Route("openai", "openai/responses/gpt-5.6"), "gpt-5.6"),
        (Route("xai", "grok-4.7", direct=True), "xai/grok-4.7"),
        (Route("groq", "openai/gpt-oss-120b", direct=True), "groq/openai/gpt-oss-120b"),
    ],
    ids=str,
)
async def test_a_model_is_found_in_the_list_under_another_name(serve, way, name, listener):
    model = way.model(serve(way.vendor, [Say("Hi", usage=(10_000, 1_000))]))
    result = await LLMAgent(model=model).call("Hi", budget=Budget(usd=1), on_event=listener)
    assert result.usage.cost == pytest.approx(listed(name))
    assert model.context_window == entry(name)["max_input_tokens"]


@pytest.mark.parametrize("name", ["ollama_chat/unlisted", "ollama/unlisted", "lemonade/unlisted"])
async def test_looking_a_model_up_contacts_nobody(serve, name):
    fake = serve(name)  # a server of its own, so that any connection is a new one
    await Route(None, name, path="").model(fake).prepare()
    assert fake.accepted == 0


async def test_prices_that_are_listed_by_ranges(serve, listener):
    low, high, *_ = entry("dashscope/qwen3-max")["tiered_pricing"]
    way, edge = Route(None, "dashscope/qwen3-max"), int(low["range"][1])
    for given, rates in (edge, low), (edge + 1, high):
        cost = await cost_of(serve, way, listener, usage=(given, 1_000))
        assert cost == listed(rates, given=given)
    agent = LLMAgent(model=way.model(serve(None)), settings={"max_tokens": 10})
    with pytest.raises(BudgetExceeded):
        await agent.call("x" * edge, budget=Budget(usd=1.1 * listed(low, given=edge, made=10)))


@pytest.mark.parametrize(
    "way", [Route("openrouter", "openrouter/a/new"), Route("openrouter", "a/new", True)], ids=str
)
async def test_a_budget_in_dollars_refuses_a_cost_that_is_known_only_afterwards(serve, way):
    fake = serve("openrouter", [Say("Hi", billing={"cost": 0.6, "is_byok": False})])
    with pytest.raises(ConfigError, match="price="):
        await LLMAgent(model=way.model(fake)).call("Hi", budget=Budget(usd=0.05))
    assert fake.count == 0


@pytest.mark.parametrize("way", ROUTES, ids=str)
async def test_a_budgets_limit_reaches_every_provider_and_a_cut_is_its_stop(serve, way, listener):
    fake = serve(way.vendor, lambda body: Say("Once", finish="length", usage=(9, limit_in(body))))
    agent = LLMAgent(model=way.model(fake))
    with pytest.raises(BudgetExceeded) as caught:
        await agent.call("Hi", budget=Budget(tokens=1_000), on_event=listener)
    assert 800 < partial_result(caught.value).usage.total_tokens <= 1_000


async def test_the_responses_apis_own_limit_is_reserved(serve):
    fake = serve("openai", [Say("Hi")])
    model = Route("openai", "m", True).model(fake, api="responses", price=(0, 100))
    agent = LLMAgent(model=model, settings={"max_output_tokens": 20_000})
    await agent.call("Hi", budget=Budget(usd=1))
    assert limit_in(fake.requests[0]) == 10_000


def litellms_cost(name, figures, **options):
    import litellm

    costs = pytest.importorskip("litellm.cost.shared.token_cost", reason="new in litellm 1.115")
    provider, _, model = name.partition("/")
    return sum(costs.generic_cost_per_token(model, litellm.Usage(**figures), provider, **options))


def our_cost(name, figures, url=""):
    listed = listing(listed_entry(*name.split("/")), url)
    return pytest.approx(Tariff(listed, {}).read_usage(figures, None).cost)


def figures_of(given, **details):
    return {"prompt_tokens": given, "completion_tokens": 1_000, "prompt_tokens_details": details}


@pytest.mark.parametrize("given", [100_000, 300_000])
def test_input_that_is_cached_for_twelve_hours_costs_what_litellm_says(given):
    by_life = {"ttl_12h_tokens": 60_000, "ttl_30m_tokens": 30_000}
    figures = figures_of(given, cache_write_tokens=90_000, cache_write_tokens_details=by_life)
    # litellm's cost function takes the same figures under names of its own.
    by_life = {"ephemeral_12h_input_tokens": 60_000, "ephemeral_30m_input_tokens": 30_000}
    theirs = figures_of(given, cache_write_tokens=90_000, cache_creation_token_details=by_life)
    cost = litellms_cost("openai/gpt-5.6", theirs)
    assert our_cost("openai/gpt-5.6", figures) == cost == our_cost("openai/gpt-5.6", theirs)


def test_a_budget_reserves_for_a_longer_cache_only_if_it_is_asked_for():
    listed, rates = listing(entry("gpt-5.6")), entry("gpt-5.6")
    usual, longer = (
        Tariff(listed, settings).most(1_000, 0) / 1_000
        for settings in ({}, {"prompt_cache_options": {"ttl": "12h"}})
    )
    assert usual == pytest.approx(rates["cache_creation_input_token_cost"])
    assert longer == pytest.approx(rates["cache_creation_input_token_cost_above_12hr"])


@pytest.mark.parametrize("suffix", ["acme:support:9xYz", "acme::9xYz", "acme::9x:ckpt-step-88"])
async def test_a_fine_tune_has_its_listed_price(serve, suffix):
    way = Route("openai", f"ft:gpt-4.1-2025-04-14:{suffix}", direct=True)
    assert await cost_of(serve, way, None) == listed("ft:gpt-4.1-2025-04-14")


def test_a_regional_address_costs_what_litellm_says():
    name, figures = "openai/gpt-5.6", figures_of(10_000, cached_tokens=4_000)
    theirs = litellms_cost(name, figures, data_residency="eu")
    assert (
        our_cost(name, figures, "https://eu.api.openai.com/v1")
        == theirs
        > litellms_cost(name, figures)
    )


@pytest.mark.parametrize("make", [OpenAIModel, LiteLLMModel])
async def test_a_model_at_a_regional_address_has_that_price(make, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://eu.api.openai.com/v1")
    model, rates = make("gpt-5.6" if make is OpenAIModel else "openai/gpt-5.6"), entry("gpt-5.6")
    await model.prepare()  # which sends nothing
    uplift = rates["regional_processing_uplift_multiplier_eu"]
    assert model.price.cost(10_000, 1_000) == pytest.approx(uplift * listed(rates))


async def test_an_announced_price_holds_from_its_date(serve, monkeypatch):
    def raised(times, day):
        cost = {name: times * rates[name] for name in rates if name.endswith("cost_per_token")}
        return {"effective_at": day, **cost}

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(2200, 1, 1, tzinfo=zone)

    rates = entry("gpt-5.6")
    schedule = [raised(4, "2100-01-01T08:00:00Z"), raised(2, "2020-01-01")]
    monkeypatch.setattr(
        "loopwright.models.openai.listed_entry", lambda *_: rates | {"scheduled_pricing": schedule}
    )
    fake = serve("openai", [Say("Hi", usage=(10_000, 1_000))] * 2)
    agent = LLMAgent(model=Route("openai", "gpt-5.6", direct=True).model(fake))
    assert (await agent.call("Hi")).usage.cost == pytest.approx(2 * listed(rates))
    monkeypatch.setattr("loopwright.models.listing.datetime", Later)  # the service runs on
    assert (await agent.call("Hi")).usage.cost == pytest.approx(4 * listed(rates))


def test_off_peak_hours_cost_what_litellm_says():
    listed, figures = listing(entry("deepseek/deepseek-flash")), figures_of(10_000)
    costs = set()
    for hours in range(7 * 24):
        moment = datetime(2027, 1, 4, tzinfo=UTC) + timedelta(hours=hours)
        costs.add(cost := Tariff(listed.at(moment), {}).cost(Usage(10_000, 1_000)))
        theirs = litellms_cost("deepseek/deepseek-flash", figures, current_time=moment)
        assert cost == pytest.approx(theirs), moment
    assert len(costs) == 2 and Tariff(listed, {}).most(10_000, 1_000) == max(costs)


def test_a_budget_reserves_for_reasoning_that_costs_more_than_output():
    rates = entry("dashscope/qwen-turbo")
    most = Tariff(listing(rates), {}).most(0, 1_000)
    assert most == pytest.approx(1_000 * rates["output_cost_per_reasoning_token"])
