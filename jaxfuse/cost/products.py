"""How fast a matrix product runs, by the type of its operands and its precision."""

import re

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxfuse.cost.target import Target

# A preset is named for the type of its factors, and for the products that it takes of them.
_PRESET = re.compile(r"(?:ANY_)?(F8|F16|BF16|TF32|F32|F64)\w*?(?:_X(\d))?")
_BY_BYTES = {1: "F8", 2: "F16", 4: "F32", 8: "F64"}


def product_rate(eqn: JaxprEqn, target: Target) -> float:
    """FLOPs for each second. A factorization runs as a product of its operands would."""
    dtypes = [atom.aval.dtype for atom in eqn.invars[:2] or eqn.outvars]
    widest = max(dtypes, key=lambda dtype: getattr(dtype, "itemsize", 0))
    unit, passes = _unit(widest, eqn.params.get("precision"))
    if jnp.issubdtype(widest, jnp.complexfloating):
        passes *= 4
    return target.product_flops[unit] / passes


def _unit(dtype: np.dtype, precision: object) -> tuple[str, int]:
    """The key of the rate in a `Target`, and how many such products make this one."""
    if isinstance(precision, lax.DotAlgorithm):
        return _in_full(np.dtype(precision.lhs_precision_type)), precision.num_primitive_operations
    if isinstance(precision, lax.DotAlgorithmPreset) and (
        named := _PRESET.fullmatch(precision.name)
    ):
        return named[1].removeprefix("B"), int(named[2] or 1)
    is_exact = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
    if dtype in (np.float32, np.complex64) and not is_exact:
        return "TF32", 1
    return _in_full(dtype), 1


def _in_full(dtype: np.dtype) -> str:
    if jnp.issubdtype(dtype, jnp.inexact):
        return _BY_BYTES[max(jnp.finfo(dtype).bits // 8, 1)]
    return "F8" if getattr(dtype, "itemsize", 0) == 1 else "F32"
