"""Which operations XLA fuses into one kernel, and so which values get a buffer."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable

from jaxfuse import _jax
from jaxfuse.cost.computation import Computation
from jaxfuse.cost.operations import Operation, Value
from jaxfuse.cost.target import Compiler
from jaxfuse.ir import Family

# These can be computed inside their readers.
_FUSES = frozenset(
    {Family.ARITHMETIC, Family.TRANSCENDENTAL, Family.RESHAPE, Family.BROADCAST, Family.INDEXING}
    | {Family.KEY}
)
# And these can compute their operands inside them.
_FUSES_OPERANDS = _FUSES | {Family.REDUCTION, Family.UPDATE}
# Counting kernels, and buffers that one reads, stops here. That keeps this linear.
_MOST_READERS, _MOST_SOURCES = 3, 32


@dataclasses.dataclass(eq=False, slots=True)
class Kernel:
    """An operation with all that is fused into it.

    Attributes:
        reads: The values in memory that it reads, each with the bytes that it reads of it.
        sources: For each operand of the root, the value in memory that it is, unless it is fused.
        flops: The elementwise work in it, beside the root's own.
        launches: For a loop or a branch, those of all its trips.
    """

    root: Operation
    reads: dict[Value, int]
    sources: list[Value]
    flops: float
    launches: float = 1


def fuse(computation: Computation, compiler: Compiler) -> tuple[list[Kernel], dict[Value, Value]]:
    """The kernels, and for each output the value in memory that it is."""
    readers = _readers(computation)
    returned = set(computation.outputs)
    wanted = _wanted_in_memory(computation, readers, compiler)
    sinks = _count_sinks(computation, readers, wanted)
    fused: dict[Value, tuple[dict[Value, int], float]] = {}
    views: dict[Value, Value] = {}
    kernels = []
    for operation in computation.operations:
        if not _is_used(operation, readers, returned):
            continue
        reads, work = _gather(operation, fused, views)
        if operation.family is Family.RESHAPE and operation.operands[0] not in fused:
            views[operation.results[0]] = next(iter(reads))
        elif operation.family in _FUSES and _is_fused(operation, reads, wanted, sinks, compiler):
            share = (work + operation.flops) / len(operation.results)
            fused.update(dict.fromkeys(operation.results, (reads, share)))
        else:
            kernels.append(
                Kernel(operation, reads, [views.get(v, v) for v in operation.operands], work)
            )
    return kernels, {value: views.get(value, value) for value in computation.outputs}


def _is_used(operation: Operation, read: Collection[Value], returned: Collection[Value]) -> bool:
    if operation.eqn and operation.eqn.effects and _jax.has_side_effects(operation.eqn):
        return True
    return any(each in read or each in returned for each in operation.results)


def _readers(computation: Computation) -> dict[Value, list[Operation]]:
    """Only those whose work is used."""
    readers: dict[Value, list[Operation]] = defaultdict(list)
    returned = set(computation.outputs)
    for operation in reversed(computation.operations):
        if _is_used(operation, readers, returned):
            for value in dict.fromkeys(operation.operands):
                readers[value].append(operation)
    return dict(readers)


def _wanted_in_memory(
    computation: Computation, readers: dict[Value, list[Operation]], compiler: Compiler
) -> set[Value]:
    wanted = set(computation.outputs)
    for operation in reversed(computation.operations):
        if not _is_used(operation, readers, wanted):
            continue
        name = operation.eqn.primitive.name if operation.eqn and not compiler.fuses_indexing else ""
        if name == "gather" and operation.family is Family.INDEXING:
            wanted.update(operation.results)
        elif operation.family is Family.UPDATE and name.startswith("scatter"):
            wanted.update(operation.operands)
        elif operation.family is Family.UPDATE:
            wanted.add(operation.operands[0])
        elif operation.family not in _FUSES_OPERANDS:
            wanted.update(operation.operands)
        elif operation.family is Family.RESHAPE and operation.results[0] in wanted:
            wanted.add(operation.operands[0])
    return wanted


def _count_sinks(
    computation: Computation, readers: dict[Value, list[Operation]], wanted: set[Value]
) -> dict[Value, int]:
    """For each value, in how many kernels it would be computed if it had no buffer."""
    sinks: dict[Operation, Collection[Operation]] = {}
    counts = {}
    for operation in reversed(computation.operations):
        own: dict[Operation, None] = {}
        for value in operation.results:
            direct = readers.get(value, ())
            found = {sink: None for reader in direct for sink in sinks[reader]}
            counts[value] = len(found) if len(direct) > 1 else 1
            own |= found
        stored = operation.family not in _FUSES or not wanted.isdisjoint(operation.results)
        sinks[operation] = [operation] if stored else list(own)[:_MOST_READERS]
    return counts


def _gather(
    operation: Operation,
    fused: dict[Value, tuple[dict[Value, int], float]],
    views: dict[Value, Value],
) -> tuple[dict[Value, int], float]:
    reads: dict[Value, int] = {}
    work = 0.0
    for value in dict.fromkeys(operation.operands):
        if value in fused:
            reads |= fused[value][0]
            work = max(work, fused[value][1])
        else:
            reads[views.get(value, value)] = value.nbytes
    if operation.family is Family.INDEXING:  # It reads no more than it picks.
        most = total_bytes(operation.results)
        reads = {value: min(count, most) for value, count in reads.items()}
    return reads, work


def _is_fused(
    operation: Operation,
    reads: dict[Value, int],
    wanted: set[Value],
    sinks: dict[Value, int],
    compiler: Compiler,
) -> bool:
    """Several readers each compute a value if that moves no more bytes than storing it does."""
    if not wanted.isdisjoint(operation.results) or len(reads) > _MOST_SOURCES:
        return False
    read, written = sum(reads.values()), total_bytes(operation.results)
    count = min(max(sinks[value] for value in operation.results), _MOST_READERS)
    if count <= 1:
        return True
    if operation.family is Family.TRANSCENDENTAL and not compiler.repeats_expensive_work:
        return False
    return count * read < read + (1 + count) * written


def total_bytes(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)
