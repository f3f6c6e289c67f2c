"""Tiling and recomputing together: each loop of a region is a loop that makes its own tiles.

s:f32[N,N] = softmax (q @ k.T)          o = scan over tiles of q:  softmax (q[tile] @ k.T) @ v
o = s @ v                         ->    ...
...                                     dv = scan over tiles of q, from zeros:
dv = s.T @ do                               dv += (softmax (q[tile] @ k.T)).T @ do[tile]
"""

import dataclasses
import functools
import graphlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Var

from jaxfuse import _jax
from jaxfuse.analysis.regions import MOST_LOOPS, NEGLIGIBLE, RegionLoop, Regions
from jaxfuse.analysis.sensitivity import Surroundings
from jaxfuse.analysis.shardings import Shardings, without
from jaxfuse.analysis.ties import Ties
from jaxfuse.arguments import format_flops
from jaxfuse.context import Context, shardings_in, target_of
from jaxfuse.cost import Estimate, Target
from jaxfuse.cost.tiling import LoopCost, dividing_count
from jaxfuse.cost.work import flops
from jaxfuse.ir import Graph, Scope, bodies, descend, inline_calls, size, walk
from jaxfuse.ir.scopes import rewrite_bodies
from jaxfuse.objective import Objective
from jaxfuse.transforms.actions import Action, Finder, Forced, power_of_two
from jaxfuse.transforms.preparing.calls import with_solves_opened
from jaxfuse.transforms.preparing.masks import with_masks_inside
from jaxfuse.transforms.preparing.products import with_small_left_factors
from jaxfuse.transforms.preparing.twins import with_twins_merged
from jaxfuse.transforms.shards import shard_by_shard
from jaxfuse.transforms.splicing import Edit, FlatFunction
from jaxfuse.transforms.tile_loop import splice, tile_loop
from jaxfuse.transforms.tile_rows.calls import with_calls_opened
from jaxfuse.transforms.tile_rows.sharding import split_for, why_no_tiles
from jaxfuse.transforms.tile_rows.transposes import with_fewer_transposes

# Loops and `shard_map`s around one tile, and the tiles of one region.
_MOST_LEVELS, _MOST_TILES = 5, 1024
# The sizes of value that are tiled at most, and those that are tried at one peak.
_MOST_REGIONS, _TRIED_AT_A_PEAK = 6, 3
# While regions are chosen, a tile takes this part of the aim. It may be doubled so many times later.
_FIRST_TILE, _DOUBLINGS = 1 / 64, 7


@dataclasses.dataclass(frozen=True)
class TileRegions(Forced):
    """Has the values of some sizes, and those around them, exist only a tile at a time.

    Attributes:
        elements: The sizes, in whole arrays' elements.
        tile_bytes: What a tile of the largest value may take on a device.
        with_loops: Whether a region may hold a loop, all of whose steps then run for each tile.
    """

    elements: tuple[int, ...] = ()
    tile_bytes: float = math.inf
    with_loops: bool = True

    name, hint, aim, resort = "tiling", "TileRows(tiles=N) tiles anyway", "memory", 2

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [dataclasses.replace(self, elements=(each,)) for each in self.elements]

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterator[Finder]:
        """With the values that take the most at the peak, or failing that in smaller tiles."""
        tile = self.tile_bytes if self.elements else power_of_two(_FIRST_TILE * aim)
        sizes = [n for n in estimate.timeline.heaviest_sizes(2 * tile) if n not in self.elements]
        for elements in sizes[: _TRIED_AT_A_PEAK * (len(self.elements) < _MOST_REGIONS)]:
            yield TileRegions((*self.elements, elements), tile)
        if (smaller := power_of_two(_FIRST_TILE * estimate.temporary_bytes)) < tile:
            yield TileRegions(self.elements, smaller)

    def milder(self) -> Sequence[Sequence[Finder]]:
        but = functools.partial(dataclasses.replace, self)
        fewer = [[but(elements=tuple(n for n in self.elements if n != m))] for m in self.elements]
        larger = [but(tile_bytes=self.tile_bytes * 2**n) for n in range(_DOUBLINGS, 0, -1)]
        return [*fewer, [but(with_loops=False)], larger]

    def resized(self, sizes: Callable[[int], Iterable[int]], finer: int) -> Action:
        elements = dict.fromkeys(new for old in self.elements for new in sizes(old))
        return TileRegions(tuple(elements), self.tile_bytes / finer, self.with_loops)

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        for elements in self.elements:
            ready = jaxpr if context.nested else descend(jaxpr, with_solves_opened)
            ready = with_masks_inside(descend(ready, with_twins_merged), elements / NEGLIGIBLE)
            shardings = shardings_in(context, ready)
            settings = self.tile_bytes, self.with_loops, target_of(context)
            tiler = _Tiler(elements, *settings, shardings, context)
            tiled = tiler.everywhere(ready, Scope(), Surroundings(nested=context.nested))
            jaxpr = jaxpr if tiled is ready else tiled
        return jaxpr


