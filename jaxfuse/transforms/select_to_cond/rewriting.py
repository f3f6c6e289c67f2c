"""Putting a `lax.cond` in the place of each region."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse._jax.casts import cast_like
from jaxfuse.analysis.zeros import find_constants, known_choice
from jaxfuse.cost import Target
from jaxfuse.cost.work import unfused_seconds
from jaxfuse.ir import Form, Graph, Scope, bodies, form_of, is_array
from jaxfuse.transforms.select_to_cond.planning import Move
from jaxfuse.transforms.select_to_cond.regions import Region, Side
from jaxfuse.transforms.splicing import Edit
from jaxfuse.transforms.switch import Derivative, switch, switch_p


def rewrite(graph: Graph, moves: Iterable[Move], nested: bool, target: Target) -> ClosedJaxpr:
    edit = Edit(graph)
    for region in (region for move in moves for region in move.regions):
        # As early as its work began: a layer's update must not hold back the layers below it.
        start = min(region.replaced)
        cond = partial(_cond, graph, region, nested, target)
        edit.replace(region.replaced, cond, [region.pred, *region.inputs], region.outputs, start)
    return edit.finish()


def resolve_constant_conds(jaxpr: ClosedJaxpr, _: Scope) -> ClosedJaxpr:
    """Inlines each `cond` on a constant, as XLA will, so that a region can reach beyond it."""
    conds = [(i, eqn) for i, eqn in enumerate(jaxpr.eqns) if _is_plain_cond(eqn)]
    if not conds:
        return jaxpr
    edit, constants = Edit(Graph(jaxpr)), find_constants(jaxpr, {})
    for index, eqn in conds:
        if (chosen := known_choice(eqn, constants)) is not None and not _jax.has_side_effects(eqn):
            with _jax.context_of(eqn):
                edit.replace(
                    [index], jaxpr_as_fun(bodies(eqn)[chosen]), eqn.invars[1:], eqn.outvars
                )
    return edit.finish()


def _is_plain_cond(eqn: JaxprEqn) -> bool:
    stands_in = eqn.primitive is switch_p and eqn.params["derivative"].stands_in
    return form_of(eqn) is Form.COND and not stands_in


def _cond(
    graph: Graph, region: Region, nested: bool, target: Target, pred: Any, *args: Any
) -> Sequence[Any]:
    def work_of(side: Side) -> tuple[float, int]:
        work = sum(unfused_seconds(graph.eqns[index], target) for index in side.steps)
        return work, len(side.steps) - len(side.forwarded)

    idle, busy = region.sides
    pred = jnp.reshape(pred, ())
    # XLA copies what a branch hands on unchanged, unless that is branch 0.
    if work_of(busy) < work_of(idle):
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
        with _jax.context_of(eqn):
            if index in side.forwarded:
                results = [read(side.forwarded[index])]
            else:
                results = _jax.bind(eqn, [read(atom) for atom in eqn.invars])
            for var, result in zip(eqn.outvars, results, strict=True):
                values[var] = cast_like(result, var.aval) if is_array(var) else result
    return [values[var] for var in region.outputs]
