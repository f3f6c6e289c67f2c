"""Running equations on the entries that are read, or that aren't zero."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse._jax.casts import cast_like
from jaxfuse.analysis.picks import Indexed, Pick, indexed
from jaxfuse.ir import Family, rule_for, variables
from jaxfuse.transforms.simplify_products.entries import ByEntry, Entries
from jaxfuse.transforms.simplify_products.indexing import (
    Sources,
    are_in_range,
    place,
    take,
    where_rows,
)
from jaxfuse.transforms.splicing import Edit


def compute_entries(edit: Edit, plan: Entries, group: Sequence[int]) -> None:
    """What then has no reader goes by itself. That holds for a sparse value as an array too."""
    sampler = _Sampler(edit, plan)
    for index in group:
        if index in plan.sampled:
            sampler.sample(index)
        elif index in plan.readers:
            sampler.read(index)
        else:
            sampler.hold(index)


class _Sampler:
    def __init__(self, edit: Edit, plan: Entries) -> None:
        self._edit, self._plan, self._eqns = edit, plan, edit.graph.eqns
        self._samples: dict[tuple[Var, Pick], Atom] = {}
        # Where entries fall on one place, these are its terms, and no samples of it.
        self._terms: dict[Var, Atom] = {}
        # Terms that come of a scatter that drops what is out of range, with its pick.
        self._dropping: dict[Var, Pick] = {}

    def sample(self, index: int) -> None:
        eqn = self._eqns[index]
        for pick, step in self._plan.sampled[index].items():
            operands = [self._entries(index, *each) for each in zip(eqn.invars, step.operands)]
            self._samples[eqn.outvars[0], pick] = self._run(index, step, operands)

    def read(self, index: int) -> None:
        eqn, pick = self._eqns[index], self._plan.readers[index]
        inputs = [self._entries(index, eqn.invars[0], pick), *eqn.invars[1:]]
        self._supply(index, pick, lambda *args: _as_result(eqn, pick, *args), inputs)

    def hold(self, index: int) -> None:
        eqn, plan = self._eqns[index], self._plan
        if step := plan.sparse.get(index):
            operands = [
                self._terms[x]
                if isinstance(x, Var) and x in plan.held
                else self._entries(index, x, p)
                for x, p in zip(eqn.invars, step.operands)
            ]
            pick, terms = step.result, self._run_on_terms(index, step, operands)
        elif (kept := plan.sources[index][1]) is not None:
            terms = self._entries(index, kept, pick := plan.sources[index][0])
        else:
            pick = plan.sources[index][0]
            terms = self._emit(index, pick, lambda *args: _as_terms(eqn, pick, *args), eqn.invars)
            if (view := indexed(eqn)) and view.outside == "drop":
                self._dropping[eqn.outvars[0]] = pick
        self._terms[eqn.outvars[0]], shape = terms, eqn.outvars[0].aval.shape
        self._supply(index, pick, lambda sources, own: place(own, pick, shape, sources), [terms])

    def _entries(self, index: int, atom: Atom, pick: Pick) -> Atom:
        if not pick.axes:
            return atom
        if isinstance(atom, Var) and (atom, pick) in self._samples:
            return self._samples[atom, pick]
        return self._emit(index, pick, lambda sources, whole: take(whole, pick, sources), [atom])

    def _run(self, index: int, step: ByEntry, operands: Sequence[Atom]) -> Atom:
        fun = lambda _, *args: _on_entries(self._eqns[index], step, args)
        return self._emit(index, Pick(0, ()), fun, operands)

    def _run_on_terms(self, index: int, step: ByEntry, operands: Sequence[Atom]) -> Atom:
        """`jit` never multiplied a dropped term, so its zero must not make a NaN of an Inf."""
        eqn, rule = self._eqns[index], rule_for(self._eqns[index])
        held = (x for x in variables(eqn.invars) if x in self._plan.held)
        pick, *others = {self._dropping.get(x) for x in held}
        if others or not pick:
            return self._run(index, step, operands)
        self._dropping[eqn.outvars[0]] = pick
        if not (rule.bilinear or rule.divides):
            return self._run(index, step, operands)

        def masked(atom: Atom) -> Atom:
            fun = lambda sources, own: where_rows(are_in_range(pick.columns, sources), own, 0)
            return self._emit(index, pick, fun, [atom])

        if step.result.axes:
            return masked(self._run(index, step, operands))
        return self._run(index, step, [*map(masked, operands)])

    def _supply(
        self, index: int, pick: Pick, fun: Callable[..., Any], given: Sequence[Atom]
    ) -> None:
        [result] = self._eqns[index].outvars
        typed = lambda *args: cast_like(fun(*args), result.aval)
        self._edit.substitute({result: self._emit(index, pick, typed, given)})
        self._edit.remove([index])

    def _emit(self, index: int, pick: Pick, fun: Callable[..., Any], given: Sequence[Atom]) -> Atom:
        """`fun` gets the pick's sources first."""

        def marked(*args: Any) -> list[Any]:
            with _jax.context_of(self._eqns[index]):
                return [fun(dict(zip(pick.sources, args[len(given) :])), *args[: len(given)])]

        return self._edit.emit(marked, [*given, *pick.sources], index)[0]


