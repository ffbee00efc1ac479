"""The options that every model takes: its price, its window, and limits on its use."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, TypedDict

from ..core.values import checks
from ..core.values.built import Built
from ..core.values.errors import ConfigError
from .bill import Tariff
from .listing import Listing
from .price import Price, as_price
from .protocol import Model, Reply, Request

if TYPE_CHECKING:
    from .limits import Limits

_OURS = frozenset({"model", "messages", "tools", "stream", "n"})
_UNLISTED = Listing()


class ModelOptions(TypedDict, total=False):
    """The keywords of `ModelBase`, for subclasses that pass them on."""

    price: Price | tuple[float, float] | None
    context_window: int | None
    settings: Mapping[str, Any] | None
    timeout: float | None
    attempts: int
    concurrency: int | None
    requests_per_minute: float | None
    tokens_per_minute: float | None


class ModelBase(Built, ABC):
    """The base of a model that takes the usual options. A subclass writes `complete`.

    `price` is a `Price` or an `(input, output)` pair, in USD per million tokens. `settings` go
    to the provider, under those of the agent. `timeout` is the longest wait, in seconds, for a
    reply or for its next piece. `attempts` includes the first. `concurrency` and the two rates
    hold for this object, across all agents, runs and threads.
    """

    max_output: int | None = None  # the most tokens that it can write in a reply, if that is known
    is_scripted = False  # if so, having no context window is not a mistake to warn of

    _first_wait = 0.5  # seconds before the second attempt; it doubles each time
    _listing: Listing | None = None
    _api_owner: str | None = None  # the provider whose API it speaks, if it speaks only one

    def __init__(
        self,
        name: str,
        *,
        price: Price | tuple[float, float] | None = None,
        context_window: int | None = None,
        settings: Mapping[str, Any] | None = None,
        timeout: float | None = 600,
        attempts: int = 3,
        concurrency: int | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"A model needs a name, such as 'openai/gpt-5.6', not {name!r}.")
        if not isinstance(settings, Mapping | None):
            raise ConfigError("settings must be a dict, such as settings={'max_tokens': 500}.")
        self.name = name
        self.price = as_price(price)
        self.context_window = (
            None if context_window is None else checks.count("context_window", context_window)
        )
        self.settings = dict(settings or {})
        self.timeout = None if timeout is None else checks.amount("timeout", timeout)
        self.attempts = checks.count("attempts", attempts)
        limits = concurrency, requests_per_minute, tokens_per_minute
        self._limits: Limits | None = None
        if limits != (None, None, None):
            from .limits import Limits

            self._limits = Limits(*limits)
        self._limit_options = limits

    def server_url(self) -> str:
        """Return the URL that requests go to, or nothing if that is not known.

        A cache keeps each server's replies apart by it. It may hold a password.
        """
        return ""

    async def prepare(self) -> None:
        """Get ready, for example by looking up the price. It is awaited before every use."""

    @abstractmethod
    async def complete(self, request: Request) -> Reply:
        """Make one attempt, raise a `ModelError` if it fails, and hang up if cancelled."""

    def _take_defaults(self, listing: Listing) -> None:
        self.price = self.price or listing.price
        self.context_window = self.context_window or listing.context_window
        self.max_output = self.max_output or listing.max_output
        self._listing = listing

    def _carry_over(self, original: Self) -> None:
        # A copy with the same limits counts its requests together with the original's.
        if self._limit_options == original._limit_options:
            self._limits = original._limits

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def limits_of(model: ModelBase) -> Limits | None:
    """Return the model's limits on concurrency and rates, if it has any."""
    return model._limits


def first_wait_of(model: ModelBase) -> float:
    """Return the seconds to wait before the model's second attempt."""
    return model._first_wait


def provider_of(model: ModelBase) -> str | None:
    """Return who serves the model or, if that is not known, whose API it speaks."""
    provider: str = getattr(model, "provider", "unknown")
    return model._api_owner if provider == "unknown" else provider


def listing_of(model: ModelBase) -> Listing:
    """Return what the list says of the model, whatever the user has said."""
    return model._listing or _UNLISTED


def tariff_of(model: ModelBase, request: Request) -> Tariff:
    """Return the rates for `request`: the listed ones, or a flat price that the user gave."""
    listing = listing_of(model)
    if model.price is listing.price:
        return Tariff(listing.current(), request.settings)
    return Tariff(Listing(model.price), request.settings, is_own=True)


class _Adopted(ModelBase):
    """A bare `Model`, with the default options."""

    def __init__(self, model: Model) -> None:
        super().__init__(
            getattr(model, "name", type(model).__name__),
            price=getattr(model, "price", None),
            context_window=getattr(model, "context_window", None),
        )
        self.model = model

    async def complete(self, request: Request) -> Reply:
        return await self.model.complete(request)


def adopt(model: Model) -> ModelBase:
    """Return any `Model` as a `ModelBase`."""
    return model if isinstance(model, ModelBase) else _Adopted(model)


def as_given(model: ModelBase) -> Model:
    """The reverse of `adopt`."""
    return model.model if isinstance(model, _Adopted) else model


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse settings that would replace a part of the request, or that we cannot read."""
    if taken := _OURS.intersection(settings):
        raise ConfigError(
            f"Remove {min(taken)!r} from settings: loopwright sets it. Tools go in "
            "LLMAgent(tools=...), and a request streams whenever someone listens."
        )
    for name in ("extra_body", "extra_headers", "extra_query", "stream_options"):
        if not isinstance(settings.get(name), Mapping | None):
            raise ConfigError(f"{name} in settings must be a dict.")
    for name, value in (settings.get("extra_headers") or {}).items():
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise ConfigError(f"{name!r} of extra_headers in settings must be one line of ASCII.")
    for name in ("max_tokens", "max_completion_tokens"):
        if not isinstance(settings.get(name), int | None):  # or no budget would see the cap
            raise ConfigError(f"{name} in settings must be a whole number, not {settings[name]!r}.")


def checked_url(name: str, url: str | None) -> str | None:
    """Return `url` if it is a web address. It may hold a password, so the error leaves it out."""
    if url is not None and not _is_web_address(url):
        raise ConfigError(
            f"{name} must start with http:// or https://, and any port must be a number, "
            "as in 'http://localhost:8000/v1'."
        )
    return url


def _is_web_address(url: object) -> bool:
    from urllib.parse import urlsplit

    if not (isinstance(url, str) and re.match(r"https?://[^/\s]", url)):
        return False
    try:
        _ = urlsplit(url).port
    except ValueError:
        return False
    return True


def checked_key(key: str | None) -> str | None:
    """Return an API key without the blanks that files add, if it can go in a header."""
    if key is None:
        return None
    if not isinstance(key, str) or not (key.isascii() and key.strip().isprintable()):
        raise ConfigError("An API key must be one line of plain ASCII text. Copy it again.")
    return key.strip() or None
