"""Answering a request from the call's `Cache`, and recording the replies that it lacks.

Two servers can have different models under one name, so an entry records its server. That is not a
part of its key: a replay must find it from any address, and release 0.2 recorded none. The first
server to answer a request takes the plain key, and any other adds its own mark to that.
"""

from __future__ import annotations

import json
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio.lowlevel
import anyio.to_thread

from ..core.journal.format.entries import usage_of, usage_to_json
from ..core.layers.cache import (
    Cache,
    CacheEntry,
    damaged,
    read_entry,
    sample_of,
    write_entry,
)
from ..core.layers.events.channels import takes_text
from ..core.layers.withholding import once_passed
from ..core.values.errors import CacheMissError, StoreError
from ..core.values.messages import Message, message_from_json, message_to_json
from ..core.values.redaction import redact_plain, secrets_in
from ..core.values.snapshot import LONG_LIST, ListHash, fingerprint
from ..core.values.text import shorten, to_plain
from ..core.values.warnings import warn
from .cache_misses import miss_error
from .exchange import Exchange
from .protocol import Reply
from .report import publish_whole
from .tally import tally

# An entry shows enough of its request to explain a miss. All of it would grow with a conversation.
_SHOWN_MESSAGES = 4
_SHOWN_CHARACTERS = 4_000
_SHORTEST_SECRET = 12


class CacheKey(NamedTuple):
    """All that decides a reply: what is `sent`, whose hash names the entry, and the `server`.

    A long conversation is in `sent` only as its hash. `ending` is what an entry shows of it.
    """

    exchange: Exchange
    sent: dict[str, Any]
    server: str
    ending: list[Any]

    def for_sample(self, sample: list[str]) -> CacheKey:
        return self._replace(sent=self.sent | {"sample": sample})


def cache_key(exchange: Exchange, sample: list[str], server: str = "") -> CacheKey:
    messages, ending = _conversation(exchange.request.messages)
    sent = _sent(exchange, sample, messages)
    return CacheKey(exchange, sent, server or _server(exchange), ending)


async def cached_reply(
    cache: Cache,
    exchanges: Sequence[Exchange],
    ask: Callable[[], Awaitable[tuple[Exchange, Reply]]],
    is_failure: Callable[[Reply], bool] | None,
) -> Reply:
    """Return the recorded reply, or else `ask` for one and record it."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    sample = sample_of(exchanges[0].call)
    keys = [cache_key(exchange, sample) for exchange in exchanges]
    if (found := find_reply(cache, keys)) is not None:
        await announce(*found)
        return found[1]
    if cache.mode == "replay":
        raise await miss(cache, keys[0])
    exchange, reply = await ask()
    if not (is_failure and is_failure(reply)):
        record_reply(cache, next(key for key in keys if key.exchange is exchange), reply)
    return reply


def find_reply(cache: Cache, keys: Sequence[CacheKey]) -> tuple[Exchange, Reply] | None:
    """Return the reply that one of the fallback models gave to this request before."""
    if cache.mode == "refresh":
        return None
    for exchange, sent, server, _ in keys:
        name, entry = _find(cache, fingerprint(sent), server)
        if entry is not None:
            try:
                return exchange, Reply(message_from_json(entry["reply"]), usage_of(entry))
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise damaged(cache, name, error) from None
    return None


async def miss(cache: Cache, key: CacheKey) -> CacheMissError:
    """Return the error for a request that a replay cannot answer."""
    return await anyio.to_thread.run_sync(miss_error, cache, key.exchange.call.path, _shown(key))


def _server(exchange: Exchange) -> str:
    """Return a hash of the model's address, less any password or query, which may hold a key."""
    url = urlsplit(exchange.model.server_url())
    return fingerprint(url.netloc.rpartition("@")[2].lower() + url.path.rstrip("/"))[:8]


def _find(cache: Cache, key: str, server: str) -> tuple[str, CacheEntry | None]:
    """Return the key under which this server's reply belongs, and the entry that is there."""
    own_key = f"{key}-{server}"
    if (own := read_entry(cache, own_key)) is not None:
        return own_key, own
    first = read_entry(cache, key)
    if first is None or cache.mode == "replay" or first.get("server", server) == server:
        return key, first
    return own_key, None


