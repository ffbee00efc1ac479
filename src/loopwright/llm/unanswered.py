"""What stays of a message whose call failed before the model replied.

A chat shows the message, so the next model must be sent it. But one that the provider refuses would
be refused in every later request too, and the conversation could never go on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..core.layers.memory.conversation import Conversation
from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..models.errors import ContextOverflowError, FilteredError, ModelError

_BAD_REQUEST = (400, 413, 415, 422)
_ATTACHMENT_LEFT_OUT = "(An attachment could not be sent to the model.)"


def keep_unanswered(
    conversation: Conversation, messages: Sequence[Message], error: Exception
) -> None:
    """Save the messages that the call has added, less what `error` may have been a refusal of."""
    if isinstance(error, ContextOverflowError | FilteredError):
        return
    earlier = set(map(id, conversation.messages))
    attached = {id(each) for each in messages if each.images or each.files} - earlier
    if attached and (type(error) is ModelError or isinstance(error, ConfigError)):
        messages = [_text_only(each) if id(each) in attached else each for each in messages]
    elif isinstance(error, ModelError) and error.status in _BAD_REQUEST:
        return
    conversation.save(tuple(messages))
    conversation.report_unanswered()


def _text_only(message: Message) -> Message:
    text = f"{message.text}\n{_ATTACHMENT_LEFT_OUT}".lstrip()
    return replace(message, text=text, images=(), files=())
