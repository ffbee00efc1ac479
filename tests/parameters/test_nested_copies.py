"""Copies and fingerprints of random nestings. LOOPWRIGHT_SEEDS sets the number of shapes."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from loopwright import ConfigError
from tests.support.nestings import Boom, World, random_shape
from tests.support.seeds import each_seed

pytestmark = pytest.mark.filterwarnings("ignore:.*sent only the observer")
SEEDS = range(int(os.environ.get("LOOPWRIGHT_SEEDS", 12)))
TIED = ("revise", "agree", "short_circuit", "remember")  # another argument may forbid a change
CHOICES = {
    "break_match": ["exact"],
    "returns": ["observer"],
    "revise": ["best"],
    "errors": ["stop", "collect", "raise"],
    "agree": ["any"],
    "on_truncated": ["accept"],
}


def built(seed):
    return World(seed).build(random_shape(seed))


def other_values(key, value):
    if (last := key.rpartition(".")[2]) in CHOICES:
        return [each for each in CHOICES[last] if each != value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1]
    if isinstance(value, str):
        return [value + "x"]
    return [each for each in (2, ["x"], [3, 4], {"seed": 1}, "x", True) if each != value]


async def output_of(flow):
    try:
        return (await flow.call("start", human=World.human)).output
    except Boom as error:
        return f"Boom: {error}"


@pytest.mark.anyio
@each_seed(SEEDS)
async def test_an_unchanged_copy_behaves_alike_and_has_the_fingerprint(seed):
    flow, expected = built(seed), await output_of(built(seed))
    usual = flow.fingerprint()
    for copy in (flow.replace({}), flow.replace(flow.parameters())):
        assert copy is not flow
        assert await output_of(copy) == expected
        assert copy.fingerprint() == flow.fingerprint() == usual


def test_another_process_has_the_same_fingerprints():
    script = (
        "from tests.parameters.test_nested_copies import SEEDS, built\n"
        "for seed in SEEDS: print(built(seed).replace({}).fingerprint())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-W", "ignore", "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        text=True,
    )
    assert printed.split() == [built(seed).fingerprint() for seed in SEEDS]


@pytest.mark.anyio
@each_seed(SEEDS)
async def test_a_copy_that_is_changed_and_changed_back_behaves_alike(seed):
    flow = built(seed)
    usual = {k: v for k, v in flow.parameters().items() if type(v) is int}
    copy = flow.replace({key: value + 1 for key, value in usual.items()}).replace(usual)
    assert await output_of(copy) == await output_of(built(seed))
    assert copy.parameters() == flow.parameters()


@pytest.mark.parametrize("seed", SEEDS)
def test_any_one_changed_parameter_changes_the_fingerprint(seed):
    flow = built(seed)
    seen = {flow.fingerprint()}
    found = list(flow.parameters().items())
    for key, value in random.Random(seed).sample(found, min(len(found), 15)):
        for other in other_values(key, value):
            try:
                copy = flow.replace({key: other})
            except ConfigError:
                continue
            changed = copy.fingerprint()
            assert changed not in seen, key
            seen.add(changed)
            break
        else:
            assert key.endswith(TIED), key
