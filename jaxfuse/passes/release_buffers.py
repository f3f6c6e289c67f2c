"""`ReleaseBuffers`: work is ordered so that dead buffers go early."""

import dataclasses
from collections import Counter
from typing import Literal

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse.arguments import check_choice, format_bytes
from jaxfuse.context import Context
from jaxfuse.graph import (
    Edit,
    Graph,
    Scope,
    Timeline,
    descend,
    inline_calls,
    is_array,
    nbytes,
    primitives,
    variables,
)
from jaxfuse.graph.scheduling import FRUGAL_SCHEDULER, frugal_peak, reordered
from jaxfuse.graph.splicing import barrier

# The memory-saving scheduler overlaps less work, which only steps of large operations don't feel.
_LEAST_PEAK = 128 << 20
# It can also hold more than the usual one. So at its worst it must stay within these parts of the
# estimated peak and, to bound what a wrong estimate costs, of the arguments.
_OF_PEAK, _OF_ARGUMENTS = 0.6, 0.2
# A buffer is worth a barrier if it is at least this part of the largest.
_LARGE_FRACTION = 2


@dataclasses.dataclass(frozen=True)
class ReleaseBuffers:
    """Orders work so that dead buffers go early.

    Args:
        policy: `"profitable"` asks XLA:CPU for its memory-saving scheduler when the temporaries
            are large and mostly gradients. `"always"` asks for it regardless. On any platform it
            also finishes one branch of the program before the next, and holds XLA to that with
            barriers.
    """

    policy: Literal["profitable", "always"] = "profitable"

    def __post_init__(self) -> None:
        check_choice("policy", self.policy, "profitable", "always")

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        if reason := self._why_not_schedule(jaxpr, context):
            possible = context.platform == "cpu" and not context.nested
            context.declined(
                reason, hint='policy="always" asks for it anyway' if possible else None
            )
        else:
            context.compiler_options.update(FRUGAL_SCHEDULER)
            context.applied("XLA schedules for memory rather than for overlap")
        if self.policy == "profitable":
            return jaxpr

        def rewrite(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            graph = Graph(body)
            ordered = Graph(reordered(graph, frugal_order(graph)))
            if not (fences := plan_fences(ordered)):
                return body
            context.applied(f"{len(fences)} barriers end one branch before the next begins")
            return _with_fences(ordered, fences)

        return descend(jaxpr, rewrite)

    def _why_not_schedule(self, jaxpr: ClosedJaxpr, context: Context) -> str | None:
        if context.platform != "cpu":
            return "XLA already schedules for memory on this platform"
        if context.nested:
            return "the scheduler is the outermost jit's to choose"
        if self.policy == "always":
            return None
        graph = Graph(inline_calls(jaxpr))
        if (peak := Timeline(graph).peak) < _LEAST_PEAK:
            return f"the temporaries are under {format_bytes(_LEAST_PEAK)} (estimated)"
        worst = frugal_peak(graph)
        if worst > min(_OF_PEAK * peak, _OF_ARGUMENTS * sum(map(nbytes, graph.invars))):
            return "XLA's memory-saving scheduler might hold as much as its usual one (estimated)"
        return None


def frugal_order(graph: Graph) -> list[int]:
    """The given order, but an equation that frees as much as it takes runs as soon as it can."""
    waiting = [len(before) for before in graph.predecessors]
    unread = Counter(var for eqn in graph.eqns for var in variables(eqn.invars))
    order: dict[int, None] = {}

    def frees(index: int) -> bool:
        eqn = graph.eqns[index]
        dying = [var for var in variables(eqn.invars) if unread[var] == 1 and var in graph.producer]
        is_view = eqn.primitive.name in primitives.RESHAPES
        return is_view or sum(map(nbytes, dying)) >= sum(map(nbytes, eqn.outvars))

    for first in range(len(graph.eqns)):
        pending = [first]
        while pending:
            if (index := pending.pop()) in order:
                continue
            order[index] = None
            unread.subtract(variables(graph.eqns[index].invars))
            for later in graph.successors[index]:
                waiting[later] -= 1
            pending += [i for i in reversed(graph.successors[index]) if not waiting[i] and frees(i)]
    return list(order)


def plan_fences(graph: Graph) -> list[tuple[Var, int]]:
    """Each small result of a branch of large buffers, with the equation that starts the next one."""
    largest = max((nbytes(var) for var in graph.producer), default=0)
    is_large = lambda var: var in graph.producer and nbytes(var) * _LARGE_FRACTION > largest
    fences = []
    ended: Var | None = None
    follows: set[int] = set()
    for index, eqn in enumerate(graph.eqns):
        read = variables(eqn.invars)
        if not follows.isdisjoint(graph.predecessors[index]):
            follows.add(index)
        if any(map(is_large, eqn.outvars)):
            if ended is not None and not any(map(is_large, read)):
                if index not in follows and any(map(is_array, read)):
                    fences.append((ended, index))
                ended = None
        elif any(is_large(var) and graph.consumers(var)[-1] == index for var in read):
            ended, follows = next(filter(is_array, eqn.outvars), None), {index}
    return fences


def _with_fences(graph: Graph, fences: list[tuple[Var, int]]) -> ClosedJaxpr:
    edit = Edit(graph)
    for result, start in fences:
        operands = [var for var in variables(graph.eqns[start].invars) if is_array(var)]
        fenced, *released = edit.emit(barrier, [result, *operands], start - 0.5)
        edit.redirect([start], dict(zip(operands, released)))
        # XLA drops a barrier's operand if nothing reads it afterwards.
        edit.redirect(graph.consumers(result), {result: fenced}, returned=True)
    return edit.finish()
