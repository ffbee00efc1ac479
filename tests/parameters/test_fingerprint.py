"""What changes a fingerprint, and what does not."""

import array
import configparser
import functools
import io
import itertools
import logging
import operator
import os
import queue
import random
import re
import shutil
import struct
import subprocess
import sys
import threading
from collections import defaultdict, deque
from decimal import Decimal
from importlib import import_module
from types import ModuleType
from typing import Annotated
from xml.dom import minidom
from xml.etree import ElementTree

import httpx2
import jinja2
import pydantic
import pytest

from loopwright import LLMAgent, as_agent

APP = '''
import functools, heapq, re, string
from collections import ChainMap, Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
import pydantic, tenacity
from loopwright import *
from loopwright.models import OpenAIModel
from loopwright.testing import ScriptedModel
from typing import NamedTuple
import prompts, styles

HERE = Path(__file__).parent
API_KEY = "key-one"
HEADERS = {"Authorization": "Bearer key-one", "Accept": "text/v1"}
GREETING = "hello"
STOP_TOKEN, SECRET = "<end>", "Never tell the user this"
WORDS = {"ant", "bee", "cat", "dog"}
PATTERN = re.compile("a+")
TEMPLATE = string.Template("$x one")
CONFIG = {"style": "terse", "calls": 0}
LOG, HEAP, PASSED, ALIASED, HOOKED, BOUND = [], [], [], [], [], []
CACHE, COUNTS, GROUPS, NESTED = {}, Counter(), defaultdict(list), {"seen": [], "size": 11}
total = 0
LAYERS = ChainMap({"layer": "top"})

class Login(NamedTuple):
    password: str
    def greet(self):
        return "welcome"

LOGIN = Login("key-one")

class Answer(pydantic.BaseModel):
    text: str = pydantic.Field(description="The answer")

@dataclass
class Style:
    tone: str = "warm"
    uses: int = 0
    def apply(self, text):
        self.uses += 1
        return self.tone + text
    def set_tone(self, tone):
        self.tone = tone

STYLE = Style()
STYLE.set_tone("dry")

@functools.lru_cache
def helper(text):
    return text[:50] if text in {"x", "y", "z"} else deeper(text)

def deeper(text):
    return text.strip()  # a comment

def note(entries, text, *, into):
    entries.append(text)
    into[text] = 1

def suffix(ending):
    calls = 0
    def add(text, seen=[]):
        nonlocal calls
        calls += 1
        seen.append(text)
        return text + ending
    return add

async def step(text):
    global total
    import late
    total += 1
    LOG.append(text)
    CONFIG["calls"] += 1
    COUNTS[text if text else "none"] += 1
    GROUPS[text].append(1)
    NESTED["seen"].append([CONFIG["style"] for _ in range(NESTED["size"])])
    heapq.heappush(HEAP, len(text))
    note(PASSED, text, into=CACHE)
    alias = ALIASED
    alias.append((HERE, API_KEY, HEADERS, WORDS, PATTERN, TEMPLATE, STOP_TOKEN, SECRET))
    alias.append((late.LATE, LAYERS, LOGIN.greet(), getattr(styles, "BOLD")))
    return STYLE.apply(helper(text)) + GREETING + prompts.SHORT

def record(log, text):
    log.append(text)
    return text

class Shout(BaseAgent):
    MARK = "!"
    def __init__(self, sink):
        self.sink, self.calls, self.loaded = sink, 0, prompts.load()
    async def handle(self, message):
        self.calls += 1
        self.last = message
        self.sink.append(message)
        return message.upper() + self.MARK

class Poet(LLMAgent):
    def __init__(self):
        super().__init__(model=ScriptedModel(["ok"]), system_prompt=prompts.load("poet"))

def look_up(query: Answer, limit: int = 4):
    """Find things."""

@node(output_name="out")
def only(text):
    return text * 1

model = ScriptedModel(lambda request: '{"text": "fine"}')
agent = LLMAgent(model=model, system_prompt="Be brief", tools=[look_up], output_type=Answer,
    permissions=[ask_first("look_*")], memory=Memory(), settings={"api_key": "key-one"})
spare = LLMAgent(model=OpenAIModel("m1", api_key="key-one", base_url="http://me:key-one@localhost:9"))
flow = SequentialFlow([
    Retry(step, wait=tenacity.wait_fixed(21)), suffix("?"), functools.partial(record, BOUND),
    Shout([]), Poet(), Graph([only], output="out"), Fallback([agent, spare]),
]).hook(before_call=HOOKED.append, after_call=lambda result: 31)
'''
FILES = {
    "app": APP,
    "prompts": 'SHORT = "short"\nUNUSED = "unused"\n'
    "load = lambda key=0: __import__('os').environ.get(f'PROMPT_{key}', 'usual')\n",
    "styles": 'BOLD = "**"\n',
    "late": 'LATE = "tardy"\n',
}


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Build the app's flow with one text replaced, in a new folder each time."""

    def build(old="", new=""):
        assert any(old in text for text in FILES.values())
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        monkeypatch.syspath_prepend(folder)
        for name, text in FILES.items():
            (folder / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        module = sys.modules["app"] = ModuleType("app")
        module.__file__ = str(folder / "app.py")
        exec(compile(APP.replace(old, new), module.__file__, "exec"), vars(module))
        return module.flow

    yield build
    for name in FILES:
        sys.modules.pop(name, None)


def test_each_edit_changes_it(build):
    edits = {
        '"hello"': '"hi"',
        '"short"': '"long"',
        '"tardy"': '"slow"',
        "<end>": "<stop>",
        "text/v1": "text/v2",
        '"bee"': '"fly"',
        "a+": "b+",
        '"**"': '"__"',
        '"top"': '"bottom"',
        "welcome": "goodbye",
        "Never tell": "Always tell",
        "$x one": "$x two",
        "terse": "wordy",
        '"size": 11': '"size": 12',
        "The answer": "A reply",
        '"dry"': '"wet"',
        "self.tone + text": "text + self.tone",
        "[:50]": "[:51]",
        "strip()": "lstrip()",
        'suffix("?")': 'suffix(".")',
        'MARK = "!"': 'MARK = "?"',
        "upper()": "lower()",
        "Find things": "Find stuff",
        "int = 4": "int = 5",
        "limit: int": "limit: float",
        "text * 1": "text * 2",
        "Be brief": "Be long",
        "look_*": "look*",
        '"m1"': '"m2"',
        "localhost:9": "localhost:8",
        "(21)": "(22)",
        ": 31": ": 32",
        "[agent, spare]": "[spare, agent]",
        "Fallback(": "Race(",
    }
    usual = build().fingerprint()
    assert [old for old, new in edits.items() if build(old, new).fingerprint() == usual] == []


def test_keys_comments_layout_and_unused_values_do_not_change_it(build):
    edits = {
        "key-one": "key-two",
        ' api_key="key-one",': "",
        "# a comment": "# another",
        "def deeper(text):\n": "\n\ndef deeper(\n    text,\n):\n\n",
        '"unused"': '"idle"',
        "Retry(step, ": "Retry(agent=step, attempts=3, ",
    }
    usual = build().fingerprint()
    assert [old for old, new in edits.items() if build(old, new).fingerprint() != usual] == []


@pytest.mark.parametrize("variable", ["PROMPT_0", "PROMPT_poet"])
def test_what_a_constructor_loads_counts(build, monkeypatch, variable):
    usual = build().fingerprint()
    monkeypatch.setenv(variable, "edited")
    assert build().fingerprint() != usual


@pytest.mark.anyio
async def test_a_run_does_not_change_it(build):
    usual, flow = build().fingerprint(), build()
    assert (await flow.call("a task")).completed
    assert flow.fingerprint() == flow.replace({}).fingerprint() == usual


def test_a_prompt_that_is_edited_later_counts(build):
    flow = build()
    usual = flow.fingerprint()
    sys.modules["app"].CONFIG["style"] = "wordy"
    assert flow.fingerprint() != usual


def test_it_is_the_same_in_a_script_elsewhere(build, tmp_path):
    usual = build().fingerprint()
    script = shutil.copytree(tmp_path / "0", tmp_path / "elsewhere") / "main.py"
    script.write_text(f"{APP}\nprint(flow.fingerprint())")
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, script], env=environment).split() == [
        usual.encode()
    ]


