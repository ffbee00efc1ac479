"""Programs written against a release keep working: lines may join public_api.txt, but not leave."""

import inspect
import re
import subprocess
import sys
from functools import cached_property
from importlib import import_module
from pathlib import Path

from loopwright import Graph, node
from scripts import reference

PINNED = Path(__file__).with_name("public_api.txt")
OPERATORS = [
    f"__{name}__" for name in ("call", "getitem", "contains", "iter", "aiter", "enter", "aenter")
]


def members(kind):
    assigned = re.findall(r"self\.([a-z]\w*)(?:: [^=\n]+)? = ", inspect.getsource(kind))
    cached = [name for name, member in vars(kind).items() if isinstance(member, cached_property)]
    fields = [*inspect.get_annotations(kind), *assigned, *cached]
    yield from (name for name in fields if not name.startswith("_"))
    yield from (name for name in OPERATORS if vars(kind).get(name))
    yield from (line for line, _ in reference.members(kind))


def public_api():
    for module in map(import_module, reference.MODULES):
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            yield f"{module.__name__}: {reference.heading(name, thing)}"
            if inspect.isclass(thing):
                yield from (f"{module.__name__}: {name}.{member}" for member in members(thing))
    graph = Graph([node(lambda: 1, output_name="one")])
    for name in ("inputs", "plan"):  # their types are not exported
        kind = type(getattr(graph, name))
        yield from (f"loopwright: Graph.{name}.{member}" for member in members(kind))


def test_names_and_signatures_are_as_pinned():
    assert sorted(set(public_api())) == PINNED.read_text(encoding="utf-8").splitlines()


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `make reference`"


def test_every_public_name_is_explained():
    for _, things in reference.public():
        for name, thing in things:
            text = reference.VALUES.get(name) or reference.prose(thing)
            assert text and not text.startswith(f"{name}("), name


def test_importing_and_running_a_flow_loads_nothing_heavy():
    program = (
        "import sys; from loopwright import *; CycleFlow([str]).call_sync(1);"
        "print(*{'litellm', 'openai', 'pydantic', 'rich', 'click', 'mcp'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"


if __name__ == "__main__":  # after an addition: python -m tests.test_public_api
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(public_api()))), encoding="utf-8")
