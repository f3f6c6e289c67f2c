"""Rebuilding a backward `scan` with the updates inside it, in place."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from jaxfuse.ir import variables
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.chain_updates.stacked import LayerUpdates
from jaxfuse.transforms.splicing import Edit, as_function, barrier, with_derivative_of
from jaxfuse.transforms.tiles import Tile, derivatives_differ, empty_total, restated


def overwritten(plan: LayerUpdates, preferred: Mapping[Var, Var]) -> dict[Var, Var]:
    """For each updated stack, the old one that it is written over. Any choice gives equal results."""
    updates, graph = plan.updates, plan.updates.graph
    read = set(updates.inputs)
    new = [var for var in variables(graph.outvars) if isinstance(updates.outputs.get(var), int)]

    def fits(old: Var, var: Var) -> bool:
        return (old, updates.outputs[var]) in read and old.aval == var.aval

    pairs = {var: preferred[var] for var in new if var in preferred and fits(preferred[var], var)}
    taken = set(pairs.values())
    spare = [old for old in graph.invars if old not in taken]
    for var in new:
        if var not in pairs and (old := next((old for old in spare if fits(old, var)), None)):
            spare.remove(pairs.setdefault(var, old))
    return pairs


def update_in_loop(plan: LayerUpdates, in_place: Mapping[Var, Var], fenced: bool) -> ClosedJaxpr:
    """With `fenced`, barriers part each trip's reads from its writes, or XLA:CPU copies the stacks."""
    updates, graph = plan.updates, plan.updates.graph
    scan = Loop(graph.eqns[plan.loop])
    group = [plan.loop, *updates.rules]
    inputs, outputs = graph.inputs_of(group), graph.outputs_of(group)
    parts = list(updates.outputs.values())
    kept_ys = [y for y in scan.ys if y in set(outputs)]
    carried: dict[tuple[Var, Any], Var] = {
        (old, updates.outputs[new]): new for new, old in in_place.items()
    }
    is_carried = [isinstance(x, Var) and (x, 0) in carried for x in scan.xs]
    fence = barrier if fenced else lambda *values: list(values)

    def looped(*args: Any) -> list[Any]:
        whole = dict(zip(inputs, args))
        consts, init, xs = scan.split_inputs(
            [whole[atom] if isinstance(atom, Var) else atom.val for atom in scan.eqn.invars]
        )

        def step(state: tuple[list[Any], list[Any]], x: tuple[Any, list[Any]]) -> tuple[Any, Any]:
            (carry, totals), (index, given) = state, x
            tile, stacks = Tile(scan.length, 1, index), dict(zip(updates.outputs, totals))
            rows = [tile.take(stacks[new], axis) for (_, axis), new in carried.items()]
            held = dict(zip(carried, fence(*rows)))
            others = iter(given)
            row = [held[x, 0][0] if own else next(others) for x, own in zip(scan.xs, is_carried)]
            carry, ys = scan.split_results(jaxpr_as_fun(scan.view.body)(*consts, *carry, *row))
            layer = dict(zip(scan.ys, ys))
            held |= {(y, 0): lax.expand_dims(layer[y], [0]) for y in plan.gradients}
            operands = [
                held[var, axis] if (var, axis) in held else tile.take(whole[var], axis)
                for var, axis in updates.inputs
            ]
            results = fence(*tile.run(updates, operands))
            return (carry, list(map(tile.gather, totals, results, parts))), [
                layer[y] for y in kept_ys
            ]

        totals = [
            whole[in_place[var]] if var in in_place else empty_total(var, part)
            for var, part in zip(updates.outputs, parts)
        ]
        rest = [x for x, own in zip(xs, is_carried) if not own]
        (final, totals), ys = scan.run(step, (init, totals), (jnp.arange(scan.length), rest))
        totals = [restated(graph, var, total) for var, total in zip(updates.outputs, totals)]
        results = dict(zip([*scan.final, *kept_ys, *updates.outputs], [*final, *ys, *totals]))
        return [results[var].astype(var.aval.dtype) for var in outputs]

    fun: Any = looped
    if derivatives_differ(updates):
        fun = with_derivative_of(as_function(graph, group, inputs, outputs), looped)
    edit = Edit(graph)
    edit.replace(group, fun, inputs, outputs, at=plan.loop)
    return edit.finish()
