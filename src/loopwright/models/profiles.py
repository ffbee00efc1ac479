"""What differs between providers, as data: a `Profile` for each."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from .schemas import Feature

PDF = "application/pdf"
NO_DOCUMENTS = "(?!)"  # a pattern that nothing matches


@dataclass(frozen=True, slots=True)
class Profile:
    """The rules of one provider. The defaults suit a server of which nothing is known."""

    name: str = "unknown"

    # Typed output
    output: Literal["json_schema", "json_object", "prompt"] = "json_schema"
    output_beside_tools: bool = False  # mostly a format is a grammar, which rules out tool calls
    shows_schema: bool = False  # the provider shows the model the format that it enforces
    strict_output: bool = False  # it enforces a schema only if that is marked strict
    output_lacks: frozenset[Feature] = frozenset()
    parameters_lack: frozenset[Feature] = frozenset()
    needs_descriptions: bool = False  # a tool's may not be empty

    # Reasoning
    reasoning_fields: tuple[str, ...] = (  # those that may go back in an assistant's message
        "reasoning_content",
        "reasoning",
        "reasoning_details",
        "thinking_blocks",
        "extra_content",
    )
    reasoning_field: str | None = None  # where its text goes back, if not where it came
    reasons_in_content: bool = False  # that field is sent as a thinking part of the content
    needs_reasoning: bool = False  # every turn with tool calls must have that field
    binds_reasoning: bool = False  # a signature holds only while all before it stays the same
    opens_thought: bool = False  # the chat template ends the prompt with <think>
    unsigned_call: dict[str, Any] | None = None  # stands in for a tool call's signature

    # The conversation
    call_id: str = r".+"  # a pattern
    system_role: bool = True
    no_text: str | None = None  # the content of a reply that is only tool calls
    alternates: bool = True
    replies_to_tools: bool = False  # an assistant's message must part tool results from the user
    ends_with_user: bool = False

    # Pictures and documents
    pictures: bool = True
    documents: str = PDF  # a pattern for media types; text needs no support
    document_urls: bool = False
    document_part: Literal["file", "litellm", "claude", "mistral"] = "file"

    # The request
    responses: bool = False  # the server has the Responses API
    prefers_responses: bool = False  # and wants it for every request
    max_tokens: str = "max_tokens"
    forces_tools: bool = True
    refused_settings: frozenset[str] = frozenset()
    renamed_settings: tuple[tuple[str, str], ...] = ()  # OpenAI's name, and the provider's
    streams: bool = True
    cuts_prompts: bool = False  # to its window, in silence
    finish_reasons: frozenset[str] = frozenset()  # its own words for a whole answer


_OLD_LIMIT_NAME = ("max_completion_tokens", "max_tokens")
_OPENAI = Profile(
    strict_output=True,
    output_beside_tools=True,
    shows_schema=True,
    parameters_lack=frozenset({"tuple"}),  # "array schema missing items"
    reasoning_fields=("reasoning_content",),
    call_id=r".{1,40}",
    responses=True,
    max_tokens="max_completion_tokens",
)
_CLAUDE = Profile(
    output_lacks=frozenset({"open", "recursive", "tuple", "untyped"}),
    reasoning_fields=("thinking_blocks",),
    call_id=r"[A-Za-z0-9_-]{1,64}",
    alternates=False,  # litellm joins the turns, and keeps each as a block of its own
    document_urls=True,
    document_part="claude",
)
_GEMINI = Profile(
    output_lacks=frozenset({"untyped"}),
    parameters_lack=frozenset({"open", "recursive", "tuple", "union", "untyped"}),
    reasoning_fields=("extra_content", "provider_specific_fields"),
    ends_with_user=True,
)
_ANY_PROVIDERS_ID = r"[A-Za-z0-9_-]{1,40}"
_MANY_MODELS = Profile(call_id=_ANY_PROVIDERS_ID)  # a host or a gateway with no rules of its own
_SELF_HOSTED = Profile(replies_to_tools=True, documents=NO_DOCUMENTS)
_PLAIN_REASONING = Profile(
    reasoning_fields=("reasoning",), reasoning_field="reasoning", documents=NO_DOCUMENTS
)

# Each provider's OpenAI-compatible API.
_COMPATIBLE = {
    "openai": _OPENAI,
    "azure": replace(_OPENAI, documents=NO_DOCUMENTS),
    "anthropic": Profile(
        output="prompt", reasoning_fields=(), call_id=_CLAUDE.call_id, documents=NO_DOCUMENTS
    ),
    "gemini": replace(
        _GEMINI,
        unsigned_call={
            "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
        },
        documents=NO_DOCUMENTS,
    ),
    "mistral": Profile(
        reasoning_fields=("reasoning_content",),
        reasoning_field="reasoning_content",
        reasons_in_content=True,
        call_id=r"[A-Za-z0-9]{9}",
        replies_to_tools=True,
        ends_with_user=True,
        document_urls=True,
        document_part="mistral",
        refused_settings=frozenset({"stream_options"}),
        renamed_settings=(("seed", "random_seed"), _OLD_LIMIT_NAME),
        strict_output=True,
    ),
    "groq": replace(_PLAIN_REASONING, strict_output=True),
    "cerebras": replace(
        _PLAIN_REASONING, strict_output=True, output_lacks=frozenset({"open", "recursive"})
    ),
    "xai": Profile(reasoning_fields=("reasoning_content",), documents=NO_DOCUMENTS),
    "deepseek": Profile(
        output="json_object",
        reasoning_fields=("reasoning_content",),
        reasoning_field="reasoning_content",
        needs_reasoning=True,
        documents=NO_DOCUMENTS,
    ),
    "openrouter": Profile(
        reasoning_fields=("reasoning", "reasoning_details"),
        reasoning_field="reasoning",
        call_id=_ANY_PROVIDERS_ID,
        document_urls=True,
    ),
    "ollama": replace(_PLAIN_REASONING, no_text="", forces_tools=False, cuts_prompts=True),
    "vllm": _SELF_HOSTED,
    "llamacpp": _SELF_HOSTED,
}
PROVIDERS = tuple(_COMPATIBLE)

# The APIs that litellm translates to, where they differ from the above.
_LITELLM_FILES: dict[str, Any] = {"document_urls": True, "document_part": "litellm"}
_NATIVE = {
    "anthropic": _CLAUDE,
    "azure": _OPENAI,
    "mistral": replace(_COMPATIBLE["mistral"], documents=NO_DOCUMENTS),  # litellm refuses the part
    "gemini": replace(_GEMINI, documents=f"{PDF}|audio/.+|video/.+", **_LITELLM_FILES),
    "bedrock": replace(
        _CLAUDE,
        documents=rf"{PDF}|application/(msword|vnd\.ms-excel|.*\.(document|sheet))",
        needs_descriptions=True,
        **_LITELLM_FILES,
    ),
    "ollama": Profile(
        reasoning_field="reasoning_content",
        documents=NO_DOCUMENTS,
        forces_tools=False,  # it has no tool_choice, and ignores one
        cuts_prompts=True,
    ),
    "unknown": Profile(**_LITELLM_FILES),
}
_LITELLM_NAMES = {
    "vertex_ai": "gemini",
    "vertex_ai_beta": "gemini",
    "bedrock_converse": "bedrock",
    "ollama_chat": "ollama",
    "hosted_vllm": "vllm",
    "llamafile": "llamacpp",
}
_HOSTS = {
    "api.openai.com": "openai",
    "openai.azure.com": "azure",
    "cognitiveservices.azure.com": "azure",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gemini",
    "api.mistral.ai": "mistral",
    "api.groq.com": "groq",
    "api.cerebras.ai": "cerebras",
    "api.x.ai": "xai",
    "api.deepseek.com": "deepseek",
    "openrouter.ai": "openrouter",
    "ollama.com": "ollama",
}
_OLLAMA_PORT = 11434

# Names that only one provider uses, which tell who is behind a gateway.
_OWN_NAMES = {r"deepseek-(chat|reasoner|flash|v[4-9])": "deepseek"}

# What a family of models needs whoever serves it, by a pattern in its name.
_FAMILIES: dict[str, dict[str, Any]] = {
    r"claude": {"output_lacks": _CLAUDE.output_lacks},
    r"claude-[a-z]+-(4[.-][6-9]|[5-9])": {"ends_with_user": True},
    r"claude-[a-z]+-(5[.-][1-9](?!\d)|[6-9])": {"binds_reasoning": True},
    r"claude-(opus|sonnet|fable|mythos)-5[.-][1-9](?!\d)": {"forces_tools": False},
    r"(mi[sx]|mini|magi|dev|code)s?tral": {"call_id": r"[A-Za-z0-9]{9}", "replies_to_tools": True},
    r"gemma": {"replies_to_tools": True},
    r"deepseek-r1|qwq|qwen.*-thinking|minimax-m2": {"opens_thought": True},
    r"^(gpt-\d|o[1-9])": {"call_id": _OPENAI.call_id, "parameters_lack": _OPENAI.parameters_lack},
    r"^(gpt-[5-9]|o[1-9])": {"responses": True, "max_tokens": _OPENAI.max_tokens},
    r"^(gpt-|o[1-9]|codex|computer-use).*(codex|-pro|deep-research|-healthcare)": {
        "prefers_responses": True
    },
}


def provider_at(url: str) -> str | None:
    """Return the provider that an address belongs to, if it is a known one."""
    parts = urlsplit(url)
    for domain, provider in _HOSTS.items():
        if f".{parts.hostname}".endswith(f".{domain}"):
            return provider
    return "ollama" if parts.netloc.endswith(f":{_OLLAMA_PORT}") else None


def compatible_profile(provider: str | None, model: str) -> Profile:
    """Return the rules for `model` on a provider's OpenAI-compatible API."""
    if provider is None:
        own = (name for pattern, name in _OWN_NAMES.items() if re.match(pattern, model))
        provider = next(own, "unknown")
    return _for_model(_COMPATIBLE.get(provider, Profile()), provider, model)


