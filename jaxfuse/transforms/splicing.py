"""Replacing equations with ordinary JAX functions."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse._jax.casts import cast_like
from jaxfuse.ir import Graph, inline_calls, is_array, variables
from jaxfuse.ir.inlining import copy_into

FlatFunction = Callable[..., Sequence[Any]]


def as_function(
    graph: Graph, group: Collection[int], inputs: Sequence[Var], outputs: Sequence[Atom]
) -> FlatFunction:
    """The equations in `group` as a function from `inputs` to a list of `outputs`."""
    eqns = [graph.eqns[index] for index in sorted(group)]
    return jaxpr_as_fun(_jax.detached(graph.jaxpr, eqns, inputs, outputs))


def with_derivative_of(reference: FlatFunction, fun: FlatFunction) -> FlatFunction:
    """`fun`, which computes what `reference` does, with the derivatives of `reference`."""

    def jvp(args: Sequence[Any], moved: Sequence[bool], tangents: Sequence[Any]) -> Any:
        traced = _jax.trace(reference, [jax.typeof(arg) for arg in args])
        derivative, moves = _jax.jvp_jaxpr(traced, moved, False)
        return jaxpr_as_fun(derivative)(*args, *tangents), moves

    return with_jvp(fun, jvp)


def with_jvp(fun: FlatFunction, rule: Callable[..., Any]) -> FlatFunction:
    """`fun` with a rule that keeps zeros symbolic: a real zero times an infinite slope is a NaN.

    The rule takes the arguments, whether each has a tangent, and those tangents. It returns the
    results followed by their tangents, and whether each result has one.
    """

    def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moved = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        values, moves = rule(args, moved, list(itertools.compress(tangents, moved)))
        return _jax.with_tangents(values, moves, SymbolicZero)

    wrapped = jax.custom_jvp(lambda *args: list(fun(*args)))
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def barrier(*values: Any) -> list[Any]:
    """The values, of which none can be used before all are there. Each keeps its varying axes."""
    return _jax.optimization_barrier(values)


class Edit:
    """Changes to one jaxpr, named by the positions and variables of its unchanged `Graph`.

    `finish` orders the result by data flow and, within that, by position. So new equations may
    be placed before their operands, as long as no cycle arises. Side effects keep their order.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._kept = dict(enumerate(graph.eqns))
        self._positions: dict[int, float] = {}
        self._added: list[tuple[float, JaxprEqn]] = []
        self._outvars = list(graph.outvars)
        self._substitutes: dict[Var, Atom] = {}
        self._changed = False

    def emit(self, fun: FlatFunction, inputs: Sequence[Atom], at: float) -> list[Atom]:
        """Adds `fun(*inputs)` at a position, which may lie between two. Returns its results."""
        traced = inline_calls(_jax.trace(fun, [atom.aval for atom in inputs]))
        eqns: list[JaxprEqn] = []
        results = copy_into(eqns, traced, inputs)
        self.add(eqns, at)
        return results

    def add(self, eqns: Iterable[JaxprEqn], at: float) -> None:
        self._added += [(at, eqn) for eqn in eqns]
        self._changed = True

    def replace(
        self,
        group: Collection[int],
        fun: FlatFunction,
        inputs: Sequence[Atom],
        outputs: Sequence[Var],
        at: float | None = None,
    ) -> None:
        """Removes `group`, and has `fun(*inputs)` supply `outputs`, by default where it ended."""

        def typed(*args: Any) -> list[Any]:
            pairs = zip(fun(*args), outputs, strict=True)
            return [cast_like(value, var.aval) if is_array(var) else value for value, var in pairs]

        results = self.emit(typed, inputs, max(group) if at is None else at)
        self.remove(group)
        self.substitute(dict(zip(outputs, results)))

    def remove(self, group: Iterable[int]) -> None:
        for index in group:
            del self._kept[index]
        self._changed = True

    def substitute(self, substitutes: Mapping[Var, Atom]) -> None:
        """Has every reader, new ones included, read a variable's substitute."""
        self._substitutes.update(substitutes)
        self._changed = True

    def redirect(
        self, readers: Iterable[int], substitutes: Mapping[Var, Atom], returned: bool = False
    ) -> None:
        """Has only `readers`, and if `returned` the jaxpr's outputs, read the substitutes."""
        for index in readers:
            eqn = self._kept[index]
            self._kept[index] = _jax.with_variables(eqn, _renamed(eqn.invars, substitutes))
        if returned:
            self._outvars = _renamed(self._outvars, substitutes)
        self._changed = True

    def move(self, index: int, to: float) -> None:
        """Gives an equation without side effects another position."""
        self._positions[index] = to
        self._changed = True

    def finish(self) -> ClosedJaxpr:
        """The edited jaxpr without the equations that became unused, or the original itself."""
        if not self._changed:
            return self.graph.jaxpr
        kept = [(self._positions.get(index, index), eqn) for index, eqn in self._kept.items()]
        placed = sorted([*kept, *self._added], key=lambda pair: pair[0])
        eqns = [self._with_substitutes(eqn) for _, eqn in placed]
        outvars = [self._resolve(atom) for atom in self._outvars]
        return _jax.rebuild(self.graph.jaxpr, _used(_in_order(eqns), outvars), outvars)

    def _resolve(self, atom: Atom) -> Atom:
        while isinstance(atom, Var) and atom in self._substitutes:
            atom = self._substitutes[atom]
        return atom

    def _with_substitutes(self, eqn: JaxprEqn) -> JaxprEqn:
        if not any(isinstance(atom, Var) and atom in self._substitutes for atom in eqn.invars):
            return eqn
        return _jax.with_variables(eqn, [self._resolve(atom) for atom in eqn.invars])


def _renamed(atoms: Sequence[Atom], substitutes: Mapping[Var, Atom]) -> list[Atom]:
    return [substitutes.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def _in_order(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """The topological order that is closest to the given one."""
    producer = {var: index for index, eqn in enumerate(eqns) for var in eqn.outvars}
    followers: dict[int, list[int]] = defaultdict(list)
    waiting = []
    last_effect: list[int] = []
    for index, eqn in enumerate(eqns):
        before = [producer[var] for var in variables(eqn.invars) if var in producer]
        if eqn.effects and _jax.has_side_effects(eqn):
            before += last_effect
            last_effect = [index]
        waiting.append(len(before))
        for earlier in before:
            followers[earlier].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(eqns[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) < len(eqns):
        raise ValueError("the rewrite made a cycle")
    return ordered


def _used(eqns: Sequence[JaxprEqn], outvars: Sequence[Atom]) -> list[JaxprEqn]:
    needed = set(variables(outvars))
    used = []
    for eqn in reversed(eqns):
        if not needed.isdisjoint(eqn.outvars) or _jax.has_side_effects(eqn):
            used.append(eqn)
            needed.update(variables(eqn.invars))
    return used[::-1]
