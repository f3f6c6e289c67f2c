"""Turning weight gradients round, so that XLA:CPU transposes the small factor and not the large one."""

from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.ir import (
    Graph,
    Scope,
    size,
)
from jaxfuse.transforms.splicing import Edit, FlatFunction

_LOPSIDED = 8


def with_small_left_factors(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """Has each `large.T @ small` computed as `(small.T @ large).T`.

    A tile loop then sums the inner product, and the one transposition left comes after the loop.
    """
    if not (chosen := [index for index, eqn in enumerate(jaxpr.eqns) if _is_lopsided(eqn)]):
        return jaxpr
    edit = Edit(Graph(jaxpr))
    for index in chosen:
        eqn = jaxpr.eqns[index]
        edit.replace([index], _turned_round(eqn), eqn.invars, eqn.outvars)
    return edit.finish()


def _is_lopsided(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general" or eqn.params["out_sharding"] is not None:
        return False
    (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
    left, right = eqn.invars
    transposed = bool(contracted) and left.aval.ndim - 1 not in contracted
    # A precision is given for each side, or is an algorithm that may treat them differently.
    precision = eqn.params["precision"]
    symmetric = precision is None or (isinstance(precision, tuple) and len({*precision}) == 1)
    return transposed and symmetric and not batch and size(left) >= _LOPSIDED * size(right)


def _turned_round(eqn: JaxprEqn) -> FlatFunction:
    contracted, batch = eqn.params["dimension_numbers"]

    def product(left: Any, right: Any) -> list[Any]:
        with _jax.context_of(eqn):
            [turned] = _jax.bind(eqn, [right, left], dimension_numbers=(contracted[::-1], batch))
            leading = right.ndim - len(contracted[1])
            return [lax.transpose(turned, [*range(leading, turned.ndim), *range(leading)])]

    return product
