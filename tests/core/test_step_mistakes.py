"""Values that are given as steps, and are none."""

import pytest

from loopwright import ConfigError, CycleFlow, Race
from loopwright.testing import ScriptedModel


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: Race([ScriptedModel(["a"])]), "LLMAgent"),
        (lambda: Race(["openai/gpt-5.6"]), "LLMAgent"),
        (lambda: CycleFlow([str], observer=[bool, bool]), "Panel"),
    ],
)
def test_what_is_no_step_is_refused_with_the_fix(build, fix):
    with pytest.raises(ConfigError, match=fix):
        build()
