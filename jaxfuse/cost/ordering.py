"""The orders in which XLA's schedulers run the kernels of a computation."""

import graphlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from jaxfuse.cost.fusion import Kernel, total_bytes
from jaxfuse.cost.operations import Value
from jaxfuse.ir import Family


class Dependencies:
    """Among kernels, by position. One that overwrites an input waits for its earlier readers."""

    def __init__(self, kernels: Sequence[Kernel], overwrites: Mapping[Value, Value]) -> None:
        self.kernels = kernels
        self.producer = {v: at for at, kernel in enumerate(kernels) for v in kernel.root.results}
        self.before: list[list[int]] = []
        self.after: list[list[int]] = [[] for _ in kernels]
        readers: dict[Value, list[int]] = {value: [] for value in overwrites.values()}
        for at, kernel in enumerate(kernels):
            before = [self.producer[value] for value in kernel.reads if value in self.producer]
            for value in kernel.root.results:
                before += readers[overwrites[value]] if value in overwrites else ()
            self.before.append(list(dict.fromkeys(before)))
            for earlier in self.before[at]:
                self.after[earlier].append(at)
            for value in kernel.reads.keys() & readers.keys():
                readers[value].append(at)


def contested(kernels: Sequence[Kernel], overwrites: Mapping[Value, Value]) -> Iterator[Value]:
    """The results that overwrite an input which a product that they don't wait for may still read.

    A weight's update waits for its own gradient, but not for that of the layer's input, which is
    as many products deep. After clipping by a global norm it waits for all.
    """
    deepest: dict[Value, tuple[int, Kernel | None]] = {}
    readers: dict[Value, list[tuple[int, Kernel]]] = {value: [] for value in overwrites.values()}
    for kernel in kernels:
        known = (deepest[value] for value in kernel.reads if value in deepest)
        depth, last = max(known, key=lambda each: each[0], default=(0, None))
        if kernel.root.family is Family.CONTRACTION or kernel.root.view:
            depth, last = depth + 1, kernel
            for value in kernel.reads.keys() & readers.keys():
                readers[value].append((depth, kernel))
        for value in kernel.root.results:
            deepest[value] = depth, last
            others = readers[overwrites[value]] if value in overwrites else ()
            if any(own >= depth and reader is not last for own, reader in others):
                yield value


def breadth_first(graph: Dependencies) -> list[int]:
    """Each kernel runs as soon as those that were ready before it have."""
    return list(graphlib.TopologicalSorter(dict(enumerate(graph.before))).static_order())


def depth_first(graph: Dependencies) -> list[int]:
    """One output at a time, the deepest first.

    Then each gradient dies with its update, but every residual lives until its gradient's turn.
    """
    depth: list[int] = []
    for before in graph.before:
        depth.append(1 + max((depth[at] for at in before), default=0))
    roots = [at for at, after in enumerate(graph.after) if not after]
    return _post_order(graph, sorted(roots, key=lambda at: -depth[at]), depth)


def _post_order(graph: Dependencies, roots: Sequence[int], depth: Sequence[int]) -> list[int]:
    order: dict[int, None] = {}
    pending = list(reversed(roots))
    while pending:
        if missing := [at for at in graph.before[pending[-1]] if at not in order]:
            pending += sorted(missing, key=depth.__getitem__)
        else:
            order[pending.pop()] = None
    return list(order)


def thrifty(graph: Dependencies, free: Collection[Value]) -> list[int]:
    """The program's order, but a kernel that frees as much as it takes runs as soon as it can.

    One that waits for no other runs only when it is needed. The `free` values take no memory.
    """
    kernels = graph.kernels
    lazy = {at for at, before in enumerate(graph.before) if not before and graph.after[at]}
    waiting = [sum(at not in lazy for at in before) for before in graph.before]
    unread = Counter(value for kernel in kernels for value in kernel.reads)
    order: dict[int, None] = {}

    def frees(at: int) -> bool:
        kernel = kernels[at]
        dying = (
            v for v in kernel.reads if unread[v] == 1 and v in graph.producer and v not in free
        )
        return total_bytes(dying) >= total_bytes(v for v in kernel.root.results if v not in free)

    for first in range(len(kernels)):
        pending = [] if first in lazy else [first]
        while pending:
            if (at := pending.pop()) in order:
                continue
            for each in (*(each for each in graph.before[at] if each not in order), at):
                order[each] = None
                unread.subtract(kernels[each].reads.keys())
            for later in graph.after[at]:
                waiting[later] -= 1
            pending += [i for i in reversed(graph.after[at]) if not waiting[i] and frees(i)]
    return [*order, *sorted(lazy - order.keys())]
