"""Telling the estimate how much arithmetic a Pallas kernel of attention does."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxfuse import _jax

# The products of the forward pass, and of the backward pass, which makes the scores again.
FORWARD, BACKWARD = 2, 5


def priced(jaxpr: ClosedJaxpr, avals: Sequence[Any], products: float) -> ClosedJaxpr:
    """`avals` are those of the queries and keys. The last kernel gets the FLOPs of all."""
    kernels = [eqn for eqn in jaxpr.eqns if "cost_estimate" in eqn.params]
    if not kernels or any(eqn.params["cost_estimate"] for eqn in kernels):
        return jaxpr
    from jax.experimental import pallas

    flops = int(2 * products * math.prod(avals[0].shape) * avals[1].shape[-2])
    cost = {"cost_estimate": pallas.CostEstimate(flops, 0, 0)}
    eqns = [e.replace(params=e.params | cost) if e is kernels[-1] else e for e in jaxpr.eqns]
    return _jax.rebuild(jaxpr, eqns)
