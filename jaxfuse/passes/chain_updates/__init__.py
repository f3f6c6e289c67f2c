"""`ChainUpdates`: when the optimizer's updates run, relative to the backward pass."""

import dataclasses
from typing import Literal

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse import compat
from jaxfuse.arguments import check_choice, format_bytes
from jaxfuse.context import Context
from jaxfuse.graph import Graph, Scope, descend, nbytes
from jaxfuse.graph.scans import Scan, backward_loops, plan_stacked, recompute_stacked
from jaxfuse.graph.tiles import CUSTOM_VJP_UNDER_TRANSFORMATION, holds_custom_vjp
from jaxfuse.passes.chain_updates import barriers
from jaxfuse.passes.chain_updates.in_loop import overwritten, update_in_loop
from jaxfuse.passes.chain_updates.stacked import LayerUpdates, plan_layers
from jaxfuse.passes.chain_updates.units import find_units

# Unforced, smaller stacks of gradients aren't worth the loop's extra work.
_LEAST_GRADIENTS = 32 << 20
# Work this cheap takes less time to do again than its result takes to store and load.
_FREE_FLOPS_PER_BYTE = 8
_FORCE = 'order="early" moves them anyway'
_UNBLOCK = "an update that needs only its own layer's gradient can run inside the backward loop"


@dataclasses.dataclass(frozen=True)
class ChainUpdates:
    """Ties the optimizer's updates to the backward pass.

    Args:
        order: `"early"` runs each update as soon as its gradient is complete and its weight has no
            reader left. For stacked layers that is inside the backward `scan`, in place.
            `"after_backward"` holds all updates until the backward pass is complete, and then runs
            them one after another. `"auto"` moves updates into a backward `scan` where that pays.
    """

    order: Literal["auto", "early", "after_backward"] = "auto"

    def __post_init__(self) -> None:
        check_choice("order", self.order, "auto", "early", "after_backward")

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        def rewrite(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            if not any(map(compat.is_backward, body.eqns)):
                return body
            graph = Graph(body)
            if self.order != "after_backward":
                for nth in range(len(backward_loops(graph))):
                    graph = self._into_loop(graph, nth, scope, context)
            return graph.jaxpr if self.order == "auto" else self._order_leaves(graph, context)

        return descend(jaxpr, rewrite)

    def _order_leaves(self, graph: Graph, context: Context) -> ClosedJaxpr:
        units = find_units(graph)
        if len(units) == 1 and len(units[0].gradients) > 1:
            context.declined("the updates all depend on each other", units[0].joined_by(graph))
        if len(units) < 2:
            return graph.jaxpr
        if self.order == "after_backward":
            context.applied(f"{len(units)} updates follow the backward pass, one after another")
            return barriers.after_backward(graph, units)
        jaxpr, moved = barriers.early(graph, units)
        if moved:
            context.applied(f"{moved} of {len(units)} updates run during the backward pass")
        return jaxpr

    def _into_loop(self, graph: Graph, nth: int, scope: Scope, context: Context) -> Graph:
        """Rewrites the `nth` backward loop. They go by number, since each rewrite moves them."""
        plan = plan_layers(graph, backward_loops(graph)[nth])
        loop = graph.eqns[plan.loop]
        if self.order == "auto" and sum(map(nbytes, Scan(loop).ys)) < _LEAST_GRADIENTS:
            return graph
        for reason, eqn in plan.blockers:
            context.declined(f"stacked updates stay after the loop: {reason}", eqn, _UNBLOCK)
        if not plan.gradients:
            return graph
        if context.nested and holds_custom_vjp(plan.stretch, plan.loop):
            context.declined(
                f"stacked updates stay after the loop: {CUSTOM_VJP_UNDER_TRANSFORMATION}", loop
            )
            return graph
        if self.order == "auto" and (loss := _why_it_loses(plan, scope, context)):
            context.declined(f"stacked updates stay after the loop: {loss}", loop, _FORCE)
            return graph
        if slimmer := next(plan_stacked(graph, plan.loop, _FREE_FLOPS_PER_BYTE), None):
            freed = format_bytes(slimmer.freed_bytes)
            context.applied(f"{freed} of cheap residuals are recomputed in the backward loop", loop)
            graph = Graph(recompute_stacked(graph, slimmer))
            plan = plan_layers(graph, backward_loops(graph)[nth])
        context.applied(
            f"{len(plan.gradients)} stacked updates run inside the backward loop, so "
            f"{format_bytes(sum(map(nbytes, plan.gradients)))} of gradients are never stored",
            loop,
        )
        in_place = overwritten(plan, _reused_buffers(graph, scope, context))
        return Graph(update_in_loop(plan, in_place, fenced=context.platform == "cpu"))


def _reused_buffers(graph: Graph, scope: Scope, context: Context) -> dict[Var, Var]:
    """For each output that takes an input's buffer, by donation or as a loop's carry, that input."""
    pairs = list(context.aliases.items()) if not scope.parents else []
    if scope.parents and scope.parents[-1].primitive.name == "scan":
        consts, carried = compat.scan_counts(scope.parents[-1])
        pairs = [(consts + index, index) for index in range(carried)]
    found = ((graph.outvars[output], graph.invars[source]) for source, output in pairs)
    return {new: old for new, old in found if isinstance(new, Var)}


def _why_it_loses(plan: LayerUpdates, scope: Scope, context: Context) -> str | None:
    if context.platform == "cpu" and not compat.CPU_KEEPS_BARRIERS:
        return "this version of XLA:CPU would copy the stacks on every trip"
    if not any(context.donated) and not scope.within("scan", "while"):
        return "the state is not donated, so it can't be updated in place"
    if context.devices is None:
        return "the shardings can't be seen here"
    graph = plan.stretch.graph
    shardings = {} if scope.parents else dict(zip(graph.invars, context.in_shardings))
    for var, axis in plan.stretch.inputs:
        sharding, shape = shardings.get(var), var.aval.shape
        if sharding and axis is not None and sharding.shard_shape(shape)[axis] < shape[axis]:
            return "the layers are split over devices"
    return None
