"""What every pass needs to read a jaxpr and to change it."""

from jaxfuse.graph.bodies import Scope, bodies, descend, holds, walk, with_nested
from jaxfuse.graph.costs import flops, is_array, is_inexact, nbytes, size, total_flops
from jaxfuse.graph.dependencies import Graph, connected_groups, variables
from jaxfuse.graph.inlining import inline_calls
from jaxfuse.graph.liveness import Timeline
from jaxfuse.graph.propagation import propagate
from jaxfuse.graph.source import user_line
from jaxfuse.graph.splicing import Edit, as_function, with_derivative_of

__all__ = [
    "Edit",
    "Graph",
    "Scope",
    "Timeline",
    "as_function",
    "bodies",
    "connected_groups",
    "descend",
    "flops",
    "holds",
    "inline_calls",
    "is_array",
    "is_inexact",
    "nbytes",
    "propagate",
    "size",
    "total_flops",
    "user_line",
    "variables",
    "walk",
    "with_derivative_of",
    "with_nested",
]
