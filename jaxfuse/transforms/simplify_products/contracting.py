"""Computing terms in the order that was chosen."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.numbers import wider
from jaxfuse.analysis.zeros import is_zero
from jaxfuse.transforms.simplify_products import indexing
from jaxfuse.transforms.simplify_products.chains import Ordered, Reordering
from jaxfuse.transforms.simplify_products.orders import Step, merged, spreads
from jaxfuse.transforms.simplify_products.terms import Label, Labels, Link, volume
from jaxfuse.transforms.splicing import Edit


class _Array(NamedTuple):
    """With an axis for each label. `used` tells which zeros of a scatter are no sums of rows."""

    value: Any
    labels: Labels
    used: "_Array | None" = None

    def along(self, labels: Labels) -> Any:
        """With these axes, which include its own."""
        places = [labels.index(each) for each in self.labels]
        ordered = lax.transpose(self.value, np.argsort(places).tolist())
        return lax.broadcast_in_dim(ordered, [each.size for each in labels], sorted(places))

    def summed_to(self, labels: Sequence[Any], dtype: np.dtype) -> "_Array":
        axes = tuple(at for at, each in enumerate(self.labels) if each not in labels)
        if not axes:
            return self
        value = self.value.any(axes) if dtype.kind == "b" else self.value.astype(dtype).sum(axes)
        return _Array(value, tuple(each for each in self.labels if each in labels))

    def where(self, used: "_Array", other: float = 0) -> "_Array":
        labels = merged(used.labels, self.labels)
        value = self.along(labels)
        return _Array(jnp.where(used.along(labels), value, np.asarray(other, value.dtype)), labels)


class _Stored(NamedTuple):
    """A step's value, and its mask if it has one. `order` has the place of each axis among its labels."""

    atoms: list[Atom]
    order: Sequence[int]


def reorder(edit: Edit, plans: Iterable[Reordering]) -> None:
    """They share what they have in common, as a forward pass does with its gradient."""
    made: dict[np.dtype, dict[Hashable, _Stored]] = defaultdict(dict)
    for plan in plans:
        _replace_sinks(edit, plan, made[plan.dtype])


def _replace_sinks(edit: Edit, plan: Reordering, made: dict[Hashable, _Stored]) -> None:
    for index, (terms, labels) in plan.sinks.items():
        eqn = edit.graph.eqns[index]
        sink = _Sink(edit, index, plan.dtype, made)
        parts = [sink.term(each, labels) for each in terms]
        if eqn.primitive.name == "scatter-add" and not is_zero(edit.graph, eqn.invars[0]):
            parts.append(eqn.invars[0])

        def total(*values: Any, aval: Any = eqn.outvars[0].aval) -> Any:
            shaped = (each.reshape(aval.shape).astype(plan.dtype) for each in values)
            return [functools.reduce(lax.add, shaped).astype(aval.dtype)]

        edit.replace([index], sink.marked(total), parts, eqn.outvars)


class _Sink:
    def __init__(
        self, edit: Edit, index: int, dtype: np.dtype, made: dict[Hashable, _Stored]
    ) -> None:
        self._edit, self._index, self._dtype, self._made = edit, index, dtype, made

    def marked(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any) -> Any:
            with _jax.context_of(self._edit.graph.eqns[self._index]):
                return fun(*args)

        return marked

    def term(self, ordered: Ordered, labels: Labels) -> Atom:
        term, step, precision = ordered
        numbers, dtype = [each for each in term.factors if not each.labels], self._dtype
        present = merged(*(x.labels for x in term.factors), *(x.labels for x in term.links))
        times = term.sign * volume(each for each in term.summed if each not in present)

        def scaled(arrays: Sequence[_Array], *values: Any) -> list[Any]:
            [array] = arrays or [_Array(jnp.ones((), dtype), ())]
            total = array.summed_to(labels, dtype)
            value = total.value.astype(dtype)
            for factor, number in zip(numbers, values):
                own = jnp.reshape(number, ()).astype(dtype)
                value = value / own if factor.divides else value * own
            total = _Array(value if times == 1 else value * float(times), total.labels)
            return [(total.where(array.used) if array.used and numbers else total).along(labels)]

        steps = [step] if step else []
        return self._emit(scaled, steps, precision, [each.atom for each in numbers])[0]

    def _stored(self, step: Step, precision: lax.Precision) -> _Stored:
        if step.factor:
            return _Stored([step.factor.atom], range(len(step.labels)))
        if step.key not in self._made:
            order: list[int] = []

            def compute(arrays: Sequence[_Array], *indices: Any) -> list[Any]:
                if step.links:
                    result = _linked(arrays[0], step, indices, self._dtype)
                else:
                    result = _guarded(arrays[0], arrays[1], step.labels, self._dtype, precision)
                order[:] = map(step.labels.index, result.labels)
                return [
                    result.value,
                    *([result.used.along(step.masked or ())] if result.used else []),
                ]

            indices = [link.lookups[0].source for link in step.links]
            self._made[step.key] = _Stored(
                self._emit(compute, step.parts, precision, indices), order
            )
        return self._made[step.key]

    def _emit(
        self,
        fun: Callable[..., Any],
        steps: Sequence[Step],
        precision: lax.Precision,
        others: Sequence[Atom],
    ) -> list[Atom]:
        stored = [self._stored(step, precision) for step in steps]

        def on_arrays(*args: Any) -> Any:
            given, arrays = iter(args), []
            for step, (_, order) in zip(steps, stored):
                labels = tuple(step.labels[at] for at in order)
                value = jnp.reshape(next(given), [each.size for each in labels])
                if step.factor and step.factor.divides:
                    value = lax.reciprocal(value.astype(self._dtype))
                used = None if step.masked is None else _Array(next(given), step.masked)
                arrays.append(_Array(value, labels, used))
            return fun(arrays, *given)

        atoms = [atom for each in stored for atom in each.atoms]
        return self._edit.emit(self.marked(on_arrays), [*atoms, *others], self._index)


