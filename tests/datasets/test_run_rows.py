import csv
import gc
import json
import threading

import anyio
import pytest

from loopwright import (
    Budget,
    Cache,
    CallStarted,
    ConfigError,
    CycleFlow,
    LLMAgent,
    Memory,
    Result,
    Usage,
    Verdict,
    as_agent,
    ask,
    current_call,
)
from loopwright.core.agents import held
from loopwright.datasets import read_rows, run_rows
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend"), pytest.mark.steady_clock]


def questions(*texts):
    return [{"id": f"k{n}", "question": text} for n, text in enumerate(texts)]


def lines(path):
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            found = list(csv.DictReader(file))
    else:
        found = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    assert len({line["key"] for line in found}) == len(found)
    return {line["key"]: line for line in found}


def counts(summary):
    return summary.completed, summary.incomplete, summary.paused, summary.failed


def asked(model):
    return sorted(request.messages[-1].text for request in model.requests)


@pytest.fixture
def model():
    return ScriptedModel(lambda request: request.messages[-1].text.upper(), price=(1, 1))


@pytest.fixture
def shout(model):
    return LLMAgent(name="shout", model=model)


@pytest.fixture
def store(empty_store_file):
    with SQLiteStore(empty_store_file) as store:
        yield store


@pytest.fixture(params=["out.jsonl", "out.csv"])
def out(request, tmp_path):
    return tmp_path / request.param


COLUMNS = {"message": "question", "key": "id"}


async def test_each_row_ends_in_its_own_way(store, tmp_path):
    async def write(text):
        if text == "bad":
            raise ValueError("no good, with sk-abcdefghijklmnop")
        if text == "ask":
            await ask("Go on?", returns=bool)
        return Result(text, usage=Usage(1, 2, 0, 1, 0.25))

    def judge(draft):
        return Verdict(draft == "good", "more", score=0.5)

    flow = CycleFlow([write], observer=judge, cycles=2, name="refine")
    rows, out = [*questions("good", "weak", "ask", "bad", " "), {"id": 5}], tmp_path / "out.jsonl"
    summary = await run_rows(flow, rows, **COLUMNS, out=out, store=store)
    assert (counts(summary), summary.usage) == ((1, 1, 1, 3), Usage(3, 6, 0, 3, 0.75))
    good, weak, paused, bad, empty, short = map(lines(out).get, [row["id"] for row in rows])
    assert (good["status"], good["output"], good["cycles"]) == ("completed", "good", 1)
    assert (good["usage"]["cost"], good["error"]) == (0.25, None)
    assert (weak["status"], weak["stopped"]) == ("incomplete", "the limit of 2 was reached")
    assert paused["error"] == f"Paused: {summary.questions[0].id}: Go on?"
    assert bad["error"] == "ValueError: no good, with [hidden] (in refine/cycle 1/write)"
    assert "'question' is empty" in empty["error"]
    assert "no column 'question'" in short["error"]
    assert summary.errors["k3"] == bad["error"]
    assert str(summary).startswith("1 completed, 1 cut short, 1 paused, 3 failed; 3 requests")

    answers = {summary.questions[0].id: True}
    again = await run_rows(flow, rows, **COLUMNS, out=out, store=store, answers=answers)
    assert (counts(again), again.skipped, again.spent.requests) == ((1, 2, 0, 3), 2, 2)
    assert len(lines(out)) == 6


@pytest.mark.parametrize("kept_in", ["out", "store", "out store"])
@pytest.mark.parametrize("key", ["id", None])
async def test_a_mended_or_added_row_runs_alone(shout, model, store, out, kept_in, key):
    places = {name: {"out": out, "store": store}[name] for name in kept_in.split()}
    rows = questions("a", "b", "c", "a")
    first = await run_rows(shout, rows, message="question", key=key, **places)
    rows[1]["question"] = "mended"
    rows = [{"id": "new", "question": "added"}, *reversed(rows)]
    second = await run_rows(shout, rows, message="question", key=key, **places)
    assert asked(model) == ["a", "a", "added", "b", "c", "mended"]
    assert (counts(first), counts(second)) == ((4, 0, 0, 0), (5, 0, 0, 0))
    assert (second.usage.requests, second.spent.requests) == (5, 2)
    if "out" in places:
        assert {str(k): line["output"] for k, line in lines(out).items()} == {
            row["id"] if key else str(number): row["question"].upper()
            for number, row in enumerate(rows, 1)
        }


async def test_lines_of_rows_that_are_left_out_stay(shout, out):
    await run_rows(shout, questions("a", "b"), **COLUMNS, out=out)
    before = lines(out)
    summary = await run_rows(shout, questions("a"), **COLUMNS, out=out)
    assert (summary.completed, lines(out)) == (1, before)


