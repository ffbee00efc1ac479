"""Our own workloads and the soak still run, and their checks can fail. Nothing here is timed."""

import asyncio
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import PARTS
from benchmarks.bars import peer_bars, ratio, scaling_bars
from benchmarks.child import ROOT, ChildFailed, ask_once
from benchmarks.compare import FEWEST, ROUNDS, medians, take_turns
from benchmarks.echo import echo as repeat
from benchmarks.page import HEADLINES, SUMMARIES, write_docs, write_readme
from benchmarks.peers import PEERS
from benchmarks.sample import sample
from benchmarks.scaling import SCALES
from benchmarks.scenarios import SCENARIOS, Place
from benchmarks.soak.audit import Holdings, disagreements, leaks
from benchmarks.soak.editors import complaints
from benchmarks.soak.ledger import Account, Ledger
from benchmarks.soak.runs import Record
from benchmarks.waiting import sleeping, spending
from benchmarks.work import COLUMNS, WORKLOADS
from loopwright import Result
from tests.support.provider import Provider


@pytest.fixture(scope="module")
def echo():
    with Provider(repeat, keep=False) as provider:
        yield provider.url


def small(workload, url=""):
    w = WORKLOADS[workload]
    return replace(w, rounds=min(w.rounds, 3), runs=min(w.runs, 5), url=url)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_our_workloads_give_the_right_result(workload, echo):
    adapter = PEERS["loopwright"].adapters[workload]
    figures = asyncio.run(sample(adapter, small(workload, echo), workload == "durable"))
    assert figures.keys() == COLUMNS[workload].keys()


def test_the_workload_of_call_sync_gives_the_right_result(echo):
    figures = asyncio.run(sample(PEERS["loopwright-sync"].adapters["model"], small("model", echo)))
    assert figures.keys() == COLUMNS["model"].keys()


def test_a_peer_that_gives_a_wrong_reply_is_not_measured():
    adapter = PEERS["loopwright"].adapters["model"]
    with Provider() as provider:
        with pytest.raises(AssertionError, match="first reply is wrong"):
            asyncio.run(sample(adapter, small("model", provider.url)))
        provider.reset(lambda body: repeat(body) if provider.count == 1 else "Wrong.")
        with pytest.raises(AssertionError, match="counted .0., not 3"):
            asyncio.run(sample(adapter, small("model", provider.url)))


def test_a_first_call_is_measured_in_a_new_process(echo):
    figures = ask_once("-m", "benchmarks.first_call", "loopwright", "first", echo)
    assert figures.keys() == COLUMNS["first"].keys()


def test_the_scenarios_give_the_right_result(tmp_path, echo):
    place = Place(tmp_path, echo)
    for name in SCALES:
        asyncio.run(SCENARIOS[name](6, place))
    with pytest.raises(AssertionError):  # nothing of this size was recorded
        asyncio.run(SCENARIOS["replay"](7, place))


