import csv
import json
import re
import signal
import time

import pytest

from loopwright.cli import bar

APP = """
import asyncio, itertools
from dataclasses import dataclass
from pathlib import Path

from loopwright import CycleFlow, LLMAgent, Result, Usage, Verdict, ask, current_cycle
from loopwright.testing import ScriptedModel


def reply(request):
    with open("paid", "a") as log:
        log.write(request.messages[-1].text + "\\n")
    return request.messages[-1].text.upper()


shout = LLMAgent(name="shout", model=ScriptedModel(reply, price=(1000, 1000)))


async def moody(text):
    print("noise")
    if text == "bad":
        raise ValueError("no \\x1b[2J good")
    return await ask("Sure?") if text == "ask" else text


async def slow(text):
    result = await shout.call(text)
    if text == "b" and not Path("go").exists():
        Path("waiting").touch()
        await asyncio.sleep(100)
    await asyncio.sleep(0.15)
    return result


@dataclass
class Order:
    count: int


def double(order: Order):
    return order.count * 2


def square(number: int):
    return number * number


async def count_up(_):
    return Result(current_cycle().number, usage=Usage(1, 1, 0, 1, 0.01))


async def one(_):
    return Result(1, usage=Usage(1, 1, 0, 1, 0.02))


loop = CycleFlow([count_up], observer=lambda n: Verdict(False, score=n), cycles=3)


def score(output, row):
    return output >= int(row["Needs"])
"""
COLUMNS = ["--message", "question", "--key", "id"]
EVAL = ["eval", "rows.py:loop", "rows.py:one", "--rows", "cases.csv", "--scorer", "rows.py:score"]


@pytest.fixture(autouse=True)
def cases(folder):
    (folder / "rows.py").write_text(APP)

    def write(*questions):
        lines = (f"{n};{text};{min(n + 1, 2)}\r\n" for n, text in enumerate(questions))
        (folder / "cases.csv").write_bytes(
            f"ID;Question;Needs\r\n{''.join(lines)}".encode("utf-16")
        )

    write("a", "b", "c")
    return write


def batch(flow, *more, out="out.jsonl"):
    return ["batch", f"rows.py:{flow}", "cases.csv", *COLUMNS, "--out", out, *more]


def outputs(folder):
    lines = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    return sorted((line["key"], line["output"]) for line in lines)


def paid(folder):
    return sorted((folder / "paid").read_text().split())


def test_a_batch_goes_on_under_a_new_budget_and_after_a_row_is_mended(command, folder, cases):
    code, out, _ = command(*batch("shout", "--max-requests", "2"))
    assert (code, out.split(";")[0]) == (4, "2 completed, 1 cut short, 0 paused, 0 failed")
    assert command(*batch("shout")).code == 0
    cases("a", "mended", "c")
    code, out, err = command(*batch("shout"))
    assert (code, err) == (0, "2 rows had ended in out.jsonl already.\n")
    assert re.fullmatch(r"3 completed, .* 0 failed; 3 requests, \d+ tokens, \$0\.\d+\n", out)
    assert outputs(folder) == [("0", "A"), ("1", "MENDED"), ("2", "C")]
    assert paid(folder) == ["a", "b", "c", "mended"]


def test_a_paused_row_is_answered_with_resume(command, folder, cases):
    cases("=a", "ask", "bad")
    arguments = batch("moody", "--store", "runs.db", out="out.csv")
    code, out, err = command(*arguments)
    assert (code, out.split(";")[0]) == (1, "1 completed, 0 cut short, 1 paused, 1 failed")
    assert "Row 2 failed: ValueError: no \\x1b[2J good" in err
    assert "loopwright resume rows.py:moody RUN_ID --store runs.db --answer" in err

    def rows():
        with open(folder / "out.csv", encoding="utf-8-sig", newline="") as file:
            return {row["key"]: row for row in csv.DictReader(file)}

    cases("=a", "ask", "good")
    assert command(*arguments).code == 3
    run_id, question = rows()["1"]["run_id"], rows()["1"]["error"].split(": ")[1]
    command("resume", "rows.py:moody", run_id, "--store", "runs.db", "--answer", question, "yes")
    assert command(*arguments).code == 0
    assert {key: row["output"] for key, row in rows().items()} == {
        "0": "'=a",
        "1": "yes",
        "2": "good",
    }


def test_ctrl_c_and_the_same_command_go_on(spawn, command, folder):
    arguments = batch("slow", "--store", "runs.db", "--concurrency", "1")
    process, deadline = spawn(*arguments), time.monotonic() + 60
    while not (folder / "waiting").exists():
        assert time.monotonic() < deadline and process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out.split(";")[0]) == (
        130,
        "1 completed, 1 cut short, 0 paused, 0 failed",
    )
    assert "Run the same command again" in err
    (folder / "go").touch()
    assert command(*arguments).code == 0
    assert (outputs(folder), paid(folder)) == (
        [("0", "A"), ("1", "B"), ("2", "C")],
        ["a", "b", "c"],
    )


