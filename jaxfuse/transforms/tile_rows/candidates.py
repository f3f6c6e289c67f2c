"""The stretches that could be tiled."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from jax.extend.core import Var

from jaxfuse import _jax
from jaxfuse.analysis.axes import Axis, AxisWalk, Spread
from jaxfuse.analysis.tile_loops import Stretch, stretch_around
from jaxfuse.cost.timeline import Timeline
from jaxfuse.ir import (
    Graph,
    nbytes,
    primitives,
)

# Each dimension that is tried costs a walk over the program.
_MOST_SHAPES = 6
_MOST_DIMENSIONS = 12
# The core of a stretch spans the values that are at least this part of its largest.
_CORE_FRACTION = 4


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A stretch, and all that the dimension which it lies on reaches."""

    stretch: Stretch
    spread: Spread


def candidates(graph: Graph, timeline: Timeline) -> Iterator[Candidate]:
    """For each dimension of the largest buffers, its whole stretch and the core of that."""
    covered: set[tuple[Axis, int]] = set()
    backward = graph.descendants(i for i, eqn in enumerate(graph.eqns) if _jax.is_backward(eqn))
    tried = 0
    for var, axis in _seeds(graph, timeline):
        rows = var.aval.shape[axis]
        if rows < 2 or ((var, axis), rows) in covered:
            continue
        if (tried := tried + 1) > _MOST_DIMENSIONS:
            return
        spread = AxisWalk(rows).spread(graph, [(var, axis)])
        starts = [i for i in (graph.producer[var], *graph.consumers(var)) if i in spread.rules]
        if not starts:
            yield Candidate(Stretch(graph, rows, {}), spread)
            continue
        if _is_weight_dimension(graph, spread, backward):
            covered.update((each, rows) for each in spread.axes)
            continue
        whole = _without_narrowing(stretch_around(graph, rows, spread.rules, starts[0]))
        covered.update(((v, p), rows) for v, p in whole.parts.items() if isinstance(p, int))
        yield Candidate(whole, spread)
        if (core := _core(whole)).rules.keys() != whole.rules.keys():
            yield Candidate(core, spread)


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


def _without_narrowing(stretch: Stretch) -> Stretch:
    """Leaves outside what only narrows a value from outside, as from random bits to a mask."""
    graph, members = stretch.graph, set(stretch.rules)
    for index in sorted(members):
        eqn = graph.eqns[index]
        pairs = zip(eqn.invars, stretch.rules[index].operands)
        rows = [var for var, part in pairs if part is not None and isinstance(var, Var)]
        if (
            eqn.primitive.name in {*primitives.ELEMENTWISE, "bitcast_convert_type"}
            and members.isdisjoint(graph.producers(eqn.invars))
            and all(var in graph.producer and len(graph.consumers(var)) == 1 for var in rows)
            and nbytes(eqn.outvars[0]) <= sum(map(nbytes, rows))
        ):
            members.remove(index)
    return stretch.restricted_to(members)


def _core(stretch: Stretch) -> Stretch:
    """What lies between the first and the last of the largest values, such as a loss head."""
    graph = stretch.graph
    tiled = [var for var, part in stretch.parts.items() if isinstance(part, int)]
    least = max(map(nbytes, tiled), default=0) / _CORE_FRACTION
    large = [var for var in tiled if nbytes(var) > least]
    touching = {index for var in large for index in (graph.producer[var], *graph.consumers(var))}
    touching &= stretch.rules.keys()
    between = graph.descendants(touching) & graph.ancestors(touching)
    return stretch.restricted_to(between & stretch.rules.keys())
