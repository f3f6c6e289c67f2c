"""Regions: large values that need never exist whole, since each reader can make its own tile of them.

A region's *sinks* are the equations that read a large value and yield a small one. Each of its loops
does some sinks, and computes afresh all that they need from the region.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxfuse.analysis import purity
from jaxfuse.analysis.axes import Axis, AxisWalk, tiled_axes
from jaxfuse.analysis.dimensions import axis_rules_of
from jaxfuse.analysis.inflation import LIGHT, inflated_values
from jaxfuse.analysis.ties import Run, Tie, Ties
from jaxfuse.analysis.tile_loops import TileLoop
from jaxfuse.ir import (
    LOOPS,
    Family,
    connected_groups,
    form_of,
    is_array,
    primitives,
    reachable,
    rule_for,
    size,
    variables,
)
from jaxfuse.ir.axis_rules import AxisRule

# A value belongs to the region of one that is up to so many times as large.
_SPAN = 2
# An inflated value is left outside if a tile reads all of it, and it is so many times smaller.
NEGLIGIBLE = 256
# Each loop may repeat all before it, so a region that needs more than these is left whole.
MOST_LOOPS = 4
_CUTS_AND_JOINS = frozenset({"concatenate", "pad", "rev", "slice", "split"})

# An equation, and the place of one of its rules in their list. With `None` a tile runs all of it.
Step = tuple[int, int | None]


@dataclasses.dataclass(frozen=True)
class Dimension:
    """The axes of a region's values that equations join, and into how many rows all can be cut."""

    axes: frozenset[Axis]
    rows: int


@dataclasses.dataclass(frozen=True)
class Region:
    values: frozenset[Var]
    largest: Var
    sinks: Sequence[int]
    dimensions: Sequence[Dimension]


@dataclasses.dataclass(frozen=True)
class RegionLoop(TileLoop):
    """`awaited` are the sinks of any region that must be done first, as bits."""

    region: Region
    awaited: int

    @property
    def sinks(self) -> set[int]:
        return set(self.graph.producers(self.yields))


