import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, count, equations, findings, messages, normal
from jax import P, lax

import jaxfuse
from benchmarks import workloads
from jaxfuse import SelectToCond, conditional_block

X, W = normal(64, 128), normal(128, 128) / 12
SMALL = X[:4, :8], W[:8, :8]


def layer(x, w):
    return x + jnp.tanh(x @ w) @ w


def dropped(x, w, flag):
    return jnp.where(flag, layer(x, w), x)


def fused(fun, policy="profitable", **options):
    return jaxfuse.fuse(fun, passes=[SelectToCond(policy)], strict=True, **options)


def check(fun, *args, policy="profitable", flags=(True, False)):
    """Compares with jit for each value of the last argument. Returns the function and arguments."""
    step, reference = fused(fun, policy), jax.jit(fun)
    for flag in flags:
        assert_same(step(*args, flag), reference(*args, flag))
    return step, *args, flags[0]


def unconditional(*call, name="dot_general"):
    return sum(not scope.within("cond") for _, scope in equations(*call, name=name))


def gradient(fun):
    return jax.value_and_grad(lambda *args: (fun(*args) ** 2).mean(), (0, 1))


def test_the_policy_is_checked():
    with pytest.raises(ValueError, match="policy must be"):
        SelectToCond("never")


@pytest.mark.parametrize(
    "fun",
    [
        dropped,
        lambda x, w, flag: jnp.where(flag, x, layer(x, w)),
        lambda x, w, flag: lax.select(~flag, layer(x, w), x),
        lambda x, w, flag: jnp.where(flag.reshape(1, 1), layer(x, w), 0),
        lambda x, w, flag: jnp.where(flag, layer(x, w), layer(-x, w.T)),
        lambda x, w, flag: x + flag * layer(x, w),
        lambda x, w, flag: x + layer(x, w) * ((1 - flag) / 0.8),
        lambda x, w, flag: jnp.where(flag, layer(jnp.where(flag, x, 0), w), x),
    ],
)
def test_discarded_work_moves_forward_and_backward(fun):
    call = check(gradient(fun), X, W)
    assert unconditional(*call) == 0 and count(*call, name="cond") <= 2
    assert findings(*call, kind="applied")[0].line[0] == __file__


def test_leaves_share_one_cond_though_each_computes_the_predicate():
    def fun(x, ws, step):
        return [jnp.sin(jnp.where(step % 4 == 0, layer(x, w), x)) for w in ws]

    call = check(fun, X, [W, W.T, 2 * W], flags=(4, 5))
    assert count(*call, name="cond") == 1 and unconditional(*call) == 0


def test_work_with_another_use_stays():
    def fun(x, w, flag):
        hidden = x @ w
        return jnp.where(flag, hidden @ w, x), hidden.sum()

    call = check(fun, X, W)
    assert unconditional(*call) == 1 and count(*call, name="dot_general") == 2


def test_work_that_the_predicate_needs_stays():
    def fun(x, w, limit):
        hidden = x @ w
        return jnp.where(hidden.max() < limit, hidden @ w, x)

    assert unconditional(*check(fun, X, W, flags=(0.0, 1e9))) == 1


def test_a_factor_that_is_not_a_bool_discards_nothing():
    step, *args = check(lambda x, w, k: k * layer(x, w), X, W, flags=(0, 2))
    assert count(step, *args, name="cond") == 0 and count(step, X, W, True, name="cond") == 1


def test_a_predicate_for_each_row_is_left_without_a_word():
    call = check(dropped, X, W, flags=(X[:, :1] > 0,))
    assert count(*call, name="cond") == 0 and not findings(*call, kind="declined")
    assert count(call[0], X, W, True, name="cond") == 1


def stack(x, ws, flags):
    for w, flag in zip(ws, flags):
        x = dropped(x, w, flag)
    return x


FLAGS = jnp.array([True, False, True]), jnp.array([False, True, False])


