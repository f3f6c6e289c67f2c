"""Tiling and recomputing together: each stage of a region is a loop that makes its own tiles.

s:f32[N,N] = softmax (q @ k.T)          o = scan over tiles of q:  softmax (q[tile] @ k.T) @ v
o = s @ v                         ->    ...
...                                     dv = scan over tiles of q, from zeros:
dv = s.T @ do                               dv += (softmax (q[tile] @ k.T)).T @ do[tile]
"""

import dataclasses
import graphlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse.analysis.regions import MOST_STAGES, NEGLIGIBLE, Regions, Stage
from jaxfuse.analysis.sensitivity import Surroundings
from jaxfuse.analysis.shardings import Shardings, without
from jaxfuse.analysis.ties import Ties
from jaxfuse.analysis.tile_loops import Stretch
from jaxfuse.arguments import format_flops
from jaxfuse.context import Context, on_one_device, shardings_in, target_of
from jaxfuse.cost import Target
from jaxfuse.cost.stages import StageCost
from jaxfuse.cost.work import flops
from jaxfuse.ir import Graph, Scope, bodies, descend, inline_calls, size, walk
from jaxfuse.ir.axis_rules import Part
from jaxfuse.ir.scopes import rewrite_bodies
from jaxfuse.transforms.shards import Split, runs_in_shard, shard_by_shard
from jaxfuse.transforms.splicing import Edit, FlatFunction, as_function, with_derivative_of
from jaxfuse.transforms.tile_loop import tile_loop
from jaxfuse.transforms.tile_rows.calls import with_calls_opened
from jaxfuse.transforms.tile_rows.masks import with_masks_inside
from jaxfuse.transforms.tile_rows.products import with_small_left_factors
from jaxfuse.transforms.tile_rows.sharding import has_idle_axis
from jaxfuse.transforms.tile_rows.transposes import with_fewer_transposes
from jaxfuse.transforms.tile_rows.twins import with_twins_merged
from jaxfuse.transforms.tiles import derivatives_differ, inputs_of

# Loops and `shard_map`s around one tile, and the tiles of one region.
_MOST_LEVELS, _MOST_TILES = 5, 1024


