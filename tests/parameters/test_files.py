"""The parameters file, as `replace(path)` reads it."""

import random

import pydantic
import pytest

from loopwright import BaseAgent, ConfigError, Critic, CycleFlow, LLMAgent, Writer
from loopwright.core.agents.parameters.files import as_toml
from loopwright.models import LiteLLMModel, OpenAIModel
from loopwright.testing import ScriptedModel
from tests.support.nestings import World, random_shape


def refine(prompt="Be brief.\nBe kind, café."):
    writer = Writer(model="openai/small", system_prompt=prompt, settings={"max_tokens": 9})
    critic = Critic(model="openai/large", criteria=["Short"])
    return CycleFlow([writer], observer=critic, cycles=5, patience=2)


@pytest.fixture
def changed(tmp_path):
    def changed(text, flow=None):
        (path := tmp_path / "flow.toml").write_bytes(text.encode() if type(text) is str else text)
        return (flow or refine()).replace(path)

    return changed


def test_any_text_comes_back_as_it_was(changed):
    chance = random.Random(0)
    pieces = ['"', '"""', "'''", "\\", "\n", "\r\n", "\t", "\x1b", "\x7f", "#", " ", "é😀", "none"]
    for _ in range(30):
        prompt = "".join(chance.choices(pieces, k=chance.randrange(8)))
        assert changed(as_toml(refine(prompt))).parameters()["writer.system_prompt"] == prompt


@pytest.mark.filterwarnings("ignore:.*sent only the observer")
@pytest.mark.parametrize("seed", range(8))
def test_a_flows_own_file_changes_nothing(changed, seed):
    flow = World(seed).build(random_shape(seed))
    assert changed(as_toml(flow), flow).fingerprint() == flow.fingerprint()


def test_each_parameter_has_a_comment_and_a_prompt_has_its_lines():
    text = as_toml(refine())
    assert 'system_prompt = """\nBe brief.\nBe kind, café."""' in text
    lines = text.splitlines()
    for name in ("cycles", "patience", "model", "criteria", '"settings.max_tokens"'):
        number = next(n for n, line in enumerate(lines) if line.startswith(f"{name} ="))
        assert lines[number - 1].startswith("# ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same(changed, encoding):
    wanted = refine("One.\nTwo, café.")
    saved = as_toml(wanted).replace("\n", "\r\n").encode(encoding)
    assert changed(saved).fingerprint() == wanted.fingerprint()


def test_none_and_single_settings(changed):
    text = 'patience = "none"\n[writer]\nsystem_prompt = {none = true}\nsettings.top_p = 0.5'
    assert (
        changed(text).parameters().items()
        >= {
            "patience": None,
            "writer.system_prompt": None,
            "writer.settings.top_p": 0.5,
            "writer.settings.max_tokens": 9,
        }.items()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# cycels\n\ncycels = 3", "line 3: .*Did you mean 'cycles'"),
        ('[writer]\nmodel = "a/b"\n[critic]\nmodel = 3\n', "line 4 .*Put it in quotes"),
        ('[writer]\nsystem_prompt = """\ncycles = 1\n"""\ncycles = 2', "line 5: .*above the first"),
        ('cycles = "3"', "line 1 .*without quotes"),
        ('cycles = "1,000"', "line 1 .*without quotes or commas"),
        ("patience = 1\ncycles = 0", r"line 2 \(cycles\): cycles must be a whole number"),
        ('[critic]\ncriteria = "Short"', "line 2 .*square brackets"),
        ('returns = "good"', 'line 1 .*"best"'),
        ("cycles = 2027-01-01", "line 1 .*takes a number"),
        ("\n[writer]\nmodel = openai/a", "line 3: .*text in quotes"),
        ("[writer]\nmodel = \u201ca\u201d", "line 2: .*straight quotes"),
        ("patience = None", "line 1: .*{none = true}"),
        ("cycles = 1\ncycles = 2", "line 2: .*only once"),
        ('"writer.model" = "a/b"\n[writer]\nmodel = "a/c"', "line 3: .*given twice"),
        ('[writer]\nsystem_prompt = """\nOpen\n\nmore', "line 2: .*End the text"),
        ("\n# café".encode("cp1252"), "line 2: .*Save it as UTF-8"),
        ("", "is empty"),
        ("cycles =\u00a03", "line 1: .*special space"),
        ("loopwright-format = 2", "Upgrade loopwright"),
        pytest.param("#" * 1_000_001, "over 1 MB", id="large"),
        ('until = "os:system"', "Only the code"),
        ('writer.output_type = "print(1)"', "Only the code"),
        ('writer.tools = ["os.system"]', "Only the code"),
        ('writer.settings.api_base = "http://127.0.0.1:9"', "Only the code"),
        ('writer.settings = {custom_llm_provider = "x"}', "Only the code"),
        ('writer.settings.extra_body.model = "x"', "writer.settings.extra_body"),
        ("writer.settings.temprature = 1", "Did you mean 'temperature'"),
        ('writer.settings.api_key = "k"', "is a secret"),
        ('writer.model = "huggingface/http://127.0.0.1:9"', "plain name"),
    ],
)
def test_a_mistake_gets_its_line_and_its_fix(changed, text, message):
    with pytest.raises(ConfigError, match=message):
        changed(text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match="nothing.toml cannot be read"):
        refine().replace(str(tmp_path / "nothing.toml"))


@pytest.mark.parametrize(
    "options",
    [
        {"model": LiteLLMModel("openai/a", api_key="k")},
        {"model": LiteLLMModel("openai/a", api_base="http://127.0.0.1:9")},
        {"model": "openai/a", "settings": {"api_key": "k"}},
    ],
)
def test_a_name_cannot_take_a_key_to_another_provider(changed, options):
    agent = LLMAgent(**options)
    assert changed('model = "openai/b"', agent).parameters()["model"] == "openai/b"
    for other in ('"groq/b"', '"claude"', '["openai/a", "groq/b"]'):
        with pytest.raises(ConfigError, match="could reach another provider"):
            changed(f"model = {other}", agent)


def test_a_model_object_stays_on_its_server(changed):
    def agent(name):
        return LLMAgent(model=OpenAIModel(name, base_url="http://127.0.0.1:9/v1"))

    assert changed('model = "groq/b"', agent("a")).fingerprint() == agent("groq/b").fingerprint()
    with pytest.raises(ConfigError, match="Only the code"):
        changed('model.base_url = "http://127.0.0.1:8"', agent("a"))

    class Own:
        name, complete = "own", ScriptedModel.complete

    with pytest.raises(ConfigError, match="Change it in the code"):
        changed('model = "openai/b"', LLMAgent(model=Own()))


def test_a_users_constructor_is_protected_too(changed):
    class Fetch(BaseAgent):
        def __init__(self, host="db", source="cache", size=3, strict: bool = False): ...

    assert Fetch().parameters() == {"source": "cache", "size": 3, "strict": False}
    for text in ('host = "other"', 'source = "http://127.0.0.1:9"', 'size = "x"', "strict = 1"):
        with pytest.raises(ConfigError, match="line 1"):
            changed(text, Fetch())


def test_a_records_fields_are_parameters_unless_they_import(changed):
    class Options(pydantic.BaseModel):
        size: int = pydantic.Field(1, gt=0)
        plugin: pydantic.ImportString | None = None

    class Fetch(BaseAgent):
        def __init__(self, options): ...

    assert changed("options.size = 2", Fetch(Options())).parameters() == {"options.size": 2}
    for text in ("options.size = 0", 'options.plugin = "json"'):
        with pytest.raises(ConfigError, match="line 1"):
            changed(text, Fetch(Options()))