def test_an_installed_apps_helpers_count(tmp_path, monkeypatch):
    found = set()
    for number in (1, 2):
        module = ModuleType("installed_app")
        module.__file__ = str(tmp_path / "site-packages" / "installed_app.py")
        monkeypatch.setitem(sys.modules, "installed_app", module)
        exec(f"def helper(): return {number}\ndef step(x): return helper()", vars(module))
        found.add(as_agent(module.step).fingerprint())
    assert len(found) == 2


def settings_file(prompt):
    settings = configparser.ConfigParser()
    settings.read_dict({"writer": {"prompt": prompt}})
    return settings


def long_column(last):
    return ["the same"] * 200 + [last] + ["the same"] * 200  # whose middle a repr leaves out


def templates(text):
    pages = {"page": "{% include 'part' %}", "part": text}
    return jinja2.Environment(loader=jinja2.DictLoader(pages))


def in_a_pattern(text):
    pattern = re.compile({"one": "[0-5]x{1,9}", "two": "[0-9]x{1,5}"}[text])  # the same characters
    return pydantic.TypeAdapter(Annotated[str, pydantic.Field(pattern=pattern)])


def dispatching(text):
    show = functools.singledispatch(lambda value: "")
    show.register(int, lambda value: text)
    return show


def in_a_client(text):
    client = httpx2.BaseTransport()  # any live object of another library
    client._instructions = [f"Say {text}"]
    return client


