"""Every public name is documented, and importing the package is light."""

import subprocess
import sys
import typing

from loopwright import CallOptions, Event
from scripts import reference


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `make reference`"


def test_every_public_name_is_explained():
    for _, things in reference.public():
        for name, thing in things:
            text = reference.VALUES.get(name) or reference.prose(thing)
            assert text and not text.startswith(f"{name}("), name


def test_a_plain_call_loads_neither_events_nor_the_journal():
    program = (
        "import sys; from loopwright import CycleFlow, Graph, LLMAgent;"
        "CycleFlow([str]).call_sync(1); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "loopwright.core.values.result" in loaded
    assert not {"loopwright.core.values.events", "loopwright.core.journal.journal"} & {*loaded}


def test_the_options_have_types_that_a_program_can_read():
    assert Event.__name__ in str(typing.get_type_hints(CallOptions)["on_event"])


def test_importing_and_running_a_flow_loads_nothing_heavy():
    program = (
        "import sys; from loopwright import *; CycleFlow([str]).call_sync(1);"
        "print(*{'litellm', 'openai', 'pydantic', 'rich', 'click', 'mcp'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
