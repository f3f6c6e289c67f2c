"""What one stage of a region would cost as a loop, and how many tiles that takes."""

import dataclasses
import functools
import math

from jaxfuse._jax import Atom, AxisName
from jaxfuse.analysis.axes import tiled_axes
from jaxfuse.analysis.regions import Stage
from jaxfuse.analysis.shardings import Shardings
from jaxfuse.analysis.tile_loops import accumulator_dtype
from jaxfuse.cost.partitioning import partition, resharding
from jaxfuse.cost.target import Target
from jaxfuse.cost.work import seconds_of_work, weighted_flops
from jaxfuse.ir import nbytes, size
from jaxfuse.ir.axis_rules import Partial

# What two loops cost, as a multiple of one with as many tiles.
_NESTING = 1.25
# Guesses: the part of a GPU's stated rate that products sustain, and the part of the shorter of moving
# and computing that the longer hides.
_SUSTAINED, _HIDDEN = 0.65, 0.9


@dataclasses.dataclass(frozen=True)
class StageCost:
    """On one device, if a tile of the largest value may take `tile_bytes`."""

    stage: Stage
    target: Target
    shardings: Shardings
    tile_bytes: float
    most_tiles: int

    @functools.cached_property
    def mesh_axes(self) -> tuple[AxisName, ...]:
        """Those that split the rows. Then the stage's first tiles are the shards."""
        eqns = self.stage.graph.eqns
        axes = [each for index, flow in self.stage.steps for each in tiled_axes(eqns[index], flow)]
        split = [(var, own) for var, axis in axes if (own := self.shardings.along(var, axis))]
        return max(split, key=lambda each: size(each[0]))[1] if split else ()

    @functools.cached_property
    def wanted_tiles(self) -> int:
        """The fewest that are small enough. Where there is a cache, as many as gain by it."""
        largest = max(map(self._bytes, self.stage.region.values))
        cached = max(self.target.fastest_tile_bytes, self._repeated_bytes / 2)
        return max(min(math.ceil(largest / min(self.tile_bytes, cached)), self.most_tiles), 1)

    @functools.cached_property
    def tiles(self) -> int:
        """Rows left over need a second copy of the stage, so a count that leaves none is better."""
        rows, wanted = self.stage.rows, min(self.wanted_tiles, self.stage.rows)
        return next((n for n in range(wanted, 2 * wanted) if rows % n == 0), wanted)

    @property
    def seconds(self) -> float:
        target, stage = self.target, self.stage
        work = 0.0
        for index, _ in stage.steps:
            eqn = stage.graph.eqns[index]
            shards = max(map(self.shardings.shards, (*eqn.invars, *eqn.outvars)))
            work += seconds_of_work(eqn, weighted_flops(eqn, target) / shards, target)
        work /= _SUSTAINED if target.compiler.fuses_into_products else 1
        if self.mesh_axes:
            return work
        # Too few rows leave the rest to an inner loop, which has accumulators of its own.
        trips = self.tiles if self.tiles >= self.wanted_tiles else self.wanted_tiles * _NESTING
        moving = trips * self._repeated_bytes / target.bandwidth
        if target.compiler.fuses_into_products:  # A product adds to its total while it computes.
            moving -= _HIDDEN * min(moving, work)
        return (
            work
            + moving
            + trips * (target.launch_seconds + self._repeated_traffic / target.link_bandwidth)
        )

    def _bytes(self, atom: Atom) -> int:
        return nbytes(atom) // self.shardings.shards(atom)

    @functools.cached_property
    def _repeated_bytes(self) -> float:
        """Each tile reads what has no rows again, and adds to each sum over them."""
        whole = sum(self._bytes(var) for var, axis in self.stage.inputs if axis is None)
        sums = sum(
            size(var) // self.shardings.shards(var) * accumulator_dtype(var, part).itemsize
            for var, part in self.stage.outputs.items()
            if isinstance(part, Partial)
        )
        return whole + 3 * sums

    @property
    def _repeated_traffic(self) -> float:
        """The collectives on those values, which don't shrink with the tile."""
        sent = 0.0
        for index, flow in self.stage.steps if self.shardings else ():
            eqn = self.stage.graph.eqns[index]
            if plan := partition(eqn, self.shardings):
                for atom, part, spec in zip(eqn.invars, flow.operands, plan.operands):
                    if part is None:
                        _, times = resharding(self.shardings[atom], spec, self.shardings)
                        sent += times * self._bytes(atom)
                if plan.summed and isinstance(flow.results[0], Partial):
                    sent += 2 * nbytes(eqn.outvars[0])
        return sent
