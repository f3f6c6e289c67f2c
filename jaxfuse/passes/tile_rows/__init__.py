"""`TileRows`: large intermediates exist one tile of rows at a time."""

import dataclasses

import jax
from jax.extend.core import ClosedJaxpr

from jaxfuse import compat
from jaxfuse.arguments import check_count, format_bytes
from jaxfuse.context import Context, on_one_device
from jaxfuse.graph import (
    Edit,
    Graph,
    Scope,
    Timeline,
    as_function,
    descend,
    inline_calls,
    is_array,
    nbytes,
    purity,
    with_derivative_of,
)
from jaxfuse.graph.bodies import rewrite_bodies
from jaxfuse.graph.dimensions import can_cut
from jaxfuse.graph.tiles import derivatives_differ, inputs_of
from jaxfuse.passes.tile_rows.indexing import with_batching_axes
from jaxfuse.passes.tile_rows.loop import tile_loop
from jaxfuse.passes.tile_rows.mixing import mixers
from jaxfuse.passes.tile_rows.planning import LEAST_PEAK, Plan, plan
from jaxfuse.passes.tile_rows.products import with_small_left_factors
from jaxfuse.passes.tile_rows.sharding import Shardings, shard_by_shard

# A program with several separate stretches has at most this many tiled.
_MOST_STRETCHES = 4
_FORCE = "TileRows(tiles=N) tiles anyway"


@dataclasses.dataclass(frozen=True)
class TileRows:
    """Runs a stretch whose large intermediates are independent row by row, a tile at a time.

    Forward and backward work of a tile run together in one `scan`, so nothing is recomputed.
    Sums over the rows, weight gradients among them, accumulate in at least float32.

    Args:
        tiles: How many tiles, on each device. `None` tiles on a CPU where that pays.
    """

    tiles: int | None = None

    def __post_init__(self) -> None:
        if self.tiles is not None:
            check_count("tiles", self.tiles)

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        if self.tiles == 1:
            context.declined("one tile is the whole")
        elif self.tiles is None and context.platform != "cpu":
            hint = "pass memory_limit= to fuse, or tiles= to TileRows"
            context.declined("off a CPU, tiling saves memory but may cost time", hint=hint)
        else:
            flat = descend(inline_calls(jaxpr), with_batching_axes)
            if context.platform == "cpu":
                flat = descend(flat, with_small_left_factors)
            tiled = _tile(flat, Scope(), self.tiles, context)
            return jaxpr if tiled is flat else tiled
        return jaxpr


def _tile(jaxpr: ClosedJaxpr, scope: Scope, tiles: int | None, context: Context) -> ClosedJaxpr:
    """Tiles what lowers this jaxpr's peak. Failing that, looks inside its loops and calls."""
    timeline = Timeline(Graph(jaxpr))
    if tiles is None and timeline.peak < LEAST_PEAK:
        if not scope.parents:
            reason = f"the temporaries are under {format_bytes(LEAST_PEAK)} (estimated)"
            context.declined(reason, hint=_FORCE)
        return jaxpr

    untiled = timeline.graph.producer.keys()

    def plan_for(timeline: Timeline) -> Plan | str:
        if context.nested and _has_idle_axis(jaxpr):
            return (
                "a vmap around the step may take an idle mesh axis, and JAX can't batch a loop so"
            )
        if on_one_device(context, scope):
            return plan(timeline, tiles, None, untiled, context.nested)
        if scope.parents or context.devices is None:
            return "the shardings of the rows can't be seen here"
        return plan(timeline, tiles, Shardings(timeline.graph, context), untiled, context.nested)

    best = plan_for(timeline)
    if isinstance(best, str) or not best.pays:
        inside = dataclasses.replace(context, findings=[])
        inner = rewrite_bodies(jaxpr, scope, lambda body, at: _tile(body, at, tiles, inside))
        if inner is not jaxpr:
            context.findings += inside.findings
            return inner
        if isinstance(best, str):
            context.declined(best)
            return jaxpr
        if not best.is_possible or tiles is None or scope.within("scan", "while", "cond", "remat2"):
            if not _report_mixers(best, context):
                context.declined(
                    "no stretch of independent rows would lower the peak enough",
                    hint=None if tiles else _FORCE,
                )
            return jaxpr
    for _ in range(_MOST_STRETCHES):
        jaxpr = _rewrite(best, context)
        timeline = Timeline(Graph(jaxpr))
        at_peak = jaxpr.eqns[timeline.peak_index]
        if not any(var in untiled for var in at_peak.outvars):
            break  # The peak is in what was just tiled.
        best = plan_for(timeline)
        if isinstance(best, str) or not best.pays:
            break
    return jaxpr


def _has_idle_axis(jaxpr: ClosedJaxpr) -> bool:
    """Whether a checked `shard_map` splits no input over one of its axes, as `spmd_axis_name` needs."""
    arrays = filter(is_array, jaxpr.jaxpr.invars)
    used = {axis for var in arrays for axis in compat.varying_axes(var.aval)}
    mesh = jax.sharding.get_abstract_mesh()
    idle = [axis for axis in mesh.manual_axes if axis not in used and mesh.shape[axis] > 1]
    return compat.checks_varying_axes() and bool(idle)


def _rewrite(chosen: Plan, context: Context) -> ClosedJaxpr:
    stretch = chosen.candidate.stretch
    if chosen.split:
        local = dataclasses.replace(context, in_shardings=())
        tile_shard = lambda shard: _tile(shard, Scope(), chosen.tiles, local)
        fun = shard_by_shard(stretch, chosen.split, tile_shard)
        context.applied(f"each of {chosen.split.shards} shards tiles its own rows")
    else:
        fun = tile_loop(stretch, chosen.tiles)
        largest = max((v for v, part in stretch.parts.items() if type(part) is int), key=nbytes)
        context.applied(
            f"{len(stretch.flows)} equations take their {stretch.rows} rows in "
            f"{min(chosen.tiles, stretch.rows)} tiles; the largest value was "
            f"{largest.aval.str_short(short_dtypes=True)}",
            stretch.graph.eqns[stretch.graph.producer[largest]],
        )
    _report_mixers(chosen, context)
    edit = Edit(stretch.graph)
    group, inputs = stretch.flows.keys(), inputs_of(stretch)
    if derivatives_differ(stretch):
        fun = with_derivative_of(as_function(stretch.graph, group, inputs, stretch.outputs), fun)
    edit.replace(group, fun, inputs, stretch.outputs)
    return edit.finish()


def _report_mixers(chosen: Plan, context: Context) -> bool:
    found = mixers(chosen.candidate.stretch.graph, chosen.candidate.spread)
    for eqn in found:
        if not can_cut(eqn):
            reason = "an unreduced or reduced value, or a change of axis types, ends a stretch"
            context.declined(reason, eqn)
            continue
        if cause := purity.why_opaque(eqn):
            context.declined(f"{cause}, which ends a stretch", eqn)
            continue
        hint = "only work that treats each row on its own can share a tile"
        context.declined(f"{eqn.primitive.name} mixes the rows, which ends a stretch", eqn, hint)
    return bool(found)
