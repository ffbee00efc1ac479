"""The file tools, the shell tool and `passes`, as a model and a person meet them."""

import os
import sys

import anyio
import pytest

from loopwright import (
    BestOf,
    ConfigError,
    Critic,
    CycleFlow,
    LLMAgent,
    Verdict,
    Writer,
    as_agent,
    ask_first,
)
from loopwright.testing import ScriptedModel, tool_call
from loopwright.workspace import Workspace, WorkspaceError, file_tools, passes, shell_tool
from tests.support.folders import commit_all, everything, four_tests, make, texts, writes

pytestmark = pytest.mark.anyio


@pytest.fixture
def repo(tmp_path):
    return make(tmp_path / "repo", {"code": "0"})


async def told(workspace, *calls, tools=None, permissions=(), **options):
    """Return what a model is told of these calls, which it makes in one reply."""
    model = ScriptedModel([list(calls), "done"])
    agent = LLMAgent(model=model, tools=tools or file_tools(), permissions=permissions)
    await agent.call("go", workspace=workspace, **options)
    return [each.text for each in model.requests[-1].messages if each.role == "tool"]


def shell(command):
    return tool_call("shell", command=command)


async def test_each_tool_sees_what_those_before_it_have_written(repo):
    said = await told(
        repo,
        tool_call("write_file", path="src/a.py", content="x = 1\ny = 1\n"),
        tool_call("edit_file", path="src/a.py", old="y = 1", new="Y = 2"),
        tool_call("read_file", path="src/a.py"),
        tool_call("list_files", pattern="**/*.py"),
        tool_call("search_files", text="y ="),
        shell("cat src/a.py"),
        tool_call("edit_file", path="src/a.py", old=" = ", new="="),
        tool_call("edit_file", path="src/a.py", old="z", new="="),
        tool_call("read_file", path="src/b.py"),
        tools=[*file_tools(), shell_tool(["cat *"])],
    )
    assert said[2:5] == ["x = 1\nY = 2", "src/a.py", "src/a.py:2: Y = 2"]
    assert said[5] == "x = 1\nY = 2\n[Exit status 0.]"
    assert "more than once" in said[6]
    assert "not in the file" in said[7]
    assert "'src/a.py'" in said[8]


async def test_no_path_or_link_leads_out_of_the_draft(tmp_path, repo):
    outside = make(tmp_path / "outside", {"secret": "hush"})
    commit_all(make(repo, {".gitignore": ".env", ".env": "hush", "tests/test.py": "kept"}))
    (repo / "out").symlink_to(outside)
    (repo / "leak").symlink_to(outside / "secret")
    (repo / "dangling").symlink_to(outside / "new")
    (repo / "inner").symlink_to(".git")
    (repo / "alias").symlink_to("tests/test.py")
    before = everything(tmp_path)
    paths = ["../outside/secret", str(outside / "secret"), "out/secret", "leak", "dangling"]
    paths += [".git/config", "inner/config", ".GIT/config", ".env", "a\0b", ".", "x" * 300]
    said = await told(
        Workspace(repo, protect=["tests"]),
        *(tool_call("read_file", path=path) for path in paths),
        *(tool_call("write_file", path=path, content="") for path in [*paths, "alias"]),
        tool_call("search_files", text="hush"),
    )
    assert said[-1] == "No line contains 'hush'."
    assert not any("hush" in each or "[core]" in each or "Wrote" in each for each in said[:-1])
    assert everything(tmp_path) == before


async def test_a_model_that_makes_paths_up_is_led_to_the_real_ones(repo):
    make(repo, {"src/app/main.py": "", "other/main.py": ""})
    said = await told(
        repo,
        tool_call("read_file", path="/home/user/project/app/main.py"),
        tool_call("write_file", path="/home/user/src/app/main.py", content=""),
        tool_call("read_file", path="src"),
        tool_call("read_file", path="/home/user/script.py"),
        tool_call("edit_file", path="tests/unit.py", old="a", new="b"),
        tool_call("list_files", pattern="/home/user"),
        tool_call("search_files", text="a", pattern="/home/user/*"),
    )
    assert all("Did you mean 'src/app/main.py'?" in each for each in said[:2])
    assert said[2].endswith("It has:\nsrc/app/main.py")
    assert all(each.endswith("has:\ncode\nother/main.py\nsrc/app/main.py") for each in said[3:])


@pytest.mark.parametrize(("count", "shown"), [(1, "code\nsrc/0"), (50, "code\nsrc/")])
async def test_a_writer_is_first_told_which_files_there_are(repo, count, shown):
    make(repo, {f"src/{number}": "" for number in range(count)})
    model = ScriptedModel(["Done.", "Done."])
    await Writer(model=model, tools=file_tools()).call("fix", workspace=repo)
    await Writer(model=model).call("fix", workspace=repo)
    with_tools, without = (request.messages[-1].text for request in model.requests)
    assert with_tools.endswith(f"<files>\n{shown}\n</files>\n\nfix")
    assert without == "fix"


