"""HTTP for `OpenAIModel`: a pool of connections for each event loop, and server-sent events."""

from __future__ import annotations

import json
from codecs import BOM_UTF8
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import anyio
import anyio.lowlevel

from ..core.runtime.background import stop_at_exit
from . import background
from .faults import ServerError

if TYPE_CHECKING:
    from ssl import SSLContext

    from httpx2 import AsyncClient, Request, Response

_COMMON_HEADERS = {
    "Accept": "application/json",
    "Content-Type": "application/json",
    "User-Agent": "loopwright",
}


@dataclass(frozen=True, slots=True)
class Server:
    """Where requests go, and the headers that say who is asking."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)


class Endpoint:
    """Posts to one server. It works out addresses and headers once, as they cost more than JSON."""

    def __init__(self, http: AsyncClient, server: Server) -> None:
        self.server = server
        self._http = http
        self._headers = http.headers.copy()
        self._headers.update(server.headers)
        self._samples: dict[str, Request] = {}  # a request for each path, with its parsed address

    async def post(
        self,
        path: str,
        content: bytes,
        headers: Mapping[str, str],
        query: Mapping[str, Any],
        *,
        stream: bool,
    ) -> Response:
        """Return the response, already read unless `stream`, or raise `ServerError`."""
        request = self._request(path, content, headers, query)
        response = None
        try:
            response = await self._http.send(request, stream=True)
            if not (stream and response.is_success):
                await _read(response)
        except Exception as error:
            began = response is not None and response.is_success
            raise ConnectionError(
                "The reply broke off." if began else "Connection error."
            ) from error
        if response.is_success:
            return response
        try:
            body = json.loads(response.content)
        except (ValueError, RecursionError):
            body = response.text
        raise ServerError(body.get("error", body) if isinstance(body, dict) else body, response)

    def _request(
        self, path: str, content: bytes, headers: Mapping[str, str], query: Mapping[str, Any]
    ) -> Request:
        if (sample := self._samples.get(path)) is None:
            base = urlsplit(self.server.url)
            url = base._replace(path=base.path.rstrip("/") + path).geturl()
            sample = self._samples[path] = self._http.build_request("POST", url)
        request = type(sample)(
            "POST",
            sample.url.copy_merge_params(query) if query else sample.url,
            headers=self._headers,
            cookies=self._http.cookies,
            content=content,
            extensions=sample.extensions,
        )
        if headers:
            request.headers.update(headers)
        return request


async def _read(response: Response) -> None:
    try:
        await response.aread()
    except BaseException:
        with suppress(Exception), anyio.CancelScope(shield=True):
            await response.aclose()
        raise


@cache
def load_http() -> SSLContext:
    """Import the HTTP stack and read the root certificates. It blocks, so give it a thread."""
    import httpx2

    return httpx2.create_ssl_context()


class Pool:
    """One event loop's connections, which every `OpenAIModel` shares until that loop ends."""

    def __init__(self) -> None:
        import httpx2

        self._http = httpx2.AsyncClient(
            verify=load_http(),
            headers=_COMMON_HEADERS,
            timeout=httpx2.Timeout(None, connect=10),  # the model's own timeout covers the rest
            limits=httpx2.Limits(max_connections=1_000, max_keepalive_connections=100),
            follow_redirects=True,
        )
        self._endpoints: WeakKeyDictionary[object, Endpoint] = WeakKeyDictionary()

    def endpoint(self, model: object, server: Server) -> Endpoint:
        """Return the endpoint of `model`, made anew if its address or key has changed."""
        found = self._endpoints.get(model)
        if found is None or found.server != server:
            found = self._endpoints[model] = Endpoint(self._http, server)
        return found

    async def open(self, loop: object) -> Pool:
        for other in list(_pools):  # loops that were closed by hand, with no shutdown
            if getattr(other, "is_closed", bool)():
                _pools.pop(other, None)
        _pools[loop] = self
        # asyncio and trio both finish suspended generators as they shut down. That is the only
        # hook that they share, and unlike a task it leaves nothing running.
        self._closer = self._close_at_shutdown(loop)
        await anext(self._closer)
        if background.inside.get():  # a loop that never shuts down
            stop_at_exit()
        return self

    async def _close_at_shutdown(self, loop: object) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            if _pools.pop(loop, None) is self:
                with anyio.CancelScope(shield=True):
                    await self._http.aclose()


_pools: dict[object, Pool] = {}


async def current_pool() -> Pool:
    """Return the pool of the running event loop."""
    loop = anyio.lowlevel.current_token().native_token
    return _pools.get(loop) or await Pool().open(loop)


class EventParser:
    """Finds server-sent events in bytes, looking at each byte once however long a line grows."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []  # the pieces of a line that has not ended yet
        self._data: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        """Return the data of each event that `received` completes."""
        lines = received.split(b"\n")
        rest = lines.pop()
        if lines and self._unfinished:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished.clear()
        if rest:
            self._unfinished.append(rest)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif not line.rstrip(b"\r"):
                if any(self._data):
                    events.append(b"\n".join(self._data))
                self._data.clear()
        return events


class EventReader:
    """The `data` of each event in a response. It must be closed.

    A server may ignore `stream` and send one JSON body. That comes as the only event, and
    `is_whole` is set.
    """

    def __init__(self, response: Response) -> None:
        self.is_whole = False
        self._response = response
        self._bytes = response.aiter_bytes()
        self._parser = EventParser()
        self._events: deque[bytes] = deque()
        self._began = False
        self._ended = False

    async def next(self) -> bytes | None:
        """Return the next event's data, or `None` at the end."""
        while not (self._events or self._ended):
            received = await anext(self._bytes, None)
            if received is None:
                self._ended = True
                received = b"\n\n"  # the last event may lack its blank line
            if not self._began:
                received = received.removeprefix(BOM_UTF8).lstrip()
                self._began = bool(received)
                if received.startswith(b"{"):
                    self.is_whole = self._ended = True
                    return b"".join([received, *[more async for more in self._bytes]])
            self._events += self._parser.feed(received)
        return self._events.popleft() if self._events else None

    async def close(self, *, patience: float) -> None:
        """Hang up, unless the response ends within `patience` seconds and frees its connection."""
        # A read that is cancelled unwinds every generator beneath it. aclose() leaves them
        # suspended, which trio reports as a ResourceWarning.
        with suppress(Exception), anyio.move_on_after(patience, shield=True):
            async for _ in self._bytes:
                pass
        with suppress(Exception), anyio.CancelScope(shield=True):
            await self._response.aclose()
