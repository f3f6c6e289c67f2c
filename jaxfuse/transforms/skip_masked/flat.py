"""Values whose rows are merged onto one axis, which lies where the first of theirs did."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jaxfuse._jax import Aval
from jaxfuse.analysis.rows import Rows
from jaxfuse.ir.axis_rules import Part

_EACH_ONCE: dict[str, Any] = {
    "mode": "promise_in_bounds",
    "unique_indices": True,
    "wrap_negative_indices": False,
}


def _axes(rows: Rows) -> list[int]:
    return [axis for axis in rows.axes if isinstance(axis, int)]


def row_axis(rows: Rows) -> int | None:
    return min(_axes(rows), default=None)


def group_part(rows: Rows) -> Part:
    if not isinstance(group := rows.group, int):
        return group
    return group - max(sum(axis < group for axis in _axes(rows)) - 1, 0)


def shape_of(var: Var, rows: Rows, count: int, groups: int) -> list[int]:
    """With so many rows and groups."""
    lengths = {row_axis(rows): count, rows.group: groups}
    kept = (a for a in range(var.aval.ndim) if a == row_axis(rows) or a not in _axes(rows))
    return [lengths.get(axis, var.aval.shape[axis]) for axis in kept]


def merged(value: Any, rows: Rows) -> Any:
    if not (axes := _axes(rows)):
        return value
    lengths = dict(zip(axes, rows.lengths))
    value = jnp.broadcast_to(value, [lengths.get(a, n) for a, n in enumerate(value.shape)])
    return _collapsed(on_major_axis(value, axes[0]), axes)


def unmerged(value: Any, rows: Rows, aval: Aval) -> Any:
    if not (axes := _axes(rows)):
        return value
    if any(jax.typeof(value).sharding.spec):
        value = _lying(value, min(axes), aval.sharding.spec[axes[0]])
    return _expanded(value, axes, rows.lengths)


def taken(value: Any, picked: Any, rows: Rows) -> Any:
    """The tile that has these rows, on the last of their axes."""
    if not (axes := _axes(rows)):
        return value
    tile = jnp.asarray(value).at[*[slice(None)] * min(axes), picked].get(**_EACH_ONCE)
    return _expanded(tile, axes, (*[1] * (len(axes) - 1), len(picked)))


def put(total: Any, tile: Any, picked: Any, rows: Rows) -> Any:
    own = _collapsed(tile, axes := _axes(rows)).astype(total.dtype)
    return total.at[*[slice(None)] * min(axes), picked].set(own, **_EACH_ONCE)


def on_major_axis(value: Any, axis: int | None) -> Any:
    """Where its type states a sharding, only that of this axis, which a reshape can keep."""
    spec = jax.typeof(value).sharding.spec
    return _lying(value, axis, None if axis is None else spec[axis]) if any(spec) else value


def _lying(value: Any, axis: int | None, names: Any) -> Any:
    spec = jax.P(*(names if at == axis else None for at in range(value.ndim)))
    return jax.sharding.reshard(value, jax.typeof(value).sharding.update(spec=spec))


def _collapsed(value: Any, axes: list[int]) -> Any:
    first, stop = min(axes), min(axes) + len(axes)
    return lax.collapse(jnp.moveaxis(value, axes, range(first, stop)), first, stop)


def _expanded(value: Any, axes: list[int], lengths: tuple[int, ...]) -> Any:
    first = min(axes)
    assert value.shape[first] == math.prod(lengths)
    value = value.reshape(*value.shape[:first], *lengths, *value.shape[first + 1 :])
    return jnp.moveaxis(value, range(first, first + len(axes)), axes)
