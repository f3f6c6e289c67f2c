"""The layers that hold no others. Each maps a matrix `h` and a `Scope` to a matrix of its type.

Outside `SPECIAL` they keep their values near 1 and are smooth in what is computed, so that a
difference beyond the tolerance is a fault and not rounding.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from generated import rules
from generated.scope import varying_like
from generated.ties import TIES


def _on_columns(h, s):
    return jnp.tanh(lax.dot_general(s.w, h, (((0,), (1,)), ((), ())))).T


def _along_rows(h, s):
    kernel = s.b[:3].reshape(1, 1, -1, 1)
    return jnp.tanh(lax.conv(h[None, None], kernel, (1, 1), "SAME")).reshape(h.shape)


def _pairs(h, s):
    return jnp.concatenate([h, h * s.b, s.x]) @ h.T / 2


def _pooled(pairs, h):
    return jnp.tanh(pairs.T @ jnp.tile(h, (3, 1)) / 4)


def _iterated(h, w):
    return lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ w.astype(h.dtype)), h)


def _over(h, stack):
    return lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), w)), h, stack)


def _heads(h, s):
    q, k = (each.reshape(len(h), 2, -1) for each in (h * s.b, h + s.x))
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k))
    return jnp.einsum("hqk,khd->qhd", weights, k).reshape(h.shape) / 2


def _convolved(h, s, strides=(1, 1), channels=2, layouts=("NHWC", "HWIO", "NHWC"), **options):
    image = lax.broadcast_in_dim(h, (len(h), 2, h.shape[1], 2), (0, 2))
    kernel = lax.broadcast_in_dim(s.w[:2, :2], (2, 2, channels, 2), (1, 3))
    result = lax.conv_general_dilated(
        image, kernel, strides, ((1, 1), (1, 1)), dimension_numbers=layouts, **options
    )
    return h * jnp.cos(result).mean((1, 2, 3))[:, None]


def _key(s):
    return jax.random.fold_in(s.key, 1) if s.pick == 4 else s.key


def _recorded(value, h, s):
    s.record(s.pick, lax.stop_gradient(h).max())
    return value


def _effect(h, s):
    s.record(s.pick, lax.stop_gradient(h).max(), s.live)
    # If a scan hands its carry on untouched, JAX's own `grad` runs this effect once for all trips.
    return h + 0


def _shifted(h, axis):
    size = lax.axis_size(axis)
    return lax.ppermute(h, axis, [(i, (i + 1) % size) for i in range(size)])


def _scattered(h, s):
    part = lax.psum_scatter(h, s.axis, scatter_dimension=1, tiled=True)
    return h * jnp.cos(part).mean(1, keepdims=True)


def _finite_or_half(h, s):
    finite = jnp.isfinite((h * s.odd * 0).sum())
    return h * jnp.where(finite, 1, 0.5)


ROWWISE = {
    "dense": lambda h, s: lax.tanh(lax.dot(h, s.w)),
    "bounded": lambda h, s: lax.dot(h, lax.tanh(s.w)),
    "affine": lambda h, s: h @ s.w.T + s.b,
    "columns": _on_columns,
    "scale": lambda h, s: jnp.sin(h * s.b + s.params["t"]),
    "scalar": lambda h, s: h * s.params["t"],
    "shortcut": lambda h, s: 0.5 * (h + s.x),
    "softmax": lambda h, s: jax.nn.softmax(h * s.b),
    "gelu": lambda h, s: jax.nn.gelu(h, approximate=False),
    "layer_norm": lambda h, s: h * lax.rsqrt((h * h).mean(1, keepdims=True) + 1),
    "flat": lambda h, s: jnp.sin(h.reshape(-1)).reshape(h.shape),
    "halves": lambda h, s: jnp.concatenate([h[:, 1:], -h[:, :1]], 1),
    "outer": lambda h, s: jnp.sin(h[:, :, None] * s.w).mean(1),
    "stopped": lambda h, s: h * lax.stop_gradient(jnp.cos(h)),
}
INDEXING = {
    "reordered": lambda h, s: h[:, s.order],
    "embed": lambda h, s: h * s.w[(s.x > 0).sum(1) % len(s.w)],
    "label": lambda h, s: h - jnp.take_along_axis(h, s.x.argmax(1)[:, None], 1) / 2,
    "indexed": lambda h, s: h.at[s.rows, s.x.argmax(1)].multiply(0.5, unique_indices=True),
    "position": lambda h, s: h * jnp.cos(s.rows).astype(h.dtype)[:, None],
}
# The first three alone read the table "v", so that its gradient is a scatter and no more.
LOOKUPS = {
    "looked_up": lambda h, s: h * s.params["v"][(s.x > 0).sum(1) * 2 - 5],
    "clipped_lookup": lambda h, s: h + s.params["v"].at[s.x.argmax(1) * 3].get(mode="clip"),
    "filled_lookup": lambda h, s: (
        h * jnp.take(s.params["v"], s.x.argmin(1) * 2, 1, fill_value=0.5).T
    ),
    "row_labels": lambda h, s: h * jnp.cos(h[s.rows, (s.x > 0).sum(1) * 2 - 3])[:, None],
}


def _square(h, s):
    """Of low rank, and larger than anything that it is made of."""
    return jnp.tile(h[:, :2], (3, 1)) @ jnp.tile(s.x[:, :2], (3, 1)).T / 4


def _kinds(s):
    return jnp.stack([s.w, s.w.T])[(s.x > 0).sum(1) - 2]


PRODUCTS = {
    "diagonal": lambda h, s: h * jnp.diag(jnp.tanh(_square(h, s) - s.b[0]))[: len(h), None],
    "trace": lambda h, s: h + jnp.trace(jnp.sin(_square(h, s)), 1) / 9,
    "few_rows": lambda h, s: (
        jnp.cos(_square(h, s)).at[s.x.argmax(1) * 7 - 3].get(mode="clip")[:, :4] * h
    ),
    "few_pairs": lambda h, s: (
        h * jnp.take(jnp.exp(-abs(_square(h, s))).T, s.order * 5, 0, fill_value=0.5).mean(1)
    ),
    "corner": lambda h, s: h + jax.nn.softmax(_square(h, s))[1 : len(h) + 1, -4:],
    "long_chain": lambda h, s: (_square(h, s) @ jnp.tile(s.b, 9)[: 3 * len(h)])[: len(h), None] * h,
    "low_rank": lambda h, s: h + h[:1] @ (s.w - 0.5 * jnp.outer(s.b, h[0])).T,
    "weights_by_row": lambda h, s: jnp.einsum("ri,rio->ro", h, _kinds(s)),
    "edges": lambda h, s: jax.ops.segment_sum(
        h[jnp.tile(s.x.argmax(1) * 2, 4)] @ s.w / 4, jnp.arange(4 * len(h)) % 7, len(h)
    ),
}
STACKS = {
    "shuffled_stack": lambda h, s: _over(h, s.w[jnp.tile(s.order, 2) * 2 - 1].reshape(2, 4, 4))[0],
    "prepared_stack": lambda h, s: _over(h, jnp.sin(jnp.stack([s.w, s.w.T, -s.w]) * s.b))[0],
    "cast_stack": lambda h, s: _over(h, (jnp.stack([s.w, -s.w]) > 0).astype(h.dtype) * s.b / 2)[0],
    "restacked": lambda h, s: (both := _over(h, jnp.stack([s.w, s.w.T]) * s.b))[0] @ both[1][0],
}
MIXING = {
    "batch_norm": lambda h, s: (h - h.mean(0)) * lax.rsqrt(h.var(0) + 1),
    "attention": lambda h, s: jnp.tanh(h @ h.T) @ h / len(h),
    "cumsum": lambda h, s: jnp.sin(jnp.cumsum(h, 0) / 2),
    "reversed": lambda h, s: h[::-1] * s.x,
    "rolled": lambda h, s: jnp.roll(h, 1, 0),
    "shifted": lambda h, s: lax.pad(h, jnp.ones((), h.dtype), ((1, -1, 0), (0, 0, 0))),
    "permuted": lambda h, s: h[s.rows * 2 % len(h)],
    "segments": lambda h, s: jnp.sin(jnp.zeros_like(h).at[s.rows // 2].add(h)),
    "first_row": lambda h, s: h * jnp.cos(h[0]),
    "set_row": lambda h, s: lax.dynamic_update_slice(h, s.b[None], (s.flags.sum(), 0)),
    "scrambled": lambda h, s: h.T.reshape(h.shape),
    "refolded": lambda h, s: jnp.sin(h.reshape(h.shape[::-1]) * s.b[:, None]).reshape(h.shape),
    "logsumexp": lambda h, s: h - jax.nn.logsumexp(h, 0) / 4,
    "row_conv": _along_rows,
}
# Each has an intermediate that is larger than what goes in and comes out.
WIDE = {
    "causal": lambda h, s: (
        jax.nn.softmax(jnp.where(jnp.tri(3 * len(h), len(h), 0, bool), _pairs(h, s), -9))[::3] @ h
    ),
    "heads": _heads,
    "both_ways": lambda h, s: _pooled(
        jax.nn.softmax(z := _pairs(h, s), 0) + jax.nn.softmax(z.T, 0).T, h
    ),
    "diagonal": lambda h, s: (
        h * jnp.cos(jnp.diag(jax.nn.log_softmax((z := _pairs(h, s)) @ z.T / 9, 0)))[: len(h), None]
    ),
    "picked": lambda h, s: (
        h
        * jnp.cos(
            jnp.take_along_axis(
                jax.nn.log_softmax(_pairs(h, s).T),
                (s.x > 0).sum(1, keepdims=True) * 6 - 2,
                1,
                mode="clip",
            )
        )
    ),
    "one_hot": lambda h, s: jnp.tanh(
        jax.nn.one_hot(s.x.argmax(1) * 3, 3 * len(h), dtype=h.dtype) @ jnp.sin(_pairs(h, s)) @ h
    ),
    "distances": lambda h, s: jnp.exp(-((h[:, None] - s.x[None] * s.b) ** 2)).mean(1),
    "extremes": lambda h, s: h * jnp.cos(jnp.sin(z := _pairs(h, s)).max(0) + z.min())[:, None],
    "custom_pairs": lambda h, s: _pooled(
        rules.straight_through(rules.mirrored_jvp(_pairs(h, s))), h
    ),
    "clipped_pairs": lambda h, s: _pooled(jax.nn.softmax(rules.leaky_vjp(_pairs(h, s)), 0), h),
}
# Equal pieces of work that don't wait for each other, and some that only look so.
REPEATED = {
    "twins": lambda h, s: jnp.tanh(h @ s.w) * jnp.tanh(s.x @ s.params["v"]),
    "scaled_twins": lambda h, s: sum(jnp.sin(k * h @ s.w) @ s.w / 3 for k in (0.5, 1.0, 2.0)),
    "crossed_twins": lambda h, s: (
        (a := h @ s.w) * jnp.cos(b := s.x @ s.w) @ s.w + jnp.cos(a) * b @ s.w
    ),
    "looped_twins": lambda h, s: _iterated(h, s.w) * _iterated(s.x, s.params["v"]),
}
CONVOLUTIONS = {
    "conv": _convolved,
    "strided_conv": functools.partial(_convolved, strides=(2, 2)),
    "dilated_conv": functools.partial(_convolved, rhs_dilation=(1, 2)),
    "grouped_conv": functools.partial(_convolved, channels=1, feature_group_count=2),
    "transposed_conv": functools.partial(_convolved, lhs_dilation=(2, 2)),
    "channels_first_conv": functools.partial(_convolved, layouts=("NCHW", "OIHW", "NCHW")),
}
# The side that is not picked is finite here, or `jit`'s own gradient would be NaN.
MASKED = {
    "masked": lambda h, s: jnp.where(s.x > 0, jnp.sqrt(h * h + 1), h),
    "masked_log": lambda h, s: jnp.where(s.x[:, :1] > 0, 0, jnp.log(2 + jnp.sin(h * s.b))),
    "masked_shared": lambda h, s: jnp.where(s.x > 0, r := 1 / (1 + h * h), s.b) * r,
    "masked_twice": lambda h, s: (
        jnp.where(s.x > 0, r := jnp.sqrt(h * h + s.b**2 + 1), h) - jnp.where(s.x < 0.5, r, 0)
    ),
    "masked_custom": lambda h, s: jnp.where(s.x > 0, jnp.log(2 + rules.straight_through(h)), 0),
    "masked_mixing": lambda h, s: jnp.where(s.x > 0, rules.mirrored_jvp(jnp.sqrt(1 + h * h)), h),
    "masked_leaky": lambda h, s: jnp.where(s.x > 0, rules.leaky_vjp(jnp.sqrt(1 + h * h)), h),
    "masked_sum": lambda h, s: jnp.where(s.x > 0, jnp.sqrt(1 + h * h).mean(0), h),
}
CUSTOM = {
    "straight_through": lambda h, s: rules.straight_through(h),
    "mirrored_jvp": lambda h, s: rules.mirrored_jvp(h),
    "leaky_vjp": lambda h, s: rules.leaky_vjp(h),
    "decayed": lambda h, s: rules.decayed(h),
    "only_decayed": lambda h, s: h + 0 * rules.decayed(h),
    "reversed_gradient": lambda h, s: rules.reversed_gradient(h),
    "other_forward": lambda h, s: rules.other_forward(h),
}
RANDOM = {
    "dropped_pairs": lambda h, s: _pooled(
        (z := jnp.sin(_pairs(h, s))) * jax.random.bernoulli(_key(s), 0.7, z.shape), h
    ),
    "dropout": lambda h, s: h * jax.random.bernoulli(_key(s), 0.7, h.shape),
    "noise": lambda h, s: h * jax.random.uniform(_key(s), h.shape[1:]).astype(h.dtype),
}
EFFECTS = {
    "effect": _effect,
    "effect_in_jvp": lambda h, s: rules.with_jvp(rules.shrunk, lambda h, t: _recorded(t, h, s))(h),
    "effect_in_vjp": lambda h, s: rules.with_vjp(rules.shrunk, lambda h, g: _recorded(g, g, s))(h),
}
COLLECTIVES = {
    "psum": lambda h, s: h * jnp.cos(lax.psum(h, s.axis)),
    "pmean": lambda h, s: h * lax.pmean(jnp.cos(h), s.axis),
    "pmax": lambda h, s: h * jnp.cos(lax.pmax(lax.stop_gradient(h), s.axis)),
    "pmin": lambda h, s: h - lax.pmin(lax.stop_gradient(h), s.axis) / 2,
    "ppermute": lambda h, s: _shifted(h, s.axis),
    "pshuffle": lambda h, s: lax.pshuffle(h, s.axis, range(lax.axis_size(s.axis))[::-1]),
    "all_gather": lambda h, s: h * jnp.cos(lax.all_gather(h, s.axis)).mean(0),
    "all_to_all": lambda h, s: lax.all_to_all(h, s.axis, 1, 1, tiled=True),
    "psum_scatter": _scattered,
    "ppermute_in_jvp": lambda h, s: rules.with_jvp(rules.shrunk, lambda h, t: _shifted(t, s.axis))(
        h
    ),
    "pmean_in_vjp": lambda h, s: rules.with_vjp(
        rules.shrunk, lambda h, g: g + lax.pmean(g, s.axis)
    )(h),
}
PER_DEVICE = {
    "axis_index": lambda h, s: h * (1 - 0.25 * lax.axis_index(s.axis)).astype(h.dtype),
    "pcast": lambda h, s: jnp.tanh(h @ varying_like(s.w, h)),
}
# These meet special values, and give finite results.
GUARDED = {
    "finite_or_half": _finite_or_half,
    "nanmean": lambda h, s: h * jnp.nanmean(jnp.cos(lax.stop_gradient(h) * 0 / s.odd) + s.x),
    "zeroed": lambda h, s: h + 0 * jnp.tanh(h @ s.w),
    "faint": lambda h, s: h + 1e-12 * jnp.sin(h * s.b),
}
SPECIAL = {
    "times_special": lambda h, s: h * s.odd,
    "zero_times_special": lambda h, s: h + 0 * s.odd,
    "over_zero": lambda h, s: h / s.odd,
    "root_of_zero": lambda h, s: h + jnp.sqrt(h * 0),
}
OPERATIONS = (
    ROWWISE | INDEXING | MIXING | CONVOLUTIONS | MASKED | CUSTOM | RANDOM | EFFECTS | COLLECTIVES
) | (PER_DEVICE | GUARDED | SPECIAL | WIDE | REPEATED | LOOKUPS | PRODUCTS | STACKS | TIES)
