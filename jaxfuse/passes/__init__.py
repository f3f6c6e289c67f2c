"""The rewrites, one module or folder each."""

from jaxfuse.context import Pass
from jaxfuse.passes.chain_updates import ChainUpdates
from jaxfuse.passes.coalesce_collectives import CoalesceCollectives
from jaxfuse.passes.fuse_elementwise import FuseElementwise
from jaxfuse.passes.release_buffers import ReleaseBuffers
from jaxfuse.passes.safe_where import SafeWhere
from jaxfuse.passes.select_to_cond import SelectToCond
from jaxfuse.passes.tile_rows import TileRows

__all__ = [
    "ChainUpdates",
    "CoalesceCollectives",
    "FuseElementwise",
    "ReleaseBuffers",
    "SafeWhere",
    "SelectToCond",
    "TileRows",
    "default_passes",
]


def default_passes() -> tuple[Pass, ...]:
    """The passes that `fuse` runs unless told otherwise, in their order."""
    return (
        SelectToCond(),
        TileRows(),
        CoalesceCollectives(),
        ChainUpdates(),
        ReleaseBuffers(),
        FuseElementwise(),
    )
