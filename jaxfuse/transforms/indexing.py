"""`x[arange(n), labels]` reads each row on its own, but its jaxpr doesn't say so. This has it say so."""

from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.zeros import value_of
from jaxfuse.ir import Graph, Scope
from jaxfuse.transforms.splicing import Edit

# For each primitive, its dimension numbers' names for: the operand axis of each index column, the
# operand axes without a window, and the batching axes of the indices.
_FIELDS = {
    "gather": ("start_index_map", "collapsed_slice_dims", "start_indices_batching_dims"),
    "scatter-add": (
        "scatter_dims_to_operand_dims",
        "inserted_window_dims",
        "scatter_indices_batching_dims",
    ),
}


def with_batching_axes(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """Turns each index column that only counts along an axis into a batching axis."""
    if not any(eqn.primitive.name in _FIELDS for eqn in jaxpr.eqns):
        return jaxpr
    graph = Graph(jaxpr)
    edit = Edit(graph)
    for index, eqn in enumerate(graph.eqns):
        joined = graph.maker(eqn.invars[1]) if eqn.primitive.name in _FIELDS else None
        if joined and (counters := _counting_columns(graph, eqn, joined)):
            _rewrite(edit, index, joined.invars, counters)
    return edit.finish()


def _counting_columns(graph: Graph, eqn: JaxprEqn, joined: JaxprEqn) -> dict[int, int]:
    """For each column that counts through a whole axis of the operand, the axis that it runs along."""
    numbers, shape = eqn.params["dimension_numbers"], joined.outvars[0].aval.shape
    targets, windowless, batching = (getattr(numbers, f) for f in _FIELDS[eqn.primitive.name])
    in_columns = (
        joined.primitive.name == "concatenate" and joined.params["dimension"] == len(shape) - 1
    )
    if batching or not in_columns or len(joined.invars) != shape[-1]:
        return {}
    counters: dict[int, int] = {}
    for column, (atom, target) in enumerate(zip(joined.invars, targets)):
        axis = _counts_along(graph, atom)
        if axis is not None and axis < len(shape) - 1 and axis not in counters.values():
            whole = shape[axis] == eqn.invars[0].aval.shape[target]
            counters |= {column: axis} if whole and target in windowless else {}
    return counters if len(counters) < shape[-1] else {}


def _counts_along(graph: Graph, atom: Atom) -> int | None:
    """The axis along which the value is 0, 1, 2 and so on, if it is."""
    if not isinstance(atom, Var) or not np.issubdtype(atom.aval.dtype, np.integer):
        return None
    if not (eqn := graph.maker(atom)):
        value = dict(zip(graph.jaxpr.jaxpr.constvars, graph.jaxpr.consts)).get(atom)
        known = isinstance(value, np.ndarray) and np.array_equal(value, np.arange(value.size))
        return 0 if known else None
    if eqn.primitive.name == "iota":
        axis = eqn.params["dimension"]
        return axis if atom.aval.shape[axis] <= np.iinfo(atom.aval.dtype).max else None
    if eqn.primitive.name == "broadcast_in_dim":
        if (own := _counts_along(graph, eqn.invars[0])) is None:
            return None
        axis = eqn.params["broadcast_dimensions"][own]
        return axis if atom.aval.shape[axis] == eqn.invars[0].aval.shape[own] else None
    return _counts_along(graph, eqn.invars[1]) if _wraps_negatives(graph, eqn) else None


def _wraps_negatives(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether this is `where(i < 0, ..., i)`."""
    test = graph.maker(eqn.invars[0]) if eqn.primitive.name == "select_n" else None
    if not test or test.primitive.name != "lt" or test.invars[0] is not eqn.invars[1]:
        return False
    return bool(value_of(test.invars[1]) == 0)


def _rewrite(edit: Edit, index: int, columns: list[Atom], counters: dict[int, int]) -> None:
    eqn = edit.graph.eqns[index]
    numbers, fields = eqn.params["dimension_numbers"], _FIELDS[eqn.primitive.name]
    targets, windowless, _ = (getattr(numbers, field) for field in fields)
    pairs = sorted((targets[column], axis) for column, axis in counters.items())
    batched, along = map(tuple, zip(*pairs))
    others = (tuple(axis for axis in axes if axis not in batched) for axes in (targets, windowless))
    numbers = numbers._replace(operand_batching_dims=batched, **dict(zip(fields, (*others, along))))
    kept = [atom for column, atom in enumerate(columns) if column not in counters]

    def indexed(operand: Any, *rest: Any) -> list[Any]:
        with _jax.context_of(eqn):
            indices = lax.concatenate(rest[: len(kept)], kept[0].aval.ndim - 1)
            hints = {"indices_are_sorted": False, "unique_indices": False}
            operands = [operand, indices, *rest[len(kept) :]]
            return _jax.bind(eqn, operands, dimension_numbers=numbers, **hints)

    edit.replace([index], indexed, [eqn.invars[0], *kept, *eqn.invars[2:]], eqn.outvars)
