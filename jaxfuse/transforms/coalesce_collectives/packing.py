"""Rewriting the reductions of a bucket as one, on a flat buffer."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxfuse import _jax
from jaxfuse.ir import size
from jaxfuse.transforms.coalesce_collectives.buckets import Bucket
from jaxfuse.transforms.coalesce_collectives.reductions import SCATTER
from jaxfuse.transforms.splicing import Edit, FlatFunction, with_jvp


def pack(edit: Edit, bucket: Bucket, differentiable: bool) -> None:
    """`differentiable` says that a transformation around the step may take its derivative."""
    eqns = [edit.graph.eqns[index] for index in bucket.members]
    outputs = [eqn.outvars[0] for eqn in eqns]

    def packed(*operands: Any) -> list[Any]:
        with _jax.context_of(eqns[0]):
            sent = [lax.convert_element_type(operand, bucket.dtype) for operand in operands]
            if len(eqns) == 1:
                results = _jax.bind(eqns[0], sent)
            elif eqns[0].primitive.name == SCATTER:
                results = _scatter(eqns, sent)
            else:
                results = _all_reduce(eqns, sent)
            return [result.astype(var.aval.dtype) for result, var in zip(results, outputs)]

    fun = _with_separate_derivatives(eqns, packed) if differentiable and len(eqns) > 1 else packed
    inputs = [eqn.invars[0] for eqn in eqns]
    edit.replace(bucket.members, fun, inputs, outputs, at=bucket.ready + 0.5)


def _with_separate_derivatives(eqns: Sequence[JaxprEqn], packed: FlatFunction) -> FlatFunction:
    """A shared buffer would turn absent tangents and cotangents into zeros, and 0 * inf is NaN."""

    def tangent_of(eqn: JaxprEqn, operand: Any, tangent: Any) -> Any:
        return jax.jvp(lambda value: _jax.bind(eqn, [value])[0], [operand], [tangent])[1]

    def jvp(operands: Sequence[Any], moved: Sequence[bool], tangents: Sequence[Any]) -> Any:
        own = (itertools.compress(each, moved) for each in (eqns, operands))
        return [*wrapped(*operands), *map(tangent_of, *own, tangents)], moved

    wrapped = with_jvp(packed, jvp)
    return wrapped


def _all_reduce(eqns: Sequence[JaxprEqn], operands: Sequence[Any]) -> list[Any]:
    [flat] = _jax.bind(eqns[0], [jnp.concatenate([operand.ravel() for operand in operands])])
    parts = lax.split(flat, [operand.size for operand in operands])
    return [part.reshape(operand.shape) for part, operand in zip(parts, operands)]


def _scatter(eqns: Sequence[JaxprEqn], operands: Sequence[Any]) -> list[Any]:
    """The buffer has a row for each device, with that device's share of every operand."""
    devices = eqns[0].params["axis_size"]
    rows = []
    for eqn, operand in zip(eqns, operands):
        axis, shape = eqn.params["scatter_dimension"], operand.shape
        shares = operand.reshape(*shape[:axis], devices, shape[axis] // devices, *shape[axis + 1 :])
        rows.append(jnp.moveaxis(shares, axis, 0).reshape(devices, size(eqn.outvars[0])))
    [flat] = _jax.bind(eqns[0], [jnp.concatenate(rows, axis=1)], scatter_dimension=0, tiled=False)
    parts = lax.split(flat, [row.shape[1] for row in rows])
    return [part.reshape(eqn.outvars[0].aval.shape) for part, eqn in zip(parts, eqns)]
