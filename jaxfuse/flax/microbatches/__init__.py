"""A gradient that is traced on the whole batch, and runs a microbatch at a time.

n = reduce_sum mask                        n = reduce_sum mask
e:f32[256] = model w x                     total, dw = scan over 8 microbatches, from zeros:
loss = reduce_sum (e * mask) / n     ->        e:f32[32] = model w x[tile]
dw = model_vjp w x (mask / n)                  total += reduce_sum (e * mask[tile])
                                               dw += model_vjp w x[tile] (mask[tile] / n)
                                           loss = total / n
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse.context import Finding
from jaxfuse.flax.microbatches.following import Batch, follow_batch, with_checkpoint_opened
from jaxfuse.flax.microbatches.running import run_schedule
from jaxfuse.flax.microbatches.schedule import schedule
from jaxfuse.flax.microbatches.verdict import judge
from jaxfuse.ir import Graph, descend, inline_calls
from jaxfuse.transforms.indexing import with_batching_axes


def in_microbatches(
    gradient: Callable[..., Any], params: Any, batch: Any, key: Any, accumulate: int, devices: int
) -> tuple[Any, list[Finding]]:
    """`gradient(params, batch, key, seed)`, and what to report. `seed` is its cotangent, one.

    Several `devices` are those of the current mesh, whose axes are automatic.
    """
    arguments = params, batch, key, np.True_
    traced, shapes = jax.make_jaxpr(gradient, return_shape=True)(*arguments)
    jaxpr = descend(_jax.without_dead_code(inline_calls(traced)), with_batching_axes)
    graph = Graph(jaxpr)
    of_params, of_batch, _, seed = jax.tree.unflatten(jax.tree.structure(arguments), graph.invars)
    inputs = Batch(jax.tree.leaves(of_params), jax.tree.leaves(of_batch), seed)
    rows = devices * accumulate
    spread = follow_batch(graph, inputs, rows)
    if (opened := with_checkpoint_opened(graph, spread)) is not graph:
        graph, spread = opened, follow_batch(opened, inputs, rows)
    chosen = schedule(graph, inputs, rows, spread)
    is_split, findings = judge(chosen, accumulate, devices)
    leaves = jax.tree.leaves(arguments)
    results = run_schedule(chosen, leaves, devices) if is_split else jaxpr_as_fun(jaxpr)(*leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), results), findings