@dataclasses.dataclass(frozen=True)
class _Tiler:
    """Inside a loop or a shard that it made, a tiler of the next `level` cuts the tile further."""

    elements: int
    tile_bytes: float
    with_loops: bool
    target: Target
    shardings: Shardings
    context: Context
    level: int = 0
    most_tiles: int = _MOST_TILES
    # The tiles of each loop that was made for the loop in hand, at any level.
    counts: list[int] = dataclasses.field(default_factory=list)
    # For each region inside those loops, how many loops make it.
    inner_loops: list[int] = dataclasses.field(default_factory=list)

    def everywhere(self, jaxpr: ClosedJaxpr, scope: Scope, around: Surroundings) -> ClosedJaxpr:
        if not any(size(var) == self.elements for eqn, _ in walk(jaxpr) for var in eqn.outvars):
            return jaxpr
        untiled = {body.jaxpr for eqn in jaxpr.eqns for body in bodies(eqn)}
        ties = Ties(Graph(jaxpr), around)
        if reason := why_no_tiles(jaxpr, scope, self.shardings, self.context):
            self.context.declined(reason)
        else:
            jaxpr = self.tile(ties, scope.trips)

        def inside(body: ClosedJaxpr, own: Scope) -> ClosedJaxpr:
            if body.jaxpr not in untiled:
                return body
            return self.everywhere(body, own, ties.around(body.jaxpr.outvars, own.parents[-1]))

        return rewrite_bodies(jaxpr, scope, inside)

    def tile(self, ties: Ties, trips: int = 1) -> ClosedJaxpr:
        jaxpr = ties.graph.jaxpr
        regions, plans = self._plan(ties)
        if not all(plans) or not regions.is_complete:
            opened = with_calls_opened(jaxpr, self.elements / 2)
            if opened is not jaxpr:
                self.shardings.extend(opened)
                regions, plans = self._plan(Ties(Graph(opened), ties.surroundings))
        if not all(plans) and not regions.obstacles:
            # Weights that are nearly as large may have joined, and a tile needs all of them.
            narrow = self._plan(ties, is_narrow=True)
            regions, plans = narrow if narrow[1] and all(narrow[1]) else (regions, plans)
        graph = regions.graph
        for region in (each for each, plan in zip(regions.found, plans) if not plan):
            if not self.level:
                reason = f"no {MOST_LOOPS} loops over tiles could make {_type(region.largest)}"
                eqn = graph.eqns[graph.producer[region.largest]]
                if tie := regions.obstacles.get(region.largest):
                    reason, eqn = f"{_type(region.largest)} stays whole: {tie}", tie.test
                self.context.declined(reason, eqn)
        edit = Edit(graph)
        for loops in _without_cycles([each for each in plans if self._shrinks(each)], regions.bits):
            for loop in loops:
                if not self.level:
                    self.counts.clear()
                self._replace(edit, loop, regions.ties)
            if self.level:
                self.inner_loops.append(len(loops))
            else:
                self._report(loops, trips)
                self.inner_loops.clear()
        tiled = edit.finish()
        return jaxpr if tiled is graph.jaxpr else tiled

    def _plan(
        self, ties: Ties, is_narrow: bool = False
    ) -> tuple[Regions, list[Sequence[RegionLoop]]]:
        regions = Regions(ties, self.elements, self.with_loops, is_narrow)
        return regions, [regions.loops(region, self._price) for region in regions.found]

    def _cost(self, loop: RegionLoop) -> tuple[LoopCost, int]:
        """With the tiles that it wants, which may be more than it has rows."""
        cost = LoopCost(loop, self.target, self.shardings)
        return cost, min(cost.tiles_for(loop.region.values, self.tile_bytes), self.most_tiles)

    def _price(self, loop: RegionLoop) -> float:
        cost, wanted = self._cost(loop)
        return math.inf if cost.mesh_axes and not split_for(cost) else cost.seconds(wanted)

    def _shrinks(self, loops: Sequence[RegionLoop]) -> bool:
        return any(self._cost(loop)[1] > 1 for loop in loops)

    def _replace(self, edit: Edit, loop: RegionLoop, ties: Ties) -> None:
        (cost, wanted), around = self._cost(loop), ties.around(list(loop.outputs))
        if cost.mesh_axes and (split := split_for(cost)):
            # Weights are gathered once for a shard, and its sums are reduced once.
            specs = [without(self.shardings[var], split.axes) for var, _ in loop.inputs]
            elements = size(loop.region.largest) // split.shards
            fun = shard_by_shard(
                loop, split, 1, lambda own: self._deeper(own, specs, elements, around)
            )
        else:
            fun = self._in_tiles(loop, wanted, around)

        def at_the_sink(*args: jax.Array) -> Sequence[jax.Array]:
            with _jax.marked_like(loop.graph.eqns[max(loop.sinks)]):
                return fun(*args)

        splice(edit, loop, at_the_sink)

    def _in_tiles(self, loop: RegionLoop, wanted: int, around: Surroundings) -> FlatFunction:
        self.counts.append(tiles := dividing_count(loop.rows, wanted))
        inner = dataclasses.replace(self, most_tiles=self.most_tiles // tiles)
        specs = [self.shardings[var] for var, _ in loop.inputs]

        def within(tile: ClosedJaxpr, rows: int) -> ClosedJaxpr:
            elements = size(loop.region.largest) // loop.rows * rows
            if tiles < wanted:
                tile = inner._deeper(tile, specs, elements, around)
            if (compiler := self.target.compiler).transposes_left_factor:
                tile = with_fewer_transposes(tile, elements / 2)
                tile = with_small_left_factors(compiler.lopsided_factors, tile, Scope(), True)
            return tile

        return tile_loop(loop, tiles, within)

    def _deeper(
        self, part: ClosedJaxpr, specs: Sequence[tuple], elements: int, around: Surroundings
    ) -> ClosedJaxpr:
        if self.level + 1 == _MOST_LEVELS:
            return part
        shardings = self.shardings.of_part(part, [(), *specs])
        changes = {"elements": elements, "shardings": shardings, "level": self.level + 1}
        ties = Ties(Graph(inline_calls(part)), around)
        return dataclasses.replace(self, **changes).tile(ties)  # type: ignore[arg-type]

    def _report(self, loops: Sequence[RegionLoop], trips: int) -> None:
        graph, largest = loops[0].graph, loops[0].region.largest
        runs = Counter(index for loop in loops for index, _ in loop.steps)
        again = sum(flops(graph.eqns[index]) * (count - 1) for index, count in runs.items())
        work = again * trips // self.shardings.shards(largest)
        tiles = " x ".join(map(str, dict.fromkeys(self.counts))) or "each device's"
        message = f"{_type(largest)} is made in {tiles} tiles"
        if len(loops) > 1:
            message += f", and recomputed in {len(loops)} loops, for {format_flops(work)} more"
        elif (inner := max(self.inner_loops, default=1)) > 1:
            message += f", and recomputed in {inner} loops"
        self.context.applied(message, graph.eqns[graph.producer[largest]])


def _type(var: Var) -> str:
    return var.aval.str_short(short_dtypes=True)


def _without_cycles(
    plans: list[Sequence[RegionLoop]], bits: Mapping[int, int]
) -> Iterable[Sequence[RegionLoop]]:
    """Two regions may feed each other, so that each has a loop that would wait for the other's."""
    while True:
        done = {
            (number, at): sum(bits[index] for index in loop.sinks)
            for number, loops in enumerate(plans)
            for at, loop in enumerate(loops)
        }
        awaited = {(number, at): plans[number][at].awaited for number, at in done}
        waits = {key: [other for other in done if done[other] & awaited[key]] for key in done}
        try:
            graphlib.TopologicalSorter(waits).prepare()
        except graphlib.CycleError as error:
            del plans[max(error.args[1])[0]]
        else:
            return plans