class Regions:
    """The regions of one jaxpr around its values of `elements` elements. A narrow one has none smaller."""

    def __init__(
        self, ties: Ties, elements: int, with_loops: bool = True, is_narrow: bool = False
    ) -> None:
        self.graph = graph = ties.graph
        self._span = 1 if is_narrow else _SPAN
        self.ties, self._elements, self._with_loops = ties, elements, with_loops
        # For a region's largest value, a tie that ruled some of its loops out.
        self.obstacles: dict[Var, Tie] = {}
        self._rules: dict[int, list[AxisRule]] = {}
        self._inflated, self._expensive = inflated_values(graph, gathers_cost=not is_narrow)
        self.found = list(self._find())
        sinks = (index for region in self.found for index in region.sinks)
        self.bits = {index: 1 << place for place, index in enumerate(sinks)}
        # For each equation, the sinks that it is or waits for.
        self._after: list[int] = []
        for index, earlier in enumerate(graph.predecessors if self.found else ()):
            self._after.append(self.bits.get(index, 0))
            for before in earlier:
                self._after[index] |= self._after[before]

    @property
    def is_complete(self) -> bool:
        """Whether all values of the size lie in a region, or are made from next to nothing."""
        covered = self._inflated.union(self.graph.returned, *(each.values for each in self.found))
        return all(var in covered for var in self.graph.producer if size(var) == self._elements)

    def loops(self, region: Region, price: Callable[[RegionLoop], float]) -> Sequence[RegionLoop]:
        """The cheapest loops that do all of the region's sinks, in order. Empty if there are none."""

        @functools.cache
        def cheapest(pending: int, most: int) -> tuple[float, tuple[RegionLoop, ...]]:
            if not pending:
                return 0, ()
            plans: list[tuple[float, tuple[RegionLoop, ...]]] = [(math.inf, ())]
            for cost, loop in priced(pending) if most else ():
                rest, later = cheapest(
                    pending - sum(map(self.bits.__getitem__, loop.sinks)), most - 1
                )
                plans.append((cost + rest, (loop, *later)))
            return min(plans, key=lambda plan: plan[0])

        @functools.cache
        def priced(pending: int) -> list[tuple[float, RegionLoop]]:
            loops = (self._keeping_ties(region, each, pending) for each in region.dimensions)
            return [(price(loop), loop) for loop in loops if loop]

        return cheapest(sum(self.bits[index] for index in region.sinks), MOST_LOOPS)[1]

    def _is_large(self, var: Var) -> bool:
        graph = self.graph
        if (
            var in self._inflated and var not in self._expensive
        ):  # XLA fuses it into all but products.
            readers = (graph.eqns[index].primitive.name for index in graph.consumers(var))
            if primitives.CONTRACTIONS.isdisjoint(readers):
                return False
        return (
            is_array(var) and size(var) * self._span >= self._elements and var not in graph.returned
        )

    def _find(self) -> Iterator[Region]:
        graph = self.graph
        makers = [
            index
            for index, eqn in enumerate(graph.eqns)
            if eqn.outvars and all(map(self._is_large, eqn.outvars)) and self._rules_of(index)
        ]
        if self._span > 1:
            makers = sorted({*makers, *self._pieces(makers)})
        large = self._cuttable({var: None for i in makers for var in graph.eqns[i].outvars})

        def neighbours(var: Var) -> Iterator[Var]:
            for index in (graph.producer[var], *graph.consumers(var)):
                yield from variables((*graph.eqns[index].invars, *graph.eqns[index].outvars))

        for group in connected_groups(large, neighbours):
            readers = {index for var in group for index in graph.consumers(var)}
            sinks = sorted(readers - {graph.producer[var] for var in group})
            if sinks and any(size(var) == self._elements for var in group):
                dimensions = self._dimensions(group, sinks)
                yield Region(frozenset(group), max(group, key=size), sinks, dimensions)

    def _pieces(self, makers: Sequence[int]) -> set[int]:
        """What cuts large values up and joins them again, as the levels of a parallel scan do."""
        graph, large = self.graph, set(makers)

        def is_piece(index: int) -> bool:
            eqn = graph.eqns[index]
            is_alike = (
                eqn.primitive.name in primitives.ELEMENTWISE
                and len({*map(size, eqn.invars)} - {1}) < 2
            )
            return (is_alike or eqn.primitive.name in _CUTS_AND_JOINS) and bool(
                self._rules_of(index)
            )

        def reach(seeds: Iterable[int], edges: Sequence[Sequence[int]]) -> set[int]:
            return reachable(
                seeds, lambda at: (i for i in edges[at] if i not in large and is_piece(i))
            )

        joins = (at for at in makers if graph.eqns[at].primitive.name in _CUTS_AND_JOINS)
        between = reach(joins, graph.predecessors)
        between &= reach(makers, graph.successors) if between else set()
        return {at for at in between if graph.returned.isdisjoint(graph.eqns[at].outvars)}

    def _cuttable(self, large: dict[Var, None]) -> dict[Var, None]:
        """Leaves out the values that some reader needs whole, whatever it is tiled along."""
        graph, pending = self.graph, sorted({i for v in large for i in self.graph.consumers(v)})
        while pending:
            eqn = graph.eqns[index := pending.pop()]
            read = [
                at for at, atom in enumerate(eqn.invars) if isinstance(atom, Var) and atom in large
            ]
            if not read:
                continue
            kept = (
                [at for at in read if type(f.operands[at]) is not int]
                for f in self._rules_of(index)
            )
            for at in min(kept, key=len, default=read):
                for var in graph.eqns[graph.producer[eqn.invars[at]]].outvars:
                    large.pop(var, None)
        return large

    def _dimensions(self, values: Sequence[Var], sinks: Sequence[int]) -> list[Dimension]:
        graph, inside = self.graph, set(values)
        joined: dict[Axis, list[Axis]] = defaultdict(list)
        lengths: dict[Axis, int] = defaultdict(int)
        for index in (*dict.fromkeys(graph.producers(values)), *sinks):
            for rule in self._rules_of(index):
                axes = tiled_axes(graph.eqns[index], rule)
                if own := [each for each in axes if each[0] in inside]:
                    joined[own[0]] += own
                    sizes = (var.aval.shape[axis] for var, axis in axes)
                    lengths[own[0]] = math.gcd(lengths[own[0]], *sizes)
        every = [(var, axis) for var in values for axis in range(var.aval.ndim)]
        groups = connected_groups(every, joined.__getitem__)
        found = (Dimension(frozenset(g), math.gcd(*map(lengths.__getitem__, g))) for g in groups)
        return [each for each in found if each.rows > 1]

    def _rules_of(self, index: int) -> list[AxisRule]:
        if index not in self._rules:
            eqn = self.graph.eqns[index]
            joins = self._with_loops or not any(form_of(e) in LOOPS for e in purity.contents(eqn))
            self._rules[index] = _repeatable_rules(eqn) if joins else []
        return self._rules[index]

    def _keeping_ties(
        self, region: Region, dimension: Dimension, pending: int
    ) -> RegionLoop | None:
        """Where a tile would meet what an earlier loop made of its values, it makes that afresh."""
        picks: set[int] = set()
        waiting = {index for index in region.sinks if self.bits[index] & pending}
        absent = waiting.union(self.graph.producers(region.values))
        while (loop := self._loop(region, dimension, pending, picks)).sinks:
            run = Run([*zip((index for index, _ in loop.steps), loop.sources)], loop.yields, absent)
            is_alone = len(waiting) == len(region.sinks) and not run.repeats_itself
            if is_alone or not (tie := next(self.ties.broken_by(run), None)):
                return loop
            self.obstacles[region.largest] = tie
            if tie.between <= picks or tie.at not in loop.rules:
                break
            picks |= tie.between
        return None

    def _loop(
        self, region: Region, dimension: Dimension, pending: int, picks: set[int]
    ) -> RegionLoop:
        """All of the `pending` sinks that one loop along the dimension can do."""
        steps: set[Step] = set()
        sinks: set[Step] = set()
        awaited = 0
        for index in (each for each in region.sinks if self.bits[each] & pending):
            for number, rule in enumerate(self._rules_of(index)):
                if dimension.axes.isdisjoint(tiled_axes(self.graph.eqns[index], rule)):
                    continue
                if needs := self._needs((index, number), region, dimension, pending, picks, steps):
                    steps |= needs
                    sinks.add((index, number))
                    awaited |= self._after[index]
                    break
        order = sorted(steps, key=lambda step: (step[0], -1 if step[1] is None else step[1]))
        rules = [(step[0], self._rule(step)) for step in order]
        graph, own = self.graph, sum(self.bits[index] for index, _ in sinks)
        yields = {
            var: number
            for number, step in enumerate(order)
            for var in (graph.eqns[step[0]].outvars if step in sinks else ())
            if graph.consumers(var) or var in graph.returned
        }
        return RegionLoop(graph, dimension.rows, rules, yields, region, awaited & ~own)

    def _rule(self, step: Step) -> AxisRule:
        index, number = step
        if number is not None:
            return self._rules_of(index)[number]
        eqn = self.graph.eqns[index]
        return AxisRule((None,) * len(eqn.invars), (None,) * len(eqn.outvars))

    def _needs(
        self,
        sink: Step,
        region: Region,
        dimension: Dimension,
        pending: int,
        picks: set[int],
        known: set[Step],
    ) -> set[Step] | None:
        """What a tile must compute for the sink beside the `known` steps, or `None` if no tile can."""
        graph, needs, unvisited = self.graph, {sink}, [sink]
        while unvisited:
            step = unvisited.pop()
            for var, axis in _demands(graph.eqns[step[0]], self._rule(step)):
                if (index := graph.producer.get(var)) is None:
                    continue
                source: Step | None = None
                if var in region.values:
                    if (var, axis) not in dimension.axes:
                        return None
                    if not (source := self._maker(var, axis, dimension.rows)):
                        return None
                elif index in picks:
                    if not (source := self._maker(var, axis, dimension.rows)):
                        return None
                elif self._after[index] & pending:
                    # Only light work may lie between two sinks of a loop, which so holds no weights.
                    light = rule_for(graph.eqns[index]).family in {*LIGHT, Family.REDUCTION}
                    if light or self.bits.get(index, 0) & pending:
                        source = self._maker(var, axis, dimension.rows)
                    if not source:
                        return None
                elif var in self._inflated and self._rules_of(index):
                    source = self._maker(var, axis, dimension.rows)
                    cheap = var not in self._expensive and size(var) * NEGLIGIBLE > self._elements
                    source = source or ((index, None) if axis is None and cheap else None)
                if source and source not in needs and source not in known:
                    needs.add(source)
                    unvisited.append(source)
        return needs

    def _maker(self, var: Var, axis: int | None, rows: int) -> Step | None:
        """The step that yields a tile of the value along this axis."""
        eqn = self.graph.eqns[index := self.graph.producer[var]]
        for number, rule in enumerate(self._rules_of(index) if axis is not None else ()):
            divides = all(v.aval.shape[own] % rows == 0 for v, own in tiled_axes(eqn, rule))
            if rule.results[eqn.outvars.index(var)] == axis and divides:
                return index, number
        return None


