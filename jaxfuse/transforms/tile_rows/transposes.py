"""Doing the work on a transposed tile in the layout that it came in. XLA:CPU would copy it twice.

t = transpose x;  m = reduce_max[axes=1] t      m = reduce_max[axes=0] x
y = transpose (exp t)                       ->  y = exp x
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.ir import Family, Graph, primitives, rule_for, size, variables

# The axes of a value, in the order in which they are stored.
Layout = tuple[int, ...]


def with_fewer_transposes(jaxpr: ClosedJaxpr, least_elements: float) -> ClosedJaxpr:
    """Looks only at transpositions of at least so many elements."""
    graph = Graph(jaxpr)
    turned = {
        eqn
        for eqn in graph.eqns
        if eqn.primitive.name == "transpose" and size(eqn.outvars[0]) >= least_elements
    }
    if not turned:
        return jaxpr
    run = lambda *args: _Interpreter(graph, turned, args).results()
    return _jax.without_dead_code(_jax.trace(run, jaxpr.in_avals))


class _Interpreter:
    def __init__(self, graph: Graph, turned: set[JaxprEqn], args: Sequence[Any]) -> None:
        self._graph, self._turned = graph, turned
        given = zip((*graph.jaxpr.jaxpr.constvars, *graph.invars), (*graph.jaxpr.consts, *args))
        self._values = {(var, _usual(var)): value for var, value in given}
        # The layout that a value comes in. With `None`, it is made in any at no cost.
        self._layouts: dict[Var, Layout | None] = {}

    def results(self) -> list[Any]:
        for eqn in self._graph.eqns:
            if eqn in self._turned or _keeps_layout(eqn):
                [result] = eqn.outvars
                self._layouts[result] = self._layout_after(eqn)
                self._get(result, self._layouts[result] or _usual(result))
            else:
                self._values.update(zip(((v, _usual(v)) for v in eqn.outvars), self._run(eqn)))
        return [self._get(atom, _usual(atom)) for atom in self._graph.outvars]

    def _layout(self, var: Var) -> Layout | None:
        index = self._graph.producer.get(var)
        if index is not None and rule_for(self._graph.eqns[index]).family is Family.BROADCAST:
            return None
        return self._layouts.get(var, _usual(var))

    def _layout_after(self, eqn: JaxprEqn) -> Layout | None:
        [result] = eqn.outvars
        if eqn in self._turned:
            before = self._layout(eqn.invars[0])
            return before and tuple(map(eqn.params["permutation"].index, before))
        whole = (var for var in variables(eqn.invars) if var.aval.shape == result.aval.shape)
        layouts = set(map(self._layout, whole)) - {None}
        return _usual(result) if len(layouts) > 1 else next(iter(layouts), None)

    def _run(self, eqn: JaxprEqn) -> list[Any]:
        reduces = eqn.primitive.name in primitives.REDUCTIONS and isinstance(eqn.invars[0], Var)
        if not reduces or not (layout := self._layout(eqn.invars[0])) or _is_split(eqn):
            return _bind(eqn, [self._get(atom, _usual(atom)) for atom in eqn.invars])
        axes = tuple(sorted(map(layout.index, eqn.params["axes"])))
        [total] = _bind(eqn, [self._get(eqn.invars[0], layout)], axes=axes)
        kept = [axis for axis in layout if axis not in eqn.params["axes"]]
        return [lax.transpose(total, np.argsort(kept).tolist())]

    def _get(self, atom: Atom, layout: Layout) -> Any:
        if not isinstance(atom, Var):
            return atom.val
        layout = layout if _usual(atom) else ()
        if (atom, layout) not in self._values:
            self._values[atom, layout] = self._make(atom, layout)
        return self._values[atom, layout]

    def _make(self, var: Var, layout: Layout) -> Any:
        own = self._layouts.get(var, _usual(var))
        if own is not None and own != layout:
            return lax.transpose(self._get(var, own), tuple(map(own.index, layout)))
        eqn = self._graph.eqns[self._graph.producer[var]]
        if eqn in self._turned:
            return self._get(eqn.invars[0], tuple(eqn.params["permutation"][a] for a in layout))
        if eqn.primitive.name in primitives.ELEMENTWISE:
            return _bind(eqn, [self._get(atom, layout) for atom in eqn.invars])[0]
        rest = [self._get(atom, _usual(atom)) for atom in eqn.invars[1:]]
        numbers = _permuted(eqn.params["dimension_numbers"], layout)
        return _bind(eqn, [self._get(eqn.invars[0], layout), *rest], dimension_numbers=numbers)[0]


def _usual(atom: Atom) -> Layout:
    return tuple(range(len(getattr(atom.aval, "shape", ()))))


def _bind(eqn: JaxprEqn, operands: Sequence[Any], **params: Any) -> list[Any]:
    with _jax.context_of(eqn):
        return _jax.bind(eqn, operands, **params)


def _is_split(eqn: JaxprEqn) -> bool:
    """Whether it names a sharding, which would have to be turned too."""
    return any(isinstance(each, jax.sharding.Sharding) for each in eqn.params.values())


def _keeps_layout(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "scatter-add":
        return not eqn.params["dimension_numbers"].update_window_dims
    return eqn.primitive.name in primitives.ELEMENTWISE and not _is_split(eqn)


def _permuted(numbers: lax.ScatterDimensionNumbers, layout: Layout) -> lax.ScatterDimensionNumbers:
    batched = map(layout.index, numbers.operand_batching_dims)
    pairs = sorted(zip(batched, numbers.scatter_indices_batching_dims))
    return numbers._replace(
        inserted_window_dims=tuple(sorted(map(layout.index, numbers.inserted_window_dims))),
        scatter_dims_to_operand_dims=tuple(map(layout.index, numbers.scatter_dims_to_operand_dims)),
        operand_batching_dims=tuple(own for own, _ in pairs),
        scatter_indices_batching_dims=tuple(paired for _, paired in pairs),
    )
