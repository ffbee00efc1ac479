"""A request's cost: reserved in the budgets before it is made, and charged however it ends.

Nobody knows how long a reply will be, and the longest that a model can write costs dollars. So a
budget is a hard cap only if it tells the provider where to stop. A request is sent with its share
of what is left as its output limit, unless that share covers the longest reply anyway.

A share is a guess: the others may need less. So a reply that is cut at its share is asked for again
with more room, and only one that the whole budget cannot afford is the budget's stop. Either way,
nothing outside this wrapper sees the limit or the cut reply, so neither reaches a cache or a store.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import TYPE_CHECKING

import anyio.lowlevel

from ..core.kernel.call import Call
from ..core.layers.budget import METERS, Amounts, Demand, halt_if_stopped, refusal_of, reserve
from ..core.values.errors import ConfigError
from ..core.values.usage import Usage
from . import estimate
from .base import tariff_of
from .errors import ContextOverflowError, ModelError, RefittedError, TruncatedReplyError
from .exchange import Exchange, Handler
from .protocol import Reply

if TYPE_CHECKING:
    from ..core.layers.accounts import LapseCost

# In output tokens.
_SHORTEST_LIMIT = 16  # OpenAI's Responses API refuses less
_USUAL_REPLY = 2_048  # with less room than this, a request waits for others to end
_LONG_REPLY = 16_000
_LONGEST_REPLY = 128_000  # of a model that is not listed
_PER_SECOND = 100  # what a model is taken to write while we hear nothing from it

_ONE_REQUEST = Amounts(requests=1)
_REJECTED = Usage(requests=1, cost=0.0)
_BEGUN = Usage(estimated=True)

# How servers refuse an output limit. Claude's must be greater than its budget for thinking.
_LIMIT = r"(?is)\A(?=.*max(imum)?.?(completion|output|new)?.?tokens).*"
_TOO_HIGH = rf"{_LIMIT}(too (large|high)|exceed|at most|less than|range|<=|\d > \d)"
_TOO_LOW = rf"{_LIMIT}(greater than|at least|minimum|limit was reached)"
_MAXIMUM = r"(?i)(?:at most|context length is|less than or equal to|\d >|\[1,) `?(\d{4,})"


class _RequestDemand(Demand):
    """Room for one request. If its process dies, it counts as a cancelled one would."""

    def __init__(self, exchange: Exchange, least: Amounts = _ONE_REQUEST) -> None:
        super().__init__(least)
        self._exchange = exchange

    def estimate(self, taken: Amounts) -> LapseCost:
        from ..core.layers.accounts import LapseCost

        exchange = self._exchange
        least = _priced(exchange, _guess(exchange, 0))
        most = _priced(exchange, _guess(exchange, _longest_reply(exchange)))
        return LapseCost(least, most, most.output_tokens / _PER_SECOND)


def _longest_reply(exchange: Exchange) -> int:
    asked = estimate.output_limit(exchange.request)
    return exchange.server_maximum or asked or exchange.model.max_output or _LONGEST_REPLY


class _ReplyDemand(_RequestDemand):
    """Room for a request's input, and for as long a reply as the budgets should allow it."""

    def __init__(self, exchange: Exchange, given: int) -> None:
        from .ceiling import has_sound

        model = exchange.model
        request = exchange.request
        tariff = tariff_of(model, request)
        self._call = exchange.call
        self._meters = METERS.of(exchange.call)
        self._outgrown = exchange.outgrown
        usd = tariff.most(given, 0)
        self._usd_per_token = (tariff.most(given, 10**6) - usd) / 10**6
        if tariff.listing.sound > 1 and has_sound(request):
            usd *= tariff.listing.sound
        self._input = Amounts(1, given, usd)
        self.longest = _longest_reply(exchange)
        self.limit = self.longest  # until `take` has chosen
        shortest = min(self.longest, max(_SHORTEST_LIMIT, self._outgrown + 1))
        super().__init__(exchange, self.cost(shortest))

    def cost(self, output: int) -> Amounts:
        """Return the most that the request can cost, with so many output tokens."""
        return self._input.plus(Amounts(0, 1, self._usd_per_token), output)

    def enough(self) -> Amounts:
        return self.cost(self._expected())

    def take(self) -> Amounts:
        share = min(self._affordable(meter.share(self._call)) for meter in self._meters)
        if 2 * _LONG_REPLY <= share < self.longest:
            # A request that times out is charged all that it holds. Leave some for another try.
            share //= 2
        free = min(self._affordable(meter.free) for meter in self._meters)
        self.limit = min(max(share, self._expected()), free)
        self._exchange.reserved = Usage(int(self._input.tokens), self.limit, estimated=True)
        return self.cost(self.limit)

    def _expected(self) -> int:
        """Return an output limit that the reply is unlikely to meet, or else all that is left."""
        seen = max(meter.longest_reply for meter in self._meters)
        left = min(self._affordable(meter.left) for meter in self._meters)
        return min(max(_USUAL_REPLY, 2 * seen, 4 * self._outgrown), left)

    def _affordable(self, room: Amounts) -> int:
        """Return the output tokens that fit in `room` beside the input."""
        tokens = min(self.longest, room.tokens - self._input.tokens)
        if self._usd_per_token:
            tokens = min(tokens, (room.usd - self._input.usd) / self._usd_per_token)
        # Division can land a hair to either side of a whole number, so the cost itself decides.
        tokens = min(math.floor(tokens + 1e-6), self.longest)
        return tokens - 1 if self._usd_per_token and self.cost(tokens).usd > room.usd else tokens


