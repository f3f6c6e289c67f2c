"""Programs aimed at the gaps in the passes' legality rules."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from generated.forced import Recompute
from helpers import assert_same, count, matches_jit, messages, normal
from jax import lax

import jaxfuse
from jaxfuse import ChainUpdates, ReleaseBuffers, TileRows

X, W = normal(8, 4), normal(4, 64)
LAYERS = [normal(4, 4, seed=seed) / 3 for seed in range(3)]


@dataclasses.dataclass(frozen=True)
class AsOnGpu:
    inner: jaxfuse.Pass

    def run(self, jaxpr, context):
        return self.inner.run(jaxpr, dataclasses.replace(context, platform="gpu"))


def deep_loss(params, x):
    for w in params:
        x = jnp.sin(jnp.tanh(x @ w)) * jnp.cos(x)
    return x.sum()


@pytest.mark.parametrize("reduce", [jnp.max, jnp.min])
def test_tiles_take_the_extreme_of_a_float_without_infinity(reduce):
    def extreme(x, w):
        return reduce(jnp.tanh(x @ w).astype(jnp.float8_e4m3fn)).astype(jnp.float32)

    assert count(matches_jit(extreme, X, W, passes=[TileRows(4)]), X, W, name="scan")


def test_a_barrier_gives_a_constant_no_tangent():
    def branches(a, b):
        return jnp.tanh(a @ W).sum() + jnp.sqrt(b @ W).sum()

    zeros = jnp.zeros_like(X)
    fused = jaxfuse.fuse(branches, passes=[ReleaseBuffers("always")], strict=True)
    assert count(fused, X, zeros, name="optimization_barrier")
    slope = lambda fun: jax.jvp(lambda a: fun(a, zeros), [X], [X])
    assert_same(slope(fused), slope(jax.jit(branches)))


@pytest.mark.parametrize("order", ["early", "after_backward"])
def test_a_barrier_gives_an_unused_update_no_cotangent(order):
    def step(params):
        first, second, last = jax.grad(deep_loss)(params, X)
        return params[0] - first, params[1] - second, jnp.sqrt(last * 0)

    fused = jaxfuse.fuse(step, passes=[ChainUpdates(order)], strict=True)
    assert count(fused, LAYERS, name="optimization_barrier")
    meta_gradient = lambda fun: jax.grad(lambda params: fun(params)[0].sum())(LAYERS)
    assert_same(meta_gradient(fused), meta_gradient(jax.jit(step)))


def test_recomputes_in_a_step_whose_gradients_feed_each_other():
    def adversarial(params, x):
        for _ in range(3):
            x += 0.1 * jax.grad(deep_loss, 1)(params, x)
        return jax.grad(deep_loss)(params, x)

    args = LAYERS, normal(256, 4)
    fused = matches_jit(adversarial, *args, passes=[AsOnGpu(Recompute())])
    assert count(fused, *args, name="optimization_barrier")


def test_recomputing_passes_the_checker_of_keys():
    def loss(params, x, key):
        for w, own in zip(params, jax.random.split(key, len(params))):
            x = jnp.sin(jnp.tanh(x @ w)) * jax.random.normal(own, x.shape)
        return x.sum()

    fused = jaxfuse.fuse(jax.grad(loss), passes=[Recompute()], strict=True)
    with jax.debug_key_reuse(True):
        assert messages(fused, LAYERS, normal(64, 4), jax.random.key(0), kind="applied")


def test_an_update_in_the_loop_leaves_other_layers_of_a_stack_it_reads_intact():
    def step(own, other, x):
        layer = lambda h, w: (jnp.tanh(h @ w[0] + h @ other[0] + w[1][0]), None)
        grads = jax.grad(lambda own: lax.scan(layer, x, (own, other))[0].mean())(own)
        return other - grads, own - grads * other[::-1], (grads**2).sum((1, 2)), grads.max()

    args = normal(4, 4, 4), normal(4, 4, 4, seed=1), X
    fused = matches_jit(step, *args, passes=[ChainUpdates("early")])
    assert "stacked updates run inside" in messages(fused, *args, kind="applied")
