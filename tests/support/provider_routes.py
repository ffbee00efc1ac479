"""Every provider, through each adapter that reaches it, pointed at the fake provider."""

import os
import socket
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import urlsplit

import pytest

from loopwright.models import LiteLLMModel, OpenAIModel
from loopwright.models.named import model_named
from tests.support.provider import KEY, Provider


@dataclass(frozen=True)
class Route:
    """A model `name` of `vendor`. A `direct` route is `OpenAIModel`'s, and the rest litellm's."""

    vendor: str
    name: str
    direct: bool = False
    path: str = "/v1"
    settings: dict = field(default_factory=dict)
    reasons: bool = True  # its replies show their reasoning

    def __str__(self):
        return f"{self.vendor}:{self.name}" if self.direct else self.name

    def model(self, fake, **options):
        url = fake.url.removesuffix("/v1") + self.path
        options = {"api_key": KEY, "attempts": 1} | options
        options["settings"] = self.settings | options.get("settings", {})
        if self.direct:
            return OpenAIModel(self.name, base_url=url, provider=self.vendor, **options)
        return LiteLLMModel(self.name, api_base=url, **options)


ROUTES = (
    Route("openai", "gpt-4o", direct=True, reasons=False),
    Route("openai", "gpt-5.6", direct=True),  # Responses, once it has tools
    Route("openai", "openai/gpt-4o", reasons=False),
    Route("openai", "openai/responses/gpt-5.6"),
    Route("azure", "gpt-4o", direct=True, path="/openai/v1", reasons=False),
    Route("azure", "azure/gpt-4o", path="", settings={"api_version": "2024-10-21"}, reasons=False),
    Route("anthropic", "anthropic/claude-sonnet-5-5", path=""),
    Route("anthropic", "claude-sonnet-5-5", direct=True, reasons=False),
    Route(
        "bedrock",
        "bedrock/us.anthropic.claude-sonnet-5-5",
        path="",
        settings={"aws_region_name": "us-east-1"},
    ),
    Route("gemini", "gemini/gemini-3.8-flash", path="/v1beta"),
    Route("gemini", "gemini-3.8-flash", direct=True, path="/v1beta/openai", reasons=False),
    Route("mistral", "mistral/magistral-medium-latest"),
    Route("mistral", "magistral-medium-latest", direct=True),
    Route("groq", "groq/openai/gpt-oss-120b"),
    Route("groq", "openai/gpt-oss-120b", direct=True),
    Route("cerebras", "cerebras/gpt-oss-120b"),
    Route("cerebras", "gpt-oss-120b", direct=True),
    Route("xai", "xai/grok-4.7"),
    Route("xai", "grok-4.7", direct=True),
    Route("deepseek", "deepseek/deepseek-v4-pro"),
    Route("deepseek", "deepseek-v4-pro", direct=True),
    Route("openrouter", "openrouter/anthropic/claude-fable-5.2"),
    Route("openrouter", "anthropic/claude-fable-5.2", direct=True),
    Route("ollama", "ollama_chat/qwen3", path=""),
    Route("ollama", "qwen3", direct=True),
    Route("vllm", "hosted_vllm/house-model"),
    Route("vllm", "house-model", direct=True),
    Route("llamacpp", "openai/local-model"),
    Route("llamacpp", "local-model", direct=True),
)


_environment = pytest.MonkeyPatch()  # what named routes have set, until the test ends


@dataclass(frozen=True)
class NamedRoute:
    """A model that is named by text, and so finds its server and key in the environment."""

    vendor: str
    name: str
    path: str = "/v1"
    reasons: bool = True
    url_variable: str | None = None
    key_variable: str | None = None

    def __str__(self):
        return f"by-name:{self.name}"

    def point_at(self, fake):
        """Set the variables, and return the name."""
        prefix = self.name.partition("/")[0].upper()
        url = fake.url.removesuffix("/v1") + self.path
        _environment.setenv(self.url_variable or f"{prefix}_API_BASE", url)
        _environment.setenv(self.key_variable or f"{prefix}_API_KEY", KEY)
        _environment.setenv("AWS_REGION_NAME", "us-east-1")
        return self.name

    def model(self, fake, context_window=None):
        model = model_named(self.point_at(fake))
        model.attempts = 1
        model.context_window = context_window
        return model


