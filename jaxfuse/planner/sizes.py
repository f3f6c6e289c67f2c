"""Reading the `memory_limit` argument."""

import math
import numbers
import re
from typing import Any

import humanfriendly

from jaxfuse.context import Context
from jaxfuse.cost.offline import offline_memory
from jaxfuse.errors import JaxfuseError

_PREFIXES = "[kmgtp]|kilo|mega|giga|tera|peta|kibi|mebi|gibi|tebi|pebi"
_SIZE = re.compile(rf"\d*\.?\d+\s*([kmgtp]i?b?|b|({_PREFIXES})?bytes?)?")


def parse_limit(limit: Any) -> int | str | None:
    """Bytes, `"auto"` or `None`."""
    forms = 'a number of bytes, a size such as "16GiB", or "auto"'
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, str | numbers.Real):
        raise TypeError(f"memory_limit must be {forms}, but got {limit!r}")
    size: Any = limit
    if isinstance(limit, str):
        if (text := limit.strip().lower()) == "auto":
            return "auto"
        # The library goes by a unit's first letter, so it would take "16 grams", and misread "16Gi".
        if not _SIZE.fullmatch(text):
            raise ValueError(f"memory_limit must be {forms}, but got {limit!r}")
        size = humanfriendly.parse_size("0" + text + "b" * text.endswith("i"))
    if not 1 <= size < math.inf:
        raise ValueError(f"memory_limit must be at least one byte, and finite, but got {limit!r}")
    return int(size)


def device_memory(context: Context) -> int:
    """What `"auto"` stands for."""
    for device in context.devices or ():
        if known := offline_memory(device):
            return known
        is_local = device.process_index == device.client.process_index()
        if is_local and "bytes_limit" in (stats := device.memory_stats() or {}):
            return stats["bytes_limit"]
    raise JaxfuseError(
        f'memory_limit="auto" needs a device that reports its size, and this {context.platform} '
        'device doesn\'t. Give a number, such as memory_limit="16GiB".'
    )
