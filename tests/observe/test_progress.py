import gc
import io
import math
import threading
import tracemalloc

import anyio
import pytest

from loopwright import (
    BranchFlow,
    BroadcastFlow,
    CycleFlow,
    LLMAgent,
    MapFlow,
    Paused,
    Progress,
    Retry,
    SequentialFlow,
    Verdict,
    as_agent,
    ask,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.cancelling import every_cancellation
from tests.support.viewed import AWKWARD, Terminal, named, refine

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def _wide_terminal(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "120", "LINES": "30"}.items():
        monkeypatch.setenv(name, value)


async def drawn(screen, *texts):
    with anyio.fail_after(20):
        while not all(text in screen.text for text in texts):
            await anyio.sleep(0.02)


async def test_plain_lines_tell_the_cycles_the_cost_and_why_it_stopped():
    log = io.StringIO()
    flow = SequentialFlow([refine(), named("publish")], name="release")
    await flow.call("go", on_event=Progress(log))
    lines = log.getvalue().splitlines()
    assert lines[0] == "release: started"
    assert "release/refine: cycle 2 of 3, score 0.9 (242 tokens, $0.0220 so far)" in lines
    assert lines[-1].startswith("release is incomplete: in refine, the limit of 3 cycles was")
    assert lines[-1].endswith("363 tokens, $0.0330)")
    assert "\x1b" not in log.getvalue()


async def test_it_writes_to_standard_error_and_does_not_turn_streaming_on(capsys):
    streamed = []
    model = ScriptedModel(lambda request: streamed.append(request.on_text) or "Hello")
    await LLMAgent(name="bot", model=model).call("hi", on_event=Progress())
    out, err = capsys.readouterr()
    assert (out, streamed) == ("", [None])
    assert "bot finished: the model gave its answer" in err
    assert "cost unknown" in err


async def test_a_terminal_shows_the_tree_the_cycle_streamed_text_and_running_cost():
    screen = Terminal()

    async def reply(request):
        await request.on_text("Once upon")
        if len(request.messages) > 1:
            await drawn(screen, "cycle 2 of 2", "✓ cycle 1", "Once upon", "tokens, $")
        return "a time"

    writer = LLMAgent(name="writer", model=ScriptedModel(reply, price=(900, 900)))
    flow = SequentialFlow([CycleFlow([writer], cycles=2, name="tale")], name="book")
    result = await flow.call("go", on_event=Progress(screen))
    assert screen.text.splitlines()[-1].endswith(f"${result.usage.cost:.4f})")


async def test_a_map_has_a_bar_and_shows_only_some_of_its_items():
    screen = Terminal()

    async def item(number):
        if number == 0:
            raise ValueError("bad item")
        if number >= 50:
            await drawn(screen, "━" * 10 + "─" * 10 + " 50 of 100, 1 failed", "45 more running")

    flow = MapFlow(item, concurrency=None, errors="collect")
    result = await flow.call(range(100), on_event=Progress(screen))
    assert result.output[1:] == [None] * 99
    assert "ValueError: bad item" in screen.text


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
async def test_text_stays_text(kind):
    def fail(_):
        raise ValueError(AWKWARD)

    file = kind()
    flow = Retry(as_agent(fail, name="[/odd]"), attempts=2, wait=0)
    with pytest.raises(ValueError, match="evil"):
        await flow.call("go", on_event=Progress(file))
    shown = file.getvalue()
    assert '[bold]x[/] <img src=x> & "q" \\x1b[2J\\x9b31m \\u202eevil \\ud800 :smile:' in shown
    assert "[/odd]" in shown
    assert not any(code in shown for code in ("\x1b[2J", "\x9b", "\u202e", "\ud800"))


async def test_retries_and_tool_errors_get_a_line():
    log, attempts = io.StringIO(), iter([0, 1])
    agent = LLMAgent(name="bot", model=ScriptedModel([tool_call("missing"), "Sorry"]))
    flow = Retry(lambda _: 1 / next(attempts), wait=0) >> agent
    await flow.call("go", on_event=Progress(log))
    assert "retry: retrying after ZeroDivisionError" in log.getvalue()
    assert "missing: told the model: There is no tool" in log.getvalue()


@every_cancellation
async def test_a_cancelled_run_gives_the_terminal_back(cancel):
    screen, ready = Terminal(), anyio.Event()

    async def hang(_):
        ready.set()
        await anyio.sleep_forever()

    before = set(threading.enumerate())
    await cancel(SequentialFlow([hang]), "go", ready, on_event=Progress(screen))
    last = screen.text.splitlines()[-1]
    assert "it was cancelled" in last or "the run was aborted" in last
    assert screen.getvalue().rfind("\x1b[?25h") > screen.getvalue().rfind("\x1b[?25l") >= 0
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


async def test_the_view_steps_aside_while_a_person_answers():
    screen = Terminal()

    async def human(_):
        shown = screen.getvalue()
        return str(shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l"))

    async def after(answer):
        await drawn(screen, " after")
        return answer

    flow = SequentialFlow([ask, after])
    assert (await flow.call("Ready?", human=human, on_event=Progress(screen))).output == "True"


async def test_the_view_goes_on_beside_a_parked_question(tmp_path):
    screen = Terminal()

    async def busy(_):
        await drawn(screen, "? ask  Ready?")

    async with SQLiteStore(tmp_path / "runs.db") as store:
        with pytest.raises(Paused):
            await BroadcastFlow([ask, busy]).call("Ready?", store=store, on_event=Progress(screen))
    assert "broadcast paused: waiting for 1 answer" in screen.text
    assert "- ask" not in screen.text


async def test_steps_that_wait_for_an_answer_are_paused_and_not_cancelled(tmp_path):
    log = io.StringIO()
    async with SQLiteStore(tmp_path / "runs.db") as store:
        with pytest.raises(Paused):
            await SequentialFlow([ask]).call("Ready?", store=store, on_event=Progress(log))
    assert "sequence/ask: paused" in log.getvalue()
    assert "cancelled" not in log.getvalue()


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (BranchFlow(lambda _: "a", {"a": Retry(refine())}), "in refine, the limit of 3 cycles"),
        (MapFlow(lambda n: 1 / n, errors="collect"), "in map, 1 of 2 items failed"),
        (BroadcastFlow([len, abs], errors="collect"), "in broadcast, 1 of 2 steps failed"),
    ],
)
async def test_the_last_line_names_the_step_that_has_the_reason(step, reason):
    log = io.StringIO()
    await SequentialFlow([step]).call([0, 1], on_event=Progress(log))
    assert reason in log.getvalue().splitlines()[-1]


