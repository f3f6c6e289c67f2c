"""Figures read from XLA's compiled program."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax

COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%\S+ = (.*?) ([a-z][\w-]*)\((.*)$", re.M)
CALLEES = re.compile(r"(?:body|condition|calls|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)")
TRIPS = re.compile(r'known_trip_count":\{"n":"(\d+)"')
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CONSTANT = re.compile(r"^\s*(?:ROOT )?%\S+ = (.*?) constant\(", re.M)
# Smaller constants are indices and coefficients, which end up in the code.
_LEAST_CONSTANT_BYTES = 128
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_LAUNCHES = ("fusion", "custom-call", "copy", "dot", "convolution")


@dataclasses.dataclass(frozen=True)
class Figures:
    """One compiled program, for each device and call. What a loop holds counts for each trip.

    A `while` of unknown length counts one trip, and a conditional counts all its branches.
    """

    peak_bytes: int
    temporary_bytes: int
    launches: int
    collectives: dict[str, int]
    collective_bytes: int
    collectives_in_loops: int
    host_bytes: int = 0


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Arguments, constants, outputs and temporaries, less the outputs that reuse an argument."""
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + _constant_bytes(compiled) + temporary_bytes(compiled)


def _constant_bytes(compiled: jax.stages.Compiled) -> int:
    """XLA's analysis counts a closed-over array only where JAX passes it as an argument."""
    sizes = map(result_bytes, _CONSTANT.findall(compiled.as_text() or ""))
    return sum(size for size in sizes if size >= _LEAST_CONSTANT_BYTES)


def temporary_bytes(compiled: jax.stages.Compiled) -> int:
    memory: Any = compiled.memory_analysis()
    return memory.temp_size_in_bytes


def host_bytes(compiled: jax.stages.Compiled) -> int:
    """The temporaries in pinned host memory."""
    return getattr(compiled.memory_analysis(), "host_temp_size_in_bytes", 0)


def read_figures(compiled: jax.stages.Compiled) -> Figures:
    launches = moved = looped = 0
    collectives: Counter[str] = Counter()
    for opcode, result, trips, in_loop in _executed(compiled.as_text() or ""):
        kind = opcode.removesuffix("-done")
        if opcode in _LAUNCHES:
            launches += trips
        elif kind in _COLLECTIVES:
            collectives[kind] += trips
            moved += trips * result_bytes(result)
            looped += trips * in_loop
    peak, temporaries = peak_bytes(compiled), temporary_bytes(compiled)
    return Figures(
        peak, temporaries, launches, dict(collectives), moved, looped, host_bytes(compiled)
    )


def _executed(text: str) -> Iterator[tuple[str, str, int, bool]]:
    """Each instruction's opcode, result type and trips, and whether it is in a loop."""
    found = COMPUTATION.findall(text)
    computations = {name: body for _, name, body in found}
    pending = [(name, 1, False) for entry, name, _ in found if entry]
    while pending:
        name, trips, in_loop = pending.pop()
        for result, opcode, rest in _INSTRUCTION.findall(computations[name]):
            yield opcode, result, trips, in_loop
            if opcode in ("while", "conditional", "call") or (
                opcode.endswith("-start") and opcode.removesuffix("-start") not in _COLLECTIVES
            ):
                known = TRIPS.search(rest)
                inner = trips * int(known[1]) if known else trips
                callees = re.findall(r"%[\w.-]+", " ".join(CALLEES.findall(rest)))
                pending += [(callee, inner, in_loop or opcode == "while") for callee in callees]


def result_bytes(result: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(dim) for dim in dims.split(",") if dim) // 8
        for bits, dims in _ARRAY.findall(result)
    )
