"""`check_flow` on what a flow keeps on itself: its copies, and a resume after a restart."""

import random

import pytest

from loopwright import Flow, Retry
from loopwright.testing import check_flow


class Breaker(Flow):
    """Stops trying its first part once that has failed."""

    is_open = False

    async def has_tripped(self, context):
        return self.is_open

    async def orchestrate(self, context, message):
        if not await self.has_tripped(context):
            try:
                return await context.attempt(self.parts[0], message)
            except Exception as error:
                if not context.catches(error):
                    raise
                self.is_open = True
        return await context.step(self.parts[1], message)


class RecordedBreaker(Breaker):
    async def has_tripped(self, context):
        return await context.choose(lambda: self.is_open)


def test_state_that_steers_a_flow_must_be_recorded():
    with pytest.raises(AssertionError, match="resumes on a newly built flow"):
        check_flow(lambda part: Breaker([part(), part()]))
    check_flow(lambda part: RecordedBreaker([part(), part()]))


def test_a_flow_whose_copy_differs_is_found_at_any_depth():
    class Salted(Flow):
        def __init__(self, part):
            super().__init__([part])
            self._salt = random.random()

        async def orchestrate(self, context, message):
            return await context.step(self.parts[0], message)

    with pytest.raises(AssertionError, match="the copy of 'Salted' has another fingerprint"):
        check_flow(lambda part: Retry(Salted(part()), wait=0))