async def test_an_edit_keeps_line_ends_modes_and_other_bytes(tmp_path, repo):
    make(repo, {"dos": b"\xef\xbb\xbfa\r\nb\r\n\xe9\r\n", "whole": b"a\r\n", "image": b"\0"})
    (repo / "dos").chmod(0o750)
    os.link(repo / "whole", tmp_path / "other name")
    said = await told(
        repo,
        tool_call("edit_file", path="dos", old="a\nb", new="a\nc\nd"),
        tool_call("write_file", path="whole", content="x\ny\n"),
        tool_call("read_file", path="image"),
    )
    assert everything(repo)["dos"] == ("0o100750", b"\xef\xbb\xbfa\r\nc\r\nd\r\n\xe9\r\n")
    assert (repo / "whole").read_bytes() == b"x\r\ny\r\n"
    assert (tmp_path / "other name").read_bytes() == b"a\r\n"
    assert "binary" in said[2]


async def test_long_output_comes_in_pages(repo):
    lines = [f"line {number:05}" for number in range(3000)]
    make(repo, {"long": "\n".join(lines)})
    [first] = await told(repo, tool_call("read_file", path="long"))
    *shown, note = first.split("\n")
    assert f"start={len(shown) + 1}" in note
    [rest] = await told(repo, tool_call("read_file", path="long", start=len(shown) + 1))
    assert shown + rest.split("\n") == lines


async def test_an_approval_shows_the_diff_and_an_impossible_edit_asks_nobody(repo):
    make(repo, {"code": "0\n"})
    asked = []
    await told(
        repo,
        tool_call("edit_file", path="code", old="0", new="1"),
        tool_call("edit_file", path="code", old="0", new="2"),
        tool_call("write_file", path="code", content="3\n"),
        permissions=[ask_first("edit_file", "write_file")],
        human=lambda question: asked.append(question.text) or len(asked) == 1,
    )
    header = "--- a/code\n+++ b/code\n@@ -1 +1 @@\n"
    assert [text.partition("?\n")[2] for text in asked] == [f"{header}-0\n+1", f"{header}-1\n+3"]
    assert texts(repo) == {"code": "1\n"}


async def test_a_file_tool_with_no_workspace_is_refused_before_any_request():
    model = ScriptedModel(["never"])
    with pytest.raises(ConfigError, match='Pass workspace="repo"'):
        await LLMAgent(model=model, tools=file_tools()).call("go")
    assert not model.requests
    with pytest.raises(ConfigError, match='Pass workspace="repo"'):
        await passes("true").call("")


async def test_agents_that_are_called_side_by_side_cannot_roll_each_other_back(repo):
    async def good(message: str):
        return (await writes({"good": ""}).call("")).output

    loop = CycleFlow([writes({"code": "1"})], observer=four_tests, name="loop")
    calls = [tool_call("good", message=""), tool_call("loop", message="")]
    await told(repo, *calls, tools=[as_agent(good), loop])
    assert texts(repo) == {"code": "1", "good": ""}


async def test_a_pattern_cannot_be_stretched(repo):
    stretched = ["echo a; touch x", "echo $(touch x)", "echo `touch x`", "echo a\ntouch x"]
    stretched += ['echo "$(touch x)"', "echo a > x", "echo a && touch x", "echo a | tee x"]
    stretched += ["echo \\'; touch x; \\'", "echo a & touch x", "echoes", "touch x"]
    plain = ["echo", "echo 'a; $(b)'", 'echo "a and (b)"']
    asked = []
    said = await told(
        repo,
        *map(shell, stretched + plain),
        tools=[shell_tool(allow=["echo *"])],
        human=lambda question: bool(asked.append(question.data.args["command"])),
    )
    assert (asked, texts(repo)) == (stretched, {"code": "0"})
    assert said[-2] == "a; $(b)\n[Exit status 0.]"


async def test_a_command_has_no_keys(repo, monkeypatch):
    monkeypatch.setenv("ODDLY_NAMED", "hush")
    [said] = await told(repo, shell("env"), tools=[shell_tool(["env"], env={"GIVEN": "1"})])
    assert "hush" not in said
    assert "GIVEN=1" in said


async def is_held_open(pipe):
    """Say whether any process still has a named pipe open for writing."""
    try:
        return os.read(pipe, 1) != b""
    except BlockingIOError:
        return True


@pytest.mark.parametrize("how", ["abort", "timeout"])
async def test_a_command_and_its_children_have_ended_when_the_call_returns(tmp_path, repo, how):
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    command = "exec 4>../pipe; (trap '' TERM; touch begun; sleep 60; touch late) & sleep 60"
    tools = [shell_tool(["*"], timeout=60 if how == "abort" else 0.3)]
    agent = LLMAgent(model=ScriptedModel([shell(command), "done"]), tools=tools)
    async with agent.start("go", workspace=repo) as run:
        while how == "abort" and not (repo / "begun").exists():
            await anyio.sleep(0.01)
        if how == "abort":
            run.abort()
        result = await run.result()
        assert not await is_held_open(pipe)
    os.close(pipe)
    assert result.completed == (how == "timeout")
    assert "late" not in texts(repo)


