"""Serving flows: to chat front ends over AG-UI, and to other agents over MCP."""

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
