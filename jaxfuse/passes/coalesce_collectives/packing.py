"""Rewriting the reductions of a bucket as one, on a flat buffer."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxfuse import compat
from jaxfuse.graph import Edit, size
from jaxfuse.passes.coalesce_collectives.buckets import Bucket
from jaxfuse.passes.coalesce_collectives.reductions import SCATTER


def pack(edit: Edit, bucket: Bucket) -> None:
    eqns = [edit.graph.eqns[index] for index in bucket.members]
    outputs = [eqn.outvars[0] for eqn in eqns]

    def packed(*operands: Any) -> list[Any]:
        with compat.context_of(eqns[0]):
            sent = [lax.convert_element_type(operand, bucket.dtype) for operand in operands]
            if len(eqns) == 1:
                results = compat.bind(eqns[0], sent)
            elif eqns[0].primitive.name == SCATTER:
                results = _scatter(eqns, sent)
            else:
                results = _all_reduce(eqns, sent)
            return [result.astype(var.aval.dtype) for result, var in zip(results, outputs)]

    inputs = [eqn.invars[0] for eqn in eqns]
    edit.replace(bucket.members, packed, inputs, outputs, at=bucket.ready + 0.5)


def _all_reduce(eqns: Sequence[JaxprEqn], operands: Sequence[Any]) -> list[Any]:
    [flat] = compat.bind(eqns[0], [jnp.concatenate([operand.ravel() for operand in operands])])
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
    [flat] = compat.bind(eqns[0], [jnp.concatenate(rows, axis=1)], scatter_dimension=0, tiled=False)
    parts = lax.split(flat, [row.shape[1] for row in rows])
    return [part.reshape(eqn.outvars[0].aval.shape) for part, eqn in zip(parts, eqns)]
