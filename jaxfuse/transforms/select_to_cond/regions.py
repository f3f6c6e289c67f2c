"""The work behind one predicate, cut into as few `cond`s as the data flow allows.

For each value of the predicate some equations *fold*: a select forwards one case, a product with
zero is zero. Those that then have no reader are *unread*. A region is a set of folding equations
that can run as one, with its own copy of the unread ones that it needs. So a layer's forward and
backward work are two regions, and the second recomputes its residuals.
"""

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from jax.extend.core import Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.zeros import (
    Constants,
    Filled,
    Fold,
    Forwarded,
    Unread,
    if_false_and_true,
    value_of,
)
from jaxfuse.cost import Target
from jaxfuse.cost.work import unfused_seconds
from jaxfuse.ir import Graph, primitives, reachable, size, variables
from jaxfuse.transforms.select_to_cond.predicates import Predicate

_FREE = primitives.IDENTITIES | primitives.RESHAPES | {"broadcast_in_dim", "iota"}


@dataclasses.dataclass(frozen=True)
class Side:
    """What a region does for one value of its predicate."""

    steps: tuple[int, ...]
    forwarded: Mapping[int, Atom]  # The steps that only hand on an operand.
    filled: Mapping[Var, Any]
    inputs: tuple[Var, ...]
    skipped: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Region:
    """One `cond`. It takes the place of `replaced`, and `sides` are for false and for true."""

    pred: Var
    replaced: tuple[int, ...]
    members: tuple[int, ...]
    outputs: tuple[Var, ...]
    sides: tuple[Side, ...]

    @property
    def inputs(self) -> list[Var]:
        return variables(var for side in self.sides for var in side.inputs)


