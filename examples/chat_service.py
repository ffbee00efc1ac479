"""A chat service with a memory per user, server-sent events and a stop button.

    pip install fastapi uvicorn
    python chat_service.py                                # then open http://127.0.0.1:8000
    python chat_service.py --model openai/gpt-4o-mini

With no model, a stand-in repeats what you have said, slowly enough to be stopped.
"""

import argparse
import json
import logging
import secrets
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Annotated

import anyio
import uvicorn
from fastapi import Body, Cookie, Depends, FastAPI, HTTPException
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, StreamingResponse

from loopwright import (
    Budget,
    ConfigError,
    LLMAgent,
    LoopwrightError,
    Memory,
    Message,
    Retrying,
    Run,
    TextDelta,
)
from loopwright.models import LiteLLMModel, ModelBase, Reply, Request

PAGE = r"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Chat</title>
<style>
  :root { color-scheme: light dark; font: 16px/1.5 system-ui }
  body { max-width: 40rem; margin: 2rem auto; padding: 0 1rem }
  p { white-space: pre-wrap; overflow-wrap: anywhere }
  .user { font-weight: 600 } .note { font-style: italic; opacity: .7 }
  form { display: flex; gap: .5rem } input { flex: 1; min-width: 0 } input, button { font: inherit }
</style>
<div id="log" role="log"></div>
<form>
  <input aria-label="Message" required maxlength="20000" autofocus autocomplete="off">
  <button>Send</button> <button type="button" disabled>Stop</button>
</form>
<script>
const form = document.querySelector("form"), [input, send, halt] = form.elements;
function say(className, textContent) {  // never innerHTML: a reply may hold markup
  const line = Object.assign(document.createElement("p"), {className, textContent});
  return document.getElementById("log").appendChild(line);
}
halt.onclick = () => fetch("/stop", {method: "POST"});
form.onsubmit = async submission => {
  submission.preventDefault();
  const text = input.value;
  say("user", text);
  const reply = say("reply", "");
  form.reset();
  send.disabled = true;
  try {
    const headers = {"content-type": "application/json"};
    const response = await fetch("/chat", {method: "POST", headers, body: JSON.stringify({text})});
    if (response.status == 422) throw new Error("Write a message first.");
    if (!response.ok) throw new Error((await response.json()).detail);
    halt.disabled = false;
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
      const frames = (rest + chunk.value).split("\n\n");
      rest = frames.pop();
      for (const event of frames.map(frame => JSON.parse(frame.slice("data: ".length)))) {
        if (event.type == "text") reply.append(event.text);
        if (event.type == "retry") reply.replaceChildren();
        if (event.type == "error") say("note", event.text);
        if (event.type == "end" && event.stopped) say("note", "Stopped.");
      }
      form.scrollIntoView();
    }
  } catch (error) {
    say("note", error.message);
    input.value ||= text;
  }
  send.disabled = false;
  halt.disabled = true;
  input.focus();
};
</script></html>"""


@dataclass
class User:
    memory: Memory = field(default_factory=Memory)  # store.memory(id) would outlive the process
    runs: set[Run] = field(default_factory=set)


class EventResponse(StreamingResponse):
    """Closes its generator as soon as the client leaves, which ends the run inside it."""

    media_type = "text/event-stream"

    async def __call__(self, scope, receive, send) -> None:
        async with aclosing(self.body_iterator):
            await super().__call__(scope, receive, send)


def frame(kind: str, **fields: object) -> str:
    return f"data: {json.dumps({'type': kind, **fields})}\n\n"


async def answer(agent: LLMAgent, user: User, text: str) -> AsyncGenerator[str]:
    """Stream one reply. Events hold prompts and errors too, so only chosen fields go out."""
    async with agent.stream(text, memory=user.memory, budget=Budget(seconds=300)) as run:
        user.runs.add(run)
        try:
            async for event in run:
                match event:
                    case TextDelta(text=piece):
                        yield frame("text", text=piece)
                    case Retrying():
                        yield frame("retry")
            result = await run.result()
            yield frame("end", stopped=not result.completed, tokens=result.usage.total_tokens)
        except LoopwrightError as error:
            logging.getLogger("chat").error("A reply failed: %r", error)
            yield frame("error", text="The model could not answer. Try again.")
        finally:
            user.runs.discard(run)


def create_app(model, max_users: int = 10_000) -> FastAPI:
    # One agent serves everybody. What it remembers is in the Memory that each call brings.
    agent = LLMAgent(name="assistant", model=model, system_prompt="Be helpful and brief.")
    users: OrderedDict[str, User] = OrderedDict()
    app = FastAPI(openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    async def current_user(session: Annotated[str, Cookie()] = "") -> User:
        """Knows a browser by its cookie. Your own sign-in goes here."""
        if session not in users:
            raise HTTPException(401, "This session has ended. Reload the page.")
        users.move_to_end(session)
        return users[session]

    @app.get("/")
    async def page(session: Annotated[str, Cookie()] = "") -> HTMLResponse:
        response = HTMLResponse(PAGE)
        if session not in users:
            session = secrets.token_urlsafe()
            users[session] = User()
            if len(users) > max_users:
                users.popitem(last=False)
            response.set_cookie("session", session, httponly=True, samesite="strict")
        return response

    @app.post("/chat")
    async def chat(
        user: Annotated[User, Depends(current_user)],
        text: Annotated[str, Body(embed=True, pattern=r"\S", max_length=20_000)],
    ) -> EventResponse:
        return EventResponse(answer(agent, user, text), headers={"cache-control": "no-store"})

    @app.post("/stop", status_code=204)
    async def stop(user: Annotated[User, Depends(current_user)]) -> None:
        for run in user.runs:
            run.abort()

    return app


class Parrot(ModelBase):
    """The stand-in for a model."""

    async def complete(self, request: Request) -> Reply:
        said = " | ".join(message.text for message in request.messages if message.role == "user")
        text = f"I am no model, but I remember. So far you have said: {said}"
        for index, word in enumerate(text.split(" ") if request.on_text else ()):
            await request.on_text(f" {word}" if index else word)
            await anyio.sleep(0.1)
        return Reply(Message("assistant", text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a litellm name, such as openai/gpt-4o-mini")
    parser.add_argument("--api-base", help="the URL of your own server for that model")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    args = parser.parse_args()
    if args.api_base and not args.model:
        parser.error("--api-base needs --model")
    try:
        model = LiteLLMModel(args.model, api_base=args.api_base) if args.model else Parrot("parrot")
    except ConfigError as error:
        parser.error(str(error))
    uvicorn.run(create_app(model), host="127.0.0.1", port=args.port)


if __name__ == "__main__":
    main()
