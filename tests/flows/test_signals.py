import pytest

from loopwright import CycleFlow, LoopwrightWarning, StoppedByLimit, StoppedBySignal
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


async def ends(reply, **options):
    return (await CycleFlow([write], observer=says(reply), **options).call("")).completed


async def test_by_default_a_signal_that_is_meant_ends_the_loop():
    replies = [
        "Reads nicely, so we're done here.",
        "That rewrite did it, and we are done.",
        "I looked for a hole in the proof and failed. Done.",
        "- [x] Add a summary\n- [x] Cut the jargon\n\nDone.",
        "Urteil: done",
        "Done! It is clear and warm but not gushing, and the dates are right.",
        "The letter is done and can go out.",
        "Neither part needs more work. Done.",
        "I couldn't find any errors. Done.",
        "**Decision:** done\n\nThe summary is clear.",
        "Both of my concerns have been addressed; you may stop now.",
        '{"done": true, "issues": []}',
        "Well done, nothing to change.",
        "Done. Optionally, add an example.",
        "Das passt. Done.",
        "写得很好。done",
        '{"result": "done", "comments": null}',
        '{"status": "done", "feedback": ""}',
        "<decision>\ndone\n</decision>",
        "It reads well, and so: done",
        "Done 🎉 ready to publish",
        "Done, thank you for the edits.",
        "Result → done",
        "It is all there, hence: done",
        "Done. Let me know if you need more.",
        "DONE. This version resolves the rounding bug.",
        "It wasn't ready before, and now it is. Done.",
        "<think>Does it need a date? No, it has one.</think>\n\ndone",
        "Done. I see no inconsistencies.",
        "The previous attempt was too stiff, but the new wording sings. Done.",
        "Done. It has only the steps that matter, and it is still friendly.",
        "Done. The timetable gives both platforms.",
        "It shows well why the naive sort fails. Done.",
        "Done. It's brief, but it covers the ground.",
        "Clear.\n\nOptional ideas:\n- Add a map.\n- Cut the pun.\n\nDone.",
    ]
    assert [reply for reply in replies if not await ends(reply)] == []


async def test_by_default_a_signal_that_is_not_meant_is_feedback():
    replies = [
        "We aren't quite done",
        "Stop and look at the brief again. It wants a good rhyme.",
        "You called it done without a test.",
        "Act one is done, whereas act two needs a villain.",
        "Were it not for the dead link, I would say done.",
        "Send the table again before I mark it done.",
        "Done (yes/no): no",
        "- [x] Title\n- [ ] Sources\n\nThen I will say\n\nDONE",
        "Christophe has no motive.",
        "Is this really done?",
        "Are we done",
        "Done, once the dates are in order.",
        "Cut the last line and you're done.",
        "Done, but the title is wrong.",
        "Two typos remain. Done.",
        "Stop padding every sentence",
        "Title: done\nSources: missing",
        "Use a loop:\n```sh\nfor f in *; do echo $f\ndone\n```",
        "Noch nicht done.",
        '{"status": "done", "notes": "", "feedback": "Fix the date."}',
        "<verdict>done</verdict><feedback>The date is wrong.</feedback>",
        "<title>done</title><body>missing</body>",
        "Done ✅ but the link is broken",
        "**Done:** ❌",
        "It is too soon to stop.",
        "Done. It fixes the first bug but adds another.",
        "Done, thanks for the edits. Two typos remain.",
        "<think>It reads well. Done.</think>\n\nA good title would help.",
        "DONE. The second figure is unsupported.",
        "DONE. I cannot accept the omission.",
        "DONE. It doesn't cover refunds.",
        "Done. Nice map, but the legend isn't clear.",
        "Done. The typo was not fixed.",
        "Done. Optional: add a map. The price is wrong.",
        "With a better title, it's done.",
        "When the sums agree I will write:\nDone",
        "Verdict: done\n\nIt is clear, concise and good. You must remove the password.",
    ]
    assert [reply for reply in replies if await ends(reply)] == []


@pytest.mark.parametrize(
    ("signal", "reply", "expected"),
    [
        ("approved", "The draft is APPROVED for release.", True),
        ("APPROVED", "Approved.\n\nIt names the three causes.", True),
        ("APPROVED", "Approved with minor changes.", False),
        ("APPROVED", "It cannot be approved.", False),
        ("APPROVED", "Unapproved", False),
        ("APPROVED", "The log is too chatty.\n\n## Verdict\n**APPROVED**", True),
        ("APPROVED", "The log is too chatty. APPROVED", False),
        ("LGTM", "LGTM. It retries when the socket is broken.", True),
        ("LGTM", "Clean, correct and well tested. One name is vague.\nLGTM", True),
        ("LGTM", "Clean. It leaks a socket.\nLGTM", False),
        ("ACCEPT", "I am glad to accept this manuscript.", True),
        ("TERMINATE", "The report was saved TERMINATE", True),
        ("no changes needed", "I read it twice: No changes needed.", True),
        ("<ok/>", "Fine. <OK/>", True),
        ("通过", "审核通过。", True),
        ("通过", "审核不通过。", False),
    ],
)
@pytest.mark.either_loop
async def test_the_default_rule_holds_for_any_signal(signal, reply, expected):
    assert await ends(reply, break_signals=[signal]) == expected


@pytest.mark.parametrize(
    "reply",
    [
        "Well done!",
        "Stop! That number came from nowhere.",
        "Merge the two lists and it's done.",
        "The verse doesn't scan. Done.",
        "The map is done. The legend comes from another city.",
        "It is a long way from DONE.",
        "Select the rows with state = 'done'; the others are noise.",
        "Three more tweaks, then done.",
    ],
)
async def test_a_doubtful_reply_is_feedback_and_warns_without_being_quoted(reply):
    with pytest.warns(LoopwrightWarning, match="taken as feedback") as caught:
        assert not await ends(reply)
    assert reply not in str(caught[0].message)


async def test_contains_is_the_literal_rule():
    assert await ends("Not done yet", break_match="contains")


async def test_no_signals_never_break_and_one_string_is_one_signal():
    result = await CycleFlow([write], observer=says("done"), break_signals=()).call("")
    assert (result.stopped, result.completed) == (StoppedByLimit(1), True)
    flow = CycleFlow(write, observer=says("go on", "ok"), break_signals="ok", cycles=2)
    result = await flow.call("")
    assert (result.stopped, result.cycles) == (StoppedBySignal("ok"), 2)
