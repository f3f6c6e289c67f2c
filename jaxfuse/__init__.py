"""`jax.jit` for training steps, plus the whole-step rewrites that XLA leaves undone."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from jaxfuse.conditional import conditional_block
from jaxfuse.context import Context, Pass
from jaxfuse.cost.offline import offline_devices
from jaxfuse.errors import JaxfuseError, JaxfuseWarning, MemoryLimitError
from jaxfuse.filtering import filter_fuse
from jaxfuse.fuse import fuse
from jaxfuse.passes import (
    BatchRepeats,
    ChainUpdates,
    CoalesceCollectives,
    FoldScatters,
    FuseAttention,
    FuseElementwise,
    ReleaseBuffers,
    SafeWhere,
    SelectToCond,
    SimplifyProducts,
    SinkIntoLoops,
    SkipMasked,
    TileRows,
    default_passes,
)
from jaxfuse.report import Report
from jaxfuse.tuning import tune

if _TYPE_CHECKING:
    from jaxfuse import flax as flax

__all__ = [
    "BatchRepeats",
    "ChainUpdates",
    "CoalesceCollectives",
    "Context",
    "FoldScatters",
    "FuseAttention",
    "FuseElementwise",
    "JaxfuseError",
    "JaxfuseWarning",
    "MemoryLimitError",
    "Pass",
    "ReleaseBuffers",
    "Report",
    "SafeWhere",
    "SelectToCond",
    "SimplifyProducts",
    "SinkIntoLoops",
    "SkipMasked",
    "TileRows",
    "conditional_block",
    "default_passes",
    "filter_fuse",
    "fuse",
    "offline_devices",
    "tune",
]


def __getattr__(name: str) -> object:
    if name == "flax":  # Loaded on first use, since it imports Flax.
        return _importlib.import_module("jaxfuse.flax")
    raise AttributeError(f"module 'jaxfuse' has no attribute {name!r}")
