"""Whether a custom VJP may be skipped or repeated without changing a gradient taken outside.

Discarded work gets a zero cotangent, of which a rule may still make something: noise, the gradient
of an auxiliary loss, a callback. And work that two `cond`s repeat gets its cotangent in two parts.
"""

from itertools import compress
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis.purity import as_function_of_primals
from jaxfuse.analysis.zeros import returns_zeros
from jaxfuse.ir import inline_calls


def has_linear_vjp(eqn: JaxprEqn) -> bool:
    """Whether the rule of this custom VJP is provably linear."""
    if eqn.primitive.name != "custom_vjp_call":
        return False
    moves = [_jax.has_tangent(var.aval) for var in eqn.outvars]

    def pull_back_of(*args: Any) -> Any:
        call, primals = as_function_of_primals(eqn, args[: len(eqn.invars)])
        cotangents = list(args[len(eqn.invars) :])
        pull_back = jax.vjp(lambda *varied: [*compress(call(*varied), moves)], *primals)[1]
        gradients = pull_back(cotangents)
        jax.linear_transpose(pull_back, cotangents)(gradients)  # Raises unless the rule is linear.
        return gradients

    types = [atom.aval for atom in (*eqn.invars, *compress(eqn.outvars, moves))]
    try:
        with _jax.context_of(eqn):
            traced = inline_calls(_jax.trace(pull_back_of, types))
    except Exception:  # The rule is the user's code, and may never have been meant to run.
        return False
    is_cotangent = [False] * len(eqn.invars) + [True] * sum(moves)
    return returns_zeros(traced, is_cotangent, is_cotangent)
