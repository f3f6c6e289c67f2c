"""The layers that hold others: gates, blocks, loops and calls.

`Scope.variant` says how they are written:
- "plain": as a user would, with `conditional_block` for a block.
- "cond" and "where": a block is a `lax.cond`, or a `where` that stops the unpicked side's gradient.
- "open": a block is a bare `where`, so what a skipped one sends to others has a gradient.
- "spared": no NaN or Inf leaves the work that a gate discards. Only those may vanish.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from generated import rules
from generated.operations import OPERATIONS
from generated.scope import varying_like
from jaxfuse import conditional_block

DEPTH = 3


class Layer(NamedTuple):
    """An operation, or a wrapper around `inner`."""

    name: str
    pick: int = 0
    inner: tuple["Layer", ...] = ()


def apply(layers, h, scope):
    for layer in layers:
        own = scope.but(pick=layer.pick)
        if layer.inner:
            h = WRAPPERS[layer.name](functools.partial(apply, layer.inner), h, own)
        else:
            h = OPERATIONS[layer.name](h, own)
    return h


def flattened(layers):
    for layer in layers:
        yield layer
        yield from flattened(layer.inner)


def _finite_unless(kept, value):
    return jnp.where(kept | jnp.isfinite(value), value, 0)


@jax.custom_vjp
def _finite_gradient_unless(kept, value):
    return value


_finite_gradient_unless.defvjp(
    lambda kept, value: (_finite_gradient_unless(kept, value), kept),
    lambda kept, g: (None, _finite_unless(kept, g)),
)


def _through(guard, h, s):
    """`h` and `s`, with `guard` applied to all that has a gradient."""
    h, params, x = jax.tree.map(guard, (h, s.params, s.x))
    return h, s.but(params=params, x=x)


def _kept_if(kept, f, h, s):
    """`f(h, s)`, for a gate that uses it only if `kept`."""
    if s.variant != "spared":
        return f(h, s)
    guard = lambda value: _finite_gradient_unless(kept, varying_like(value, kept))
    return _finite_unless(kept, f(*_through(guard, h, s)))


def _gate(combine):
    def gate(f, h, s):
        flag = s.flag
        return combine(flag, _kept_if(flag, f, h, s), h, s)

    return gate


def _either(f, h, s):
    flag, first = s.flag, lambda h, s: jnp.sin(h @ s.w)
    return jnp.where(flag, _kept_if(flag, first, h, s), _kept_if(~flag, f, h, s))


def _blend(flag, result, h, s):
    keep = flag.astype(h.dtype)
    return keep * result + (1 - keep) * _kept_if(~flag, lambda h, _: h, h, s)


def _averaged(flag, result, h, s):
    """Where the divisor is zero, a zero that the predicate made gives a NaN, which is left out."""
    ratios = jnp.where(flag, lax.stop_gradient(result), 0) / (s.x > -0.5).astype(h.dtype)
    # Its own gradient would be a NaN, which an outer gate or `SafeWhere` may rightly remove.
    return h * jnp.nanmean(jnp.exp(-jnp.abs(ratios)) * lax.stop_gradient(s.x))


def _reused(f, h, s):
    result = f(h, s)
    later = _kept_if(s.flag, lambda h, s: jnp.tanh(h @ s.w), result, s)
    return jnp.where(s.flag, later, h) + result.mean(1, keepdims=True)


def _packed(f, h, s):
    flag = s.flag
    return jnp.where(flag, f(rules.unpack(rules.pack(h)), s), h)


def _block(f, h, s, residuals, otherwise=None, packed=False):
    flag = s.flag
    send, receive = (rules.pack, rules.unpack) if packed else (lambda h: h,) * 2
    body = lambda sent: f(receive(sent), s)
    skipped = otherwise and (lambda sent: otherwise(receive(sent)))
    if s.variant == "plain":
        result = conditional_block(flag, body, send(h), otherwise=skipped, residuals=residuals)
    elif s.variant == "cond":
        result = lax.cond(flag, body, skipped or (lambda _: jnp.zeros_like(h)), send(h))
    else:
        guard = lambda v: v if s.variant == "open" else jnp.where(flag, v, lax.stop_gradient(v))
        own, scope = _through(guard, h, s.but(live=flag & s.live))
        other = skipped(send(jnp.where(flag, lax.stop_gradient(h), h))) if otherwise else 0
        result = jnp.where(flag, f(receive(send(own)), scope), other)
    return result if otherwise else h + result


def _stacked(f, h, s):
    def body(h, layer):
        w, b, flags = layer
        h = f(h, s.but(params={**s.params, "w": w, "b": b}, flags=flags))
        return h, h.mean(0)

    flags = jnp.stack([s.flags, ~s.flags, s.flags[::-1]])
    layers = s.params["ws"], s.params["bs"].T, flags
    h, means = lax.scan(body, h, layers, reverse=s.pick == 1, unroll=1 + (s.pick == 2))
    return h + means[1] if s.pick == 3 else h


def _while(f, h, s):
    start, stopped = _through(lax.stop_gradient, h, s)
    return h * jnp.cos(lax.fori_loop(0, s.flags.sum(), lambda _, h: f(h, stopped), start))


def _kept_rows(s):
    return jnp.where(s.x[:, s.pick % 2] > 0, s.flags[0], s.flags[1])


def _experts(f, h, s):
    scales = jnp.array([1, -0.5, 0.75], h.dtype)
    outputs = jax.vmap(lambda scale: f(h @ (s.w * scale), s))(scales)
    chosen = ((s.x > 0).sum(1) + s.flags.sum()) % 4  # The fourth is none.
    shares = jax.nn.one_hot(chosen, 3, dtype=h.dtype) * jnp.cos(h[:, :1])
    return jnp.einsum("erw,re->rw", outputs, shares)


def _each_row_branching(f, h, s):
    branch = lambda row: jnp.tanh(row @ s.w) @ s.w.T
    return jax.vmap(lambda row, go: lax.cond(go, branch, jnp.sin, row))(f(h, s), _kept_rows(s))


# Whatever the predicate says, these read `h`, so they discard only the work that they hold.
KEEPING_GATES = {
    "where": _gate(lambda flag, result, h, s: jnp.where(flag, result, h)),
    "select": _gate(lambda flag, result, h, s: lax.select(flag, result, h)),
    "plus_or_zero": _gate(lambda flag, result, h, s: h + jnp.where(flag, result, 0)),
    "drop_path": _gate(lambda flag, result, h, s: (h + flag * result / 0.8) / 2),
    "blend": _gate(_blend),
    "averaged": _gate(_averaged),
    "either": _either,
    "reused": _reused,
}
GATES = KEEPING_GATES | {
    "or_zero": lambda f, h, s: jnp.where(s.flag, f(h, s), 0),
    "packed": _packed,
}
BLOCKS = {
    f"{name}_{residuals}": functools.partial(_block, residuals=residuals, **options)
    for residuals in ("recompute", "save")
    for name, options in {
        "block": {},
        "block_or_same": {"otherwise": lambda h: h},
        "block_or_cos": {"otherwise": jnp.cos},
        "block_packed": {"packed": True},
    }.items()
}
CALLS = {
    "residual": lambda f, h, s: (h + f(h, s)) / 2,
    "remat": lambda f, h, s: jax.checkpoint(lambda h: f(h, s))(h),
    "jit": lambda f, h, s: jax.jit(lambda h: f(h, s))(h),
}
LOOPS = {
    "repeated": lambda f, h, s: lax.scan(lambda h, _: (f(h, s), None), h, length=2)[0],
    "stacked": _stacked,
}
BRANCHING = {
    "cond": lambda f, h, s: lax.cond(s.flag, lambda h: f(h, s), jnp.cos, h),
    "while": _while,
}
# These discard some rows of what they hold. Which ones turns on the flags: none, a few, or all.
ROW_MASKS = {
    "rows_where": lambda f, h, s: jnp.where(_kept_rows(s)[:, None], f(h, s), h),
    "rows_where_not": lambda f, h, s: jnp.where(~_kept_rows(s)[:, None], 0.5, f(h, s)),
    "rows_times": lambda f, h, s: (h + _kept_rows(s)[:, None] * f(h, s)) / 2,
    "rows_summed": lambda f, h, s: h * jnp.cos(f(h, s).sum(0, where=_kept_rows(s)[:, None])),
    "rows_trained": lambda f, h, s: f(h, s) * (_kept_rows(s) * jnp.cos(h[:, 0]))[:, None],
    "rows_also_read": lambda f, h, s: jnp.where(_kept_rows(s)[:, None], r := f(h, s), r.mean(0)),
    "rows_picked": lambda f, h, s: h * jnp.cos(f(h, s)[jnp.stack([s.flags.sum(), -1])]).mean(0),
    "rows_of_experts": _experts,
    "rows_branching": _each_row_branching,
}
WRAPPERS = GATES | BLOCKS | CALLS | LOOPS | BRANCHING | ROW_MASKS
