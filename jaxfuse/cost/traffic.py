"""The bytes that each device sends in one call, read from a compiled program."""

import functools
import math
import re
from collections.abc import Callable

from jaxfuse.cost.compiled import CALLEES, COMPUTATION, TRIPS, result_bytes

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*)$", re.M)
_NAME = re.compile(r"%[\w.-]+")
# What a device sends on a ring of n, for each byte of the collective's result.
_SENT: dict[str, Callable[[int], float]] = {
    "all-gather": lambda n: (n - 1) / n,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "reduce-scatter": lambda n: n - 1,
}


def bytes_sent(text: str) -> float:
    """Loops count in full, or once if their length is unknown, and a conditional by its largest branch."""
    devices = max(map(int, re.findall(r"(?:num_partitions|replica_count)=(\d+)", text)), default=1)
    if devices == 1:
        return 0
    found = COMPUTATION.findall(text)
    computations = {name: body for _, name, body in found}

    @functools.cache
    def sent(computation: str) -> float:
        total, groups = 0.0, {}
        for name, result, opcode, rest in _INSTRUCTION.findall(computations[computation]):
            if opcode.removesuffix("-start") in _SENT:
                groups[name] = _group_size(rest, devices)
            if (kind := opcode.removesuffix("-done")) in _SENT:
                # Only the end of a pair has the bare result.
                start = name if opcode == kind else _NAME.findall(rest)[0]
                total += _SENT[kind](groups.get(start, devices)) * result_bytes(result)
            elif not opcode.endswith(("-done", "-update")):
                inner = [sent(each) for each in _NAME.findall(" ".join(CALLEES.findall(rest)))]
                trips = int(known[1]) if (known := TRIPS.search(rest)) else 1
                total += max(inner) if opcode == "conditional" else trips * sum(inner)
        return total

    return sum(sent(name) for entry, name, _ in found if entry)


def _group_size(instruction: str, devices: int) -> int:
    """XLA prints replica groups as lists, as an iota of [groups, size], or as axes of a mesh."""
    if found := re.search(r"replica_groups=\{\{([\d,]+)\}", instruction):
        return found[1].count(",") + 1
    if found := re.search(r"replica_groups=\[\d+,(\d+)\]", instruction):
        return int(found[1])
    if found := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", instruction):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", found[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", found[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return devices