def _guarded(
    left: _Array, right: _Array, kept: Labels, dtype: np.dtype, precision: lax.Precision
) -> _Array:
    """`jit` never multiplied by the zeros of a scatter, so they must not make a NaN of an Inf."""
    if not (used := left.used):
        return _product(left, right, kept, dtype, precision)
    if spreads(used.labels, right.labels, kept):
        result = _product(left, right.where(used), kept, dtype, precision)
    else:
        wide = _product(left, right, merged(used.labels, kept), dtype, precision)
        result = wide.where(used).summed_to(kept, dtype)
    return result._replace(used=used.summed_to(kept, np.dtype(bool)))


def _product(
    left: _Array, right: _Array, kept: Labels, dtype: np.dtype, precision: lax.Precision
) -> _Array:
    left = left.summed_to((*kept, *right.labels), dtype)
    right = right.summed_to((*kept, *left.labels), dtype)
    shared = [each for each in left.labels if each in right.labels]
    batch, summed = ([x for x in shared if (x in kept) == own] for own in (True, False))
    if not summed:
        labels = merged(*sorted((left.labels, right.labels), key=volume, reverse=True))
        return _Array(
            lax.mul(*(each.along(labels).astype(dtype) for each in (left, right))), labels
        )
    left, right = min(
        (left, right), (right, left), key=lambda pair: _copied(pair[0], pair[1], batch, summed)
    )
    places = (
        tuple([*map(each.labels.index, own)] for each in (left, right)) for own in (summed, batch)
    )
    common = wider(left.value.dtype, right.value.dtype)
    factors = (each.value.astype(common) for each in (left, right))
    value = lax.dot_general(*factors, tuple(places), precision, dtype)  # type: ignore[call-arg]
    return _Array(value, (*batch, *(x for x in (*left.labels, *right.labels) if x not in shared)))


def _copied(left: _Array, right: _Array, batch: Sequence[Label], summed: Sequence[Label]) -> int:
    """The elements that XLA may transpose, to have a matrix on each side."""
    sums_from = lambda array, at: {*array.labels[at:][: len(summed)]} == {*summed}
    is_ready = (
        sums_from(left, -len(summed)),
        any(sums_from(right, at) for at in (-len(summed), len(batch))),
    )
    return sum(volume(each.labels) for each, own in zip((left, right), is_ready) if not own)


def _linked(array: _Array, step: Step, indices: Sequence[Any], dtype: np.dtype) -> _Array:
    rows = merged(*(link.rows for link in step.links))
    sources = {link.lookups[0].source: each for link, each in zip(step.links, indices)}
    count, columns, checks = volume(rows), {}, []

    def by_row(link: Link, value: Any) -> Any:
        return _Array(value.reshape([x.size for x in link.rows]), link.rows).along(rows).ravel()

    for link in step.links:
        for label, lookup in zip(link.targets, link.lookups):
            columns[label] = by_row(link, indexing.positions(lookup, 0, sources))
        if link.outside:
            checks.append(
                (link.outside, by_row(link, indexing.are_in_range(link.lookups, sources)))
            )
    for at, label in enumerate(rows):
        columns[label] = lax.broadcasted_iota(np.int32, [x.size for x in rows], at).ravel()

    others = tuple(each for each in array.labels if each not in columns)
    if step.masked is None:
        places = {at: columns[x] for at, x in enumerate(array.labels) if x in columns}
        entries = indexing.gather(array.value, places)
        for outside, inside in checks:
            entries = indexing.where_rows(inside, entries, float(outside))
        value = entries.reshape([each.size for each in (*rows, *others)])
        return _Array(value, (*rows, *others)).summed_to(step.labels, dtype)
    masked = tuple(sorted(step.masked, key=lambda each: each.size))  # A few kinds make a batch.
    others = tuple(each for each in others if each in step.labels)
    entries = array.summed_to((*rows, *others), dtype).along((*rows, *others))
    entries = entries.reshape(count, 1, *(each.size for each in others))
    place: Any = functools.reduce(
        lambda flat, x: flat * np.int32(x.size) + columns[x], masked, np.int32(0)
    )
    for outside, inside in checks:
        if outside == "0":
            place = jnp.where(inside, place, np.int32(volume(masked)))
        else:
            entries = indexing.where_rows(inside, entries, np.nan)
    total = indexing.scatter(
        entries.astype(dtype), {0: place}, (volume(masked), *entries.shape[2:])
    )
    counts = indexing.scatter(jnp.ones((count, 1), np.int32), {0: place}, [volume(masked)])
    used = _Array(counts.reshape([each.size for each in masked]) > 0, masked)
    return _Array(
        total.reshape([each.size for each in (*masked, *others)]), (*masked, *others), used
    )
