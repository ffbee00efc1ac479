"""CopilotKit's own packages, straight at our server and with their runtime between."""

import pytest

from tests.support.front_ends import chat_server, node

pytestmark = [pytest.mark.anyio, pytest.mark.browser]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def page():
    async with node("copilotkit.cjs") as run:
        yield run


async def test_a_reload_in_mid_reply_catches_up_on_another_server(page, tmp_path):
    with chat_server(tmp_path) as first, chat_server(tmp_path) as second:
        await page(load=first.url, say="pay A-1")
        await page(say="slowly go", at="Good ", warns=True)
        report = await page(load=second.url, at="Good ", touch=str(tmp_path / "go"))
        paid = ["pay A-1", "paid A-1", "So: paid A-1"]
        assert report["said"] == [*paid, "slowly go", "Good morning"]
        await page(say="slowly never", at="Good ", stop=True)
        assert (await page(say="hello you"))["said"][-3:] == [
            "slowly never",
            "hello you",
            "Heard hello you",
        ]
        assert first.effects == ["pay A-1"]


async def test_the_approve_button_works_after_a_restart_and_a_reload(page, tmp_path):
    with chat_server(tmp_path) as server:
        asked = (await page(load=server.url, say="refund A-1"))["interrupts"]
        server.kill()
        assert (await page(load=server.url))["interrupts"] == asked != []
        report = await page(approve=True)
        assert report["said"] == ["refund A-1", "refunded A-1", "So: refunded A-1"]
        assert (report["interrupts"], server.effects) == ([], ["refund A-1"])


@pytest.mark.parametrize("through_runtime", [False, True])
async def test_front_end_tools_context_approvals_and_suggestions(page, tmp_path, through_runtime):
    with chat_server(tmp_path) as server:
        url = (await page(runtime=server.url))["url"] if through_runtime else server.url
        shown = ["show A-1", "shown A-1", "So: shown A-1"]
        assert (await page(load=url, say="show A-1"))["said"] == shown
        await page(say="refund A-1")
        said = (await page(approve=True))["said"]
        assert said == [*shown, "refund A-1", "refunded A-1", "So: refunded A-1"]
        assert (await page(load=url))["said"] == said
        assert "Orders" in (await page(say="recap"))["said"][-1]
        [suggestion] = (await page(suggest=True))["suggestions"]
        assert (suggestion["message"], server.effects) == ("Tell me more", ["refund A-1"])
