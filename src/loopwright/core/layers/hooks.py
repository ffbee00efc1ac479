"""Hook chains: attaching them, and running them round a call or a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import isawaitable
from time import perf_counter
from typing import Any, NamedTuple

from ..kernel.call import IN_HOOK, Call, Interceptor
from ..kernel.effects import effect
from ..kernel.protocols import Codec, Trigger
from ..values import checks
from ..values.errors import ConfigError
from ..values.hooks import Hooks, StepInfo
from ..values.result import Result
from ..values.span import UNPLANNED
from ..values.text import name_of

HOOK_OWNERS: dict[str, set[str]] = {}  # by hook, the names of the classes whose traits declare it


class _Hook(NamedTuple):
    function: Callable[[Any], Any]
    codec: Codec  # of what it returns

    async def run(self, call: Call, value: Any, trigger: Any) -> Any:
        token = IN_HOOK.set((call, trigger))
        try:
            outcome = self.function(value)
            return await outcome if isawaitable(outcome) else outcome
        finally:
            IN_HOOK.reset(token)


class HookChains(dict[str, tuple[_Hook, ...]]):
    """An agent's hooks by name, as the interceptor of its calls."""

    async def around_call(self, call: Call) -> Any:
        result = call.result
        try:
            message = await alter(call, "alter_message_before_call", call.message)
            await notify(call, "before_call", message)
            result.output = call.unwrap(await call.run(message))
            result.duration = perf_counter() - call.span.started
            await notify(call, "after_call", result, [result.output])
            return await alter(call, "alter_message_after_call", result.output)
        except Exception as error:
            await notify(call, "on_error", error)
            raise

    async def around_step(self, child: Call) -> Result[Any]:
        flow = child.parent
        name = child.agent.name
        message = child.message
        assert flow is not None
        _, number, index = child.span.place
        step = [name] if index == UNPLANNED else [name, number, index, *child.span.outer]
        await notify(flow, "before_step", StepInfo(name, message), [step, message], step=child)
        result = await child.invoke()
        ended = StepInfo(name, message, result)
        await notify(flow, "after_step", ended, [step, result.output], step=child)
        return result


def with_hooks(
    chains: Interceptor | None,
    added: Mapping[str, Any],
    own_names: Sequence[str],
    codec_of: Callable[[Any], Codec],
) -> HookChains:
    """Return a copy of the chains with more hooks, having checked them all first."""
    longer = HookChains(chains if isinstance(chains, HookChains) else ())
    known = [*Hooks.__annotations__, *own_names]
    for name, given in added.items():
        if name not in known:
            owners = " or a ".join(sorted(HOOK_OWNERS.get(name, ())))
            hint = f" Only a {owners} has it." if owners else checks.nearest(name, known)
            raise ConfigError(f"There is no hook {name!r} here.{hint} Known: {', '.join(known)}.")
        for function in given if isinstance(given, list | tuple) else [given]:
            checks.function(f"The hook {name}", function)
            checks.takes_one_argument(f"The hook {name}", function)
            longer[name] = (*longer.get(name, ()), _Hook(function, codec_of(function)))
    return longer


def hooks_of(chains: Interceptor | None) -> dict[str, list[Callable[[Any], Any]]]:
    """Return the functions in an agent's chains, by the hook's name."""
    known = chains if isinstance(chains, HookChains) else {}
    return {name: [hook.function for hook in chain] for name, chain in known.items()}


def has_step_hooks(call: Call) -> bool:
    return bool(_chain(call, "before_step") or _chain(call, "after_step"))


async def notify(
    call: Call,
    name: str,
    value: Any,
    about: Any = None,
    *,
    step: Call | None = None,
    prefix: str = "",
) -> None:
    """Show a value to each hook of this name, once however often a stored run comes here."""
    if not (chain := _chain(call, name)):
        return
    about = value if about is None else about
    for number, hook in enumerate(chain, 1):
        fire = partial(hook.run, call, value, (name, about))
        if call.recorder is None:
            await fire()
        else:  # each apart, since one that must run again is no reason for the others to
            await call.recorder.fire_once(Trigger(name, about, step, prefix, number), fire)


async def alter(call: Call, name: str, message: Any, prefix: str = "") -> Any:
    """Pass a message through the hooks of this name, recording what each returns."""
    for hook in _chain(call, name):
        work = partial(_altered, call, name, hook)
        message = await effect(call, work, message, prefix + name, hook.codec, final="if storable")
    return message


async def _altered(call: Call, name: str, hook: _Hook, message: Any) -> Any:
    altered = await hook.run(call, message, (name, message))
    if altered is None:
        raise ConfigError(
            f"The {name} hook {name_of(hook.function)!r} returned None. Return the message, or "
            f"attach it as {name.removeprefix('alter_message_')} if it only looks."
        )
    return altered


def _chain(call: Call, name: str) -> tuple[_Hook, ...]:
    chains = call.interceptor
    return chains.get(name, ()) if isinstance(chains, HookChains) else ()
