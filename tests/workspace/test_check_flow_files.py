"""`check_flow` finds a combinator that reports one draft and leaves the files of another."""

import pytest

from loopwright import Flow
from loopwright.testing import check_flow


class First(Flow):
    def __init__(self, part, names_winner):
        super().__init__([part])
        self.names_winner = names_winner

    async def orchestrate(self, context, message):
        results = await context.parallel(
            range(2),
            lambda branch, _: branch.step(self.parts[0], message),
            keep_conversation=(lambda _: 0) if self.names_winner else None,
        )
        return results[0]


def test_a_contest_must_name_its_winner():
    check_flow(lambda part: First(part(), names_winner=True))
    with pytest.raises(AssertionError, match=r"no rival's.\n.*with the files of .*branch 2"):
        check_flow(lambda part: First(part(), names_winner=False))
