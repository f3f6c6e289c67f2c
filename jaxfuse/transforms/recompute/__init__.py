"""The backward pass works residuals out again, or fetches them. `memory_limit` runs these."""

import dataclasses

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.transforms.recompute.across import RecomputeAcross, SegmentLoops
from jaxfuse.transforms.recompute.offload import Offload
from jaxfuse.transforms.recompute.unrolled import MOST_EFFORT, RecomputeUnrolled

__all__ = [
    "MOST_EFFORT",
    "Offload",
    "Recompute",
    "RecomputeAcross",
    "RecomputeUnrolled",
    "SegmentLoops",
]


@dataclasses.dataclass(frozen=True)
class Recompute:
    """Both kinds of recomputation, with one effort."""

    effort: float

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        across = RecomputeAcross(self.effort).run(jaxpr, context)
        return RecomputeUnrolled(self.effort).run(across, context)
