"""An error that the same request would meet again is not retried."""

import pytest

from loopwright import LLMAgent, ModelError
from loopwright.models import ContextOverflowError
from tests.support import wire
from tests.support.provider import Fault

pytestmark = pytest.mark.anyio


async def test_a_server_that_says_not_to_retry_is_believed(fake, adapter):
    fake.script = lambda body: Fault(500, headers={"x-should-retry": "false"})
    with pytest.raises(ModelError):
        await LLMAgent(model=fake.model(adapter)).call("Hi")
    assert fake.count == 1


@pytest.mark.parametrize(
    ("code", "requests"),
    [("invalid_image", 1), ("data_residency_mismatch", 1), ("server_error", 3)],
)
async def test_a_failed_response_is_retried_only_if_the_server_was_at_fault(fake, code, requests):
    error = {"code": code, "message": "It cannot be used."}
    fake.script = lambda body: wire.response([], stream=True, status="failed", error=error)
    with pytest.raises(ModelError, match="cannot be used"):
        await LLMAgent(model=fake.model(api="responses")).call("Hi", on_event=lambda event: None)
    assert fake.count == requests


async def test_a_request_that_is_too_large_is_an_overflow(fake, adapter, listener):
    error = {"type": "request_too_large", "message": "Request exceeds the maximum size"}
    fake.script = [wire.body({"type": "error", "error": error}, 413)]
    with pytest.raises(ContextOverflowError) as caught:
        await LLMAgent(model=fake.model(adapter)).call("Hi", on_event=listener)
    assert caught.value.status == 413
