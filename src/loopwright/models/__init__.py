"""Models: the protocol, the adapters for providers, and their errors."""

from ..core.messages import Image, Message, ToolCall
from .base import ModelBase, ModelOptions
from .errors import (
    AuthenticationError,
    ContextOverflowError,
    EmptyReplyError,
    FilteredError,
    IncompleteReplyError,
    ModelError,
    QuotaError,
    RateLimitError,
    TruncatedReplyError,
    UnavailableError,
)
from .litellm import LiteLLMModel
from .openai import OpenAIModel
from .price import Price
from .protocol import Model, Reply, Request, ToolSpec

__all__ = [
    "AuthenticationError",
    "ContextOverflowError",
    "EmptyReplyError",
    "FilteredError",
    "Image",
    "IncompleteReplyError",
    "LiteLLMModel",
    "Message",
    "Model",
    "ModelBase",
    "ModelError",
    "ModelOptions",
    "OpenAIModel",
    "Price",
    "QuotaError",
    "RateLimitError",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "TruncatedReplyError",
    "UnavailableError",
]
