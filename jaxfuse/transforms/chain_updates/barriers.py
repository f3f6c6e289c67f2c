"""Ordering the updates of separate leaves with barriers."""

import bisect
from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.ir import Graph, is_array, primitives, size, variables
from jaxfuse.transforms.chain_updates.units import Unit, backward_pass
from jaxfuse.transforms.splicing import Edit, barrier


def after_backward(graph: Graph, units: Sequence[Unit]) -> ClosedJaxpr:
    """One barrier behind the backward pass, and one between each update and the next."""
    edit = Edit(graph)
    end = max(backward_pass(graph))
    gradients = [var for unit in units for var in unit.gradients]
    ready = dict(zip(gradients, edit.emit(barrier, gradients, end)))
    previous: list[Var] = []
    returned: dict[Var, Atom] = {}
    for position, unit in enumerate(units, len(graph.eqns)):
        released = [ready[var] for var in unit.gradients]
        if previous:
            released = edit.emit(barrier, [*released, *previous], position - 0.5)
            returned.update(zip(previous, released[len(unit.gradients) :]))
        edit.redirect(unit.members, dict(zip(unit.gradients, released)))
        for index in unit.members:
            edit.move(index, position)
        previous = unit.results
    edit.redirect([], returned, returned=True)
    return edit.finish()


def early(graph: Graph, units: Sequence[Unit]) -> tuple[ClosedJaxpr, int]:
    """Has the backward pass wait for each update that is ready. Also counts those updates."""
    backward = backward_pass(graph)
    stops = [
        index
        for index in sorted(backward)
        if _jax.is_backward(eqn := graph.eqns[index])
        and eqn.primitive.name in (primitives.CONTRACTIONS | primitives.HIGHER_ORDER)
    ]
    # The last backward equation that each equation waits for, or that reads a weight it updates.
    waits_for = [-1] * len(graph.eqns)
    for index, eqn in enumerate(graph.eqns):
        if index in backward:
            waits_for[index] = index
            continue
        weights = [v for v in variables(eqn.invars) if v not in graph.producer and size(v) > 1]
        readers = [
            reader for var in weights for reader in graph.consumers(var) if reader in backward
        ]
        waits_for[index] = max([-1, *readers, *(waits_for[i] for i in graph.predecessors[index])])

    due: dict[int, list[Unit]] = {}
    for unit in units:
        following = bisect.bisect_right(stops, max(waits_for[index] for index in unit.members))
        if following < len(stops) and unit.results:
            due.setdefault(stops[following], []).append(unit)

    edit, moved = Edit(graph), 0
    returned: dict[Var, Atom] = {}
    for stop, ready in sorted(due.items()):
        read = variables(graph.eqns[stop].invars)
        cotangents = [
            var
            for var in read
            if var in graph.producer and _jax.is_backward(graph.eqns[graph.producer[var]])
            if is_array(var)
        ]
        if not cotangents:
            continue
        results = [var for unit in ready for var in unit.results]
        for index in (index for unit in ready for index in unit.members):
            edit.move(index, stop - 0.5)
        tied = edit.emit(barrier, [*cotangents, *results], stop - 0.25)
        later = [
            i for var in cotangents for i in graph.consumers(var) if i >= stop and i in backward
        ]
        edit.redirect(later, dict(zip(cotangents, tied)))
        returned.update(zip(results, tied[len(cotangents) :]))
        moved += len(ready)
    if moved:
        edit.redirect([], returned, returned=True)
    return edit.finish(), moved
