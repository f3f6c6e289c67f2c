"""A stretch as a `scan` over tiles."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax.casts import cast_like
from jaxfuse.analysis.tile_loops import Stretch
from jaxfuse.ir import inline_calls
from jaxfuse.transforms.splicing import FlatFunction
from jaxfuse.transforms.tiles import Tile, empty_total, inputs_of


def tile_loop(
    stretch: Stretch, tiles: int, rewrite: Callable[[ClosedJaxpr, int], ClosedJaxpr] | None = None
) -> FlatFunction:
    """At least `tiles` equal tiles, if there are as many rows, and one for the rows left over.

    `rewrite` gets a tile's jaxpr and its number of rows. The inputs are its first row and its part
    of the stretch's.
    """
    rows, parts = stretch.rows, [stretch.parts[var] for var in stretch.outputs]

    def run(tile: Tile, operands: list[Any]) -> Iterable[Any]:
        if rewrite is None:
            return tile.run(stretch, operands)
        args = (jnp.asarray(tile.start, jnp.int32), *operands)
        fun = lambda start, *parts: list(Tile(rows, tile.size, start).run(stretch, parts))
        traced = inline_calls(_jax.trace(fun, [jax.typeof(arg) for arg in args]))
        return jaxpr_as_fun(rewrite(traced, tile.size))(*args)

    def looped(*args: Any) -> list[Any]:
        whole = dict(zip(inputs_of(stretch), args))
        inputs = [whole[var] for var, _ in stretch.inputs]
        empty = list(map(empty_total, stretch.outputs, parts))
        pairs = zip(fold_tiles(stretch, rows, tiles, run, inputs, empty), stretch.outputs)
        return [cast_like(total.astype(var.aval.dtype), var.aval) for total, var in pairs]

    return looped


def fold_tiles(
    stretch: Stretch,
    rows: int,
    tiles: int,
    run: Callable[[Tile, list[Any]], Iterable[Any]],
    inputs: Sequence[Any],
    totals: list[Any],
) -> list[Any]:
    """`totals`, with what `run` makes of each tile of `inputs`. Both hold `rows` of the stretch's."""
    parts = [stretch.parts[var] for var in stretch.outputs]
    size = max(rows // tiles, 1)
    trips, left_over = divmod(rows, size)

    def add_tile(totals: list[Any], tile: Tile) -> list[Any]:
        operands = [tile.take(value, axis) for value, (_, axis) in zip(inputs, stretch.inputs)]
        return list(map(tile.gather, totals, run(tile, operands), parts))

    def step(totals: list[Any], start: Any) -> tuple[list[Any], None]:
        return add_tile(totals, Tile(rows, size, start)), None

    if left_over:
        # First, so that the loop waits for it and the two don't hold their buffers at once.
        totals = add_tile(totals, Tile(rows, left_over, rows - left_over))
    return lax.scan(step, totals, jnp.arange(trips, dtype=jnp.int32) * size)[0]
