"""A Hypothesis strategy for small training steps. A `Program` is plain data: its repr rebuilds it.

Every operation keeps its values near 1 and is smooth in what is computed, so that a difference
beyond the tolerance is a fault and not rounding.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import P, lax

DEVICES, DEPTH, MICROBATCHES = 2, 3, 3


@jax.custom_jvp
def straight_through(h):
    return jnp.tanh(h)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), 0.5 * tangents[0]))


@jax.custom_jvp
def mirrored_jvp(h):
    """Elementwise, but its rule mixes the rows."""
    return jnp.sin(h) * 0.9


mirrored_jvp.defjvp(lambda primals, tangents: (mirrored_jvp(*primals), tangents[0][::-1]))


@jax.custom_vjp
def leaky_vjp(h):
    """Its rule is not linear: it mixes the rows, and makes something of a zero cotangent."""
    return h * 0.9


leaky_vjp.defvjp(lambda h: (leaky_vjp(h), h), lambda h, g: (jnp.tanh(g) - 0.25 * h.mean(0),))


class Layer(NamedTuple):
    """An operation, or a wrapper around `inner`. `pick` chooses its weights and its predicate."""

    name: str
    pick: int = 0
    inner: tuple["Layer", ...] = ()


class Scope(NamedTuple):
    """What a layer can read."""

    params: dict
    x: jax.Array
    flags: jax.Array
    key: jax.Array
    record: object
    pick: int = 0

    @property
    def w(self):
        return self.params["wv"[self.pick % 2]]

    @property
    def b(self):
        return self.params["b"]

    @property
    def flag(self):
        first = self.flags[self.pick % 2]
        if self.pick < 4:
            return first if self.pick < 3 else ~first
        return first & self.flags[0] if self.pick == 4 else self.x[0, 0] > 0

    @property
    def rows(self):
        return jnp.arange(len(self.x))


def _effect(h, scope):
    scope.record(scope.pick, h.sum())
    return h


def _on_columns(h, scope):
    return jnp.tanh(lax.dot_general(scope.w, h, (((0,), (1,)), ((), ())))).T


def _convolved(h, scope, along_rows):
    image = h[None, None] if along_rows else h[:, None, None]
    kernel = jnp.resize(scope.b, (1, 1, 3, 1) if along_rows else (1, 1, 1, 3))
    return jnp.tanh(lax.conv(image, kernel, (1, 1), "SAME")).reshape(h.shape)


ROWWISE = {
    "dense": lambda h, s: jnp.tanh(h @ s.w),
    "affine": lambda h, s: h @ s.w.T + s.b,
    "columns": _on_columns,
    "scale": lambda h, s: jnp.sin(h * s.b + s.params["t"]),
    "shortcut": lambda h, s: 0.5 * (h + s.x),
    "softmax": lambda h, s: jax.nn.softmax(h * s.b),
    "layer_norm": lambda h, s: h * lax.rsqrt((h * h).mean(1, keepdims=True) + 1),
    "embed": lambda h, s: h * s.w[(s.x > 0).sum(1) % len(s.w)],
    "label": lambda h, s: h - jnp.take_along_axis(h, s.x.argmax(1)[:, None], 1) / 2,
    "indexed": lambda h, s: h.at[s.rows, s.x.argmax(1)].multiply(0.5, unique_indices=True),
    "position": lambda h, s: h * jnp.cos(s.rows).astype(h.dtype)[:, None],
    "flat": lambda h, s: jnp.sin(h.reshape(-1)).reshape(h.shape),
    "halves": lambda h, s: jnp.concatenate([h[:, 1:], -h[:, :1]], 1),
    "outer": lambda h, s: jnp.tanh(h[:, :, None] * s.w).mean(1),
    "conv": functools.partial(_convolved, along_rows=False),
    "straight_through": lambda h, s: straight_through(h),
    "mirrored_jvp": lambda h, s: mirrored_jvp(h),
    "leaky_vjp": lambda h, s: leaky_vjp(h),
    "stopped": lambda h, s: h * lax.stop_gradient(jnp.cos(h)),
    "dropout": lambda h, s: h * jax.random.bernoulli(s.key, 0.7, h.shape),
    "effect": _effect,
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
    "row_conv": functools.partial(_convolved, along_rows=True),
}
# The side that is not picked is finite here, or `jit`'s own gradient would be NaN.
MASKED = {
    "masked": lambda h, s: jnp.where(s.x > 0, jnp.sqrt(h * h + 1), h),
    "masked_log": lambda h, s: jnp.where(s.x[:, :1] > 0, 0, jnp.log(2 + jnp.sin(h * s.b))),
    "masked_shared": lambda h, s: jnp.where(s.x > 0, r := 1 / (1 + h * h), s.b) * r,
    "masked_twice": lambda h, s: (
        jnp.where(s.x > 0, r := jnp.sqrt(h * h + s.b**2 + 1), h) - jnp.where(s.x < 0.5, r, 0)
    ),
    "masked_custom": lambda h, s: jnp.where(s.x > 0, jnp.log(2 + straight_through(h)), 0),
    "masked_mixing": lambda h, s: jnp.where(s.x > 0, mirrored_jvp(jnp.sqrt(1 + h * h)), h),
    "masked_leaky": lambda h, s: jnp.where(s.x > 0, leaky_vjp(jnp.sqrt(1 + h * h)), h),
    "masked_sum": lambda h, s: jnp.where(s.x > 0, jnp.sqrt(1 + h * h).mean(0), h),
}
COLLECTIVE = {
    "pmean": lambda h, s: h * lax.pmean(jnp.cos(h), "d"),
    "ppermute": lambda h, s: lax.ppermute(h, "d", [(0, 1), (1, 0)]),
    "axis_index": lambda h, s: h * (1 - 0.5 * lax.axis_index("d")).astype(h.dtype),
}
OPERATIONS = ROWWISE | MIXING | MASKED | COLLECTIVE


def _stacked(inner, h, scope):
    def body(h, layer):
        w, b, flags = layer
        own = scope._replace(params={**scope.params, "w": w, "b": b}, flags=flags)
        h = inner(h, own)
        return h, h.mean(0)

    flags = jnp.stack([scope.flags, ~scope.flags, scope.flags[::-1]])
    layers = scope.params["ws"], scope.params["bs"].T, flags
    h, means = lax.scan(body, h, layers, reverse=scope.pick == 1, unroll=1 + (scope.pick == 2))
    return h + means[1] if scope.pick == 3 else h


def _while(inner, h, scope):
    params, x, start = lax.stop_gradient((scope.params, scope.x, h))
    body = lambda _, h: inner(h, scope._replace(params=params, x=x))
    return h * jnp.cos(lax.fori_loop(0, scope.flags.sum(), body, start))


def _blend(inner, h, scope):
    keep = scope.flag.astype(h.dtype)
    return keep * inner(h, scope) + (1 - keep) * h


def _reused(inner, h, scope):
    result = inner(h, scope)
    return jnp.where(scope.flag, jnp.tanh(result @ scope.w), h) + result.mean(1, keepdims=True)


GATES = {
    "where": lambda f, h, s: jnp.where(s.flag, f(h, s), h),
    "either": lambda f, h, s: jnp.where(s.flag, jnp.sin(h @ s.w), f(h, s)),
    "or_zero": lambda f, h, s: jnp.where(s.flag, f(h, s), 0),
    "drop_path": lambda f, h, s: (h + s.flag * f(h, s) / 0.8) / 2,
    "blend": _blend,
    "reused": _reused,
}
WRAPPERS = GATES | {
    "residual": lambda f, h, s: (h + f(h, s)) / 2,
    "remat": lambda f, h, s: jax.checkpoint(lambda h: f(h, s))(h),
    "jit": lambda f, h, s: jax.jit(lambda h: f(h, s))(h),
    "cond": lambda f, h, s: lax.cond(s.flag, lambda h: f(h, s), jnp.cos, h),
    "repeated": lambda f, h, s: lax.scan(lambda h, _: (f(h, s), None), h, length=2)[0],
    "stacked": _stacked,
    "while": _while,
}


def apply(layers, h, scope):
    for layer in layers:
        own = scope._replace(pick=layer.pick)
        if layer.inner:
            h = WRAPPERS[layer.name](functools.partial(apply, layer.inner), h, own)
        else:
            h = OPERATIONS[layer.name](h, own)
    return h


LOSSES = {
    "sum": lambda h, x: (h * x).sum() / 2,
    "mean": lambda h, x: ((h - x) ** 2).mean(0).sum(),
    "root": lambda h, x: jnp.sqrt(1 + ((h - x) ** 2).sum()),
    "weighted": lambda h, x: (jnp.sin(h) * (x > 0)).sum() / (1 + (x[:, 0] > 0).sum()),
    "softest": lambda h, x: jax.nn.logsumexp(h + x),
}

# Each takes a weight, its gradient and a scope, and returns what stands in for the gradient.
TRANSFORMS = {
    "decay": lambda w, g, s: g + 0.1 * w,
    "adaptive": lambda w, g, s: g / (jnp.sqrt(g * g + 0.5) + 0.5),
    "clip": lambda w, g, s: jnp.clip(g, -0.5, 0.5),
    "schedule": lambda w, g, s: g * 0.9 ** s.flags.sum().astype(g.dtype),
    "masked": lambda w, g, s: jnp.where(w > 0, g, 0.5 * jnp.exp(-g * g)),
    "integers": lambda w, g, s: g * (((w * 8).astype(jnp.int8) * 37 & 3) - 1).astype(g.dtype),
    "widened": lambda w, g, s: jax.nn.sigmoid(g.astype(jnp.float32) * 2).astype(g.dtype),
    "surrogate": lambda w, g, s: straight_through(g) * leaky_vjp(w[None])[0],
    "by_position": lambda w, g, s: g * jnp.cos(jnp.arange(g.size, dtype=g.dtype)).reshape(g.shape),
    "trust": lambda w, g, s: g * lax.rsqrt(1 + (g * g).sum()),
    "centred": lambda w, g, s: g - g.mean(0) if g.ndim else g,
    "factored": lambda w, g, s: g / (1 + (g * g).mean(-1, keepdims=True)) if g.ndim else g,
    "flipped": lambda w, g, s: g + 0.1 * jnp.flip(w),
    "tied": lambda w, g, s: g + 0.1 * s.params["bs"][0, -1],
    "gated": lambda w, g, s: g * s.flags[1],
}

# What may happen to a reduced term on its way into the total, and how it gets there.
TERMS = {
    "negated": lambda term, trip, x: -term,
    "mean": lambda term, trip, x: term / MICROBATCHES,
    "scaled": lambda term, trip, x: term * jnp.cos(x).astype(term.dtype),
    "by_trip": lambda term, trip, x: term * jnp.cos(trip).astype(term.dtype),
    "offset": lambda term, trip, x: 0.25 - term,
    "transposed": lambda term, trip, x: term.T.reshape(term.shape),
    "doubled": lambda term, trip, x: term + term,
    "squashed": lambda term, trip, x: jnp.tanh(term),
    "summed": lambda term, trip, x: term.sum() / term.size,
    "widened": lambda term, trip, x: term.astype(jnp.float32).astype(term.dtype),
}
TOTALS = {
    "add": lambda total, term: total + term,
    "subtract": lambda total, term: total - term,
    "offset": lambda total, term: term + (total + 0.25),
    "alternate": lambda total, term: term - total,
    "decay": lambda total, term: 0.5 * total + term,
    "read": lambda total, term: total + term + 0.25 * jnp.sin(total),
}


class Parallel(NamedTuple):
    """How the devices of a `shard_map` accumulate their gradients."""

    loop: str = "scan"
    reduction: str = "psum"
    terms: tuple[str, ...] = ()
    total: str = "add"
    from_zero: bool = True
    check_vma: bool = True
    own_flags: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    """`step` trains with the update `transforms`, or only evaluates if they are `None`."""

    layers: tuple[Layer, ...]
    loss: str = "sum"
    transforms: tuple[str, ...] | None = ()
    finish: str = "plain"
    parallel: Parallel | None = None
    rows: int = 5
    width: int = 3
    dtype: str = "float32"

    def arguments(self, flags):
        rng, width = np.random.default_rng(0), self.width
        square = width, width
        shapes = {"w": square, "v": square, "b": (width,), "t": ()}
        if "'stacked'" in repr(self.layers):
            shapes["ws"] = DEPTH, *square
        shapes["bs"] = width, DEPTH
        draw = lambda shape, scale: np.asarray(rng.normal(size=shape) * scale, np.float32)
        params = {name: draw(shape, min(0.5, width**-0.5)) for name, shape in shapes.items()}
        batch = (DEVICES, MICROBATCHES) if self.parallel else ()
        return jax.device_put((params, draw((*batch, self.rows, width), 1), np.array(flags)))

    def step(self, record):
        """`record(tag, value)` is the effect."""

        def step(params, x, flags):
            scope = Scope(params, x, flags, jax.random.key(1, impl="rbg"), record)
            if self.parallel:
                return self._across_devices(scope)
            if self.transforms is None:
                return self._loss(params, scope)
            loss, grads = jax.value_and_grad(self._loss)(params, scope)
            return self._update(loss, grads, scope)

        return step

    def _loss(self, params, scope):
        params, x = jax.tree.map(lambda leaf: leaf.astype(self.dtype), (params, scope.x))
        h = apply(self.layers, x, scope._replace(params=params, x=x))
        return LOSSES[self.loss](h.astype(jnp.float32), scope.x)

    def _update(self, loss, grads, scope):
        def updated(w, g):
            for name in self.transforms:
                g = TRANSFORMS[name](w, g, scope)
            return w - 0.5 * g

        norm = jnp.sqrt(1 + sum((g * g).sum() for g in grads.values()))
        if self.finish == "clipped":
            grads = jax.tree.map(lambda g: g / norm, grads)
        new = jax.tree.map(updated, scope.params, grads)
        if self.finish == "skipped":
            new = jax.tree.map(functools.partial(jnp.where, scope.flags[0]), new, scope.params)
        logged = {"norm": norm, "gradients": grads, "old": scope.params}
        return new, loss, logged.get(self.finish)

    def _across_devices(self, scope):
        how = self.parallel
        mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:DEVICES]), ("d",))

        @jax.shard_map(
            mesh=mesh, in_specs=(P(), P("d"), P()), out_specs=P("d"), check_vma=how.check_vma
        )
        def on_device(params, x, flags):
            own_flags = flags ^ (lax.axis_index("d") == 1) if how.own_flags else flags
            own = scope._replace(params=params, x=x[0], flags=own_flags)
            grads = self._accumulate(own, trips=flags.sum())
            results = self._update(grads["t"], grads, own) if self.transforms else grads
            return jax.tree.map(lambda leaf: leaf[None], results)

        return on_device(scope.params, scope.x, scope.flags)

    def _accumulate(self, scope, trips):
        how, params = self.parallel, scope.params

        def varying(leaf):
            shared = how.check_vma and not jax.typeof(leaf).mat.varying
            return lax.pcast(leaf, "d", to="varying") if shared else leaf

        def add(trip, totals):
            own = scope._replace(x=scope.x[trip])
            if how.reduction == "implicit":
                terms = jax.grad(self._loss)(params, own)
            else:
                grads = jax.grad(self._loss)(jax.tree.map(varying, params), own)
                terms = getattr(lax, how.reduction)(grads, "d")
            for name in how.terms:
                terms = {k: TERMS[name](t, trip, scope.x[0, 0, 0]) for k, t in terms.items()}
            return jax.tree.map(TOTALS[how.total], totals, terms)

        start = params if not how.from_zero else jax.tree.map(jnp.zeros_like, params)
        if "scaled" in how.terms:
            start = jax.tree.map(varying, start)
        if how.loop == "none":
            return add(0, start)
        if how.loop == "nested":
            return lax.fori_loop(0, 2, lambda _, totals: lax.fori_loop(0, 2, add, totals), start)
        return lax.fori_loop(0, trips if how.loop == "while" else MICROBATCHES, add, start)


def _names(*tables):
    return st.sampled_from([name for table in tables for name in table])


def _tuples(elements, least, most):
    return st.lists(elements, min_size=least, max_size=most).map(tuple)


@st.composite
def _layers(draw, operations, wrappers, depth=2):
    pick = draw(st.integers(0, 5))
    if depth and draw(st.integers(0, 2)) == 2:
        inner = draw(_tuples(_layers(operations, wrappers, depth - 1), 1, 2))
        return Layer(draw(wrappers), pick, inner)
    return Layer(draw(operations), pick)


@st.composite
def programs(draw, feature=None, trains=True, differentiable=False):
    """A `feature` is "gate", "stack", "mask", "branches", "update" or "parallel"."""
    parallel = None
    if feature == "parallel" or (trains and feature != "stack" and draw(st.integers(0, 39)) == 7):
        parallel = Parallel(
            loop=draw(_names(["scan", "none", "nested"], [] if differentiable else ["while"])),
            reduction=draw(_names(["psum", "pmean", "implicit"])),
            terms=draw(_tuples(_names(TERMS), 0, 2)),
            total=draw(_names(["add", "add"], TOTALS)),
            from_zero=draw(st.booleans()),
            check_vma=draw(st.booleans()),
        )
        # Without the check `grad` inserts no reduction.
        if parallel.reduction == "implicit":
            parallel = parallel._replace(check_vma=True)
        else:
            parallel = parallel._replace(own_flags=draw(st.booleans()))
    diverges = parallel and parallel.own_flags
    operations = _names(ROWWISE, ROWWISE, MIXING, MASKED, *[COLLECTIVE] * (3 * bool(parallel)))
    wrappers = _names(
        [name for name in WRAPPERS if not (parallel and name in ("cond", "while"))],
        GATES if diverges else (),
    )
    layer = _layers(operations, wrappers, depth=1 if feature else 2)
    dense = Layer("dense", draw(st.integers(0, 1)))
    core = (dense, *draw(_tuples(layer, 0, 1)))
    pick = draw(st.integers(0, 5))
    if feature == "gate":
        core = (Layer(draw(_names(GATES)), pick, core),)
    elif feature == "mask":
        core = (*core, Layer(draw(_names(MASKED)), pick))
    elif feature == "branches":
        core = (*core, Layer("outer"), Layer("dense"), Layer("outer", 1))
    elif feature == "stack":
        core = (Layer("stacked", pick, (Layer("dense"), *core[1:])),)
    if feature in ("gate", "mask") and draw(st.integers(0, 3)) == 3:
        core = (Layer(draw(wrappers), draw(st.integers(0, 5)), core),)
    before, after = (draw(_tuples(layer, 0, 1)) if not parallel else () for _ in range(2))
    return Program(
        layers=(*before, *core, *after),
        loss=draw(_names(LOSSES)),
        transforms=draw(_tuples(_names(TRANSFORMS), 2 * (feature == "update"), 2))
        if trains
        else None,
        finish=draw(_names(["plain"] * 3, ["norm", "clipped", "skipped", "gradients", "old"])),
        parallel=parallel,
        rows=draw(st.sampled_from([5, 5, 5, 3, 6])),
        width=draw(st.sampled_from([3, 3, 3, 3, 1])),
        dtype=draw(_names(["float32"] * 6, ["bfloat16", "float16"])),
    )
