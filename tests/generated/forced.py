"""The rewrites of a limit, forced onto programs that are far too small to need them."""

import dataclasses

from jaxfuse import SkipMasked
from jaxfuse.ir import inline_calls, size, walk
from jaxfuse.transforms.recompute.across import RecomputeAcross
from jaxfuse.transforms.recompute.unrolled import FLOPS_PER_BYTE, RecomputeUnrolled
from jaxfuse.transforms.residuals import can_repeat
from jaxfuse.transforms.scan_residuals import rewrite_scan_residuals
from jaxfuse.transforms.segments import in_segments
from jaxfuse.transforms.tile_rows.regions import TileRegions


@dataclasses.dataclass(frozen=True)
class Recompute:
    """Both kinds of recomputation, at one price."""

    flops_per_byte: float = FLOPS_PER_BYTE[-1]
    share: float = 1

    def run(self, jaxpr, context):
        across = RecomputeAcross(self.flops_per_byte).run(jaxpr, context)
        return RecomputeUnrolled(self.flops_per_byte, self.share).run(across, context)


@dataclasses.dataclass(frozen=True)
class TinyRegions:
    """`ranks` count down from the largest size of value in the program."""

    ranks: tuple[int, ...]
    tile_bytes: int

    def run(self, jaxpr, context):
        sizes = sorted({size(var) for eqn, _ in walk(jaxpr) for var in eqn.outvars}, reverse=True)
        chosen = tuple(sizes[rank] for rank in self.ranks if rank < len(sizes))
        return TileRegions(chosen, self.tile_bytes).run(jaxpr, context)


@dataclasses.dataclass(frozen=True)
class ShortSegments:
    steps: int

    def run(self, jaxpr, context):
        def rewrite(stacks, scope):
            writer, _ = stacks.loops
            return (
                in_segments(stacks, self.steps) if all(map(can_repeat, writer.body.eqns)) else None
            )

        segmented = rewrite_scan_residuals(flat := inline_calls(jaxpr), rewrite, inside=False)
        return jaxpr if segmented is flat else segmented


@dataclasses.dataclass(frozen=True)
class SkipAsOnAGpu:
    """With a branch in place of each loop."""

    title = "SkipMasked"

    def run(self, jaxpr, context):
        return SkipMasked("always").run(jaxpr, dataclasses.replace(context, platform="gpu"))
