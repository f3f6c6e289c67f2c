"""Planning: which reductions of one jaxpr share a flat buffer."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis import purity
from jaxfuse.ir import Graph, size
from jaxfuse.transforms.coalesce_collectives.reductions import NOT_PLAIN, is_reduction, kind_of

# The first bucket is small, so that communication starts early.
FIRST_BUCKET_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Bucket:
    members: list[int]
    # What is sent.
    dtype: Any
    # The equation that completes the last operand, or -1 if all are inputs.
    ready: int


def plan_buckets(
    graph: Graph, cap: int | None, wire_dtype: Any
) -> tuple[list[Bucket], list[tuple[str, JaxprEqn]]]:
    """The buckets that change anything, and why some reductions are in none."""
    rounds = _rounds(graph)
    ready: dict[int, int] = {}
    blockers = []
    for index, eqn in enumerate(graph.eqns):
        if not is_reduction(eqn):
            continue
        if not _jax.is_plain(eqn):
            blockers.append((NOT_PLAIN, eqn))
        else:
            ready[index] = max(graph.predecessors[index], default=-1)
    queues: dict[Hashable, list[int]] = {}
    for index in sorted(ready, key=ready.__getitem__):
        eqn = graph.eqns[index]
        # Flattening a value that is split over other axes would gather it.
        split = any(axis is not None for axis in eqn.invars[0].aval.sharding.spec)
        if split and cap is not None:
            blockers.append(("its operand is sharded over other axes", eqn))
        queues.setdefault(index if split else (rounds[index], kind_of(eqn)), []).append(index)
    buckets = []
    for queue in queues.values():
        original = graph.eqns[queue[0]].invars[0].aval.dtype
        dtype = _on_the_wire(original, wire_dtype)
        sizes = [size(graph.eqns[index].invars[0]) * dtype.itemsize for index in queue]
        buckets += [
            Bucket(members, dtype, ready[members[-1]])
            for members in _fill(queue, sizes, cap)
            if len(members) > 1 or dtype != original
        ]
    return buckets, blockers


def _rounds(graph: Graph) -> list[int]:
    """For each equation, the longest chain of collectives that it waits for.

    Two reductions of one round are independent, and every path between buckets leads to a later
    round. So packing within rounds makes no cycle.
    """
    before: list[int] = []
    after: list[int] = []
    for eqn, predecessors in zip(graph.eqns, graph.predecessors):
        before.append(max((after[index] for index in predecessors), default=0))
        after.append(before[-1] + bool(purity.collectives(eqn)))
    return before


def _on_the_wire(dtype: Any, wire_dtype: Any) -> Any:
    if wire_dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        return dtype
    return min(dtype, jnp.dtype(wire_dtype), key=lambda each: each.itemsize)


def _fill(queue: Sequence[int], sizes: Sequence[int], cap: int | None) -> list[list[int]]:
    if cap is None:
        return [[index] for index in queue]
    alone: list[list[int]] = []
    shared: list[list[int]] = [[]]
    room = min(cap, FIRST_BUCKET_BYTES)
    for index, needed in zip(queue, sizes):
        if needed > cap:
            alone.append([index])
            continue
        if needed > room and shared[-1]:
            shared.append([])
            room = cap
        shared[-1].append(index)
        room -= needed
    return [members for members in shared + alone if members]
