"""The token, and the checks of Host and Origin, that stand before a command's server."""

import httpx
import pytest
from starlette.responses import PlainTextResponse

from loopwright.serve.access import AccessCheck

pytestmark = pytest.mark.anyio
HOME = "http://127.0.0.1:8000"


def client(**options):
    app = AccessCheck(PlainTextResponse("in"), "sesame", **options)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=HOME)


async def test_a_request_needs_the_token_a_local_host_and_a_known_origin():
    token = {"authorization": "Bearer sesame"}
    async with client(origins=["http://localhost:3000/"]) as web:
        for headers, status in [
            (token, 200),
            (token | {"origin": "http://localhost:3000"}, 200),
            ({}, 401),
            ({"authorization": "Bearer other"}, 401),
            ({"authorization": "sesame"}, 401),
            (token | {"host": "site.example"}, 421),
            (token | {"host": "127.0.0.1.site.example:80"}, 421),
            (token | {"origin": "http://localhost:3001"}, 403),
            (token | {"origin": "null"}, 403),
        ]:
            assert (await web.post("/", headers=headers)).status_code == status, headers
        assert (await web.get("/?token=sesame")).status_code == 401


async def test_a_link_signs_a_browser_in():
    async with client(for_browsers=True) as web:
        assert (await web.get("/runs?token=other")).status_code == 401
        moved = await web.get("/runs?token=sesame&page=2")
        assert moved.headers["location"] == f"{HOME}/runs?page=2"
        assert "sesame" not in moved.headers["set-cookie"]
        assert (await web.get("/runs")).text == "in"
        assert (await web.post("/runs", headers={"origin": HOME})).text == "in"
        for headers in ({}, {"origin": "http://127.0.0.1:3000"}):
            assert (await web.post("/runs", headers=headers)).status_code == 403