async def reserve_budget(proceed: Handler, exchange: Exchange) -> Reply:
    """Reserve the most that the request can cost, with an output limit that makes that true."""
    call = exchange.call
    model = exchange.model
    if not METERS.of(call):
        await halt_if_stopped(call)
        return await proceed(exchange)
    if not _counts_tokens(call, model.name, is_priced=model.price is not None):
        async with reserve(call, _RequestDemand(exchange)):
            return await proceed(exchange)
    from .ceiling import most_input_tokens

    given = await most_input_tokens(model, exchange.request)
    await anyio.lowlevel.checkpoint()  # so that the branches that start with this one are counted
    demand = _ReplyDemand(exchange, given)
    request = exchange.request
    try:
        async with reserve(call, demand):
            if demand.limit < demand.longest:
                exchange.request = estimate.with_output_limit(request, demand.limit)
            return await proceed(exchange)
    except ModelError as error:
        mended = _mend(exchange, demand.limit, error) if demand.limit < demand.longest else None
        if mended is None:
            raise
        if exchange.outgrown == demand.limit:
            mended = refusal_of(call, demand.cost(demand.limit + 1)) or mended
        raise mended from error
    finally:
        exchange.request = request


def _counts_tokens(call: Call, model: str, *, is_priced: bool) -> bool:
    """Say whether a budget counts tokens or dollars. Raises if it cannot."""
    found = False
    for meter in METERS.of(call):
        if meter.budget.usd is not None and not is_priced:
            raise ConfigError(
                f"The budget of {meter.path!r} is in dollars, but the price of {model!r} is "
                "unknown. Give the model a price=, or budget in tokens or requests."
            )
        found |= meter.budget.usd is not None or meter.budget.tokens is not None
    return found


def _mend(exchange: Exchange, limit: int, error: ModelError) -> Exception | None:
    """Return what to raise instead, if the output `limit` that we chose has caused `error`."""
    model = exchange.model
    said = str(error)
    if isinstance(error, TruncatedReplyError):
        # A reply that ended well short of our limit has met another, such as the model's window.
        if error.usage and not error.usage.estimated and error.usage.output_tokens < 0.9 * limit:
            return None
    elif error.retryable or error.status not in (400, 422):
        return None
    elif isinstance(error, ContextOverflowError) or re.search(_TOO_HIGH, said):
        # The server will not write so much, so the request is safe without our limit.
        exchange.server_maximum = limit
        if named := re.search(_MAXIMUM, said):
            model.max_output = int(named[1])
        return RefittedError(said, status=error.status)
    elif not re.search(_TOO_LOW, said):
        return None
    exchange.outgrown = limit
    return RefittedError(f"{model.name} needs more than its share of the budget, {limit:,} tokens.")


async def charge(proceed: Handler, exchange: Exchange) -> Reply:
    """Spend what the request used, by the provider's figures or else by an estimate."""
    started = anyio.current_time()
    try:
        reply = exchange.reply = await proceed(exchange)
    except BaseException as error:
        _spend(exchange, _usage_of_failure(exchange, error, started))
        raise
    usage = _spend(exchange, reply.usage or _guess(exchange, estimate.reply_tokens(reply.message)))
    for meter in METERS.of(exchange.call):
        meter.longest_reply = max(meter.longest_reply, usage.output_tokens)
    return reply if usage is reply.usage else replace(reply, usage=usage)


def _usage_of_failure(exchange: Exchange, error: BaseException, started: float) -> Usage:
    usage = error.usage if isinstance(error, ModelError) else None
    if usage is not None and usage != _BEGUN:
        return usage
    # A server that went silent may well write the whole reply, and bill it.
    if exchange.timed_out and exchange.reserved:
        return exchange.reserved
    # A provider charges for a request that it began to answer, or that we hung up on.
    output = estimate.pieces_tokens(exchange.streamed.values())
    hung_up = exchange.timed_out or not isinstance(error, Exception)
    if hung_up and not output and not isinstance(error, GeneratorExit):
        output = _PER_SECOND * int(anyio.current_time() - started)
    return _guess(exchange, output) if hung_up or usage or exchange.streamed else _REJECTED


def _guess(exchange: Exchange, output: int) -> Usage:
    given = estimate.request_tokens(exchange.request)
    output = min(output, estimate.output_limit(exchange.request) or output)
    if reserved := exchange.reserved:
        given, output = min(given, reserved.input_tokens), min(output, reserved.output_tokens)
    return Usage(given, output, estimated=True)


def _priced(exchange: Exchange, usage: Usage) -> Usage:
    cost = usage.cost
    if cost is None:
        cost = tariff_of(exchange.model, exchange.request).cost(usage)
    if not usage.requests or cost != usage.cost:
        usage = replace(usage, requests=usage.requests or 1, cost=cost)
    return usage


def _spend(exchange: Exchange, usage: Usage) -> Usage:
    usage = exchange.usage = _priced(exchange, usage)
    exchange.call.spend(usage)
    return usage
