"""Gradient merging where XLA partitions the step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import matches_jit, messages, normal
from jax import lax
from jax.sharding import AxisType

import jaxfuse

MERGED = "adds up its own"


def mesh_of(*shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, ("data", "model")[: len(shape)], axis_types=(kind,) * len(shape))


def dense(w, x):
    return (jnp.tanh(x @ w["first"] + w["bias"]) @ w["second"]).var(1).mean()


def layers(w, x):
    layer = jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w), None))
    return (lax.scan(layer, x, w["stack"])[0] ** 2).mean()


def recurrent(w, x):
    return (lax.scan(lambda h, _: (jnp.tanh(h @ w["first"]), None), x, length=3)[0] ** 2).mean()


def tied(w, x):
    ids = (x > 0).sum(1)
    return jax.nn.logsumexp(w["first"][ids] @ w["first"].T, -1).mean()


def normalised(w, x):
    h = x @ w["first"]
    keep = jax.random.bernoulli(jax.random.key(0), 0.8, h.shape)
    return (jnp.where(keep, (h - h.mean(0)) / h.std(0), 0) @ w["second"] * x).sum() / keep.sum()


def convolved(w, x):
    image = x.reshape(-1, 32, 1, 1) * jnp.arange(4.0)
    return jnp.sin(lax.conv(image, w["first"][..., None, None], (1, 1), "SAME")).mean()


def accumulating(loss, add=lambda total, grad, x: total + grad, start=jnp.zeros_like):
    def step(w, xs):
        def body(total, x):
            return jax.tree.map(lambda t, g: add(t, g, x), total, jax.grad(loss)(w, x)), None

        return lax.scan(body, jax.tree.map(start, w), xs)[0]

    return step


def arguments(mesh, **specs):
    shapes = {"first": (32, 32), "bias": (32,), "second": (32, 32), "stack": (3, 32, 32)}
    place = lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec))
    w = {k: place(normal(*s, seed=len(k)) / 6, specs.get(k, jax.P())) for k, s in shapes.items()}
    return w, place(normal(8, 16, 32), jax.P(None, "data"))


def would_merge(step, *args, passes):
    return MERGED in messages(jaxfuse.fuse(step, passes=passes, strict=True), *args, kind="applied")


def merged(step, *args, part=0.3, bucket_bytes=None):
    fused = matches_jit(step, *args, passes=[jaxfuse.CoalesceCollectives(bucket_bytes)])
    assert MERGED in messages(fused, *args, kind="applied")
    report = fused.explain(*args).to_dict()
    assert report["fuse"]["bytes_sent"] <= part * report["jit"]["bytes_sent"]


@pytest.mark.parametrize("loss", [dense, layers, recurrent, tied, normalised, convolved])
def test_gradients_are_reduced_once(loss):
    merged(accumulating(loss), *arguments(mesh_of(4)))


@pytest.mark.parametrize("loss", [dense, layers])
def test_on_explicit_axes(loss):
    with jax.set_mesh(mesh := mesh_of(4, kind=AxisType.Explicit)):
        merged(accumulating(loss), *arguments(mesh))


def test_beside_tensor_parallelism():
    specs = {"first": jax.P(None, "model"), "second": jax.P("model")}
    merged(accumulating(dense), *arguments(mesh_of(4, 2), **specs), part=0.4)


@pytest.mark.parametrize(
    "add",
    [
        lambda total, grad, x: total + grad / 8,
        lambda total, grad, x: 0.9 * total - grad,
        lambda total, grad, x: total + grad * (x > 0).sum(),
        lambda total, grad, x: total + jnp.where(x.mean() > 0, grad, 0),
    ],
    ids=["mean", "decayed", "weighted", "masked"],
)
def test_any_linear_total(add):
    merged(accumulating(dense, add), *arguments(mesh_of(4)), bucket_bytes=1)


@pytest.mark.parametrize("trips", [0, 5])
def test_in_a_loop_of_unknown_length(trips):
    def step(w, xs, trips):
        add = lambda i, total: jax.tree.map(jnp.add, total, jax.grad(dense)(w, xs[i]))
        return lax.fori_loop(0, trips, add, jax.tree.map(jnp.zeros_like, w))

    args = *arguments(mesh_of(4)), trips
    fused = matches_jit(step, *args, passes=[jaxfuse.CoalesceCollectives(1 << 20)])
    assert MERGED in messages(fused, *args, kind="applied")


@pytest.mark.parametrize(
    "add",
    [
        lambda total, grad, x: total + jnp.clip(grad, -0.01, 0.01),
        lambda total, grad, x: total + grad * (x.max() * np.inf),
        lambda total, grad, x: jnp.tanh(total) + grad,
    ],
    ids=["clipped", "infinite", "squashed"],
)
def test_what_is_no_plain_sum_stays(add):
    args, passes = arguments(mesh_of(4)), [jaxfuse.CoalesceCollectives(1)]
    fused = matches_jit(accumulating(dense, add), *args, passes=passes)
    assert "stays in its loop" in messages(fused, *args, kind="declined")
    assert MERGED not in messages(fused, *args, kind="applied")
    assert would_merge(accumulating(dense), *args, passes=passes)


def test_sharded_gradients_stay_sharded():
    args = arguments(mesh_of(4), stack=jax.P(None, "data"))
    step = lambda w, xs: jax.tree.map(jnp.subtract, w, accumulating(layers)(w, xs))
    fused = matches_jit(step, *args, passes=None)
    assert MERGED not in messages(fused, *args, kind="applied")
    assert would_merge(step, *arguments(mesh_of(4)), passes=None)
