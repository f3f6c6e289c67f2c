import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, equations, normal
from jax import P, lax
from jax.experimental import io_callback

from jaxfuse import conditional_block

both_modes = pytest.mark.parametrize("residuals", ["recompute", "save"])
X, W = normal(4, 8), normal(8, 8)


def layer(x, w):
    return jnp.tanh(x @ w) @ w


def identity(x, *_):
    return x


def gated(residuals, body=layer):
    def loss(x, w, pred):
        # `w` is closed over and `x` is an operand.
        run = partial(conditional_block, otherwise=identity, residuals=residuals)
        return (run(pred, lambda x: body(x, w), x) ** 2).sum()

    return loss


def masked(x, w, pred):
    return (jnp.where(pred, layer(x, w), x) ** 2).sum()


def differentiate(loss):
    return jax.value_and_grad(loss, (0, 1))


def assert_agree(fun, reference, *args):
    fun = jax.jit(fun)
    reference = reference if isinstance(reference, jax.stages.Wrapped) else jax.jit(reference)
    for pred in (True, False):
        assert_same(fun(*args, pred), reference(*args, pred))


def residual_shapes(fun, *args):
    pullback = jax.eval_shape(lambda *args: jax.vjp(fun, *args)[1], *args)
    return [leaf.shape for leaf in jax.tree.leaves(pullback) if leaf.size > 1]


@both_modes
def test_gradients_reach_operands_and_closed_over_values(residuals):
    assert_agree(differentiate(gated(residuals)), differentiate(masked), X, W)


@both_modes
def test_a_skipped_body_gives_exact_zeros_and_runs_no_backward_work(residuals):
    def loss(x, w, pred):
        return conditional_block(pred, lambda x: jnp.log(x @ w), x, residuals=residuals).sum()

    step = jax.jit(differentiate(loss))
    value, grads = step(X * 0, W, False)
    assert value == 0 and not any(np.any(grad) for grad in grads)
    dots = equations(step, X, W, False, name="dot_general")
    assert dots and all(scope.within("cond") for _, scope in dots)


@pytest.mark.parametrize(
    "pred, taken",
    [(True, 1), (False, 0), (np.ones((1, 1), bool), 1), (np.zeros(1), 0), (2, 1), (0.5, 1)],
)
def test_pred_is_anything_of_one_element(pred, taken):
    assert conditional_block(pred, lambda: 1) == taken


def test_no_pred_asks_for_operands_that_are_not_empty():
    assert conditional_block(None, lambda t: t["a"].sum(), {"a": jnp.ones(3)}) == 3
    assert conditional_block(None, lambda a, b: a.sum(), jnp.ones(3), jnp.ones((0, 2))) == 0
    assert conditional_block(None, jnp.max, jnp.ones(0), otherwise=lambda x: -1.0) == -1


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"pred": np.ones((2, 3), bool)}, ValueError, "shape (2, 3)"),
        ({"pred": "yes"}, TypeError, "pred must be"),
        ({"body": 1}, TypeError, "body must be callable"),
        ({"otherwise": X}, TypeError, "otherwise must be callable"),
        ({"residuals": "keep"}, ValueError, "residuals must be"),
        ({"otherwise": lambda: {"a": W}}, TypeError, "result['a'] is float32[4, 8] from body"),
        ({"otherwise": lambda: {"a": X > 0}}, TypeError, "bool[4, 8] from otherwise"),
        ({"otherwise": lambda: {"a": X, "b": X}}, TypeError, "result['b'] is missing"),
        ({"otherwise": lambda: {"a": X, "b": None}}, TypeError, "same structure"),
    ],
)
def test_errors_name_what_is_at_fault(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        conditional_block(**{"pred": True, "body": lambda: {"a": X}} | options)


@both_modes
def test_integers_bools_and_keys_pass_through_without_gradients(residuals):
    def body(x, count, flag, key):
        return x * count * flag * jax.random.normal(key), (count + 1, ~flag, key)

    def loss(x, *rest, run):
        out, aux = run(x, *rest)
        return out.sum(), aux

    args = X, jnp.int32(3), jnp.array(True), jax.random.key(0, impl="rbg")
    grad = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True, allow_int=True), static_argnames="run")
    block = partial(conditional_block, True, body, residuals=residuals)
    assert_same(grad(*args, run=block), grad(*args, run=body))


