"""The way of a request: through the fallback models, and through the wrappers around each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..core.layers.cache import CACHE
from ..core.layers.replies import REPLIES
from .base import ModelBase, limits_of
from .choose import Models, in_force
from .errors import ContextOverflowError, ModelError, TruncatedReplyError
from .exchange import Exchange, Handler, Wrapper
from .protocol import Reply, Request
from .receive import receive, reject_incomplete
from .report import report
from .retry import announce_retry, retry
from .sent import keep_request, note_request
from .spending import charge, reserve_budget

if TYPE_CHECKING:
    from ..core.kernel.call import Call


async def _throttle(proceed: Handler, exchange: Exchange) -> Reply:
    """Wait for the model's limits on concurrency and rates."""
    if (limits := limits_of(exchange.model)) is None:
        return await proceed(exchange)
    async with limits.admit(exchange.request, lambda: exchange.usage):
        return await proceed(exchange)


# From the outside in.
_WRAPPERS: tuple[Wrapper, ...] = (
    retry,
    _throttle,
    reserve_budget,  # after the limits: the budget may have been spent while the request queued
    keep_request,
    report,
    reject_incomplete,  # outside the charge: a cut-off reply is paid for
    charge,
)


def _compose(wrappers: tuple[Wrapper, ...], handler: Handler) -> Handler:
    for wrapper in reversed(wrappers):
        handler = partial(wrapper, handler)
    return handler


_handle = _compose(_WRAPPERS, receive)


async def send(
    call: Call,
    models: Models,
    request: Request,
    *,
    is_failure: Callable[[Reply], bool] | None = None,
) -> Reply:
    """Return the first whole reply from `models`, having spent every attempt's usage on `call`.

    The reply may be empty. Raises the last model's `ModelError` (or an overflow, which the
    caller can mend) with the others as notes, or `BudgetExceeded`. Cancelling hangs up.
    A reply that `is_failure` for the caller is not cached, or every rerun would fail alike.
    """
    exchanges = [
        Exchange(call, model, _with_settings(model, request)) for model in in_force(models)
    ]
    made = len(call.span.requests)
    reply = await _reply_to(call, exchanges, is_failure)
    if len(call.span.requests) == made:  # the reply was a recorded one
        await note_request(exchanges[0])
    return reply


async def _reply_to(
    call: Call, exchanges: list[Exchange], is_failure: Callable[[Reply], bool] | None
) -> Reply:
    # The cache stands round all the models, so a reply of a fallback spares the first one too.
    cache = CACHE.of(call)
    run = REPLIES.get()
    if run is not None and cache is run.cache:  # unless the flow has brought a cache of its own
        from .sharing import shared_reply

        return await shared_reply(run, exchanges, partial(_first_reply, exchanges), is_failure)
    if cache is not None:
        from .caching import cached_reply

        return await cached_reply(cache, exchanges, partial(_first_reply, exchanges), is_failure)
    return (await _first_reply(exchanges))[1]


def _with_settings(model: ModelBase, request: Request) -> Request:
    if not model.settings:
        return request
    return replace(request, settings={**model.settings, **request.settings})


async def _first_reply(exchanges: list[Exchange]) -> tuple[Exchange, Reply]:
    failures: list[ModelError] = []
    for exchange in exchanges:
        if failures:
            await announce_retry(exchange.call, exchange.model, len(failures), failures[-1], 0.0)
        try:
            await exchange.model.prepare()
            reply = await _handle(exchange)
            exchange.call.span.note_model(exchange.model.name)
            return exchange, reply
        except TruncatedReplyError:
            raise  # the next model would be cut off by the same limit
        except ModelError as error:
            failures.append(error)
    chosen = next((e for e in failures if isinstance(e, ContextOverflowError)), failures[-1])
    for failure in failures:
        if failure is not chosen:
            chosen.add_note(f"Also tried: {failure}")
    raise chosen
