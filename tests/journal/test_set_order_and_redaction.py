"""Sets that no leaf returned, keys that a flow passes on, and the journal's format number."""

import copy
import json
import pickle
import shutil
from collections import defaultdict
from dataclasses import dataclass

import pytest

from loopwright import (
    BroadcastFlow,
    LLMAgent,
    MapFlow,
    Retry,
    SequentialFlow,
    StoreError,
    as_agent,
)
from loopwright.core.journal.format.sets import ordered_set
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.fixtures.version1 import STORE, Flows
from tests.support.journals import contents

pytestmark = pytest.mark.anyio
KEY = "sk-madeup0123456789abcdef"
ORDERS = [[0, 8, 16], [16, 0, 8]]  # these collide, so a set keeps them as they were added


async def test_the_order_of_a_set_that_a_flow_returns_is_recorded(steps, run):
    async def numbers(message):
        await steps("a").call(message)
        return set(order)

    outputs = []
    for order in ORDERS:  # noqa: B007
        flow = SequentialFlow([numbers, MapFlow(steps("b")), steps("c")])
        outputs.append((await flow.call("x", **run)).output)
    assert list(set(ORDERS[0])) != list(set(ORDERS[1]))
    assert (outputs[0], steps.runs) == (outputs[1], {"a": 1, "b": 3, "c": 1})


async def test_a_map_over_a_set_of_the_flows_own_resumes_and_pairs_with_it(steps, run):
    @as_agent
    async def flow(_):
        items = set(order)
        return dict(zip(items, (await MapFlow(steps("b")).call(items)).output, strict=True))

    for order in ORDERS:
        assert (await flow.call("x", **run)).output == {n: f"{n} b" for n in order}
    assert steps.runs == {"b": 3}


async def test_a_set_as_the_message_keeps_its_first_order(steps, run):
    @as_agent
    async def flow(items: set[int]):
        return [(await steps("b").call(item)).output for item in items]

    first, again = [(await flow.call(set(order), **run)).output for order in ORDERS]
    assert first == again


def test_a_replayed_set_behaves_as_a_set():
    members = ordered_set(set, [3, 2, 1])
    assert (repr(members), members, members - {1}) == ("{3, 2, 1}", {1, 2, 3}, {2, 3})
    assert list(copy.deepcopy(members)) == list(pickle.loads(pickle.dumps(members))) == [3, 2, 1]
    members.add(0)
    members.remove(2)
    assert [members.pop() for _ in range(3)] == [3, 1, 0]


@dataclass
class Tally:
    counts: dict[str, int]


async def test_a_refusal_says_which_part_cannot_be_kept(store, run):
    async def count(_) -> list[Tally]:
        return [Tally(defaultdict(lambda: 1))]

    with pytest.raises(StoreError, match=r"defaultdict whose factory .* at \[0\]\.counts"):
        await as_agent(count).call("x", **run)
    with pytest.raises(StoreError, match="'lambda' cannot be stored: it holds a whole number"):
        await as_agent(lambda _: [10**5000]).call("x", store=store)
    with pytest.raises(StoreError, match="The message to 'count' cannot be stored: it holds"):
        await as_agent(count).call(10**5000, store=store)


async def test_a_key_that_a_model_repeats_from_an_error_is_not_stored(steps, store, run):
    model = ScriptedModel(lambda request: f"Revoke {request.messages[-1].text.split()[-1]} now")
    fixer = LLMAgent(name="fixer", model=model, memory=(memory := store.memory("user")))

    async def fail(_):
        raise ValueError(f"bad key {KEY}")

    @as_agent
    async def flow(message):
        try:
            await as_agent(fail).call(message)
        except ValueError as error:
            return await (fixer >> steps("a")).call(f"Fix this: {error}")

    assert (await flow.call("x", **run)).output == f"Revoke {KEY} now a"
    assert KEY not in await contents(store)
    assert (await flow.call("x", **run)).output == "Revoke [hidden] now a"
    assert (len(model.requests), steps.runs) == (1, {"a": 1})
    said = [entry.message.text for entry in await memory.transcript()]
    assert said == ["Fix this: bad key [hidden]", "Revoke [hidden] now"]


async def test_a_key_in_a_collected_error_is_not_stored_by_the_step_that_reads_it(store, run):
    async def fail(_):
        raise ValueError(f"bad key {KEY}")

    flow = BroadcastFlow([fail], errors="collect") >> (lambda errors: str(errors[0]))
    assert KEY in (await flow.call("x", **run)).output
    assert KEY not in await contents(store)


async def test_data_that_an_error_happens_to_quote_stays_whole(steps, run):
    url, tries = "https://example.org/?page_token=0123456789", []

    async def fetch(address):
        tries.append(address)
        if len(tries) == 1:
            raise ConnectionError(address)
        return f"Fetched {address}"

    flow = Retry(fetch, wait=0) >> steps("a")
    for _ in range(2):
        assert (await flow.call(url, **run)).output == f"Fetched {url} a"
    assert tries == [url, url]


async def test_a_run_of_format_1_turns_3_only_when_it_gains_an_entry(tmp_path):
    async def format_of(run_id):
        return json.loads((await store.find(run_id, "run")).body)["format"]

    flows = Flows(down=False)
    with SQLiteStore(shutil.copy(STORE, tmp_path), create=False) as store:
        await flows.everything.resume("finished", store=store)
        await flows.failing.resume("failed", store=store)
        await as_agent(str).call("x", store=store, run_id="new")
        assert [await format_of(name) for name in ("finished", "failed", "new")] == [1, 3, 3]
