"""The stretches that could be tiled, and what each would save."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator

from jax.extend.core import Var

from jaxfuse import compat
from jaxfuse.graph import Graph, Timeline, nbytes, primitives
from jaxfuse.graph.dimensions import Partial
from jaxfuse.graph.rows import Axis, Rows, Spread
from jaxfuse.graph.stretches import Stretch, stretch_around
from jaxfuse.graph.tiles import accumulator_dtype

# Each dimension that is tried costs a walk over the program.
_MOST_SHAPES = 6
_MOST_DIMENSIONS = 12
# The core of a stretch spans the values that are at least this part of its largest.
_CORE_FRACTION = 4


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A stretch, the dimension that it lies on, and the program's estimated use of memory."""

    stretch: Stretch
    spread: Spread
    timeline: Timeline

    @functools.cached_property
    def _footprint(self) -> tuple[int, int, int]:
        """The peaks of what tiling shrinks, of the rest beside it, and of the rest elsewhere."""
        stretch, timeline = self.stretch, self.timeline
        first, last = min(stretch.flows), max(stretch.flows)
        outputs = set(stretch.outputs)
        internal = [v for v, p in stretch.parts.items() if isinstance(p, int) and v not in outputs]
        shrinking = timeline.live_of(internal, stretch.flows)
        border = [*outputs, *(var for var, _ in stretch.inputs)]
        rest = timeline.live - shrinking - timeline.live_of(border)
        elsewhere = max(timeline.live[:first].max(initial=0), timeline.live[last + 1 :].max())
        return int(shrinking.max()), int(rest[first : last + 1].max()), int(elsewhere)

    @property
    def shrinking_bytes(self) -> int:
        return self._footprint[0]

    @functools.cached_property
    def sums(self) -> list[int]:
        """The bytes of each value that is accumulated across tiles."""
        parts = self.stretch.parts
        return [
            nbytes(var) // var.aval.dtype.itemsize * accumulator_dtype(var, parts[var]).itemsize
            for var in self.stretch.outputs
            if isinstance(parts[var], Partial)
        ]

    @functools.cached_property
    def whole_inputs(self) -> list[Var]:
        return [var for var, axis in self.stretch.inputs if axis is None]

    def peak(self, tiles: int, shards: int = 1) -> int:
        """The estimated temporaries on all `shards` together, each of which holds its own sums."""
        stretch = self.stretch
        shrinking, beside, elsewhere = self._footprint
        made = [var for var, _ in stretch.inputs if var in stretch.graph.producer]
        rows = [var for var in stretch.outputs if isinstance(stretch.parts[var], int)]
        held = sum(map(nbytes, (*made, *rows))) + shards * (
            sum(self.sums) + max(self.sums, default=0)
        )
        gathered = (shards - 1) * sum(map(nbytes, self.whole_inputs))
        tile = shrinking // min(tiles, stretch.rows // shards)
        return max(
            elsewhere, beside + held + gathered + tile, self.timeline.peak - shrinking + tile
        )


def candidates(timeline: Timeline) -> Iterator[Candidate]:
    """For each dimension of the largest buffers, its whole stretch and the core of that."""
    graph = timeline.graph
    covered: set[tuple[Axis, int]] = set()
    backward = graph.descendants(i for i, eqn in enumerate(graph.eqns) if compat.is_backward(eqn))
    tried = 0
    for var, axis in _seeds(timeline):
        rows = var.aval.shape[axis]
        if rows < 2 or ((var, axis), rows) in covered:
            continue
        if (tried := tried + 1) > _MOST_DIMENSIONS:
            return
        spread = Rows(rows).spread(graph, [(var, axis)])
        starts = [i for i in (graph.producer[var], *graph.consumers(var)) if i in spread.flows]
        if not starts:
            yield Candidate(Stretch(graph, rows, {}), spread, timeline)
            continue
        if _is_weight_dimension(graph, spread, backward):
            covered.update((each, rows) for each in spread.axes)
            continue
        whole = _without_narrowing(stretch_around(graph, rows, spread.flows, starts[0]))
        covered.update(((v, p), rows) for v, p in whole.parts.items() if isinstance(p, int))
        yield Candidate(whole, spread, timeline)
        if (core := _core(whole)).flows.keys() != whole.flows.keys():
            yield Candidate(core, spread, timeline)


def _seeds(timeline: Timeline) -> list[Axis]:
    """The axes of one buffer for each of the shapes that take the most memory. Leading ones first."""
    graph = timeline.graph
    weight: Counter[tuple[int, ...]] = Counter()
    example: dict[tuple[int, ...], Var] = {}
    at_peak = timeline.live_at(timeline.peak_index)
    for var in at_peak:
        weight[getattr(var.aval, "shape", ())] += nbytes(var)
    # What a loop or call holds at the peak shows only in its operands and results.
    peak_eqn = graph.eqns[timeline.peak_index]
    around = [v for v in (*peak_eqn.outvars, *peak_eqn.invars) if graph.producer_of(v) is not None]
    for var in (*at_peak, *sorted([*around, *timeline.last_read], key=nbytes, reverse=True)):
        if shape := getattr(var.aval, "shape", ()):
            example.setdefault(shape, var)
            weight[shape] = max(weight[shape], nbytes(var))
    chosen = sorted(example, key=lambda shape: -weight[shape])[:_MOST_SHAPES]
    axes = [(example[shape], axis) for shape in chosen for axis in range(len(shape))]
    return sorted(axes, key=lambda each: each[1])


def _is_weight_dimension(graph: Graph, spread: Spread, backward: set[int]) -> bool:
    """Whether the dimension runs on from a gradient into an update that is returned."""
    producers = graph.producers(var for var, _ in spread.axes if var in graph.returned)
    return any(i in backward and not compat.is_backward(graph.eqns[i]) for i in producers)


def _without_narrowing(stretch: Stretch) -> Stretch:
    """Leaves outside what only narrows a value from outside, as from random bits to a mask."""
    graph, members = stretch.graph, set(stretch.flows)
    for index in sorted(members):
        eqn = graph.eqns[index]
        pairs = zip(eqn.invars, stretch.flows[index].operands)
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
    touching &= stretch.flows.keys()
    between = graph.descendants(touching) & graph.ancestors(touching)
    return stretch.restricted_to(between & stretch.flows.keys())
