"""What a stretch would cost in tiles, read off the program's estimate without rewriting it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxfuse.analysis.axes import tiled_axes
from jaxfuse.analysis.tile_loops import Stretch, accumulator_dtype
from jaxfuse.cost.model import Estimate
from jaxfuse.cost.target import Target
from jaxfuse.ir import bodies, nbytes
from jaxfuse.ir.axis_rules import AxisRule, Partial


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A stretch of the program that `whole` is of, whose rows are split among `shards` devices."""

    stretch: Stretch
    whole: Estimate
    target: Target
    shards: int = 1

    @property
    def shrinking_bytes(self) -> int:
        return self._footprint[0]

    def temporary_bytes(self, tiles: int) -> int:
        stretch, (shrinking, beside, elsewhere) = self.stretch, self._footprint
        made = [var for var, _ in stretch.inputs if var in stretch.graph.producer]
        rows = [var for var in stretch.outputs if isinstance(stretch.parts[var], int)]
        border = sum(map(nbytes, (*made, *rows))) // self.shards
        gathered = self._whole_input_bytes * (self.shards - 1) // self.shards
        held = border + gathered + sum(self._sums) + max(self._sums, default=0)
        tile = shrinking // min(tiles, stretch.rows // self.shards)
        return max(
            elsewhere, beside + held + tile, self.whole.timeline.gross_peak - shrinking + tile
        )

    def seconds(self, tiles: int) -> float:
        """Each further tile reads the weights again, adds to their gradients, and launches all anew."""
        target, whole = self.target, self.whole
        traffic = (self._whole_input_bytes + 3 * sum(self._sums)) / target.bandwidth
        each = traffic + self._launches * (target.launch_seconds + target.wake_seconds)
        before, after = whole.timeline.gross_peak, self.temporary_bytes(tiles)
        saved = target.seconds_to_hold(before) - target.seconds_to_hold(after)
        return whole.seconds + (tiles - 1) * each - saved

    @functools.cached_property
    def _footprint(self) -> tuple[int, int, int]:
        """The peaks of what tiling shrinks, of the rest beside it, and of the rest elsewhere."""
        stretch, timeline = self.stretch, self.whole.timeline
        inside = [
            at for at, kernel in enumerate(timeline.kernels) if kernel.root.owner in stretch.rules
        ]
        if not inside:
            return 0, 0, timeline.gross_peak
        tiled = set(_tiled_values(stretch.graph.eqns, stretch.rules))
        border = {*stretch.outputs, *(var for var, _ in stretch.inputs)}
        on_border = [each for each in timeline.buffers if each.value.var in border]
        internal = (
            each
            for each in timeline.buffers
            if each.owner in stretch.rules and each.value.var not in border
            if isinstance(each.value.atom, Var) and each.value.atom in tiled
        )
        loops = [kernel for kernel in timeline.inner if kernel.root.owner in stretch.rules]
        shrinking = timeline.live_of(internal, loops)
        rest = timeline.gross - shrinking - timeline.live_of(on_border)
        during, outside = slice(inside[0], inside[-1] + 1), timeline.gross.copy()
        outside[during] = 0
        return int(shrinking.max()), int(rest[during].max()), int(outside.max())

    @functools.cached_property
    def _sums(self) -> list[int]:
        """The bytes of each value that is accumulated across tiles."""
        parts = self.stretch.parts
        return [
            var.aval.size * accumulator_dtype(var, parts[var]).itemsize
            for var in self.stretch.outputs
            if isinstance(parts[var], Partial)
        ]

    @functools.cached_property
    def _whole_input_bytes(self) -> int:
        return sum(nbytes(var) for var, axis in self.stretch.inputs if axis is None)

    @functools.cached_property
    def _launches(self) -> float:
        kernels = self.whole.timeline.kernels
        return sum(each.launches for each in kernels if each.root.owner in self.stretch.rules)


def _tiled_values(eqns: Sequence[JaxprEqn], rules: Mapping[int, AxisRule]) -> Iterator[Var]:
    for index, rule in rules.items():
        yield from (var for var, _ in tiled_axes(eqns[index], rule))
        for body, inner in zip(bodies(eqns[index]), rule.inner):
            yield from _tiled_values(body.eqns, inner)
