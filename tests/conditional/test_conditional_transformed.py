"""`conditional_block` gives what `lax.cond` does, under JAX's transformations and checkers."""

from functools import partial

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax import P, lax
from jax.experimental import checkify
from jax.sharding import AxisType

from jaxfuse import conditional_block

X, W = normal(4, 8), normal(8, 8)
FLAGS = jnp.array([True, False, True, True])
pytestmark = pytest.mark.parametrize(
    "block",
    [partial(conditional_block, residuals=each) for each in ("recompute", "save")],
    ids=["recompute", "save"],
)


def cond_block(pred, body, *operands):
    return lax.cond(pred, body, lambda *operands: jnp.zeros_like(body(*operands)), *operands)


def assert_like_cond(block, build, *args):
    assert_same(jax.jit(build(block))(*args), jax.jit(build(cond_block))(*args))


def by_rows(row):
    return lambda x, flags: jax.vmap(row)(x, flags).sum()


def test_an_operand_of_integers_with_tangents_of_floats(block):
    quantized = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.bfloat16)
    cast = lax.convert_element_type
    pack = jax.custom_vjp(lambda x: cast(jnp.round(16 * x).astype(jnp.int8), quantized))
    unpack = jax.custom_vjp(lambda x: cast(x, jnp.int8).astype(jnp.float32) / 16)
    pack.defvjp(lambda x: (pack(x), None), lambda _, ct: (16 * ct.astype(jnp.float32),))
    unpack.defvjp(lambda x: (unpack(x), None), lambda _, ct: (ct.astype(jnp.bfloat16) / 16,))
    build = lambda block: jax.grad(lambda x, flag: block(flag, unpack, pack(x)).sum())
    assert_like_cond(block, build, X, True)


def test_the_gradient_of_a_python_scalar_stays_weak_under_vmap(block):
    def build(block):
        row = lambda scale: lambda x, flag: block(flag, jnp.multiply, scale, x)
        return jax.grad(lambda scale, *args: by_rows(row(scale))(*args))

    assert_like_cond(block, build, 2.0, X, FLAGS)


def hard_gate(kind):
    """Its derivative's rule gives another value than it does."""
    gate = kind(lambda x: (x > 0).astype(x.dtype))
    if kind is jax.custom_vjp:
        gate.defvjp(lambda x: (jax.nn.sigmoid(x), None), lambda _, ct: (jnp.clip(ct, -1, 1) + 1,))
    else:
        gate.defjvp(lambda x, t: (jax.nn.sigmoid(*x), t[0]))
    return gate


@pytest.mark.parametrize("kind", [jax.custom_vjp, jax.custom_jvp])
@pytest.mark.parametrize("order", ["plain", "grad of vmap", "vmap of grad"])
def test_a_gradient_takes_the_result_from_the_forward_rule(block, kind, order):
    gate = hard_gate(kind)

    def build(block):
        row = lambda x, flag: (block(flag, gate, x) ** 2).sum()
        if order == "vmap of grad":
            return jax.vmap(jax.value_and_grad(row))
        return jax.value_and_grad(by_rows(row) if order != "plain" else lambda x, f: row(x, f[0]))

    assert_like_cond(block, build, X, FLAGS)


def test_a_callback_in_a_rule_runs_once(block):
    calls = []
    watched = jax.custom_jvp(jnp.sin)
    watched.defjvp(lambda x, t: (jax.debug.callback(calls.append, *x), (jnp.sin(*x), t[0]))[1])
    step = jax.jit(jax.value_and_grad(lambda x, flag: (block(flag, watched, x) ** 2).sum()))
    for flag in (True, False):
        jax.block_until_ready(step(X, flag))
        jax.effects_barrier()
        assert len(calls) == 1


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("inside", [False, True], ids=["grad of vmap", "vmap of grad"])
def test_both_passes_see_the_draws_of_plain_code(block, impl, inside):
    key = jax.random.key(0, impl=impl)
    dropout = lambda x, key: x * jax.random.bernoulli(key, 0.5, x.shape)
    row = lambda x, flag: block(flag, dropout, x, key)

    def with_gradient(fun):
        both = lambda x, flag: jax.vjp(lambda x: fun(x, flag), x)
        return lambda x, flag: ((pair := both(x, flag))[0], pair[1](jnp.ones_like(x))[0])

    step = jax.vmap(with_gradient(row)) if inside else with_gradient(jax.vmap(row))
    mask = FLAGS[:, None] * dropout(jnp.ones(64), key)
    assert_same(jax.jit(step)(jnp.ones((4, 64)), FLAGS), (mask, mask))


