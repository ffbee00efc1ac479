"""The MCP SDK for TypeScript, which checks a form's schema and gives up on a silent call."""

from uuid import UUID, uuid4

import pytest

from loopwright import ask
from loopwright.serve import mcp, mcp_server
from tests.support.front_ends import node
from tests.support.served_chat import patiently
from tests.support.serving import identify, serving

pytestmark = [pytest.mark.anyio, pytest.mark.browser]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def ticket(message: str) -> str:
    return str(await ask(message, UUID))


async def test_a_call_outlasts_the_timeout_and_a_form_is_legal(store, monkeypatch):
    monkeypatch.setattr(mcp, "KEEP_ALIVE", 0.1)
    app = mcp_server([patiently, ticket], store=store).http_app(identify=identify)
    async with serving(app) as url, node("mcp_client.cjs") as call:
        key = str(uuid4())
        asked = await call(f"{url}/mcp", name="ticket", arguments={"message": "Which?"}, answer=key)
        slow = {"name": "patiently", "arguments": {"seconds": 3}, "timeout": 1500}
        assert asked["said"] == [key]
        assert (await call(f"{url}/mcp", **slow, resets=True))["said"] == ["done"]
        assert "timed out" in (await call(f"{url}/mcp", **slow, resets=False))["said"][0]
