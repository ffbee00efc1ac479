"""Fitting a request to one model's server, and learning from what that server refuses.

A gateway, a deployment or a chat template can hide any model behind any name, so no table of
profiles knows them all. When a server names a rule about the form of a request, the profile is
amended and the request sent again. A setting that the user chose is never left out to that end.
"""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..core.values.messages import Message
from . import signatures
from .documents import readable
from .errors import ModelError, RefittedError, UnavailableError
from .history import fit_history
from .profiles import NO_DOCUMENTS, Profile
from .protocol import Request, ToolSpec
from .schemas import as_strict, features, fit_tool

_MOST_REMEMBERED = 1_000

# The providers' own wordings of their refusals.
_STALE_REASONING = (
    r"invalid .?(signature|data).? in .?(redacted_)?thinking|thinking.{0,80}cannot be modified"
    r"|invalid_encrypted_content|encrypted content.{0,80}could not be (verified|decrypted)"
    r"|corrupted thought signature|thought signature is not valid"
    r"|provided without its required|item with id 'rs_\w+' not found"
)

_REFUSED = (
    r"unsupported|not support|n.t support|unavailable now|deprecated|not permitted|unrecognized"
    r"|extra_forbidden|unknown (field|name|parameter|variant)|supported tool_choice values"
)
# Each with the change to the profile that it calls for.
_RULES: dict[str, dict[str, Any]] = {
    r"roles must alternate|role .user. after role .tool.": {
        "alternates": True,
        "replies_to_tools": True,
    },
    r"system (role|messages?) (is |are )?not supported|developer instruction is not enabled": {
        "system_role": False
    },
    r"support assistant message prefill|expected last role user|must end with a user": {
        "ends_with_user": True
    },
    r"tool.call.ids?.{0,80}length (of )?9": {"call_id": r"[A-Za-z0-9]{9}"},
    r"(tool_call_id|tool_calls\[\d+\]\.id|tool_use\.id).{0,80}(too long|match pattern)": {
        "call_id": r"[A-Za-z0-9_-]{1,40}"
    },
    r"reasoning_content.{0,60}(must be passed back|is missing)|missing .?reasoning_content": {
        "reasoning_field": "reasoning_content",
        "needs_reasoning": True,
    },
    r"reasoning input is not enabled": {"reasoning_fields": ()},
    r"invalid message content type: .{1,6}nil": {"no_text": ""},
    r"use .?max_completion_tokens": {"max_tokens": "max_completion_tokens"},
    r"(use|only supported in|only available (in|on)) (the )?/?(v1/)?responses": {
        "responses": True,
        "prefers_responses": True,
    },
}
_NO_PICTURES = (
    r"not a multimodal model|unknown variant .image_url|image input is not supported"
    r"|no endpoints found that support image|image_url is only supported by certain models"
)
_NO_FILES = r"(unknown|invalid|unsupported) (content )?(part type|variant|type):? .?file\b"
_NOT_STRICT = r"\bstrict\b|invalid (json )?schema"


@dataclass(slots=True)
class Fitted:
    """A request as one server takes it, though in the shape of no API yet.

    Reasoning goes back only to the `origin` that it came from. `prefix` is the hash that the
    reply's reasoning will be bound to, if the model binds it.
    """

    profile: Profile
    origin: str
    system: str | None
    messages: list[Message]
    tools: list[ToolSpec]
    settings: dict[str, Any]
    typed: bool
    stream: bool
    prefix: str | None = None


