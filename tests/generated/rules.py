"""Functions with custom derivatives, most of which do what no true derivative would."""

import jax
import jax.experimental
import jax.numpy as jnp
from jax import lax


def with_jvp(fun, rule):
    """`rule(h, tangent)` gives the result's tangent."""
    custom = jax.custom_jvp(fun)
    custom.defjvp(lambda primals, tangents: (custom(*primals), rule(*primals, *tangents)))
    return custom


def with_vjp(fun, rule, forward=None):
    """`rule(h, cotangent)` gives the argument's cotangent."""
    custom = jax.custom_vjp(fun)
    custom.defvjp(lambda h: ((forward or custom)(h), h), lambda h, g: (rule(h, g),))
    return custom


def shrunk(h):
    return h * 0.9


straight_through = with_jvp(lambda h: jnp.tanh(h), lambda h, t: 0.5 * t)
# Elementwise, but its rule mixes the rows.
mirrored_jvp = with_jvp(lambda h: jnp.sin(h) * 0.9, lambda h, t: t[::-1])
# Its rule is not linear: it mixes the rows, and makes something of a zero cotangent.
leaky_vjp = with_vjp(shrunk, lambda h, g: jnp.tanh(g) - 0.25 * h.mean(0))
decayed = with_vjp(lambda h: h, lambda h, g: g + 0.1 * h)
reversed_gradient = with_vjp(shrunk, lambda h, g: -g)
other_forward = with_vjp(shrunk, lambda h, g: 0.5 * g, forward=jnp.cos)

_QUANTIZED = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.float32)


@jax.custom_vjp
def pack(h):
    """Integers whose tangents are floats."""
    return lax.convert_element_type(jnp.round(16 * jnp.tanh(h)).astype(jnp.int8), _QUANTIZED)


@jax.custom_vjp
def unpack(packed):
    return lax.convert_element_type(packed, jnp.int8).astype(jnp.float32) / 16


pack.defvjp(lambda h: (pack(h), None), lambda _, g: (16 * g,))
unpack.defvjp(lambda packed: (unpack(packed), None), lambda _, g: (g / 16,))