class Outcomes:
    """What each value of one predicate makes of a graph."""

    def __init__(
        self,
        graph: Graph,
        predicate: Predicate,
        constants: Constants,
        movable: Callable[[int], bool],
        target: Target,
    ) -> None:
        self._graph, self._predicate, self._target = graph, predicate, target
        self._constants, self._movable = constants, movable
        assumed = if_false_and_true(graph, predicate.copies, constants, movable)
        self._folds = [folds for folds, _ in assumed]
        self._known = [known for _, known in assumed]
        # What is known either way, as the predicate's broadcasts are, is rebuilt in each branch.
        folding = {
            index
            for folds in self._folds
            for index in folds
            if not all(isinstance(each.get(index), Filled) for each in self._folds)
        }
        self.restrict(folding)
        self.restrict(self._worth_moving())

    def restrict(self, folding: Collection[int]) -> None:
        """Lets only `folding` move, which leaves more values with a reader."""
        self.folding = set(folding)
        decides = lambda eqn: all(var in known for var in eqn.outvars for known in self._known)
        made = ({i: folds[i] for i in self.folding if i in folds} for folds in self._folds)
        self._unread = no, yes = [
            Unread(self._graph, each, self._movable, decides) for each in made
        ]
        self.stuck = no.stuck | yes.stuck
        # No branch would read these, so they would be dropped, and their rules with them.
        self.lost = no.stuck & yes.stuck
        self.members = self.folding | no.dropped | yes.dropped

    def still_read(self) -> dict[int, Iterator[int]]:
        """The equations that would be discarded, but for these readers."""
        pairs = zip(self._unread, self._folds)
        return {i: unread.readers(i) for unread, folds in pairs for i in unread.held - folds.keys()}

    def skippable(self) -> list[int]:
        """The real work that one value of the predicate or the other makes needless."""
        return [i for i in sorted(self.members) if self._skips(0, i) or self._skips(1, i)]

    def phases(self, budget: int) -> list[list[int]]:
        """Splits the folding equations wherever a path leaves the members and comes back.

        After `budget` equations on such paths, it assumes that one does come back.
        """
        graph, members = self._graph, self.members
        phase: dict[int, int] = {}
        pending, queued, last = sorted(members), set(members), max(members)
        floor = latest = spent = 0
        while pending:
            index = heapq.heappop(pending)
            inside = index in members
            before = (i for i in graph.predecessors[index] if i in phase)
            reached = (phase[i] + (inside and i not in members) for i in before)
            phase[index] = max(floor, max(reached, default=0))
            latest = max(latest, phase[index])
            spent += not inside
            if spent > budget:
                pending = sorted(i for i in pending if i in members)
                queued, floor, spent = set(members), latest + 1, 0
                continue
            for reader in graph.successors[index]:
                if reader < last and reader not in queued:
                    queued.add(reader)
                    heapq.heappush(pending, reader)
        grouped = defaultdict(list)
        for index in sorted(self.folding):
            grouped[phase[index]].append(index)
        return [grouped[number] for number in sorted(grouped)]

    def regions(self, phases: list[list[int]]) -> list[Region]:
        graph, pred = self._graph, self._predicate.copies[0]
        groups = [self._with_unread_ancestors(phase) for phase in phases]
        shared = {var for group in groups for var in graph.inputs_of(group)}

        def escapes(var: Var) -> bool:
            read_outside = not self.members.issuperset(graph.consumers(var))
            return read_outside or var in shared or var in graph.returned

        regions = []
        for phase, members in zip(phases, groups):
            outputs = tuple(var for i in phase for var in graph.eqns[i].outvars if escapes(var))
            sides = tuple(self._side(value, members, outputs) for value in (0, 1))
            regions.append(Region(pred, tuple(phase), members, outputs, sides))
        return regions

    def _with_unread_ancestors(self, phase: list[int]) -> tuple[int, ...]:
        def unread_sources(index: int) -> Iterator[int]:
            sources = self._graph.producers(self._graph.eqns[index].invars)
            return (i for i in sources if i in self.members and i not in self.folding)

        return tuple(sorted(reachable(phase, unread_sources)))

    def _side(self, value: int, members: tuple[int, ...], outputs: tuple[Var, ...]) -> Side:
        graph, folds = self._graph, self._folds[value]
        needed: dict[Var, None] = {}
        filled: dict[Var, Any] = {}

        def need(atoms: Collection[Atom]) -> None:
            for var in variables(atoms):
                if (known := value_of(var, self._known[value], self._constants)) is None:
                    needed[var] = None
                else:
                    filled[var] = known

        need(outputs)
        steps, forwarded = [], {}
        for index in reversed(members):
            eqn = graph.eqns[index]
            if any(var in needed for var in eqn.outvars):
                steps.append(index)
                if isinstance(fold := folds.get(index), Forwarded):
                    forwarded[index] = fold.source
                need([forwarded[index]] if index in forwarded else eqn.invars)
        run = set(steps)
        inputs = tuple(var for var in needed if graph.producer.get(var) not in run)
        skipped = tuple(i for i in members if i not in run and self._skips(value, i))
        return Side(tuple(reversed(steps)), forwarded, filled, inputs, skipped)

    def _skips(self, value: int, index: int) -> bool:
        eqn, fold = self._graph.eqns[index], self._folds[value].get(index)
        if fold is not None:
            return isinstance(fold, Filled) and unfused_seconds(eqn, self._target) > 0
        free = eqn.primitive.name in _FREE or all(var in self._constants for var in eqn.outvars)
        return index in self._unread[value].dropped and not free

    def _worth_moving(self) -> set[int]:
        """The folding equations, less the elementwise tails that XLA had better fuse outside."""
        graph = self._graph
        kept: set[int] = set()
        for index in sorted(self.folding, reverse=True):
            eqn = graph.eqns[index]
            if (
                any(reader in kept for reader in graph.successors[index])
                or unfused_seconds(eqn, self._target)
                or self._tidies_results(index)
                or any(self._discards(value, index) for value in (0, 1))
                or any(self._hands_on_buffer(folds.get(index)) for folds in self._folds)
            ):
                kept.add(index)
        return kept

    def _tidies_results(self, index: int) -> bool:
        """Whether the equation leaves the `cond` less to return, or a better layout for it."""
        eqn = self._graph.eqns[index]
        if eqn.primitive.name in primitives.REDUCTIONS | primitives.RESHAPES:
            return True
        sources = self._graph.producers(eqn.invars)
        return eqn.primitive.name == "add_any" and sum(i in self.folding for i in sources) == 2

    def _discards(self, value: int, index: int) -> bool:
        graph, folds = self._graph, self._folds[value]
        computed = (
            var
            for var in variables(graph.eqns[index].invars)
            if var not in self._constants and var not in self._known[value]
        )
        source = getattr(folds.get(index), "source", None)
        dropped = graph.producers(var for var in computed if var is not source)
        return index in folds and not self._unread[value].dropped.isdisjoint(dropped)

    def _hands_on_buffer(self, fold: Fold | None) -> bool:
        """Whether the result is an array that is in memory anyway, as `w` in `w - rate * 0`."""
        if not isinstance(fold, Forwarded) or not isinstance(fold.source, Var):
            return False
        graph, source = self._graph, fold.source
        producer = graph.producer.get(source)
        return size(source) > 1 and (
            producer is None
            or producer in self.folding
            or graph.eqns[producer].primitive.name not in primitives.ELEMENTWISE | _FREE
            or len(graph.consumers(source)) > 1
        )