def test_dropped_layers_recompute_their_residuals_and_skip_their_updates():
    def step(ws, x, flags):
        grads = jax.grad(lambda ws: (stack(x, ws, flags) ** 2).mean())(ws)
        return [w - 0.1 * grad for w, grad in zip(ws, grads)]

    call = check(step, [W, W.T, 2 * W], X, flags=FLAGS)
    conds = [eqn for eqn, _ in equations(*call, name="cond")]
    assert [len(eqn.outvars) for eqn in conds] == [1, 1, 1, 2, 2, 1]
    assert not any(eqn.params["branches"][0].eqns for eqn in conds)
    assert unconditional(*call) == unconditional(*call, name="sub") == 0


def test_tied_weights_and_one_flag_for_all_layers():
    tied = check(gradient(lambda x, w, flags: stack(x, [w] * 2, flags)), X, W, flags=FLAGS)
    shared = check(gradient(lambda x, w, flag: stack(x, [w, w.T], [flag] * 2)), X, W)
    assert unconditional(*tied) == unconditional(*shared) == 0


def test_zeros_are_followed_through_remat_and_scan():
    def fun(x, w, flag):
        looped = lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0]
        return jnp.where(flag, jax.checkpoint(layer)(looped, w), x)

    assert unconditional(*check(gradient(fun), X, W)) == 0


def test_nested_predicates_give_nested_conds():
    def fun(x, w, flags):
        return jnp.where(flags[0], dropped(layer(x, w), w, flags[1]), x)

    flags = tuple(jnp.array([a, b]) for a in (True, False) for b in (True, False))
    call = check(gradient(fun), X, W, flags=flags)
    assert unconditional(*call) == 0
    assert max(len(scope.parents) for _, scope in equations(*call, name="dot_general")) == 2


def test_inside_loops_and_conditionals():
    def fun(x, w, flags):
        x = lax.scan(lambda x, flag: (dropped(x, w, flag), None), x, flags)[0]
        x = lax.fori_loop(0, flags.sum(), lambda i, x: dropped(x, w, flags[i]), x)
        return lax.cond(x[0, 0] < 1e9, lambda: dropped(x, w, flags[0]), lambda: x)

    dots = equations(*check(fun, X, W, flags=FLAGS), name="dot_general")
    nests = {tuple(eqn.primitive.name for eqn in scope.parents) for _, scope in dots}
    assert nests == {("scan", "cond"), ("while", "cond"), ("cond", "cond")}


def test_a_scanned_backward_pass_is_skipped():
    fun = lambda x, w, flags: lax.scan(lambda x, flag: (dropped(x, w, flag), None), x, flags)[0]
    call = check(gradient(fun), X, W, flags=FLAGS)
    assert unconditional(*call) == 1  # Its result is a residual, which leaves the forward loop.


def test_conds_that_would_need_each_other_are_not_both_made():
    def fun(x, w, flags):
        p, q = flags[0], flags[1]
        a, b = dropped(x, w, p), dropped(-x, w, q)
        return dropped(b, w, p), dropped(a, w, q)

    call = check(fun, X, W, flags=FLAGS)
    assert count(*call, name="cond") == 1 and "each need" in messages(*call, kind="declined")


def test_outer_jvp_and_vmap():
    def tangents(fun):
        jvp = lambda x, w, flag: jax.jvp(lambda *args: fun(*args, flag), (x, w), (x, w))
        return jax.jit(jax.vmap(jvp, (None, None, 0)))(X, W, FLAGS[0])

    assert_same(tangents(fused(dropped)), tangents(dropped))
    assert count(jax.jit(fused(dropped)), X, W, True, name="cond") == 1


