"""Serving flows: to chat front ends over AG-UI, and to other agents over MCP.

Where to look:

    service.py               what all three servers share: users, options, refusals and supervising
    agui.py, inputs.py       the AG-UI application, and reading a request
    threads.py               what a request asks of its thread, which has a run for each message
    exchange.py, sse.py      starting, resuming or following that run, and the response's stream
    live.py, history.py      its events as AG-UI's, and the whole thread as AG-UI's messages
    responders.py            which parts of a flow the client may hear
    interrupts.py            a paused run's questions, and the client's answers
    suggestions.py           CopilotKit's suggestions, which run no flow
    mcp.py, forms.py         the MCP server, and a question as its form
    access.py                the token and the origins of a server that a command starts
    console/                 the operators' pages
"""

from loopwright import ConfigError

try:
    from .agui import ChatApp, agui_app
    from .console import console_app
    from .mcp import FlowServer, mcp_server
except ModuleNotFoundError as missing:
    raise ConfigError(
        f"Serving needs the package {missing.name}: pip install '/path/to/loopwright[serve]'."
    ) from missing

__all__ = ["ChatApp", "FlowServer", "agui_app", "console_app", "mcp_server"]