def test_the_checker_of_keys(block):
    dropout = lambda x, key: x * jax.random.bernoulli(key, 0.5, x.shape)

    def build(block, uses=1):
        def loss(x, flag):
            key = jax.random.key(0)
            return sum(block(flag, dropout, x, key).sum() for _ in range(uses))

        return jax.value_and_grad(loss)

    with jax.debug_key_reuse(True):
        assert_like_cond(block, build, X, True)
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(build(block, uses=2))(X, True)


@pytest.mark.parametrize("flag", [True, False])
def test_checkify_sees_into_a_block_that_is_taken(block, flag):
    loss = lambda x, flag: block(flag, jnp.log, x).sum()
    for fun in (loss, jax.value_and_grad(loss)):
        error, _ = jax.jit(checkify.checkify(fun, checkify.nan_checks))(X, flag)
        assert (error.get() is not None) == flag


def test_export_with_a_symbolic_shape(block):
    loss = lambda x, flag: (block(flag, lambda x: jnp.tanh(x @ W), x) ** 2).sum()
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(jax.grad(loss)), platforms=("cpu", "cuda"))(rows, True)
    assert_same(exported.call(X, True), jax.jit(jax.grad(loss))(X, True))


def test_without_jit(block):
    build = lambda block: jax.grad(by_rows(lambda x, flag: block(flag, jnp.sin, x)))
    with jax.disable_jit():
        assert_like_cond(block, build, X, FLAGS)


def test_a_linear_block_can_be_transposed(block):
    build = lambda block: jax.linear_transpose(lambda x: block(True, jnp.dot, x, W), X)
    assert_like_cond(block, build, X)


def test_rows_that_are_sharded_explicitly(block):
    def loss(w, x, flags, block):
        return by_rows(lambda x, flag: block(flag, lambda: jnp.tanh(x @ w)))(x, flags)

    expected = jax.grad(loss)(W, X, FLAGS, cond_block)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
        args = jax.device_put((np.array(W), np.array(X), np.array(FLAGS)), (P(), P("d"), P("d")))
        assert_same(
            jax.device_get(jax.jit(jax.grad(loss), static_argnums=3)(*args, block)),
            np.array(expected),
        )


def test_a_result_that_is_yet_to_be_summed(block):
    gram = lambda x: jnp.einsum("bi,bj->ij", x, x, out_sharding=P(unreduced={"d"}))
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
        x = jax.device_put(np.array(X), P("d"))
        step = jax.jit(lambda x, flag: jax.reshard(block(flag, gram, x), P()))
        for flag in (True, False):
            assert_same(np.array(step(x, flag)), flag * np.array(X).T @ np.array(X))


@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
def test_rows_that_skip_give_no_nan_in_a_second_gradient(block, inner):
    def build(block):
        def total(scale, x):
            return jax.vmap(lambda x: block(x > 0, lambda x: jnp.sqrt(scale * x), x))(x).sum()

        return jax.grad(lambda *args: sum(g.sum() for g in inner(total, (0, 1))(*args)), (0, 1))

    assert_like_cond(block, build, jnp.float32(2), jnp.array([4.0, -4.0, 0.0]))


def test_a_rule_that_has_only_a_forward_mode(block):
    square = jax.custom_jvp(jnp.square)
    square.defjvp(lambda x, t: tuple(jnp.stack([*x, 2 * t[0]]) * x[0]))
    build = lambda block: lambda x: jax.jvp(lambda x: block(True, square, x), (x,), (x,))
    assert_like_cond(block, build, X)


def test_a_block_may_give_a_custom_rule_its_result_and_its_tangent(block):
    def build(block):
        body = lambda x, t: (jnp.sin(x), jnp.cos(x) * t)
        sine = jax.custom_jvp(jnp.sin)
        sine.defjvp(lambda x, t: block(x[0].sum() < 99, body, *x, *t))
        return jax.grad(lambda x: sine(x).sum())

    assert_same(jax.jit(build(block))(X), jnp.cos(X))


def test_a_custom_vmap_under_two_vmaps(block):
    square = jax.custom_batching.custom_vmap(jnp.square)
    square.def_vmap(lambda size, batched, x: (x * x, True))

    def build(block):
        row = jax.vmap(lambda flag, x: block(flag, square, x), (0, None))
        return jax.grad(lambda x: jax.vmap(row, (None, 0))(FLAGS, x).sum())

    assert_like_cond(block, build, X[0])