def test_custom_derivatives_survive():
    by_vjp, by_jvp = jax.custom_vjp(jnp.sin), jax.custom_jvp(jnp.cos)
    by_vjp.defvjp(lambda x: (jnp.sin(x), None), lambda _, ct: (3 * ct,))
    by_jvp.defjvp(lambda args, tangents: (jnp.cos(*args), 5 * tangents[0]))
    fun = lambda x, w, flag: jnp.where(flag, by_jvp(by_vjp(x @ w) @ w), x)
    step = fused(fun)
    for name in ("custom_vjp_call", "custom_jvp_call"):
        assert [scope.within("cond") for _, scope in equations(step, X, W, True, name=name)] == [1]
    actual, expected = jax.jit(gradient(step)), jax.jit(gradient(fun))
    for flag in (True, False):
        assert_same(actual(X, W, flag), expected(X, W, flag))


@pytest.mark.skipif("jax_custom_vjp3" not in jax.config.values, reason="needs hijax custom VJPs")
def test_a_hijax_rule_may_make_something_of_a_zero_cotangent():
    before = jax.config.values["jax_custom_vjp3"]
    jax.config.update("jax_custom_vjp3", True)
    try:
        pushed = jax.custom_vjp(lambda x: x)
        pushed.defvjp(lambda x: (x, None), lambda _, ct: (ct + 1,))
        fun = lambda x, w, flag: jnp.where(flag, pushed(x @ w), x)
        actual, expected = (jax.jit(gradient(f))(X, W, False) for f in (fused(fun), fun))
        assert count(jax.jit(fused(dropped)), X, W, False, name="cond") == 1
    finally:
        jax.config.update("jax_custom_vjp3", before)
    assert_same(actual, expected)


def test_random_draws_and_weak_types_are_kept():
    def fun(x, w, key, flag):
        noisy = layer(x, w) * jax.random.bernoulli(key, 0.5, x.shape[1:])
        return jnp.where(flag, noisy, x), jnp.where(flag, 1.0, 2.0)

    loss = lambda *args: (fun(*args)[0] ** 2).mean()
    both = lambda *args: (fun(*args), jax.grad(loss)(*args))
    assert count(*check(both, X, W, jax.random.key(0, impl="rbg")), name="cond") > 0


def write_row(state, row, index):
    return state.at[index].set(row)