class Dialect:
    """One model's profile, as amended by its server's refusals."""

    def __init__(self, model: str, origin: str, profile: Profile) -> None:
        self.profile = profile
        self._model = model
        self._origin = origin
        self._refused: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        # By the id of their parameters, which the first of each pair keeps alive.
        self._tools: dict[int, tuple[ToolSpec, ToolSpec]] = {}

    def fit(self, request: Request, profile: Profile | None = None) -> Fitted:
        """Return `request` as the server takes it, or raise `ModelError` if it cannot take it.

        `profile` stands in for the model's own.
        """
        profile = profile or self.profile
        settings = self._settings(request, profile)
        system = request.system
        typed = request.output_schema is not None
        if typed and (rule := _ask_for_output(request, profile, settings)):
            system = f"{system}\n\n{rule}" if system else rule
        messages = readable(request.messages, profile, self._model)
        if system and not profile.system_role:
            messages.insert(0, Message("user", system))
            system = None
        messages = fit_history(messages, profile)
        tools = [self._tool(tool) for tool in request.tools]
        stream = request.on_text is not None and profile.streams
        fitted = Fitted(profile, self._origin, system, messages, tools, settings, typed, stream)
        if self._refused:
            signatures.drop_refused(messages, self._origin, set(self._refused))
        if profile.binds_reasoning:
            head = system, [(t.name, t.description, t.parameters) for t in tools], typed
            fitted.prefix = signatures.drop_unbound(messages, self._origin, head)
        return fitted

    def _settings(self, request: Request, profile: Profile) -> dict[str, Any]:
        settings = {name: value for name, value in request.settings.items() if value is not None}
        if request.on_text and profile.streams:
            if request.settings.get("stream_options", True) is not None:
                options = settings.get("stream_options", {})
                settings["stream_options"] = {"include_usage": True, **options}
        else:  # providers refuse options for something that the request does not use
            settings.pop("stream_options", None)
        if not request.tools:
            settings.pop("tool_choice", None)
            settings.pop("parallel_tool_calls", None)
        if "stream_options" in profile.refused_settings:  # ours, and only for the usage
            settings.pop("stream_options", None)
        if refused := profile.refused_settings.intersection(settings):
            raise ModelError(self._refusal(min(refused)))
        if not profile.forces_tools and settings.get("tool_choice") not in (None, "auto", "none"):
            raise ModelError(self._refusal("tool_choice"))
        return settings

    def _refusal(self, setting: str) -> str:
        return (
            f"{self._model} does not take the setting {setting!r} in this request. Remove it from "
            "settings, or use another model."
        )

    def _tool(self, tool: ToolSpec) -> ToolSpec:
        known = self._tools.get(id(tool.parameters))
        if known is None or known[0] != tool:
            if len(self._tools) >= _MOST_REMEMBERED:
                self._tools.clear()
            fitted = fit_tool(tool, self.profile.parameters_lack)
            if self.profile.needs_descriptions and not fitted.description.strip():
                fitted = replace(fitted, description=tool.name)
            known = tool, fitted
            self._tools[id(tool.parameters)] = known
        return known[1]

    def learn(self, failure: ModelError, said: str, sent: Fitted) -> ModelError:
        """Return a `RefittedError` if what the server `said` shows how to mend the request.

        Otherwise return `failure`, or an error that names the setting which the server refused.
        """
        if type(failure) not in (ModelError, UnavailableError):
            return failure
        marks = (signatures.mark(message, self._origin) for message in reversed(sent.messages))
        if re.search(_STALE_REASONING, said, re.IGNORECASE) and (
            last := next(filter(None, marks), "")
        ):
            self._refused.append(last)
        elif changes := _amendment(said.lower(), sent):
            self.amend(**changes)
        elif failure.status in (400, 422) and (setting := _refused_setting(said.lower(), sent)):
            details = str(failure).partition("Details:")[2]
            return ModelError(f"{self._refusal(setting)} Details:{details}", status=failure.status)
        else:
            return failure
        return RefittedError(str(failure), status=failure.status, usage=failure.usage)

    def amend(self, **changes: Any) -> None:
        """Change the profile for all later requests."""
        self.profile = replace(self.profile, **changes)


def _ask_for_output(request: Request, profile: Profile, settings: dict[str, Any]) -> str | None:
    """Add a response format to `settings` if one can serve. Returns what the prompt must say."""
    schema = request.output_schema
    assert schema is not None
    if "response_format" not in request.settings and (
        profile.output_beside_tools or not request.tools
    ):
        if profile.output == "json_object":
            settings["response_format"] = {"type": "json_object"}
        elif profile.output == "json_schema" and not (
            profile.output_lacks and profile.output_lacks & features(schema)
        ):
            named: dict[str, Any] = {"name": "output", "schema": schema}
            if profile.strict_output and (strict := as_strict(schema)):
                named |= {"schema": strict, "strict": True}
            settings["response_format"] = {"type": "json_schema", "json_schema": named}
            if profile.shows_schema:
                return None
    return f"Give your answer as JSON alone, in this schema: {json.dumps(schema)}"


def _amendment(said: str, sent: Fitted) -> dict[str, Any]:
    """Return the changes to the profile that a refusal calls for, if they would change anything."""
    profile = sent.profile
    found = [changes for pattern, changes in _RULES.items() if re.search(pattern, said)]
    format = sent.settings.get("response_format")
    schema = format.get("json_schema") if isinstance(format, Mapping) else None
    if schema and schema.get("strict") and re.search(_NOT_STRICT, said):
        found.append({"strict_output": False})
    if re.search(_REFUSED, said):
        if "stream_options" in sent.settings and _names(said, "stream_options"):
            found.append({"refused_settings": profile.refused_settings | {"stream_options"}})
        if format and re.search(r"response.format|json.(schema|mode)", said):
            found.append({"output": "json_object" if schema else "prompt"})
        if re.search(r"messages.{0,120}(reasoning|thinking_blocks)", said):
            found.append({"reasoning_fields": (), "needs_reasoning": False})
    if re.search(_NO_PICTURES, said) and any(message.images for message in sent.messages):
        found.append({"pictures": False})
    if re.search(_NO_FILES, said) and any(message.files for message in sent.messages):
        found.append({"documents": NO_DOCUMENTS})
    for changes in found:
        if any(getattr(profile, name) != value for name, value in changes.items()):
            return changes
    return {}


def _refused_setting(said: str, sent: Fitted) -> str | None:
    if not re.search(_REFUSED, said):
        return None
    return next((setting for setting in sent.settings if _names(said, setting)), None)


def _names(said: str, setting: str) -> bool:
    pattern = re.escape(setting.lower()).replace("_", "_?")  # xAI writes presencePenalty
    return re.search(rf"\b{pattern}\b", said) is not None
