"""Choosing the regions of one jaxpr that become `cond`s."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np
from jax.extend.core import Var
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxfuse.analysis import purity
from jaxfuse.analysis.odds import probability
from jaxfuse.analysis.sensitivity import Surroundings
from jaxfuse.analysis.ties import Run, Ties
from jaxfuse.analysis.uniformity import Uniformity
from jaxfuse.analysis.zeros import find_constants
from jaxfuse.cost import Target
from jaxfuse.cost.work import flops, seconds_of_branch, unfused_seconds
from jaxfuse.ir import Graph, nbytes, reachable, size
from jaxfuse.transforms.select_to_cond.legality import Legality, Obstacle
from jaxfuse.transforms.select_to_cond.predicates import Predicate, find_predicates
from jaxfuse.transforms.select_to_cond.regions import Outcomes, Region

# How many equations the searches for paths between regions may visit: all together, and at least
# for each member. This keeps planning linear when every layer has a predicate of its own.
_SEARCH_BUDGET = 500_000
_SEARCH_BUDGET_PER_MEMBER = 16
# Work that is kept may take so many times as long. Recomputing a whole forward pass makes 4/3.
_REPETITION = 1.5


@dataclasses.dataclass(frozen=True)
class Move:
    """The regions of one predicate. They move together, since they share their residuals."""

    gate: int
    regions: tuple[Region, ...]
    seconds: float
    flops: int


@dataclasses.dataclass(frozen=True)
class Moves:
    """`moves` come most expensive first. `declined` pairs an obstacle with the equation to blame."""

    moves: tuple[Move, ...] = ()
    declined: tuple[tuple[Obstacle, int], ...] = ()


def plan(graph: Graph, uniformity: Uniformity, target: Target, nested: bool, forced: bool) -> Moves:
    if not (predicates := find_predicates(graph)):
        return Moves()
    finder = _Finder(graph, uniformity, target, nested, forced, _SEARCH_BUDGET // len(predicates))
    found = [move for predicate in predicates if (move := finder.consider(predicate))]
    moves = sorted(found, key=lambda move: -move.seconds)
    while entangled := _entangled(graph, moves):
        finder.declined += [(Obstacle.ENTANGLED, moves[i].gate) for i in sorted(entangled)]
        moves = [move for i, move in enumerate(moves) if i not in entangled]
    return Moves(tuple(moves), tuple(finder.declined))


class _Finder:
    def __init__(
        self,
        graph: Graph,
        uniformity: Uniformity,
        target: Target,
        nested: bool,
        forced: bool,
        budget: int,
    ) -> None:
        self._graph, self._uniformity, self._target = graph, uniformity, target
        self._nested, self._forced, self._budget = nested, forced, budget
        self._constants = find_constants(graph.jaxpr, {})
        self._ties = Ties(graph, Surroundings(nested=nested))
        self._claimed: set[int] = set()
        self._too_cheap: set[int] = set()
        self.declined: list[tuple[Obstacle, int]] = []

    def consider(self, predicate: Predicate) -> Move | None:
        graph = self._graph
        gates = [i for i in predicate.gates if i not in self._claimed and i not in self._too_cheap]
        if not gates or predicate.copies[0] in self._constants:  # XLA drops what that discards.
            return None

        pred = predicate.copies[0]
        differing = self._uniformity.of(pred, graph.jaxpr)
        legality = Legality(pred, differing, self._constants, self._nested)
        in_the_way = functools.cache(lambda index: legality.obstacle(graph.eqns[index]))

        def movable(index: int) -> bool:
            return index not in self._claimed and in_the_way(index) is None

        outcomes = Outcomes(graph, predicate, self._constants, movable, self._target)
        for index in sorted(outcomes.stuck):
            if graph.eqns[index].primitive.name == "pvary":
                # The cast costs nothing. What it holds back may.
                sources = graph.producers(graph.eqns[index].invars)
                held = [
                    i
                    for i in sources
                    if self._work([i]) or not purity.is_pure_and_local(graph.eqns[i])
                ]
            else:
                held = [index]
            self.declined += [(reason, i) for i in held if (reason := in_the_way(i))]
        for index, readers in sorted(outcomes.still_read().items()) if graph.jaxpr.effects else ():
            if self._only_for_effects.issuperset(readers) and self._is_large([index]):
                self.declined.append((Obstacle.EFFECT, index))

        gate = next((i for i in gates if i in outcomes.folding), gates[0])
        # A select that can't fold discards nothing, so no work was found stuck behind it.
        blocked = in_the_way(gate)
        if blocked in (Obstacle.AUTOMATIC_AXES, Obstacle.SHARDING) and self._is_large([gate]):
            self.declined.append((blocked, gate))
        if outcomes.lost or not (skippable := outcomes.skippable()):
            return None
        if reason := self._why_not(skippable, ()):
            self._too_cheap |= outcomes.members
        else:
            regions, reason = self._paying_regions(outcomes)
            if regions:
                self._claimed |= outcomes.members
                skipped = outcomes.skippable()
                count = sum(flops(graph.eqns[index]) for index in skipped if self._work([index]))
                return Move(gate, tuple(regions), self._work(skipped), count)
        if reason and self._is_large(skippable):
            self.declined.append((reason, gate))
        return None

    def _paying_regions(self, outcomes: Outcomes) -> tuple[list[Region], Obstacle | None]:
        budget = max(self._budget, _SEARCH_BUDGET_PER_MEMBER * len(outcomes.members))
        phases = outcomes.phases(budget)
        first_reason = None
        # A region that stays behind keeps its operands alive, so the others then skip less.
        while phases:
            regions = outcomes.regions(phases)
            paying = []
            for phase, region in zip(phases, regions):
                skipped = [index for side in region.sides for index in side.skipped]
                reason = self._why_not(skipped, region.outputs)
                first_reason = first_reason or reason
                if skipped and not reason:
                    paying.append(phase)
            if len(paying) == len(phases):
                if self._breaks_a_tie(regions, outcomes):
                    return [], Obstacle.TIE
                reason = None if self._forced else self._why_too_much_repeats(regions, outcomes)
                return ([], reason) if reason else (regions, None)
            phases = paying
            outcomes.restrict([index for phase in phases for index in phase])
        return [], first_reason

    def _breaks_a_tie(self, regions: list[Region], outcomes: Outcomes) -> bool:
        """Each `cond` has its own copy of the work that it shares with an earlier one."""
        graph, done = self._graph, set[int]()
        for region in regions:
            if not done.isdisjoint(region.members):
                run = Run.of(graph, region.members, region.outputs, outcomes.members)
                if any(self._ties.broken_by(run)):
                    return True
            done.update(region.members)
        return False

    def _why_too_much_repeats(self, regions: list[Region], outcomes: Outcomes) -> Obstacle | None:
        before = self._work(outcomes.members)
        if_false, if_true = (
            sum(self._work(side.steps) for side in sides)
            for sides in zip(*(region.sides for region in regions))
        )
        if max(if_false, if_true) > _REPETITION * before:
            return Obstacle.RECOMPUTATION
        chance = probability(self._graph, regions[0].pred, self._constants)
        if chance is not None and if_false + chance * (if_true - if_false) > before:
            return Obstacle.LIKELY
        return None

    def _why_not(self, skipped: Iterable[int], outputs: Iterable[Var]) -> Obstacle | None:
        if self._forced:
            return None
        if not (saved := self._work(skipped)):
            return Obstacle.ELEMENTWISE
        cost = seconds_of_branch(sum(map(nbytes, outputs)), self._target)
        return Obstacle.CHEAP if saved < cost else None

    def _work(self, indices: Iterable[int]) -> float:
        return sum(unfused_seconds(self._graph.eqns[i], self._target) for i in indices)

    def _is_large(self, indices: Iterable[int]) -> bool:
        """Whether there is more here than scalar arithmetic, which isn't worth a report."""
        eqns = (self._graph.eqns[index] for index in indices)
        return any(size(atom) > 1 for eqn in eqns for atom in (*eqn.invars, *eqn.outvars))

    @functools.cached_property
    def _only_for_effects(self) -> set[int]:
        graph = self._graph
        sources = lambda index: graph.producers(graph.eqns[index].invars)
        useful = reachable(graph.producers(graph.outvars), sources)
        return set(range(len(graph.eqns))) - useful


def _entangled(graph: Graph, moves: list[Move]) -> set[int]:
    """Of the moves whose `cond`s would lie on one cycle, all but the first."""
    if len(moves) < 2:
        return set()
    # Each region becomes one node, which goes by the number of its first equation.
    node = np.arange(len(graph.eqns))
    edges = []
    for region in (region for move in moves for region in move.regions):
        node[list(region.replaced)] = region.replaced[0]
        edges += [(i, region.replaced[0]) for i in graph.producers([region.pred, *region.inputs])]
    moved = {index for move in moves for region in move.regions for index in region.members}
    for index, before in enumerate(graph.predecessors):
        if index not in moved:
            edges += [(earlier, index) for earlier in before]
    ends = node[np.array(edges, int).reshape(-1, 2)]
    matrix = coo_array((np.ones(len(ends)), ends.T), shape=(len(node), len(node)))
    _, component = connected_components(matrix, connection="strong")
    first_move: dict[int, int] = {}
    return {
        number
        for number, move in enumerate(moves)
        for region in move.regions
        if first_move.setdefault(component[region.replaced[0]], number) != number
    }
