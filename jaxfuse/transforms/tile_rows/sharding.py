"""Where tiles can be cut on several devices."""

import jax
from jax.extend.core import ClosedJaxpr

from jaxfuse import _jax
from jaxfuse.analysis.shardings import Shardings
from jaxfuse.context import Context, on_one_device
from jaxfuse.cost.tiling import LoopCost
from jaxfuse.ir import Scope, is_array
from jaxfuse.transforms.shards import Split, runs_in_shard

UNSEEN = "the shardings of the rows can't be seen here"


def why_no_tiles(
    jaxpr: ClosedJaxpr, scope: Scope, shardings: Shardings, context: Context
) -> str | None:
    if context.nested and _has_idle_axis(jaxpr):
        return "a vmap around the step may take an idle mesh axis, and JAX can't batch a loop so"
    named = all(isinstance(s, jax.NamedSharding | None) for s in context.in_shardings)
    if not on_one_device(context, scope) and (context.devices is None or not named):
        return UNSEEN
    return None if shardings.has_one_mesh else "the step's values lie on two meshes"


def split_for(cost: LoopCost) -> Split | None:
    """For a loop along a sharded axis. A `shard_map` that checks varying axes takes none that doesn't."""
    checked = jax.sharding.get_abstract_mesh().manual_axes and _jax.checks_varying_axes()
    if checked or cost.loop.rows % cost.shards or not runs_in_shard(cost.loop):
        return None
    mesh = cost.shardings.mesh
    if mesh is None:
        return None
    return Split.beside_others(mesh, cost.mesh_axes).casting_first([cost.loop], cost.shardings)


def _has_idle_axis(jaxpr: ClosedJaxpr) -> bool:
    """Whether a checked `shard_map` splits no input over one of its axes, as `spmd_axis_name` needs."""
    arrays = filter(is_array, jaxpr.jaxpr.invars)
    used = {axis for var in arrays for axis in _jax.varying_axes(var.aval)}
    mesh = jax.sharding.get_abstract_mesh()
    idle = [axis for axis in mesh.manual_axes if axis not in used and mesh.shape[axis] > 1]
    return _jax.checks_varying_axes() and bool(idle)
