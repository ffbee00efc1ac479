"""A fake provider on loopback, in six wire formats, for the real SDKs to talk to.

    with Provider([Fault(429, retry_after=0.1), Say(calls=[("add", {"a": 1})]), "Done"]) as fake:
        agent = LLMAgent(model=fake.model("anthropic"))      # any of ADAPTERS
        ...
        fake.requests       # the JSON bodies that it received (none with keep=False)
        fake.headers, fake.paths
        fake.rejected       # why it refused conversations that a real provider would refuse
        fake.count, fake.input_tokens, fake.output_tokens, fake.cached_tokens
        fake.in_flight, fake.peak, fake.connections (open now), fake.accepted, fake.hung_up
        await fake.until(lambda: fake.hung_up == 1)

The script is a list of texts, `Say` and `Fault` values, or a function from the request's body to
one of those. It runs in the provider's own thread. A request's path chooses the format, and
`Provider(vendor="mistral")` adds that vendor's dialect. For a provider in another process:
`python -m tests.support.provider [--delay SECONDS] [--text TEXT]` prints its URL.
"""

import argparse
import asyncio
import json
import re
import threading
from dataclasses import dataclass, field
from itertools import count, pairwise
from random import Random
from urllib.parse import unquote

import anyio

from tests.support import (
    provider_anthropic,
    provider_bedrock,
    provider_gemini,
    provider_ollama,
    provider_openai,
    provider_responses,
)
from tests.support.provider_rules import Asked, Refused

ADAPTERS = ("openai", "litellm-openai", "anthropic")  # OpenAIModel, then litellm in two shapes
KEY = "test-key-4f9a1c77e2b0"

_VENDORS_IDS = count(1)  # two real providers never make the same id
_FORMATS = {  # by a part of the path; anything else is chat completions
    "/messages": provider_anthropic,
    "/responses": provider_responses,
    "enerateContent": provider_gemini,
    "/converse": provider_bedrock,
    "/api/chat": provider_ollama,
}


