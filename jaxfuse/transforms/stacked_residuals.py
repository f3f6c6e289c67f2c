"""Recomputing in a backward `scan` what a forward one stacked for it."""

import dataclasses
from collections.abc import Collection
from typing import Any

from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.ties import Ties
from jaxfuse.cost import Target
from jaxfuse.cost.work import flops
from jaxfuse.ir import Form, Graph, form_of, nbytes, variables
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.residuals import Cut, cheapest_cut
from jaxfuse.transforms.scan_residuals import ScanResiduals
from jaxfuse.transforms.splicing import Edit, as_function


@dataclasses.dataclass(frozen=True)
class StackedResiduals:
    """Results of one loop that only a later one reads, trip for trip, and a cheaper way to get them."""

    writer: int
    reader: int
    # For each such result, what the writer's body calls one trip's value.
    residuals: dict[Var, Var]
    body: Graph
    cut: Cut
    stacked: list[Var]
    freed_bytes: int
    extra_flops: int


def plan_stacked(
    stacks: ScanResiduals,
    target: Target,
    flops_per_byte: float,
    region: Collection[int] | None = None,
) -> StackedResiduals | None:
    """How to stack fewer bytes, if that can be done at this price. Only the `region` is repeated."""
    earlier, later = stacks.loops
    read_by_checkpoint = {
        var
        for eqn in later.body.eqns
        if form_of(eqn) is Form.CHECKPOINT
        for var in variables(eqn.invars)
    }
    inside = later.split_inputs(later.body.invars)[2]
    # What the user's own checkpoint chose to save stays saved.
    chosen = set(variables(x for x, var in zip(later.xs, inside) if var in read_by_checkpoint))
    residuals = {y: var for y, var in stacks.residuals.items() if y not in chosen}
    if not residuals:
        return None
    body = earlier.body
    named = zip(earlier.ys, earlier.split_results(body.outvars)[1])
    consts, _, xs = earlier.split_inputs(body.invars)
    kept = variables(var for y, var in named if y not in residuals)
    needed, free = variables(residuals.values()), {*consts, *xs, *kept}
    ties = Ties.across(stacks.graph, stacks.writer, stacks.reader)
    whole = range(len(body.eqns))
    pinned = {var for at in whole if region and at not in region for var in body.eqns[at].outvars}
    cut = cheapest_cut(ties, target, whole, needed, flops_per_byte, free, pinned)
    stacked = [var for var in cut.stored if var not in {*consts, *xs}]
    stored = sum(nbytes(var) for var in stacked if var not in free)
    if (freed := (sum(map(nbytes, needed)) - stored) * later.length) <= 0:
        return None
    work = sum(flops(body.eqns[index]) for index in cut.repeated) * later.length
    places = stacks.writer, stacks.reader
    return StackedResiduals(*places, residuals, body, cut, stacked, freed, work)


def recompute_stacked(graph: Graph, plan: StackedResiduals) -> ClosedJaxpr:
    earlier, later = Loop(graph.eqns[plan.writer]), Loop(graph.eqns[plan.reader])
    body, edit = plan.body, Edit(graph)
    kept = [var for var in earlier.eqn.outvars if var not in plan.residuals]
    inside = dict(zip(earlier.eqn.outvars, body.outvars))
    outvars = [*(inside[var] for var in kept), *plan.stacked]
    slim_step = jaxpr_as_fun(_jax.without_dead_code(_jax.rebuild(body.jaxpr, body.eqns, outvars)))

    def write(*operands: Any) -> list[Any]:
        consts, init, xs = earlier.split_inputs(operands)
        step = lambda carry, x: earlier.split_results(slim_step(*consts, *carry, *x))
        final, ys = earlier.run(step, init, xs)
        return [*final, *ys]

    results = edit.emit(write, earlier.eqn.invars, plan.writer)
    edit.remove([plan.writer])
    edit.substitute(dict(zip(kept, results)))

    sources: dict[Var, Atom] = dict(zip(body.invars, earlier.eqn.invars))
    sources |= zip(plan.stacked, results[len(kept) :])
    constant = set(earlier.split_inputs(body.invars)[0])
    fixed = [var for var in plan.cut.stored if var in constant]
    varying = [var for var in plan.cut.stored if var not in constant]
    redo = as_function(body, plan.cut.repeated, [*fixed, *varying], [*plan.residuals.values()])
    is_residual = [isinstance(x, Var) and x in plan.residuals for x in later.xs]
    others = [x for x, dropped in zip(later.xs, is_residual) if not dropped]
    groups = [
        later.consts,
        later.init,
        others,
        *([sources[v] for v in vs] for vs in (fixed, varying)),
    ]

    def read(*operands: Any) -> list[Any]:
        remaining = iter(operands)
        consts, init, xs, fixed, varying = ([next(remaining) for _ in group] for group in groups)

        def step(carry: list[Any], x: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
            given, again = iter(x[0]), dict(zip(plan.residuals, redo(*fixed, *x[1])))
            row = [
                again[v] if dropped else next(given) for v, dropped in zip(later.xs, is_residual)
            ]
            return later.split_results(jaxpr_as_fun(later.view.body)(*consts, *carry, *row))

        final, ys = later.run(step, init, (xs, varying))
        return [*final, *ys]

    edit.replace(
        [plan.reader], read, [atom for group in groups for atom in group], later.eqn.outvars
    )
    return edit.finish()
