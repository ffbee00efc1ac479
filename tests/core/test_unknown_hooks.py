"""The error for a hook that another class of flow has."""

import pytest

from loopwright import ConfigError, Flow, Traits, as_agent


def test_the_error_names_the_flow_that_declares_the_hook():
    class Vote(Flow):
        traits = Traits(hooks=("after_ballot",))

    with pytest.raises(ConfigError, match="Only a Vote has it"):
        as_agent(str.upper).hook(after_ballot=print)
