"""`jax.jit` for training steps, plus the whole-step rewrites that XLA leaves undone."""

from jaxfuse.conditional import conditional_block
from jaxfuse.context import Context, Pass
from jaxfuse.errors import JaxfuseError, JaxfuseWarning, MemoryLimitError
from jaxfuse.fuse import fuse
from jaxfuse.offline import offline_devices
from jaxfuse.passes import (
    ChainUpdates,
    FuseElementwise,
    ReleaseBuffers,
    SafeWhere,
    SelectToCond,
    TileRows,
    default_passes,
)
from jaxfuse.report import Report

__all__ = [
    "ChainUpdates",
    "Context",
    "FuseElementwise",
    "JaxfuseError",
    "JaxfuseWarning",
    "MemoryLimitError",
    "Pass",
    "ReleaseBuffers",
    "Report",
    "SafeWhere",
    "SelectToCond",
    "TileRows",
    "conditional_block",
    "default_passes",
    "fuse",
    "offline_devices",
]
