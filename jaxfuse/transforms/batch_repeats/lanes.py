"""Planning: equal subgraphs that don't wait for each other. Each is a *lane*.

Lanes start from equal matrix products with equally many products after them, so none follows another.
They grow in step: a *rung* is one equation of each, wired alike.
"""

import dataclasses
import functools
import graphlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.inflation import LIGHT
from jaxfuse.analysis.shardings import Shardings
from jaxfuse.cost.work import expected_trips
from jaxfuse.ir import (
    Family,
    Form,
    Graph,
    control,
    form_of,
    holds,
    nbytes,
    primitives,
    rule_for,
    variables,
)
from jaxfuse.transforms.batch_repeats.signatures import Signatures, can_batch, key_of

Rung = tuple[int, ...]
# XLA fuses these into their neighbours, so they take no launch of their own.
_FUSED = LIGHT - {Family.DRAW}
# A model has pairs and triples in every layer, such as queries, keys and values, which gain nothing.
_LEAST_IN_A_MODEL = 4
# Each search walks the jaxpr, so only so many are made, for the most lanes first.
_MOST_SEARCHES = 64


@dataclasses.dataclass(frozen=True)
class Repeats:
    """For each lane its equations, its own inputs and its outputs, all in corresponding order.

    Attributes:
        template: Takes the `shared` values and a lane's inputs to its outputs.
    """

    graph: Graph
    seed: int
    lanes: Sequence[Sequence[int]]
    shared: Sequence[Var]
    inputs: Sequence[Sequence[Atom]]
    outputs: Sequence[Sequence[Var]]
    template: ClosedJaxpr

    @property
    def lane_bytes(self) -> int:
        return sum(map(nbytes, self.inputs[0]))

    @property
    def launches(self) -> float:
        """Roughly, for one lane."""
        return sum(_launches(eqn) for eqn in self.template.eqns)


def _launches(eqn: JaxprEqn) -> float:
    if not form_of(eqn):
        return rule_for(eqn).family not in _FUSED
    view = control(eqn)
    each = max(sum(map(_launches, body.eqns)) for body in view.branches) + view.is_loop
    return each * expected_trips(view)


def find_repeats(
    jaxpr: ClosedJaxpr, shardings: Shardings, nested: bool, all_: bool
) -> list[Repeats]:
    heavy = {i for i, eqn in enumerate(jaxpr.eqns) if holds(eqn, primitives.CONTRACTIONS)}
    if len(heavy) < 2:
        return []
    finder = _Finder(Graph(jaxpr), shardings, nested)
    for seeds in sorted(finder.seeds(heavy), key=len, reverse=True)[:_MOST_SEARCHES]:
        seeds = tuple(index for index in seeds if index not in finder.taken)
        in_model = any(_is_in_model(jaxpr.eqns[index]) for index in seeds)
        if len(seeds) >= (_LEAST_IN_A_MODEL if in_model and not all_ else 2):
            finder.grow(seeds)
    return finder.found


def _is_in_model(eqn: JaxprEqn) -> bool:
    return _jax.is_differentiated(eqn) or _jax.is_backward(eqn)


