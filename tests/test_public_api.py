"""Every public name is documented, and importing the package is light."""

import subprocess
import sys
import typing
from importlib.util import find_spec

import loopwright
from loopwright import CallOptions, Event
from scripts import reference


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `make reference`"


def test_every_public_name_is_explained():
    for _, things in reference.public():
        for name, thing in things:
            text = reference.VALUES.get(name) or reference.prose(thing)
            assert text and not text.startswith(f"{name}("), name


def test_plain_calls_load_no_feature_that_they_do_not_use():
    program = """
import sys
from loopwright import CycleFlow, Graph, LLMAgent, Message
from loopwright.models import Reply

class Echo:
    async def complete(self, request):
        return Reply(Message("assistant", "Hi"))

CycleFlow([str, LLMAgent(model=Echo())], cycles=2).call_sync(1)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unused = """
        core.agents.ask core.agents.fanout core.agents.parameters core.journal.format.entries
        core.journal.format.patches core.journal.record core.journal.store core.kernel.series
        core.layers.accounts core.values.client core.values.events core.values.provenance
        core.workspace.settings flows.parallel llm.tool_step llm.tools models.catalog
        models.ceiling models.limits
    """
    for name in unused.split():
        assert find_spec(f"loopwright.{name}") and f"loopwright.{name}" not in loaded, name


def test_the_options_have_types_that_a_program_can_read():
    assert Event.__name__ in str(typing.get_type_hints(CallOptions)["on_event"])
    assert typing.get_type_hints(loopwright.BaseAgent.resume)["store"] is loopwright.Store


def test_records_that_share_their_methods_act_as_frozen_dataclasses():
    limit = loopwright.StoppedByLimit
    assert len({limit(1), limit(1), limit(2)}) == 2
    assert loopwright.StoppedByStall() != loopwright.StoppedByAbort()
    plain, with_history = (loopwright.CycleInfo(1, "t", 2, 3, history=it) for it in ((), (0,)))
    assert plain == with_history
    assert repr(with_history) == "CycleInfo(number=1, task='t', draft=2, feedback=3, sent=())"


def test_importing_and_running_a_flow_loads_nothing_heavy():
    program = (
        "import sys; from loopwright import *; CycleFlow([str]).call_sync(1);"
        "print(*{'litellm', 'openai', 'pydantic', 'rich', 'click', 'mcp'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