def test_progress_gives_the_cost_and_the_time_left(command, folder, monkeypatch):
    monkeypatch.setattr(bar, "_SECONDS_BETWEEN_LINES", 0.02)
    (folder / "go").touch()
    err = command(*batch("slow", "--concurrency", "1")).err
    assert re.search(r"^[12] of 3 rows, \d+ tokens, \$0\.\d+, about \d+ s left$", err, re.MULTILINE)
    assert command(*batch("slow", "-q", out="quiet.jsonl")).err == ""


def test_a_cell_or_a_row_becomes_the_type_that_the_flow_takes(command, folder):
    (folder / "n.csv").write_text("id,count\n1,3\n2,many\n")
    for flow, more, expected in [("double", [], 6), ("square", ["--message", "count"], 9)]:
        code, _, err = command("batch", f"rows.py:{flow}", "n.csv", "--out", "out.jsonl", *more)
        assert (code, outputs(folder)) == (1, [(1, expected), (2, None)])
        assert "Row 2 failed: ConfigError" in err
        (folder / "out.jsonl").unlink()


def test_a_list_with_no_header_loses_no_row(command, folder):
    (folder / "list.txt").write_text("What is it?\nWho wrote it?\n")
    arguments = ["batch", "rows.py:shout", "list.txt", "--out", "out.jsonl"]
    code, _, err = command(*arguments)
    assert (code, "--no-header" in err) == (2, True)
    assert command(*arguments, "--no-header").code == 0
    assert outputs(folder) == [(1, "WHAT IS IT?"), (2, "WHO WROTE IT?")]


def test_an_edited_flow_is_refused_until_the_command_says_what_to_do(command, folder):
    assert command(*batch("shout")).code == 0
    edited = batch("shout", "--set", "system_prompt=Be loud.")
    code, _, err = command(*edited)
    assert (code, "--if-changed redo" in err) == (2, True)
    for choice, requests in [("keep", 3), ("redo", 6)]:
        assert (command(*edited, "--if-changed", choice).code, len(paid(folder))) == (0, requests)


def test_a_star_sends_the_whole_row(command, folder):
    assert command(*batch("shout", "--message", "*")).code == 0
    assert json.loads(outputs(folder)[0][1]) == {"ID": "0", "QUESTION": "A", "NEEDS": "1"}


def test_a_cache_serves_run_and_batch(command, folder):
    assert command("run", "rows.py:shout", "x", "--cache", "c", "--cache-mode", "replay").code == 2
    for out in ("first.jsonl", "second.jsonl"):
        assert command("run", "rows.py:shout", "x", "--cache", "c").out == "X\n"
        assert command(*batch("shout", "--cache", "c", out=out)).code == 0
    assert paid(folder) == ["a", "b", "c", "x"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (batch("shout", "--message", "questoin"), "Did you mean 'question'?"),
        (batch("shout", "--key", "needs"), "Rows 2 and 3 have the same key"),
        (batch("shout", out="cases.csv"), "is not a batch's output"),
        (batch("shout", "--cache-mode", "replay"), "--cache-mode needs a folder"),
        (batch("shout", "--store", "missing/runs.db"), "There is no folder missing"),
        (["batch", "rows.py:shout", "empty.csv", "--out", "o.csv"], "empty.csv has no rows"),
        ([*EVAL, "--scorer", "rows.py"], "Name the scorer too"),
        ([*EVAL, "--scorer", "rows.py:reply"], "scorer must take two arguments"),
        ([*EVAL, "rows.py:loop"], "named twice"),
    ],
)
def test_misuse_is_refused_before_anything_is_paid(command, folder, arguments, cause):
    (folder / "empty.csv").touch()
    code, out, err = command(*arguments)
    assert (code, out, cause in err, (folder / "paid").exists()) == (2, "", True, False), err


def test_eval_prints_tables_and_the_answer(command, folder, cases):
    cases(*"abcdefghij")
    code, out, err = command(*EVAL, *COLUMNS, "--html", "eval.html")
    assert (code, err) == (0, "The report is in eval.html\n")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "loop 100.0% 72.2% to 100.0% $0.0300 0 0" in lines
    assert "2 100.0% 72.2% to 100.0% 2 9 0 $0.0200" in lines
    assert lines[0] == "loop scores best, 100.0%, clearly above one."
    assert "\nRevising lifts loop from 10.0% to 100.0% by cycle 2;" in out
    assert "\nAt equal cost, loop capped at 2 cycles beats one: +90.0 points" in out
    assert lines[0] in (folder / "eval.html").read_text(encoding="utf-8")


def test_eval_gives_json_and_an_exit_code(command):
    code, out, err = command(*EVAL, "--json", "--fail-under", "0.5", "--repeats", "2")
    found = json.loads(out)
    assert (code, err) == (0, "")  # only the first flow can fail a gate
    assert [cap["cost"] for cap in found["flows"]["loop"]["by_cycle"]] == [0.06, 0.12, 0.18]
    assert found["flows"]["one"]["scores"] == {"1": 1, "2": 0, "3": 0}
    [compared] = found["comparisons"]
    assert (compared["wins"], compared["cycles"], compared["p_value"]) == (2, [2, None], 0.5)
    code, _, err = command(*EVAL, "--fail-under", "1.5")
    assert (code, err) == (1, "loop scores 1, which is under 1.5.\n")
    code, out, _ = command(*EVAL, "--max-requests", "4", "--concurrency", "1")
    assert (code, "The budget cut" in out) == (4, True)
