"""Running a loop on the kept rows, gathered into full tiles.

The last tile is filled up with dropped rows, and computes on them just what `jit` does. All loops
of a mask take the same rows, so none reads a row that an earlier one has skipped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax.casts import vary
from jaxfuse.analysis.masked import MaskedWork
from jaxfuse.analysis.masks import Mask, Unlike, index_batching_axes, picked_axes
from jaxfuse.analysis.rows import Rows
from jaxfuse.analysis.tile_loops import accumulator_dtype
from jaxfuse.ir.axis_rules import Part, Partial
from jaxfuse.transforms.shards import Split
from jaxfuse.transforms.skip_masked import flat
from jaxfuse.transforms.skip_masked.loops import KeptLoop
from jaxfuse.transforms.tile_loop import bounded_loop
from jaxfuse.transforms.tiles import Tile, restated

_CAPACITIES = 4


class _GatheredTile(Tile):
    """Its rows may have come from several axes, so no length tells how many there are."""

    def resized(self, length: int) -> int:
        return self.size


@dataclasses.dataclass(frozen=True)
class OnKeptRows:
    """A function of the masks' values and then of the loop's arguments.

    Attributes:
        tiles: For all rows of one group on one device.
        by_capacity: Whether one branch runs a fixed number of them, rather than a loop as many as it takes.
        sum_axes: For the sums that are split as the rows are, along which axis.
    """

    work: MaskedWork
    kept: KeptLoop
    tiles: int
    by_capacity: bool
    split: Split | None
    sum_axes: Mapping[Var, int]

    def __call__(self, *args: Any) -> list[Any]:
        masks, loop = self.work.masks, self.kept.loop
        keep = functools.reduce(jnp.logical_or, map(_kept_rows, masks, args))
        whole = dict(zip(loop.arguments, args[len(masks) :]))
        whole = {var: self.split.held(var, x) for var, x in whole.items()} if self.split else whole
        inputs = [
            flat.merged(whole[var], rows) for (var, _), rows in zip(loop.inputs, self.kept.reads)
        ]
        run = functools.partial(self._by_shard, self.split) if self.split else self._by_group
        results = run(keep, *inputs)
        return [
            restated(loop.graph, var, flat.unmerged(total.astype(var.aval.dtype), rows, var.aval))
            for total, var, rows in zip(results, loop.outputs, self.kept.writes)
        ]

    def _by_shard(self, split: Split, keep: Any, *inputs: Any) -> list[Any]:
        """All mesh axes are manual, so nothing in a loop waits for another device."""
        given = [1, *(flat.row_axis(rows) for rows in self.kept.reads)]
        made = [flat.row_axis(rows) for rows in self.kept.writes]

        # A sum that is wanted in shards is scattered here, or XLA may send all of it to all.
        scattered = [self.sum_axes.get(var) for var in self.kept.loop.outputs]

        def shared(x: Any, var: Var, rows: int | None, axis: int | None) -> Any:
            if rows is not None:
                return x
            x = x.astype(var.aval.dtype)
            return (
                x[None]
                if axis is None
                else lax.psum_scatter(x, split.axes, scatter_dimension=axis, tiled=True)
            )

        def local(*operands: Any) -> list[Any]:
            return [
                *map(shared, self._by_group(*operands), self.kept.loop.outputs, made, scattered)
            ]

        axes = [axis if rows is None else rows for rows, axis in zip(made, scattered)]
        results = jax.shard_map(
            local,
            mesh=split.mesh,
            in_specs=tuple(map(split.spec, given)),
            out_specs=[split.spec(at or 0) for at in axes],
            check_vma=False,
        )(*map(split.placed, (keep, *inputs), given))
        return [lax.reduce_sum(x, (0,)) if at is None else x for x, at in zip(results, axes)]

    def _by_group(self, keep: Any, *inputs: Any) -> list[Any]:
        groups, count = keep.shape
        if not self.work.masks[0].rows.groups:
            return self._one_group(keep[0], inputs)

        def add_group(totals: list[Any], number: Any) -> tuple[list[Any], None]:
            tile = Tile(groups, 1, number)
            axes = (
                at if isinstance(at, int) else None for at in map(flat.group_part, self.kept.reads)
            )
            results = self._one_group(tile.take(keep, 0)[0], [*map(tile.take, inputs, axes)])
            return [
                *map(tile.gather, totals, results, map(flat.group_part, self.kept.writes))
            ], None

        return lax.scan(add_group, self._empty(count, groups), jnp.arange(groups, dtype="int32"))[0]

    def _one_group(self, keep: Any, inputs: Sequence[Any]) -> list[Any]:
        count = len(keep)
        size = max(count // self.tiles, 1)
        most, left_over = divmod(count, size)
        order = jnp.argsort(~keep, stable=True).astype(jnp.int32)
        trips = (keep.sum(dtype=jnp.int32) - left_over + size - 1) // size

        def add_tile(totals: list[Any], start: Any, length: int = size) -> list[Any]:
            picked = lax.dynamic_slice_in_dim(order, start, length, allow_negative_indices=False)
            tile = _GatheredTile(count, length, 0, is_shard=bool(self.split))
            operands = [flat.taken(x, picked, rows) for x, rows in zip(inputs, self.kept.reads)]
            return [
                tile.gather(total, x, Partial.SUM)
                if flat.row_axis(rows) is None
                else flat.put(total, x, picked, rows)
                for total, x, rows in zip(
                    totals, tile.run(self.kept.loop, operands), self.kept.writes
                )
            ]

        def start() -> list[Any]:
            empty = self._empty(count, 1)
            return add_tile(empty, 0, left_over) if left_over else empty

        add_trip = lambda totals, trip: add_tile(totals, left_over + trip * size)
        return (_in_a_branch if self.by_capacity else _in_a_loop)(add_trip, start, trips, most)

    def _empty(self, count: int, groups: int) -> list[Any]:
        def empty(var: Var, rows: Rows) -> Any:
            part: Part = Partial.SUM if Partial.SUM in (rows.group, *rows.axes) else None
            known = self.work.known.get(var)
            fill = _any_value(known.value) if known else 0
            shape, dtype = flat.shape_of(var, rows, count, groups), accumulator_dtype(var, part)
            return vary(jnp.full(shape, fill, dtype), _jax.varying_axes(var.aval))

        return list(map(empty, self.kept.loop.outputs, self.kept.writes))


def _in_a_loop(
    add_trip: Callable[..., Any], start: Callable[[], Any], trips: Any, most: int
) -> Any:
    return bounded_loop(add_trip, start(), trips, most)


def _in_a_branch(
    add_trip: Callable[..., Any], start: Callable[[], Any], trips: Any, most: int
) -> Any:
    step = lambda totals, trip: (add_trip(totals, trip), None)
    run = lambda count: lax.scan(step, start(), jnp.arange(count, dtype=jnp.int32))[0]
    capacities = sorted({math.ceil(most * n / _CAPACITIES) for n in range(1, _CAPACITIES + 1)})
    index = sum(((trips > each).astype(jnp.int32) for each in capacities[:-1]), np.int32(0))
    return lax.switch(index, [functools.partial(run, each) for each in capacities])


def _any_value(known: Any) -> Any:
    return int(known.number == 0) if isinstance(known, Unlike) else known


def _kept_rows(mask: Mask, value: Any) -> Any:
    """A bool for each group and row. A NaN keeps its row."""
    rows = mask.rows
    if mask.picker:
        keep = _named_entries(mask.picker, flat.on_major_axis(value, None))
    elif isinstance(mask.off, Unlike):  # An index out of range may pick any case.
        keep = (value == mask.off.number) | (value < 0) | (value > mask.off.cases - 1)
    else:
        keep = value != np.asarray(mask.off).astype(value.dtype)
    keep = flat.merged(
        keep.any([a for a in range(keep.ndim) if a not in rows.held], keepdims=True), rows
    )
    order = [at for at in (flat.group_part(rows), flat.row_axis(rows)) if isinstance(at, int)]
    keep = lax.squeeze(jnp.moveaxis(keep, order, range(len(order))), range(len(order), keep.ndim))
    return keep if rows.groups else keep[None]


def _named_entries(eqn: JaxprEqn, indices: Any) -> Any:
    """An index out of range names the nearest entry, which a gather may read."""
    axes = picked_axes(eqn) or ()
    batching = axes[: len(index_batching_axes(eqn))]
    shape = [n if axis in axes else 1 for axis, n in enumerate(eqn.invars[0].aval.shape)]
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(),
        inserted_window_dims=tuple(axis for axis in range(len(shape)) if axis not in batching),
        scatter_dims_to_operand_dims=axes[len(batching) :],
        operand_batching_dims=batching,
        scatter_indices_batching_dims=index_batching_axes(eqn),
    )
    ones = jnp.ones(indices.shape[:-1], jnp.int32)
    return lax.scatter_max(jnp.zeros(shape, jnp.int32), indices, ones, numbers, mode="clip") > 0
