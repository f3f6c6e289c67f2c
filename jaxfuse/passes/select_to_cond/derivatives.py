"""Whether a custom VJP may be skipped or repeated without changing a gradient taken outside.

Discarded work gets a zero cotangent, of which a rule may still make something: noise, the gradient
of an auxiliary loss, a callback. And work that two `cond`s repeat gets its cotangent in two parts.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxfuse import compat
from jaxfuse.graph import inline_calls, is_inexact
from jaxfuse.graph.folding import find_constants, value_of


def has_linear_vjp(eqn: JaxprEqn) -> bool:
    """Whether the rule of this custom VJP is provably linear, and free of effects."""
    if eqn.primitive.name != "custom_vjp_call":
        return False
    inputs, outputs = (
        [at for at, atom in enumerate(atoms) if is_inexact(atom)]
        for atoms in (eqn.invars, eqn.outvars)
    )
    inputs = [at for at in inputs if at >= eqn.params["num_consts"]]

    def pull_back_zeros(*args: Any) -> Any:
        def call(*varied: Any) -> list[Any]:
            given = dict(zip(inputs, varied))
            results = compat.bind(eqn, [given.get(at, arg) for at, arg in enumerate(args)])
            return [results[at] for at in outputs]

        pull_back: Callable[..., Any]
        results, pull_back = jax.vjp(call, *(args[at] for at in inputs))
        zeros = [jnp.zeros_like(result) for result in results]
        gradients = pull_back(zeros)
        jax.linear_transpose(pull_back, zeros)(gradients)  # Raises unless the rule is linear.
        return gradients

    try:
        with compat.context_of(eqn):
            traced = inline_calls(compat.trace(pull_back_zeros, [x.aval for x in eqn.invars]))
    except Exception:  # The rule is the user's code, and may never have been meant to run.
        return False
    known = find_constants(traced, {})
    all_zero = all(value_of(atom, known) == 0 for atom in traced.jaxpr.outvars)
    return all_zero and not compat.has_side_effects(traced)
