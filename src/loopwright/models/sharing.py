"""A request in a row of a dataset: answered by another run's reply, by the cache, or by a model."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence

import anyio.lowlevel

from ..core.agents.functions import as_agent
from ..core.journal.replies import current_effect, keep_reply
from ..core.layers.budget import METERS, Amounts
from ..core.layers.cache import sample_of
from ..core.layers.replies import RunReplies, SharedReply
from ..core.runtime.tasks import Future
from ..core.values.messages import message_from_json, message_to_json
from ..core.values.snapshot import fingerprint
from ..core.values.text import to_plain
from ..core.values.usage import NOTHING_SPENT, Usage
from .base import ModelBase
from .caching import (
    CacheKey,
    announce,
    cache_key,
    find_reply,
    holds_key,
    miss,
    record_reply,
)
from .exchange import Exchange
from .protocol import Reply

Ask = Callable[[], Awaitable[tuple[Exchange, Reply]]]


async def shared_reply(
    run: RunReplies,
    exchanges: Sequence[Exchange],
    ask: Ask,
    is_failure: Callable[[Reply], bool] | None,
) -> Reply:
    """Return the reply that the row has for this request. Only the first run to want it asks."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    keys = [cache_key(each, run.row.sample, _mark(run, each.model)) for each in exchanges]
    request = fingerprint([[key.sent, key.server] for key in keys])[:32]
    number = run.resumed.pop((request, current_effect()), None)
    if number is None:
        number = await run.take_number(request, exchanges[0].call)
    try:
        return await _NumberedRequest(run, keys, request, number, is_failure).reply(ask)
    except BaseException:
        run.give_back(request, number)
        raise


class _NumberedRequest:
    """One request of a run, once it has its number."""

    def __init__(
        self,
        run: RunReplies,
        keys: list[CacheKey],
        request: str,
        number: int,
        is_failure: Callable[[Reply], bool] | None,
    ) -> None:
        self._run = run
        self._call = keys[0].exchange.call
        self._keys = [key.for_sample([*run.row.sample, f"reply {number}"]) for key in keys]
        self._request = request
        self._number = number
        self._is_failure = is_failure

    async def reply(self, ask: Ask) -> Reply:
        run = self._run
        began = time.monotonic()
        if (old := self._recorded_by_old_release()) is not None:
            return await self._unpaid(*old)
        shared = run.row.replies[self._request, self._number]
        # If the run that is asking fails or is cancelled, the next one asks in its place.
        while shared.asking is not None:
            await shared.asking.wait()
        if (answer := shared.answer) is None:
            return await self._fetch(shared, ask)
        if run.is_timed(self._call):  # a slow model must lose its race here too
            await anyio.sleep(max(began + answer["seconds"] - time.monotonic(), 0))
        reply = Reply(message_from_json(answer["reply"]), shared.usage)
        await self._unpaid(self._keys[answer["model"]].exchange, reply)
        await self._note(shared, reply, is_new=False)
        return reply

    def _recorded_by_old_release(self) -> tuple[Exchange, Reply] | None:
        run = self._run
        if run.cache is None:
            return None
        sample = [run.old_sample, *sample_of(self._call, beneath=run.depth)]
        return find_reply(run.cache, [key.for_sample(sample) for key in self._keys])

    async def _fetch(self, shared: SharedReply, ask: Ask) -> Reply:
        """Get the reply from the cache or a model, while the other runs wait for it."""
        cache = self._run.cache
        began = time.monotonic()
        asking = shared.asking = Future()
        try:
            found = None if cache is None else find_reply(cache, self._keys)
            if cache is not None and cache.mode == "replay" and found is None:
                raise await miss(cache, self._keys[0])
            exchange, reply = found or await ask()
            index = next(n for n, key in enumerate(self._keys) if key.exchange is exchange)
            shared.usage = reply.usage or NOTHING_SPENT
            shared.answer = {
                "model": index,
                "reply": to_plain(message_to_json(reply.message)),
                "seconds": round(time.monotonic() - began, 4),
            }
        finally:
            shared.asking = None
            asking.resolve(None)
        if found is not None:
            await self._unpaid(exchange, reply)
        elif cache is not None and self._is_worth_keeping(reply):
            record_reply(cache, self._keys[index], reply)
        await self._note(shared, reply, is_new=found is None)
        return reply

    async def _note(self, shared: SharedReply, reply: Reply, *, is_new: bool) -> None:
        run = self._run
        shared.takers.add(run.name)
        if not (run.stored_in or run.stage) or not self._is_worth_keeping(reply):
            return
        if not holds_key(self._keys[0].exchange, reply):
            await keep_reply(run, self._call, self._request, self._number, shared, is_new=is_new)

    def _is_worth_keeping(self, reply: Reply) -> bool:
        return not (self._is_failure and self._is_failure(reply))

    async def _unpaid(self, exchange: Exchange, reply: Reply) -> Reply:
        """Deliver a reply that costs nothing now."""
        if self._run.counts_hits and reply.usage is not None:
            await self._count(reply.usage)
        await announce(exchange, reply)
        return reply

    async def _count(self, usage: Usage) -> None:
        """Spend as the flow would alone: in its results and its own budgets, and in no others."""
        call = self._call
        own = [meter for meter in METERS.of(call) if meter.depth >= self._run.depth]
        wanted = Amounts.of(usage)
        for meter in own:
            await meter.wait_for_room(wanted)
        for meter in own:
            if resource := meter.shortfall(wanted):
                raise meter.exceeded(resource, wanted)
        for meter in own:
            meter.charge(usage, None)
        call.add_usage(usage)
        if call.recorder is not None:
            call.recorder.spend(usage)


def _mark(run: RunReplies, model: ModelBase) -> str:
    """Return what tells a model that has no server from another of the same name.

    Two scripted models are both called "scripted", and neither may answer for the other.
    """
    if type(model).server_url is not ModelBase.server_url:
        return ""
    if model not in run.row.marks:
        run.row.marks[model] = as_agent(model.complete).fingerprint()[:8]
    return run.row.marks[model]
