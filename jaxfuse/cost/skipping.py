"""What a loop over the kept rows would cost on each device, worked out without building it."""

import dataclasses
import functools
from collections.abc import Sequence

from jaxfuse.analysis.tile_loops import TileLoop, accumulator_dtype
from jaxfuse.cost.target import Target
from jaxfuse.cost.work import seconds_of_work, weighted_flops
from jaxfuse.ir import Family, nbytes, rule_for, size
from jaxfuse.ir.axis_rules import Partial

# A tile holds about so many values as large as its largest.
_ALIVE = 3
_LAUNCHING = Family.CONTRACTION, Family.REDUCTION, Family.UPDATE


@dataclasses.dataclass(frozen=True)
class SkipCost:
    """Of all the loops of one mask. Its rows come in `groups`, and are split into `shards`."""

    loops: Sequence[TileLoop]
    target: Target
    groups: int
    shards: int

    @property
    def rows(self) -> int:
        return self.loops[0].rows // self.shards

    @functools.cached_property
    def plain_seconds(self) -> float:
        """Of the same work on all rows, with no loop."""
        return self._work(list({index: None for loop in self.loops for index in loop.rules}))

    def seconds(self, tiles: int, kept: float) -> float:
        """If that share of the rows is kept. Half of the last tile is filled up with others."""
        return min(kept + 0.5 / tiles, 1) * (self._for_all_rows + tiles * self._each) + self._fixed

    def tile_bytes(self, tiles: int) -> float:
        largest = max(nbytes(var) for loop in self.loops for var in (*loop.tiled, *loop.outputs))
        return _ALIVE * largest / (self.groups * self.shards * tiles)

    def _work(self, positions: Sequence[int]) -> float:
        eqns = (self.loops[0].graph.eqns[index] for index in positions)
        each = (seconds_of_work(eqn, weighted_flops(eqn, self.target), self.target) for eqn in eqns)
        return sum(each) / self.shards

    @functools.cached_property
    def stored_bytes(self) -> float:
        made = (each for loop in self.loops for each in loop.outputs.items())
        return sum(nbytes(var) for var, part in made if isinstance(part, int)) / self.shards

    @functools.cached_property
    def _for_all_rows(self) -> float:
        read = sum(nbytes(v) for loop in self.loops for v, axis in loop.inputs if axis is not None)
        moved = 2 * (read / self.shards + self.stored_bytes) / self.target.bandwidth
        return self._work([index for loop in self.loops for index, _ in loop.steps]) + moved

    @functools.cached_property
    def _each(self) -> float:
        """For one more tile in each group, which reads the weights again and adds to each total."""
        target, moved, launches = self.target, 0, 0
        for loop in self.loops:
            sums = (each for each in loop.outputs.items() if isinstance(each[1], Partial))
            moved += sum(nbytes(var) for var, axis in loop.inputs if axis is None)
            moved += 3 * sum(
                size(var) * accumulator_dtype(var, part).itemsize for var, part in sums
            )
            launches += len(loop.inputs) + len(loop.outputs)
            launches += 2 * sum(
                rule_for(loop.graph.eqns[i]).family in _LAUNCHING for i in loop.rules
            )
        waiting = launches * (target.launch_seconds + target.wake_seconds)
        return moved / target.bandwidth + self.groups * waiting

    @property
    def _fixed(self) -> float:
        steering = self.groups * len(self.loops) * self.target.branch_seconds
        return self.stored_bytes / self.target.bandwidth + steering
