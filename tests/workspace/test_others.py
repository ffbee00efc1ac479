"""What a person does in the folder during a call stays there, or the result says where it is."""

import anyio
import pytest

from loopwright import (
    BestOf,
    ConfigError,
    CycleFlow,
    Fallback,
    LLMAgent,
    Panel,
    Paused,
    SequentialFlow,
    Verdict,
    Workspace,
    WorkspaceError,
    Writer,
    ask,
    current_cycle,
    partial_result,
)
from loopwright.core.workspace import judges
from loopwright.core.workspace.recovery import Recovery
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from loopwright.workspace import file_tools, files, passes, shell_tool
from tests.support.folders import coder, four_tests, make, texts, writes
from tests.support.one_loop import one_loop

pytestmark = pytest.mark.anyio


@pytest.fixture
def repo(tmp_path):
    return make(tmp_path / "repo", {"code": "0", "text": "a\nb\nc\nd\n"})


def editor(*drafts, meanwhile=lambda number: None):
    """Return a writer whose model writes the next of these drafts in each cycle."""

    def reply(request):
        if request.messages[-1].role == "tool":
            return "Done."
        meanwhile(number := current_cycle().number)
        draft = drafts[number - 1].items()
        return [tool_call("write_file", path=path, content=text) for path, text in draft]

    return Writer(model=ScriptedModel(reply), tools=file_tools())


def saved(repo, snapshot, to):
    Recovery(repo).export(snapshot, to)
    return texts(to)


@pytest.mark.parametrize("is_wide", [False, True])
async def test_what_a_person_writes_while_a_model_thinks_outlives_every_rollback(repo, is_wide):
    make(repo, {"tests/a": "old", "text": "a\nb\nc\nd\n"})
    theirs = {"tests/a": "new", "notes": "mine", "text": "A\nb\nc\nD\n"}

    def reply(request):
        number = current_cycle().number
        if request.messages[-1].role == "tool":
            return "Done."
        if number == 2:
            make(repo, theirs)
        edit = tool_call("write_file", path="code", content="213"[number - 1])
        if number > 1:
            return edit
        return [edit, tool_call("write_file", path="text", content="a\nb\nc\nD\n")]

    writer = Writer(model=ScriptedModel(reply), tools=file_tools())
    step = BestOf(writer, 1, judge=four_tests) if is_wide else writer
    flow = CycleFlow([step], observer=four_tests, cycles=3, revise="best", returns="best")
    result = await flow.call("fix", workspace=Workspace(repo, protect=["tests/**"]))
    assert texts(repo) == theirs | {"code": "3"}
    assert [each.score for each in result.history] == [2, 1, 3]
    assert result.changes.files == ("code", "text")


async def edit_during(command, flow, repo, theirs, *, then=lambda run: None):
    """Save files while `command` waits, which it does once, when the code is 1."""
    signs = repo.parent
    wait = f"touch {signs}/waits; until [ -e {signs}/saved ]; do sleep 0.01; done"
    judge = passes(f"{command}; [ $(cat code) != 1 ] || {{ {wait}; }}; cat code; false", score=int)
    async with flow(judge).start("fix", workspace=repo) as run:
        while not (signs / "waits").exists():
            await anyio.sleep(0.01)
        make(repo, theirs)
        if not then(run):
            (signs / "saved").touch()
        return await run.result()


def best_of_two_cycles(judge):
    writer = editor({"code": "2"}, {"code": "1"})
    return CycleFlow([writer], observer=judge, cycles=2, returns="best")


@pytest.mark.parametrize("wrapped", [False, True])
async def test_what_a_person_saves_while_the_tests_run_is_told_from_what_they_write(repo, wrapped):
    def flow(judge):
        return best_of_two_cycles(Panel([judge], short_circuit=True) if wrapped else judge)

    theirs = {"text": "mine", "notes/new": "mine"}
    result = await edit_during("mkdir out; date > out/report", flow, repo, theirs)
    assert texts(repo) == theirs | {"code": "2"}
    assert not (repo / "out").exists()
    assert (result.changes.files, result.changes.displaced) == (("code",), {})


async def test_tests_that_rewrite_a_file_are_undone_and_the_result_says_so(tmp_path, repo):
    result = await edit_during("echo x >> text", best_of_two_cycles, repo, {"text": "mine"})
    assert texts(repo) == {"code": "2", "text": "a\nb\nc\nd\n"}
    *_, (snapshot, paths) = result.changes.displaced.items()
    assert (paths, saved(repo, snapshot, tmp_path / "old")["text"]) == (("text",), "mine")


@pytest.mark.parametrize("why", ["an abort", "a copy lacks what they need"])
async def test_where_tests_cannot_be_repeated_a_persons_files_stay(repo, monkeypatch, why):
    monkeypatch.setattr(judges, "_MARGIN", 0.2)
    ignored = {".gitignore": "deps", "deps": ""}
    make(repo, ignored)
    theirs = {"text": "mine", "new": "mine"}
    result = await edit_during(
        "touch report; [ -e deps ] || exit 2",
        best_of_two_cycles,
        repo,
        theirs,
        then=lambda run: why == "an abort" and not run.abort(),
    )
    assert texts(repo) == ignored | theirs | {"code": "2"}
    assert (result.changes.files, result.changes.displaced) == (("code",), {})


