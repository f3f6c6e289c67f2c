"""A scatter that gives each row one entry is a comparison with an `iota`."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse.analysis.dimensions import can_cut
from jaxfuse.analysis.inflation import LIGHT
from jaxfuse.ir import Graph, is_array, reachable, rule_for, size


def has_one_entry_a_row(eqn: JaxprEqn) -> bool:
    if not is_plain_scatter(eqn) or not eqn.params["dimension_numbers"].operand_batching_dims:
        return False
    numbers = eqn.params["dimension_numbers"]
    operand, indices, updates = (atom.aval.shape for atom in eqn.invars)
    loose = (
        n for at, n in enumerate(indices[:-1]) if at not in numbers.scatter_indices_batching_dims
    )
    windows = zip(_window_axes(eqn), numbers.update_window_dims)
    indexed = numbers.scatter_dims_to_operand_dims
    whole = all(
        updates[own] == operand[axis] or (updates[own] == 1 and axis in indexed)
        for axis, own in windows
    )
    return whole and all(length == 1 for length in loose)


def is_narrowed(graph: Graph, scatter: JaxprEqn) -> bool:
    """Whether light work leads to a narrower array. Otherwise XLA scatters into one that it makes anyway."""
    [whole] = scatter.outvars

    def large_results(var: Var) -> list[Var]:
        readers = (graph.eqns[index] for index in graph.consumers(var))
        light = (eqn for eqn in readers if rule_for(eqn).family in LIGHT)
        return [each for eqn in light for each in eqn.outvars if 2 * size(each) > size(whole)]

    made = reachable([whole], large_results)
    return any(var.aval.dtype.itemsize < whole.aval.dtype.itemsize for var in made)


def is_plain_scatter(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "scatter-add" or not _jax.is_plain(eqn) or not can_cut(eqn):
        return False
    has_numbers = all(is_array(atom) and size(atom) for atom in eqn.invars)
    short = max(eqn.outvars[0].aval.shape, default=0) < 2**31 - 1
    return has_numbers and short and eqn.params["mode"] is not lax.GatherScatterMode.ONE_HOT


def _window_axes(eqn: JaxprEqn) -> list[int]:
    numbers = eqn.params["dimension_numbers"]
    others = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    return [axis for axis in range(eqn.outvars[0].aval.ndim) if axis not in others]


def positions(eqn: JaxprEqn, column: Any, length: int) -> Any:
    """Where indices land on an axis, as 32-bit integers. One that is dropped lands on `length`."""
    last = np.array(min(length - 1, np.iinfo(column.dtype).max), column.dtype)
    clipped = jnp.clip(column, 0, last)
    if eqn.params["mode"] is lax.GatherScatterMode.CLIP:
        return clipped.astype(np.int32)
    return jnp.where(clipped == column, clipped.astype(np.int32), np.int32(length))


def as_mask(eqn: JaxprEqn, zeros: Any, indices: Any, updates: Any) -> list[Any]:
    numbers, shape = eqn.params["dimension_numbers"], zeros.shape
    batched = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    of_indices = [batched.get(axis) for axis in range(indices.ndim - 1)]
    windows, rows = dict(zip(numbers.update_window_dims, _window_axes(eqn))), iter(of_indices)
    of_updates = [windows[axis] if axis in windows else next(rows) for axis in range(updates.ndim)]

    def aligned(value: Any, axes: list[int | None]) -> Any:
        value = lax.squeeze(value, [at for at, axis in enumerate(axes) if axis is None])
        kept = [axis for axis in axes if axis is not None]
        ordered = lax.transpose(value, np.argsort(kept).tolist())
        return lax.expand_dims(ordered, [axis for axis in range(len(shape)) if axis not in kept])

    # A window as long as its axis can start in one place only.
    starts = dict(enumerate(shape)) | {
        axis: shape[axis] - updates.shape[own] + 1 for own, axis in windows.items()
    }
    with _jax.context_of(eqn):
        tests = [
            aligned(positions(eqn, indices[..., column], starts[axis]), of_indices)
            == aligned(lax.iota(np.int32, starts[axis]), [axis])
            for column, axis in enumerate(numbers.scatter_dims_to_operand_dims)
        ]
        unindexed = {*numbers.inserted_window_dims} - {*numbers.scatter_dims_to_operand_dims}
        tests += [
            aligned(lax.iota(np.int32, shape[axis]), [axis]) == 0 for axis in sorted(unindexed)
        ]
        hit = functools.reduce(jnp.logical_and, tests, jnp.array(True))
        return [jnp.where(hit, aligned(updates, of_updates), zeros)]
