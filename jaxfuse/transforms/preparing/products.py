"""Turning weight gradients round, so that XLA:CPU transposes the small factor and not the large one."""

from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.cost.work import reads_transposed
from jaxfuse.ir import Graph, Scope, size
from jaxfuse.transforms.splicing import Edit, FlatFunction


def with_small_left_factors(
    ratio: int, jaxpr: ClosedJaxpr, scope: Scope, batched: bool = False
) -> ClosedJaxpr:
    """Has each `large.T @ small` computed as `(small.T @ large).T`.

    A tile loop then sums the inner product, and the one transposition left comes after the loop.
    """
    if not (
        chosen := [
            index for index, eqn in enumerate(jaxpr.eqns) if _is_lopsided(eqn, ratio, batched)
        ]
    ):
        return jaxpr
    edit = Edit(Graph(jaxpr))
    for index in chosen:
        eqn = jaxpr.eqns[index]
        edit.replace([index], _turned_round(eqn), eqn.invars, eqn.outvars)
    return edit.finish()


def _is_lopsided(eqn: JaxprEqn, ratio: int, batched: bool) -> bool:
    if eqn.primitive.name != "dot_general" or eqn.params["out_sharding"] is not None:
        return False
    _, (batch, _) = eqn.params["dimension_numbers"]
    left, right = eqn.invars
    # A precision is given for each side, or is an algorithm that may treat them differently.
    precision = eqn.params["precision"]
    symmetric = precision is None or (isinstance(precision, tuple) and len({*precision}) == 1)
    lopsided = size(left) >= ratio * size(right)
    return reads_transposed(eqn) and symmetric and (batched or not batch) and lopsided


def _turned_round(eqn: JaxprEqn) -> FlatFunction:
    contracted, batch = eqn.params["dimension_numbers"]

    def product(left: Any, right: Any) -> list[Any]:
        with _jax.context_of(eqn):
            [turned] = _jax.bind(
                eqn, [right, left], dimension_numbers=(contracted[::-1], batch[::-1])
            )
            shared, leading = len(batch[0]), right.ndim - len(contracted[1])
            order = [*range(shared), *range(leading, turned.ndim), *range(shared, leading)]
            return [lax.transpose(turned, order)]

    return product
