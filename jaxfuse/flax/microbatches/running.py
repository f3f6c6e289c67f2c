"""Tracing a schedule: its loops, on one device or on each, and the work between them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jaxfuse import _jax
from jaxfuse._jax.casts import cast_like
from jaxfuse.analysis.tile_loops import Stretch, accumulator_dtype
from jaxfuse.flax.microbatches.schedule import Schedule
from jaxfuse.ir.axis_rules import Part, Partial
from jaxfuse.transforms.shards import COMBINE_SHARDS
from jaxfuse.transforms.splicing import FlatFunction, as_function, with_derivative_of
from jaxfuse.transforms.tile_loop import fold_tiles, tile_loop
from jaxfuse.transforms.tiles import Tile, derivatives_differ, empty_total, inputs_of


def run_schedule(chosen: Schedule, arguments: Sequence[Any], devices: int) -> list[Any]:
    graph = chosen.graph
    values = dict(zip(graph.invars, arguments))
    values.update(zip(graph.jaxpr.jaxpr.constvars, graph.jaxpr.consts))

    def call(fun: FlatFunction, inputs: Sequence[Var], outputs: Sequence[Var]) -> None:
        values.update(zip(outputs, fun(*(values[var] for var in inputs)), strict=True))

    def run_whole(group: set[int]) -> None:
        # All results, since a loop may repeat some of these equations.
        outputs = [var for index in sorted(group) for var in graph.eqns[index].outvars]
        outputs = [var for var in outputs if graph.consumers(var) or var in graph.returned]
        inputs = graph.inputs_of(group)
        call(as_function(graph, group, inputs, outputs), inputs, outputs)

    pending = set(chosen.whole)
    for loop in chosen.loops:
        run_whole(loop.awaited & pending)
        pending -= loop.awaited
        stretch = loop.stretch
        inputs, outputs = inputs_of(stretch), stretch.outputs
        fun = _on_each_device(stretch) if devices > 1 else tile_loop(stretch, stretch.rows)
        if derivatives_differ(stretch):
            reference = as_function(stretch.graph, stretch.rules.keys(), inputs, outputs)
            fun = with_derivative_of(reference, fun)
        call(fun, inputs, outputs)
    run_whole(pending)
    return [values[atom] if isinstance(atom, Var) else atom.val for atom in graph.outvars]


def _on_each_device(stretch: Stretch) -> FlatFunction:
    """Each device loops over its own rows. Then the sums are reduced once, in their wide types."""
    mesh = jax.sharding.get_abstract_mesh()
    axes, rows = mesh.axis_names, stretch.rows // mesh.size
    parts = [stretch.parts[var] for var in stretch.outputs]

    def spec(part: Part) -> jax.P:
        return jax.P(*[None] * part, axes) if isinstance(part, int) else jax.P()

    def own_total(var: Var, part: Part) -> Any:
        shape = [n // mesh.size if axis == part else n for axis, n in enumerate(var.aval.shape)]
        return empty_total(Var(_jax.ShapedArray(tuple(shape), var.aval.dtype)), part)

    def reduced(total: Any, var: Var, part: Part) -> Any:
        if part is Partial.SUM:
            return lax.psum(total.astype(accumulator_dtype(var, part)), axes)
        if isinstance(part, Partial):  # `pmax` takes no bools, and may drop a NaN.
            return COMBINE_SHARDS[part](lax.all_gather(total, axes), (0,))
        return total

    def local(*inputs: Any) -> list[Any]:
        first = lax.axis_index(axes) * rows

        def run(tile: Tile, operands: Sequence[Any]) -> Any:
            among_all = Tile(stretch.rows, tile.size, first + tile.start, is_shard=True)
            return among_all.run(stretch, operands)

        if rows == 1:
            totals = run(Tile(1, 1, 0), inputs)
        else:
            empty = list(map(own_total, stretch.outputs, parts))
            totals = fold_tiles(stretch, rows, rows, run, inputs, empty)
        return list(map(reduced, map(jnp.asarray, totals), stretch.outputs, parts))

    def sharded(*args: Any) -> list[Any]:
        whole = dict(zip(inputs_of(stretch), args))
        totals = jax.shard_map(
            local,
            in_specs=tuple(spec(axis) for _, axis in stretch.inputs),
            out_specs=list(map(spec, parts)),
            check_vma=False,
        )(*(whole[var] for var, _ in stretch.inputs))
        pairs = zip(totals, stretch.outputs)
        return [cast_like(total.astype(var.aval.dtype), var.aval) for total, var in pairs]

    return sharded
