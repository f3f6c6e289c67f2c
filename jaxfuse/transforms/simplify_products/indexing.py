"""Taking entries from an array, and placing them among zeros.

Entries are stacked along a new leading axis, and keep each picked axis with a length of 1.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from jaxfuse.analysis.numbers import at_least_float32
from jaxfuse.analysis.picks import Column, Count, Lookup, Pick

# The arrays that columns read.
Sources = Mapping[Var, Any]


def positions(column: Column, length: int, sources: Sources) -> Any:
    steps = lax.iota(np.int32, length)
    if isinstance(column, Count):
        if column.period:
            steps = lax.rem(lax.div(steps, np.int32(column.repeats)), np.int32(column.period))
        return np.int32(column.start) + np.int32(column.step) * steps
    given = sources[column.source]
    if isinstance(column, Lookup):
        return _clipped(given[..., column.column].ravel(), column.last)
    return _clipped(given, column.last) + steps


def are_in_range(columns: Sequence[Column | None], sources: Sources) -> Any:
    """For each entry, or `None` if all are known to be."""
    inside = None
    for each in columns:
        if isinstance(each, Lookup):
            given = sources[each.source][..., each.column].ravel()
            own = given == _clipped(given, each.last).astype(given.dtype)
            inside = own if inside is None else inside & own
    return inside


def where_rows(kept: Any, entries: Any, other: Any) -> Any:
    if kept is None:
        return entries
    along = lax.broadcast_in_dim(kept, entries.shape, range(kept.ndim))
    return jnp.where(along, entries, np.asarray(other, entries.dtype))


def take(value: Any, pick: Pick, sources: Sources) -> Any:
    if run := _as_run(pick):
        axis, column = run
        end = column.start + column.step * (pick.length - 1) + 1
        rows = lax.slice_in_dim(value, column.start, end, column.step, axis)
        return jnp.swapaxes(rows[None], 0, axis + 1)
    return gather(value, _all_positions(pick, sources))


def place(entries: Any, pick: Pick, shape: Sequence[int], sources: Sources) -> Any:
    if not pick.axes:
        return entries.sum(0)
    if run := _as_run(pick):
        axis, column = run
        after = shape[axis] - column.start - column.step * (pick.length - 1) - 1
        rows = jnp.swapaxes(entries, 0, axis + 1)[0]
        padding = [(0, 0, 0)] * len(shape)
        padding[axis] = column.start, after, column.step - 1
        return lax.pad(rows, np.zeros((), rows.dtype), padding)
    return scatter(entries, _all_positions(pick, sources), shape)


def gather(value: Any, columns: Mapping[int, Any]) -> Any:
    axes, kept = _axes(columns, value.ndim)
    sizes = [1 if axis in columns else length for axis, length in enumerate(value.shape)]
    numbers = lax.GatherDimensionNumbers(tuple(range(1, 1 + len(kept))), axes, axes)
    rows = lax.gather(value, _stacked(columns), numbers, sizes, mode="promise_in_bounds")
    return lax.expand_dims(rows, [1 + axis for axis in axes])


def scatter(entries: Any, columns: Mapping[int, Any], shape: Sequence[int]) -> Any:
    """Entries that fall on one place add up in float32 at least, as they did in a product."""
    axes, kept = _axes(columns, len(shape))
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, 1 + len(kept))), axes, axes)
    rows = lax.squeeze(entries, [1 + axis for axis in axes]).astype(at_least_float32(entries.dtype))
    zeros = jnp.zeros(shape, rows.dtype)
    total = lax.scatter_add(zeros, _stacked(columns), rows, numbers, mode="drop")
    return total.astype(entries.dtype)


def _axes(columns: Mapping[int, Any], rank: int) -> tuple[tuple[int, ...], list[int]]:
    return tuple(sorted(columns)), [axis for axis in range(rank) if axis not in columns]


def _stacked(columns: Mapping[int, Any]) -> Any:
    return jnp.concatenate([columns[axis][:, None] for axis in sorted(columns)], 1)


def _all_positions(pick: Pick, sources: Sources) -> dict[int, Any]:
    own = enumerate(pick.columns)
    return {axis: positions(column, pick.length, sources) for axis, column in own if column}


def _as_run(pick: Pick) -> tuple[int, Count] | None:
    """If the pick is a slice."""
    axis, *others = pick.axes
    column = pick.columns[axis]
    return (
        (axis, column) if not others and isinstance(column, Count) and not column.period else None
    )


def _clipped(index: Any, last: int) -> Any:
    highest = min(last, jnp.iinfo(index.dtype).max)
    bounds = (np.asarray(each, index.dtype) for each in (0, highest))
    return jnp.clip(index, *bounds).astype(np.int32)