@pytest.mark.parametrize(
    "fun",
    [
        lambda s, row, i, rare: jnp.where(rare, write_row(s, row, i), s),
        lambda s, row, i, usual: jnp.where(usual, s, write_row(s, row, i)),
        lambda s, row, i, rare: conditional_block(
            rare, write_row, s, row, i, otherwise=lambda s, *_: s
        ),
        lambda s, row, i, usual: conditional_block(
            usual, lambda s, *_: s, s, row, i, otherwise=write_row
        ),
    ],
)
def test_a_large_state_is_not_copied_to_write_one_row(fun):
    state = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    compiled = fused(fun, donate=True).lower(state, np.ones(4096, "f4"), 3, True).compile()
    assert " conditional(" in compiled.as_text()
    assert not re.search(r"\[4096,4096\]\S* copy\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
    check(fun, X, X[0], 3, policy="always")


def test_multisteps_with_bool_and_integer_state_and_bfloat16():
    def update(grads, state, params=None):
        flip, calls, seen = state
        whitened = jax.tree.map(lambda g: jnp.where(flip, g, -g) @ g.T @ g / 64, grads)
        return whitened, (~flip, calls + 1, jax.tree.map(lambda s, g: s ^ (g > 0), seen, grads))

    def init(params):
        return jnp.array(True), jnp.int8(0), jax.tree.map(lambda p: p > 0, params)

    tx = optax.MultiSteps(optax.GradientTransformation(init, update), 3)

    def step(state, grads):
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    params = {"a": W.astype(jnp.bfloat16), "b": X.astype(jnp.bfloat16)}
    actual = expected = params, tx.init(params)
    rewritten, reference = fused(step), jax.jit(step)
    assert "into one cond" in messages(rewritten, actual, params, kind="applied")
    assert count(rewritten, actual, params, name="cond") == 1
    assert unconditional(rewritten, actual, params) == 0
    for _ in range(4):
        actual, expected = rewritten(actual, params), reference(expected, params)
        assert_same(actual, expected)


def test_an_optimizer_in_a_cond_holds_little_more_memory():
    tx = optax.MultiSteps(optax.contrib.muon(1e-3), 8)
    model = workloads.language_model(256, 2, 2, 32, abstract=True)
    step, *args = workloads.training(*model, tx=tx)
    report = (step := fused(step, donate=True)).explain(*args).to_dict()
    assert "into one cond" in messages(step, *args, kind="applied")
    assert count(step, *args, name="cond") == 1
    assert report["fuse"]["peak_bytes"] <= 1.15 * report["jit"]["peak_bytes"]


def test_multisteps_that_may_skip_a_call():
    skip = optax.skip_not_finite
    tx = optax.MultiSteps(optax.stateless(lambda g, _: g @ g), 2, should_skip_update_fn=skip)
    step = lambda grads, count: tx.update(grads, tx.init(W)._replace(mini_step=count), W)
    call = check(step, W, flags=(jnp.int32(0), jnp.int32(1)))
    for _, scope in equations(*call, name="dot_general"):
        assert [eqn.primitive.name for eqn in scope.parents[:2]] == ["cond", "cond"]


@pytest.mark.parametrize(
    "fun, args, reason",
    [
        (dropped, SMALL, "too cheap"),
        (lambda x, w, flag: jnp.where(flag, jnp.exp(x) + 1, x), (X, W), "only elementwise"),
    ],
)
def test_what_does_not_pay_is_declined_unless_forced(fun, args, reason):
    [finding] = findings(fused(fun), *args, True, kind="declined")
    assert reason in finding.message and finding.line[0] == __file__
    assert count(fused(fun), *args, True, name="cond") == 0
    assert count(*check(fun, *args, policy="always"), name="cond") == 1


@pytest.mark.parametrize(
    "draw, moves",
    [
        (lambda key: jax.random.bernoulli(key, 0.95), False),
        (lambda key: jax.random.uniform(key, (3,))[1] > 0.05, False),
        (lambda key: jax.random.bernoulli(key, 0.5), True),
        (lambda key: jax.random.uniform(key, maxval=4) < 0.95, True),
    ],
)
def test_a_layer_that_is_rarely_dropped_is_not_recomputed(draw, moves):
    call = fused(gradient(lambda x, w, key: dropped(x, w, draw(key)))), X, W, jax.random.key(0)
    assert count(*call, name="cond") == 2 * moves
    assert ("too often" in messages(*call, kind="declined")) != moves


def test_a_cond_must_be_dearer_on_a_gpu():
    jaxpr = jax.make_jaxpr(dropped)(X, W, True)
    assert SelectToCond().run(jaxpr, jaxfuse.Context("cpu")) is not jaxpr
    assert SelectToCond().run(jaxpr, jaxfuse.Context("gpu")) is jaxpr


def test_a_cond_that_would_hold_every_leaf_at_once_is_declined():
    """A GPU's scheduler takes the leaves one by one, unless a `cond` returns them together."""

    def fun(xs, w, flag):
        return sum(jnp.where(flag, x @ w, 0).max(1).sum() for x in xs)

    shaped = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    jaxpr = jax.make_jaxpr(fun)([shaped(4096, 1024)] * 8, shaped(1024, 32768), True)
    assert SelectToCond().run(jaxpr, context := jaxfuse.Context("gpu")) is jaxpr
    assert "peak memory by more than 15%" in context.findings[0].message
    assert SelectToCond("always").run(jaxpr, context) is not jaxpr


def test_the_other_predicates_move_if_one_would_take_too_much_memory():
    def fun(xs, w, flags):
        leaves = sum(jnp.where(flags[0], x @ w, 0).max(1).sum() for x in xs)
        return leaves, jnp.where(flags[1], xs[0] @ xs[1].T @ xs[2], 0)

    shaped = lambda *shape, dtype=jnp.float32: jax.ShapeDtypeStruct(shape, dtype)
    args = [shaped(4096, 1024)] * 8, shaped(1024, 32768), shaped(2, dtype=bool)
    moved = SelectToCond().run(jax.make_jaxpr(fun)(*args), context := jaxfuse.Context("gpu"))
    [cond] = [eqn for eqn in moved.eqns if eqn.primitive.name == "cond"]
    assert [var.aval.shape for var in cond.outvars] == [(4096, 1024)]
    lines = {each.kind: each.line[1] - fun.__code__.co_firstlineno for each in context.findings}
    assert lines == {"declined": 1, "applied": 2}


def test_scalar_selects_are_not_reported():
    step = fused(lambda x, count: jnp.where(count < 10, x / 10, jnp.cos(x)))
    assert not findings(step, 1.0, 3, kind="declined") and count(step, 1.0, 3, name="cond") == 0
    assert findings(step, X, 3, kind="declined")


def test_effects_run_whatever_the_predicate():
    seen = []

    def fun(x, w, flag):
        hidden = x @ w
        jax.debug.callback(seen.append, hidden.sum())
        return jnp.where(flag, hidden @ w, x)

    step = fused(fun, "always")
    step(X, W, False)
    jax.effects_barrier()
    assert len(seen) == 1 and unconditional(step, X, W, False) == 1
    assert "has effects" in messages(step, X, W, False, kind="declined")


def test_a_pure_callback_keeps_its_count():
    gated = lambda sine: fused(lambda x, flag: jnp.where(flag, sine(x), x), "always")
    step = gated(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x))
    assert "has effects" in messages(step, X, False, kind="declined")
    assert count(step, X, False, name="cond") == 0
    assert count(gated(jnp.sin), X, False, name="cond") == 1