async def stop_at(sign, flow, repo, how="abort"):
    async with flow.start("fix", workspace=repo) as run:
        while not sign.exists():
            await anyio.sleep(0.01)
        if how == "abort":
            run.abort()
            await run.result()


@pytest.mark.parametrize("how", ["abort", "cancel"])
@pytest.mark.parametrize("run", ["first", "second"])
@pytest.mark.either_loop
async def test_tests_that_are_stopped_leave_no_file(tmp_path, repo, monkeypatch, run, how):
    monkeypatch.setattr(judges, "_MARGIN", 600)  # so it must end because all is explained
    sign = tmp_path / "waits"
    write = "touch cache run-$$.log; mkdir out; echo x >> text"
    command = f"{write}; [ $PWD = {repo} ] || touch out/more; touch {sign}; sleep 600"
    if run == "second":
        command = f"[ $PWD = {repo} ] || {{ touch {sign}; sleep 0.2; }}; {write}"
    before = texts(repo)
    await stop_at(sign, CycleFlow([writes({})], observer=passes(command)), repo, how)
    assert texts(repo) == before
    assert not (repo / "out").exists()


@one_loop
async def test_tests_that_are_stopped_run_no_more_if_nothing_has_changed(tmp_path, repo):
    sign = tmp_path / "waits"
    judge = passes(f"echo >> {tmp_path}/runs; touch {sign}; sleep 600")
    await stop_at(sign, CycleFlow([writes({})], observer=judge), repo)
    assert (tmp_path / "runs").read_text() == "\n"


@one_loop
async def test_what_tests_once_wrote_in_a_branch_may_be_a_persons_in_the_folder(tmp_path, repo):
    in_a_branch = f"[ -e {tmp_path}/once ] || touch {tmp_path}/once notes"
    judge = passes(f"if [ $PWD = {repo} ]; then echo theirs > notes; else {in_a_branch}; fi")
    await CycleFlow([BestOf(writes({}), 1, judge=judge)], observer=judge).call("", workspace=repo)
    assert texts(repo)["notes"] == "theirs\n"


async def test_tests_that_are_late_leave_no_file_and_take_none_of_a_persons(repo, monkeypatch):
    monkeypatch.setattr(judges, "_MARGIN", 0.5)
    person = f"[ $PWD != {repo} ] || echo mine > new"
    judge = passes(f"touch lock; {person}; sleep 60", timeout=0.5)
    await CycleFlow([writes({})], observer=judge).call("fix", workspace=repo)
    assert texts(repo).keys() == {"code", "text", "new"}


@pytest.mark.parametrize(
    "command", ["touch run-$$.log", "touch $(date +%s%N).log", "touch $(mktemp -d tmp.XXXXXXXX)/a"]
)
@pytest.mark.either_loop
async def test_what_tests_write_under_a_new_name_each_time_is_taken_back(tmp_path, repo, command):
    theirs = {"run-mine.log": "", "idea.log": "", "tmp.txt": "", "notes2": ""}
    make(repo, {"run-1.log": "older"})
    before = texts(repo)
    person = f"[ $PWD != {repo} ] || [ -e notes2 ] || touch {' '.join(theirs)}"
    judge = passes(f"echo $PWD >> {tmp_path}/runs; {command}; {person}; false")
    await CycleFlow([writes({})], observer=judge, cycles=4).call("", workspace=repo)
    assert texts(repo) == before | theirs
    assert not any(path.is_dir() for path in repo.iterdir())
    # Two random names may begin alike, and it then takes another run to learn the rest.
    assert len((tmp_path / "runs").read_text().split()) <= 7


async def test_tests_that_write_nothing_new_run_once_in_each_cycle(tmp_path, repo):
    judge = passes(f"echo $PWD >> {tmp_path}/runs; touch report; false")
    await CycleFlow([coder(1, 2, 3)], observer=judge, cycles=3).call("", workspace=repo)
    runs = (tmp_path / "runs").read_text().split()
    assert (len(runs), runs.count(str(repo))) == (4, 3)


async def test_a_judge_that_never_takes_the_folder_has_written_nothing(repo):
    def judge(draft):
        make(repo, {"notes": "mine"})
        return Verdict(False, score=-current_cycle().number)

    result = await best_of_two_cycles(judge).call("fix", workspace=repo)
    assert (texts(repo)["notes"], result.changes.files) == ("mine", ("code",))


async def test_a_file_tool_is_credited_only_with_its_own_file(repo, monkeypatch):
    def write_slowly(target, text):
        make(repo, {f"notes {text}": "mine"})
        target.write_text(text)

    monkeypatch.setattr(files, "_write", write_slowly)
    result = await best_of_two_cycles(four_tests).call("fix", workspace=repo)
    assert (texts(repo)["notes 1"], result.changes.files) == ("mine", ("code",))


