"""The parts of a `scan`, and recomputing in a backward one what a forward one stacked for it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from jaxfuse import compat
from jaxfuse.compat import Atom
from jaxfuse.graph.costs import flops, nbytes
from jaxfuse.graph.dependencies import Graph, variables
from jaxfuse.graph.residuals import Cut, cheapest_cut
from jaxfuse.graph.splicing import Edit, as_function


class Scan:
    """A `scan` equation, with its operands and results by kind."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.eqn, self.body, self.length = eqn, eqn.params["jaxpr"], eqn.params["length"]
        self._counts = compat.scan_counts(eqn)
        self.consts, self.init, self.xs = self.split_operands(eqn.invars)
        self.final, self.ys = self.split_results(eqn.outvars)

    def split_operands(self, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        consts, fixed = self._counts[0], sum(self._counts)
        return list(values[:consts]), list(values[consts:fixed]), list(values[fixed:])

    def split_results(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(values[: self._counts[1]]), list(values[self._counts[1] :])

    def run(self, step: Callable[[Any, Any], Any], init: Any, xs: Any) -> tuple[Any, Any]:
        """`lax.scan` with this one's settings, names and source line."""
        options = {name: self.eqn.params[name] for name in ("length", "reverse", "unroll")}
        with compat.context_of(self.eqn):
            return lax.scan(step, init, xs, **options)


def backward_loops(graph: Graph) -> list[int]:
    return [
        index
        for index, eqn in enumerate(graph.eqns)
        if eqn.primitive.name == "scan" and eqn.params["length"] > 1 and compat.is_backward(eqn)
    ]


@dataclasses.dataclass(frozen=True)
class StackedResiduals:
    """Results of one loop that only a later one reads, trip for trip, and a cheaper way to get them."""

    writer: int
    reader: int
    # For each such result, what the writer's body calls one trip's value.
    residuals: dict[Var, Var]
    body: Graph
    cut: Cut
    stacked: list[Var]
    freed_bytes: int
    extra_flops: int


def plan_stacked(graph: Graph, reader: int, flops_per_byte: float) -> Iterator[StackedResiduals]:
    """For each loop that stacks values for the `reader` loop, how to stack fewer bytes."""
    later = Scan(graph.eqns[reader])
    read_by_checkpoint = {
        var
        for eqn in later.body.eqns
        if eqn.primitive.name == "remat2"
        for var in variables(eqn.invars)
    }
    inside = later.split_operands(later.body.jaxpr.invars)[2]
    # What the user's own checkpoint chose to save stays saved.
    chosen = variables(x for x, var in zip(later.xs, inside) if var in read_by_checkpoint)
    excluded = {*chosen, *variables([*later.consts, *later.init]), *graph.returned}
    for writer in dict.fromkeys(graph.producers(later.xs)):
        if graph.eqns[writer].primitive.name != "scan":
            continue
        earlier = Scan(graph.eqns[writer])
        body = Graph(earlier.body)
        named = dict(zip(earlier.ys, earlier.split_results(body.outvars)[1]))
        read = set(variables(later.xs))
        residuals = {
            y: var
            for y, var in named.items()
            if y in read and y not in excluded and isinstance(var, Var)
            if list(graph.consumers(y)) == [reader]
        }
        if not residuals or earlier.body.consts or any(map(_holds_ref, earlier.eqn.invars)):
            continue
        consts, _, xs = earlier.split_operands(body.invars)
        kept = variables(var for y, var in named.items() if y not in residuals)
        needed, free = variables(residuals.values()), {*consts, *xs, *kept}
        cut = cheapest_cut(body, range(len(body.eqns)), needed, flops_per_byte, free)
        stacked = [var for var in cut.stored if var not in {*consts, *xs}]
        stored = sum(nbytes(var) for var in stacked if var not in free)
        if (freed := (sum(map(nbytes, needed)) - stored) * later.length) > 0:
            work = sum(flops(body.eqns[index]) for index in cut.repeated) * later.length
            yield StackedResiduals(writer, reader, residuals, body, cut, stacked, freed, work)


def _holds_ref(atom: Atom) -> bool:
    return not isinstance(atom.aval, compat.ShapedArray)


def recompute_stacked(graph: Graph, plan: StackedResiduals) -> ClosedJaxpr:
    earlier, later = Scan(graph.eqns[plan.writer]), Scan(graph.eqns[plan.reader])
    body, edit = plan.body, Edit(graph)
    kept = [var for var in earlier.eqn.outvars if var not in plan.residuals]
    inside = dict(zip(earlier.eqn.outvars, body.outvars))
    outvars = [*(inside[var] for var in kept), *plan.stacked]
    slim_step = jaxpr_as_fun(
        compat.without_dead_code(compat.rebuild(body.jaxpr, body.eqns, outvars))
    )

    def write(*operands: Any) -> list[Any]:
        consts, init, xs = earlier.split_operands(operands)
        step = lambda carry, x: earlier.split_results(slim_step(*consts, *carry, *x))
        final, ys = earlier.run(step, init, xs)
        return [*final, *ys]

    results = edit.emit(write, earlier.eqn.invars, plan.writer)
    edit.remove([plan.writer])
    edit.substitute(dict(zip(kept, results)))

    sources: dict[Var, Atom] = dict(zip(body.invars, earlier.eqn.invars))
    sources |= zip(plan.stacked, results[len(kept) :])
    constant = set(earlier.split_operands(body.invars)[0])
    fixed = [var for var in plan.cut.stored if var in constant]
    varying = [var for var in plan.cut.stored if var not in constant]
    redo = as_function(body, plan.cut.repeated, [*fixed, *varying], [*plan.residuals.values()])
    is_residual = [isinstance(x, Var) and x in plan.residuals for x in later.xs]
    others = [x for x, dropped in zip(later.xs, is_residual) if not dropped]
    groups = [
        later.consts,
        later.init,
        others,
        *([sources[v] for v in vs] for vs in (fixed, varying)),
    ]

    def read(*operands: Any) -> list[Any]:
        remaining = iter(operands)
        consts, init, xs, fixed, varying = ([next(remaining) for _ in group] for group in groups)

        def step(carry: list[Any], x: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
            given, again = iter(x[0]), dict(zip(plan.residuals, redo(*fixed, *x[1])))
            row = [
                again[v] if dropped else next(given) for v, dropped in zip(later.xs, is_residual)
            ]
            return later.split_results(jaxpr_as_fun(later.body)(*consts, *carry, *row))

        final, ys = later.run(step, init, (xs, varying))
        return [*final, *ys]

    edit.replace(
        [plan.reader], read, [atom for group in groups for atom in group], later.eqn.outvars
    )
    return edit.finish()
