import json

import pytest

APP = """
from tests.support.tuned import HINT, World, is_right, model, task_in
from loopwright.testing import ScriptedModel

def reply(request):
    text = request.messages[-1].text
    if "better text" in text:
        return HINT
    open("paid", "a").close()
    return f"right {task_in(text)}" if HINT in request.system else "wrong"

world = World()
flow, rival = world.flow, world.loop(world.cheap)
mendable = world.loop(ScriptedModel(reply, price=(1, 1)))
"""
PROMPT = "writer.system_prompt"


@pytest.fixture
def tune(command, folder):
    (folder / "tuned.py").write_text(APP)
    lines = [f"task {n}.,right {n}" for n in range(40)]
    (folder / "rows.csv").write_text("\n".join(["task,answer", *lines]))
    shared = ["--rows", "rows.csv", "--message", "task", "--scorer", "tuned.py:is_right"]
    return lambda flow, *arguments: command("tune", f"tuned.py:{flow}", *shared, *arguments)


def test_it_shows_its_stages_and_writes_a_file_that_other_commands_take(tune, command, folder):
    files = ["--save", "flow.toml", "--html", "tuning.html"]
    ended = tune("flow", "--goal", "cheapest", "--tolerance", "0.2", "--try", "cycles=1, 2", *files)
    assert (ended.code, ended.out.splitlines()[1]) == (0, "Change cycles from 3 to 1.")
    assert "Racing 2 candidates on 8 rows" in ended.err
    assert "Testing cycles=1 on 20 fresh rows" in ended.err
    assert ended.out.splitlines()[0] in (folder / "tuning.html").read_text(encoding="utf-8")
    assert "cycles = 1\n" in command("parameters", "tuned.py:flow", "--parameters", "flow.toml").out


def test_a_rival_keeps_its_own_parameters(tune):
    options = ["--rival", "tuned.py:rival", "--set", "cycles=1", "--goal", "cheapest"]
    ended = tune("flow", *options, "--json", "-q")
    found = json.loads(ended.out)
    assert (found["name"], found["verdict"], ended.err) == ("rival", "cannot tell", "")
    assert (
        found["comparison"]["usage"][0]["requests"]
        > 20
        == found["comparison"]["usage"][1]["requests"]
    )


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("patience=none,1,2", [1, 2]),
        ("cycles=[1, 2]", [1, 2]),
        ("writer.settings.temperature=0,0.5", [0, 0.5]),
        (f"{PROMPT}=Be brief,12", ["Be brief", "12"]),
        (f'{PROMPT}="Yes, sir","No"', ["Yes, sir", "No"]),
    ],
)
def test_values_are_read_by_the_parameters_type(tune, option, values):
    found = json.loads(tune("flow", "--try", option, "--json").out)
    assert [v for each in found["candidates"] for v in each["changes"].values()] == values


def test_the_space_comes_from_a_file_and_a_store_keeps_the_work(tune, folder):
    text = 'cycles = [1]\r\n[writer]\r\nsystem_prompt = {rewrite = "large", tries = 1}\r\n'
    options = ["--space", "space.toml", "--json", "--store", "runs.db"]

    def tuned(encoding):
        (folder / "space.toml").write_bytes(text.encode(encoding))
        return json.loads(tune("mendable", *options).out)

    first, again = tuned("utf-8-sig"), tuned("utf-16")
    assert first["changes"][PROMPT] == again["changes"][PROMPT] == "Carry the one."
    assert again["spent"]["requests"] == 0


def test_rewrite_is_also_an_option(tune):
    assert f"Use {PROMPT}=rewrite 1" in tune("mendable", "--rewrite", f"{PROMPT}=large").out


@pytest.mark.parametrize(
    ("arguments", "space", "words"),
    [
        (["--try", "cycles"], "", "takes KEY=A,B"),
        (["--try", "cycle=1"], "", "Did you mean 'cycles'"),
        (["--try", "cycles=1,many"], "", "--try (cycles): It takes"),
        (["--try", "cycles=1,,2"], "", "empty value"),
        (["--try", "writer.model=http://127.0.0.1/v1"], "", "Addresses go in the code"),
        (["--try", "until=os.system"], "", "Only the code"),
        (["--rewrite", PROMPT], "", "Name the model"),
        (["--rewrite", f"{PROMPT}=http://127.0.0.1/v1"], "", "Addresses go in the code"),
        (["--save", "missing/flow.toml"], "", "no folder missing"),
        (["--save", "space.toml"], "cycles = [1]", "would replace the file of --space"),
        (["--save", "both", "--html", "both"], "", "would replace the file of --save"),
        (["--max-requests", "10"], "", "too small for the final test"),
        ([], "\ncycles = 2", "line 2: cycles takes a list"),
        ([], "cycles = [1, 0]", "line 1 (cycles)"),
        ([], "cycles = [1, 2", "line 1"),
        ([], "# nothing", "nothing to try"),
        ([], f'{PROMPT} = {{rewrite = "a", trys = 2}}', "not 'trys'"),
        ([], f'{PROMPT} = {{rewrite = "a", columns = 2}}', "columns must be"),
    ],
)
def test_misuse_costs_nothing(tune, folder, arguments, space, words):
    (folder / "space.toml").write_text(space)
    ended = tune("mendable", *arguments, *["--space", "space.toml"] * bool(space))
    assert (ended.code, ended.out) == (2, "")
    assert words in " ".join(ended.err.split())
    assert not (folder / "paid").exists()
