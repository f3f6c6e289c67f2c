"""The bytes that each device sends in one call, read from a compiled program."""

import math
import re
from functools import cache

from jaxfuse.cost.compiled import result_bytes

# What a device sends on a ring of n, for each byte of the collective's result.
SENT = {
    "all-gather": lambda n: (n - 1) / n,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "reduce-scatter": lambda n: n - 1,
}


def group_size(instruction, devices):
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


def bytes_sent(text):
    """Loops count in full, conditionals by their dearest branch."""
    devices = max(map(int, re.findall(r"(?:num_partitions|replica_count)=(\d+)", text)), default=1)
    computations = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    @cache
    def sent(computation):
        total, started = 0, {}
        for line in computations[computation].splitlines():
            name, shape, op, rest = re.match(
                r"\s*(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*)", line
            ).groups()
            if op.removesuffix("-start") in SENT:
                started[name] = group_size(rest, devices)
            if (
                kind := op.removesuffix("-done")
            ) in SENT:  # Only the end of a pair has the bare result.
                start = name if op == kind else re.search(r"%[\w.-]+", rest)[0]
                total += SENT[kind](started[start]) * result_bytes(shape)
            elif op == "while" and (
                each := sum(map(sent, re.findall(r"(?:body|condition)=(%[\w.-]+)", rest)))
            ):
                if not (trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)):
                    raise ValueError(f"{name} has collectives, but no known trip count")
                total += int(trips[1]) * each
            elif op == "conditional":
                branches = re.findall(
                    r"branch_computations=\{.*?\}|(?:true|false)_computation=\S+", rest
                )
                total += max(map(sent, re.findall(r"%[\w.-]+", " ".join(branches))))
            elif op in ("call", "fusion", "async-start", "call-start", "fusion-start"):
                total += sent(re.search(r"(?:calls|to_apply)=(%[\w.-]+)", rest)[1])
        return total

    return sent(re.search(r"^ENTRY (%\S+)", text, re.M)[1])