@dataclasses.dataclass(frozen=True)
class TileRegions:
    """Has the values of some sizes, and those around them, exist only a tile at a time.

    Args:
        elements: The sizes, in whole arrays' elements.
        tile_bytes: What a tile of the largest value may take on a device.
        with_loops: Whether a region may hold a loop, all of whose steps then run for each tile.
    """

    elements: tuple[int, ...]
    tile_bytes: float = math.inf
    with_loops: bool = True

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        for elements in self.elements:
            ready = with_masks_inside(descend(jaxpr, with_twins_merged), elements / NEGLIGIBLE)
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
    # The tiles of each loop that was made for the stage in hand, at any level.
    counts: list[int] = dataclasses.field(default_factory=list)
    # For each region inside those loops, how many loops make it.
    inner_loops: list[int] = dataclasses.field(default_factory=list)

    def everywhere(self, jaxpr: ClosedJaxpr, scope: Scope, around: Surroundings) -> ClosedJaxpr:
        if not any(size(var) == self.elements for eqn, _ in walk(jaxpr) for var in eqn.outvars):
            return jaxpr
        untiled = {body.jaxpr for eqn in jaxpr.eqns for body in bodies(eqn)}
        ties = Ties(Graph(jaxpr), around)
        if reason := self._obstacle(jaxpr, scope):
            self.context.declined(reason)
        else:
            jaxpr = self.tile(ties, scope.trips)

        def inside(body: ClosedJaxpr, own: Scope) -> ClosedJaxpr:
            if body.jaxpr not in untiled:
                return body
            return self.everywhere(body, own, ties.around(body.jaxpr.outvars, own.parents[-1]))

        return rewrite_bodies(jaxpr, scope, inside)

    def _obstacle(self, jaxpr: ClosedJaxpr, scope: Scope) -> str | None:
        context = self.context
        if context.nested and has_idle_axis(jaxpr):
            return (
                "a vmap around the step may take an idle mesh axis, and JAX can't batch a loop so"
            )
        named = all(isinstance(s, jax.NamedSharding | None) for s in context.in_shardings)
        if not on_one_device(context, scope) and (context.devices is None or not named):
            return "the shardings of the rows can't be seen here"
        return None if self.shardings.has_one_mesh else "the step's values lie on two meshes"

    def tile(self, ties: Ties, trips: int = 1) -> ClosedJaxpr:
        jaxpr = ties.graph.jaxpr
        regions, plans = self._plan(ties)
        if not all(plans) or not regions.is_complete:
            opened = with_calls_opened(jaxpr, self.elements / 2)
            if opened is not jaxpr:
                self.shardings.extend(opened)
                regions, plans = self._plan(Ties(Graph(opened), ties.surroundings))
        graph = regions.graph
        for region in (each for each, plan in zip(regions.found, plans) if not plan):
            if not self.level:
                reason = f"no {MOST_STAGES} loops over tiles could make {_type(region.largest)}"
                eqn = graph.eqns[graph.producer[region.largest]]
                if tie := regions.obstacles.get(region.largest):
                    reason, eqn = f"{_type(region.largest)} stays whole: {tie}", tie.test
                self.context.declined(reason, eqn)
        edit = Edit(graph)
        for stages in _without_cycles(
            [each for each in plans if self._shrinks(each)], regions.bits
        ):
            for stage in stages:
                if not self.level:
                    self.counts.clear()
                self._replace(edit, stage, regions.ties)
            if self.level:
                self.inner_loops.append(len(stages))
            else:
                self._report(stages, trips)
                self.inner_loops.clear()
        tiled = edit.finish()
        return jaxpr if tiled is graph.jaxpr else tiled

    def _plan(self, ties: Ties) -> tuple[Regions, list[Sequence[Stage]]]:
        regions = Regions(ties, self.elements, self.with_loops)
        return regions, [regions.stages(region, self._price) for region in regions.found]

    def _cost(self, stage: Stage) -> StageCost:
        return StageCost(stage, self.target, self.shardings, self.tile_bytes, self.most_tiles)

    def _price(self, stage: Stage) -> float:
        cost = self._cost(stage)
        if cost.mesh_axes and not self._can_split(stage, cost):
            return math.inf
        return cost.seconds

    def _can_split(self, stage: Stage, cost: StageCost) -> bool:
        """A `shard_map` that checks varying axes takes none inside it that doesn't."""
        checked = jax.sharding.get_abstract_mesh().manual_axes and _jax.checks_varying_axes()
        divides = stage.rows % self.shardings.count(cost.mesh_axes) == 0
        whole = Stretch(stage.graph, stage.rows, dict(stage.steps))
        return divides and not checked and runs_in_shard(whole)

    def _shrinks(self, stages: Sequence[Stage]) -> bool:
        return any(self._cost(stage).wanted_tiles > 1 for stage in stages)

    def _replace(self, edit: Edit, stage: Stage, ties: Ties) -> None:
        stretch, results = _on_its_own(stage)
        cost, inputs = self._cost(stage), inputs_of(stretch)
        around = ties.around([results[var] for var in stretch.outputs])
        fun = (self._in_shards if cost.mesh_axes else self._in_tiles)(stage, stretch, cost, around)
        if derivatives_differ(stretch):
            whole = as_function(stretch.graph, stretch.rules.keys(), inputs, stretch.outputs)
            fun = with_derivative_of(whole, fun)
        last = stage.graph.eqns[max(stage.sinks)]

        def at_the_sink(*args: jax.Array) -> Sequence[jax.Array]:
            with _jax.marked_like(last):
                return fun(*args)

        edit.replace(stage.sinks.keys(), at_the_sink, inputs, [results[v] for v in stretch.outputs])

    def _in_tiles(
        self, stage: Stage, stretch: Stretch, cost: StageCost, around: Surroundings
    ) -> FlatFunction:
        self.counts.append(cost.tiles)
        inner = dataclasses.replace(self, most_tiles=self.most_tiles // cost.tiles)
        specs = [self.shardings[var] for var, _ in stretch.inputs]

        def within(tile: ClosedJaxpr, rows: int) -> ClosedJaxpr:
            elements = size(stage.region.largest) // stage.rows * rows
            if cost.tiles < cost.wanted_tiles:
                tile = inner._deeper(tile, specs, elements, around)
            if (compiler := self.target.compiler).transposes_left_factor:
                tile = with_fewer_transposes(tile, elements / 2)
                tile = with_small_left_factors(compiler.lopsided_factors, tile, Scope(), True)
            return tile

        return tile_loop(stretch, cost.tiles, within)

    def _in_shards(
        self, stage: Stage, stretch: Stretch, cost: StageCost, around: Surroundings
    ) -> FlatFunction:
        """Weights are gathered once for a shard, and its sums are reduced once."""
        shardings, axes = self.shardings, cost.mesh_axes
        assert shardings.mesh is not None
        specs = [without(shardings[var], axes) for var, _ in stretch.inputs]
        elements = size(stage.region.largest) // shardings.count(axes)
        within = lambda shard: self._deeper(shard, specs, elements, around)
        return shard_by_shard(stretch, Split.beside_others(shardings.mesh, axes), within)

    def _deeper(
        self, part: ClosedJaxpr, specs: Sequence[tuple], elements: int, around: Surroundings
    ) -> ClosedJaxpr:
        if self.level + 1 == _MOST_LEVELS:
            return part
        shardings = self.shardings.of_part(part, [(), *specs])
        changes = {"elements": elements, "shardings": shardings, "level": self.level + 1}
        ties = Ties(Graph(inline_calls(part)), around)
        return dataclasses.replace(self, **changes).tile(ties)  # type: ignore[arg-type]

    def _report(self, stages: Sequence[Stage], trips: int) -> None:
        graph, largest = stages[0].graph, stages[0].region.largest
        runs = Counter(index for stage in stages for index, _ in stage.steps)
        again = sum(flops(graph.eqns[index]) * (count - 1) for index, count in runs.items())
        work = again * trips // self.shardings.shards(largest)
        tiles = " x ".join(map(str, dict.fromkeys(self.counts))) or "each device's"
        message = f"{_type(largest)} is made in {tiles} tiles"
        if len(stages) > 1:
            message += f", and recomputed in {len(stages)} loops, for {format_flops(work)} more"
        elif (loops := max(self.inner_loops, default=1)) > 1:
            message += f", and recomputed in {loops} loops"
        self.context.applied(message, graph.eqns[graph.producer[largest]])


def _type(var: Var) -> str:
    return var.aval.str_short(short_dtypes=True)


def _without_cycles(
    plans: list[Sequence[Stage]], bits: Mapping[int, int]
) -> Iterable[Sequence[Stage]]:
    """Two regions may feed each other, so that each has a loop that would wait for the other's."""
    while True:
        done = {
            (number, at): sum(bits[index] for index in stage.sinks)
            for number, stages in enumerate(plans)
            for at, stage in enumerate(stages)
        }
        awaited = {(number, at): plans[number][at].awaited for number, at in done}
        waits = {key: [other for other in done if done[other] & awaited[key]] for key in done}
        try:
            graphlib.TopologicalSorter(waits).prepare()
        except graphlib.CycleError as error:
            del plans[max(error.args[1])[0]]
        else:
            return plans


def _on_its_own(stage: Stage) -> tuple[Stretch, dict[Var, Var]]:
    """A copy of the stage as a whole jaxpr, and for each of its results the original."""
    copies: dict[tuple[Var, Part], Var] = {}
    eqns: list[JaxprEqn] = []
    results: dict[Var, Var] = {}
    for index, rule in stage.steps:
        eqn = stage.graph.eqns[index]
        operands = [
            copies.get((atom, part if isinstance(part, int) else None), atom)
            if isinstance(atom, Var)
            else atom
            for atom, part in zip(eqn.invars, rule.operands)
        ]
        fresh = [Var(var.aval) for var in eqn.outvars]
        eqns.append(_jax.with_variables(eqn, operands, fresh))
        copies.update(zip(zip(eqn.outvars, rule.results), fresh))
        if stage.sinks.get(index) is rule:
            results.update(
                (new, old) for new, old in zip(fresh, eqn.outvars) if old in stage.outputs
            )
    inputs = list(dict.fromkeys(var for var, _ in stage.inputs))
    graph = Graph(_jax.detached(stage.graph.jaxpr, eqns, inputs, [*results]))
    rules = {at: rule for at, (_, rule) in enumerate(stage.steps)}
    return Stretch(graph, stage.rows, rules), results