@dataclass
class Say:
    """A reply. `calls` are `(name, arguments)` pairs; arguments given as text are sent raw."""

    text: str = ""
    calls: list = field(default_factory=list)
    thinking: str | None = None  # signed, and required back with the turn's tool results
    finish: str = "stop"  # or "length", "filtered", "refusal"
    usage: tuple | None = (10, 5)  # input, output[, cached[, written]]; None sends no figures
    usage_with_choice: bool = False  # OpenAI streams: the chunk with the usage has a choice too
    delay: float = 0  # before the reply
    pace: float = 0  # between the pieces of a stream
    # A broken reply: after this many pieces (words, or halves of a call's arguments)...
    after: int | None = None
    # ...it goes on with "hang" (until release()), "drop", "end" (cleanly), "done" or "error".
    then: str = "hang"
    reasoning_tokens: int = 0  # a part of the output
    tier: str | None = None  # the service tier that served it
    billing: dict = field(default_factory=dict)  # more fields for the usage, such as a cost
    cuts: Random | None = None  # cuts a stream's texts, and then its bytes, at random points

    @property
    def tokens(self):
        """Input, output, cached and written tokens."""
        return (*(self.usage or ()), 0, 0, 0, 0)[:4]

    def words(self, text):
        """Return the pieces in which the reply's text streams."""
        return self.cut(text) if self.cuts and text else re.findall(r"\s*\S+|\s+", text)

    def parts(self, text):
        """Return the pieces in which reasoning or arguments stream."""
        return self.cut(text) if self.cuts else [text[: len(text) // 2], text[len(text) // 2 :]]

    def cut(self, whole):
        """Return text or bytes in random pieces, or else in one."""
        if not self.cuts or len(whole) < 2:
            return [whole]
        points = self.cuts.sample(range(1, len(whole)), self.cuts.randrange(min(len(whole), 12)))
        return [whole[start:end] for start, end in pairwise([0, *sorted(points), len(whole)])]


@dataclass
class Fault:
    """An HTTP error, or with `raw` any body at all."""

    status: int
    message: str = "Something went wrong."
    code: str | None = None
    retry_after: float | str | None = None
    raw: str | bytes | None = None
    headers: dict = field(default_factory=dict)


HANG = Say("too late", after=0)
QUOTA = Fault(429, "You exceeded your current quota, please check your plan.", "insufficient_quota")
OVERFLOW = Fault(
    400,
    "prompt is too long: this model's maximum context length is 8192 tokens",
    "context_length_exceeded",
)


class Provider:
    def __init__(self, script=lambda body: "Hello there.", *, keep=True, vendor=None):
        self.reset(script)
        self.keep, self.vendor = keep, vendor
        self.in_flight = self.peak = self.hung_up = self.accepted = 0
        self._open = set()
        self._ids = _VENDORS_IDS if vendor else count(1)
        self._thoughts = {}  # by the id of the tool call that they came with

    def reset(self, script):
        """Forget the requests so far, and follow a new script."""
        self.script = script if callable(script) else list(script)
        self.requests, self.headers, self.paths, self.rejected = [], [], [], []
        self.count = self.input_tokens = self.output_tokens = self.cached_tokens = 0

    @property
    def connections(self):
        return len(self._open)

    def model(self, adapter="openai", name=None, **options):
        """A real adapter that talks to this provider, and hardly waits between attempts."""
        from loopwright.models import LiteLLMModel, OpenAIModel

        options.setdefault("api_key", KEY)
        if adapter == "openai":
            model = OpenAIModel(name or "gpt-4o", base_url=self.url, **options)
        elif adapter == "litellm-openai":
            model = LiteLLMModel(name or "openai/gpt-4o", api_base=self.url, **options)
        else:
            assert adapter == "anthropic", f"adapter is one of {ADAPTERS}"
            name = name or "anthropic/claude-sonnet-4-5"
            model = LiteLLMModel(name, api_base=self.url.removesuffix("/v1"), **options)
        model._first_wait = 0.001
        return model

    async def until(self, condition, timeout=60):
        """Wait for something to become true of the provider, which lives in another thread."""
        with anyio.fail_after(timeout):
            while not condition():
                await anyio.sleep(0.002)

    def release(self):
        """Let every reply that hangs, now or later, go on."""
        self._loop.call_soon_threadsafe(self._released.set)

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(ready)), name="fake-provider", daemon=True
        )
        self._thread.start()
        assert ready.wait(30), "the fake provider did not start"
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, ready):
        self._loop = asyncio.get_running_loop()
        self._stop, self._released = asyncio.Event(), asyncio.Event()
        server = await self._loop.create_server(
            lambda: _Connection(self), "127.0.0.1", 0, backlog=4096
        )
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        ready.set()
        await self._stop.wait()
        server.close()
        await asyncio.sleep(0.001)  # for connections that were just being accepted
        while self._open:
            for connection in list(self._open):
                connection.transport.abort()
            await asyncio.sleep(0)

    def _decide(self, shape, headers, asked):
        body = asked.body
        self.count += 1
        if self.keep:
            self.requests.append(body)
            self.headers.append(headers)
        try:
            shape.check(asked)
        except (Refused, LookupError, TypeError) as problem:  # the last two: a malformed request
            self.rejected.append(str(problem) if type(problem) is Refused else repr(problem))
            return Fault(400, self.rejected[-1])
        try:
            step = self.script(body) if callable(self.script) else self.script.pop(0)
        except Exception as error:
            return Fault(400, f"The fake provider's script ran out or failed: {error!r}")
        return Say(step) if isinstance(step, str) else step

    async def _answer(self, out, path, headers, body):
        if path.endswith("/api/show"):
            return out.whole(200, json.dumps(provider_ollama.SHOW))
        shape = next((each for part, each in _FORMATS.items() if part in path), provider_openai)
        model = body.get("model") or re.search(r"/models?/([^/:]+)", unquote(path))[1]
        stream = body.get("stream", shape is provider_ollama or "stream" in path)
        asked = Asked(body, model, bool(stream), self.vendor, self._thoughts)
        if self.keep:
            self.paths.append(path)
        step = self._decide(shape, headers, asked)
        if isinstance(step, Fault):
            extra = "" if step.retry_after is None else f"retry-after: {step.retry_after}\r\n"
            extra += "".join(f"{name}: {value}\r\n" for name, value in step.headers.items())
            text = json.dumps(shape.error(step)) if step.raw is None else step.raw
            return out.whole(step.status, text, extra)
        calls = [
            (shape.new_id(asked, next(self._ids)), name, _as_json(args))
            for name, args in step.calls
        ]
        if step.thinking and calls:
            self._thoughts[calls[0][0]] = step.thinking
        if step.delay:
            await asyncio.sleep(step.delay)
        # Gemini names the tier in a header too: see litellm, vertex_and_google_ai_studio_gemini.py.
        is_tiered = shape is provider_gemini and step.tier
        extra = f"x-gemini-service-tier: {step.tier}\r\n" if is_tiered else ""
        if not asked.stream:
            if step.after is not None and not await self._interrupt(out, step, None):
                return None
            self._bill(step)
            return out.whole(200, json.dumps(shape.reply(asked, step, calls)), extra)
        out.begin(shape.STREAM_TYPE, extra)
        pieces, after = 0, step.after
        for is_piece, event in shape.events(asked, step, calls):
            if pieces == after and (is_piece or pieces):
                after = None
                if not await self._interrupt(out, step, shape):
                    return None
            if is_piece and step.pace:
                await asyncio.sleep(step.pace)
            pieces += is_piece
            for part in step.cut(_as_bytes(event)):
                out.chunk(part)
        self._bill(step)
        return out.chunk(b"")

    async def _interrupt(self, out, step, stream_shape):
        """Break a reply in the way that its step asks for, and say whether it goes on."""
        if step.then == "hang":
            await self._released.wait()
            return True
        if step.then == "drop" or stream_shape is None:
            out.transport.close()
            return False
        if last := {"done": stream_shape.DONE, "error": stream_shape.ERROR}.get(step.then):
            out.chunk(_as_bytes(last))
        out.chunk(b"")
        return False

    def _bill(self, step):
        tokens = step.tokens
        self.input_tokens += tokens[0]
        self.output_tokens += tokens[1]
        self.cached_tokens += tokens[2]