@both_modes
def test_an_unused_output_gives_no_nan(residuals):
    def loss(x):
        return conditional_block(True, lambda x: (2 * x, jnp.sqrt(x)), x, residuals=residuals)[0]

    assert jax.grad(loss)(0.0) == 2


@both_modes
def test_custom_rules_and_loops_in_the_body_are_differentiated(residuals):
    doubled = jax.custom_vjp(jnp.sin)
    doubled.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (2 * x * ct,))

    def body(x, w):
        return lax.scan(lambda x, _: (jax.nn.relu(doubled(x @ w)), None), x, length=2)[0]

    reference = lambda x, w, pred: (jnp.where(pred, body(x, w), x) ** 2).sum()
    assert_agree(differentiate(gated(residuals, body)), differentiate(reference), X, W)


def test_recompute_stores_the_inputs_and_save_the_residuals():
    def stored(residuals):
        body = lambda x, w: jnp.tanh(x @ w).sum()
        block = partial(conditional_block, True, body, residuals=residuals)
        return residual_shapes(block, X, normal(8, 32))

    assert stored("recompute") == [(4, 8), (8, 32)]
    assert (4, 32) in stored("save")


@both_modes
def test_effects_happen_once_and_only_if_taken(residuals):
    seen = []

    def draw():
        seen.append("draw")
        return np.float32(len(seen))

    @jax.jit
    def body(x, w):
        scale = io_callback(draw, jax.ShapeDtypeStruct((), jnp.float32), ordered=True)
        hidden = jnp.tanh(x @ w)
        jax.debug.callback(lambda _: seen.append("log"), hidden, ordered=True)
        return scale * hidden @ w

    step = jax.jit(differentiate(gated(residuals, body)))
    for pred in (True, False):
        assert_same(step(X, W, pred), jax.jit(differentiate(masked))(X, W, pred))
        jax.effects_barrier()
        assert seen == ["draw", "log"]


@both_modes
def test_the_backward_pass_sees_what_a_ref_held_when_it_was_read(residuals):
    ref = jax.new_ref(jnp.full(3, 2.0))

    def body(x):
        out = jnp.sin(x[:, None] * ref[...]).sum()
        ref[...] += 1
        return out

    loss = lambda x: conditional_block(True, body, x, residuals=residuals)
    assert_same(jax.jit(jax.grad(loss))(X[0]), 6 * jnp.cos(2 * X[0]))
    assert ref[0] == 3
    assert ((8, 3) in residual_shapes(loss, X[0])) == (residuals == "save")


@both_modes
def test_gradients_flow_through_a_ref(residuals):
    def loss(x, pred):
        total = jax.new_ref(x)

        def add():
            total[...] += jnp.sin(x)

        conditional_block(pred, add, residuals=residuals)
        return total[...].sum()

    assert_agree(jax.grad(loss), lambda x, pred: 1 + pred * jnp.cos(x), X)


def scanned(loss):
    def total(x, w, pred):
        add = lambda total, pred: (total + loss(x, w, pred), None)
        return lax.scan(add, 0.0, jnp.stack([pred, ~pred, pred]))[0]

    return total


def second_order(loss):
    return lambda *args: sum((g**2).mean() for g in jax.grad(loss, (0, 1))(*args))


def nested(loss):
    return lambda x, w, pred: conditional_block(x[0, 0] < 100, loss, x, w, pred)


def rows(loss):
    return lambda x, w, pred: jax.vmap(loss, (0, None, None))(x, w, pred).sum()


def rows_with_own_preds(loss):
    return lambda x, w, pred: jax.vmap(loss, (0, None, 0))(x, w, (x[:, 0] > 0) ^ pred).sum()