async def test_simultaneous_runs_each_get_their_own_last_line():
    screen = Terminal()
    progress = Progress(screen)

    async def wait(_):
        await drawn(screen, " one", " two")

    async with anyio.create_task_group() as tasks:
        for name in ("one", "two"):
            tasks.start_soon(lambda n=name: as_agent(wait, name=n).call(1, on_event=progress))
    assert "one finished" in screen.text
    assert "two finished" in screen.text


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
async def test_an_endless_cycle_takes_constant_memory_and_few_lines(kind):
    file, sizes = kind(), []

    def enough(number):
        if number in (1500, 4500):
            gc.collect()
            snapshot = tracemalloc.take_snapshot()
            ours = snapshot.filter_traces([tracemalloc.Filter(True, "*/loopwright/observe/*")])
            sizes.append(sum(trace.size for trace in ours.traces))
        return number == 4500

    step = as_agent(lambda number: number + 1, blocking=False)
    tracemalloc.start()
    try:
        await CycleFlow([step], cycles=math.inf, until=enough).call(0, on_event=Progress(file))
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000
    assert file.getvalue().count("\n") < 3000
    assert kind is Terminal or "lines left out" in file.getvalue()


async def test_a_large_map_is_summed_up_in_plain_lines():
    log = io.StringIO()
    flow = MapFlow(as_agent(lambda n: 1 / n, name="invert", blocking=False), errors="collect")
    await flow.call(range(3000), on_event=Progress(log))
    assert "map/item 1/invert: failed: ZeroDivisionError" in log.getvalue()
    assert log.getvalue().count("\n") < 30


@pytest.mark.parametrize(("term", "encoding"), [("dumb", "utf-8"), ("xterm", "ascii")])
async def test_a_terminal_that_cannot_draw_gets_plain_lines(monkeypatch, term, encoding):
    monkeypatch.setenv("TERM", term)
    screen = type("Old", (Terminal,), {"encoding": encoding})()
    await named("café").call("go", on_event=Progress(screen))
    assert screen.getvalue().startswith(("café: started\n", "caf?: started\n"))
    assert screen.getvalue().isascii() == (encoding == "ascii")


def fails_or_meets_its_cap():
    loop = CycleFlow([lambda n: n / n], until=lambda n: False, name="loop")
    return MapFlow(loop, errors="collect")


@pytest.mark.parametrize(
    ("flow", "start"),
    [
        (
            fails_or_meets_its_cap(),
            "map is incomplete: 1 of 2 items failed and 1 is incomplete; in loop, the limit of 1",
        ),
        (
            Retry(fails_or_meets_its_cap()) >> len,
            "sequence is incomplete: in map, 1 of 2 items failed and 1 is incomplete; in loop,",
        ),
        (
            MapFlow(lambda n: 1 / n, errors="collect") >> as_agent(str) >> refine(),
            "sequence is incomplete: in map, 1 of 2 items failed; in refine, the limit of 3",
        ),
        (
            CycleFlow([lambda _: [0, 1], MapFlow(lambda n: 1 / n, errors="collect")], cycles=3),
            "cycle is incomplete: in map, 1 of 2 items failed; the limit of 3 cycles",
        ),
    ],
)
async def test_no_other_reason_hides_a_failed_item_from_the_last_line(flow, start):
    log = io.StringIO()
    await flow.call([0, 1], on_event=Progress(log))
    assert log.getvalue().splitlines()[-1].startswith(start)


async def test_it_says_that_a_single_cycle_left_the_feedback_unused():
    log = io.StringIO()
    flow = CycleFlow([str.upper], observer=lambda draft: Verdict(False, "Shorter."))
    await flow.call("go", on_event=Progress(log))
    assert "1 cycle was reached, so no cycle acted on the feedback" in log.getvalue()
