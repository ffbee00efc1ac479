"""OpenAI and compatible servers, spoken to directly over HTTP."""

from __future__ import annotations

import json
import os
from codecs import BOM_UTF8
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Unpack
from urllib.parse import urlsplit

import anyio.to_thread

from ..core.runtime.background import TEMPORARY_LOOP
from ..core.values import checks
from ..core.values.errors import ConfigError
from . import background, ollama, responses
from .base import ModelBase, ModelOptions, check_settings, checked_key, checked_url, tariff_of
from .catalog import listed_entry, listing
from .connections import EventParser, EventReader, Server, current_pool, load_http
from .decode import Decoder, relay
from .dialect import Dialect, Fitted
from .encode import Json, encode
from .errors import AuthenticationError, ModelError, RefittedError
from .faults import ServerError, translate
from .finish_reasons import checked_finish_reasons
from .listing import Listing
from .profiles import PROVIDERS, compatible_profile, provider_at
from .protocol import Reply, Request

if TYPE_CHECKING:
    from httpx2 import Response

OPENAI_URL = "https://api.openai.com/v1"
NO_KEY = "none"  # for a server that needs none. Some still insist on the header.

_DONE = b"[DONE]"
_dumps = json.JSONEncoder(separators=(",", ":")).encode


class OpenAIModel(ModelBase):
    """A model on OpenAI or a compatible server.

    `name` is the server's own name for it, with no prefix. Without `base_url`, the address and
    key default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`; another server gets only the
    `api_key` given here. The other options are those of `ModelBase`. Hosted providers' models
    have a known price and context window.

    `provider`, such as `"deepseek"`, says whose rules apply where the address does not show it.
    `api` is `"chat"` or `"responses"`; by default, the Responses API is used where it is needed.
    `finish_reasons` are the server's own words for a whole answer, beside the usual ones.
    """

    _api_owner = "openai"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        provider: str | None = None,
        api: Literal["auto", "chat", "responses"] = "auto",
        finish_reasons: Iterable[str] = (),
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__(name, **options)
        check_settings(self.settings)
        self._base_url = checked_url("base_url", base_url)
        self._api_key = checked_key(api_key)
        if provider is not None:
            checks.choice("provider", provider, PROVIDERS)
        checks.choice("api", api, ("auto", "chat", "responses"))
        self._provider = provider
        self._api = api
        self._finish_reasons = checked_finish_reasons(finish_reasons)
        self._served_name = name
        self._dialects: dict[str, Dialect] = {}  # by address, which the environment can change

    @property
    def provider(self) -> str:
        """The provider whose rules apply, or `"unknown"`."""
        return self._dialect().profile.name

    def server_url(self) -> str:
        """Return the URL that requests go to. It may hold a password."""
        return self._base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI_URL

    async def prepare(self) -> None:
        """Load the HTTP client and look the model up, off the event loop."""
        if self._listing is None:
            self._take_defaults(await anyio.to_thread.run_sync(self._load, abandon_on_cancel=True))

    def _load(self) -> Listing:
        load_http()
        entry = listed_entry(self.provider, self.name) or listed_entry("openai", self.name)
        return listing(entry, self.server_url())

    def _dialect(self) -> Dialect:
        url = self.server_url()
        if (dialect := self._dialects.get(url)) is None:
            dialect = self._dialects[url] = self._dialect_at(url)
        return dialect

    def _dialect_at(self, url: str) -> Dialect:
        host = urlsplit(url).hostname or ""
        known = provider_at(url)
        provider = self._provider or known
        # One gateway can lead to several providers, which cannot read each other's reasoning.
        origin = host if provider == known else f"{provider}@{host}"
        profile = compatible_profile(provider, self.name)
        profile = replace(profile, finish_reasons=self._finish_reasons)
        if host == "ollama.com":  # which gives each model its whole window
            profile = replace(profile, cuts_prompts=False)
        if self._api != "auto":  # so that a server's advice to change APIs stays an error
            profile = replace(profile, responses=True, prefers_responses=True)
        return Dialect(self.name, origin, profile)

    def _server(self, as_response: bool) -> Server:
        url = self.server_url()
        # What the environment holds is meant for OpenAI, or for the server that it names itself.
        if self._base_url is not None and provider_at(url) != "openai":
            return Server(url, bearer(self._api_key or NO_KEY))
        if self._api_key is not None:
            return Server(url, openai_headers() | bearer(self._api_key))
        key = checked_key(os.environ.get("OPENAI_API_KEY"))
        if key is None:
            raise AuthenticationError(
                f"{self.name} has no API key. Pass api_key=, or set OPENAI_API_KEY."
            )
        return Server(url, bearer(key) | openai_headers())

    async def complete(self, request: Request) -> Reply:
        """Make one attempt. Raises a `ModelError`; cancelling closes the connection."""
        await self.prepare()
        check_settings(request.settings)
        if TEMPORARY_LOOP.get():  # whose connections would close with it
            return await background.complete(self._complete, request)
        return await self._complete(request)

    async def _complete(self, request: Request) -> Reply:
        dialect = self._dialect()
        profile = dialect.profile
        if profile.cuts_prompts:
            ollama.check_fits(self.name, request, self.context_window)
        if self._api == "auto":
            as_response = responses.is_needed(self._served_name, profile, request)
        else:
            as_response = self._api == "responses"
        server = self._server(as_response)
        fitted = dialect.fit(request, responses.profile_for(profile) if as_response else None)
        trip = _RoundTrip(self.name, server, dialect, fitted, as_response)
        try:
            response = await trip.post(self, self._body(fitted, as_response))
        except ModelError as error:
            was_guess = as_response and self._api == "auto" and profile.name == "unknown"
            if not (was_guess and error.status in (404, 405, 501)):
                raise
            dialect.amend(responses=False)  # a gateway without that API
            raise RefittedError(str(error), status=error.status) from None
        if fitted.stream:
            await trip.read_stream(response, request)
        else:
            trip.read_whole(response.content)
        return trip.decoder.reply(tariff_of(self, request))

    def _body(self, request: Fitted, as_response: bool) -> Json:
        body = responses.encode(request) if as_response else encode(request)
        body["model"] = self._served_name
        if request.stream:
            body["stream"] = True
        profile = request.profile
        for common, own in (*profile.renamed_settings, ("max_tokens", profile.max_tokens)):
            if common in body:
                body.setdefault(own, body.pop(common))
        body |= body.pop("extra_body", {})
        return body