@pytest.mark.parametrize(
    "wrap", [scanned, jax.checkpoint, second_order, nested, rows, rows_with_own_preds]
)
def test_composes(wrap):
    reference = jax.jit(differentiate(wrap(masked)))
    for residuals in ("recompute", "save"):
        assert_agree(differentiate(wrap(gated(residuals))), reference, X, W)


@both_modes
def test_rows_that_skip_give_no_nan(residuals):
    def root(x, scale):
        return conditional_block(x > 0, lambda x: jnp.sqrt(scale * x), x, residuals=residuals)

    x = jnp.array([4.0, -1.0, 0.0])
    total = lambda x, scale: jax.vmap(root, (0, None))(x, scale).sum()
    expected = jnp.array([0.25, 0, 0])
    assert_same(jax.jit(jax.grad(total, (0, 1)))(x, jnp.float32(1)), (expected, jnp.float32(1)))
    assert_same(jax.jit(jax.vmap(jax.grad(root), (0, None)))(x, 1.0), expected)


@both_modes
def test_the_batched_forward_pass_does_not_copy_the_weights(residuals):
    loss = gated(residuals, lambda x, w: layer(x, jnp.sin(w)))
    batched = jax.vmap(jax.vmap(loss, (0, None, None)), (0, None, 0))
    forward = lambda x, w, preds: jax.vjp(lambda x: batched(x, w, preds), x)
    text = jax.jit(forward).lower(normal(5, 3, 8), W, jnp.arange(5) > 2).compile().as_text()
    assert "5,3,8]" in text and not re.search(r"[35],8,8]", text)


@both_modes
@pytest.mark.parametrize("wrap", [identity, jax.jit])
def test_a_result_that_rows_share_counts_once(residuals, wrap):
    body = lambda x, w: (layer(x, w), (w**2).sum())

    def total(run):
        rows = jax.vmap(wrap(run), (0, None), (0, None))
        return jax.jit(differentiate(lambda x, w: sum(out.sum() for out in rows(x, w))))(X, W)

    assert_same(total(partial(conditional_block, True, body, residuals=residuals)), total(body))


@pytest.mark.parametrize("preds", [jnp.array(True), jnp.arange(4) > 1])
def test_second_derivatives_through_residuals_that_rows_share(preds):
    def penalty(loss):
        rows = jax.vmap(jax.grad(loss), (0, None, 0 if preds.ndim else None))
        return jax.jit(differentiate(lambda x, w: (rows(x, w, preds) ** 2).sum()))(X, W)

    reference = lambda x, w, pred: masked(x, jnp.sin(w), pred)
    assert_same(penalty(gated("save", lambda x, w: layer(x, jnp.sin(w)))), penalty(reference))


@both_modes
def test_a_draw_without_a_key_is_the_same_in_both_passes(residuals):
    body = lambda x: x * lax.rng_uniform(0.0, 1.0, ())
    loss = lambda x, pred: conditional_block(pred, body, x, residuals=residuals)
    value, gradient = jax.jit(jax.value_and_grad(loss))(1.0, True)
    assert value == gradient


def test_a_rule_that_clips_sees_the_whole_cotangent():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -1, 1),))

    def body(x, w):
        y = clipped(x @ w)
        return y + jax.new_ref(y)[...]

    reference = lambda x, w, pred: (jnp.where(pred, body(x, w), x) ** 2).sum()
    assert_agree(differentiate(gated("recompute", body)), differentiate(reference), X, W)


@both_modes
def test_a_backward_rule_may_write_to_a_ref(residuals):
    def stash(ref, ct):
        ref[...] = ct
        return None, ct

    watched = jax.custom_vjp(lambda ref, x: x)
    watched.defvjp(lambda ref, x: (x, ref), stash)

    @jax.jit
    def seen(x):
        ref = jax.new_ref(jnp.zeros_like(x))
        body = lambda x: jnp.sin(watched(ref, x)).sum()
        jax.grad(partial(conditional_block, True, body, residuals=residuals))(x)
        return ref[...]

    assert_same(seen(X), jnp.cos(X))


