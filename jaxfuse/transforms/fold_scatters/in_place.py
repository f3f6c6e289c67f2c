"""Running an update on the distinct rows that scatters touch, and writing those back."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.zeros import is_zero, uniform_value
from jaxfuse.cost.work import SELDOM
from jaxfuse.ir import primitives, size
from jaxfuse.transforms.fold_scatters.masks import positions
from jaxfuse.transforms.fold_scatters.sparsity import SparseUpdate, scalar_behind
from jaxfuse.transforms.splicing import Edit

# So many elementwise equations before a factor are done on its touched rows alone.
_DEEPEST = 16
# A number for each row is sooner made than a sort, up to so many for each element that is touched.
_TABLE = 4


def update_rows(edit: Edit, plan: SparseUpdate) -> None:
    rows = _Rows(edit, plan)
    for index in sorted([*plan.vanishing, *plan.additions, *plan.sums]):
        if index in plan.scatters:
            rows.scatter(index)
        elif index in plan.additions:
            rows.add(index)
        elif index in plan.sums:
            rows.sum(index)
        else:
            rows.elementwise(index)


class _Rows:
    """Holds each value as its touched rows and, if it vanishes, as the number in all others."""

    def __init__(self, edit: Edit, plan: SparseUpdate) -> None:
        self._edit, self._graph, self._plan = edit, edit.graph, plan
        self._length = plan.table.aval.shape[plan.axis]
        self._count = plan.entries
        self._touched: dict[Var, Atom] = {}
        self._untouched: dict[Var, Atom] = {}
        indices = [self._graph.eqns[index].invars[1] for index in plan.scatters]
        # The list of rows is padded with one that doesn't exist.
        self._rows, *slots = edit.emit(self._distinct, indices, plan.scatters[0])
        self._slots = dict(zip(plan.scatters, slots))

    def _distinct(self, *indices: Any) -> list[Any]:
        eqns = [self._graph.eqns[index] for index in self._plan.scatters]
        with _jax.context_of(eqns[0]):
            flat = [positions(eqn, each, self._length).ravel() for eqn, each in zip(eqns, indices)]
            touched = self._count * size(self._plan.table) // self._length
            distinct = _by_table if self._length <= _TABLE * touched else _by_sorting
            rows, slots = distinct(jnp.concatenate(flat), self._length)
            pieces = jnp.split(slots, list(itertools.accumulate(each.size for each in flat))[:-1])
            return [rows, *(piece.reshape(each.shape) for piece, each in zip(pieces, indices))]

    def _emit(self, index: int, fun: Any, *inputs: Atom) -> Atom:
        def marked(*args: Any) -> list[Any]:
            with _jax.context_of(self._graph.eqns[index]):
                return [fun(*args)]

        return self._edit.emit(marked, inputs, index)[0]

    def _apply(self, index: int, inputs: Sequence[Atom]) -> Atom:
        """The elementwise equation, on operands of other shapes."""

        def apply(*args: Any) -> Any:
            shape = jnp.broadcast_shapes(*map(jnp.shape, args))
            return _jax.bind(self._graph.eqns[index], [jnp.broadcast_to(x, shape) for x in args])[0]

        return self._emit(index, apply, *inputs)

    def _touched_rows(self, index: int, atom: Atom, depth: int = _DEEPEST) -> Atom:
        if (scalar := scalar_behind(self._graph, atom)) is not None:
            return scalar
        if atom not in self._touched:
            eqns, maker = self._graph.eqns, self._graph.producer.get(atom) if depth else None
            if maker is not None and eqns[maker].primitive.name in primitives.ELEMENTWISE:
                operands = [self._touched_rows(index, x, depth - 1) for x in eqns[maker].invars]
                self._touched[atom] = self._apply(maker, operands)
            else:
                take = functools.partial(jnp.take, axis=self._plan.axis, mode="clip")
                self._touched[atom] = self._emit(index, take, atom, self._rows)
        return self._touched[atom]

    def scatter(self, index: int) -> None:
        eqn, axis = self._graph.eqns[index], self._plan.axis
        [result], base = eqn.outvars, eqn.invars[0]
        shape = (*result.aval.shape[:axis], self._count, *result.aval.shape[axis + 1 :])

        def scatter(base: Any, slots: Any, updates: Any) -> Any:
            operands = [jnp.broadcast_to(base, shape), slots, updates]
            return _jax.bind(eqn, operands, indices_are_sorted=False, unique_indices=False)[0]

        start = self._touched_rows(index, base)
        self._touched[result] = self._emit(index, scatter, start, self._slots[index], eqn.invars[2])
        self._untouched[result] = self._other_rows(index, base)

    def _other_rows(self, index: int, atom: Atom) -> Atom:
        """A finite factor that differs from row to row does to 0 and NaN what 1 does."""
        if isinstance(atom, Var) and atom in self._untouched:
            return self._untouched[atom]
        if (scalar := scalar_behind(self._graph, atom)) is not None:
            return scalar
        if (value := uniform_value(self._graph, atom)) is None:
            value = 0 if is_zero(self._graph, atom) else 1
        return self._emit(index, lambda: jnp.full((), value, atom.aval.dtype))

    def elementwise(self, index: int) -> None:
        eqn = self._graph.eqns[index]
        [result] = eqn.outvars
        touched = [self._touched_rows(index, x) for x in eqn.invars]
        self._touched[result] = self._apply(index, touched)
        untouched = [self._other_rows(index, x) for x in eqn.invars]
        self._untouched[result] = self._apply(index, untouched)

    def sum(self, index: int) -> None:
        eqn, plan = self._graph.eqns[index], self._plan

        def total(rows: Any, touched: Any, untouched: Any) -> list[Any]:
            with _jax.context_of(eqn):
                exists = rows < self._length
                along = lax.expand_dims(exists, [d for d in range(touched.ndim) if d != plan.axis])
                [result] = _jax.bind(eqn, [jnp.where(along, touched, jnp.zeros_like(touched))])
                return [jnp.where(exists.sum() < self._length, result + untouched, result)]

        [term] = eqn.invars
        self._edit.replace(
            [index], total, [self._rows, self._touched[term], self._untouched[term]], eqn.outvars
        )

    def add(self, index: int) -> None:
        eqn, plan = self._graph.eqns[index], self._plan
        old, change = eqn.invars[plan.additions[index]], eqn.invars[1 - plan.additions[index]]
        new = self._apply(index, [self._touched_rows(index, x, depth=0) for x in eqn.invars])
        self._touched[eqn.outvars[0]] = new

        def written(table: Any, rows: Any, new: Any, untouched: Any) -> list[Any]:
            with _jax.context_of(eqn):
                if not plan.stays_zero:
                    table = self._spoiled(table, untouched, new)
                return [table.at[(*[slice(None)] * plan.axis, rows)].set(new, mode="drop")]

        self._edit.replace(
            [index], written, [old, self._rows, new, self._untouched[change]], eqn.outvars
        )

    def _spoiled(self, table: Any, untouched: Any, new: Any) -> Any:
        """The table plus `untouched`. A loop of no trips costs nothing, where a `cond` might copy it."""
        # XLA would copy the table, unless the loop has to wait for the rows that were read from it.
        trips = jnp.isnan(untouched).astype(np.int32) * jnp.where(
            jnp.isnan(new).sum() <= new.size, np.int32(1), np.int32(2)
        )
        with jax.named_scope(SELDOM):
            return lax.fori_loop(np.int32(0), trips, lambda _, each: each + untouched, table)


def _by_table(values: Any, padding: int) -> tuple[Any, Any]:
    """The distinct values among padding, and the place of each value there: that of its last copy."""
    places = lax.iota(np.int32, values.size)
    slots = jnp.zeros(padding + 1, np.int32).at[values].max(places)[values]
    return jnp.where(slots == places, values, np.int32(padding)), slots


def _by_sorting(values: Any, padding: int) -> tuple[Any, Any]:
    """`jnp.unique` with its inverse. That may trace to a primitive that only `jit` can expand."""
    ordered, places = lax.sort_key_val(values, lax.iota(np.int32, values.size))
    is_new = jnp.concatenate([jnp.zeros(1, bool), ordered[1:] != ordered[:-1]])
    slots = lax.cumsum(is_new.astype(np.int32))
    distinct = jnp.full(values.size, padding, np.int32).at[slots].set(ordered)
    return distinct, jnp.zeros_like(slots).at[places].set(slots, unique_indices=True)
