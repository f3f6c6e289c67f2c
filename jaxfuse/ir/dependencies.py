"""What depends on what."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TypeVar

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from scipy.cluster.hierarchy import DisjointSet

from jaxfuse import _jax
from jaxfuse._jax import Atom

Node = TypeVar("Node", bound=Hashable)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """The variables among `atoms`, once each and in order. Literals can't be hashed."""
    return [*{atom: None for atom in atoms if isinstance(atom, Var)}]


class Graph:
    """A read-only index of one jaxpr, not of its sub-jaxprs. Equations go by their position."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.jaxpr = jaxpr
        self.eqns: Sequence[JaxprEqn] = jaxpr.eqns
        self.invars: Sequence[Var] = jaxpr.jaxpr.invars
        self.outvars: Sequence[Atom] = jaxpr.jaxpr.outvars
        self.returned = frozenset(variables(self.outvars))
        self.producer: dict[Var, int] = {}
        self._consumers: dict[Var, list[int]] = defaultdict(list)
        # Both include the order of side effects, as if each read the one before it.
        self.predecessors: list[list[int]] = []
        self.successors: list[list[int]] = [[] for _ in self.eqns]
        last_effect: list[int] = []
        for index, eqn in enumerate(self.eqns):
            before = []
            for var in variables(eqn.invars):
                self._consumers[var].append(index)
                if var in self.producer:
                    before.append(self.producer[var])
            if eqn.effects and _jax.has_side_effects(eqn):
                before += last_effect
                last_effect = [index]
            self.predecessors.append(list(dict.fromkeys(before)))
            for earlier in self.predecessors[index]:
                self.successors[earlier].append(index)
            for var in eqn.outvars:
                self.producer[var] = index

    def consumers(self, var: Var) -> Sequence[int]:
        return self._consumers.get(var, ())

    def producer_of(self, atom: Atom) -> int | None:
        """`None` for an input, a constant or a literal."""
        return self.producer.get(atom) if isinstance(atom, Var) else None

    def maker(self, atom: Atom) -> JaxprEqn | None:
        return None if (index := self.producer_of(atom)) is None else self.eqns[index]

    def origin(self, atom: Atom, passes: Callable[[JaxprEqn], object]) -> Atom:
        """Goes back from result to first operand, for as long as the equation `passes`."""
        while (eqn := self.maker(atom)) and passes(eqn):
            atom = eqn.invars[0]
        return atom

    def producers(self, atoms: Iterable[Atom]) -> list[int]:
        return [self.producer[var] for var in variables(atoms) if var in self.producer]

    def ancestors(self, seeds: Iterable[int]) -> set[int]:
        """The seeds and all that they wait for."""
        return reachable(seeds, self.predecessors.__getitem__)

    def descendants(self, seeds: Iterable[int]) -> set[int]:
        """The seeds and all that waits for them."""
        return reachable(seeds, self.successors.__getitem__)

    def inputs_of(self, group: Collection[int]) -> list[Var]:
        """What the equations in `group` read from outside it."""
        inside = set(group)
        read = variables(atom for index in sorted(inside) for atom in self.eqns[index].invars)
        return [var for var in read if self.producer.get(var) not in inside]

    def outputs_of(self, group: Collection[int]) -> list[Var]:
        """What the equations in `group` produce that is read outside it, or returned."""
        inside = set(group)
        return [
            var
            for index in sorted(inside)
            for var in self.eqns[index].outvars
            if var in self.returned or not inside.issuperset(self.consumers(var))
        ]


def reachable(seeds: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The seeds, their neighbours, and so on."""
    reached = set(seeds)
    pending = list(reached)
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in reached:
                reached.add(neighbour)
                pending.append(neighbour)
    return reached


def connected_groups(
    nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]
) -> list[list[Node]]:
    """The connected components of `nodes`, each in the order given."""
    ordered = list(nodes)
    components = DisjointSet(ordered)
    for node in ordered:
        for other in neighbours(node):
            if other in components:
                components.merge(node, other)
    groups: dict[Node, list[Node]] = defaultdict(list)
    for node in ordered:
        groups[components[node]].append(node)
    return list(groups.values())