async def announce(exchange: Exchange, reply: Reply) -> None:
    """Give listeners the text of a reply for which no request was made."""
    if takes_text(exchange.call):
        await publish_whole(exchange, reply.message)


def holds_key(exchange: Exchange, reply: Reply) -> bool:
    """Say whether a reply repeats a key from the environment or from the request's settings."""
    text = json.dumps(to_plain(message_to_json(reply.message)))
    secrets = [*secrets_in(os.environ), *secrets_in(exchange.request.settings)]
    return any(secret in text for secret in secrets if len(secret) >= _SHORTEST_SECRET)


def record_reply(cache: Cache, key: CacheKey, reply: Reply) -> None:
    """Keep a reply, unless it repeats a key. Hiding the key would change the answer."""
    exchange, sent, server, _ = key
    if holds_key(exchange, reply):
        warn(
            f"A reply of {exchange.model.name} holds a key, and so is not cached. "
            "Keep keys out of prompts and of the results of tools."
        )
        return
    message = to_plain(message_to_json(reply.message))
    usage = {} if reply.usage is None else {"usage": usage_to_json(reply.usage)}
    name = fingerprint(sent)
    with suppress(StoreError):  # a damaged entry, which a refresh replaces
        name, _ = _find(cache, name, server)
    entry = {"request": _shown(key), "server": server, "reply": message} | usage
    once_passed(exchange.call, partial(write_entry, cache, name, entry))


def _sent(exchange: Exchange, sample: list[str], messages: Any) -> dict[str, Any]:
    """Return all that decides the reply. Its hash is the entry's key, so it must never change."""
    request = exchange.request
    fields = {
        "model": exchange.model.name,
        "sample": sample,
        "settings": redact_plain(to_plain(request.settings)),  # a new API key is no new request
        "system": request.system,
        "tools": to_plain(request.tools),
        "output_schema": to_plain(request.output_schema),
        "messages": messages,
    }
    return {name: value for name, value in fields.items() if value}


class _Hashed(NamedTuple):
    """The first messages of a conversation, and the numbers of the tool calls in them."""

    hash: ListHash
    ids: dict[str, str]


def _add_messages(hashed: _Hashed, messages: Sequence[Message]) -> _Hashed:
    ids = hashed.ids.copy()
    return _Hashed(hashed.hash.plus(_with_numbered_ids(messages, ids)), ids)


def _conversation(messages: Sequence[Message]) -> tuple[Any, list[Any]]:
    """Return a value with the conversation's hash, and its last messages after a summary."""
    count = len(messages) - _SHOWN_MESSAGES
    whole: Any
    earlier: Any
    if count < LONG_LIST:
        whole = _with_numbered_ids(messages, {})
        earlier, last = whole[:-_SHOWN_MESSAGES], whole[-_SHOWN_MESSAGES:]
    else:
        hashed = tally(messages, _add_messages, _Hashed(ListHash(), {}), but_last=_SHOWN_MESSAGES)
        earlier = hashed.hash.stand_in
        last = _with_numbered_ids(messages[count:], hashed.ids.copy())
        whole = hashed.hash.plus(last).stand_in
    if not earlier:
        return whole, last
    return whole, [f"{count} earlier messages, with the hash {fingerprint(earlier)[:8]}", *last]


def _with_numbered_ids(messages: Iterable[Message], ids: dict[str, str]) -> list[Any]:
    """Number the ids of tool calls, which are made up anew in every run. `ids` gains new ones."""

    def numbered(call_id: str) -> str:
        return ids.setdefault(call_id, str(len(ids) + 1))

    found = []
    for message in messages:
        if message.tool_calls or message.call_id:
            calls = tuple(replace(call, id=numbered(call.id)) for call in message.tool_calls)
            call_id = message.call_id and numbered(message.call_id)
            message = replace(message, tool_calls=calls, call_id=call_id)
        found.append(to_plain(message_to_json(message)))
    return found


def _shown(key: CacheKey) -> CacheEntry:
    sent = key.sent | {"messages": key.ending} if key.ending else key.sent
    return dict(_abridged(redact_plain(sent)))


def _abridged(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _abridged(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_abridged, value))
    if not isinstance(value, str):
        return value
    limit = 40 if value.startswith("data:") else _SHOWN_CHARACTERS
    return value if len(value) <= limit else f"{shorten(value, limit)} {fingerprint(value)[:8]}"