async def test_an_agent_that_is_a_tool_writes_nothing_while_its_model_thinks(repo):
    def think(request):
        make(repo, {"notes": "mine"})
        return "Done."

    helper = SequentialFlow([Writer(model=ScriptedModel(think)), coder(1)], name="writer")
    model = ScriptedModel([tool_call("writer", message="fix"), "Done."])
    result = await CycleFlow([LLMAgent(model=model, tools=[helper])]).call("fix", workspace=repo)
    assert (texts(repo)["notes"], result.changes.files) == ("mine", ("code",))


async def test_a_model_that_rewrites_a_file_from_memory_keeps_a_persons_line(repo):
    writer = editor(
        {"text": "a\nb\nc\nD\n"}, meanwhile=lambda _: make(repo, {"text": "A\nb\nc\nd\n"})
    )
    result = await CycleFlow([writer]).call("fix", workspace=repo)
    assert texts(repo)["text"] == "A\nb\nc\nD\n"
    assert "+A" not in result.changes.diff


@pytest.mark.parametrize("how", ["a rollback", "a tool", "a winner"])
async def test_a_clash_leaves_the_persons_file_and_is_an_error(tmp_path, repo, how):
    def meanwhile(number):
        if number == 2:
            make(repo, {"code": "3", "notes": "mine"})

    second = {"other": ""} if how == "a rollback" else {"code": "1"}
    writer = editor({"code": "2"}, second, meanwhile=meanwhile)
    step = BestOf(writer, 1, judge=lambda _: 1) if how == "a winner" else writer
    flow = CycleFlow([step], cycles=2)
    if how == "a rollback":
        writer = editor(
            {"code": "2"}, {"code": "1"}, {"other": ""}, meanwhile=lambda n: meanwhile(n - 1)
        )
        scores = iter([2, 1, 1])
        judge = lambda _: Verdict(False, score=next(scores))  # noqa: E731
        flow = CycleFlow([writer], observer=judge, cycles=3, returns="best")
    with pytest.raises(WorkspaceError, match="Someone has changed 'code' in") as raised:
        await flow.call("fix", workspace=repo)
    assert texts(repo) == {"code": "3", "notes": "mine", "text": "a\nb\nc\nd\n"}
    result = partial_result(raised.value)
    assert not result.completed
    draft = saved(repo, result.changes.snapshot, tmp_path / "draft")
    assert draft["code"] == ("2" if how == "a rollback" else "1")


async def test_what_may_be_a_persons_or_a_commands_is_named_when_it_is_rolled_back(tmp_path, repo):
    commands = ["echo 2 > code", "echo 1 > code; echo whose > notes"]
    replies = [each for command in commands for each in (tool_call("shell", command=command), "ok")]
    agent = LLMAgent(model=ScriptedModel(replies), tools=[shell_tool(["*"])])
    flow = CycleFlow(
        [agent], observer=passes("cat code; false", score=int), cycles=2, returns="best"
    )
    result = await flow.call("fix", workspace=repo)
    [snapshot] = [name for name, paths in result.changes.displaced.items() if "notes" in paths]
    assert "notes" not in texts(repo)
    assert saved(repo, snapshot, tmp_path / "old")["notes"] == "whose\n"


@pytest.mark.parametrize("rollback", ["before", "after"])
async def test_a_rollback_of_what_is_in_doubt_is_named_across_a_pause(tmp_path, repo, rollback):
    async def confirm(message):
        return await ask("Go on?")

    steps = [writes({"notes": "whose"}), writes({}, "fail", then=OSError())]
    if rollback == "after":
        steps.insert(1, confirm)
    flow = Fallback([SequentialFlow(steps), writes({"code": "1"})], on=OSError)
    if rollback == "before":
        flow = SequentialFlow([flow, confirm])
    async with SQLiteStore(tmp_path / "runs.db") as store:
        options = {"store": store, "workspace": repo}
        with pytest.raises(Paused) as paused:
            await flow.call("fix", run_id="job", **options)
        result = await flow.resume("job", answers={paused.value.questions[0].id: "yes"}, **options)
    [(snapshot, paths)] = result.changes.displaced.items()
    assert (paths, saved(repo, snapshot, tmp_path / "old")["notes"]) == (("notes",), "whose")


async def test_a_restore_saves_a_file_that_has_since_been_ignored(tmp_path, repo):
    result = await writes({"settings": "old"}).call("", workspace=repo)
    make(repo, {".gitignore": "settings", "settings": "mine"})
    replaced = Recovery(repo).restore(result.changes.snapshot)
    assert texts(repo)["settings"] == "old"
    assert saved(repo, replaced, tmp_path / "saved")["settings"] == "mine"


@pytest.mark.parametrize("command", ["CI=1 no-such-runner", "cd . && no-such-runner -q"])
async def test_a_missing_program_is_refused_wherever_it_is_in_the_command(repo, command):
    with pytest.raises(ConfigError, match="was not found"):
        await passes(command).call("", workspace=repo)
