"""Layers in which a product meets its own extreme, or one of its own entries.

A second copy of the product rounds otherwise, so most of these are right only if both sides come from
the same bits. `interpreter` makes copies differ.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax


def _rows_to_pick(z):
    return (2 * jnp.arange(z.shape[1]) + 1) % len(z)


def _one_hot(z):
    return jax.nn.one_hot(_rows_to_pick(z), len(z), dtype=z.dtype, axis=0)


# Each gives an entry for each column, and none is below any other of that column.
_GREATEST = {
    "max": lambda z: z.max(0),
    "max_of_all": lambda z: jnp.broadcast_to(z.max(), z.shape[1:]),
    "negated_min": lambda z: -(-z).min(0),
    "running_max": lambda z: lax.cummax(z)[-1],
    "at_argmax": lambda z: jnp.take_along_axis(z, z.argmax(0)[None], 0)[0],
    "top_k": lambda z: lax.top_k(z.T, 2)[0][:, 0],
}
_ENTRIES = {
    "min": lambda z: z.min(0),
    "masked_sum": lambda z: (z * _one_hot(z)).sum(0),
    "selected_sum": lambda z: jnp.where(_one_hot(z) > 0, z, 0).sum(0),
    "gathered": lambda z: z[_rows_to_pick(z), jnp.arange(z.shape[1])],
    "sliced": lambda z: z[2],
    "sorted": lambda z: jnp.sort(z, 0)[len(z) // 2],
    "one_hot_product": lambda z: jnp.einsum("rc,rc->c", _one_hot(z), z),
}
# These give a NaN if the entry is below the value.
_FROM_BELOW = {
    "root": lambda z, entry: jnp.sqrt(entry - z),
    "log": lambda z, entry: jnp.tanh(jnp.log(entry - z) / 16),
}
_SHARP = {
    "equal": lambda z, entry: z == entry,
    "greater": lambda z, entry: z > entry,
    "difference": lambda z, entry: z - entry >= 0,
    "sign": lambda z, entry: jnp.sign(entry - z),
    "scaled": lambda z, entry: 2 * z >= entry * 2,
    "cast": lambda z, entry: z.astype(jnp.complex64) == entry.astype(jnp.complex64),
    "as_bool": lambda z, entry: (z - entry).astype(bool),
    "quotient": lambda z, entry: (z - entry) / (jnp.abs(z - entry) + 1e-12),
    "floor": lambda z, entry: jnp.floor(jnp.tanh(z - entry) / 2),
    "bits": lambda z, entry: z.view(jnp.int32) == entry.view(jnp.int32),
}
_HARMLESS = {
    "softmax": lambda z, entry: (e := jnp.exp(z - entry)) / e.sum(0),
    "centred": lambda z, entry: jnp.tanh(z - entry),
    "hinge": lambda z, entry: jnp.maximum(z - entry, 0),
}


def _with_rule(meet):
    custom = jax.custom_jvp(meet)
    custom.defjvp(lambda primals, tangents: (custom(*primals), 0 * tangents[0]))
    return custom


_CALLS = {
    "checkpoint": lambda meet, s: jax.checkpoint(meet),
    "jit": lambda meet, s: jax.jit(meet),
    "cond": lambda meet, s: functools.partial(lax.cond, s.order[0] > 0, meet, lambda z, _: z),
    "scan": lambda meet, s: (
        lambda z, entry: lax.scan(lambda t, _: (t + meet(z, entry), None), 0 * z, length=2)[0]
    ),
    "custom_jvp": lambda meet, s: _with_rule(meet),
}


def _tie(pick, meet, call, h, s):
    # No two scores are equal by symmetry.
    left = jnp.concatenate([h * s.b, s.x, jnp.cos(h + s.x)])
    right = jnp.concatenate([h, jnp.sin(h * s.x + 1)])
    z = left @ right.T
    if s.pick % 2:
        z, left, right = z.T, right, left
    as_float = lambda z, entry: meet(z, entry).astype(z.dtype)
    # A tie has no slope, or an infinite one.
    seen = z if meet in _HARMLESS.values() else lax.stop_gradient(z)
    met = call(as_float, s)(seen, pick(seen))
    if s.pick >= 4:
        return _folded(right * (jnp.sin(z) * met).mean(0)[:, None], h)
    # The rows' softmax needs a second loop, after the one that finds the entries.
    return _folded(jax.nn.softmax(z + met, 1) @ right, h)


def _folded(rows, h):
    return jnp.tanh(rows.reshape(-1, *h.shape).sum(0))


def _table(picks, meetings):
    calls = {"": lambda meet, s: meet} | {f"_in_{name}": call for name, call in _CALLS.items()}
    return {
        f"{meeting}_with_{pick}{call}": functools.partial(
            _tie, picks[pick], meetings[meeting], calls[call]
        )
        for pick, meeting, call in itertools.product(picks, meetings, calls)
    }


SHARP_TIES = _table(_GREATEST | _ENTRIES, _SHARP)
ROOTS_OF_TIES = _table(_GREATEST, _FROM_BELOW)
HARMLESS_TIES = _table(_GREATEST | _ENTRIES, _HARMLESS)
TIES = SHARP_TIES | ROOTS_OF_TIES | HARMLESS_TIES
BARE_TIES = [name for name in SHARP_TIES | ROOTS_OF_TIES if "_in_" not in name]
