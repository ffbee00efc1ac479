"""A cache pays for each request once, and keeps equal requests apart."""

import json
import random
from itertools import count

import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    Budget,
    Cache,
    CacheMissError,
    ConfigError,
    CycleFlow,
    Fallback,
    Image,
    LLMAgent,
    LoopwrightWarning,
    MapFlow,
    Retry,
    SequentialFlow,
    StoreError,
    TextDelta,
    Usage,
    Verdict,
)
from loopwright.models import ModelError, OpenAIModel
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.provider import Provider

pytestmark = pytest.mark.anyio


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "replies")


@pytest.fixture
def replay(cache):
    return Cache(cache.folder, "replay")


def sampler(**options):
    """An agent whose every reply is new, and comes after a random wait."""
    numbers, chance = count(1), random.Random(1)

    async def reply(request):
        await anyio.sleep(chance.random() / 200)
        return f"reply {next(numbers)}"

    return LLMAgent(model=ScriptedModel(reply, price=(1, 1)), remember=False, **options)


def repeated(agent):
    async def twice(message):
        return [(await agent.call(message)).output for _ in range(2)]

    return twice


@pytest.mark.parametrize(
    ("build", "message", "requests"),
    [
        (lambda a: BroadcastFlow([a] * 4), "x", 4),
        (lambda a: BroadcastFlow([BroadcastFlow([a, a])] * 2), "x", 4),
        (MapFlow, ["x", "y", "x", "x"], 4),
        (lambda a: MapFlow((lambda _: "x") >> a), [1, 2, 3], 3),
        (lambda a: CycleFlow([lambda _: "x", a], cycles=3), "x", 3),
        (lambda a: SequentialFlow([a, lambda _: "x", a]), "x", 2),
        (lambda a: SequentialFlow([repeated(a)]), "x", 2),
    ],
)
async def test_equal_requests_are_different_samples_in_the_same_places(
    cache, replay, build, message, requests
):
    first = await build(sampler()).call(message, cache=cache)
    assert first.usage.requests == len(list(cache.folder.iterdir())) == requests
    again = await build(sampler()).call(message, cache=replay, budget=Budget(tokens=1))
    assert (again.output, again.usage) == (first.output, Usage())


async def test_edits_of_the_flow_pay_only_for_what_is_new(cache):
    agent = sampler()
    first = await MapFlow(agent).call(["a", "b"], cache=cache)
    edited = list >> MapFlow(Retry(str.strip >> agent), name="renamed")
    again = await edited.call(["c", "b", "a"], cache=cache)
    assert (again.output[1:], again.usage.requests) == (first.output[::-1], 1)


async def test_a_new_prompt_for_the_critic_pays_for_no_first_draft(cache):
    drafts = ScriptedModel(["draft"])
    for prompt in "Judge.", "Judge hard.":
        judge = ScriptedModel([Verdict(True)])
        critic = LLMAgent(name="critic", model=judge, system_prompt=prompt, output_type=Verdict)
        flow = CycleFlow([LLMAgent(name="writer", model=drafts)], observer=critic)
        assert (await flow.call("task", cache=cache)).output == "draft"
        assert len(judge.requests) == len(drafts.requests) == 1


@pytest.mark.parametrize(
    "change", [{"system_prompt": "New"}, {"settings": {"seed": 2}}, {"tools": [str.upper]}]
)
async def test_whatever_is_sent_is_part_of_the_key(cache, change):
    def lookup(word: str) -> str:
        return word

    await sampler().call("x", cache=cache)
    change = {"tools": [lookup]} if "tools" in change else change
    assert (await sampler(**change).call("x", cache=cache)).usage.requests == 1


async def test_a_tool_loop_replays_watched_and_stored_and_runs_its_tools(cache, replay, tmp_path):
    ran, events = [], []

    def note(text: str) -> str:
        ran.append(text)
        return "noted"

    recording = ScriptedModel([tool_call("note", text="a"), "All done."])
    await LLMAgent(model=recording, tools=[note]).call("x", cache=cache)
    with SQLiteStore(tmp_path / "runs.db") as store:
        agent = LLMAgent(model=ScriptedModel([]), tools=[note])
        result = await agent.call("x", cache=replay, store=store, on_event=events.append)
    assert result.output == "".join(e.text for e in events if isinstance(e, TextDelta))
    assert (result.output, ran) == ("All done.", ["a", "a"])


async def test_a_miss_shows_the_change_and_nothing_catches_it(cache, replay):
    await sampler(system_prompt="Be brief.\nBe kind.").call("x", cache=cache)
    await sampler(system_prompt="Other").call("another", cache=cache)
    flow = Fallback([Retry(sampler(system_prompt="Be brief.\nBe blunt.")), str])
    with pytest.raises(CacheMissError, match=r'(?s)-Be kind\.",\n\+Be blunt'):
        await flow.call("x", cache=replay)


async def test_replay_contacts_no_provider(cache, replay):
    with Provider(lambda _: "Hello") as provider:
        for each in cache, replay:
            model = OpenAIModel("local", base_url=provider.url, api_key=f"key-of-{each.mode}")
            assert (await LLMAgent(model=model).call("Hi", cache=each)).output == "Hello"
        with pytest.raises(CacheMissError):
            await LLMAgent(model=model).call("Bye", cache=replay)
        assert len(provider.requests) == 1


