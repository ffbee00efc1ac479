"""From an SDK's exception to a `ModelError` that says what to do and holds no key."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ..core.values.redaction import redact, secrets_in
from ..core.values.usage import Usage
from .errors import (
    AuthenticationError,
    ContextOverflowError,
    FilteredError,
    ModelError,
    QuotaError,
    RateLimitError,
    UnavailableError,
)

# The providers' own wordings, as their SDKs, litellm's source and their users' reports quote them.
_NO_KEY = (
    r"missing credentials|api key not valid|api_key_invalid|missing \w* ?api.key"
    r"|api_key client option must be set|incorrect api key"
)
_QUOTA = (
    r"insufficient.(quota|balance|credits)|credit.balance.(is too low|exhausted)|billing_hard_limit"
    r"|spend(ing)?.limit|usage.limits?(_exceeded|_reached|\. you will regain)|billing_error"
    r"|exceeded_current_quota|used all available credits|quotaid.{1,8}\w*perday|enable billing"
)
_OVERFLOW = (
    r"context.?(length|window|size|limit)|(prompt|input) (is )?too long|input_too_large"
    r"|exceeds the maximum number of tokens|maximum (prompt|input|model) length"
    r"|input tokens exceed|reduce the length of the messages|current length is \d+ while limit"
    r"|`inputs` tokens \+|too many (input tokens|total text bytes)|prompt contains \d+ tokens"
)
_TOO_LARGE = r"request_too_large"  # Anthropic's 413, which litellm reports as another status
_OVER_RATE = r"request too large"  # for a whole minute's tokens, so no wait can help
_UNSENDABLE = (
    r"certificate verify failed|not JSON serializable|surrogates not allowed"
    r"|credentials encoded in URL"
)
_FILTERED = (
    r"content.?(policy|filter|management)|input was flagged|flagged (as|for)|invalid_prompt"
    r"|(bio|cyber)_policy|policy.?violation|content exists risk|safety_check_type"
)
# The model wrote what the provider could not parse, which Groq and others report as our mistake.
_MISWRITTEN = (
    r"tool_use_failed|json_validate_failed|output_parse_failed|failed_generation"
    r"|model produced invalid (sequence|content)|error parsing tool call"
)
# Errors that come in a stream, and so have no status, but that the same request would meet again.
_LASTING = (
    r"invalid_request_error|data_residency_mismatch|invalid_(base64_)?image|image_too_(large|small)"
    r"|image_(parse_error|file_too_large|file_not_found)|unsupported_image_media_type"
    r"|empty_image_file|failed_to_download_image"
)
_THROTTLED = r"rate_limit_(exceeded|error)|throttlingexception|too_many_requests"
_RETRY_DELAY = r"retryDelay\W{1,8}(\d{1,9}(?:\.\d+)?)s"  # Google's RetryInfo, in the body
# A whole reply that ends early, as `Endpoint`, httpx and aiohttp say it. It has been paid for.
_CUT = r"reply broke off|without sending complete message body|payload is not completed"
_UNREACHED = r"connection error|cannot connect|connection refused|connection attempts failed"


class ServerError(Exception):
    """An error as a server sent it, with the attributes that an SDK's would have.

    Without a `response` it came under status 200, as gateways and streams send theirs.
    """

    def __init__(self, body: Any, response: Any = None) -> None:
        fields = body if isinstance(body, dict) else {}
        message = fields.get("message")
        super().__init__(message if message and isinstance(message, str) else body)
        self.body = body
        self.response = response
        self.status_code = fields.get("code") if response is None else response.status_code


def translate(name: str, error: Exception, given: Mapping[str, Any], *, began: bool) -> ModelError:
    """Return our error for an SDK's. `given` holds the settings and key, to keep out of it.

    `began` says that a stream had opened. Raise the result outside the `except` block: the
    SDK's error holds the request and its key, and must not become the context.
    """
    began = began or any(re.search(_CUT, text) for text in _own_faults(error))
    # No retry can mend these, though SDKs report them as a lost connection.
    if reason := next((text for text in _own_faults(error) if re.search(_UNSENDABLE, text)), ""):
        return ModelError(
            f"The request could not be sent to {name}. Check its settings, its text and the "
            f"server's certificate. Details: {_harmless(reason, given)}"
        )
    error = getattr(error, "original_exception", None) or error
    status = getattr(error, "status_code", None)
    status = status if isinstance(status, int) else None
    said = str(error)
    if status is None and error.__cause__ is not None:
        said += f" {error.__cause__!r}"
    body = getattr(error, "body", None)
    clues = f"{type(error).__name__} {getattr(error, 'code', '')} {body} {said}".lower()
    if re.search(_TOO_LARGE, clues):
        status = 413
    kind, what, advice = _diagnose(status, clues, began)
    if what in ("could not be reached", "broke off its reply"):
        status = None  # litellm makes one up
    if isinstance(body, dict) and isinstance(body.get("message"), str):
        said = body["message"]
    if quoted := re.search(r'"message": ?"((?:[^"\\]|\\.)+)"', said):
        said = quoted[1]
    said = re.sub(r"^(litellm\.\w+: |\w+(Error|Exception)(: | - ))+", "", said)
    failure = kind(
        f"{name} {what}{f' (HTTP {status})' if status else ''}. {advice} "
        f"Details: {_harmless(said, given)}",
        status=status,
        retry_after=_retry_after(error, f"{body} {error}"),
    )
    if status == 501 or _headers(error).get("x-should-retry") == "false":
        failure.retryable = False
    if kind is UnavailableError and (began or re.search(_MISWRITTEN, clues)):
        failure.usage = Usage(estimated=True)
    return failure


def _own_faults(error: BaseException | None) -> Iterator[str]:
    """Yield the texts of an error and its causes, apart from those that a server has sent."""
    for _ in range(10):
        if error is None:
            return
        if not hasattr(error, "status_code"):
            yield str(error)
        error = error.__cause__ or error.__context__


def _diagnose(status: int | None, clues: str, began: bool) -> tuple[type[ModelError], str, str]:
    if re.search(_MISWRITTEN, clues):  # first, since these errors quote the model's own words
        advice = "Try again, simplify its tools or output type, or use another model."
        return UnavailableError, "wrote a reply that its provider could not parse", advice
    if status == 402 or re.search(_QUOTA, clues):
        return QuotaError, "has no quota left", "Add credit to the account, or use another model."
    if status == 403 and re.search(_FILTERED, clues):
        return FilteredError, "filtered the request", "Reword it, or use another model."
    if status in (401, 403) or re.search(_NO_KEY, clues):
        advice = (
            "Pass api_key=, or set the provider's variable, such as OPENAI_API_KEY. "
            "Another server that you name in code is sent only api_key=."
        )
        return AuthenticationError, "has no valid API key, or no access", advice
    if status == 429 and re.search(_OVER_RATE, clues):
        advice = "Send less, or lower max_tokens or context_window=."
        return ContextOverflowError, "was sent more than its rate limit ever allows", advice
    if status == 429 or (status is None and re.search(_THROTTLED, clues)):
        advice = "Give the model requests_per_minute= or tokens_per_minute=, or more attempts=."
        return RateLimitError, "is rate limited", advice
    if status == 413 or re.search(_OVERFLOW, clues):
        advice = "Send less, or set context_window= so that long conversations are compacted."
        return ContextOverflowError, "was sent more than its context window holds", advice
    if re.search(_FILTERED, clues):
        return FilteredError, "filtered the request", "Reword it, or use another model."
    if status == 404:
        return ModelError, "was not found", "Check the model's name and the server's URL."
    is_ours = status is not None and status < 500 and status not in (200, 408, 409, 424, 498)
    if is_ours or ((began or status is None) and re.search(_LASTING, clues)):
        return ModelError, "rejected the request", "Check its settings, tools and output type."
    if began:
        return UnavailableError, "broke off its reply", "Try again later."
    if re.search(_UNREACHED, clues):
        return UnavailableError, "could not be reached", "Check its URL, and that the server is up."
    return UnavailableError, "is unavailable", "Try again later, or list a fallback model."


def _headers(error: Exception) -> Mapping[str, str]:
    headers = getattr(error, "litellm_response_headers", None)
    return headers or getattr(getattr(error, "response", None), "headers", None) or {}


def _retry_after(error: Exception, said: str) -> float | None:
    headers = _headers(error)
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if value := headers.get(header):
            try:
                seconds = float(value) * unit
            except ValueError:
                from email.utils import mktime_tz, parsedate_tz

                date = parsedate_tz(value)
                seconds = mktime_tz(date) - time.time() if date else math.nan
            if math.isfinite(seconds):
                return max(seconds, 0.0)
    delay = re.search(_RETRY_DELAY, said)
    return float(delay[1]) if delay else None


def _harmless(text: str, given: Mapping[str, Any]) -> str:
    """Return a provider's words on one short line, with no secrets or control characters."""
    text = " ".join(redact(text, _secrets(given)).split())
    return "".join(c if c.isprintable() else "?" for c in text[:500])


def _secrets(given: Mapping[str, Any]) -> list[str]:
    """Return the request's keys. A header may hold one under any name."""
    headers = (given.get(name) or {} for name in ("extra_headers", "server_headers"))
    values = [value for each in headers for value in each.values() if isinstance(value, str)]
    words = [word for value in values for word in value.split()[-1:] if len(word) >= 12]
    return [*secrets_in(given), *secrets_in(os.environ), *words]
