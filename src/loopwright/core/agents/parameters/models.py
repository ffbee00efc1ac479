"""Changing an agent's model or its settings, without sending a key or a chat somewhere else."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import Any

from ...values.built import Built, arguments_of, rebuilt
from ...values.errors import ConfigError
from .kinds import is_plain

# Settings go to the adapter as keywords, and litellm has dozens that choose a server, an account
# or code to run. So a file may give only those that are known to shape the reply.
SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "presence_penalty"], float),
    **dict.fromkeys(["frequency_penalty", "repetition_penalty", "repeat_penalty"], float),
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens"], int),
    **dict.fromkeys(["top_k", "seed", "num_ctx", "num_predict", "top_logprobs"], int),
    **dict.fromkeys(["reasoning_effort", "verbosity", "service_tier"], str),
    **dict.fromkeys(["parallel_tool_calls", "logprobs"], bool),
    **dict.fromkeys(["thinking", "reasoning", "logit_bias"], dict[str, Any]),
    "tool_choice": str | dict[str, Any],
    "stop": str | list[str],
}
# litellm reads an address or an AWS resource, with its region, out of some providers' names.
_PLAIN_NAME = re.compile(r"(?!.*(?://|\.\.|arn:|https?:))[\w./:@+-]+", re.ASCII | re.IGNORECASE)
_ACCESS = re.compile("key|token$|secret|credential|header|base|url|host|endpoint", re.IGNORECASE)
_FACTS = ("price", "context_window")  # true of one model, and not of the next


def is_model(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "complete", None))


def holds_models(argument: str, value: Any) -> bool:
    """Say whether an argument is a model, a model's name, or a list of them."""
    listed = _listed(value)
    if any(map(is_model, listed)):
        return all(is_model(each) or isinstance(each, str) for each in listed)
    return re.search("(^|_)models?$", argument) is not None and is_plain(value)


def names_of(choice: Any) -> Any:
    if isinstance(choice, list | tuple):
        return list(map(names_of, choice))
    return getattr(choice, "name", type(choice).__name__) if is_model(choice) else choice


def with_models(old: Any, new: Any, settings: Any, *, kept: Container[str], is_data: bool) -> Any:
    """Return a `model=` argument for `new`, in which a name stands for a model on the same server.

    `settings` are the agent's. `kept` are the model's options that the same change spells out.
    """
    olds = _listed(old) or [None]
    chosen = []
    for index, each in enumerate(_listed(new)):
        same = next((model for model in olds if is_model(model) and names_of(model) == each), each)
        if isinstance(same, str) and same not in olds:
            if is_data and not _PLAIN_NAME.fullmatch(same):
                raise ConfigError(
                    'A model is a plain name, such as "openai/gpt-5.6". Addresses go in the code.'
                )
            same = _renamed(olds[min(index, len(olds) - 1)], same, settings, kept, is_data)
        chosen.append(same)
    return chosen if isinstance(new, list | tuple) else chosen[0]


def _renamed(old: Any, name: str, settings: Any, kept: Container[str], is_data: bool) -> Any:
    options = arguments_of(old) if isinstance(old, Built) else {}
    if is_model(old) and "name" not in options:
        if is_data:
            raise ConfigError(
                f"The model is a {type(old).__name__}, which takes no name. Change it in the code."
            )
        return name
    has_one_server = "base_url" in options  # whatever the name says
    if not has_one_server and not _is_same_provider(names_of(old), name):
        for given in (options, options.get("settings"), settings):
            for option, value in given.items() if isinstance(given, Mapping) else ():
                if value is not None and _ACCESS.search(str(option)):
                    raise ConfigError(
                        f"The code gives {option} for {names_of(old)!r}, and with {name!r} a key "
                        "could reach another provider. Keep the part of the name before the "
                        "slash, or give a model object in the code."
                    )
    if not is_model(old):
        return name
    stale = {fact: None for fact in _FACTS if options.get(fact) is not None and fact not in kept}
    return rebuilt(old, {"name": name, **stale})


def _is_same_provider(old: Any, new: str) -> bool:
    """A name with no prefix could be any provider's."""
    provider, slash, _ = str(old).partition("/")
    return bool(slash) and new.startswith(f"{provider}/")


def _listed(choice: Any) -> list[Any]:
    return list(choice) if isinstance(choice, list | tuple) else [choice]