def bearer(key: str) -> dict[str, str]:
    """Return the header that carries an API key."""
    return {"authorization": f"Bearer {key}"}


def openai_headers() -> dict[str, str]:
    """Return the headers that OpenAI's own SDK takes from the environment."""
    headers = {}
    if organization := os.environ.get("OPENAI_ORGANIZATION") or os.environ.get("OPENAI_ORG_ID"):
        headers["openai-organization"] = organization.strip()
    if project := os.environ.get("OPENAI_PROJECT_ID"):
        headers["openai-project"] = project.strip()
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name, colon, value = line.partition(":")
        if colon:
            headers[name.strip().lower()] = value.strip()
    return headers


class _RoundTrip:
    """Sends one request, and reads its reply into `decoder`.

    Each failure is raised after its `except` block has ended. The HTTP client's error holds the
    request and its key, and must not become the context of ours.
    """

    def __init__(
        self, name: str, server: Server, dialect: Dialect, request: Fitted, as_response: bool
    ) -> None:
        self.decoder = Decoder(name, dialect, request)
        self._name = name
        self._server = server
        self._dialect = dialect
        self._request = request
        self._path = "/responses" if as_response else "/chat/completions"
        self._reader: Decoder | responses.ResponseReader = self.decoder
        if as_response:
            self._reader = responses.ResponseReader(self.decoder, Decoder(name, dialect, request))

    async def post(self, model: OpenAIModel, body: Json) -> Response:
        headers = body.pop("extra_headers", {})
        query = body.pop("extra_query", {})
        try:
            content = _dumps(body).encode()
        except TypeError as error:
            raise ConfigError(f"settings must be plain JSON values: {error}.") from None
        pool = await current_pool()
        try:
            endpoint = pool.endpoint(model, self._server)
            return await endpoint.post(
                self._path, content, headers, query, stream=self._request.stream
            )
        except Exception as error:
            failure = self._failure(error, began=False)
        raise failure

    def read_whole(self, content: bytes) -> None:
        try:
            body, chunks = _parse_whole(content)
        except Exception as error:
            failure = self._failure(error, began=False)
        else:
            for chunk in chunks:
                self._reader.add(chunk)
            if chunks:
                self._reader.end(marked=content.rstrip().endswith(_DONE))
            else:
                self._reader.add(body, whole=True)
            return
        raise failure

    async def read_stream(self, response: Response, listeners: Request) -> None:
        events = EventReader(response)
        failure = None
        patience = 0.0
        try:
            while True:
                try:
                    data = await events.next()
                    if data is None or data == _DONE:
                        break
                    chunk = _parse(data)
                except Exception as error:
                    failure = self._failure(error, began=True)
                if failure:
                    raise failure
                pieces = self._reader.add(chunk, whole=events.is_whole)
                await relay(listeners, () if events.is_whole else pieces)
            patience = 0.25  # the reply is whole, so its connection may serve again
        finally:
            await events.close(patience=patience)
        if held := self._reader.end(marked=data == _DONE):
            await relay(listeners, held)

    def _failure(self, error: Exception, *, began: bool) -> ModelError:
        settings = self._request.settings
        given = {**settings, "server_headers": self._server.headers}
        failure = translate(self._name, error, given, began=began)
        return self._dialect.learn(failure, str(error), self._request)


def _parse_whole(content: bytes) -> tuple[object, list[object]]:
    """Return a JSON body, or else the chunks of a server that streamed though not asked to."""
    try:
        return _parse(content.removeprefix(BOM_UTF8)), []
    except ValueError:  # with no events either, it is left for the decoder to refuse
        events = EventParser().feed(content + b"\n\n")
    return None, [_parse(data) for data in events if data != _DONE]


def _parse(data: bytes) -> object:
    """Return a body or a chunk, or raise the error that it holds."""
    body = json.loads(data.decode(errors="surrogatepass"))
    if isinstance(body, dict):
        kind = body.get("type")
        if body.get("error") or kind == "error":
            raise ServerError(body.get("error") or body)
        if kind == "response.failed":
            raise ServerError(body["response"].get("error") or "The response failed.")
    return body