def test_a_slow_peer_is_sampled_throughout_and_a_broken_one_is_reported(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr("benchmarks.compare.monotonic", lambda: clock[0])

    def peer(name, seconds):
        def take():
            clock[0] += seconds
            order.append(name)
            return {"cpu_us": seconds}

        return take

    def broken():
        raise ChildFailed("no such module")

    found = take_turns({"fast": peer("fast", 0.001), "slow": peer("slow", 60), "broken": broken})
    assert [len(found[name]["samples"]) for name in ("fast", "slow")] == [ROUNDS, FEWEST]
    assert "slow" in order[len(order) // 2 :]
    assert found["broken"] == {"error": "no such module"}
    with pytest.raises(ChildFailed, match="ZeroDivisionError"):
        ask_once("-c", "1 / 0")


def made_up_results(ours, growth):
    def figures(workload, value):
        return medians([dict.fromkeys(COLUMNS[workload], value)] * 3)

    def scaled():
        large = {"wall_s": growth / 100, "cpu_s": growth, "grew_mb": growth / 10}
        large |= dict.fromkeys(["late_cpu", "late_bytes"], growth / 10)
        return {"small": {"wall_s": 0.01, "cpu_s": 1, "grew_mb": 0.1}, "large": large}

    return {"scaling": dict.fromkeys(SCALES, scaled())} | {
        workload: {
            name: figures(workload, {"loopwright": ours, "loopwright-sync": ours**2}.get(name, 100))
            for name, peer in PEERS.items()
            if peer.does(workload)
        }
        for workload in COLUMNS
    }


@pytest.mark.parametrize(("ours", "growth", "met"), [(1, 10, True), (400, 1000, False)])
def test_every_bar_can_be_met_and_missed(ours, growth, met):
    results = made_up_results(ours, growth)
    assert {bar.met for bar in [*peer_bars(results), *scaling_bars(results)]} == {met}


def test_a_run_fills_the_page_and_the_next_one_replaces_it(tmp_path):
    (tmp_path / "images").mkdir()
    page = shutil.copy(ROOT / "docs" / "performance.md", tmp_path / "performance.md")
    machine = dict.fromkeys(["date", "processor", "cpus", "system", "python", "sqlite", "load"])
    texts = []
    for ours in (1, 765, 1):
        report = {"machine": machine, "versions": {}, "results": made_up_results(ours, 10)}
        parts = {name: [ratio(name, ours, 100, "ms", 2)] for name in PARTS}
        write_docs(report, parts, tmp_path)
        chart = ElementTree.parse(tmp_path / "images" / "performance.svg").getroot()
        assert ("765" in chart.itertext()) == ("| 765 " in page.read_text("utf-8")) == (ours == 765)
        texts.append(page.read_text("utf-8"))
    assert texts[0] == texts[2]
    assert [text.count("2x **missed**") for text in texts] == [0, len(PARTS), 0]


def test_every_workload_has_a_place_on_the_page():
    shown = {workload for columns in SUMMARIES.values() for workload, _ in columns.values()}
    assert shown == COLUMNS.keys()


def test_a_run_fills_the_readmes_rows_for_its_workloads_alone(tmp_path):
    readme = shutil.copy(ROOT / "README.md", tmp_path / "README.md")
    write_readme(made_up_results(765, 10), readme)
    assert readme.read_text("utf-8").count("| 765 ") == len(HEADLINES)
    write_readme({"stream": made_up_results(1, 10)["stream"]}, readme)
    assert readme.read_text("utf-8").count("| 765 ") == len(HEADLINES) - 1


def run(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_command_measures_what_it_is_asked_for():
    done = run("benchmarks", "--only", "loopwright,bare-await", "--workload", "cycle", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["results"]["cycle"].keys() == {"loopwright", "bare-await"}
    assert "unknown name: 'nope'" in run("benchmarks", "--only", "nope").stderr


def test_the_workloads_of_waiting_give_the_right_result(tmp_path):
    tasks, _ = asyncio.run(sleeping(tmp_path / "sleeping.db", 5, 0.01))
    assert tasks == 0
    assert len(asyncio.run(spending(tmp_path, [20]))) == 1  # it checks the sum itself


def test_a_tiny_soak_holds():
    sizes = "--runs", "60", "--warm-up", "20", "--concurrency", "30", "--timeout", "2"
    done = run("benchmarks.soak", *sizes, "--adapters", "openai")
    assert done.returncode == 0, done.stdout + done.stderr
    for words in (
        "runs cancelled",
        "runs finished",
        "runs stored",
        "sleepers ",
        "editors stopped",
        "faults: stall",
        "Every invariant held",
    ):
        assert words in done.stdout


@pytest.mark.parametrize(
    ("seen", "complaint"),
    [
        ({"requests": 2, "replies": [(9, 1), (9, 2), (9, 2)]}, "never served"),
        ({"requests": 1, "replies": [(9, 1), (9, 2)]}, "uncounted"),
        ({"requests": 2, "replies": [(9, 1)]}, "no estimate"),
        ({"requests": 2, "replies": [(9, 1)], "hang_ups": 1}, ""),
    ],
)
def test_the_soak_notices_wrong_usage(seen, complaint):
    record = Record("run1x", "openai", False, None, **seen)
    found = list(disagreements(record, Account(2, [], [(9, 1), (9, 2)])))
    assert [complaint in each for each in found] == ([True] if complaint else [])


def test_the_soak_notices_a_folder_that_is_not_the_reported_draft():
    found = complaints("editor1a", Result("editor1a 1"), {}, {"editor1b/draft": ""})
    assert [each.partition(":")[0] for each in found] == [
        "a folder is not the reported draft",
        "a folder is not that of the output",
        "a draft holds another run's files",
    ]


def test_the_soak_notices_mixed_runs_and_leaks():
    ledger = Ledger(0)
    ledger.answer({"messages": [{"role": "user", "content": "run1x run2x"}]})
    assert ledger.mixed == [["run1x", "run2x"]]
    before = Holdings(1, 0, 0, 0, 100_000, 50)
    found = leaks(before, before._replace(threads=2, sockets=1, blocks=120_000), 10_000, 100)
    assert [each.split()[0] for each in found] == ["threads", "sockets", "blocks"]
