"""The folder holds the draft that the result reports, in every kind of flow."""

import anyio
import pytest

from loopwright import (
    BestOf,
    BroadcastFlow,
    CycleFinished,
    CycleFlow,
    Deny,
    Fallback,
    Flow,
    Graph,
    Guard,
    MapFlow,
    Race,
    Retry,
    SequentialFlow,
    StoppedByStall,
    Timeout,
    Verdict,
    Workspace,
    WorkspaceError,
    as_agent,
    current_cycle,
    node,
    partial_result,
)
from tests.support.folders import coder, four_tests, here, make, texts, writes

pytestmark = pytest.mark.anyio


@pytest.fixture
def repo(tmp_path):
    return make(tmp_path / "repo", {"code": "0"})


async def test_the_best_cycle_is_left_on_disk_without_what_the_judge_wrote(repo):
    events = []
    flow = CycleFlow([coder(2, 3, 1)], observer=four_tests, cycles=3, returns="best")
    result = await flow.call("fix", workspace=repo, on_event=events.append)
    assert (result.score, result.output, texts(repo)) == (3, "wrote 3", {"code": "3"})
    assert result.changes.files == ("code",)
    assert "\n+3\n" in result.changes.diff
    assert [each.changes.diff.split("\n+")[-1][0] for each in result.history] == ["2", "3", "1"]
    told = [event.changes for event in events if isinstance(event, CycleFinished)]
    assert told == [each.changes for each in result.history]


async def test_revising_the_best_starts_from_its_files(repo):
    found = []

    def step(message):
        found.append((here() / "code").read_text())
        (here() / "code").write_text("312"[len(found) - 1])

    await CycleFlow([step], observer=four_tests, cycles=3, revise="best").call("", workspace=repo)
    assert found == ["0", "3", "3"]
    assert texts(repo) == {"code": "2"}


async def test_candidates_work_in_copies_and_only_the_winner_is_applied(repo):
    folders = []

    async def candidate(message):
        folders.append(here())
        number = len(folders)
        assert texts(here()) == texts(repo) == {"code": "0"}
        make(here(), {"code": "142"[number - 1], f"by {number}": ""})

    result = await BestOf(candidate, 3, judge=four_tests).call("fix", workspace=repo)
    assert (result.completed, texts(repo)) == (True, {"code": "4", "by 2": ""})
    assert len(set(folders)) == 3
    assert not any(folder.exists() for folder in folders)


async def test_failed_attempts_and_the_losers_of_a_race_leave_nothing(repo):
    fails = SequentialFlow([writes({"junk": ""}), writes({"more": ""}, "bad", OSError())])

    async def slow(message):
        make(here(), {"slow": ""})
        await anyio.sleep_forever()

    flow = Fallback([Retry(fails, 2, wait=0), Race([slow, fails, writes({"good": ""})])])
    await flow.call("", workspace=repo)
    assert texts(repo) == {"code": "0", "good": ""}


async def test_parallel_branches_are_merged_line_by_line(tmp_path):
    repo = make(tmp_path, {"text": "a\nb\nc\nd\ne\n"})

    def capital(letter):
        path = here() / "text"
        path.write_text(path.read_text().replace(letter, letter.upper()))
        make(here(), {letter: "", "same": "in both"})

    await MapFlow(capital).call(["a", "e"], workspace=repo)
    assert texts(repo) == {"text": "A\nb\nc\nd\nE\n", "a": "", "e": "", "same": "in both"}


@pytest.mark.parametrize("other", [{"new": "2"}, {"new/inner": ""}, {"code": "2"}])
@pytest.mark.either_loop
async def test_a_clash_is_an_error_and_applies_nothing(repo, other):
    flow = BroadcastFlow([writes({"new": "1", "code": "1", "one": ""}, "a"), writes(other, "b")])
    with pytest.raises(WorkspaceError, match=r"branches changed '(new|code)' in different ways"):
        await flow.call("", workspace=repo)
    assert texts(repo) == {"code": "0"}


async def test_an_abort_leaves_the_last_whole_draft(repo):
    waiting = anyio.Event()

    async def step(message):
        make(here(), {"code": str(current_cycle().number)})
        return "draft"

    async def stall(message):
        if current_cycle().number == 3:
            make(here(), {"half": ""})
            waiting.set()
            await anyio.sleep_forever()
        return message

    async with CycleFlow([step, stall], observer=four_tests, cycles=4).start(
        "", workspace=repo
    ) as run:
        await waiting.wait()
        run.abort()
        result = await run.result()
        assert texts(repo) == {"code": "2"}
    assert result.changes == result.history[-1].changes


async def test_rivals_that_are_aborted_before_one_wins_are_not_mixed(repo):
    started = []
    both = anyio.Event()

    async def stall(message):
        started.append(message)
        if len(started) == 2:
            both.set()
        await anyio.sleep_forever()

    rivals = [SequentialFlow([writes({name: ""}, name), stall]) for name in "ab"]
    async with Race(rivals).start("", workspace=repo) as run:
        await both.wait()
        run.abort()
        assert (await run.result()).output == "b"
    assert texts(repo) == {"code": "0", "b": ""}


