"""Keeping Ollama from cutting a prompt.

Ollama gives a model a small window unless told otherwise. It drops what does not fit, and answers
the rest with status 200. Its own API can be asked for a larger window, and for an error in place
of the cut. Its compatible API can be asked for neither, so there we have to count.
"""

from __future__ import annotations

from ..core.values.usage import Usage
from .dialect import Fitted
from .errors import ContextOverflowError
from .estimate import request_tokens
from .protocol import Request

DEFAULT_WINDOW = 4_096
NO_CUTTING = {"truncate": False, "shift": False}

_SMALLEST_CUT = 1_024  # tokens: half of the smallest window that Ollama has had as its default


def window_for(request: Request) -> int:
    """Return a window with room for the prompt and its reply.

    It is a power of two, since Ollama loads the model again for every new size.
    """
    needed = max(2 * request_tokens(request), DEFAULT_WINDOW)
    return 1 << (needed - 1).bit_length()


def check_fits(model: str, request: Request, window: int | None) -> None:
    """Raise `ContextOverflowError` for a prompt that the compatible API would cut."""
    tokens = request_tokens(request)
    window = window or DEFAULT_WINDOW
    if tokens > window:
        raise ContextOverflowError(
            f"Ollama would cut a prompt of about {tokens:,} tokens to a window of {window:,}. Name "
            f"the model 'ollama_chat/{model}', whose window grows as needed. Or start Ollama with "
            "a larger OLLAMA_CONTEXT_LENGTH, and pass that as context_window=."
        )


def check_read_whole(model: str, request: Fitted, usage: Usage) -> None:
    """Raise `ContextOverflowError` if the server counted fewer tokens than the prompt has words.

    That catches a window which is smaller than we were told, and releases that ignore `truncate`.
    """
    texts = [request.system or "", *(message.text for message in request.messages)]
    words = sum(len(text.split()) for text in texts)
    if _SMALLEST_CUT <= usage.input_tokens < words:
        raise ContextOverflowError(
            f"{model} read only {usage.input_tokens:,} tokens of a prompt of {words:,} words, as "
            "Ollama cut it. Send less, or give the server a larger OLLAMA_CONTEXT_LENGTH.",
            usage=usage,
        )
