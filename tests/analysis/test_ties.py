"""A value meets its own extreme, or one of its own entries, only in the same bits."""

import jax
import jax.numpy as jnp
import pytest
from generated.forced import Recompute
from helpers import count, matches_jit, messages, normal
from jax import lax

import jaxfuse
from jaxfuse import _jax
from jaxfuse.transforms.recompute.across import RecomputeAcross, SegmentLoops
from jaxfuse.transforms.tile_rows.regions import TileRegions

ROWS = 251
# Products in tiles of another shape round otherwise.
PAIR = normal(ROWS, 32) / 4, normal(ROWS, 32, seed=1) / 4
TILES = [TileRegions((ROWS**2,), 8192)]
REASON = "would meet one of its own entries"


def equal(s, best):
    return (s == best).astype(s.dtype)


def in_a_scan(s, best):
    return lax.scan(lambda total, _: (total + equal(s, best), None), s, length=2)[0]


def in_a_rule(s, best):
    wrapped = jax.custom_jvp(equal)
    wrapped.defjvp(lambda args, _: (equal(*args), 0 * args[0]))
    return wrapped(s, best)


# Each needs the columns' results before a row can be finished.
TIES = {
    "a root": lambda s: jnp.sqrt(s.max(0) - s),
    "a logarithm": lambda s: jnp.log(s - s.min(0) + 1e-12),
    "a floor": lambda s: jnp.floor(jnp.exp(s - s.max(0))),
    "a difference": lambda s: jnp.where(s - s.max(0) >= 0, 9.0, s),
    "a cast": lambda s: 9.0 * (1 + (s - s.max(0))).astype(int),
    "a sign": lambda s: jnp.sign(2 * s - 2 * s.max(0)),
    "over itself": lambda s: (s - s.max(0)) / (jnp.abs(s - s.max(0)) + 1e-12),
    "times its inverse": lambda s: (s - s.max(0)) * lax.rsqrt((s - s.max(0)) ** 2 + 1e-24),
    "as integers": lambda s: 1.0 * (s.view("int32") == s.max(0).view("int32")),
    "in a checkpoint": lambda s: jax.checkpoint(equal)(s, s.max(0)),
    "in a cond": lambda s: lax.cond(jnp.ones(()) < 9, equal, jnp.subtract, s, s.max(0)),
    "in a scan": lambda s: in_a_scan(s, s.max(0)),
    "in a custom rule": lambda s: in_a_rule(s, s.max(0)),
    "by a mask": lambda s: equal(s, (s * jnp.eye(ROWS)[::-1]).sum(0)),
    "by a gather": lambda s: equal(s, s[jnp.arange(ROWS)[::-1], jnp.arange(ROWS)]),
    "by a sort": lambda s: equal(s, jnp.sort(s, 0)[3]),
    "by a product": lambda s: equal(s, jax.nn.one_hot(3, ROWS) @ s),
    "a saturated softmax": lambda s: jnp.sqrt(1 - jax.nn.softmax(99 * s, 0)),
}
HARMLESS = {
    "a softmax": lambda s: jax.nn.softmax(s, 0),
    "its logarithm": lambda s: jax.nn.log_softmax(s, 0),
    "a bounded function": lambda s: jnp.tanh(s.max(0) - s),
    "a mean": lambda s: jnp.abs(s - s.mean(0)),
}


def attention(scores):
    return lambda a, b: jax.nn.softmax(scores(a @ b.T), 1) @ b


def is_made_in_tiles(name, fused):
    """The oldest JAX gets no tiles for the gather."""
    return "f32[251,251] is made" in messages(fused, *PAIR, kind="applied") or name == "by a gather"


@pytest.mark.parametrize("name", TIES)
def test_a_tile_picks_afresh_what_it_is_set_against(name):
    if name == "a saturated softmax" and not _jax.CPU_KEEPS_BARRIERS:
        pytest.skip("on this JAX, jit itself makes NaNs of a softmax as narrow as a tile")
    assert is_made_in_tiles(name, matches_jit(attention(TIES[name]), *PAIR, passes=TILES))


def both_ways(use):
    return lambda a, b: (use(s := a @ b.T) * use(s.T).T).sum(1)


@pytest.mark.parametrize("name", TIES)
def test_a_value_with_ties_along_both_axes_stays_whole(name):
    fused = matches_jit(both_ways(TIES[name]), *PAIR, passes=TILES)
    assert REASON in messages(fused, *PAIR, kind="declined")
    one_way = jaxfuse.fuse(attention(TIES[name]), passes=TILES, strict=True)
    assert is_made_in_tiles(name, one_way)


@pytest.mark.parametrize("name", HARMLESS)
def test_two_loops_may_share_a_harmless_use(name):
    fused = matches_jit(both_ways(HARMLESS[name]), *PAIR, passes=TILES)
    assert "recomputed in" in messages(fused, *PAIR, kind="applied")


@pytest.mark.parametrize(
    ("loss", "is_tiled"),
    [
        (lambda s: s.max(0).sum() + s.max(1).sum(), False),
        (lambda s: jax.nn.logsumexp(s.max(0)), True),
        (lambda s: jax.nn.logsumexp(s.min(1)), True),
        (lambda s: jnp.where(s[:, 3] == s.max(1), s.max(1), 0).sum() + jnp.sin(s).sum(), True),
    ],
    ids=["both ways", "columns", "rows", "a hit"],
)
def test_the_derivative_of_a_maximum(loss, is_tiled):
    fused = matches_jit(jax.grad(lambda a, b: loss(a @ b.T), (0, 1)), *PAIR, passes=TILES)
    assert ("tiles" in messages(fused, *PAIR, kind="applied")) == is_tiled


