"""`TileRows`: large intermediates exist one tile of rows at a time.

h:f32[4096,V] = dot_general x w             dw = scan over 8 tiles, from zeros:
g:f32[4096,V] = softmax h             ->        h:f32[512,V] = dot_general x[tile] w
dw = dot_general x.T g                          dw += dot_general x[tile].T (softmax h)
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context, on_one_device, shardings_in, target_of
from jaxfuse.cost.tiling import LoopCost, dividing_count
from jaxfuse.ir import Graph, Scope, Site, descend, nbytes
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.preparing import prepared
from jaxfuse.transforms.shards import shard_by_shard
from jaxfuse.transforms.splicing import Edit
from jaxfuse.transforms.tile_loop import splice, tile_loop
from jaxfuse.transforms.tile_rows.candidates import Candidate
from jaxfuse.transforms.tile_rows.mixing import report_mixers
from jaxfuse.transforms.tile_rows.regions import TileRegions
from jaxfuse.transforms.tile_rows.sharding import split_for, why_no_tiles
from jaxfuse.transforms.tiles import CUSTOM_VJP_UNDER_TRANSFORMATION, holds_custom_vjp


class Cut(NamedTuple):
    """The loop along an axis of one of the results of the equation at `site`, or its core."""

    site: Site
    result: int
    axis: int
    is_core: bool
    tiles: int


@dataclasses.dataclass(frozen=True)
class TileAlong(Action):
    """No cut lies in a body that another one holds. Counts that were for other shapes are rounded up."""

    cuts: tuple[Cut, ...]
    is_resized: bool = False

    name, hint, aim = TileRegions.name, TileRegions.hint, "memory"

    def resized(self, sizes: Callable[[int], Iterable[int]], finer: int) -> Action:
        cuts = (Cut(*each) for each in self.cuts)
        return TileAlong(
            tuple(cut._replace(tiles=cut.tiles * finer) for cut in cuts), is_resized=True
        )

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        ready = prepared(jaxpr, context)
        shardings, cuts = shardings_in(context, ready), {c[0][:-1]: Cut(*c) for c in self.cuts}

        def tile(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            if not (cut := cuts.get(scope.path)):
                return body
            edit = Edit(graph := Graph(body))
            chosen = Candidate.along(graph, body.eqns[cut.site[-1]].outvars[cut.result], cut.axis)
            loop = (chosen.core() if cut.is_core else chosen).loop
            cost = LoopCost(loop, target_of(context), shardings, gathers=True)
            if why_no_tiles(body, scope, shardings, context) or obstacle_to(cost, scope, context):
                return body
            rows, largest = loop.rows // cost.shards, max(loop.tiled, key=nbytes)
            tiles = dividing_count(rows, cut.tiles) if self.is_resized else cut.tiles
            fun = tile_loop(loop, tiles)
            if cost.mesh_axes and (split := split_for(cost)):
                fun = shard_by_shard(loop, split, tiles)
                context.applied(f"each of {split.shards} shards tiles its own rows")
            context.applied(
                f"{len(loop.steps)} equations take their {rows} rows in {min(tiles, rows)} tiles; "
                f"the largest value was {largest.aval.str_short(short_dtypes=True)}",
                graph.eqns[graph.producer[largest]],
            )
            report_mixers(graph, chosen.spread, context)
            splice(edit, loop, fun)
            return edit.finish()

        return jaxpr if (tiled := descend(ready, tile)) is ready else tiled


def obstacle_to(cost: LoopCost, scope: Scope, context: Context) -> str | None:
    if context.nested and holds_custom_vjp(cost.loop):
        return CUSTOM_VJP_UNDER_TRANSFORMATION
    if on_one_device(context, scope) or not cost.shardings:
        return None
    if not cost.mesh_axes or cost.loop.rows % cost.shards or cost.loop.rows == cost.shards:
        return "no sharded dimension leaves each device several rows of its own"
    holds = "the work holds a while loop, shard_map or placement for the whole mesh"
    return None if split_for(cost) else holds
