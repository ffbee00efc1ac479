"""Who is measured, and on which workloads. An adapter imports its library only when it runs."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial

from ..work import FIRST_CALLS, Flow, Work
from . import bare, clients, graphs, ours, runtimes, streams

Adapter = Callable[[Work], AsyncIterator[Flow]]


@dataclass(frozen=True)
class Peer:
    package: str = ""  # the distribution whose version is reported
    adapters: dict[str, Adapter] = field(default_factory=dict)  # by workload
    imports: str = ""  # what a user needs to build and run a flow
    storage: str = ""  # journal_mode/synchronous; every peer waits for each write
    starts: bool = True  # its first call is measured too
    commit: str = ""  # for an earlier loopwright, which is taken from git

    def does(self, workload: str) -> bool:
        if workload == "import":
            return bool(self.imports)
        if workload in FIRST_CALLS:
            return self.starts and FIRST_CALLS[workload] in self.adapters
        return workload in self.adapters


def on(workloads: str, adapter: Adapter) -> dict[str, Adapter]:
    return dict.fromkeys(workloads.split(), adapter)


def graph_library(package: str, adapter: Adapter, imports: str, storage: str = "") -> Peer:
    """A library that has only graphs: its cycle is the same program as its graph."""
    workloads = "cycle graph concurrent" + (" durable" if storage else "")
    return Peer(package, on(workloads, adapter), imports, storage)


RELEASE = "loopwright-0.2"
_OURS = on("cycle graph concurrent durable", ours.loopwright) | {
    "watched": ours.watched,
    "replay": ours.replayed,
    "model": clients.loopwright,
    "model-anthropic": partial(clients.loopwright, name=f"anthropic/{clients.CLAUDE}"),
    "model-gemini": partial(clients.loopwright, name=f"gemini/{clients.GEMINI}"),
    "stream": streams.loopwright,
}
_OUR_IMPORTS = "from loopwright import CycleFlow, Graph, LLMAgent"

PEERS = {
    "bare-await": Peer("", on("cycle concurrent durable", bare.bare), "import asyncio", "WAL/FULL"),
    "bare-normal": Peer(
        "", on("durable", partial(bare.bare, synchronous="NORMAL")), storage="WAL/NORMAL"
    ),
    "bare-anyio": Peer(
        "anyio", on("cycle concurrent", bare.bare_checkpoint), "import asyncio, anyio.lowlevel"
    ),
    "bare-pydantic": Peer(
        "pydantic", imports="import asyncio, anyio; from pydantic import BaseModel"
    ),
    "bare-openai": Peer("openai", {"model": clients.openai_sdk, "stream": streams.openai_sdk}),
    "bare-openai-post": Peer(
        "openai", on("model", partial(clients.openai_sdk, raw=True)), starts=False
    ),
    "bare-litellm": Peer(
        "litellm",
        {
            "model": clients.litellm_sdk,
            "model-anthropic": partial(clients.litellm_sdk, name=f"anthropic/{clients.CLAUDE}"),
            "model-gemini": partial(clients.litellm_sdk, name=f"gemini/{clients.GEMINI}"),
        },
    ),
    "loopwright": Peer("loopwright", _OURS, _OUR_IMPORTS, "WAL/FULL"),
    RELEASE: Peer("", on("cycle", ours.loopwright), commit="3f5cd3d"),
    "loopwright-litellm": Peer(
        "loopwright", on("model", partial(clients.loopwright, litellm=True))
    ),
    "loopwright-sync": Peer("loopwright", on("model", clients.loopwright_sync), starts=False),
    "pocketflow": graph_library("pocketflow", graphs.pocketflow, "import pocketflow"),
    "alpineagents": Peer(
        "alpineagents",
        on("cycle concurrent durable", runtimes.alpineagents),
        "import alpineagents",
        "JSONL and fsync",
    ),
    "burr": graph_library("apache-burr", graphs.burr, "import burr.core", "DELETE/FULL"),
    "pydantic-graph": graph_library(
        "pydantic-graph", graphs.pydantic_graph, "import pydantic_graph"
    ),
    "llama-index": graph_library(
        "llama-index-workflows", graphs.llama_index, "from workflows import Workflow, step"
    ),
    "langgraph": graph_library("langgraph", graphs.langgraph, "import langgraph.graph", "WAL/FULL"),
    "langgraph-delta": Peer(
        "langgraph", on("durable", partial(graphs.langgraph, delta=True)), storage="WAL/FULL"
    ),
    "google-adk": Peer(
        "google-adk",
        on("cycle graph concurrent durable", runtimes.google_adk),
        "from google.adk import Runner; from google.adk.agents import LoopAgent",
        "DELETE/FULL",
    ),
    "dbos": Peer("dbos", on("durable", runtimes.dbos), "from dbos import DBOS", "DELETE/FULL"),
    "pydantic-ai": Peer(
        "pydantic-ai-slim",
        {
            "model": clients.pydantic_ai,
            "model-anthropic": clients.pydantic_ai_anthropic,
            "model-gemini": clients.pydantic_ai_gemini,
            "stream": streams.pydantic_ai,
        },
        "from pydantic_ai import Agent",
    ),
    "openai-agents": Peer(
        "openai-agents",
        {"model": clients.openai_agents, "stream": streams.openai_agents},
        "from agents import Agent, Runner",
    ),
}