async def test_a_file_cut_off_anywhere_ends_with_each_key_once(out):
    async def echo(text):
        return text

    rows = questions('two\nlines, "é"', "=b")
    await run_rows(echo, rows, **COLUMNS, out=out)
    whole, expected = out.read_bytes(), lines(out)
    start = whole.index(b"\n") + 1 if out.suffix == ".csv" else 0  # the header is never appended
    for size in [*range(start, start + 50, 3), *range(len(whole) - 5, len(whole))]:
        out.write_bytes(whole[:size])
        assert (await run_rows(echo, rows, **COLUMNS, out=out)).completed == 2
        assert lines(out) == expected


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([*questions("a", "b"), {"id": "k0 ", "question": "c"}], {}, "Rows 1 and 3 .* same key"),
        ([{"id": 7, "question": "a"}, {"id": "7", "question": "b"}], {}, "same key"),
        ([*questions("a"), {"id": "", "question": "c"}], {}, "Row 2 has an empty key"),
        (questions("a"), {"message": "questoin"}, "no column 'questoin'. Did you mean 'question'"),
        (questions("a"), {"message": lambda row: row["text"]}, "asks for the column 'text'"),
        (questions("a"), {"key": "name"}, "Row 1 has no key. There is no column 'name'"),
        ([*questions("a"), "b"], {}, "Row 2 is a str"),
        (questions("a"), {"memory": Memory()}, "each row starts with no conversation"),
        (questions("a"), {"budgte": 1}, "Did you mean 'budget'"),
        (questions("a"), {"concurrency": 0}, "concurrency must be"),
        (questions("a"), {"out": "missing/out.csv"}, "There is no folder missing"),
    ],
)
async def test_a_mistake_is_found_before_any_money_is_spent(shout, model, rows, options, cause):
    with pytest.raises(ConfigError, match=cause):
        await run_rows(shout, iter(rows), **COLUMNS | options)
    assert model.requests == []


async def test_a_path_is_not_taken_for_rows(shout):
    with pytest.raises(ConfigError, match="read_rows"):
        await run_rows(shout, "cases.csv")


async def test_a_file_that_is_not_this_batchs_is_left_alone(shout, out):
    await run_rows(as_agent(str.upper, name="other"), questions("a"), **COLUMNS, out=out)
    for text, cause in [(out.read_bytes(), "of the flow 'other'"), (b"id,q", "not a batch's")]:
        out.write_bytes(text)
        with pytest.raises(ConfigError, match=cause):
            await run_rows(shout, questions("a"), **COLUMNS, out=out)
        assert (out.read_bytes(), list(out.parent.iterdir())) == (text, [out])


async def test_two_batches_cannot_share_a_file(out):
    async def second(text):
        with pytest.raises(ConfigError, match="Another batch is writing"):
            await run_rows(second, questions("b"), **COLUMNS, out=out)

    assert (await run_rows(second, questions("a"), **COLUMNS, out=out)).completed == 1