def test_a_collective_over_a_vmap_axis():
    body = lambda x, w: lax.psum(x @ w, "rows")
    total = lambda loss: lambda *a: jax.vmap(loss, (0, None, None), axis_name="rows")(*a).sum()
    reference = lambda x, w, pred: (jnp.where(pred, body(x, w), x) ** 2).sum()
    assert_agree(
        differentiate(total(gated("recompute", body))), differentiate(total(reference)), X, W
    )


@both_modes
@pytest.mark.parametrize("wrap", [identity, rows_with_own_preds])
def test_forward_mode(residuals, wrap):
    def derivatives(loss):
        slope = lambda x, w, pred: jax.jvp(lambda x, w: wrap(loss)(x, w, pred), (x, w), (x, w))
        return lambda *args: (slope(*args), jax.hessian(wrap(loss))(*args))

    assert_agree(derivatives(gated(residuals)), derivatives(masked), X, W)


def diverging(loss, mesh):
    def local(x, w, pred):
        return lax.psum(loss(x, w, (lax.axis_index("d") == 1) ^ pred), "d")

    return jax.shard_map(local, mesh=mesh, in_specs=(P("d"), P(), P()), out_specs=P())


def looped(x, w):
    return lax.scan(lambda x, _: (layer(x, w), None), x, length=1)[0]


def logged(x, w):
    jax.debug.callback(lambda: None)
    return layer(x, w)


@jax.custom_jvp
def product(x, w):
    return x @ w


product.defjvp(lambda args, dots: (product(*args), dots[0] @ args[1] + args[0] @ dots[1]))


@pytest.mark.parametrize(
    "body, wrap, residuals",
    [
        (looped, identity, "recompute"),
        (layer, identity, "save"),
        (logged, identity, "recompute"),
        (jnp.matmul, second_order, "recompute"),
        (lambda x, w: logged(product(x, w), w), identity, "recompute"),
        (lambda x, w: jnp.sin(product(x, w) / 8), second_order, "recompute"),
    ],
)
def test_a_pred_that_differs_between_devices(mesh, body, wrap, residuals):
    step = differentiate(wrap(diverging(gated(residuals, body), mesh)))
    # Checked first, because a collective in a branch would hang.
    for name in ("psum", "psum_invariant"):
        sums = equations(jax.jit(step), X, W, True, name=name)
        assert not any(scope.within("cond") for _, scope in sums)
    reference = lambda x, w, pred: (jnp.where(pred, body(x, w), x) ** 2).sum()
    assert_agree(step, differentiate(wrap(diverging(reference, mesh))), X, W)


def test_a_shared_ref_behind_a_pred_that_differs_is_refused(mesh):
    loss = lambda x, w, pred: gated("save", lambda x, ref: x @ ref[...])(x, jax.new_ref(w), pred)
    with pytest.raises(ValueError, match="a ref that they share"):
        jax.eval_shape(diverging(loss, mesh), X, W, True)


def test_a_collective_behind_a_pred_that_differs_is_refused(mesh):
    loss = diverging(gated("recompute", lambda x, w: lax.psum(x, "d")), mesh)
    with pytest.raises(ValueError, match="pred differs between the devices"):
        jax.eval_shape(loss, X, W, True)


@pytest.mark.parametrize("residuals", ["recompute", "save"])
def test_a_shared_result_gets_its_cotangent_whole(residuals):
    clip = jax.custom_vjp(lambda w: w)
    clip.defvjp(lambda w: (w, None), lambda _, g: (jnp.minimum(g, 1),))

    def loss(w, scale):
        row = lambda x: conditional_block(True, lambda x: (2 * x, clip(w)), x, residuals=residuals)
        return scale * jax.vmap(row, out_axes=(0, None))(jnp.ones(4096))[1]

    one, tiny = jnp.float16(1), jnp.float16(2**-14)
    assert jax.grad(loss)(one, 8 * one) == 1
    assert jax.grad(loss)(one, tiny) == tiny
