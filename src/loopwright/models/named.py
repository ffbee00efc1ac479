"""Models that are named by text, such as "openai/gpt-5.6", and the adapter that serves each.

The names and the environment variables are litellm's. Where the provider speaks OpenAI's wire
formats we send the request ourselves, since litellm takes seconds to import and several times
our CPU for each call. Whatever only litellm can do still goes to it.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from .base import ModelBase, checked_key, checked_url
from .bill import Tariff
from .catalog import listed_entry, listing
from .connections import Server, load_http
from .dialect import Dialect, Fitted
from .encode import Json, mark_cache_in_parts
from .errors import AuthenticationError, ModelError
from .listing import Listing
from .openai import NO_KEY, OPENAI_URL, OpenAIModel, bearer, openai_headers
from .profiles import named_profile
from .protocol import Reply, Request

if TYPE_CHECKING:
    from .litellm import LiteLLMModel


@dataclass(frozen=True, slots=True)
class Destination:
    """Where a prefix leads.

    Its variables are PREFIX_API_BASE and PREFIX_API_KEY, unless others are listed, of which the
    first that is set counts.
    """

    url: str | None  # None where each user has a server of their own
    url_variables: tuple[str, ...] = ()
    key_variables: tuple[str, ...] = ()
    needs_key: bool = True
    translated: tuple[str, ...] = ()  # settings that litellm rewrites for this provider


DESTINATIONS = {
    "openai": Destination(OPENAI_URL, url_variables=("OPENAI_BASE_URL", "OPENAI_API_BASE")),
    "azure": Destination(None, key_variables=("AZURE_OPENAI_API_KEY", "AZURE_API_KEY")),
    "cerebras": Destination("https://api.cerebras.ai/v1"),
    "deepinfra": Destination("https://api.deepinfra.com/v1/openai", translated=("tool_choice",)),
    "deepseek": Destination("https://api.deepseek.com/beta", translated=("reasoning_effort",)),
    "groq": Destination("https://api.groq.com/openai/v1"),
    "hosted_vllm": Destination(None, needs_key=False),
    "litellm_proxy": Destination(None, needs_key=False),
    "llamafile": Destination("http://127.0.0.1:8080/v1", needs_key=False),
    "lm_studio": Destination(None, needs_key=False),
    "mistral": Destination(
        "https://api.mistral.ai/v1",
        url_variables=("MISTRAL_AZURE_API_BASE", "MISTRAL_API_BASE"),
        key_variables=("MISTRAL_AZURE_API_KEY", "MISTRAL_API_KEY"),
    ),
    "nebius": Destination("https://api.studio.nebius.ai/v1"),
    "novita": Destination("https://api.novita.ai/v3/openai"),
    "nvidia_nim": Destination("https://integrate.api.nvidia.com/v1"),
    "openrouter": Destination(
        "https://openrouter.ai/api/v1", key_variables=("OPENROUTER_API_KEY", "OR_API_KEY")
    ),
    "sambanova": Destination("https://api.sambanova.ai/v1"),
    "together_ai": Destination(
        "https://api.together.ai/v1",
        key_variables=(
            "TOGETHER_API_KEY",
            "TOGETHER_AI_API_KEY",
            "TOGETHERAI_API_KEY",
            "TOGETHER_AI_TOKEN",
        ),
        translated=("reasoning_effort",),
    ),
    "xai": Destination("https://api.x.ai/v1"),
}

# What goes to a provider as it is. Any other setting may be an option of litellm's own, such as
# `api_key` or `thinking`, or bring a charge that only litellm knows, as a web search does.
_PLAIN_SETTINGS = frozenset(
    """
    chat_template_kwargs extra_body extra_headers extra_query frequency_penalty logit_bias logprobs
    max_completion_tokens max_tokens min_p parallel_tool_calls prediction presence_penalty
    prompt_cache_key prompt_cache_options prompt_cache_retention provider reasoning
    reasoning_effort repetition_penalty response_format safety_identifier seed service_tier stop
    store stream_options temperature tool_choice top_k top_logprobs top_p user verbosity
    """.split()  # noqa: SIM905
)
# Ways to route, to connect or to sign in that only litellm has.
_LITELLM_VARIABLES = (
    "USE_LITELLM_PROXY",
    "SSL_VERIFY",
    "SSL_CERTIFICATE",
    "OPENAI_IDENTITY_TOKEN_FILE",
)
_OPENAI_WITHOUT_PREFIX = re.compile(r"(ft:)?(gpt-\d|chatgpt-|o\d)[^/]*")
_AZURE_API_VERSION = "2025-02-01-preview"  # litellm's default


def model_named(name: str) -> ModelBase:
    """Return the adapter for a name. It imports no SDK, and reads no key."""
    prefix, _, model = name.partition("/")
    if _OPENAI_WITHOUT_PREFIX.fullmatch(name):
        return NamedModel(name, "openai", name)
    if prefix in DESTINATIONS and model:
        return NamedModel(name, prefix, model)
    from .litellm import LiteLLMModel

    return LiteLLMModel(name)


class NamedModel(OpenAIModel):
    """The `model` of the provider that `prefix` stands for.

    Caches and stored conversations outlive a change of adapter. So `name` stays as it was written,
    and reasoning is kept under the prefix, both as `LiteLLMModel` has them.
    """

    def __init__(self, name: str, prefix: str, model: str) -> None:
        wants_responses = prefix in ("openai", "azure") and model.startswith("responses/")
        super().__init__(name, api="responses" if wants_responses else "auto")
        self._served_name = model.removeprefix("responses/") if wants_responses else model
        self._prefix = prefix
        self._destination = destination = DESTINATIONS[prefix]
        self._url_variables = destination.url_variables or (f"{prefix.upper()}_API_BASE",)
        self._key_variables = destination.key_variables or (f"{prefix.upper()}_API_KEY",)
        self._plain_settings = _PLAIN_SETTINGS.difference(destination.translated)
        self._litellm: LiteLLMModel | None = None

    def server_url(self) -> str:
        """Return the URL that requests go to, or nothing if its variable is not set."""
        url = _first_set(self._url_variables) or self._destination.url or ""
        if self._prefix == "mistral" and not url.rstrip("/").endswith("/v1"):
            return f"{url.rstrip('/')}/v1"
        return url

    def _load(self) -> Listing:
        load_http()
        return listing(listed_entry(self._prefix, self._served_name), self.server_url())

    def _dialect_at(self, url: str) -> Dialect:
        checked_url(self._url_variables[0], url or None)
        entry = listed_entry(self._prefix, self._served_name)
        profile = named_profile(self._prefix, self._served_name, entry, url)
        if self._api == "responses":
            profile = replace(profile, responses=True, prefers_responses=True)
        if entry.get("supports_native_streaming") is False:
            profile = replace(profile, streams=False)
        return Dialect(self.name, self._prefix, profile)

    async def complete(self, request: Request) -> Reply:
        """Make one attempt. Raises a `ModelError`; cancelling closes the connection."""
        await self.prepare()
        if self._needs_litellm(request):
            if self._litellm is None:
                from .litellm import LiteLLMModel

                self._litellm = LiteLLMModel(self.name)
            return await self._litellm.complete(request)
        return self._priced(await super().complete(request), request)

    def _needs_litellm(self, request: Request) -> bool:
        for name, value in request.settings.items():
            if value is not None and name not in self._plain_settings:
                return True
        # litellm also takes a pydantic class as the format, and a dict as the effort.
        if isinstance(request.settings.get("response_format"), type):
            return True
        if isinstance(request.settings.get("reasoning_effort"), dict):
            return True
        if _first_set(_LITELLM_VARIABLES):
            return True
        prefix = self._prefix
        model = self._served_name
        if prefix == "azure" and not self._is_plain_azure():
            return True
        if prefix not in ("openai", "openrouter") and "claude" in model.lower():
            return True  # each host has its own way to carry Claude's thoughts and cache markers
        apis = ("chat", "responses") if prefix in ("openai", "azure") else ("chat",)
        if listed_entry(prefix, model).get("mode", "chat") not in apis:
            return True
        return model.startswith("responses/")

    def _is_plain_azure(self) -> bool:
        """Whether it is a deployment with a key, and needs no sign-in with Entra ID."""
        if "/" in self._served_name or "/deployments/" in self.server_url():
            return False
        return _first_set(self._key_variables) is not None and "AZURE_AD_TOKEN" not in os.environ

    def _server(self, as_response: bool) -> Server:
        if not (url := self.server_url()):
            raise ModelError(f"{self.name} has no address. Set {self._url_variables[0]}.")
        key = checked_key(_first_set(self._key_variables))
        if key is None and self._destination.needs_key:
            raise AuthenticationError(
                f"{self.name} has no API key. Set {' or '.join(self._key_variables[:2])}."
            )
        key = key or NO_KEY
        if self._prefix == "azure":
            return Server(_azure_url(url, self._served_name, as_response), {"api-key": key})
        headers = bearer(key)
        if self._prefix == "openai":
            headers |= openai_headers()
        elif self._prefix == "openrouter":
            app = {"http-referer": "OR_SITE_URL", "x-title": "OR_APP_NAME"}
            headers |= {name: os.environ[var] for name, var in app.items() if var in os.environ}
        return Server(url.removesuffix("/chat/completions"), headers)

    def _body(self, request: Fitted, as_response: bool) -> Json:
        body = super()._body(request, as_response)
        if self._prefix == "openrouter" and "claude" in self._served_name.lower():
            mark_cache_in_parts(body["messages"], request)  # or Claude caches nothing
        return body

    def _priced(self, reply: Reply, request: Request) -> Reply:
        """Price an unlisted name, such as an Azure deployment, by the model that answered."""
        usage = reply.usage
        if usage is None or usage.cost is not None or reply.model is None:
            return reply
        listed = listing(listed_entry(self._prefix, reply.model), self.server_url())
        cost = Tariff(listed, request.settings).cost(usage)
        return reply if cost is None else replace(reply, usage=replace(usage, cost=cost))


def _first_set(variables: tuple[str, ...]) -> str | None:
    for variable in variables:
        if value := os.environ.get(variable):
            return value
    return None


def _azure_url(base: str, deployment: str, as_response: bool) -> str:
    """Return the address before the API's path. Only the dated APIs name the deployment there."""
    base = base.rstrip("/")
    if base.endswith("/openai/v1"):
        return base
    base = base.removesuffix("/openai")
    version = os.environ.get("AZURE_API_VERSION") or _AZURE_API_VERSION
    if as_response or version in ("v1", "latest", "preview"):
        return f"{base}/openai/v1"
    return f"{base}/openai/deployments/{quote(deployment)}?{urlencode({'api-version': version})}"
