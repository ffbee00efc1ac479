import pytest

from loopwright import ConfigError, Flow, SequentialFlow
from loopwright.stores import SQLiteStore

pytestmark = pytest.mark.anyio


async def save(message):
    return "saved"


async def forgets(message):
    return save(message)


async def forgets_many(message):
    return [save(each) for each in message]


async def forgets_in_rows(message):
    return [{"id": each, "saved": save(each), "by": "me"} for each in message * 50]


async def forgets_one_field(message):
    return {"ok": True, "parts": ("a", ["b", save(message), "c"], "d"), "count": 1}


class Hasty(Flow):
    async def orchestrate(self, context, message):
        return context.step(self.parts[0], message)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    "step", [forgets, forgets_many, forgets_in_rows, forgets_one_field, Hasty([save])]
)
async def test_work_that_was_never_awaited_is_an_error(step, is_stored, empty_store_file):
    with SQLiteStore(empty_store_file) as store:
        options = {"store": store} if is_stored else {}
        with pytest.raises(ConfigError, match="Add an `await`"):
            await SequentialFlow([step]).call("ab", **options)
