"""Every provider, through litellm."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack
from urllib.parse import urlsplit

from ..core.values.errors import ConfigError
from ..core.values.usage import Usage
from . import background, litellm_setup, ollama, responses
from .base import ModelBase, ModelOptions, check_settings, checked_key, checked_url, tariff_of
from .catalog import SIGNS_IN, listing, litellm_entry
from .decode import Decoder, relay
from .dialect import Dialect, Fitted
from .encode import Json, encode
from .errors import ModelError, RefittedError
from .faults import translate
from .finish_reasons import checked_finish_reasons
from .listing import Listing
from .litellm_reply import Emit, LiteLLMReader
from .openai import NO_KEY, OPENAI_URL, openai_headers
from .profiles import litellm_profile
from .protocol import Reply, Request

_A_DAY = 86_400  # litellm always has a timeout, and ours is the one that counts

# The providers' own hosts, where litellm does not tell us a default address.
_OWN_HOSTS = {
    "openai": r"(.+\.)?api\.openai\.com",
    "anthropic": r"api\.anthropic\.com",
    "gemini": r"generativelanguage\.googleapis\.com",
    "vertex_ai": r"([\w-]+-)?aiplatform\.(\w+\.rep\.)?googleapis\.com",
    "azure": r".+\.(openai|cognitiveservices|ai)\.azure\.(com|us|cn)",
    "bedrock": r"(vpce-[\w-]+\.)?bedrock-[\w-]+\.[a-z]{2}(-[a-z]+)+-\d\.(vpce\.)?amazonaws\.com",
    "openrouter": r"openrouter\.ai",
    "ollama": r"ollama\.com",
}
# Settings with which a user gives a server its credentials, in the place of a key.
_CREDENTIALS = re.compile(
    r"aws_(access_key_id|profile_name|role_name|web_identity_token)|vertex(_ai)?_credentials"
    r"|azure_ad_token(_provider)?|client_secret"
)


@dataclass(frozen=True, slots=True)
class _Facts:
    litellm: Any
    provider: str  # as litellm names it
    model: str  # with no prefix
    listing: Listing
    dialect: Dialect
    needs_markers: bool
    own_hosts: str  # a pattern for those that may be sent the environment's credentials


class LiteLLMModel(ModelBase):
    """A model of any provider, by its litellm name, such as `"anthropic/claude-sonnet-5-5"`.

    The key defaults to the provider's usual environment variable, but another server that
    `api_base` names gets only the `api_key` given here. `prompt_cache=False` leaves out the cache
    markers that Claude models get. `finish_reasons` are the server's own words for a whole answer,
    beside the usual ones. The other options are those of `ModelBase`;
    the price and context window default to litellm's. litellm is loaded at the first request,
    which raises `ConfigError` if the name has no known provider.
    """

    def __init__(
        self,
        name: str,
        *,
        api_base: str | None = None,
        api_key: str | None = None,
        prompt_cache: bool = True,
        finish_reasons: Iterable[str] = (),
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__(name, **options)
        check_settings(self.settings)
        self._api_base = checked_url("api_base", api_base)
        self._api_key = checked_key(api_key)
        self._prompt_cache = prompt_cache
        self._finish_reasons = checked_finish_reasons(finish_reasons)
        self._facts: _Facts | None = None
        self._ollama_window = ollama.DEFAULT_WINDOW  # the largest that a prompt has needed

    @property
    def provider(self) -> str:
        """The provider whose rules apply. Until the first request, what the name begins with."""
        return self._facts.dialect.profile.name if self._facts else self.name.partition("/")[0]

    def server_url(self) -> str:
        """Return the URL that code or the environment names, or nothing for the provider's own."""
        prefix = self.name.partition("/")[0].upper().removesuffix("_CHAT")
        named = os.environ.get(f"{prefix}_BASE_URL") or os.environ.get(f"{prefix}_API_BASE")
        return self._api_base or named or ""

    async def prepare(self) -> None:
        """Load litellm and look the model up, off the event loop."""
        if self._facts is None:
            facts = await background.run(lambda _: asyncio.to_thread(self._look_up))
            if self._facts is None:
                self._take_defaults(facts.listing)
                self._facts = facts

    def _look_up(self) -> _Facts:
        litellm = litellm_setup.load()
        litellm_setup.keep_warning_filters()
        provider, _, model = self.name.partition("/")
        usual_url = None
        try:
            if provider not in SIGNS_IN:
                model, provider, *_ = litellm.get_llm_provider(self.name, api_base=self._api_base)
                with suppress(Exception):  # some providers have no address but the user's own
                    usual_url = litellm.get_llm_provider(f"{provider}/{model}")[3]
        except litellm.BadRequestError:
            raise ConfigError(
                f"No provider is known for the model {self.name!r}. Put one in front, as in "
                f"'openai/{self.name}', 'anthropic/{self.name}' or 'ollama_chat/{self.name}'."
            ) from None
        entry = litellm_entry(litellm, model, provider, self.settings)
        listed = listing(entry, self.server_url())
        claude = provider == "anthropic" or ("claude" in model.lower() and provider != "openai")
        in_environment = os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE")
        openai_url = self._api_base or litellm.api_base or in_environment or OPENAI_URL
        profile = litellm_profile(provider, model, entry, openai_url)
        profile = replace(profile, finish_reasons=self._finish_reasons)
        if model.startswith("responses/"):
            profile = replace(profile, responses=True, prefers_responses=True)
        if "response_format" not in (litellm.get_supported_openai_params(model, provider) or ()):
            profile = replace(profile, output="prompt")
        if profile.name == "ollama":  # whose window is what it is sent, not what is listed
            listed = replace(listed, context_window=self.settings.get("num_ctx"))
        origin = "anthropic" if claude and provider != "openrouter" else provider
        return _Facts(
            litellm,
            provider,
            model.removeprefix("responses/"),
            listed,
            Dialect(self.name, origin, profile),
            claude and entry.get("supports_prompt_caching", provider == "anthropic"),
            _own_hosts(provider, usual_url),
        )

    async def complete(self, request: Request) -> Reply:
        """Make one attempt. Raises a `ModelError`; cancelling closes the connection."""
        check_settings(request.settings)
        await self.prepare()
        facts = self._facts
        assert facts is not None
        litellm_setup.warn_of_lost_patches()
        name = self.name
        profile = facts.dialect.profile
        if facts.provider in ("openai", "azure") and responses.is_needed(
            facts.model, profile, request
        ):
            # Left to litellm, we would not know which API gets the reasoning that we send back.
            name = f"{facts.provider}/responses/{facts.model}"
            profile = replace(responses.profile_for(profile), document_urls=False)
        fitted = facts.dialect.fit(request, profile)
        if facts.provider == "groq" and "response_format" in fitted.settings and fitted.stream:
            # litellm would only pretend to stream, and leave a stream's options in the request.
            fitted = facts.dialect.fit(replace(request, on_text=None), profile)
        decoder = Decoder(self.name, facts.dialect, fitted)
        reader = LiteLLMReader(decoder, facts.provider)
        arguments = self._arguments(facts, fitted) | {"model": name}
        if facts.provider.startswith("ollama"):
            self._size_window(arguments, request)
        work = partial(self._complete, facts, arguments, fitted, reader)
        await background.run(work, partial(relay, request))
        return decoder.reply(tariff_of(self, request), reader.cost)

    async def _complete(
        self, facts: _Facts, arguments: Json, request: Fitted, reader: LiteLLMReader, emit: Emit
    ) -> None:
        litellm_setup.keep_warning_filters()
        hidden = dict(litellm_setup.CHANGE_RESULTS)
        if _is_other_server(facts, arguments):
            hidden |= litellm_setup.IDENTIFY
            self._withhold_credentials(facts, arguments)
        litellm_setup.hidden_globals.set(hidden)
        began = False
        try:
            response = await facts.litellm.acompletion(**reader.watch(facts.litellm, arguments))
            if not request.stream:
                reader.read_whole(response)
                return
            began = True
            if not await reader.read_stream(response, emit):
                facts.dialect.amend(streams=False)
                raise RefittedError(
                    f"{self.name} does not stream, so it is asked for whole replies.",
                    usage=Usage(estimated=True),
                )
            return
        except ModelError:
            raise
        except ImportError as error:
            raise ConfigError(f"{self.name} needs a package that is missing: {error}") from None
        except Exception as error:
            failure = translate(self.name, error, arguments, began=began)
            failure = facts.dialect.learn(failure, str(error), request)
        raise failure

    def _arguments(self, facts: _Facts, request: Fitted) -> Json:
        body = encode(request, mark_cache=facts.needs_markers and self._prompt_cache)
        # litellm edits what it is given, and these parts belong to the agent and its history.
        for name in body.keys() & {"tools", "response_format", "extra_body", "extra_headers"}:
            body[name] = deepcopy(body[name])
        body["messages"] = [
            deepcopy(message) if len(message) > 2 and message["role"] == "assistant" else message
            for message in body["messages"]
        ]
        return {
            "api_base": self._api_base,
            "api_key": self._api_key,
            "timeout": _A_DAY,
            **body,
            "stream": request.stream,
            "max_retries": 0,
            "num_retries": 0,
        }

    def _size_window(self, arguments: Json, request: Request) -> None:
        """Give Ollama a window that holds the prompt, and have it refuse one that does not fit."""
        # It never shrinks, since Ollama loads the model again for every new size.
        self._ollama_window = max(self._ollama_window, ollama.window_for(request))
        if self.context_window:
            arguments.setdefault("num_ctx", self.context_window)
        elif self._ollama_window > ollama.DEFAULT_WINDOW:
            arguments.setdefault("num_ctx", self._ollama_window)
        arguments["extra_body"] = ollama.NO_CUTTING | arguments.get("extra_body", {})

    def _withhold_credentials(self, facts: _Facts, arguments: Json) -> None:
        """Fill each argument that litellm or its SDK would fill from the environment."""
        if not any(map(_CREDENTIALS.fullmatch, arguments)):
            if facts.provider.startswith("vertex_ai"):  # which signs in whatever key it is given
                raise ConfigError(
                    f"{self.name} would send your Google credentials to the server in api_base. "
                    "If that is meant, give them as settings={'vertex_credentials': ...}."
                )
            arguments["api_key"] = arguments["api_key"] or NO_KEY
        elif facts.provider.startswith("bedrock"):  # which fills in None, but not a blank
            arguments["api_key"] = arguments["api_key"] or ""
            if "aws_access_key_id" in arguments:
                arguments.setdefault("aws_session_token", "")
        if facts.provider.startswith(("anthropic", "bedrock", "gemini", "vertex_ai")):
            return
        # The openai SDK serves most others, and adds headers that can be replaced but not removed.
        given = arguments.get("extra_headers", {})
        named = {name.lower() for name in given}
        blanks = {name: "" for name in openai_headers() if name not in named}
        if "authorization" in blanks:
            blanks["authorization"] = f"Bearer {arguments['api_key'] or NO_KEY}"
        if blanks:
            arguments["extra_headers"] = blanks | given


def _own_hosts(provider: str, usual_url: str | None) -> str:
    patterns = [pattern for name, pattern in _OWN_HOSTS.items() if provider.startswith(name)]
    if host := urlsplit(usual_url or "").netloc:
        patterns.append(re.escape(host))
    return "|".join(patterns)


def _is_other_server(facts: _Facts, arguments: Json) -> bool:
    """Whether code names a server that is not the provider's own."""
    for name in "base_url", "api_base", "aws_bedrock_runtime_endpoint":
        if url := arguments.get(name):
            return not re.fullmatch(facts.own_hosts, urlsplit(url).netloc.removesuffix(":443"))
    return False
