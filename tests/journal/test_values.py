"""Values come back as they were, or are refused when they are written."""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum, StrEnum
from functools import cached_property
from hashlib import sha256
from typing import Any

import pytest
from pydantic import BaseModel, Field, SecretStr, create_model

from loopwright import (
    CycleFlow,
    MapFlow,
    Message,
    ReplayError,
    SequentialFlow,
    StoreError,
    ToolCall,
    Verdict,
    as_agent,
)
from loopwright.core.values.snapshot import fingerprint
from tests.support.journals import contents, status

pytestmark = pytest.mark.anyio


class Colour(Enum):
    RED = 1


class Word(StrEnum):
    YES = "yes"


class Order(BaseModel):
    number: int = Field(alias="no")
    due: date | None = None
    price: Decimal = Decimal("1.10")

    @cached_property
    def label(self):
        return f"#{self.number}"


class Rush(Order):
    fee: int = 5


class Login(BaseModel):
    key: SecretStr


@dataclass
class Parcel:
    orders: list[Order]
    tags: set[str] = field(default_factory=set)


def giving(value, hint=Any):
    async def make(_):
        make.runs += 1
        return value

    make.runs, make.__annotations__ = 0, {} if hint is Any else {"return": hint}
    return make


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        ({"a": [1, 1.0, True, None, "\0 \ud800 é"], "usage": {}}, Any),
        (Verdict(False, "More.", 0.5), Any),
        (Message("assistant", "Hi", tool_calls=(ToolCall("f", {"x": 1}, "c1"),)), Any),
        (Order(no=1, due=date(2030, 1, 2)), Order),
        (Parcel([Order(no=1)], {"a"}), Parcel),
        ((1, "a"), tuple[int, str]),
        ({1: b"x"}, dict[int, bytes]),
        (Colour.RED, Colour),
        (datetime(2030, 1, 2, tzinfo=UTC), datetime),
        (None, Order | None),
        (1, float),
    ],
)
@pytest.mark.either_loop
async def test_a_value_comes_back_equal_and_of_its_class(value, hint, run):
    make = giving(value, hint)
    flow = SequentialFlow([make, lambda got: type(got).__name__])
    for _ in range(2):
        result = await flow.call("x", **run)
        assert (result.steps[0].output, type(result.steps[0].output)) == (value, type(value))
    assert make.runs == 1


@pytest.mark.parametrize("value", [Counter(a=1), Word.YES])
async def test_a_subclass_of_a_plain_type_stays_what_it_is(value, run):
    first, again = [(await as_agent(giving(value)).call("x", **run)).output for _ in range(2)]
    assert first == again == value
    assert type(first) is type(again) is type(value)


def holding_itself():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        ((1, 2), Any),
        ({1: "a"}, Any),
        (math.nan, float),
        (object(), Any),
        (Order(no=1), Any),
        (Rush(no=1), Order),
        (Login(key="hunter2"), Login),
        (holding_itself(), Any),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.either_loop
async def test_a_value_that_would_change_is_refused_by_name(value, hint, steps, store, run):
    with pytest.raises(StoreError, match="'sequence/make' cannot be stored") as refusal:
        await SequentialFlow([steps("a"), giving(value, hint)]).call("x", **run)
    assert "hunter2" not in str(refusal.value) + await contents(store)
    assert (await SequentialFlow([steps("a"), giving("ok")]).call("x", **run)).output == "ok"
    assert steps.runs == {"a": 1}


async def test_the_message_is_decoded_by_the_first_steps_annotation(store, run):
    async def read(order: Order) -> str:
        return order.label

    await SequentialFlow([read]).call(Order(no=3), **run)
    seen = []
    await SequentialFlow([read]).resume("run", store=store, on_event=seen.append)
    assert seen[0].message == Order(no=3)


async def test_a_message_that_cannot_be_stored_starts_no_run(steps, store, run):
    with pytest.raises(StoreError, match="The message to 'a' cannot be stored"):
        await steps("a").call(object(), **run)
    assert await store.runs() == []


