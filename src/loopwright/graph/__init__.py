"""Graphs: loops with named values, several ways back, or short cuts."""

from .decorators import node, route
from .errors import GraphConfigError, GraphError, GraphInputError, InfiniteLoopError
from .graph import Graph
from .nodes import END, Node

__all__ = [
    "END",
    "Graph",
    "GraphConfigError",
    "GraphError",
    "GraphInputError",
    "InfiniteLoopError",
    "Node",
    "node",
    "route",
]
