"""A verdict as a value."""

import pytest

from loopwright import Review, Verdict


@pytest.mark.parametrize("kind", [Verdict, Review])
def test_a_verdict_is_true_if_it_is_done(kind):
    assert kind(True)
    assert not kind(False, "No.", score=9)
