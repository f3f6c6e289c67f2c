"""What each elementwise primitive computes on a block, inside a kernel.

The back ends' own rules differ from XLA's at the edges: they drop a NaN in `max` and `sign`, and
leave a float that overflows an integer undefined. The rules here use only comparisons, selects and
plain arithmetic for those, so that both back ends agree with `jax.jit`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_FLOATS = frozenset(map(jnp.dtype, ("bfloat16", "float16", "float32", "float64")))
# Neither back end can hold a large uint64 constant.
_INTEGERS = frozenset(
    map(np.dtype, ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"))
)
_NUMBERS = _FLOATS | _INTEGERS
_BITS = _INTEGERS | {np.dtype(bool)}
DTYPES = _NUMBERS | _BITS


def _filled(like: jax.Array, value: Any, dtype: Any = None) -> jax.Array:
    return lax.full(like.shape, value, dtype or like.dtype)


def _not(x: jax.Array) -> jax.Array:
    return x ^ _filled(x, ~np.zeros((), x.dtype))


def _keeping_nan(x: jax.Array, otherwise: jax.Array) -> jax.Array:
    return lax.select(lax.eq(x, x), otherwise, x) if x.dtype in _FLOATS else otherwise


def _max(x: jax.Array, y: jax.Array) -> jax.Array:
    return _keeping_nan(x, lax.select(x > y, x, y))


def _min(x: jax.Array, y: jax.Array) -> jax.Array:
    return _keeping_nan(x, lax.select(x < y, x, y))


def _sign(x: jax.Array) -> jax.Array:
    one = _filled(x, 1)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))


def _integer_pow(x: jax.Array, exponent: int) -> jax.Array:
    if exponent < 0:
        return _filled(x, 1) / _integer_pow(x, -exponent)
    if exponent < 2:
        return x if exponent else _filled(x, 1)
    root = _integer_pow(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _working_dtype(dtype: np.dtype) -> np.dtype:
    if dtype == np.bool_ or dtype.itemsize >= 4:
        return dtype
    return np.dtype("float32" if dtype in _FLOATS else "int32")


def widened(x: jax.Array) -> jax.Array:
    """`x` in a type that a GPU does its arithmetic in."""
    return x.astype(_working_dtype(x.dtype))


def convert(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x.astype(dtype)`, as XLA defines it."""
    if x.dtype == dtype:
        return x
    x, working = widened(x), _working_dtype(dtype)
    if dtype == np.bool_:
        return _not(lax.eq(x, _filled(x, 0)))
    if x.dtype == np.bool_:
        result = lax.select(x, _filled(x, 1, working), _filled(x, 0, working))
    elif x.dtype in _FLOATS and dtype in _INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        result = lax.select(lax.eq(x, x), x.astype(working), _filled(x, 0, working))
        result = lax.select(x <= float(low), _filled(result, working.type(low)), result)
        result = lax.select(x >= float(high), _filled(result, working.type(high)), result)
    else:
        result = x.astype(working)
    return result.astype(dtype)


# `apply` itself does the conversion.
_IDENTITIES = "convert_element_type", "copy", "pvary", "stop_gradient"
_FLOAT_FUNCTIONS = (
    *("div", "pow", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p"),
    *("sin", "cos", "tan", "tanh", "atan2", "erf", "floor", "ceil"),
)

# For each primitive's name: its rule, and the types of operand that the rule is right for.
_RULES: dict[str, tuple[Callable[..., jax.Array], frozenset[np.dtype]]] = {
    **{name: (getattr(lax, name), _FLOATS) for name in _FLOAT_FUNCTIONS},
    **{name: (getattr(lax, name), _NUMBERS) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: (getattr(lax, name), _NUMBERS) for name in ("eq", "lt", "le", "gt", "ge")},
    **{name: (lambda x: x, DTYPES) for name in _IDENTITIES},
    "add_any": (lax.add, _NUMBERS),
    "and": (lax.bitwise_and, _BITS),
    "clamp": (lambda low, x, high: _min(_max(x, low), high), _NUMBERS),
    "integer_pow": (_integer_pow, _NUMBERS),
    "is_finite": (lambda x: lax.abs(x) < np.inf, _FLOATS),
    "logistic": (lambda x: 1 / (1 + lax.exp(-x)), _FLOATS),
    "max": (_max, _NUMBERS),
    "min": (_min, _NUMBERS),
    "ne": (lambda x, y: _not(lax.eq(x, y)), _NUMBERS),
    "not": (_not, _BITS),
    "or": (lax.bitwise_or, _BITS),
    "select_n": (lambda which, false, true: lax.select(which, true, false), DTYPES),
    "sign": (_sign, _NUMBERS),
    "square": (lambda x: x * x, _NUMBERS),
    "xor": (lax.bitwise_xor, _BITS),
}


def accepts(operation: str, dtypes: Sequence[np.dtype]) -> bool:
    """Whether `operation` has a rule for operands of these types."""
    if operation == "select_n" and (dtypes[0] != np.bool_ or len(dtypes) != 3):
        return False
    return operation in _RULES and all(dtype in _RULES[operation][1] for dtype in dtypes)


def apply(
    operation: str, operands: Sequence[jax.Array], params: Sequence[int], dtype: np.dtype
) -> jax.Array:
    """The result of `operation` on blocks of one shape, rounded to `dtype`."""
    rule, _ = _RULES[operation]
    return convert(rule(*map(widened, operands), *params), dtype)