async def test_refresh_records_anew(cache, replay):
    agent = sampler()
    await agent.call("x", cache=cache)
    await agent.call("x", cache=Cache(cache.folder, "refresh"))
    assert (await agent.call("x", cache=replay)).output == "reply 2"


async def test_a_failure_is_not_cached_and_a_fallbacks_reply_is(cache, replay):
    broken = ScriptedModel([ModelError("down")] * 2, name="broken")
    with pytest.raises(ModelError):
        await LLMAgent(model=broken).call("x", cache=cache)
    assert not cache.folder.exists()
    agent = LLMAgent(model=[broken, ScriptedModel(["spare"])])
    outputs = [(await agent.call("x", cache=each)).output for each in (cache, cache, replay)]
    assert (outputs, len(broken.requests)) == (["spare"] * 3, 2)


async def test_entries_are_small_stable_and_hold_no_keys(cache, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "a-secret-of-the-environment")
    picture = Image("data:image/png;base64," + "A" * 100_000)
    texts = []
    for key in "one-secret-header", "another-secret-header":
        agent = sampler(settings={"extra_headers": {"X-Api-Key": key}})
        message = ["é \ud800 a-secret-of-the-environment", picture]
        await agent.call(message, cache=Cache(cache.folder, "refresh"))
        [file] = cache.folder.iterdir()
        texts.append(file.read_text(encoding="utf-8"))
    assert texts[0] == texts[1] and "secret" not in texts[0] and len(texts[0]) < 1000
    assert json.loads(texts[0])["version"] == 1
    with pytest.warns(LoopwrightWarning, match="holds a key"):
        leaking = ScriptedModel(["It is a-secret-of-the-environment"])
        await LLMAgent(model=leaking).call("y", cache=cache)
    assert list(cache.folder.iterdir()) == [file]


async def test_an_entry_of_format_1_keeps_its_key(cache, replay):
    cache.folder.mkdir()
    entry = '\ufeff{"version": 1,\r\n "reply": {"role": "assistant", "text": "kept"}}'
    (cache.folder / "31156096eff8a0eea60c877c8c1edb59.json").write_text(entry, encoding="utf-8")
    agent = LLMAgent(model=ScriptedModel([], name="m"), system_prompt="s", settings={"seed": 1})
    assert (await MapFlow(agent).call(["x"], cache=replay)).output == ["kept"]


@pytest.mark.parametrize(
    ("text", "fix"),
    [("<<<<<<< ours", "Restore"), ('{"version": 1}', "Restore"), ('{"version": 2}', "Upgrade")],
)
async def test_an_unusable_entry_is_named(cache, text, fix):
    await sampler().call("x", cache=cache)
    [file] = cache.folder.iterdir()
    file.write_text(text)
    with pytest.raises(StoreError, match=f"{file.name}.*{fix}"):
        await sampler().call("x", cache=cache)


async def test_a_folder_that_cannot_be_written_loses_no_reply(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(LoopwrightWarning, match="could not be written"):
        cache = Cache(tmp_path / "file" / "replies", "refresh")
        assert (await sampler().call("x", cache=cache)).output == "reply 1"


async def test_bad_input_names_the_fix():
    with pytest.raises(ConfigError, match="Did you mean 'replay'"):
        Cache("replies", "reply")
    with pytest.raises(ConfigError, match="Name a folder"):
        Cache(__file__)
    with pytest.raises(ConfigError, match=r"cache=Cache\("):
        await sampler().call("x", cache="replies")


@pytest.mark.parametrize("bad", ["no number", " "])
async def test_a_rerun_mends_an_agent_that_ran_out_of_tries(cache, replay, bad):
    model = ScriptedModel([bad, bad, bad, "4"])
    agent = LLMAgent(model=model, output_type=int)
    with pytest.raises(ModelError):
        await agent.call("x", cache=cache)
    assert [(await agent.call("x", cache=each)).output for each in (cache, replay)] == [4, 4]
    assert len(model.requests) == 4


@pytest.mark.parametrize("adapter", ["openai", "anthropic"])
async def test_each_server_keeps_its_own_reply_and_a_replay_takes_any(cache, replay, adapter):
    with Provider(["base", "anew"]) as base, Provider(["tuned"]) as tuned, Provider([]) as moved:

        async def ask(server, cache):
            return (await LLMAgent(model=server.model(adapter)).call("Hi", cache=cache)).output

        for used in cache, cache, replay:
            assert [await ask(base, used), await ask(tuned, used)] == ["base", "tuned"]
        assert await ask(moved, replay) == "base"
        assert await ask(base, Cache(cache.folder, "refresh")) == "anew"
        assert [await ask(base, cache), await ask(tuned, cache)] == ["anew", "tuned"]


async def test_an_address_from_the_environment_counts_too(cache, monkeypatch):
    agent = LLMAgent(model="hosted_vllm/default")
    for text in "base", "tuned":
        with Provider([text]) as server:
            monkeypatch.setenv("HOSTED_VLLM_API_BASE", f"{server.url}/{text}")
            assert (await agent.call("Hi", cache=cache)).output == text
