"""`ChainUpdates`: when the optimizer's updates run, relative to the backward pass.

grads = scan backward ws                ws = scan over the layers, carrying ws:
ws = sub ws (mul rate grads)      ->        grad = backward ws[i]
                                            ws[i] = sub ws[i] (mul rate grad)
"""

import dataclasses

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse import _jax
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Context, target_of
from jaxfuse.cost import Target
from jaxfuse.ir import LOOPS, Form, Graph, Scope, control, descend, nbytes
from jaxfuse.ir.loops import Loop, backward_loops
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.chain_updates import barriers
from jaxfuse.transforms.chain_updates.in_loop import overwritten, update_in_loop
from jaxfuse.transforms.chain_updates.stacked import LayerUpdates, plan_layers
from jaxfuse.transforms.chain_updates.units import find_units
from jaxfuse.transforms.scan_residuals import scan_residuals
from jaxfuse.transforms.stacked_residuals import plan_stacked, recompute_stacked
from jaxfuse.transforms.tiles import CUSTOM_VJP_UNDER_TRANSFORMATION, holds_custom_vjp

_FORCE = 'order="early" moves them anyway'
_UNBLOCK = "an update that needs only its own layer's gradient can run inside the backward loop"


@dataclasses.dataclass(frozen=True)
class Chain(Action):
    """A backward loop that stacks less than `least_bytes` is left as it is."""

    order: str
    least_bytes: int

    name, hint, aim = "updating inside the backward loop", _FORCE, "memory"

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        def rewrite(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            if not any(map(_jax.is_backward, body.eqns)):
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
        target, loop = target_of(context), graph.eqns[backward_loops(graph)[nth]]
        if sum(map(nbytes, Loop(loop).ys)) < self.least_bytes:
            return graph
        plan = plan_layers(graph, backward_loops(graph)[nth])
        for reason, eqn in plan.blockers:
            context.declined(f"stacked updates stay after the loop: {reason}", eqn, _UNBLOCK)
        if not plan.gradients:
            return graph
        if context.nested and holds_custom_vjp(plan.updates, plan.loop):
            context.declined(
                f"stacked updates stay after the loop: {CUSTOM_VJP_UNDER_TRANSFORMATION}", loop
            )
            return graph
        if self.order == "auto" and (loss := _why_it_loses(plan, scope, context, target)):
            context.declined(f"stacked updates stay after the loop: {loss}", loop, _FORCE)
            return graph
        price = target.free_flops_per_byte
        cheaper = (plan_stacked(each, target, price) for each in scan_residuals(graph, plan.loop))
        if slimmer := next(filter(None, cheaper), None):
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
        return Graph(update_in_loop(plan, in_place, target.compiler.needs_fences))


def _reused_buffers(graph: Graph, scope: Scope, context: Context) -> dict[Var, Var]:
    """For each output that takes an input's buffer, by donation or as a loop's carry, that input."""
    pairs = [] if scope.parents else list(context.aliases.items())
    if scope.parents and (loop := control(scope.parents[-1])).form is Form.SCAN:
        pairs = list(loop.threaded.items())
    found = ((graph.outvars[output], graph.invars[source]) for source, output in pairs)
    return {new: old for new, old in found if isinstance(new, Var)}


def _why_it_loses(plan: LayerUpdates, scope: Scope, context: Context, target: Target) -> str | None:
    if target.compiler.needs_fences and not target.compiler.keeps_fences:
        return "this version of XLA would copy the stacks on every trip"
    if not any(context.donated) and not scope.within(*LOOPS):
        return "the state is not donated, so it can't be updated in place"
    if context.devices is None:
        return "the shardings can't be seen here"
    graph = plan.updates.graph
    shardings = {} if scope.parents else dict(zip(graph.invars, context.in_shardings))
    for var, axis in plan.updates.inputs:
        sharding, shape = shardings.get(var), var.aval.shape
        if sharding and axis is not None and sharding.shard_shape(shape)[axis] < shape[axis]:
            return "the layers are split over devices"
    return None
