"""Runs of release 0.2.0 go on under today's rules for tools and retries, and repeat no effect."""

import shutil

import pytest

from loopwright import Paused
from loopwright.stores import SQLiteStore
from tests.fixtures.effects2 import DATABASE, flows

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("name", "output", "new_effects"),
    [
        ("charged twice", "receipt", []),
        ("about to charge again", "receipt", []),
        ("bytes in hex", "Done.", [{"a": b"rm"}]),
        ("a path as text", "Read.", []),
    ],
)
async def test_a_paused_run_goes_on(tmp_path, name, output, new_effects):
    effects = []
    flow = flows(effects)[name]
    async with SQLiteStore(shutil.copy(DATABASE, tmp_path)) as store:
        with pytest.raises(Paused) as paused:
            await flow.resume(name, store=store)
        answers = {question.id: True for question in paused.value.questions}
        result = await flow.resume(name, store=store, answers=answers)
    assert (result.output, effects) == (output, new_effects)
