"""The rewrites, one module or folder each."""

from jaxfuse.context import Pass
from jaxfuse.passes.batch_repeats import BatchRepeats
from jaxfuse.passes.chain_updates import ChainUpdates
from jaxfuse.passes.coalesce_collectives import CoalesceCollectives
from jaxfuse.passes.fold_scatters import FoldScatters
from jaxfuse.passes.fuse_attention import FuseAttention
from jaxfuse.passes.fuse_elementwise import FuseElementwise
from jaxfuse.passes.release_buffers import ReleaseBuffers
from jaxfuse.passes.safe_where import SafeWhere
from jaxfuse.passes.select_to_cond import SelectToCond
from jaxfuse.passes.simplify_products import SimplifyProducts
from jaxfuse.passes.sink_into_loops import SinkIntoLoops
from jaxfuse.passes.skip_masked import SkipMasked
from jaxfuse.passes.tile_rows import TileRows

__all__ = [
    "BatchRepeats",
    "ChainUpdates",
    "CoalesceCollectives",
    "FoldScatters",
    "FuseAttention",
    "FuseElementwise",
    "ReleaseBuffers",
    "SafeWhere",
    "SelectToCond",
    "SimplifyProducts",
    "SinkIntoLoops",
    "SkipMasked",
    "TileRows",
    "default_passes",
]


def default_passes() -> tuple[Pass, ...]:
    """The passes that `fuse` runs unless told otherwise, in their order."""
    return (
        SelectToCond(),
        FoldScatters(),
        SinkIntoLoops(),
        FuseAttention(),
        SimplifyProducts(),
        SkipMasked(),
        TileRows(),
        CoalesceCollectives(),
        ChainUpdates(),
        BatchRepeats(),
        ReleaseBuffers(),
        FuseElementwise(),
    )