_OPENAI = {"url_variable": "OPENAI_BASE_URL", "key_variable": "OPENAI_API_KEY"}
NAMED_FOR_OURS = (
    NamedRoute("openai", "openai/gpt-4o", reasons=False, **_OPENAI),
    NamedRoute("openai", "gpt-4.1", reasons=False, **_OPENAI),
    NamedRoute("openai", "openai/responses/gpt-5.6", **_OPENAI),
    NamedRoute("llamacpp", "openai/local-model", **_OPENAI),
    NamedRoute("azure", "azure/gpt-4o", path="", reasons=False),
    NamedRoute("mistral", "mistral/magistral-medium-latest", url_variable="MISTRAL_AZURE_API_BASE"),
    NamedRoute("groq", "groq/openai/gpt-oss-120b"),
    NamedRoute("cerebras", "cerebras/gpt-oss-120b"),
    NamedRoute("xai", "xai/grok-4.7"),
    NamedRoute("deepseek", "deepseek/deepseek-v4-pro"),
    NamedRoute("openrouter", "openrouter/anthropic/claude-fable-5.2"),
    NamedRoute("vllm", "hosted_vllm/house-model"),
    NamedRoute("llamacpp", "llamafile/local-model"),
    # These have no rules of their own that we know of.
    NamedRoute(None, "deepinfra/openai/gpt-oss-120b"),
    NamedRoute(None, "litellm_proxy/house-model"),
    NamedRoute(None, "lm_studio/local-model"),
    NamedRoute(None, "nebius/openai/gpt-oss-120b"),
    NamedRoute(None, "novita/openai/gpt-oss-120b"),
    NamedRoute(None, "nvidia_nim/openai/gpt-oss-120b"),
    NamedRoute(None, "sambanova/gpt-oss-120b"),
    NamedRoute(None, "together_ai/openai/gpt-oss-120b"),
)
NAMED_FOR_LITELLM = (
    NamedRoute("anthropic", "anthropic/claude-sonnet-5-5", path=""),
    NamedRoute("gemini", "gemini/gemini-3.8-flash", path="/v1beta"),
    NamedRoute(
        "bedrock",
        "bedrock/us.anthropic.claude-sonnet-5-5",
        path="",
        url_variable="AWS_BEDROCK_RUNTIME_ENDPOINT",
        key_variable="AWS_BEARER_TOKEN_BEDROCK",
    ),
    NamedRoute("ollama", "ollama_chat/qwen3", path="", url_variable="OLLAMA_API_BASE"),
)


def route(name):
    return next(each for each in ROUTES if str(each) == name)


_AMBIENT = ("AWS_", "GOOGLE_", "AZURE_", "OPENAI_", "ANTHROPIC_")


class _Fence:
    """Stops a connection to anything but our own servers before it leaves the process.

    SDKs look for credentials at metadata addresses, and litellm for Ollama at its usual port. It
    may do that after a reply, and so after the test: that port stays closed for good.
    """

    def __init__(self):
        self.ours = set()
        self.strays = None  # a list while the fence is up
        connect, resolve = socket.socket.connect, socket.getaddrinfo

        def fenced_connect(sock, address):
            if isinstance(address, tuple):
                self.check(*address[:2])
            return connect(sock, address)

        def fenced_resolve(host, port, *args, **kwargs):
            if port or host != "127.0.0.1":  # binding a server asks for no port
                self.check(host, port)
            return resolve(host, port, *args, **kwargs)

        socket.socket.connect, socket.getaddrinfo = fenced_connect, fenced_resolve

    def check(self, host, port):
        address = f"{host.decode() if isinstance(host, bytes) else host}:{port}"
        if (strays := self.strays) is not None and address not in self.ours:
            strays.append(address)
        elif str(port) != "11434":
            return
        raise OSError("these tests contact only their own servers")


@cache
def _fence():
    return _Fence()


@contextmanager
def vendors():
    """Yield `serve(vendor, script)`, which returns a fake provider, and `check()` to end a test.

    A provider is used again by later tests, since a new address costs an SDK a new client.
    """
    fence, idle, busy = _fence(), defaultdict(list), []

    def serve(vendor, script=()):
        fake = idle[vendor].pop() if idle[vendor] else stack.enter_context(Provider(vendor=vendor))
        fence.ours.add(urlsplit(fake.url).netloc)
        fake.reset(script)
        busy.append(fake)
        return fake

    def check():
        """Fail if a request was refused, or anything else was contacted."""
        problems = fence.strays + [problem for fake in busy for problem in fake.rejected]
        fence.strays.clear()
        _environment.undo()
        while busy:
            idle[busy[-1].vendor].append(busy.pop())
        assert not problems, problems

    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith(_AMBIENT) or "_API_" in name:
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
            patch.setenv(name, os.devnull)
        fence.strays = []
        try:
            yield serve, check
        finally:
            fence.strays = None
