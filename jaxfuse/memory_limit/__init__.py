"""`memory_limit`: the step is tiled and recomputed until its compiled peak fits."""

from jaxfuse.memory_limit.levers import Ladder
from jaxfuse.memory_limit.search import fit
from jaxfuse.memory_limit.sizes import device_memory, parse_limit

__all__ = ["Ladder", "device_memory", "fit", "parse_limit"]
