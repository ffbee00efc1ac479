"""An edited flow, another context or other tags never get the results of an earlier version."""

import itertools
import json
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from loopwright import Budget, Cache, ConfigError, LLMAgent, as_agent, ask, current_call
from loopwright.datasets import evaluate, read_rows, run_rows
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.fixtures import kit2

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]

ROWS = [{"text": text} for text in "abc"]
CALLS = itertools.count()


@pytest.fixture
def store(empty_store_file):
    with SQLiteStore(empty_store_file) as store:
        yield store


@pytest.fixture(params=["out.jsonl", "out.csv"])
def out(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def model():
    return ScriptedModel(lambda request: request.system)


def outputs(path):
    return [row["output"] for row in read_rows(path)]


async def test_an_evaluation_scores_the_flow_as_it_is_now(model, store):
    for prompt, mean, requests in [("good", 1, 3), ("broken", 0, 6), ("good", 1, 6)]:
        flow = LLMAgent(name="a", model=model, system_prompt=prompt)
        found = await evaluate(flow, ROWS, scorer=lambda text, _: text == "good", store=store)
        assert (found["a"].mean, len(model.requests)) == (mean, requests)


@pytest.mark.parametrize(
    ("choice", "expected"), [("redo", ["new", "new", "new"]), ("keep", ["old", "old", "new"])]
)
async def test_another_versions_rows_are_redone_or_kept(model, store, out, choice, expected):
    old = LLMAgent(model=model, system_prompt="old")
    new = LLMAgent(model=model, system_prompt="new")
    await run_rows(old, ROWS, out=out, store=store, budget=Budget(requests=2), concurrency=1)
    before = out.read_bytes()
    with pytest.raises(ConfigError, match=r'2 rows of another version.*"redo".*"keep"'):
        await run_rows(new, ROWS, out=out, store=store)
    assert (out.read_bytes(), len(model.requests)) == (before, 2)
    summary = await run_rows(new, ROWS, out=out, store=store, if_changed=choice)
    assert (summary.completed, outputs(out)) == (3, expected)
    assert len({row["flow_version"] for row in read_rows(out)}) == len(set(expected))


async def test_a_flow_that_failed_on_every_row_is_mended_without_ceremony(out):
    await run_rows(as_agent(int, name="step"), ROWS, out=out)
    await run_rows(as_agent(str.upper, name="step"), ROWS, out=out)
    assert outputs(out) == ["A", "B", "C"]


async def test_a_paused_row_that_is_kept_takes_its_answer(store, out):
    model = ScriptedModel(lambda request: request.system or "first")

    async def approve(text):
        return await ask("Go on?")

    def flow(prompt):
        return LLMAgent(model=model) >> approve >> LLMAgent(model=model, system_prompt=prompt)

    [question] = (await run_rows(flow("old"), ROWS[:1], out=out, store=store)).questions
    options = {"out": out, "store": store, "answers": {question.id: "yes"}}
    with pytest.raises(ConfigError, match="another version"):
        await run_rows(flow("new"), ROWS[:1], **options)
    await run_rows(flow("new"), ROWS[:1], if_changed="keep", **options)
    assert (outputs(out), len(model.requests)) == (["new"], 2)


@dataclass
class Tenant:
    name: str
    client: object


class Session:
    def __init__(self, name, client):
        self.name, self.client, self.calls = name, client, next(CALLS)


def whose(_):
    return current_call().context.name


@pytest.mark.parametrize("is_inherited", [False, True])
@pytest.mark.parametrize("kind", [Tenant, Session, lambda name, _: SimpleNamespace(name=name)])
async def test_a_context_gets_its_own_results(store, tmp_path, is_inherited, kind):
    for number, name in enumerate(["ann", "bo", "ann"]):
        out, context = tmp_path / f"{number}.csv", kind(name, object())
        if is_inherited:
            batch = as_agent(lambda out: run_rows(whose, ROWS, out=out, store=store))
            await batch.call(out, context=context)
        else:
            await run_rows(whose, ROWS, out=out, store=store, context=context)
        assert outputs(out) == [name] * 3
    assert len(await store.runs()) == 6


async def test_tags_get_their_own_runs(store):
    for name in ["ann", "bo", "ann"]:
        await run_rows(str.upper, ROWS, store=store, tags={"tenant": name})
    assert [run.tags["tenant"] for run in await store.runs()] == ["ann"] * 3 + ["bo"] * 3


async def test_an_edit_keeps_the_cached_replies_of_the_steps_that_it_left(model, store, tmp_path):
    for last in (str.upper, str.lower):
        flow = LLMAgent(model=model, system_prompt="Hi") >> last
        await run_rows(flow, ROWS, store=store, cache=Cache(tmp_path / "cache"))
    assert (len(model.requests), len(await store.runs())) == (3, 6)


async def test_rows_of_release_2_count_as_current_until_the_next_edit(tmp_path):
    kit, out = kit2.Kit(), shutil.copy(kit2.FOLDER / "batch.jsonl", tmp_path)
    edited = kit.triage.replace({"system_prompt": "Sort."})
    with SQLiteStore(shutil.copy(kit2.FOLDER / "runs.db", tmp_path)) as store:
        for place in ({"out": out}, {"store": store}):
            await run_rows(kit.triage, kit2.ROWS, message="text", key="id", **place)
        assert not kit.ran
        with pytest.raises(ConfigError, match="another version"):
            await run_rows(edited, kit2.ROWS, message="text", key="id", out=out)
        await run_rows(edited, kit2.ROWS, message="text", key="id", store=store)
    assert kit.ran == {"sorter": 2}
    first = json.loads((tmp_path / "batch.jsonl").read_text().splitlines()[0])
    assert (first["text"], first["output"], first["version"]) == ("late", "draft 1", 2)