def _as_json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _as_bytes(event):
    # A lone surrogate becomes its JSON escape.
    return event if isinstance(event, bytes) else event.encode(errors="backslashreplace")


class _Connection(asyncio.Protocol):
    """Just enough HTTP/1.1, with keep-alive, to notice at once when a client hangs up."""

    def __init__(self, provider):
        self.provider, self.buffer, self.task = provider, bytearray(), None

    def connection_made(self, transport):
        self.transport = transport
        self.provider._open.add(self)
        self.provider.accepted += 1

    def connection_lost(self, error):
        self.provider._open.discard(self)
        if self.task and self.task.cancel():
            self.provider.hung_up += 1

    def data_received(self, data):
        self.buffer += data
        end = self.buffer.find(b"\r\n\r\n")
        if end < 0:
            return
        first, *lines = self.buffer[:end].decode("latin-1").split("\r\n")
        headers = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
        total = end + 4 + int(headers.get("content-length", 0))
        if len(self.buffer) < total:
            return
        body, self.buffer = self.buffer[end + 4 : total], self.buffer[total:]
        if not first.startswith("POST"):
            self.whole(404, "{}")
            return
        self.task = asyncio.ensure_future(self._handle(first.split()[1], headers, body))

    async def _handle(self, path, headers, body):
        provider = self.provider
        provider.in_flight += 1
        provider.peak = max(provider.peak, provider.in_flight)
        try:
            await provider._answer(self, path, headers, json.loads(body))
        except Exception:
            self.transport.abort()
            raise
        finally:
            provider.in_flight -= 1

    def whole(self, status, text, extra=""):
        body = text if isinstance(text, bytes) else text.encode()
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\n{extra}"
        self.transport.write(f"HTTP/1.1 {status} Status\r\n{head}\r\n".encode() + body)

    def begin(self, content_type, extra):
        head = f"content-type: {content_type}\r\ntransfer-encoding: chunked\r\n"
        self.transport.write(f"HTTP/1.1 200 OK\r\n{head}{extra}\r\n".encode())

    def chunk(self, data):
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve one reply to every request.")
    parser.add_argument("--delay", type=float, default=0)
    parser.add_argument("--text", default="Hello there.")
    options = parser.parse_args()
    with Provider(lambda body: Say(options.text, delay=options.delay), keep=False) as provider:
        print(provider.url, flush=True)
        threading.Event().wait()
