"""Cutting a jaxpr's elementwise equations into chains that can each run as a unit.

Every equation gets a level, which never rises along the flow of data, and falls wherever a value
has to leave a kernel. So no path leads out of a level and back into it, and any chains of one level
can share a launch without making a cycle.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

from jax.extend.core import Var

from jaxfuse.ir import Graph, connected_groups, size, variables
from jaxfuse.kernels.group import Apply, Shape
from jaxfuse.transforms.fuse_elementwise.equations import (
    Translation,
    is_elementwise,
    is_total,
    translate,
)

# A CUDA kernel takes 4 KiB of arguments, which is 512 pointers.
MAX_BUFFERS = 448


@dataclasses.dataclass(frozen=True)
class Chain:
    """Elementwise equations of one shape, with the totals of their results.

    Attributes:
        positions: The equations, in order.
        shape: The shape of each elementwise result.
        phase: Chains of one phase don't depend on each other.
        translation: What the equations compute, read and write.
        dying: The operands that nothing has to read after the chain.
    """

    positions: tuple[int, ...]
    shape: Shape
    phase: tuple[int, ...]
    translation: Translation
    dying: frozenset[Var]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operations(self) -> int:
        return sum(isinstance(step, Apply) for step in self.translation.formula.steps)

    @property
    def dense_operands(self) -> list[Var]:
        """The operands that are not broadcast."""
        return [var for var, _ in self.translation.operands if var.aval.shape == self.shape]


def find_chains(graph: Graph, lacking: Collection[str]) -> list[Chain]:
    """The chains for a back end that lacks those operations."""
    shapes = _fusable(graph, lacking)
    levels = _levels(graph, shapes)
    first_reader: dict[tuple[Var, int], int] = {}

    def neighbours(position: int) -> Iterator[int]:
        level = levels[position]
        for var in variables(graph.eqns[position].invars):
            if var.aval.shape == shapes[position]:
                # Readers of one array go together: it is read once, and can be overwritten.
                yield first_reader.setdefault((var, level), position)
                if (producer := graph.producer_of(var)) is not None and levels[producer] == level:
                    yield producer

    def dies(var: Var, inside: Collection[int], level: int) -> bool:
        outside = (reader for reader in graph.consumers(var) if reader not in inside)
        return var not in graph.returned and all(
            levels[reader] >= level + (reader in shapes) for reader in outside
        )

    chains = []
    for component in connected_groups(sorted(shapes), neighbours):
        shape, level = shapes[component[0]], levels[component[0]]
        pieces = _cut(graph, component)
        for piece in pieces:
            translation, inside = translate(graph, piece, shape, shapes), set(piece)
            phase = (level,) if len(pieces) == 1 else (level, piece[0])
            dense = (var for var, _ in translation.operands if var.aval.shape == shape)
            dying = frozenset(var for var in dense if dies(var, inside, level))
            chains.append(Chain(tuple(piece), shape, phase, translation, dying))
    return chains


def _fusable(graph: Graph, lacking: Collection[str]) -> dict[int, Shape]:
    """The equations that a kernel can hold, each with the shape that it loops over."""
    shapes: dict[int, Shape] = {}
    # A learning rate or a clipping factor is computed once, by XLA, and is a kernel's argument.
    serves_arrays: set[int] = set()
    for position in reversed(range(len(graph.eqns))):
        eqn = graph.eqns[position]
        scalar = all(getattr(var.aval, "shape", ()) == () for var in eqn.outvars)
        if is_total(eqn) and size(eqn.invars[0]) and eqn.invars[0].aval.shape:
            shapes[position] = eqn.invars[0].aval.shape
        elif scalar and not serves_arrays.isdisjoint(graph.successors[position]):
            serves_arrays.add(position)
        elif is_elementwise(eqn, lacking) and size(eqn.outvars[0]):
            shapes[position] = eqn.outvars[0].aval.shape
        if not scalar:
            serves_arrays.add(position)

    # XLA also gets the rest of a norm, to fuse with adding up the kernels' partial sums.
    from_totals: set[int] = set()
    for position in sorted(shapes):
        if is_total(graph.eqns[position]):
            from_totals.add(position)
        elif shapes[position] == () and not from_totals.isdisjoint(graph.predecessors[position]):
            from_totals.add(position)
            del shapes[position]
    return shapes


def _levels(graph: Graph, shapes: dict[int, Shape]) -> list[int]:
    def stays_inside(producer: int, reader: int) -> bool:
        return producer in shapes and (
            shapes[producer] == shapes.get(reader) == graph.eqns[producer].outvars[0].aval.shape
        )

    def fall(producer: int, reader: int) -> int:
        return producer in shapes and not stays_inside(producer, reader)

    # As late as possible, so that what an update does with old state waits for the gradient.
    levels = [0] * len(graph.eqns)
    for position in reversed(range(len(levels))):
        readers = graph.successors[position]
        levels[position] = max((levels[r] + fall(position, r) for r in readers), default=0)

    # Then back up to a producer's level where nothing is in the way, as when a norm of the
    # updates has left the last addition behind.
    ceilings: list[float] = []
    for position, producers in enumerate(graph.predecessors):
        ceiling = min((ceilings[p] - fall(p, position) for p in producers), default=math.inf)
        if any(stays_inside(p, position) and levels[p] == ceiling for p in producers):
            levels[position] = int(ceiling)
        ceilings.append(levels[position] if position in shapes else ceiling)
    return levels


def _cut(graph: Graph, component: Sequence[int]) -> list[list[int]]:
    """Consecutive pieces that each have too few variables to overflow a kernel's arguments."""
    pieces: list[list[int]] = [[]]
    touched: set[Var] = set()
    for position in component:
        eqn = graph.eqns[position]
        own = variables((*eqn.invars, *eqn.outvars))
        if len(touched) + len(own) > MAX_BUFFERS:
            pieces.append([])
            touched = set()
        pieces[-1].append(position)
        touched.update(own)
    return pieces
