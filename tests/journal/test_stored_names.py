"""No stored name or key depends on how the package is laid out."""

import json
import shutil

import pytest

from loopwright.stores import SQLiteStore
from tests.fixtures.errors1 import ERRORS, KEYS, STORE, Flows, go_on

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(tmp_path):
    with SQLiteStore(shutil.copy(STORE, tmp_path), create=False) as store:
        yield store


@pytest.mark.parametrize("run_id", ["errors", "written today"])
async def test_each_of_our_errors_replays_as_its_own_class(store, run_id):
    await Flows().errors.call(list(ERRORS), store=store, run_id="written today")
    flows = Flows()
    result = await flows.errors.resume(run_id, store=store)
    assert flows.raised == []
    assert [(type(x), str(x)) for x in result.output] == [
        (type(x), str(x)) for x in ERRORS.values()
    ]


async def test_our_errors_are_stored_by_class_name_alone(store):
    await Flows().errors.call(["GraphConfigError"], store=store, run_id="new")
    entry = json.loads((await store.find("new", "r/1.0")).body)
    assert entry["error"]["classes"][:2] == [
        "loopwright:GraphConfigError",
        "loopwright:ConfigError",
    ]


async def test_journal_keys_and_idempotency_keys_are_the_first_releases(store):
    found = await go_on(store)
    later = ("#move-", "#hook-", "#request-", "#task", "#question")  # in formats 2 and 3
    found["journal"] = [key for key in found["journal"] if not any(each in key for each in later)]
    assert found == json.loads(KEYS.read_text(encoding="utf-8"))
