"""XLA:CPU's memory-saving scheduler, and what it holds."""

from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr

from jaxfuse import compat
from jaxfuse.graph.dependencies import Graph
from jaxfuse.graph.inlining import map_bodies
from jaxfuse.graph.liveness import Timeline

FRUGAL_SCHEDULER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def frugal_peak(graph: Graph) -> int:
    """The estimated temporaries under that scheduler, at its worst."""
    return Timeline(Graph(_scheduled(graph))).peak


def _scheduled(graph: Graph) -> ClosedJaxpr:
    jaxpr = reordered(graph, _depth_first_order(graph))
    return map_bodies(jaxpr, lambda body, _: _scheduled(Graph(body)))


def reordered(graph: Graph, order: Iterable[int]) -> ClosedJaxpr:
    return compat.rebuild(graph.jaxpr, [graph.eqns[index] for index in order])


def _depth_first_order(graph: Graph) -> list[int]:
    """What that scheduler does at worst: it finishes one output at a time, the deepest first.

    Then each gradient dies with its update, but every residual lives until its gradient's turn.
    """
    depth: list[int] = []
    for before in graph.predecessors:
        depth.append(1 + max((depth[index] for index in before), default=0))
    # Each equation belongs to the first output that needs it.
    roots = sorted(graph.producers(graph.outvars), key=lambda index: -depth[index])
    turn = [len(roots)] * len(graph.eqns)
    for place, root in reversed(list(enumerate(roots))):
        turn[root] = place
    for index in reversed(range(len(graph.eqns))):
        turn[index] = min([turn[index], *(turn[later] for later in graph.successors[index])])
    return sorted(range(len(graph.eqns)), key=turn.__getitem__)
