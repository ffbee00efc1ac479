"""OpenAI and compatible servers, through the openai SDK's HTTP client."""

from __future__ import annotations

import json
import os
from collections.abc import Awaitable
from dataclasses import replace
from functools import cache
from typing import Any, Literal, Unpack
from urllib.parse import urlsplit

import anyio
import anyio.to_thread

from ..core.runtime.background import TEMPORARY_LOOP
from ..core.values import checks
from ..core.values.errors import ConfigError
from . import background, responses
from .base import ModelBase, ModelOptions, check_settings, checked_key, checked_url, tariff_of
from .catalog import listed_entry, listing
from .connections import Endpoint, current_pool
from .decode import Decoder, relay
from .dialect import Dialect, Fitted
from .encode import encode
from .errors import AuthenticationError, RefittedError
from .faults import ServerError, translate
from .profiles import PROVIDERS, compatible_profile, is_openai, provider_at
from .protocol import Reply, Request
from .sse import EventParser, EventStream

_OPENAI = "https://api.openai.com/v1"


class OpenAIModel(ModelBase):
    """A model on OpenAI or a compatible server, at a fraction of litellm's CPU.

    `name` is the server's own name for it, with no prefix. Without `base_url`, the address and
    key default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`; another server gets only the
    `api_key` given here. The other options are those of `ModelBase`. Hosted providers' models
    have a known price and context window.

    `provider`, such as `"deepseek"`, says whose rules apply where the address does not show it.
    `api` is `"chat"` or `"responses"`; by default, the Responses API is used where it is needed.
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
        self._dialects: dict[str, Dialect] = {}  # by host, which the environment can change

    @property
    def provider(self) -> str:
        """The provider whose rules apply, or `"unknown"`."""
        return self._dialect(urlsplit(self._url()).hostname or "").profile.name

    def _url(self) -> str:
        return self._base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI

    def _dialect(self, host: str) -> Dialect:
        if (dialect := self._dialects.get(host)) is None:
            known = "openai" if is_openai(host) else provider_at(host)
            provider = self._provider or known
            # One gateway can lead to several providers, which cannot read each other's reasoning.
            origin = host if provider == known else f"{provider}@{host}"
            profile = compatible_profile(provider, self.name)
            if self._api != "auto":  # so that advice to use that API is no lesson, but an error
                profile = replace(profile, responses=True, prefers_responses=True)
            dialect = self._dialects[host] = Dialect(self.name, origin, profile)
        return dialect

    async def prepare(self) -> None:
        """Load the SDK and the price list, off the event loop."""
        if self._listing is not None:
            return
        await anyio.to_thread.run_sync(_import_sdk, abandon_on_cancel=True)
        entry = listed_entry(self.provider, self.name) or listed_entry("openai", self.name)
        self._take_defaults(listing(entry))

    async def complete(self, request: Request) -> Reply:
        """Make one attempt. Raises a `ModelError`; cancelling closes the connection."""
        await self.prepare()
        check_settings(request.settings)
        if TEMPORARY_LOOP.get():  # whose connections would close with it
            return await background.complete(self._complete, request)
        return await self._complete(request)

    async def _complete(self, request: Request) -> Reply:
        endpoint, host = await self._endpoint()
        dialect = self._dialect(host)
        if self._api == "auto":
            as_response = responses.is_needed(self.name, dialect.profile, request)
        else:
            as_response = self._api == "responses"
        fitted = dialect.fit(
            request, responses.profile_for(dialect.profile) if as_response else None
        )
        decoder = Decoder(self.name, dialect, fitted)
        reader: Decoder | responses.Reader = decoder
        if as_response:
            reader = responses.Reader(decoder, Decoder(self.name, dialect, fitted))

        async def guard(work: Awaitable[Any], began: bool = False) -> Any:
            try:
                return await work
            except Exception as error:
                given = {**request.settings, "api_key": endpoint.key}
                failure = translate(self.name, error, given, began=began)
                failure = dialect.learn(failure, str(error), fitted)
            guessed = as_response and self._api == "auto" and fitted.profile.name == "unknown"
            if guessed and failure.status in (404, 405, 501):  # a gateway without that API
                dialect.amend(responses=False)
                failure = RefittedError(str(failure), status=failure.status)
            raise failure

        response = await guard(self._post(endpoint, fitted, as_response))
        if not fitted.stream:
            body = await guard(_whole(response.content))
            if isinstance(body, _Events):
                for chunk in body:
                    if chunk is _DONE:
                        reader.end(marked=True)
                    else:
                        reader.add(chunk)
            else:
                reader.add(body, whole=True)
            return decoder.reply(tariff_of(self, request))

        events, patience = EventStream(response), 0.0
        try:
            while (chunk := await guard(_chunk(events), began=True)) not in (None, _DONE):
                pieces = reader.add(chunk, whole=events.is_whole)
                await relay(request, () if events.is_whole else pieces)
            patience = 0.25
        finally:
            await events.close(patience=patience)
        if held := reader.end(marked=chunk is _DONE):
            await relay(request, held)
        return decoder.reply(tariff_of(self, request))

    def _post(self, endpoint: Endpoint, request: Fitted, as_response: bool) -> Awaitable[Any]:
        body = responses.encode(request) if as_response else encode(request)
        body["model"] = self.name
        if request.stream:
            body["stream"] = True
        if "max_tokens" in body:
            body.setdefault(request.profile.max_tokens, body.pop("max_tokens"))
        body |= body.pop("extra_body", {})
        headers, query = body.pop("extra_headers", {}), body.pop("extra_query", {})
        try:
            content = json.dumps(body, separators=(",", ":")).encode()
        except TypeError as error:
            raise ConfigError(f"settings must be plain JSON values: {error}.") from None
        path = "/responses" if as_response else "/chat/completions"
        return endpoint.post(path, content, headers, query, stream=request.stream)

    async def _endpoint(self) -> tuple[Endpoint, str]:
        url = self._url()
        host = urlsplit(url).hostname or ""
        key = self._api_key
        if key is None and (self._base_url is None or is_openai(host)):
            key = checked_key(os.environ.get("OPENAI_API_KEY"))
            if key is None:
                raise AuthenticationError(
                    f"{self.name} has no API key. Pass api_key=, or set OPENAI_API_KEY."
                )
        return (await current_pool()).endpoint(self, url, key or "none"), host


class _Events(list[object]):
    """The chunks from a server that streamed though it was not asked to."""


_DONE = object()


async def _whole(body: bytes) -> object:
    try:
        return _unless_error(json.loads(body))
    except ValueError:  # with no events either, it is left for the decoder to refuse
        return _Events(map(_read, EventParser().feed(body + b"\n\n"))) or None


async def _chunk(events: EventStream) -> object:
    data = await events.next()
    return None if data is None else _read(data)


def _read(data: bytes) -> object:
    return _DONE if data == b"[DONE]" else _unless_error(json.loads(data))


def _unless_error(body: object) -> object:
    if isinstance(body, dict):
        if body.get("error") or body.get("type") == "error":
            raise ServerError(body.get("error") or body)
        if body.get("type") == "response.failed":
            raise ServerError(body["response"].get("error") or "The response failed.")
    return body


@cache
def _import_sdk() -> None:
    import openai

    # These import the HTTP stack and read the platform's files, which would stall the event loop.
    Endpoint(openai.DefaultAsyncHttpxClient(), _OPENAI, "none")
