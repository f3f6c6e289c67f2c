"""Training: what turns a loss into an update, or into gradients summed over devices."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from generated import rules
from generated.scope import varying_like

MICROBATCHES = 3

# Each takes a weight, its gradient and the inputs, and returns what stands in for the gradient.
TRANSFORMS = {
    "decay": lambda w, g, s: g + 0.1 * w,
    "adaptive": lambda w, g, s: g / (jnp.sqrt(g * g + 0.5) + 0.5),
    "clip": lambda w, g, s: jnp.clip(g, -0.5, 0.5),
    "schedule": lambda w, g, s: g * 0.9 ** s.flags.sum().astype(g.dtype),
    "masked": lambda w, g, s: jnp.where(w > 0, g, 0.5 * jnp.exp(-g * g)),
    "integers": lambda w, g, s: g * (((w * 8).astype(jnp.int8) * 37 & 3) - 1).astype(g.dtype),
    "squashed": lambda w, g, s: jax.nn.sigmoid(g * 2),
    "surrogate": lambda w, g, s: rules.straight_through(g) * rules.leaky_vjp(w[None])[0],
    "by_position": lambda w, g, s: g * jnp.cos(jnp.arange(g.size, dtype=g.dtype)).reshape(g.shape),
    "trust": lambda w, g, s: g * lax.rsqrt(1 + (g * g).sum()),
    "centred": lambda w, g, s: g - g.mean(0) if g.ndim else g,
    "factored": lambda w, g, s: g / (1 + (g * g).mean(-1, keepdims=True)) if g.ndim else g,
    "flipped": lambda w, g, s: g + 0.1 * jnp.flip(w),
    "tied": lambda w, g, s: g + 0.1 * s.params.get("bs", s.params["v"])[0, -1],
    "gated": lambda w, g, s: g * s.flags[1],
}
FINISHES = "norm", "clipped", "skipped", "gradients", "old"

# What may happen to a reduced term on its way into the total, and how it gets there.
TERMS = {
    "negated": lambda term, trip, x: -term,
    "mean": lambda term, trip, x: term / MICROBATCHES,
    "scaled": lambda term, trip, x: term * jnp.cos(x),
    "by_trip": lambda term, trip, x: term * jnp.cos(trip).astype(term.dtype),
    "offset": lambda term, trip, x: 0.25 - term,
    "transposed": lambda term, trip, x: term.T.reshape(term.shape),
    "doubled": lambda term, trip, x: term + term,
    "squashed": lambda term, trip, x: jnp.tanh(term),
    "summed": lambda term, trip, x: term.sum() / term.size,
}
LINEAR_TERMS = "negated", "mean", "transposed", "summed"
TOTALS = {
    "add": lambda total, term: total + term,
    "subtract": lambda total, term: total - term,
    "offset": lambda total, term: term + (total + 0.25),
    "alternate": lambda total, term: term - total,
    "decay": lambda total, term: 0.5 * total + term,
    "read": lambda total, term: total + term + 0.25 * jnp.sin(total),
}


def total(results):
    """A scalar that weighs each element of the results differently."""
    leaves = jax.tree.leaves(results)
    if len(leaves) == 1 and not leaves[0].ndim:
        return leaves[0]
    return functools.reduce(jnp.add, (jnp.sin(leaf).sum() for leaf in leaves))


def loss_and_gradients(f, inputs):
    return jax.value_and_grad(lambda p: total(f(inputs._replace(params=p))))(inputs.params)


class Train(NamedTuple):
    """One step of an optimizer. The new parameters are the result named "state"."""

    transforms: tuple[str, ...] = ()
    finish: str = "plain"

    def __call__(self, f, inputs):
        def updated(w, g):
            for name in self.transforms:
                g = TRANSFORMS[name](w, g, inputs)
            return w - 0.5 * g

        loss, grads = loss_and_gradients(f, inputs)
        logged = {"gradients": grads, "old": inputs.params}
        if self.finish in ("norm", "clipped"):
            logged["norm"] = jnp.sqrt(1 + sum((g * g).sum() for g in grads.values()))
        if self.finish == "clipped":
            grads = jax.tree.map(lambda g: g / logged["norm"], grads)
        new = jax.tree.map(updated, inputs.params, grads)
        if self.finish == "skipped":
            new = jax.tree.map(functools.partial(jnp.where, inputs.flags[0]), new, inputs.params)
        return {"logged": logged.get(self.finish), "loss": loss, "state": new}


def _with_penalty(f, inputs):
    """Its gradient is the same on all devices."""
    loss = total(f(inputs))
    loss = lax.pmean(loss, "d") if jax.typeof(loss).mat.varying else loss
    return loss + 0.1 * (inputs.params["w"] ** 2).sum()


class Accumulate(NamedTuple):
    """Sums the gradients of microbatches over the devices along "d". It goes inside a `Shard`."""

    loop: str = "scan"
    reduction: str = "psum"
    terms: tuple[str, ...] = ()
    total: str = "add"
    from_zero: bool = True
    has_penalty: bool = False

    def __call__(self, f, inputs):
        params, x = inputs.params, inputs.x
        if self.has_penalty:
            f = functools.partial(_with_penalty, f)
        varying = functools.partial(jax.tree.map, lambda leaf: varying_like(leaf, x))

        def add(trip, totals):
            own = inputs._replace(x=x * jnp.cos(trip))
            if self.reduction == "implicit":
                terms = loss_and_gradients(f, own)[1]
            else:
                grads = loss_and_gradients(f, own._replace(params=varying(params)))[1]
                terms = getattr(lax, self.reduction)(grads, "d")
            for name in self.terms:
                terms = {k: TERMS[name](term, trip, x.max()) for k, term in terms.items()}
            return jax.tree.map(TOTALS[self.total], totals, terms)

        start = jax.tree.map(jnp.zeros_like, params) if self.from_zero else params
        if "scaled" in self.terms:
            start = varying(start)
        if self.loop == "none":
            return add(0, start)
        if self.loop == "nested":
            return lax.fori_loop(0, 2, lambda _, totals: lax.fori_loop(0, 2, add, totals), start)
        trips = inputs.flags.sum() if self.loop == "while" else MICROBATCHES
        return lax.fori_loop(0, trips, add, start)
