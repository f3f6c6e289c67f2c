"""Tracing a schedule: its loops, on one device or on each, and the work between them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jaxfuse._jax.casts import cast_like
from jaxfuse.analysis.tile_loops import TileLoop, accumulator_dtype
from jaxfuse.flax.microbatches.schedule import Schedule
from jaxfuse.ir.axis_rules import Part, Partial
from jaxfuse.transforms.shards import COMBINE_SHARDS
from jaxfuse.transforms.splicing import FlatFunction, as_function
from jaxfuse.transforms.tile_loop import in_tiles_of_a_shard, tile_loop, with_its_derivative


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
        run_whole(awaited := graph.ancestors(loop.rules) & pending)
        pending -= awaited
        fun = _on_each_device(loop) if devices > 1 else tile_loop(loop, loop.rows)
        call(with_its_derivative(loop, fun), loop.arguments, list(loop.outputs))
    run_whole(pending)
    return [values[atom] if isinstance(atom, Var) else atom.val for atom in graph.outvars]


def _on_each_device(loop: TileLoop) -> FlatFunction:
    """Each device loops over its own rows. Then the sums are reduced once, in their wide types."""
    mesh = jax.sharding.get_abstract_mesh()
    axes, rows = mesh.axis_names, loop.rows // mesh.size
    parts = list(loop.outputs.values())

    def spec(part: Part) -> jax.P:
        return jax.P(*[None] * part, axes) if isinstance(part, int) else jax.P()

    def reduced(total: Any, var: Var, part: Part) -> Any:
        if part is Partial.SUM:
            return lax.psum(total.astype(accumulator_dtype(var, part)), axes)
        if isinstance(part, Partial):  # `pmax` takes no bools, and may drop a NaN.
            return COMBINE_SHARDS[part](lax.all_gather(total, axes), (0,))
        return total

    def local(*inputs: Any) -> list[Any]:
        totals = in_tiles_of_a_shard(loop, rows, rows, lax.axis_index(axes) * rows, *inputs)
        return list(map(reduced, map(jnp.asarray, totals), loop.outputs, parts))

    def sharded(*args: Any) -> list[Any]:
        whole = dict(zip(loop.arguments, args))
        totals = jax.shard_map(
            local,
            in_specs=tuple(spec(axis) for _, axis in loop.inputs),
            out_specs=list(map(spec, parts)),
            check_vma=False,
        )(*(whole[var] for var, _ in loop.inputs))
        pairs = zip(totals, loop.outputs)
        return [cast_like(total.astype(var.aval.dtype), var.aval) for total, var in pairs]

    return sharded
