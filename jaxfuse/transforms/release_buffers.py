"""`ReleaseBuffers`: work is ordered so that dead buffers go early.

a = f x;  b = f y                   a = f x;  s = sum a
s = sum a;  t = sum b         ->    s, y = optimization_barrier s y
                                    b = f y;  t = sum b
"""

import dataclasses
from collections import Counter

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse import _jax
from jaxfuse.context import Context
from jaxfuse.ir import Graph, Scope, descend, is_array, nbytes, primitives, variables
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.splicing import Edit, barrier

# A buffer is worth a barrier if it is at least this part of the largest.
_LARGE_FRACTION = 2


@dataclasses.dataclass(frozen=True)
class FenceBranches(Action):
    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        def fence(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            ordered = Graph(_jax.rebuild(body, [body.eqns[i] for i in frugal_order(Graph(body))]))
            if not (fences := plan_fences(ordered)):
                return body
            context.applied(f"{len(fences)} barriers end one branch before the next begins")
            return _with_fences(ordered, fences)

        return descend(jaxpr, fence)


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
