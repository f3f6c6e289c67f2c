"""Whether a custom VJP may be skipped or repeated without changing a gradient taken outside.

Discarded work gets a zero cotangent, of which a rule may still make something: noise, the gradient
of an auxiliary loss, a callback. And work that two `cond`s repeat gets its cotangent in two parts.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis.zeros import returns_zeros
from jaxfuse.ir import inline_calls


def has_linear_vjp(eqn: JaxprEqn) -> bool:
    """Whether the rule of this custom VJP is provably linear."""
    if eqn.primitive.name != "custom_vjp_call":
        return False
    inputs, outputs = (
        [at for at, atom in enumerate(atoms) if _jax.has_tangent(atom.aval)]
        for atoms in (eqn.invars, eqn.outvars)
    )
    inputs = [at for at in inputs if at >= eqn.params["num_consts"]]

    def pull_back_of(*args: Any) -> Any:
        args, cotangents = args[: len(eqn.invars)], list(args[len(eqn.invars) :])

        def call(*varied: Any) -> list[Any]:
            given = dict(zip(inputs, varied))
            results = _jax.bind(eqn, [given.get(at, arg) for at, arg in enumerate(args)])
            return [results[at] for at in outputs]

        pull_back: Callable[..., Any] = jax.vjp(call, *(args[at] for at in inputs))[1]
        gradients = pull_back(cotangents)
        jax.linear_transpose(pull_back, cotangents)(gradients)  # Raises unless the rule is linear.
        return gradients

    types = [atom.aval for atom in (*eqn.invars, *(eqn.outvars[at] for at in outputs))]
    try:
        with _jax.context_of(eqn):
            traced = inline_calls(_jax.trace(pull_back_of, types))
    except Exception:  # The rule is the user's code, and may never have been meant to run.
        return False
    is_cotangent = [False] * len(eqn.invars) + [True] * len(outputs)
    return returns_zeros(traced, is_cotangent, is_cotangent)
