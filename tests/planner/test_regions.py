"""Tiling and recomputing together, and loops in segments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import equations, matches_jit, messages, normal
from jax import lax

import jaxfuse
from benchmarks.experts import algebra
from jaxfuse.cost.compiled import peak_bytes, temporary_bytes
from jaxfuse.ir import size, walk
from jaxfuse.transforms.recompute.across import SegmentLoops
from jaxfuse.transforms.tile_rows.regions import TileRegions
from jaxfuse.transforms.windows import flat_position

PRIME = 251


def attend(x, w, rate=0):
    scores = jnp.where(jnp.tril(jnp.ones((len(x), len(x)), bool)), x @ w @ x.T, -1e30)
    weights = jax.nn.softmax(scores)
    if rate:
        weights *= jax.random.bernoulli(jax.random.key(0), 1 - rate, weights.shape)
    return x + weights @ x


def both_ways(one_way):
    return lambda x, w: one_way(z := x @ w @ x.T).mean() + one_way(z.T).mean()


LOSSES = {
    "attention": attend,
    "dropout": lambda x, w: attend(x, w, 0.1),
    "arange": both_ways(
        lambda z: optax.softmax_cross_entropy_with_integer_labels(z, jnp.arange(len(z)))
    ),
    "eye": both_ways(lambda z: optax.softmax_cross_entropy(z, jnp.eye(len(z)))),
    "diag": both_ways(lambda z: jnp.diag(jax.nn.log_softmax(z))),
    "in a scan": lambda x, w: lax.scan(
        jax.checkpoint(lambda x, _: (attend(x, w), None)), x, length=2
    )[0],
    "in a cond": lambda x, w: lax.cond(x[0, 0] < 9, jax.checkpoint(attend), lambda x, w: x, x, w),
}


def shrinks(step, *args, passes, to):
    fused = matches_jit(step, *args, passes=passes)
    before, after = (temporary_bytes(f.lower(*args).compile()) for f in (jax.jit(step), fused))
    assert after < to * before
    return messages(fused, *args, kind="applied")


@pytest.mark.parametrize("name", LOSSES)
def test_no_matrix_of_pairs_is_whole(name):
    grad = jax.grad(lambda *args: jnp.sin(LOSSES[name](*args)).sum(), (0, 1))
    passes = [TileRegions((PRIME**2,), 8 << 10)]
    assert "tiles" in shrinks(grad, normal(PRIME, 4), normal(4, 4) / 4, passes=passes, to=0.3)


def test_tiles_nest_when_one_axis_is_too_short():
    grad = jax.grad(lambda x, w: jnp.sin(jax.vmap(attend, (0, None))(x, w)).sum(), (0, 1))
    passes = [TileRegions((2 * 128**2,), 8 << 10)]
    assert "2 x 8 tiles" in shrinks(
        grad, normal(2, 128, 4), normal(4, 4) / 4, passes=passes, to=0.3
    )


def test_batch_statistics_are_tiled_by_channel():
    def loss(kernel, images):
        h = lax.conv(images, kernel, (1, 1), "SAME")
        h = jax.nn.relu(jax.nn.standardize(h, (0, 2, 3)))
        pooled = lax.reduce_window(h, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return jnp.sin(pooled.sum(1)).mean()

    args, passes = (normal(64, 1, 3, 3), normal(4, 1, 16, 16)), [TileRegions((1 << 16,), 32 << 10)]
    applied = shrinks(jax.grad(loss), *args, passes=passes, to=0.5)
    assert "in 8 tiles, and recomputed in 2 loops" in applied


def recurrence(h, w, xs):
    return lax.scan(lambda h, x: (h := jnp.tanh(h @ w + x), h.sum()), h, xs)[1].var()


def counted(h, w, xs):
    return lax.fori_loop(0, len(xs), lambda i, h: h + jnp.sin(h @ w + xs[i]) / 99, h).sum()


@pytest.mark.parametrize("loss", [recurrence, counted])
def test_a_long_loop_keeps_a_carry_for_each_segment(loss):
    args = normal(8, 16), normal(16, 16) / 8, normal(1009)
    assert "segments" in shrinks(jax.grad(loss, (0, 1)), *args, passes=[SegmentLoops()], to=0.15)


def test_a_limit_takes_the_fewest_tiles():
    grad, args = (
        jax.grad(lambda *args: jnp.sin(attend(*args)).sum()),
        (normal(512, 4), normal(4, 4) / 4),
    )
    loose, tight = (
        jaxfuse.fuse(grad, memory_limit=limit).explain(*args).to_dict()["fuse"]
        for limit in (2 << 20, 1 << 18)
    )
    assert 1 << 19 < loose["peak_bytes"] <= 2 << 20 and loose["launches"] < tight["launches"] / 2


def test_positions_beyond_32_bits():
    shape, place = (70_000, 3, 100_003), (69_999, 2, 100_001)
    high, low = flat_position([jnp.array([each], jnp.uint32) for each in place], shape)
    assert int(high[0]) << 32 | int(low[0]) == np.ravel_multi_index(place, shape)


def test_the_logits_of_a_recurrent_model_are_tiled_without_its_loop():
    def loss(w, head, xs):
        states = lax.scan(lambda h, x: (h := jnp.tanh(h @ w + x), h), jnp.zeros((32, 16)), xs)[1]
        return jnp.sin(jax.nn.log_softmax(states @ head)).mean()

    grad, args = jax.grad(loss, (0, 1)), (normal(16, 16) / 8, normal(16, 32), normal(256, 32, 1))
    limit = temporary_bytes(jax.jit(grad).lower(*args).compile()) * 7 // 10
    report = matches_jit(grad, *args, passes=(), memory_limit=limit).explain(*args)
    assert report.to_dict()["fuse"]["launches"] < 2 * report.to_dict()["jit"]["launches"]


def test_logits_are_tiled_beside_a_table_that_is_nearly_as_large():
    def loss(table, hidden):
        return jax.nn.logsumexp(hidden @ table.T, -1).sum() - (hidden @ table.T)[:, 0].sum()

    args = normal(256, 24), normal(32, 24)
    fused = matches_jit(jax.grad(loss, (0, 1)), *args, passes=[TileRegions((32 * 256,), 4096)])
    assert "f32[32,256] is made in" in messages(fused, *args, kind="applied")
    assert "could make" not in messages(fused, *args, kind="declined")


def test_messages_are_tiled_along_the_edges_by_default():
    step, *args = algebra.messages()
    fused = jaxfuse.fuse(step, donate=True, strict=True)
    assert peak_bytes(fused.lower(*args).compile()) < 31 << 20
    inside = (eqn for eqn, scope in equations(fused, *args, name="gather") if scope.parents)
    assert {eqn.outvars[0].aval.shape[-1] for eqn in inside} == {64}


def test_a_parallel_scan_is_tiled_along_its_other_axes():
    def loss(a, x, w):
        combine = lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1])
        decay, pushed = jnp.exp(-jnp.exp(x[..., None] * a)), x[..., None] * a
        return jnp.tanh(lax.associative_scan(combine, (decay, pushed))[1].sum(2) @ w).sum()

    args = normal(12, 16) / 2, normal(6, 12), normal(12, 3)
    fused = matches_jit(jax.grad(loss), *args, passes=[TileRegions((6 * 12 * 16,), 800)])
    outside = (eqn for eqn, scope in walk(fused.trace(*args).jaxpr) if not scope.parents)
    large = {eqn.primitive.name for eqn in outside if size(eqn.outvars[0]) > 12 * 16}
    assert large.isdisjoint({"add", "concatenate", "exp", "scan"})