def _on_entries(eqn: JaxprEqn, step: ByEntry, operands: Sequence[Any]) -> Any:
    if rule_for(eqn).family is Family.CONTRACTION and not step.result.axes:
        # The product itself sums over the entries.
        pairs = zip(operands, step.rule.operands)
        return _jax.bind(eqn, [jnp.swapaxes(x, 0, 1 + axis)[0] for x, axis in pairs])[0][None]  # type: ignore[operator]
    params = {}
    if sized := rule_for(eqn).shape_param:
        lengths = zip(eqn.params[sized[0]], step.result.columns)
        params[sized[0]] = tuple(1 if column else length for length, column in lengths)
    one = lambda *args: _jax.bind(eqn, args, **params)[0]
    mapped = tuple(0 if pick.axes else None for pick in step.operands)
    return jax.vmap(one, mapped, axis_size=step.result.length)(*operands)


def _as_result(eqn: JaxprEqn, pick: Pick, sources: Sources, entries: Any, *others: Any) -> Any:
    """What the equation that picks would make of the whole array."""
    if view := indexed(eqn):
        if view.outside == "fill":
            inside = are_in_range(pick.columns, sources)
            entries = where_rows(inside, entries, eqn.params["fill_value"])
        shape, rank = eqn.outvars[0].aval.shape, len(view.rows)
        by_row = entries.reshape(*view.rows, *(shape[at] for at in view.windows))
        return jnp.moveaxis(by_row, range(rank, by_row.ndim), [*view.windows])
    [axis] = pick.axes
    rows = jnp.swapaxes(entries, 0, 1 + axis)[0]
    if eqn.primitive.name == "dynamic_slice":
        return _jax.bind(eqn, [rows, *others])[0]  # It clips the start on that axis to 0.
    steps = eqn.params["strides"] or [1] * rows.ndim
    bounds = [*zip(eqn.params["start_indices"], eqn.params["limit_indices"], steps)]
    bounds[axis] = 0, pick.length, 1
    return lax.slice(rows, *zip(*bounds))


def _as_terms(eqn: JaxprEqn, pick: Pick, sources: Sources, *operands: Any) -> Any:
    """Of an equation that places values among zeros."""
    if view := indexed(eqn):
        return _scattered(view, pick, sources, operands[2])
    [axis], shape = pick.axes, list(eqn.outvars[0].aval.shape)
    shape[axis] = pick.length
    if eqn.primitive.name == "pad":
        padding = list(eqn.params["padding_config"])
        padding[axis] = 0, 0, 0
        rows = lax.pad(operands[0], operands[1], padding)
    else:
        zeros = jnp.zeros_like(operands[1], shape=shape)
        rows = lax.dynamic_update_slice(
            zeros, operands[1], operands[2:], allow_negative_indices=False
        )
    return jnp.swapaxes(rows[None], 0, 1 + axis)


def _scattered(view: Indexed, pick: Pick, sources: Sources, updates: Any) -> Any:
    by_row = jnp.moveaxis(updates, [*view.windows], range(len(view.rows), updates.ndim))
    lengths = zip(view.operand.aval.shape, pick.columns)
    terms = by_row.reshape(pick.length, *(1 if column else length for length, column in lengths))
    return where_rows(
        are_in_range(pick.columns, sources) if view.outside == "drop" else None, terms, 0
    )