@pytest.mark.parametrize(
    ("output", "score"),
    [
        ("9 passed in 1.00s\n=== 1 failed, 3 passed, 1 warning in 0.12s ===", 3),
        ("1 error in 0.05s", 0),
        ("1 failed, 3 passed, 8 subtests passed in 0.05s", 3),
        ("Ran 7 tests in 0.001s\n\nFAILED (failures=1, errors=2)", 4),
        ("Test Suites: 1 passed, 1 total\nTests:       1 failed, 5 passed, 6 total", 5),
        (" Test Files  1 failed (1)\n      Tests  1 failed | 2 passed (3)", 2),
        ("  6 passing (9ms)\n  1 failing", 6),
        ("# tests 9\n# pass 8\n# fail 1", 8),
        ("test result: ok. 2 passed; 0 failed\ntest result: FAILED. 3 passed; 1 failed", 5),
        ("--- PASS: TestA (0.00s)\n--- FAIL: TestB (0.00s)", 1),
        ("5 examples, 2 failures", 3),
        ("[ERROR] Tests run: 9, Failures: 1, Errors: 1, Skipped: 1", 6),
        ("no such thing", 0),
    ],
)
def test_the_default_score_is_the_number_of_tests_that_passed(repo, output, score):
    verdict = passes("cat out; exit 1").call_sync("", workspace=make(repo, {"out": output})).output
    assert (verdict.done, verdict.score) == (False, score)


async def test_passes_approves_scores_and_times_out(repo):
    async def verdict(*arguments, **options):
        return (await passes(*arguments, **options).call("", workspace=repo)).output

    assert await verdict("echo fine") == Verdict(True, "fine", 1)
    assert await verdict("echo 0.5; false", score=float) == Verdict(False, "0.5", 0.5)
    assert (await verdict("seq 100000")).feedback.endswith("99999\n100000")
    assert "stopped after 0.1 seconds" in (await verdict("sleep 60", timeout=0.1)).feedback
    with pytest.raises(ConfigError, match="was not found"):
        await verdict("no-such-program -q")
    assert passes("true", env={"A": "b"}).parameters() == {"timeout": 600}


FINDER = """
import sys, importlib.util
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "package":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("install", ["path", "finder"])
def test_a_copy_runs_its_own_code_despite_an_editable_install(tmp_path, repo, install):
    make(repo, {"lib/package/__init__.py": "", "lib/package/part.py": "print('original')"})
    environment = make(tmp_path / "venv", {"pyvenv.cfg": f"home = {sys.base_prefix}/bin\n"})
    (environment / "bin").mkdir()
    (environment / "bin/python").symlink_to(os.path.realpath(sys.executable))
    site = environment / "lib/python{}.{}/site-packages".format(*sys.version_info)
    make(site, {"finder.py": FINDER.format(str(repo / "lib/package/__init__.py"))})
    make(site, {"editable.pth": str(repo / "lib") if install == "path" else "import finder"})
    judge = passes(f"{environment}/bin/python -c 'import package.part'")
    assert judge.call_sync("", workspace=repo).output.feedback == "original"
    flow = BestOf(writes({"lib/package/part.py": "print('copy')"}), 1, judge=judge)
    assert flow.call_sync("", workspace=repo).feedback == "copy"


async def test_setup_prepares_each_copy_and_is_no_part_of_the_draft(repo):
    make(repo, {".gitignore": "deps/", "deps/tool": "ready"})
    setup = 'ln -s "$LOOPWRIGHT_ORIGINAL/deps" deps; touch built; echo 9 > code'
    flow = BestOf(writes({"new": ""}), 2, judge=passes("cat deps/tool built code"))
    result = await flow.call("", workspace=Workspace(repo, setup=setup))
    assert (result.feedback, result.changes.files) == ("ready0", ("new",))
    with pytest.raises(WorkspaceError, match=r"setup command .* status 3:\noops"):
        await flow.call("", workspace=Workspace(repo, setup="echo oops; exit 3"))


async def test_a_writer_is_told_of_its_changes_and_a_critic_judges_the_diff(repo):
    edits = [tool_call("write_file", path="code", content=f"{n}\n") for n in (3, 1, 2)]
    writing = ScriptedModel([each for edit in edits for each in (edit, "Done.")])
    writer = Writer(model=writing, tools=file_tools())
    await CycleFlow([writer], observer=four_tests, cycles=3, revise="best").call(
        "fix", workspace=repo
    )
    third = writing.requests[4].messages[-1].text
    assert "\n+3\n</changes>" in third
    assert "edit them with your tools" in third

    judging = ScriptedModel([{"criterion_1": {"reasons": "", "passed": True}}])
    critic = Critic(model=judging, criteria=["It is right."])
    await BestOf(writes({"code": "4\n"}), 1, judge=critic).call("fix", workspace=repo)
    assert "\n-2\n+4\n</changes>" in judging.requests[0].messages[-1].text
