"""Primitives that count or index along a dimension, run on a window of it."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from jaxfuse import _jax
from jaxfuse._jax.casts import vary


@dataclasses.dataclass(frozen=True)
class Window:
    """`length` positions along `axis`, from `start`, which may be traced."""

    axis: int
    start: Any
    length: int


def in_window(
    eqn: JaxprEqn, window: Window, operands: Sequence[Any], params: Mapping[str, Any]
) -> Any:
    """The window's part of the result, for a positional rule. `params` are resized already."""
    rules: dict[str, Callable[..., Any]] = {"iota": _count, "random_bits": _draw, "gather": _pick}
    rules["ragged_dot_general"] = _group
    return rules.get(eqn.primitive.name, _place)(eqn, window, *operands, **params)


def _count(eqn: JaxprEqn, window: Window, **params: Any) -> Any:
    [steps] = _jax.bind(eqn, [], **params, dtype=np.dtype(np.int32))
    return (steps + lax.convert_element_type(window.start, np.int32)).astype(eqn.params["dtype"])


def _draw(eqn: JaxprEqn, window: Window, key: Any, **no_sharding: None) -> Any:
    whole, axis = eqn.params["shape"], window.axis - key.ndim
    shape = (*key.shape, *whole[:axis], window.length, *whole[axis + 1 :])
    counters = [lax.broadcasted_iota(np.uint32, shape, d) for d in range(key.ndim, len(shape))]
    counters[axis] += lax.convert_element_type(window.start, np.uint32)
    words = jax.random.key_data(key)
    keys = [lax.broadcast_in_dim(words[..., at], shape, range(key.ndim)) for at in range(2)]
    axes = _jax.varying_axes(jax.typeof(words))
    position = (vary(word, axes) for word in flat_position(counters, whole))
    first, second = threefry2x32_p.bind(*keys, *position)
    dtype = eqn.outvars[0].aval.dtype
    if dtype.itemsize == 8:
        return (first.astype(dtype) << np.uint64(32)) | second.astype(dtype)
    return (first ^ second).astype(dtype)


def flat_position(counters: Sequence[Any], shape: Sequence[int]) -> tuple[Any, Any]:
    """The high and the low word of each element's place in an array of this shape."""
    high, low = jnp.zeros_like(counters[0]), counters[0]
    for axis, length in enumerate(shape[1:], 1):
        scaled = low * np.uint32(length)
        total = scaled + counters[axis]
        if math.prod(shape[: axis + 1]) > 2**32:
            carry = _high_word(low, length) + (total < scaled).astype(np.uint32)
            high = high * np.uint32(length) + carry
        low = total
    return high, low


def _high_word(left: Any, right: int) -> Any:
    """Of a product of two 32-bit words. A device may have no wider integers."""
    half, mask = np.uint32(16), np.uint32(0xFFFF)
    top, bottom = np.uint32(right >> 16), np.uint32(right & 0xFFFF)
    first = (left >> half) * bottom + ((left & mask) * bottom >> half)
    second = (left & mask) * top + (first & mask)
    return (left >> half) * top + (first >> half) + (second >> half)


def _group(eqn: JaxprEqn, window: Window, left: Any, right: Any, sizes: Any, **params: Any) -> Any:
    ends = jnp.cumsum(sizes.astype(np.int32), -1) - lax.convert_element_type(window.start, np.int32)
    own = jnp.diff(jnp.clip(ends, 0, window.length), prepend=np.int32(0))
    return _jax.bind(eqn, [left, right, own], **params)[0]


def _shifted(indices: Any, columns: Sequence[int], window: Window) -> Any:
    is_own = lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1) == np.int32(
        columns.index(window.axis)
    )
    return jnp.where(
        is_own, indices - lax.convert_element_type(window.start, indices.dtype), indices
    )


def _pick(eqn: JaxprEqn, window: Window, operand: Any, indices: Any, **params: Any) -> Any:
    """An index that is out of range belongs to the nearest window, where it is out of range too."""
    numbers = eqn.params["dimension_numbers"]
    shifted = _shifted(indices, numbers.start_index_map, window)
    [picked] = _jax.bind(eqn, [operand, shifted], **params | {"indices_are_sorted": False})
    own = indices[..., numbers.start_index_map.index(window.axis)]
    own = jnp.clip(own, 0, eqn.invars[0].aval.shape[window.axis] - 1).astype(np.int32)
    start = lax.convert_element_type(window.start, np.int32)
    inside = lax.expand_dims((own >= start) & (own - start < window.length), numbers.offset_dims)
    return jnp.where(inside, picked, jnp.zeros_like(picked))


def _place(
    eqn: JaxprEqn, window: Window, operand: Any, indices: Any, updates: Any, **params: Any
) -> Any:
    columns = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
    if eqn.params["mode"] is lax.GatherScatterMode.CLIP:
        last = np.array([eqn.invars[0].aval.shape[axis] - 1 for axis in columns], indices.dtype)
        indices = jnp.clip(indices, 0, lax.broadcast(last, indices.shape[:-1]))
    operands = [operand, _shifted(indices, columns, window), updates]
    mode = lax.GatherScatterMode.FILL_OR_DROP
    return _jax.bind(eqn, operands, **params, mode=mode, indices_are_sorted=False)[0]