async def test_a_failure_leaves_the_files_of_the_steps_that_finished(repo):
    flow = SequentialFlow([writes({"whole": ""}), writes({"half": ""}, "bad", KeyError())])
    with pytest.raises(KeyError) as raised:
        await flow.call("", workspace=repo)
    assert partial_result(raised.value).changes.files == ("whole",)
    assert texts(repo) == {"code": "0", "whole": ""}


async def test_work_that_a_guard_denies_leaves_no_files(repo):
    result = await Guard(writes({"a": ""}), output=[lambda _: Deny("no")]).call("", workspace=repo)
    assert (result.output, result.changes.files, texts(repo)) == (None, (), {"code": "0"})


async def test_progress_is_a_change_of_files(repo):
    def step(message):
        make(here(), {"code": str(min(current_cycle().number, 3))})
        return "Done." if current_cycle().number < 4 else "Really done."

    flow = CycleFlow([step], observer=lambda _: Verdict(False), cycles=9, patience=1)
    result = await flow.call("", workspace=repo)
    assert (result.stopped, result.cycles) == (StoppedByStall(), 4)


async def test_a_flow_of_ones_own_needs_no_code_for_files(repo):
    class First(Flow):
        async def orchestrate(self, context, message):
            rounds = context.rounds("try", 3)
            for each in rounds:
                await each.judge(self.parts[1], (await each.step(self.parts[0], message)).output)
            return rounds.history[0].draft

    result = await First([coder(2, 3, 1), four_tests]).call("", workspace=repo)
    assert (result.output, texts(repo)) == ("wrote 2", {"code": "2"})


@pytest.mark.parametrize(
    ("cheat", "check"),
    [
        ("tests/unit/test_a.py", {"observer": lambda _: Verdict(True)}),
        ("tests/conftest.py", {"until": bool}),
        (".gitignore", {}),
    ],
)
@pytest.mark.either_loop
async def test_a_draft_that_changed_a_protected_path_is_rejected(repo, cheat, check):
    make(repo, {"tests/unit/test_a.py": "assert False"})
    flow = CycleFlow([writes({cheat: "pass"})], cycles=2, **check)
    result = await flow.call("", workspace=Workspace(repo, protect=["tests/**"]))
    assert (result.completed, result.rejected, result.cycles) == (False, True, 2)
    assert f"changed protected files: {cheat!r}" in result.feedback


async def test_an_honest_candidate_beats_one_that_cheats(repo):
    drafts = iter([{"code": "4", "conftest.py": ""}, {"code": "1"}])
    step = as_agent(lambda _: str(make(here(), next(drafts))))
    flow = BestOf(step, 2, judge=four_tests, concurrency=1)
    result = await flow.call("", workspace=Workspace(repo, protect="conftest.py"))
    assert (result.score, texts(repo)) == (1, {"code": "1"})


async def test_a_call_in_a_copy_leaves_the_folder_alone(repo):
    result = await writes({"code": "4"}).call("", workspace=Workspace(repo, copy=True))
    assert (result.changes.files, texts(repo)) == (("code",), {"code": "0"})


async def test_two_calls_on_one_folder_take_turns_and_a_nested_one_does_not_wait(repo):
    async def add_one(message):
        number = int((here() / "code").read_text())
        await anyio.sleep(0.05)
        await writes({"code": str(number + 1)}).call("", workspace=repo)

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(lambda: as_agent(add_one).call("", workspace=repo))
    assert texts(repo) == {"code": "3"}


async def test_an_effect_that_starts_once_gives_its_files_to_every_attempt(repo):
    starts = []

    @as_agent(at_most_once=True)
    def download(message):
        starts.append(make(here(), {"data": "paid for"}))

    def flaky(message):
        if not starts[1:]:
            starts.append("failed")
            raise OSError

    await Retry(SequentialFlow([download, flaky]), wait=0).call("", workspace=repo)
    assert (len(starts), texts(repo)) == (2, {"code": "0", "data": "paid for"})


async def test_work_that_is_late_is_rolled_back_and_not_reported(repo):
    flow = Timeout(SequentialFlow([writes({"late": ""}), lambda _: anyio.sleep_forever()]), 0.5)
    with pytest.raises(TimeoutError) as raised:
        await flow.call("", workspace=repo)
    assert (partial_result(raised.value).output, texts(repo)) == (None, {"code": "0"})


async def test_a_graphs_node_sees_the_files_of_the_nodes_that_it_waited_for(repo):
    def writing(name):
        make(here(), {name: " ".join(sorted(texts(here())))})
        return name

    @node(output_name="a")
    def first(task):
        return writing("a")

    @node(output_name="b")
    def second(a):
        return writing("b")

    @node(output_name="c")
    def beside(task):
        return writing("c")

    await Graph([first, second, beside]).call({"task": ""}, workspace=repo)
    assert texts(repo) == {"code": "0", "a": "code", "b": "a code", "c": "code"}
