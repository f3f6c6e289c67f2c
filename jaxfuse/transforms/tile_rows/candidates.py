"""The loops that would repeat nothing: a tile's forward and backward work run together."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator

from jax.extend.core import Var

from jaxfuse import _jax
from jaxfuse.analysis.axes import Axis, AxisWalk, Spread
from jaxfuse.analysis.tile_loops import TileLoop, loop_around
from jaxfuse.cost.timeline import Timeline
from jaxfuse.ir import Graph, bodies, nbytes, primitives
from jaxfuse.ir.axis_rules import Partial

# Each dimension that is tried costs a walk over the program.
_MOST_SHAPES = 6
_MOST_DIMENSIONS = 12
# The core of a loop spans the values that are at least this part of its largest.
_CORE_FRACTION = 4
# Each tile reads and writes a total. One that is so many times its operands is better made once.
_LARGE_TOTAL = 2


@dataclasses.dataclass(frozen=True)
class Candidate:
    """The widest loop along the axis `seed`, or only its core, and all that this axis reaches."""

    seed: Axis
    spread: Spread
    loop: TileLoop
    is_core: bool = False

    @staticmethod
    def along(graph: Graph, var: Var, axis: int) -> "Candidate":
        spread = AxisWalk(rows := var.aval.shape[axis]).spread(graph, [(var, axis)])
        starts = [i for i in (graph.producer[var], *graph.consumers(var)) if i in spread.rules]
        loop = TileLoop.of(graph, rows, {})
        if starts:
            loop = loop_around(graph, rows, spread.rules, starts[0])
            loop = _without_large_totals(_without_narrowing(loop))
        return Candidate((var, axis), spread, loop)

    def core(self) -> "Candidate":
        """What lies between the first and the last of the largest values, such as a loss head."""
        graph, members = self.loop.graph, self.loop.rules.keys()
        least = max(map(nbytes, self.loop.tiled), default=0) / _CORE_FRACTION
        large = [var for var in self.loop.tiled if nbytes(var) > least]
        touching = {
            i for var in large for i in (graph.producer[var], *graph.consumers(var))
        } & members
        between = graph.descendants(touching) & graph.ancestors(touching)
        return Candidate(self.seed, self.spread, self.loop.restricted_to(between & members), True)


def candidates(graph: Graph, timeline: Timeline) -> Iterator[Candidate]:
    """For each axis of the largest buffers."""
    covered: set[tuple[object, int]] = set()
    backward = graph.descendants(i for i, eqn in enumerate(graph.eqns) if _jax.is_backward(eqn))
    seeds = ((var, axis, var.aval.shape[axis]) for var, axis in _seeds(graph, timeline))
    fresh = ((var, axis, n) for var, axis, n in seeds if n > 1 and ((var, axis), n) not in covered)
    for var, axis, rows in itertools.islice(fresh, _MOST_DIMENSIONS):
        whole = Candidate.along(graph, var, axis)
        if whole.loop.steps and _is_weight_dimension(graph, whole.spread, backward):
            covered.update((each, rows) for each in whole.spread.axes)
            continue
        for index, rule in whole.loop.steps:
            covered.update((each, rows) for each in zip(graph.eqns[index].outvars, rule.results))
        yield whole
        if len((core := whole.core()).loop.steps) < len(whole.loop.steps):
            yield core


def _seeds(graph: Graph, timeline: Timeline) -> list[Axis]:
    """The axes of one buffer for each of the shapes that take the most memory. Leading ones first."""
    weight: Counter[tuple[int, ...]] = Counter()
    example: dict[tuple[int, ...], Var] = {}
    named = lambda buffers: [b.value.var for b in buffers if b.value.var in graph.producer]
    at_peak = named(timeline.at_peak())
    for var in at_peak:
        weight[getattr(var.aval, "shape", ())] += nbytes(var)
    # What a loop or call holds at the peak shows only in its operands and results.
    owners = [graph.eqns[each.root.owner] for each in filter(None, [timeline.peak_kernel])]
    around = [
        v for e in owners for v in (*e.outvars, *e.invars) if graph.producer_of(v) is not None
    ]
    for var in (*at_peak, *sorted([*around, *named(timeline.buffers)], key=nbytes, reverse=True)):
        if shape := getattr(var.aval, "shape", ()):
            example.setdefault(shape, var)
            weight[shape] = max(weight[shape], nbytes(var))
    chosen = sorted(example, key=lambda shape: -weight[shape])[:_MOST_SHAPES]
    axes = [(example[shape], axis) for shape in chosen for axis in range(len(shape))]
    return sorted(axes, key=lambda each: each[1])


def _is_weight_dimension(graph: Graph, spread: Spread, backward: set[int]) -> bool:
    """Whether the dimension runs on from a gradient into an update that is returned."""
    producers = graph.producers(var for var, _ in spread.axes if var in graph.returned)
    return any(i in backward and not _jax.is_backward(graph.eqns[i]) for i in producers)


def _without_narrowing(loop: TileLoop) -> TileLoop:
    """Leaves outside what only narrows a value from outside, as from random bits to a mask."""
    graph, members = loop.graph, set(loop.rules)
    for index in sorted(members):
        eqn = graph.eqns[index]
        pairs = zip(eqn.invars, loop.rules[index].operands)
        rows = [var for var, part in pairs if part is not None and isinstance(var, Var)]
        if (
            eqn.primitive.name in {*primitives.ELEMENTWISE, "bitcast_convert_type"}
            and members.isdisjoint(graph.producers(eqn.invars))
            and all(var in graph.producer and len(graph.consumers(var)) == 1 for var in rows)
            and nbytes(eqn.outvars[0]) <= sum(map(nbytes, rows))
        ):
            members.remove(index)
    return loop.restricted_to(members)


def _without_large_totals(loop: TileLoop) -> TileLoop:
    """Leaves outside a sum that is far larger than the rows that it is of, as an embedding's gradient is."""
    graph, members = loop.graph, set(loop.rules)
    for var in (var for var, part in loop.outputs.items() if isinstance(part, Partial)):
        eqn, rule = graph.eqns[index := graph.producer[var]], loop.rules[index]
        rows = (atom for atom, part in zip(eqn.invars, rule.operands) if isinstance(part, int))
        if not bodies(eqn) and _LARGE_TOTAL * sum(map(nbytes, rows)) < nbytes(var):
            members.discard(index)
    return loop.restricted_to(members)