async def test_a_type_that_no_longer_fits_names_the_step(store, run):
    await SequentialFlow([giving(Order(no=1), Order)]).call("x", **run)
    for hint in (Login, Any):
        with pytest.raises(ReplayError, match="'sequence/make' no longer fits"):
            await SequentialFlow([giving(None, hint)]).call("x", **run)
    assert await status(store) == "finished"


async def test_a_class_may_gain_a_field_whose_default_is_empty(steps, run):
    old = create_model("Ticket", title=str)
    new = create_model("Ticket", title=str, tags=(list[str], []), owner=(str | None, None))
    await SequentialFlow([giving(old(title="t"), old), steps("a")]).call("x", **run)
    result = await SequentialFlow([giving(None, new), steps("a")]).call("x", **run)
    assert (result.steps[0].output, steps.runs) == (new(title="t"), {"a": 1})


async def test_a_step_may_change_its_input_in_place(run):
    async def grow(items):
        items.append(len(items))
        return items

    flow = CycleFlow([grow], cycles=30)
    assert [(await flow.call([], **run)).output for _ in range(2)] == [list(range(30))] * 2


def test_the_hash_sees_content_alone():
    looked_at = Order(no=1)
    assert looked_at.label == "#1"
    assert fingerprint(looked_at) == fingerprint(Order(no=1)) != fingerprint(Order(no=2))
    assert fingerprint({"a": 1, "b": {"x", "y"}}) == fingerprint({"b": {"y", "x"}, "a": 1})
    assert fingerprint(holding_itself()) == fingerprint(holding_itself())
    different = [[x] * 20 for x in (0, 0.0, -0.0, False, "0", None)] + [{"a": 0}, {}]
    assert len(set(map(fingerprint, different))) == len(different)


@pytest.mark.parametrize(
    ("value", "canonical"),
    [
        (-7, "-7"),
        ({"b": ("é", 1.5), "a": {2, 1}}, '{"a":[1,2],"b":["\\u00e9",1.5]}'),
        (Parcel([Order(no=1)]), '{"orders":[{"number":1,"price":"1.10"}]}'),
        (
            [Colour.RED, b"\x01", KeyError(), iter([]), object()],
            '[1,"01","<error>","<iterator>","<object>"]',
        ),
        (["x"] * 16, '{"<list>":"' + sha256(b'"x",' * 16).hexdigest() + '"}'),
    ],
)
def test_the_hash_is_the_documented_one(value, canonical):
    assert fingerprint(value) == sha256(canonical.encode()).hexdigest()[:32]


@pytest.mark.parametrize(
    "other",
    [
        {"a": [True], "b": 0.0},
        {"a": [1], "b": -0.0},
        {"a": [1], "c": 0.0},
        {"a": [1, 1], "b": 0.0},
        {"a": [1], "b": 0.0, "c": 0},
    ],
)
def test_a_long_list_of_dicts_is_not_taken_for_one_that_is_nearly_the_same(other):
    items = [{"a": [1], "b": 0.0} for _ in range(20)]
    assert fingerprint(items) != fingerprint([*items[:-1], other])


def test_a_long_list_hashes_the_same_whatever_was_hashed_before():
    items = [str(n) for n in range(40)]
    fresh = fingerprint(items)
    for other in range(8):
        fingerprint([other] * 20)
    fingerprint(items[:25])
    fingerprint(items[:26])
    assert fingerprint(items) == fresh


async def test_an_annotation_is_found_while_a_variable_of_its_function_is_unassigned(run):
    def due(use_later) -> date:
        return later if use_later else date(2030, 1, 2)

    assert (await as_agent(due).call(False, **run)).output == date(2030, 1, 2)
    later = None


async def test_items_that_cannot_be_stored_are_to_be_passed_as_a_list(run):
    with pytest.raises(StoreError, match=r"pass list\(message\)"):
        await MapFlow(str).call(range(3), **run)