@pytest.mark.parametrize("passes", [TILES, [jaxfuse.TileRows(7)]], ids=["regions", "rows"])
def test_a_product_that_is_written_twice_is_one(passes):
    step = lambda a, b: jax.nn.softmax(jnp.sqrt((a @ b.T).max(0) - a @ b.T), 1) @ b
    assert "tiles" in messages(matches_jit(step, *PAIR, passes=passes), *PAIR, kind="applied")


@pytest.mark.parametrize(("after", "is_tiled"), [(jnp.sqrt, False), (jnp.tanh, True)])
def test_copies_may_meet_outside_their_loop(after, is_tiled):
    def gaps(a, b):
        s = a @ b.T
        return (jax.nn.softmax(s.max(0) - s, 1) + s.max(0) - s).min(1), (s.max(0) - s).min(1)

    step = lambda a, b: jax.tree.map(after, lax.map(lambda a: gaps(a, b), jnp.stack([a, -a])))
    fused = matches_jit(step, *PAIR, passes=TILES)
    assert ("recomputed in" in messages(fused, *PAIR, kind="applied")) == is_tiled


def flagged(use):
    """A layer whose own backward rule uses the scores and their maximum."""

    @jax.custom_vjp
    def layer(x, w):
        return forward(x, w)[0]

    def forward(x, w):
        best = (s := x @ w).max(0)
        return (x + best[: x.shape[1]], best), (s, best, x, w)

    def backward(saved, cotangents):
        s, best, x, w = saved
        ds = use(s, best) * cotangents[1]
        return cotangents[0] + ds @ w.T, x.T @ ds

    layer.defvjp(forward, backward)
    return layer


def scanned(layer):
    def loss(ws, x):
        x, best = lax.scan(layer, x, ws)
        return x.sum() + jnp.sin(best).sum()

    return jax.value_and_grad(loss, (0, 1))


@pytest.mark.parametrize("passes", [[RecomputeAcross()], [SegmentLoops()]], ids=["cut", "all"])
def test_a_backward_loop_gets_both_sides_of_a_tie_from_one_run(passes):
    args = normal(16, 2, 64), normal(64, 2)
    tied, harmless = (
        matches_jit(scanned(flagged(use)), *args, passes=passes)
        for use in (equal, lambda s, best: jnp.exp(s - best))
    )
    products = lambda fused: count(fused, *args, name="dot_general") - 3
    assert products(harmless) == 1
    assert products(tied) == count(tied, *args, name="reduce_max") - 1


@pytest.mark.parametrize(
    "layer",
    [lambda s: s.max(0) * s, lambda s: jnp.sqrt(s.max(0) - s + 1e-9)],
    ids=["a maximum's derivative", "a root"],
)
def test_a_residual_is_recomputed_only_with_its_maximum(layer):
    def loss(ws, x):
        for w in ws:
            x = jnp.tanh(layer(x @ w) @ w.T)
        return x.sum()

    args = [normal(2, 64, seed=seed) for seed in range(4)], normal(64, 2)
    fused = matches_jit(jax.grad(loss), *args, passes=[Recompute()], noisy=True)
    plain = jax.jit(jax.grad(loss))
    again = lambda name: count(fused, *args, name=name) - count(plain, *args, name=name)
    assert again("dot_general") >= again("reduce_max") > 0


@pytest.mark.parametrize(("use", "conds"), [(jnp.sqrt, 0), (jnp.tanh, 2)])
def test_two_conds_share_no_tie(use, conds):
    def step(flag, a, b):
        s = a @ b.T
        best = jnp.where(flag, s, 0).max(0) + a[:, 0] * 0
        return jnp.where(flag, use(best - s) @ b, 0), best

    fused = matches_jit(step, True, *PAIR, passes=[jaxfuse.SelectToCond("always")])
    assert count(fused, True, *PAIR, name="cond") == conds


def test_an_embeddings_gradient_hands_no_copy_on_to_the_optimizer():
    """Each layer's norm reaches that gradient along the residual stream, in both copies."""

    def loss(params, ids):
        x = params[0][ids]
        for w in params[1]:
            normed = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
            x += jnp.tanh(normed @ w) @ w.T
        return jnp.sin(x).sum()

    def step(params, ids):
        grads = jax.grad(loss)(params, ids)
        return jax.tree.map(lambda g: g * lax.rsqrt((g * g).mean()), grads)

    params = normal(16, 8), [normal(8, 64, seed=seed) / 8 for seed in range(6)]
    args = params, jnp.arange(64) % 16

    def repeated(fun):
        fused = matches_jit(fun, *args, passes=[Recompute(4)])
        return count(fused, *args, name="mul") - count(jax.jit(fun), *args, name="mul")

    assert repeated(step) == repeated(jax.grad(loss)) > 0


def test_the_norm_of_all_gradients_joins_no_copies():
    """One layer's scale gets its gradient from a second copy, and the next one's from the first."""

    def loss(layers, x):
        for w, scale in layers:
            h = x @ w
            x = jnp.tanh((h - h.mean(0)) * (lax.rsqrt(h.var(0) + 1e-5) * scale))
        return jnp.sin(x).sum()

    def clipped(layers, x):
        grads = jax.grad(loss)(layers, x)
        norm = jnp.sqrt(sum((g * g).sum() for g in jax.tree.leaves(grads)))
        return jax.tree.map(lambda g: g / norm, grads)

    def repeated(fun):
        fused = matches_jit(fun, *args, passes=[Recompute()])
        return count(fused, *args, name="tanh") - count(jax.jit(fun), *args, name="tanh")

    args = [(normal(8, 8, seed=seed), normal(8, seed=seed)) for seed in range(6)], normal(64, 8)
    assert repeated(clipped) == repeated(jax.grad(loss)) > 0