def sharded(body, mesh, diverge, check_vma=True):
    def local(x, w, flag):
        flag = flag ^ (lax.axis_index("d") == 1) if diverge else flag
        return jnp.where(flag, body(x, w), x)

    specs = {"in_specs": (P("d"), P(), P()), "out_specs": P("d")}
    return jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs)


def moved_collectives(fun, *args):
    sums = (equations(jax.jit(fun), *args, name=name) for name in ("psum", "psum_invariant"))
    return sum(scope.within("cond") for found in sums for _, scope in found)


@pytest.mark.parametrize(
    "diverge, check_vma, moves", [(False, True, 1), (True, True, 0), (False, False, 0)]
)
def test_a_collective_moves_only_if_the_predicate_is_provably_shared(
    mesh, diverge, check_vma, moves
):
    fun = sharded(lambda x, w: layer(x + lax.psum(x @ w, "d"), w), mesh, diverge, check_vma)
    assert moved_collectives(fused(fun, "always"), *SMALL, True) == moves
    call = check(fun, *SMALL, policy="always")
    assert ("holds a collective" in messages(*call, kind="declined")) != moves


@pytest.mark.parametrize("looped", [False, True])
def test_no_gradient_is_summed_behind_a_predicate_that_differs(mesh, looped):
    loop = lambda x, w: lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0]
    fun, twin = (sharded(loop if looped else layer, mesh, diverge) for diverge in (True, False))
    assert count(jax.jit(fused(twin, "always")), *SMALL, True, name="cond") == 1
    inside, outside = fused(gradient(fun), "always"), gradient(fused(fun, "always"))
    assert looped or count(inside, *SMALL, True, name="cond") > 0
    expected = jax.jit(gradient(fun))(*SMALL, True)
    for step in (inside, outside):
        assert moved_collectives(step, *SMALL, True) == 0
        assert_same(jax.jit(step)(*SMALL, True), expected)
