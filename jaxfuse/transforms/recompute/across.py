"""Residuals that a forward loop or `shard_map` hands to its backward twin.

y, hs, ts = scan: h = x @ w; t = tanh h         y, xs = scan: h = x @ w; t = tanh h
dw = scan over hs, ts, reversed           ->    dw = scan over xs, reversed: h = x @ w; ...
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse import _jax
from jaxfuse.analysis.shardings import Shardings
from jaxfuse.analysis.ties import Run, Tie, Ties
from jaxfuse.arguments import format_bytes, format_flops
from jaxfuse.context import Context, shardings_in, target_of
from jaxfuse.cost import Estimate
from jaxfuse.cost.work import flops, total_flops
from jaxfuse.ir import Form, Graph, Scope, form_of, inline_calls, nbytes, variables
from jaxfuse.ir.scopes import rewrite_bodies
from jaxfuse.transforms import shard_maps
from jaxfuse.transforms.actions import Finder, Forced, power_of_two
from jaxfuse.transforms.recompute.unrolled import FLOPS_PER_BYTE, LEAST_SHARE, summary
from jaxfuse.transforms.residuals import can_repeat, cheapest_cut
from jaxfuse.transforms.scan_residuals import ScanResiduals, rewrite_scan_residuals
from jaxfuse.transforms.scheduler import schedule_as_usual
from jaxfuse.transforms.segments import in_segments, segment_steps, segmented_bytes
from jaxfuse.transforms.stacked_residuals import plan_stacked, recompute_stacked

# Segments must take a loop's residuals down to this part, since they cost a whole forward pass.
_SEGMENTS_PAY = 0.6


@dataclasses.dataclass(frozen=True)
class JoinShardMaps(Forced):
    """Joins each `shard_map` with its gradient, so that other rewrites see the residuals."""

    resort = 1

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        joined = _across_shard_maps(0, context, flat := inline_calls(jaxpr), Scope())
        return jaxpr if joined is flat else joined


@dataclasses.dataclass(frozen=True)
class RecomputeAcross(Forced):
    """Hands on fewer bytes, at this price for each."""

    flops_per_byte: float = FLOPS_PER_BYTE[-1]

    resort = 3

    def milder(self) -> Sequence[Sequence[Finder]]:
        return [[RecomputeAcross(n) for n in FLOPS_PER_BYTE if 0 < n < self.flops_per_byte]]

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        price, flat = self.flops_per_byte, inline_calls(jaxpr)
        whole = _across_shard_maps(price, context, flat, Scope())
        stack_less = functools.partial(_stack_less, price, shardings_in(context, whole), context)
        if (whole := rewrite_scan_residuals(whole, stack_less)) is flat:
            return jaxpr
        schedule_as_usual(context)
        return whole


def _stack_less(
    price: float, shardings: Shardings, context: Context, scans: ScanResiduals, scope: Scope
) -> ClosedJaxpr | None:
    if scope.within(Form.CHECKPOINT) or not (
        plan := plan_stacked(scans, target_of(context), price)
    ):
        return None
    shards = shardings.shards(max(scans.residuals, key=nbytes))
    message = summary(plan.freed_bytes // shards, plan.extra_flops * scope.trips // shards)
    context.applied(message, scans.graph.eqns[scans.reader])
    return recompute_stacked(scans.graph, plan)


def _across_shard_maps(
    price: float, context: Context, jaxpr: ClosedJaxpr, scope: Scope
) -> ClosedJaxpr:
    def rewrites(graph: Graph) -> Iterator[ClosedJaxpr]:
        for pair in shard_maps.halves(graph):
            if pair.can_join:
                message = (
                    "a shard_map and its gradient run as one, which keeps the residuals inside"
                )
                context.applied(message, graph.eqns[pair.writer])
                yield shard_maps.joined(pair)
            elif price and (slimmer := _hand_on_less(price, context, pair, scope)):
                yield slimmer

    # Each rewrite takes one pair's residuals down, so there are no more than there are halves.
    for _ in range(sum(form_of(eqn) is Form.SHARD_MAP for eqn in jaxpr.eqns)):
        if (changed := next(rewrites(Graph(jaxpr)), None)) is None:
            break
        jaxpr = changed
    return rewrite_bodies(jaxpr, scope, functools.partial(_across_shard_maps, price, context))


def _hand_on_less(
    price: float, context: Context, pair: shard_maps.Halves, scope: Scope
) -> ClosedJaxpr | None:
    body, needed = pair.body, variables(pair.residuals.values())
    free: set[Var] = set(body.invars)
    ties = Ties.across(pair.graph, pair.writer, pair.reader)
    cut = cheapest_cut(ties, target_of(context), range(len(body.eqns)), needed, price, free)
    stored, before = ([nbytes(v) for v in each if v not in free] for each in (cut.stored, needed))
    if (freed := sum(before) - sum(stored)) <= 0:
        return None
    work = sum(flops(body.eqns[index]) for index in cut.repeated)
    context.applied(summary(freed, work * scope.trips), pair.eqns[1])
    return shard_maps.recomputed(pair, cut)


@dataclasses.dataclass(frozen=True)
class SegmentLoops(Forced):
    """Has long loops store a carry for each segment, so that memory grows with their length's root.

    Args:
        least_bytes: A loop that stacks less for a device is left as it is.
    """

    least_bytes: float = 0

    resort = 4

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable[Finder]:
        return [SegmentLoops(min(self.least_bytes or math.inf, power_of_two(LEAST_SHARE * aim)))]

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        shardings = shardings_in(context, flat := inline_calls(jaxpr))

        def rewrite(scans: ScanResiduals, scope: Scope) -> ClosedJaxpr | None:
            (writer, reader), steps = scans.loops, segment_steps(scans)
            shards = shardings.shards(max(scans.residuals, key=nbytes))
            before, after = scans.nbytes // shards, segmented_bytes(scans, steps) // shards
            if before < self.least_bytes or after >= _SEGMENTS_PAY * before:
                return None
            has_refs = any(not isinstance(x.aval, _jax.ShapedArray) for x in reader.xs)
            if writer.view.is_unrolled or has_refs or not all(map(can_repeat, writer.body.eqns)):
                reason = (
                    "a loop keeps its residuals: it is unrolled, or holds what can't be repeated"
                )
                context.declined(reason, writer.eqn)
                return None
            if tie := _broken_by_segments(scans):
                context.declined(f"a loop keeps its residuals: {tie}", tie.test)
                return None
            work = total_flops(writer.view.body) * writer.length * scope.trips // shards
            context.applied(
                f"a loop's {writer.length:,} steps are recomputed in segments of {steps}: "
                f"{format_bytes(after)} in place of {format_bytes(before)}, "
                f"for {format_flops(work)} more",
                reader.eqn,
            )
            return in_segments(scans, steps)

        # From the inside out, so that the loops that it makes aren't cut again.
        def visit(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            return rewrite_scan_residuals(
                rewrite_bodies(body, scope, visit), rewrite, scope, inside=False
            )

        segmented = visit(flat, Scope())
        return jaxpr if segmented is flat else segmented


def _broken_by_segments(scans: ScanResiduals) -> Tie | None:
    """The whole body runs again, but what the loop also returns comes from its first run."""
    ties = Ties.across(scans.graph, scans.writer, scans.reader)
    body, residuals = range(len(scans.loops[0].body.eqns)), [*scans.residuals.values()]
    return next(ties.broken_by(Run.of(ties.graph, body, residuals, body)), None)
