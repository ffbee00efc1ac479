import pytest

from loopwright import CycleFlow, StoppedByLimit, StoppedBySignal
from tests.support.cycles import says, write

pytestmark = pytest.mark.anyio

SIGNALS = ["done", "Straße", "[OK]", "==OK==", "LGTM:", "✅"]


async def breaks(reply, match):
    flow = CycleFlow([write], observer=says(reply), break_signals=SIGNALS, break_match=match)
    result = await flow.call("")
    assert result.completed == isinstance(result.stopped, StoppedBySignal)
    return result.completed


@pytest.mark.parametrize(
    ("match", "reply", "expected"),
    [
        ("contains", "keep going", False),
        ("contains", "Well done", True),
        ("contains", "No faults found in any of it. Done.", True),
        ("contains", "STRASSE", True),
        ("first-line", "Good.\nDone", False),
        ("first-line", "", False),
        ("any-line", "Good.\r\n> Done!", True),
        ("any-line", "Good.\n[ok] ship it", True),
        ("any-line", "Good.\nAlmost done", False),
        ("any-line", "Done? Let me see.\nDone.", True),
        ("exact", "  DONE\n", True),
        ("exact", "Done.", False),
    ],
)
async def test_break_match(match, reply, expected):
    assert await breaks(reply, match) == expected


@pytest.mark.parametrize("match", ["first-line", "any-line"])
async def test_a_line_that_starts_with_the_signal_approves(match):
    replies = [
        "\n**Done.** Nice work",
        "## 1. _done_",
        "Done. No changes needed.",
        "Done: no faults",
        "Done. Not bad!",
        "Done? Yes.",
        "Done. Anything else?",
        '{"done": true}',
        "==OK==",
        "==OK==, ship it",
        "LGTM:ship it",
        "✅Good",
    ]
    assert [reply for reply in replies if not await breaks(reply, match)] == []


@pytest.mark.parametrize("match", ["first-line", "any-line"])
async def test_a_line_that_asks_denies_or_runs_on_does_not_approve(match):
    replies = [
        "This is not done",
        "Doneness is far off",
        "Done-ish",
        "Done? Not yet.",
        "**Done**? Hardly.",
        "Done: no",
        "**Done:** No, it is too long",
        "Done - not quite",
        "done=False",
        '{"done": false, "feedback": "Shorter."}',
        "- [ ] Done",
        "~~Done~~",
        "❌ Done",
        "==OK==ish, but no",
        "[OK]?",
    ]
    assert [reply for reply in replies if await breaks(reply, match)] == []


async def test_no_signals_never_break_and_one_string_is_one_signal():
    result = await CycleFlow([write], observer=says("done"), break_signals=()).call("")
    assert (result.stopped, result.completed) == (StoppedByLimit(1), True)
    flow = CycleFlow(write, observer=says("go on", "ok"), break_signals="ok", cycles=2)
    result = await flow.call("")
    assert (result.stopped, result.cycles) == (StoppedBySignal("ok"), 2)