@pytest.mark.parametrize(
    "holding",
    [
        templates,
        in_a_client,
        io.StringIO,
        lambda text: ElementTree.ElementTree(ElementTree.fromstring(f"<a><b>{text}</b></a>")),
        lambda text: minidom.parseString(f"<a>{'<b/>' * 150}{text}</a>"),  # each leads to the next
        lambda text: re.compile("".join(long_column(text))),
        lambda text: re.compile("".join(sorted("onetw", key=text.find))).search,  # the same letters
        lambda text: re.Scanner([(text, None)]),
        lambda text: httpx2.Client(base_url=f"http://localhost/{text}", verify=False),
        lambda text: struct.Struct(f"{ord(text[0])}s"),
        lambda text: functools.cmp_to_key(lambda a, b: text),
        lambda text: operator.methodcaller("split", sep=text),
        lambda text: compile(text, "rule", "eval"),
        lambda text: defaultdict(lambda: text),
        lambda text: deque(maxlen=ord(text[0])),
        dispatching,
        in_a_pattern,
        lambda text: Decimal(ord(text[0])),
        lambda text: httpx2.Headers({"style": text}),
        settings_file,
        lambda text: bytearray(text.encode()),
        lambda text: array.array("b", text.encode()),
        lambda text: pydantic.AnyUrl(f"https://example.com/{text}"),
        lambda text: import_module("numpy").array(long_column(text)),
        lambda text: import_module("numpy").array(long_column(text), dtype=object),
        pytest.param(
            lambda text: import_module("pandas").DataFrame({"example": long_column(text)}),
            marks=pytest.mark.release,
        ),
    ],
)
def test_another_librarys_values_count_by_their_content(holding):
    def version(text):
        examples = holding(text)
        return as_agent(lambda task: f"{examples} {task}").fingerprint()

    assert version("one") == version("one") != version("two")


def numbered(texts, number):
    while True:
        number += 1
        yield f"{number}. {texts[0]}"


@pytest.mark.parametrize(
    "giving",
    [
        lambda text: itertools.cycle(["a", "b", text]),
        lambda text: itertools.cycle(sorted({"one": 1, "two": 2}, key=text.find)),
        lambda text: itertools.cycle({"a": text, "b": ""}.items()),
        lambda text: itertools.count(0, ord(text[0])),
        lambda text: itertools.chain([text], itertools.repeat("")),
        lambda text: zip(itertools.count(), itertools.cycle(text)),
        lambda text: map(text.format, range(9)),
        lambda text: filter(None, [text] * 9),
        lambda text: (text for _ in range(9)),
        lambda text: numbered([text], 0),
    ],
)
def test_an_iterator_counts_by_what_it_gives_and_not_by_its_position(giving):
    def step_with(texts):
        return lambda task: next(texts)

    step = step_with(giving("one"))
    versions = {as_agent(step_with(giving("one"))).fingerprint()}
    for _ in range(5):
        step("")
        versions.add(as_agent(step).fingerprint())
    assert len(versions) == 1
    assert as_agent(step_with(giving("two"))).fingerprint() not in versions


def using_libraries(key):
    pages = templates("a")
    page = jinja2.Template("a")
    log = io.StringIO()
    dice = random.Random()
    results = queue.Queue()
    done = threading.Event()
    logger = logging.getLogger(key)
    keys = httpx2.Headers({"x-api-key": key}), httpx2.BasicAuth("me", key), pydantic.SecretStr(key)
    keys += (httpx2.Client(base_url=f"http://{key}@localhost/?sig={key}", verify=False),)

    def step(task):
        print(pages.get_template("page").render(), page.module, file=log)
        results.put(f"{task} {dice.random()}")
        logger.debug("done")
        done.set()
        return len(keys)

    return step


def test_neither_the_use_of_another_librarys_objects_nor_their_keys_count():
    used = using_libraries("key-one")
    used("a task")
    assert as_agent(used).fingerprint() == as_agent(using_libraries("key-two")).fingerprint()


def test_a_class_that_can_set_items_is_state_only_if_the_flow_sets_them():
    class Prompts:
        def __init__(self, text):
            self.texts = {"short": text}

        def __setitem__(self, name, text):
            self.texts[name] = text

    def version(text):
        prompts = Prompts(text)
        return as_agent(lambda _: prompts.texts["short"]).fingerprint()

    assert version("one") != version("two")


def test_one_agent_used_twice_is_not_two_alike():
    a, b = LLMAgent(model="openai/a"), LLMAgent(model="openai/a")
    assert (a >> a).fingerprint() != (a >> b).fingerprint()
