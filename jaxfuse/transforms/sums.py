"""Shares of a sum may cancel each other, so none is rounded to a narrow type, or added up in one."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxfuse.analysis.numbers import at_least_float32, wider
from jaxfuse.ir import is_inexact, rule_for


def cast(value: Any, dtype: Any) -> Any:
    return value if jax.typeof(value).dtype == dtype else lax.convert_element_type(value, dtype)


def widened(value: Any) -> Any:
    return cast(value, at_least_float32(jax.typeof(value).dtype))


def with_wide_shares(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The operands of a linear equation, in the type in which it takes shares.

    A cast has then nothing left to do.
    """
    floats = [at for at, atom in enumerate(eqn.invars) if is_inexact(atom)]
    if not floats:
        return list(operands)
    dtype = functools.reduce(wider, (jax.typeof(operands[at]).dtype for at in floats))
    if eqn.primitive.name == "convert_element_type":
        dtype = wider(dtype, eqn.outvars[0].aval.dtype)
    elif not rule_for(eqn).keeps_values:
        dtype = at_least_float32(dtype)
    return [cast(x, dtype) if at in floats else x for at, x in enumerate(operands)]
