"""Progress and reports show the task, each criterion, each candidate and who wrote it."""

import html
import io
import re
from dataclasses import replace

import pytest

from loopwright import (
    BestOf,
    Critic,
    CycleFlow,
    Escalate,
    Guard,
    Image,
    Panel,
    Progress,
    Retry,
    Writer,
    as_agent,
    current_call,
    read_result,
    report,
)
from loopwright.models import ModelError
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.cycles import findings
from tests.support.viewed import AWKWARD, Terminal, refine

pytestmark = pytest.mark.anyio


def candidate(_):
    return "dated" if "candidate 2" in current_call().path else "vague"


def review(request):
    draft = request.messages[0].text.rpartition("<draft>")[2]
    return findings("dated" in draft, "warm" in draft)


def not_empty(draft):
    return bool(draft)


def kit(warm="It is kind."):
    def down(_):
        raise ModelError("down")

    critic = Critic(model=ScriptedModel(review), criteria=["It has a date.", warm])
    small = Writer(model=ScriptedModel(candidate, name="small"))
    large = [ScriptedModel(down, attempts=1), ScriptedModel(["dated, warm"], name="large")]
    step = Escalate([BestOf(small, 2, judge=critic), Writer(model=large)])
    return CycleFlow([step], observer=Panel([not_empty, critic]), cycles=4, name="refine")


def words(page):
    """Return the text of a report before its timeline, without the times."""
    body = page.partition("<main>")[2].partition("Cost by step")[0]
    # A replay sends nothing, so its result has no requests.
    body = re.sub(r'<div class="requests".*?</section>', "", body, flags=re.DOTALL)
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())
    return re.sub(r"[\d.]+ m?s\b| run a\b", "", text)


async def test_plain_lines_show_the_kit():
    log = io.StringIO()
    await kit().call(["Invite them.", Image("data:image/png;base64,AAAA")], on_event=Progress(log))
    text = log.getvalue()
    assert re.findall("task: .*", text) == ["task: Invite them. [image]"]
    assert "candidate 1 by writer (small), score 0\n" in text
    assert "candidate 2 by writer (small), score 0.5\n" in text
    assert re.findall(r"cycle 1/panel\S*: ((?:pass|fail): .*)", text) == [
        "pass: not_empty",
        "pass: It has a date.",
        "fail: It is kind.",
    ]
    assert re.findall(r"so far\), by (.*)", text) == ["writer (small)"] * 2 + ["writer (large)"]


async def test_a_terminal_shows_the_kit(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    screen = Terminal()
    await kit().call("Invite them.", on_event=Progress(screen))
    await BestOf(str.upper, 2, judge=len).call("Shout.", on_event=Progress(screen))
    for shown in (
        "task: Invite them.",
        "✓✓✗  by writer (small)",
        "✓✓✓  by writer (large)",
        "✓ It is kind.",
        "task: Shout.",
        "candidate 2 by upper, score 6",
    ):
        assert shown in screen.text


@pytest.mark.parametrize("wrap", [lambda flow: flow, Retry])
async def test_a_report_shows_the_kit_whether_live_replayed_or_read(tmp_path, wrap):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        live = await wrap(kit()).call("Invite them.", store=store, run_id="a")
        others = await wrap(kit()).resume("a", store=store), await read_result("a", store=store)
    text = words(report(live))
    assert text.count("Task Invite them.") == 1
    assert "Cycle 1 by writer (small)" in text and "Cycle 3 by writer (large)" in text
    assert "Candidate 1 by writer (small) score 0 vague" in text
    assert "Candidate 2 by writer (small) score 0.5 chosen dated" in text
    assert "Observer pass not_empty pass It has a date. Why 1. fail It is kind. Why 2." in text
    for other in others:
        assert words(report(other)) == text
        assert [replace(r, duration=0) for r in other.history] == [
            replace(r, duration=0) for r in live.history
        ]


async def test_a_report_shows_candidates_outside_a_loop_and_those_that_failed(tmp_path):
    def write(task):
        if "candidate 3" in current_call().path:
            raise OSError("no ink")
        return candidate(task)

    flow = BestOf(write, 3, judge=as_agent("dated".__eq__, name="is_dated") >> float)
    async with SQLiteStore(tmp_path / "runs.db") as store:
        live = await flow.call("Invite them.", store=store, run_id="a")
        for result in (live, await read_result("a", store=store)):
            text = words(report(result))
            assert "Task Invite them." in text
            assert "Candidate 2 by write score 1 chosen dated" in text
            assert "Candidate 3 by write failed OSError: no ink" in text


async def test_tasks_and_criteria_stay_text():
    log = io.StringIO()
    result = await kit(AWKWARD).call(AWKWARD, on_event=Progress(log))
    tables = result.steps[-1]._repr_mimebundle_()["text/html"]
    for page in (report(result), tables):
        assert "&lt;img src=x&gt;" in page and "<img" not in page
    assert not re.search("[\x1b\x9b\u202e\ud800]", log.getvalue() + report(result) + tables)


async def test_a_task_that_a_guard_withholds_is_in_no_view(tmp_path):
    log = io.StringIO()
    flow = Guard(as_agent(lambda _: "card 4242") >> kit(), output=lambda _: None)
    async with SQLiteStore(tmp_path / "runs.db") as store:
        live = await flow.call("go", store=store, run_id="a", on_event=Progress(log))
        stored = await read_result("a", store=store)
    assert "card 4242" not in report(live) + report(stored) + log.getvalue()


async def test_a_report_is_still_a_text():
    page = report(await refine().call("go"))
    assert isinstance(page, str) and page.startswith("<!doctype html>")