class _Finder:
    def __init__(self, graph: Graph, shardings: Shardings, nested: bool) -> None:
        self._graph, self._shardings, self._nested = graph, shardings, nested
        self._signatures = Signatures()
        self._kind = functools.cache(self._kind_of)
        self.taken: set[int] = set()
        self.found: list[Repeats] = []
        # For each that was found: what it reads from, and all that waits for it.
        self._reach: list[tuple[set[int], set[int]]] = []

    def _kind_of(self, index: int) -> Hashable | None:
        if not can_batch(eqn := self._graph.eqns[index], self._nested):
            return None
        placed = tuple(self._shardings[atom] for atom in (*eqn.invars, *eqn.outvars))
        # A `cond` whose predicate differs between lanes would run both sides.
        predicate = self._predicate(eqn) if form_of(eqn) is Form.COND else None
        return self._signatures.of(eqn), placed, predicate

    def _predicate(self, cond: JaxprEqn) -> Hashable:
        """`lax.cond` casts its bool anew each time."""
        cast = self._graph.maker(index := cond.invars[0])
        if cast and cast.primitive.name == "convert_element_type":
            index = cast.invars[0] if cast.invars[0].aval.dtype == bool else index
        return key_of(index)

    def seeds(self, heavy: set[int]) -> list[Rung]:
        graph, alike = self._graph, defaultdict(list)
        depth = [0] * len(graph.eqns)
        for index in reversed(range(len(graph.eqns))):
            after = max((depth[i] for i in graph.successors[index]), default=0)
            depth[index] = after + (index in heavy)
        for index in sorted(heavy):
            if (kind := self._kind(index)) is not None:
                alike[kind, depth[index]].append(index)
        return [tuple(each) for each in alike.values() if len(each) > 1]

    def grow(self, seeds: Rung) -> None:
        """Nothing outside may lie between two equations of the lanes."""
        graph, after = self._graph, self._graph.descendants(seeds)
        rungs, lane_of, size = [seeds], {index: at for at, index in enumerate(seeds)}, 0
        rung_of = dict.fromkeys(seeds, seeds)

        def is_wired_alike(rung: Rung) -> bool:
            for column in zip(*(graph.eqns[index].invars for index in rung)):
                makers = tuple(map(graph.producer_of, column))
                if any(maker in rung_of for maker in makers):
                    if rung_of.get(makers[0]) != makers or not self._same_result(column):  # type: ignore[arg-type]
                        return False
                elif not after.isdisjoint(makers):
                    return False
            return True

        def is_read_alike(rung: Rung) -> bool:
            """Only by the lanes, and by each in the same places."""
            for column in zip(*(graph.eqns[index].outvars for index in rung)):
                reads = [
                    {
                        (rung_of.get(i), at)
                        for i in graph.consumers(var)
                        for at, x in enumerate(graph.eqns[i].invars)
                        if x is var
                    }
                    for var in column
                ]
                own = all(
                    lane_of.get(i) == lane
                    for lane, var in enumerate(column)
                    for i in graph.consumers(var)
                )
                if not own or any(each != reads[0] for each in reads):
                    return False
            return True

        while size < len(rungs):
            size = len(rungs)
            for rung in rungs:  # It grows meanwhile.
                for new, fits in [
                    *((r, is_wired_alike) for r in self._readers(rung)),
                    *((r, is_read_alike) for r in self._makers(rung)),
                ]:
                    if _is_in_model(graph.eqns[new[0]]) != _is_in_model(graph.eqns[seeds[0]]):
                        continue  # An optimizer's batch would have to stack the activations.
                    if self._is_rung(new) and rung_of.keys().isdisjoint(new) and fits(new):
                        rungs.append(new)
                        rung_of |= dict.fromkeys(new, new)
                        lane_of |= {index: at for at, index in enumerate(new)}
        self._keep(self._trimmed(sorted(rungs)), seeds)

    def _same_result(self, column: Sequence[Atom]) -> bool:
        graph = self._graph
        return len({graph.eqns[graph.producer[var]].outvars.index(var) for var in column}) == 1

    def _is_rung(self, rung: Rung) -> bool:
        kinds = {self._kind(index) for index in rung}
        return (
            len({*rung}) == len(rung)
            and len(kinds) == 1
            and None not in kinds
            and self.taken.isdisjoint(rung)
        )

    def _readers(self, rung: Rung) -> Iterator[Rung]:
        for column in zip(*(self._graph.eqns[index].outvars for index in rung)):
            yield from zip(*map(self._graph.consumers, column))

    def _makers(self, rung: Rung) -> Iterator[Rung]:
        for column in zip(*(self._graph.eqns[index].invars for index in rung)):
            if len(makers := self._graph.producers(column)) == len(rung):
                yield tuple(makers)

    def _trimmed(self, rungs: list[Rung]) -> list[Rung]:
        """Without the elementwise ends, which fuse with stacking and unstacking, leaf by leaf."""
        graph = self._graph
        solid = {rung[0] for rung in rungs if _launches(graph.eqns[rung[0]])}
        fed, feeding, common = set(solid), set(solid), set[int]()
        for rung in rungs:
            fed.update(() if fed.isdisjoint(graph.predecessors[rung[0]]) else rung[:1])
            columns = zip(*(graph.eqns[index].invars for index in rung))
            if all(
                len({*map(key_of, c)}) == 1 or graph.producer_of(c[0]) in common for c in columns
            ):
                common.add(rung[0])
        for rung in reversed(rungs):
            feeding.update(() if feeding.isdisjoint(graph.successors[rung[0]]) else rung[:1])
        return [
            rung for rung in rungs if rung[0] in feeding and (rung[0] in fed or rung[0] in common)
        ]

    def _keep(self, rungs: list[Rung], seeds: Rung) -> None:
        graph, inside = self._graph, {index for rung in rungs for index in rung}
        own: dict[Hashable, tuple[Var, Sequence[Atom]]] = {}
        shared, eqns = dict[Var, None](), []
        for rung in rungs:
            operands: list[Atom] = []
            for column in zip(*(graph.eqns[index].invars for index in rung)):
                keys = tuple(map(key_of, column))
                if graph.producer_of(column[0]) in inside:
                    operands.append(column[0])
                elif len({*keys}) == 1:
                    operands.append(column[0])
                    shared.update(dict.fromkeys(variables(column)))
                else:
                    operands.append(own.setdefault(keys, (Var(column[0].aval), column))[0])
            eqns.append(_jax.with_variables(graph.eqns[rung[0]], operands))
        leaving = set(graph.outputs_of(inside))
        made = (c for rung in rungs for c in zip(*(graph.eqns[index].outvars for index in rung)))
        outputs = [column for column in made if not leaving.isdisjoint(column)]
        reach = set(graph.producers(graph.inputs_of(inside))), graph.descendants(inside)
        if not own or not outputs or self._makes_a_cycle(*reach):
            return
        invars = [*shared, *(var for var, _ in own.values())]
        template = _jax.detached(graph.jaxpr, eqns, invars, [column[0] for column in outputs])
        inputs = list(zip(*(column for _, column in own.values())))
        lanes, results = list(zip(*rungs)), list(zip(*outputs))
        self.found.append(Repeats(graph, seeds[0], lanes, [*shared], inputs, results, template))
        self._reach.append(reach)
        self.taken |= inside

    def _makes_a_cycle(self, reads: set[int], reaches: set[int]) -> bool:
        """Two sets of lanes may feed each other."""
        every = [*self._reach, (reads, reaches)]
        waits = {
            a: [b for b, (_, late) in enumerate(every) if not late.isdisjoint(early)]
            for a, (early, _) in enumerate(every)
        }
        try:
            graphlib.TopologicalSorter(waits).prepare()
        except graphlib.CycleError:
            return True
        return False
