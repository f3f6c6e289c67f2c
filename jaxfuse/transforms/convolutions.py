"""Convolutions that keep their speed in a loop or a branch.

XLA:CPU has one fast layout, NHWC with HWIO, and converts to it only in the outermost computation.
Anywhere else the two convolutions of a gradient take up to a hundred times as long. This primitive
is a convolution to every pass, stays one under `grad` and `vmap`, and on a CPU is lowered in that
layout, between transposes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, primitives
from jax.interpreters import ad, mlir

from jaxfuse import _jax
from jaxfuse._jax.casts import zeros
from jaxfuse.ir import Form, form_of
from jaxfuse.ir.inlining import map_bodies

_PLAIN = primitives.conv_general_dilated_p


def with_fast_convolutions(jaxpr: ClosedJaxpr, everywhere: bool = False) -> ClosedJaxpr:
    """Respells the convolutions in loops and branches, or `everywhere` for what will be one."""
    jaxpr = map_bodies(
        jaxpr,
        lambda body, eqn: with_fast_convolutions(
            body, everywhere or form_of(eqn) in (Form.COND, Form.SCAN, Form.WHILE)
        ),
    )
    if not everywhere or not any(eqn.primitive is _PLAIN for eqn in jaxpr.eqns):
        return jaxpr
    eqns = [e.replace(primitive=convolution_p) if e.primitive is _PLAIN else e for e in jaxpr.eqns]
    return _jax.rebuild(jaxpr, eqns)


def _in_fast_layout(
    image: Any,
    kernel: Any,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    out_sharding: jax.NamedSharding | None,
    **params: Any,
) -> Any:
    (batch, features, *pixels), (outputs, inputs, *window), result = dimension_numbers
    rank = image.ndim
    channels_last = (0, rank - 1, *range(1, rank - 1))
    order = (result[0], *result[2:], result[1])
    if out_sharding is not None:
        spec = [*out_sharding.spec.partitions, *[None] * rank]
        moved = out_sharding.spec.update(partitions=[spec[axis] for axis in order])
        out_sharding = out_sharding.update(spec=moved)
    image = lax.transpose(image, (batch, *pixels, features))
    # XLA would turn groups of the batch into one more dimension, again in a slow layout.
    if (groups := params["batch_group_count"]) > 1 and not any(jax.typeof(image).sharding.spec):
        rows, *rest, channels = image.shape
        grouped = jnp.moveaxis(image.reshape(groups, rows // groups, *rest, channels), 0, -2)
        image = grouped.reshape(rows // groups, *rest, groups * channels)
        params |= {"batch_group_count": 1, "feature_group_count": groups}
    convolved = _PLAIN.bind(
        image,
        lax.transpose(kernel, (*window, inputs, outputs)),
        dimension_numbers=lax.ConvDimensionNumbers(
            channels_last, (rank - 1, rank - 2, *range(rank - 2)), channels_last
        ),
        out_sharding=out_sharding,
        **params,
    )
    return lax.transpose(convolved, np.argsort(order).tolist())


def _respelled(jaxpr: ClosedJaxpr) -> Callable[..., list[Any]]:
    return jaxpr_as_fun(with_fast_convolutions(jaxpr, everywhere=True))


def _transpose(side: int, cotangent: Any, *operands: Any, **params: Any) -> Any:
    def pull_back(cotangent: Any, fixed: Any) -> Any:
        convolve = lambda x: _PLAIN.bind(*((fixed, x) if side else (x, fixed)), **params)
        return jax.linear_transpose(convolve, zeros(operands[side].aval))(cotangent)

    args = cotangent, operands[1 - side]
    traced = _jax.without_dead_code(_jax.trace(pull_back, [jax.typeof(x) for x in args]))
    return _respelled(traced)(*args)[0]


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return convolution_p.bind(*args, **params), None
    result_dim = []

    def by_rows(*args: Any) -> list[Any]:
        result, dim = _jax.batching_rule(_PLAIN)(axis, args, dims, **params)
        result_dim.append(dim)
        return [result]

    [result] = _respelled(_jax.trace(by_rows, [jax.typeof(arg) for arg in args]))(*args)
    return result, result_dim[0]


convolution_p = _jax.variant_of(_PLAIN, batch=_batch)
ad.defbilinear(convolution_p, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
mlir.register_lowering(convolution_p, mlir.lower_fun(_in_fast_layout, False), platform="cpu")
