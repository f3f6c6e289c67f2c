"""`jax.jit` for training steps, plus the whole-step rewrites that XLA leaves undone."""

from jaxfuse.context import Context, Pass
from jaxfuse.errors import JaxfuseError, JaxfuseWarning, MemoryLimitError
from jaxfuse.fuse import fuse
from jaxfuse.offline import offline_devices
from jaxfuse.passes import default_passes
from jaxfuse.report import Report

__all__ = [
    "Context",
    "JaxfuseError",
    "JaxfuseWarning",
    "MemoryLimitError",
    "Pass",
    "Report",
    "default_passes",
    "fuse",
    "offline_devices",
]
