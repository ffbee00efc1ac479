"""Asking the same model again, after a failure that may pass."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import anyio

from ..core.layers import events
from ..core.layers.events.channels import publish
from .base import ModelBase, first_wait_of
from .errors import ModelError, RefittedError
from .exchange import Exchange, Handler
from .protocol import Reply

if TYPE_CHECKING:
    from ..core.kernel.call import Call

logger = logging.getLogger("loopwright")

_MOST_REFITS = 5
_LONGEST_BACKOFF = 30.0
# A provider that asks for a longer pause is better reported, or fallen back from, than awaited.
_LONGEST_RETRY_AFTER = 120.0


async def retry(proceed: Handler, exchange: Exchange) -> Reply:
    """Make up to `model.attempts` attempts, with a wait that doubles or that the provider names.

    A request that the adapter has refitted to the server is another request, and uses up none.
    """
    call = exchange.call
    model = exchange.model
    backoff = first_wait = first_wait_of(model)
    failures = refits = 0
    while True:
        try:
            return await proceed(exchange)
        except ModelError as error:
            if isinstance(error, RefittedError) and refits < _MOST_REFITS:
                refits += 1
            else:
                failures += 1
            asked = error.retry_after
            is_worth_it = error.retryable and (asked or 0) <= _LONGEST_RETRY_AFTER
            if failures == model.attempts or not is_worth_it:
                raise
            from random import uniform

            wait = backoff + uniform(0, first_wait) if asked is None else asked * uniform(1, 1.25)
            await announce_retry(call, model, failures + refits, error, wait)
        await anyio.sleep(wait)
        backoff = min(2 * backoff, _LONGEST_BACKOFF)
        exchange = exchange.next_attempt()


async def announce_retry(
    call: Call, model: ModelBase, number: int, error: ModelError, wait: float
) -> None:
    """Tell listeners that attempt `number` failed, and that `model` is next."""
    logger.info("Trying %s in %.1f s, after: %s", model.name, wait, error)
    await publish(call, events.Retrying, attempt=number, error=error, wait=wait)
