"""`CoalesceCollectives`: reductions leave accumulation loops, and are packed into flat buffers.

total = scan over microbatches:             own = scan over microbatches:
    total += psum (grad batch)        ->        own += grad batch
                                            total = psum own
"""

import dataclasses
import functools
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis.uniformity import Uniformity
from jaxfuse.context import Context, shardings_in
from jaxfuse.ir import LOOPS, Form, Graph, Scope, control, descend, form_of, inline_calls, walk
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.coalesce_collectives.across_calls import accumulated_across_calls
from jaxfuse.transforms.coalesce_collectives.buckets import plan_buckets
from jaxfuse.transforms.coalesce_collectives.checkpoints import leave_checkpoints
from jaxfuse.transforms.coalesce_collectives.digits import HINTS, Starts
from jaxfuse.transforms.coalesce_collectives.hoisting import hoist
from jaxfuse.transforms.coalesce_collectives.merging import merge_sums
from jaxfuse.transforms.coalesce_collectives.packing import pack
from jaxfuse.transforms.coalesce_collectives.reductions import is_reduction, traffic
from jaxfuse.transforms.coalesce_collectives.sums import plan_sums
from jaxfuse.transforms.splicing import Edit

_STAYS = "a reduction stays in its loop"


@dataclasses.dataclass(frozen=True)
class Coalesce(Action):
    """Unless the carry `may_grow`, a sum that is scattered or cut down stays in its loop."""

    may_grow: bool
    bucket_bytes: int | None = None
    wire_dtype: str | None = None

    name, hint = "moving reductions out of their loop", "any bucket_bytes moves them regardless"

    def fallbacks(self, jaxpr: ClosedJaxpr, context: Context) -> Iterator[Action]:
        yield Coalesce(may_grow=False)

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        if not any(is_reduction(eqn) for eqn, _ in walk(jaxpr)) and not _may_merge(jaxpr, context):
            return jaxpr
        for eqn in accumulated_across_calls(jaxpr):
            context.declined(
                "a reduction that is accumulated across calls stays: the stored state would differ",
                eqn,
                "jaxfuse.flax.make_train_step(accumulate=...) accumulates within one call",
            )
        exposed = inline_calls(descend(jaxpr, leave_checkpoints))
        # A loop that reduces already hangs if its trips differ, so no stricter proof is needed.
        uniformity = Uniformity(exposed, trusting=True)
        leave = functools.partial(self._leave_loops, uniformity, Starts(exposed), context)
        hoisted = descend(exposed, leave)
        rewritten = jaxpr if hoisted is exposed else hoisted
        if self.bucket_bytes or self.wire_dtype:
            rewritten = descend(rewritten, lambda body, _: self._pack(body, context))
        if rewritten is not jaxpr:
            context.applied(
                f"reductions a call: {traffic(jaxpr)} before, {traffic(rewritten)} after"
            )
        if _may_merge(rewritten, context):
            flat = inline_calls(rewritten)
            merge = functools.partial(
                merge_sums, shardings_in(context, flat), Starts(flat), context
            )
            rewritten = rewritten if (merged := descend(flat, merge)) is flat else merged
        return rewritten

    def _leave_loops(
        self,
        uniformity: Uniformity,
        starts: Starts,
        context: Context,
        jaxpr: ClosedJaxpr,
        scope: Scope,
    ) -> ClosedJaxpr:
        _report_enclosed(jaxpr, scope, context)
        loops = [index for index, eqn in enumerate(jaxpr.eqns) if _may_communicate_in_loop(eqn)]
        if not loops:
            return jaxpr
        graph = Graph(jaxpr)
        edit = Edit(graph)
        for index in loops:
            is_harmless = functools.partial(starts.is_harmless, graph)
            plan = plan_sums(Loop(graph.eqns[index]), uniformity, is_harmless)
            body, sums = plan.loop.body, plan.sums
            for reason, eqn in plan.blockers:
                context.declined(f"{_STAYS}: {reason}", eqn, HINTS.get(reason))
            if not self.may_grow:
                for each in (each for each in sums if each.extra_bytes):
                    context.declined(
                        f"{_STAYS}: a larger carry would raise peak memory",
                        body.eqns[each.members[0]],
                        "any bucket_bytes moves it regardless",
                    )
                sums = [each for each in sums if not each.extra_bytes]
            if sums:
                hoist(edit, index, plan.loop, sums)
                moved = _reductions(sum(len(each.members) for each in sums))
                context.applied(f"{moved} moved out of the loop, to run once", plan.loop.eqn)
        return edit.finish()

    def _pack(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        if not any(map(is_reduction, jaxpr.eqns)):
            return jaxpr
        graph = Graph(jaxpr)
        buckets, blockers = plan_buckets(graph, self.bucket_bytes, self.wire_dtype)
        for reason, eqn in blockers:
            context.declined(f"a reduction joins no bucket: {reason}", eqn)
        edit = Edit(graph)
        for bucket in buckets:
            pack(edit, bucket, differentiable=context.nested)
            first = graph.eqns[bucket.members[0]]
            if bucket.dtype != first.invars[0].aval.dtype:
                context.applied(f"floats are sent as {bucket.dtype.name}", first)
        if shared := [bucket.members for bucket in buckets if len(bucket.members) > 1]:
            packed = _reductions(sum(map(len, shared)))
            context.applied(f"{packed} packed into {len(shared):,}", graph.eqns[shared[0][0]])
        return edit.finish()


def _may_merge(jaxpr: ClosedJaxpr, context: Context) -> bool:
    """Whether there is a loop that XLA partitions."""
    outside = (eqn for eqn, scope in walk(jaxpr) if not scope.shard_maps)
    return len(context.devices or ()) > 1 and any(form_of(eqn) in LOOPS for eqn in outside)


def _reductions(count: int) -> str:
    return "1 reduction" if count == 1 else f"{count:,} reductions"


def _may_communicate_in_loop(eqn: JaxprEqn) -> bool:
    runs = form_of(eqn) in LOOPS and control(eqn).trips != 0
    return runs and bool(_jax.named_axes(eqn))


def _report_enclosed(jaxpr: ClosedJaxpr, scope: Scope, context: Context) -> None:
    """Reports the reductions that another construct parts from the loop around them."""
    if not scope.within(*LOOPS) or (form := form_of(scope.parents[-1])) in LOOPS:
        return
    hint = "run the loop inside the shard_map" if form is Form.SHARD_MAP else None
    for eqn in filter(is_reduction, jaxpr.eqns):
        context.declined(f"{_STAYS}: it is inside a {form} in the body", eqn, hint)
