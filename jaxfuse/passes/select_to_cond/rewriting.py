"""Putting a `lax.cond` in the place of each region."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from jaxfuse import compat
from jaxfuse.compat import Atom
from jaxfuse.graph import Edit, Graph, Scope, bodies, is_array
from jaxfuse.graph.casts import cast_like
from jaxfuse.graph.folding import find_constants, value_of
from jaxfuse.graph.switch import Derivative, switch, switch_p
from jaxfuse.passes.select_to_cond.planning import Move
from jaxfuse.passes.select_to_cond.profit import unfused_work
from jaxfuse.passes.select_to_cond.regions import Region, Side


def rewrite(graph: Graph, moves: Iterable[Move], nested: bool) -> ClosedJaxpr:
    edit = Edit(graph)
    for region in (region for move in moves for region in move.regions):
        # As early as its work began: a layer's update must not hold back the layers below it.
        start = min(region.replaced)
        operands = [region.pred, *region.inputs]
        edit.replace(
            region.replaced, partial(_cond, graph, region, nested), operands, region.outputs, start
        )
    return edit.finish()


def resolve_constant_conds(jaxpr: ClosedJaxpr, _: Scope) -> ClosedJaxpr:
    """Inlines each `cond` on a constant, as XLA will, so that a region can reach beyond it."""
    conds = [(i, eqn) for i, eqn in enumerate(jaxpr.eqns) if _is_plain_cond(eqn)]
    if not conds:
        return jaxpr
    edit, constants = Edit(Graph(jaxpr)), find_constants(jaxpr, {})
    for index, eqn in conds:
        chosen, branches = value_of(eqn.invars[0], constants), bodies(eqn)
        if chosen is not None and 0 <= chosen < len(branches) and not compat.has_side_effects(eqn):
            with compat.context_of(eqn):
                edit.replace([index], jaxpr_as_fun(branches[chosen]), eqn.invars[1:], eqn.outvars)
    return edit.finish()


def _is_plain_cond(eqn: JaxprEqn) -> bool:
    stands_in = eqn.primitive is switch_p and eqn.params["derivative"].stands_in
    return eqn.primitive.name == "cond" and not stands_in


def _cond(graph: Graph, region: Region, nested: bool, pred: Any, *args: Any) -> Sequence[Any]:
    def effort(side: Side) -> tuple[int, int]:
        work = sum(unfused_work(graph.eqns[index]) for index in side.steps)
        return work, len(side.steps) - len(side.forwarded)

    idle, busy = region.sides
    pred = jnp.reshape(pred, ())
    # XLA copies what a branch hands on unchanged, unless that is branch 0.
    if effort(busy) < effort(idle):
        pred, idle, busy = ~pred, busy, idle
    branches = [partial(_run_side, graph, region, side) for side in (idle, busy)]
    if nested:
        return switch(pred, branches, args, Derivative(recomputes=False, guarded=False))
    return lax.cond(pred, branches[1], branches[0], *args)


def _run_side(graph: Graph, region: Region, side: Side, *args: Any) -> list[Any]:
    values = dict(zip(region.inputs, args, strict=True))
    for var, value in side.filled.items():
        values[var] = cast_like(lax.full(var.aval.shape, value, var.aval.dtype), var.aval)

    def read(atom: Atom) -> Any:
        return values[atom] if isinstance(atom, Var) else atom.val

    for index in side.steps:
        eqn = graph.eqns[index]
        with compat.context_of(eqn):
            if index in side.forwarded:
                results = [read(side.forwarded[index])]
            else:
                results = compat.bind(eqn, [read(atom) for atom in eqn.invars])
            for var, result in zip(eqn.outvars, results, strict=True):
                values[var] = cast_like(result, var.aval) if is_array(var) else result
    return [values[var] for var in region.outputs]
