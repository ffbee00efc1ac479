"""A chat with effects, and a server for it that starts again whenever it is killed.

    python served_chat.py cancel|continue

It works in the current folder, and prints its port and then the process id of each server.
"""

import asyncio
import json
import os
import socket
import sys
from pathlib import Path

from loopwright import LLMAgent, Message, ask_first, tool
from loopwright.testing import ScriptedModel, tool_call


def note(line):
    with open("ledger", "a") as ledger:
        print(line, file=ledger)


@tool(at_most_once=True)
async def pay(order: str) -> str:
    note(f"pay {order}")
    await asyncio.sleep(0.03)
    return f"paid {order}"


async def refund(order: str) -> str:
    note(f"refund {order}")
    await asyncio.sleep(0.03)
    return f"refunded {order}"


async def script(request):
    """Act on the last line of the user's message."""
    last = request.messages[-1]
    verb, _, order = last.text.splitlines()[-1].partition(" ")
    await asyncio.sleep(0.02)
    if last.role == "tool":
        return f"So: {last.text}"
    if verb in ("pay", "refund", "show"):
        return tool_call(verb, order=order)
    if verb == "recap":
        return json.dumps([each.text for each in request.messages])
    if verb == "slowly" and request.on_text:
        await request.on_text("Good ")
        while not Path(order).exists():
            await asyncio.sleep(0.02)
        await request.on_text("morning")
        return Message("assistant", "Good morning")
    return f"Heard {verb} {order}"


chat = LLMAgent(
    name="chat",
    model=ScriptedModel(script),
    tools=[pay, refund],
    permissions=[ask_first("refund")],
)


async def patiently(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "done"


def main(on_disconnect):
    import uvicorn

    from loopwright.core.agents import supervisor
    from loopwright.core.journal import writer
    from loopwright.serve import agui_app, exchange
    from loopwright.stores import SQLiteStore

    supervisor.POLL = writer.HEARTBEAT = exchange.LOOK = 0.05
    ideas = json.dumps({"suggestions": [{"title": "More", "message": "Tell me more"}]})

    async def serve():
        app = agui_app(
            chat,
            store=SQLiteStore("runs.db"),
            identify=lambda request: request.headers.get("x-user"),
            may_answer=lambda question: True,
            client_tools=["show"],
            on_disconnect=on_disconnect,
            suggestions=ScriptedModel(lambda request: ideas),
        )
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
        await server.serve([listener])

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while True:  # a fork spares each server the imports
        if (child := os.fork()) == 0:
            asyncio.run(serve())
            os._exit(0)
        print(child, flush=True)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main(sys.argv[1])
