"""What a batch's `out` holds, and the files that it refuses to overwrite."""

import asyncio
import csv

import anyio
import pytest

from loopwright import BroadcastFlow, ConfigError
from loopwright.datasets import evaluate, read_rows, run_rows

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]

COLUMNS = {"message": "text", "key": "id"}


@pytest.fixture(params=["out.jsonl", "out.csv", "out.tsv"])
def out(request, tmp_path):
    return tmp_path / request.param


def month(name, count=4):
    return [{"id": f"r{n}", "text": f"{name} {n}", "other": f"o{n}"} for n in range(count)]


def column(path, name):
    return [row.get(name) for row in read_rows(path)]


async def test_rows_come_with_their_columns_in_the_inputs_order(out):
    last_has_ended = anyio.Event()

    async def step(row):
        if row["id"] == "r3":
            last_has_ended.set()
        await last_has_ended.wait()
        return row.pop("text").upper()

    await run_rows(step, month("may"), key="id", out=out)
    first, *_ = read_rows(out)
    assert list(first)[:6] == ["key", "id", "text", "other", "status", "output"]
    assert column(out, "text") == [f"may {n}" for n in range(4)]
    assert column(out, "output") == [f"MAY {n}" for n in range(4)]
    assert list(out.parent.iterdir()) == [out]


async def test_a_later_run_has_todays_order_and_columns_and_keeps_other_rows_in_place(out):
    rows = month("may")
    await run_rows(str.upper, rows, **COLUMNS, out=out)
    changed = [{"id": "r2", "text": "mended", "label": "x"}, rows[3] | {"other": "new"}]
    assert (await run_rows(str.upper, changed, **COLUMNS, out=out)).skipped == 1
    assert column(out, "output") == ["MAY 0", "MAY 1", "MENDED", "MAY 3"]
    assert [each or "" for each in column(out, "other")] == ["o0", "o1", "", "new"]
    await run_rows(str.upper, changed[::-1], **COLUMNS, out=out)
    assert column(out, "key") == ["r0", "r1", "r3", "r2"]


async def test_an_input_column_never_hides_a_result(out):
    rows = [{"text": "a", "Status": "open", "output": "mine", "usage": "low", "version": "9"}]
    for skipped in (0, 1):
        assert (await run_rows(str.upper, rows, message="text", out=out)).skipped == skipped
        [row] = read_rows(out)
        assert (row["input.Status"], row["input.output"]) == ("open", "mine")
        assert (row["status"], row["output"]) == ("completed", "A")


async def test_input_text_stays_text_and_amounts_stay_numbers(tmp_path):
    rows, out = [{"=name": "=1+1", "amount": "-5.20", "n": -3, "sum": "-1+2"}], tmp_path / "o.csv"
    for _ in range(2):
        await run_rows(lambda row: row["n"], rows, out=out)
        with out.open(encoding="utf-8-sig", newline="") as file:
            header, cells = csv.reader(file)
        assert (header[1], cells[1:6]) == ("'=name", ["'=1+1", "-5.20", "-3", "'-1+2", "completed"])
        assert cells[6] == "-3"


@pytest.mark.parametrize("key", ["id", None])
@pytest.mark.parametrize("shared", [0, 1])
async def test_a_second_file_does_not_overwrite_the_first_ones_results(out, key, shared):
    options = {"message": "text", "key": key, "out": out}
    await run_rows(str.upper, month("may"), **options)
    before, second = out.read_bytes(), month("may")[:shared] + month("june")[shared:]
    for choice in ("refuse", "keep"):
        with pytest.raises(ConfigError, match=r"output of other rows.*another file.*redo"):
            await run_rows(str.upper, second, if_changed=choice, **options)
    assert out.read_bytes() == before
    await run_rows(str.upper, second, if_changed="redo", **options)
    assert column(out, "output") == [row["text"].upper() for row in second]


@pytest.mark.parametrize(("first", "second"), [("id", None), (None, "id"), ("id", "other")])
async def test_going_on_with_another_key_is_refused(out, first, second):
    await run_rows(str.upper, month("may"), message="text", key=first, out=out)
    before = out.read_bytes()
    with pytest.raises(ConfigError, match="under other keys"):
        await run_rows(str.upper, month("may")[1:], message="text", key=second, out=out)
    assert out.read_bytes() == before


async def stumble(number, *_):
    await asyncio.sleep(0)
    if number == 5:
        helper = asyncio.create_task(asyncio.sleep(5))
        helper.cancel()
        await helper
    return True


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("flow", [stumble, BroadcastFlow([stumble, str])])
async def test_a_stray_cancellation_fails_its_row_alone(flow):
    rows = [{"n": n} for n in range(100)]
    summary = await run_rows(flow, rows)
    assert (summary.completed, summary.failed) == (99, 1)
    assert "CancelledError" in summary.errors["6"]


@pytest.mark.filterwarnings("ignore::loopwright.LoopwrightWarning")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("flow", "scorer"), [(stumble, lambda *_: True), (int, stumble)])
async def test_a_stray_cancellation_costs_an_evaluation_one_row(flow, scorer):
    found = await evaluate({"f": flow}, [{"n": n} for n in range(100)], scorer=scorer)
    assert (found.rows, found["f"].failed) == (100, 1)