def _demands(eqn: JaxprEqn, rule: AxisRule) -> Iterator[tuple[Var, int | None]]:
    """A share of a sum can only be had of a whole value here."""
    pairs = zip(eqn.invars, rule.operands)
    return ((x, part if isinstance(part, int) else None) for x, part in pairs if isinstance(x, Var))


def _repeatable_rules(eqn: JaxprEqn) -> list[AxisRule]:
    atoms = (*eqn.invars, *eqn.outvars)
    if not all(size(atom) for atom in atoms):  # An empty piece is cut along its other axes.
        rules = axis_rules_of(eqn) if rule_for(eqn).family in LIGHT else []
        return [each for each in rules if all(v.aval.shape[at] for v, at in tiled_axes(eqn, each))]
    if eqn.primitive.name not in primitives.RESIZABLE:
        return axis_rules_of(eqn, indexed=True)
    # A custom VJP may clip, so an outer gradient must not reach it in pieces.
    inner = (each.primitive.name for each in purity.contents(eqn, rules=True))
    if not primitives.CUSTOM_VJPS.isdisjoint(inner) or not purity.is_pure_and_local(
        eqn, rules=True
    ):
        return []
    position, largest = max(enumerate(atoms), key=lambda each: size(each[1]))
    lengths = enumerate(largest.aval.shape)
    found = (AxisWalk(n, indexed=True).rule_at(eqn, position, axis) for axis, n in lengths if n > 1)
    return list(filter(None, found))
