"""Who may reach a server that a command starts: whoever has its token, and no other site's page."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send


@dataclass(frozen=True)
class AccessCheck:
    """ASGI middleware. Loopback is no boundary, since a machine has other users and a browser.

    Attributes:
        token: What clients send as `Authorization: Bearer TOKEN`.
        origins: The other sites whose pages may call, such as `"http://localhost:3000"`.
        only_local: Whether the Host must be a name of loopback. A site can point its own name at
            loopback, and its pages then count as the server's own.
        for_browsers: Whether a link with `?token=` signs a browser in, by a cookie.
    """

    app: ASGIApp
    token: str = field(repr=False)
    origins: Sequence[str] = ()
    only_local: bool = True
    for_browsers: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        instead = self._instead(Request(scope)) if scope["type"] == "http" else None
        await (instead or self.app)(scope, receive, send)

    def _instead(self, request: Request) -> Response | None:
        """Return the response to a request that does not get through."""
        host = request.headers.get("host", "").lower()
        name, _, port = host.rpartition(":")
        if self.only_local and not is_loopback((name if port.isdigit() else host).strip("[]")):
            return _refusal(421, "This server answers only to localhost. See --token.")
        origin = request.headers.get("origin", "").lower()
        allowed = [each.lower().rstrip("/") for each in self.origins]
        if origin and origin not in (*allowed, f"http://{host}", f"https://{host}"):
            return _refusal(403, "Pages of this origin may not call this server.")
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _is_same(given, self.token):
            return None
        if self.for_browsers:
            return self._sign_in(request, host, origin)
        return _refusal(401, "Send the server's token as `Authorization: Bearer TOKEN`.")

    def _sign_in(self, request: Request, host: str, origin: str) -> Response | None:
        # A browser sends a host's cookies to all of its ports. So each server names its own, it
        # is not the token, and it allows a change only from a page that shows its origin.
        name = f"loopwright-{sha256(host.encode()).hexdigest()[:8]}"
        value = hmac.new(self.token.encode(), b"cookie", "sha256").hexdigest()
        if request.method == "GET" and _is_same(request.query_params.get("token", ""), self.token):
            response = RedirectResponse(request.url.remove_query_params("token"), 303)
            is_secure = request.url.scheme == "https"
            response.set_cookie(name, value, httponly=True, samesite="lax", secure=is_secure)
            return response
        if not _is_same(request.cookies.get(name, ""), value):
            return _refusal(401, "Open the link with the token, which the server has printed.")
        if request.method not in ("GET", "HEAD") and not origin:
            return _refusal(403, "A browser's request must name its origin.")
        return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_same(given: str, secret: str) -> bool:
    return bool(secret) and hmac.compare_digest(given.encode(), secret.encode())


def _refusal(status: int, message: str) -> Response:
    challenge = {"www-authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"code": "refused", "message": message}, status, challenge)
