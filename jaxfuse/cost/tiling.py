"""What a tile loop would cost on each device, worked out without building it."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom, AxisName
from jaxfuse.analysis.axes import tiled_axes
from jaxfuse.analysis.shardings import Shardings, without
from jaxfuse.analysis.tile_loops import TileLoop, accumulator_dtype
from jaxfuse.cost.model import Estimate
from jaxfuse.cost.partitioning import partition, resharding
from jaxfuse.cost.target import Target
from jaxfuse.cost.work import seconds_of_work, weighted_flops
from jaxfuse.ir import bodies, nbytes, size
from jaxfuse.ir.axis_rules import AxisRule, Partial

# What two loops cost, as a multiple of one with as many tiles.
_NESTING = 1.25
# Guesses: the part of a GPU's stated rate that products sustain, and the part of the shorter of moving
# and computing that the longer hides.
_SUSTAINED, _HIDDEN = 0.65, 0.9


@dataclasses.dataclass(frozen=True)
class LoopCost:
    """If it `gathers`, the mesh axes that split its weights split its rows too, and so it sends nothing."""

    loop: TileLoop
    target: Target
    shardings: Shardings
    gathers: bool = False

    @functools.cached_property
    def mesh_axes(self) -> tuple[AxisName, ...]:
        """Those that split the rows. Then the loop's first tiles are the shards."""
        eqns = self.loop.graph.eqns
        axes = [each for index, rule in self.loop.steps for each in tiled_axes(eqns[index], rule)]
        split = [(var, own) for var, axis in axes if (own := self.shardings.along(var, axis))]
        own = max(split, key=lambda each: size(each[0]))[1] if split else ()
        specs = (self.shardings[var] for var in self.loop.arguments if own and self.gathers)
        return tuple(
            dict.fromkeys([*own, *(axis for spec in specs for axes in spec for axis in axes)])
        )

    @property
    def shards(self) -> int:
        return self.shardings.count(self.mesh_axes)

    def tiles_for(self, values: Iterable[Var], tile_bytes: float) -> int:
        """The fewest that make these small enough. Where there is a cache, as many as gain by it."""
        cached = max(self.target.fastest_tile_bytes, self._repeated_bytes / 2)
        return max(math.ceil(max(map(self._bytes, values)) / min(tile_bytes, cached)), 1)

    def seconds(self, tiles: int) -> float:
        """Of the loop alone."""
        target, loop = self.target, self.loop
        work = 0.0
        for index, _ in loop.steps:
            eqn = loop.graph.eqns[index]
            shards = max(map(self.shardings.shards, (*eqn.invars, *eqn.outvars)))
            work += seconds_of_work(eqn, weighted_flops(eqn, target) / shards, target)
        work /= _SUSTAINED if target.compiler.fuses_into_products else 1
        if self.mesh_axes:
            return work
        # Too few rows leave the rest to an inner loop, which has accumulators of its own.
        trips = dividing_count(loop.rows, tiles) if tiles <= loop.rows else tiles * _NESTING
        moving = (trips * self._repeated_bytes + self._unused_bytes(trips)) / target.bandwidth
        if target.compiler.fuses_into_products:  # A product adds to its total while it computes.
            moving -= _HIDDEN * min(moving, work)
        return (
            work
            + moving
            + trips * (target.launch_seconds + self._repeated_traffic / target.link_bandwidth)
        )

    def _unused_bytes(self, trips: float) -> float:
        """A tile of a last axis that is narrower than a cache line moves the whole line."""
        eqns, line = self.loop.graph.eqns, self.target.line_bytes
        made = (zip(eqns[index].outvars, rule.results) for index, rule in self.loop.steps)
        cut = [var for pairs in made for var, axis in pairs if 0 < var.aval.ndim - 1 == axis]
        if not (widest := max(cut, key=nbytes, default=None)) or not size(widest):
            return 0
        row = nbytes(widest) * widest.aval.shape[-1] / size(widest)
        return self._bytes(widest) * max(min(line, row) * min(trips, self.loop.rows) / row - 1, 0)

    def _bytes(self, atom: Atom) -> int:
        return nbytes(atom) // self.shardings.shards(atom)

    def _in_a_shard(self, var: Var) -> int:
        """The elements of a value without rows. It is gathered for a shard, or summed after it."""
        return size(var) // math.prod(
            map(self.shardings.count, without(self.shardings[var], self.mesh_axes))
        )

    @functools.cached_property
    def _sums(self) -> list[int]:
        """The bytes of each value that is accumulated across tiles."""
        return [
            self._in_a_shard(var) * accumulator_dtype(var, part).itemsize
            for var, part in self.loop.outputs.items()
            if isinstance(part, Partial)
        ]

    @functools.cached_property
    def _whole_input_bytes(self) -> int:
        whole = (var for var, axis in self.loop.inputs if axis is None)
        return sum(nbytes(var) * self._in_a_shard(var) // max(size(var), 1) for var in whole)

    @property
    def _repeated_bytes(self) -> float:
        """Each tile reads what has no rows again, and adds to each sum over them."""
        return max(self._whole_input_bytes + 3 * sum(self._sums) - self._indexed_bytes, 0)

    @functools.cached_property
    def _indexed_bytes(self) -> int:
        """Of those, the tables of gathers and the totals of scatters. A tile touches only its own rows."""
        graph, loop = self.loop.graph, self.loop
        is_one = lambda at: graph.eqns[at].primitive.name in ("gather", "scatter-add")
        read = (var for var, axis in loop.inputs if axis is None)
        tables = [v for v in read if all(is_one(i) for i in graph.consumers(v) if i in loop.rules)]
        totals = [
            v
            for v, part in loop.outputs.items()
            if part is Partial.SUM and is_one(graph.producer[v])
        ]
        return sum(map(self._bytes, tables)) + 3 * sum(map(self._bytes, totals))

    @property
    def _repeated_traffic(self) -> float:
        """The collectives on those values, which don't shrink with the tile."""
        sent = 0.0
        for index, rule in self.loop.steps if self.shardings else ():
            eqn = self.loop.graph.eqns[index]
            if plan := partition(eqn, self.shardings):
                for atom, part, spec in zip(eqn.invars, rule.operands, plan.operands):
                    if part is None:
                        _, times = resharding(self.shardings[atom], spec, self.shardings)
                        sent += times * self._bytes(atom)
                if plan.summed and isinstance(rule.results[0], Partial):
                    sent += 2 * nbytes(eqn.outvars[0])
        return sent


@dataclasses.dataclass(frozen=True)
class Preview(LoopCost):
    """The program that `whole` is of, if a loop that repeats nothing took its equations' place."""

    whole: Estimate = dataclasses.field(kw_only=True)

    @property
    def shrinking_bytes(self) -> int:
        return self._footprint[0]

    def temporary_bytes(self, tiles: int) -> int:
        loop, shards, (shrinking, beside, elsewhere) = self.loop, self.shards, self._footprint
        made = [var for var in loop.arguments if var in loop.graph.producer]
        rows = [var for var, part in loop.outputs.items() if isinstance(part, int)]
        sums = sum(self._sums) + max(self._sums, default=0)
        gathered = self._whole_input_bytes - sum(
            self._bytes(v) for v, at in loop.inputs if at is None
        )
        held = sum(map(self._bytes, (*made, *rows))) + sums + gathered
        tile = shrinking // min(tiles, loop.rows // shards)
        return max(
            elsewhere, beside + held + tile, self.whole.timeline.gross_peak - shrinking + tile
        )

    def whole_seconds(self, tiles: int) -> float:
        """Each further tile moves the repeated bytes, and launches all anew."""
        target, timeline = self.target, self.whole.timeline
        launches = sum(k.launches for k in timeline.kernels if k.root.owner in self.loop.rules)
        each = self._repeated_bytes / target.bandwidth
        each += launches * (target.launch_seconds + target.wake_seconds)
        before, after = map(
            target.seconds_to_hold, (timeline.gross_peak, self.temporary_bytes(tiles))
        )
        return self.whole.seconds + (tiles - 1) * each - before + after

    @functools.cached_property
    def _footprint(self) -> tuple[int, int, int]:
        """The peaks of what tiling shrinks, of the rest beside it, and of the rest elsewhere."""
        loop, timeline = self.loop, self.whole.timeline
        inside = [
            at for at, kernel in enumerate(timeline.kernels) if kernel.root.owner in loop.rules
        ]
        if not inside:
            return 0, 0, timeline.gross_peak
        tiled = set(_tiled_values(loop.graph.eqns, loop.steps))
        border = {*loop.outputs, *loop.arguments}
        on_border = [each for each in timeline.buffers if each.value.var in border]
        internal = (
            each
            for each in timeline.buffers
            if each.owner in loop.rules and each.value.var not in border
            if isinstance(each.value.atom, Var) and each.value.atom in tiled
        )
        loops = [kernel for kernel in timeline.inner if kernel.root.owner in loop.rules]
        shrinking = timeline.live_of(internal, loops)
        rest = timeline.gross - shrinking - timeline.live_of(on_border)
        during, outside = slice(inside[0], inside[-1] + 1), timeline.gross.copy()
        outside[during] = 0
        return int(shrinking.max()), int(rest[during].max()), int(outside.max())


def _tiled_values(eqns: Sequence[JaxprEqn], steps: Iterable[tuple[int, AxisRule]]) -> Iterator[Var]:
    for index, rule in steps:
        yield from (var for var, _ in tiled_axes(eqns[index], rule))
        for body, inner in zip(bodies(eqns[index]), rule.inner):
            yield from _tiled_values(body.eqns, inner.items())


def dividing_count(rows: int, wanted: int) -> int:
    """Rows left over need a second copy of the equations, so a count that leaves none is better."""
    wanted = min(wanted, rows)
    return next((n for n in range(wanted, 2 * wanted) if rows % n == 0), wanted)
