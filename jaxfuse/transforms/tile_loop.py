"""Running a tile loop, as a `scan` over its tiles."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax.casts import cast_like
from jaxfuse.analysis.tile_loops import TileLoop
from jaxfuse.ir import inline_calls
from jaxfuse.transforms.splicing import Edit, FlatFunction, as_function, with_derivative_of
from jaxfuse.transforms.tiles import Tile, derivatives_differ, empty_total


def tile_loop(
    loop: TileLoop, tiles: int, rewrite: Callable[[ClosedJaxpr, int], ClosedJaxpr] | None = None
) -> FlatFunction:
    """At least `tiles` equal tiles, if there are as many rows, and one for the rows left over.

    `rewrite` gets a tile's jaxpr and its number of rows. The inputs are its first row and its part
    of the loop's.
    """
    rows, parts = loop.rows, list(loop.outputs.values())

    def run(tile: Tile, operands: list[Any]) -> Iterable[Any]:
        if rewrite is None:
            return tile.run(loop, operands)
        args = (jnp.asarray(tile.start, jnp.int32), *operands)
        fun = lambda start, *parts: list(Tile(rows, tile.size, start).run(loop, parts))
        traced = inline_calls(_jax.trace(fun, [jax.typeof(arg) for arg in args]))
        return jaxpr_as_fun(rewrite(traced, tile.size))(*args)

    def looped(*args: Any) -> list[Any]:
        whole = dict(zip(loop.arguments, args))
        inputs = [whole[var] for var, _ in loop.inputs]
        empty = list(map(empty_total, loop.outputs, parts))
        pairs = zip(_fold_tiles(loop, rows, tiles, run, inputs, empty), loop.outputs)
        return [cast_like(total.astype(var.aval.dtype), var.aval) for total, var in pairs]

    return looped


def in_tiles_of_a_shard(
    loop: TileLoop, rows: int, tiles: int, first: Any, *inputs: Any
) -> list[Any]:
    """One device's part of each output, from its part of each input: `rows` rows from `first` on."""

    def run(tile: Tile, operands: Sequence[Any], first: Any = first) -> list[Any]:
        return list(
            Tile(loop.rows, tile.size, first + tile.start, is_shard=True).run(loop, operands)
        )

    at_once = lambda first, *inputs: run(Tile(rows, rows, 0), inputs, first)
    if min(rows, tiles) == 1:
        return at_once(first, *inputs)
    avals = _jax.trace(at_once, [jax.typeof(each) for each in (first, *inputs)]).out_avals
    empty = list(map(empty_total, map(Var, avals), loop.outputs.values()))
    return _fold_tiles(loop, rows, tiles, run, inputs, empty)


def with_its_derivative(loop: TileLoop, fun: FlatFunction) -> FlatFunction:
    """`fun`, which runs the loop, with the derivative of the plain equations where that differs."""
    if not derivatives_differ(loop):
        return fun
    inputs = loop.graph.inputs_of(loop.rules.keys())
    whole = as_function(loop.graph, loop.rules.keys(), inputs, list(loop.outputs))

    def reference(*args: Any) -> Sequence[Any]:
        return whole(*map(dict(zip(loop.arguments, args)).get, inputs))

    return with_derivative_of(reference, fun)


def splice(edit: Edit, loop: TileLoop, fun: FlatFunction) -> None:
    """Has `fun`, which runs the loop, supply its outputs. What others still read stays too."""
    last = loop.graph.producers(loop.outputs)
    edit.replace({*last}, with_its_derivative(loop, fun), loop.arguments, list(loop.outputs))


def bounded_loop(step: Callable[[Any, Any], Any], start: Any, trips: Any, most: int) -> Any:
    """Folds `step(state, trip)`. The bound in its test tells the estimate how long it can be."""
    goes_on = lambda state: state[0] < lax.min(trips, np.int32(most))
    advance = lambda state: (state[0] + 1, step(state[1], state[0]))
    return lax.while_loop(goes_on, advance, (jnp.zeros_like(trips), start))[1]


def _fold_tiles(
    loop: TileLoop,
    rows: int,
    tiles: int,
    run: Callable[[Tile, list[Any]], Iterable[Any]],
    inputs: Sequence[Any],
    totals: list[Any],
) -> list[Any]:
    """`totals`, with what `run` makes of each tile of `inputs`. Both hold `rows` of the loop's."""
    parts = list(loop.outputs.values())
    size = max(rows // tiles, 1)
    trips, left_over = divmod(rows, size)

    def add_tile(totals: list[Any], tile: Tile) -> list[Any]:
        operands = [tile.take(value, axis) for value, (_, axis) in zip(inputs, loop.inputs)]
        return list(map(tile.gather, totals, run(tile, operands), parts))

    def step(totals: list[Any], start: Any) -> tuple[list[Any], None]:
        return add_tile(totals, Tile(rows, size, start)), None

    if left_over:
        # First, so that the loop waits for it and the two don't hold their buffers at once.
        totals = add_tile(totals, Tile(rows, left_over, rows - left_over))
    return lax.scan(step, totals, jnp.arange(trips, dtype=jnp.int32) * size)[0]
