"""`SelectToCond` obeys floats, custom derivatives, random generators and JAX's checkers."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, count, equations, matches_jit, messages, normal
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxfuse

SKIP = [jaxfuse.SelectToCond("always")]
X, W = normal(4, 4), normal(4, 4, seed=1)
WITH_NAN = X.at[0, 0].set(jnp.nan)


def layer(x, w):
    return jnp.tanh(x @ w)


def skipping(fun):
    return jaxfuse.fuse(fun, passes=SKIP, strict=True)


def conds(fun, *args):
    return count(jax.jit(fun), *args, name="cond")


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.checkpoint], ids=["bare", "checkpoint"])
def test_zero_over_zero_is_nan(wrap):
    def fun(x, counts, flag):
        means = wrap(jnp.divide)(jnp.where(flag, layer(x, W), 0), counts)
        return jnp.nanmean(means.sum(0) + x[0] ** 2)

    args = X, jnp.arange(4.0) % 2, False
    assert count(matches_jit(fun, *args, passes=SKIP), *args, name="cond") == 1


@pytest.mark.parametrize(
    "zeroed",
    [
        lambda grads, flag: grads * 0,
        lambda grads, flag: grads @ jnp.zeros_like(grads),
        lambda grads, flag: jax.checkpoint(jnp.multiply)(grads, jnp.zeros(4)),
        lambda grads, flag: grads * (flag * (1 - flag)),
        lambda grads, flag: grads * jnp.where(flag, 0.0, 0.0),
    ],
    ids=["literal", "product", "checkpoint", "either way", "both cases"],
)
def test_a_zero_that_no_predicate_made_discards_nothing(zeroed):
    def fun(w, grads, flag):
        finite = jnp.isfinite(zeroed(grads, flag).sum())
        return jnp.where(flag, w - layer(jnp.where(finite, grads, 0), w), w), finite

    for flag in (True, False):
        assert count(matches_jit(fun, W, WITH_NAN, flag, passes=SKIP), W, X, flag, name="cond")


@jax.custom_vjp
def decayed(w):
    return w


decayed.defvjp(lambda w: (w, w), lambda w, cotangent: (cotangent + 0.1 * w,))


@pytest.mark.parametrize(
    "unused",
    [lambda w, flag: 0 * w, lambda w, flag: jnp.where(flag, 0, w)],
    ids=["times zero", "never picked"],
)
@pytest.mark.parametrize("flag", [True, False])
def test_a_custom_vjp_whose_result_is_unused_adds_its_own_gradient(unused, flag):
    through = lambda f: lambda w, flag: jnp.where(flag, layer(X, w) + unused(f(w), flag), X).sum()
    assert conds(skipping(through(jnp.sin)), W, flag) == 1
    loss = through(decayed)
    assert_same(jax.grad(skipping(loss))(W, flag), jax.grad(loss)(W, flag))


@pytest.mark.parametrize("depth", [0, 1])
def test_a_callback_in_a_custom_jvp_keeps_its_count(depth):
    calls = []
    watched, outer = jax.custom_jvp(lambda x: x), jax.custom_jvp(lambda x: x + 0)
    watched.defjvp(lambda x, t: (jax.debug.callback(calls.append, x[0]), (x[0], t[0]))[1])
    outer.defjvp(lambda x, t: jax.jvp(watched, x, t))
    step = skipping(
        lambda w, flag: jnp.where(flag, (watched, outer)[depth](layer(X, w)) @ w, X).sum()
    )
    assert conds(step, W, False) == 1
    jax.grad(step)(W, False)
    jax.effects_barrier()
    assert len(calls) == 1


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("by_flag", [False, True])
def test_draws_under_a_vmap_over_the_predicate(impl, by_flag):
    def fun(flag, key):
        key = jax.random.fold_in(key, flag.astype(int)) if by_flag else jax.random.split(key)[1]
        return jnp.where(flag, layer(X, W * jax.random.normal(key, W.shape)), X)

    args = jnp.array([True, False, True]), jax.random.key(0, impl=impl)
    assert conds(skipping(fun), args[0][0], args[1]) == 1
    assert_same(*(jax.vmap(each, (0, None))(*args) for each in (skipping(fun), jax.jit(fun))))


@pytest.mark.parametrize("differentiate", [lambda fun: fun, jax.grad])
def test_a_vmap_over_the_predicate_does_not_copy_the_weights(differentiate):
    row = skipping(lambda w, x, flag: jnp.where(flag, layer(x, w), x).sum())
    total = differentiate(lambda *args: jax.vmap(row, (None, 0, 0))(*args).sum())
    args = normal(8, 8), normal(5, 8), jnp.arange(5) > 2
    assert conds(row, args[0], args[1][0], True) == 1
    assert "5x8x8" not in jax.jit(total).lower(*args).as_text()


def test_noise_that_is_skipped_both_ways_uses_its_key_once():
    def loss(w, key, flag):
        noisy = layer(X, w) * jax.random.normal(key, X.shape)
        return (layer(jnp.where(flag, layer(noisy, w), X), w) ** 2).sum()

    with jax.debug_key_reuse(True):
        steps = skipping(jax.grad(loss)), jax.jit(jax.grad(loss))
        assert_same(*(step(W, jax.random.key(0), True) for step in steps))
        assert count(steps[0], W, jax.random.key(0), True, name="cond") == 2


def test_checkify_finds_a_nan_in_work_that_is_kept():
    step = skipping(lambda x, flag: jnp.where(flag, jnp.log(x @ W), x))
    error, _ = checkify.checkify(step, checkify.nan_checks)(X, True)
    assert conds(step, X, True) == 1 and "log" in error.get()


@pytest.mark.parametrize("passes", [SKIP, [jaxfuse.TileRows(2)]], ids=["cond", "tiles"])
def test_an_unknown_primitive_is_left_and_named(passes):
    novel = Primitive("novel")
    novel.def_abstract_eval(lambda x: x)
    mlir.register_lowering(novel, mlir.lower_fun(lax.sin, False))
    fun = lambda x, flag: jnp.where(flag, layer(novel.bind(layer(x, W)), W), x).sum()
    fused = matches_jit(fun, normal(64, 4), False, passes=passes)
    found = equations(fused, normal(64, 4), False, name="novel")
    assert [scope.parents for _, scope in found] == [()]
    assert "doesn't know the primitive novel" in messages(
        fused, normal(64, 4), False, kind="declined"
    )
    assert messages(fused, normal(64, 4), False, kind="applied")


def test_the_residuals_of_a_skipped_row_give_no_nan_in_a_second_gradient():
    def second(fun):
        rows = jax.vmap(jax.grad(lambda *args: (fun(*args) ** 2).sum(), 2), (0, 0, None))
        penalty = lambda x: (rows(jnp.array([True, False]), x, W**2) ** 2).sum()
        return jax.jit(jax.grad(penalty))(X[:2] ** 2)

    fun = lambda flag, x, w: jnp.where(flag, jnp.log(w @ x), 0)
    assert conds(skipping(fun), True, X[0], W) == 1
    assert_same(second(skipping(fun)), second(fun))
