"""Results that the rows of a `vmap` share, such as a penalty on the weights.

The backward rule of a custom VJP runs for each row, so it would count a shared cotangent once for
each. So every result has a twin that differs by row, and takes its derivative from that.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfuse import compat
from jaxfuse.graph.splicing import vary

_graft_p = Primitive("graft_derivative")
_graft_p.def_impl(lambda value, twin, active: value)
_graft_p.def_abstract_eval(lambda value, twin, active: value)
mlir.register_lowering(_graft_p, lambda ctx, value, twin, active: [value])
ad.defjvp(_graft_p, None, lambda tangent, value, twin, active: tangent, None)


def graft(value: Any, twin: Any, active: Any) -> Any:
    """`value`, with the derivative of `twin`. If shared, that of the first `active` row."""
    return _graft_p.bind(value, twin, jnp.broadcast_to(active, jnp.shape(value)))


def _graft_rows(args: Any, dims: Any) -> tuple[Any, int | None]:
    args = list(map(jnp.asarray, args))
    rows = next(arg.shape[dim] for arg, dim in zip(args, dims) if dim is not None)
    twin, active = (batching.bdim_at_front(args[i], dims[i], rows) for i in (1, 2))
    if dims[0] is not None:
        return _graft_p.bind(jnp.moveaxis(args[0], dims[0], 0), twin, active), 0
    # One row takes the whole cotangent. A part of it might underflow, or escape a rule that clips.
    number = jnp.where(active, lax.broadcasted_iota(jnp.int32, active.shape, 0), rows)
    first = active & (number == number.min(0, keepdims=True, initial=rows))
    chosen = lax.reduce_sum(jnp.where(first, twin, 0), (0,))
    return _graft_p.bind(args[0], chosen, active.any(0)), None


batching.primitive_batchers[_graft_p] = _graft_rows


def twin_of(value: Any, by_row: Any) -> Any:
    """`value`, batched wherever `by_row` is."""
    return jnp.where(vary(by_row, compat.varying_axes(jax.typeof(value))), value, value)


def true_by_row(inputs: list[Any]) -> Any:
    """True, batched by every `vmap` that batches one of the inputs."""
    arrays = [x for x in inputs if isinstance(jax.typeof(x), compat.ShapedArray)]
    return _true_by_row(jnp.array(True), lax.stop_gradient(arrays))


@custom_vmap
def _true_by_row(flag: Any, inputs: Any) -> Any:
    return flag


@_true_by_row.def_vmap
def _true_for_rows(rows: int, batched: Any, flag: Any, inputs: Any) -> tuple[Any, bool]:
    if not batched[0]:
        flag = jnp.broadcast_to(flag, (rows, *jnp.shape(flag)))
    return _true_by_row(flag, inputs), True
