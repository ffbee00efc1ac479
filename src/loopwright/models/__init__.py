"""Models: the protocol, the adapters for providers, and their errors.

Where to look, along the way of a request:

    protocol.py, base.py         what a model is, and the options that every model takes
    choose.py, named.py          which models an agent has, and the adapter for a name
    send.py                      the fallback models, and the list of wrappers round each attempt
    caching.py, sharing.py       replies that need no request: a cache's, or another run's
    retry.py, limits.py          wrappers: attempts, and rates
    spending.py, ceiling.py      wrapper: a budget's reservation and the charge
    sent.py, report.py           wrappers: what was sent, and events; `receive.py` is innermost
    openai.py, litellm*.py       the two adapters, which share the rest
    profiles.py, dialect.py      each provider's rules, and a request fitted to them
    encode.py, decode.py         the chat-completions shape; `responses.py` has the Responses API's
    faults.py                    a provider's failure as one of `errors.py`
    catalog.py, bill.py          listed prices, and what a reply cost
"""

from typing import TYPE_CHECKING

from ..core.values.lazy import lazy_exports
from .base import ModelBase
from .errors import (
    AuthenticationError,
    ContextOverflowError,
    EmptyReplyError,
    FilteredError,
    ModelError,
    QuotaError,
    RateLimitError,
    TruncatedReplyError,
    UnavailableError,
)
from .price import Price
from .protocol import Model, Reply, Request, ToolSpec

if TYPE_CHECKING:
    from .litellm import LiteLLMModel
    from .openai import OpenAIModel
    from .openai_messages import messages_from_openai, messages_to_openai
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        litellm="LiteLLMModel",
        openai="OpenAIModel",
        openai_messages="messages_from_openai messages_to_openai",
    )

__all__ = [
    "AuthenticationError",
    "ContextOverflowError",
    "EmptyReplyError",
    "FilteredError",
    "LiteLLMModel",
    "Model",
    "ModelBase",
    "ModelError",
    "OpenAIModel",
    "Price",
    "QuotaError",
    "RateLimitError",
    "Reply",
    "Request",
    "ToolSpec",
    "TruncatedReplyError",
    "UnavailableError",
    "messages_from_openai",
    "messages_to_openai",
]