async def test_no_cell_can_become_a_formula(tmp_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r\n=1", "'=1", "\uff1d1"]
    rows, out = [{"text": text, "id": f"={n}"} for n, text in enumerate(texts)], tmp_path / "o.csv"
    for skipped in (0, len(texts)):
        summary = await run_rows(str, rows, message="text", key="id", out=out)
        assert summary.skipped == skipped
        written = {key: line["output"] for key, line in lines(out).items()}
        assert written == {f"'={n}": f"'{text}" for n, text in enumerate(texts)}


async def test_the_message_is_the_row_or_its_only_column(tmp_path):
    seen, lock = [], threading.Lock()
    (tmp_path / "a.csv").write_text("A,B\n1,2\n")

    async def rows():
        yield {"only": "one"}
        yield {"a": lock, "b": 2}

    await run_rows(seen.append, rows(), concurrency=1)
    await run_rows(seen.append, read_rows(tmp_path / "a.csv"))
    await run_rows(seen.append, [{"Text": "x", "n": 2}], message=" text")
    await run_rows(seen.append, [{"text": "x", "n": 2}], message=lambda r: {r["text"] * r["n"]})
    assert seen == ["one", {"a": lock, "b": 2}, {"a": "1", "b": "2"}, "x", {"xx"}]


@pytest.mark.parametrize("stored", [False, True])
async def test_no_row_sees_anothers_conversation(shout, model, store, stored):
    await run_rows(
        shout, questions(*"abc"), **COLUMNS, concurrency=1, store=(stored and store) or None
    )
    assert [len(request.messages) for request in model.requests] == [1, 1, 1]


@pytest.mark.parametrize("stored", [False, True])
async def test_one_budget_covers_all_rows_and_a_rerun_goes_on(shout, model, store, out, stored):
    options = {**COLUMNS, "out": out, "store": store if stored else None, "concurrency": 3}
    rows = questions(*"abcdefghij")
    for done in (4, 8, 10):
        summary = await run_rows(shout, rows, budget=Budget(requests=4), **options)
        assert (counts(summary), len(model.requests)) == ((done, 10 - done, 0, 0), done)
        assert len(lines(out)) == 10


async def test_a_loop_that_the_budget_stopped_keeps_its_draft_and_goes_on(shout, model, store, out):
    flow = CycleFlow([shout], cycles=3)
    options = {**COLUMNS, "out": out, "store": store}
    await run_rows(flow, questions("a"), budget=Budget(requests=2), **options)
    assert [lines(out)["k0"][name] for name in ("status", "output")] == ["incomplete", "A"]
    summary = await run_rows(flow, questions("a"), **options)
    assert (summary.completed, len(model.requests)) == (1, 3)


async def test_a_row_that_its_own_budget_stopped_is_not_paid_for_again(shout, model, out):
    flow = CycleFlow([shout], cycles=5, budget=Budget(requests=2))
    for _ in range(2):
        await run_rows(flow, questions("a"), **COLUMNS, out=out, budget=Budget(requests=99))
    assert (len(model.requests), lines(out)["k0"]["status"]) == (2, "incomplete")


async def test_a_row_that_a_callers_budget_stopped_goes_on(shout, out):
    async def batch(_):
        return await run_rows(CycleFlow([shout], cycles=3), questions("a"), **COLUMNS, out=out)

    assert (await as_agent(batch).call("", budget=Budget(requests=2))).output.incomplete == 1
    assert (await batch("")).completed == 1


async def test_a_mended_row_with_a_key_of_two_columns_is_in_a_table_once(shout, tmp_path):
    options = {"message": "question", "key": lambda row: (row["id"], 1), "out": tmp_path / "o.csv"}
    for text in "ab":
        await run_rows(shout, questions(text), **options)
    assert [line["output"] for line in lines(options["out"]).values()] == ["B"]


async def test_running_out_of_time_keeps_the_drafts(out):
    async def write(text):
        return "draft" if text == "a" else await anyio.sleep_forever()

    flow, budget = CycleFlow([write], cycles=2), Budget(seconds=0.2)
    summary = await run_rows(
        flow, questions(*"aaa"), **COLUMNS, out=out, concurrency=2, budget=budget
    )
    assert counts(summary) == (0, 3, 0, 0)
    assert sorted(line["output"] or "" for line in lines(out).values()) == ["", "draft", "draft"]


async def test_a_cancelled_batch_goes_on(store, out):
    ran = []

    async def step(text):
        ran.append(text)
        if ran == ["a", "b"]:
            scope.cancel()
            await anyio.sleep_forever()
        return text

    options = {**COLUMNS, "out": out, "store": store, "concurrency": 1}
    with anyio.CancelScope() as scope:
        await run_rows(step, questions(*"abc"), **options)
    assert [line["status"] for line in lines(out).values()] == ["completed", "incomplete"]
    assert (await run_rows(step, questions(*"abc"), **options)).completed == 3
    assert ran == ["a", "b", "b", "c"]


async def test_rows_share_the_options_of_a_call_and_a_limit_on_concurrency():
    running, most, events = 0, 0, []

    async def step(text):
        nonlocal running, most
        most = max(most, running := running + 1)
        await anyio.sleep(0.01)
        running -= 1
        assert (current_call().context, await ask("Why?")) == ("app", "because")

    options = {"context": "app", "human": lambda _: "because", "on_event": events.append}
    summary = await run_rows(step, questions(*"abcdef"), **COLUMNS, concurrency=3, **options)
    assert (summary.completed, most) == (6, 3)
    assert sum(isinstance(e, CallStarted) and e.path == "rows/step" for e in events) == 6


@pytest.mark.parametrize("stored", [False, True])
async def test_a_batch_inside_a_step_counts_there(shout, model, store, stored):
    async def outer(_):
        return (await run_rows(shout, questions(*"abc"), **COLUMNS)).completed

    options = {"store": store, "run_id": "outer"} if stored else {}
    for _ in range(1 + stored):
        result = await as_agent(outer).call(None, **options)
        assert (result.output, result.usage.requests, len(model.requests)) == (3, 3, 3)


async def test_a_cache_finds_each_row_whatever_the_order(shout, model, tmp_path):
    rows, cache = questions("a", "a", "b"), Cache(tmp_path / "cache")
    await run_rows(shout, rows, **COLUMNS, cache=cache)
    summary = await run_rows(shout, rows[::-1], **COLUMNS, cache=cache)
    assert (asked(model), summary.completed, summary.spent.requests) == (["a", "a", "b"], 3, 0)


async def test_a_row_is_not_searched_for_the_rejected_drafts_of_others(tmp_path, monkeypatch):
    searches = []
    monkeypatch.setattr(held, "holds", lambda *values: searches.append(values))
    flow = CycleFlow([str], observer=lambda draft: Verdict(int(draft) % 2), cycles=1)
    summary = await run_rows(flow, ({"n": n} for n in range(20)), out=tmp_path / "out.jsonl")
    assert (summary.completed, searches) == (10, [])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_nothing_is_kept_of_a_row_that_has_ended(tmp_path):
    sizes = []

    async def step(number):
        if number in (1500, 4500):
            gc.collect()
            sizes.append(len(gc.get_objects()))
        return [number]

    await run_rows(step, ({"n": n} for n in range(4501)), out=tmp_path / "out.jsonl")
    assert sizes[1] - sizes[0] < 1000