def named_profile(prefix: str, model: str, entry: Mapping[str, Any], url: str) -> Profile:
    """Return the rules for "prefix/model" at `url`. `entry` is what the price list says of it."""
    name = _LITELLM_NAMES.get(prefix, prefix)
    is_gateway = prefix == "openai" and provider_at(url) != "openai"
    if is_gateway and "litellm_provider" not in entry:  # only the shape is OpenAI's
        return replace(compatible_profile(provider_at(url), model), responses=False)
    profile = _as_listed(_for_model(_COMPATIBLE.get(name, _MANY_MODELS), name, model), entry)
    if prefix not in ("openai", "azure"):
        renamed = {*profile.renamed_settings, _OLD_LIMIT_NAME}
        return replace(profile, responses=False, renamed_settings=tuple(renamed))
    if prefix == "azure":
        profile = replace(profile, documents=PDF)
    if is_gateway or prefix == "azure":  # which may be older than max_completion_tokens
        profile = replace(profile, max_tokens=compatible_profile(None, model).max_tokens)
    return _with_api(profile, entry, is_gateway=is_gateway)


def litellm_profile(provider: str, model: str, entry: Mapping[str, Any], url: str) -> Profile:
    """Return the rules for `model` of a provider as litellm names it, and reaches it."""
    if provider == "openai":
        return named_profile(provider, model, entry, url)
    name = _LITELLM_NAMES.get(provider, provider)
    if "claude" in model.lower() and provider in ("vertex_ai", "azure_ai"):
        name = "anthropic"
    profile = _NATIVE.get(name) or _COMPATIBLE.get(name) or _NATIVE["unknown"]
    return _with_api(_as_listed(_for_model(profile, name, model), entry), entry, is_gateway=False)


def _as_listed(profile: Profile, entry: Mapping[str, Any]) -> Profile:
    is_listed = "litellm_provider" in entry
    knows_schema = bool(entry.get("supports_response_schema"))
    return replace(
        profile,
        output=profile.output if knows_schema or not is_listed else "prompt",
        output_beside_tools=profile.output_beside_tools and knows_schema,
        shows_schema=knows_schema and profile.name not in ("ollama", "vllm", "llamacpp"),
        pictures=entry.get("supports_vision") is not False,
        forces_tools=entry.get("supports_forced_tool_use", profile.forces_tools),
    )


def _with_api(profile: Profile, entry: Mapping[str, Any], *, is_gateway: bool) -> Profile:
    if entry.get("mode") == "responses":
        return replace(profile, responses=True, prefers_responses=True)
    return replace(profile, responses=False) if is_gateway else profile  # it may lack that API


def _for_model(profile: Profile, name: str, model: str) -> Profile:
    changes: dict[str, Any] = {"name": name}
    for pattern, needs in _FAMILIES.items():
        if re.search(pattern, model, re.IGNORECASE):
            changes |= needs
    return replace(profile, **changes)
