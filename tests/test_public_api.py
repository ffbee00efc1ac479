"""Programs written against a release keep working: lines may join public_api.txt, but not leave."""

import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from scripts import reference

PINNED = Path(__file__).with_name("public_api.txt")


def public_api():
    for module in map(import_module, reference.MODULES):
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            yield f"{module.__name__}: {reference.heading(name, thing)}"
            if inspect.isclass(thing):
                fields = [key for key in inspect.get_annotations(thing) if not key.startswith("_")]
                for member in [*fields, *(line for line, _ in reference.members(thing))]:
                    yield f"{module.__name__}: {name}.{member}"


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
