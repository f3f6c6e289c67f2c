"""Faults found by `generated`, each cut down to a small step."""

import jax
import jax.experimental
import jax.numpy as jnp
import pytest
from generated import rules
from generated.forced import TinyRegions
from helpers import assert_same, count, equations, messages, normal
from jax import P, lax

import jaxfuse
from jaxfuse.analysis.dimensions import axis_rules_of

X, W = normal(4, 3), normal(3, 3)
TILE = [jaxfuse.TileRows(2)]


def identity_with(rule):
    identity = jax.custom_vjp(lambda h: h)
    identity.defvjp(lambda h: (identity(h), h), lambda h, cotangent: (rule(h, cotangent),))
    return identity


def skipping(fun):
    return jaxfuse.fuse(fun, passes=[jaxfuse.SelectToCond("always")], strict=True)


def tiling(fun, *others):
    """Under a transformation, only a `shard_map` shows the pass that the rows lie on one device."""
    fused = jaxfuse.fuse(fun, passes=[*others, *TILE], strict=True)
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fused, mesh=mesh, in_specs=P(), out_specs=P())


def nested_count(step, *args, name):
    return count(jax.jit(step), *args, name=name)


def gated(identity):
    return lambda w, flag: jnp.where(flag, identity(X @ w), X)


def moves_with(rule, wrap=lambda fun: fun):
    return nested_count(skipping(gated(wrap(identity_with(rule)))), W, False, name="cond") == 1


def outer_gradient(step):
    return jax.jit(jax.grad(lambda *args: step(*args).sum()))


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.checkpoint], ids=["bare", "checkpoint"])
def test_a_discarded_custom_vjp_still_adds_to_an_outer_gradient(wrap):
    fun = gated(wrap(identity_with(lambda h, cotangent: cotangent + h)))
    assert_same(outer_gradient(skipping(fun))(W, False), outer_gradient(fun)(W, False))
    assert moves_with(lambda h, cotangent: cotangent * h, wrap)


def test_a_discarded_custom_vjp_keeps_its_effects():
    calls = []
    logged = identity_with(lambda h, ct: (jax.debug.callback(calls.append, ct), ct)[1])
    outer_gradient(skipping(gated(logged)))(W, False)
    jax.effects_barrier()
    assert len(calls) == 1
    assert moves_with(lambda h, cotangent: cotangent)


@pytest.mark.parametrize(
    ("rule", "moves"),
    [(lambda h, ct: ct * jnp.cos(h), True), (lambda h, ct: ct / (1 + jnp.abs(ct).max()), False)],
    ids=["linear", "clipping"],
)
def test_only_a_linear_custom_vjp_moves_under_another_transformation(rule, moves):
    assert moves_with(rule) == moves


QUANTIZED = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.float32)


def test_a_value_of_a_quantized_type_has_a_size_and_a_zero():
    pack = lambda x: lax.convert_element_type(x.astype(jnp.int8), QUANTIZED)
    unpack = lambda q: lax.convert_element_type(q, jnp.int8).astype(jnp.float32)
    fun = lambda x, flag: jnp.where(flag, unpack(pack(4 * x)) @ W, x)
    assert_same(jaxfuse.fuse(fun, strict=True)(X, True), jax.jit(fun)(X, True))
    assert count(skipping(fun), X, True, name="cond") == 1
    assert not jax.jit(lambda flag: unpack(jaxfuse.conditional_block(flag, pack, X)))(False).any()


def test_tiles_leave_a_custom_vjp_to_an_outer_gradient_of_a_vmap():
    clipped = identity_with(lambda _, cotangent: jnp.tanh(cotangent))
    loss = lambda w, x, identity=clipped: identity(jnp.tanh(x @ w)).sum()
    gradient = lambda step: outer_gradient(jax.vmap(step, (None, 0)))(W, normal(2, 6, 3))
    assert_same(gradient(tiling(loss)), gradient(loss))
    assert count(jaxfuse.fuse(loss, passes=TILE, strict=True), W, normal(6, 3), name="scan")
    assert nested_count(tiling(lambda w, x: loss(w, x, jnp.sin)), W, normal(6, 3), name="scan")


def test_a_stretch_that_keeps_no_rows_is_not_tiled():
    def loss(w, x, flag, key):
        h = jnp.where(flag, jnp.tanh(x @ w) * jax.random.bernoulli(key, 0.7, x.shape), 0)
        return (h * lax.rsqrt((h * h).mean(1, keepdims=True) + 1) * x).sum()

    args = jnp.eye(4), jnp.ones((4, 4)), True, jax.random.key(0, impl="rbg")
    fused = tiling(loss, jaxfuse.SelectToCond("always"))
    assert_same(outer_gradient(fused)(*args), outer_gradient(loss)(*args))
    assert nested_count(fused, *args, name="scan")


def test_a_branch_hands_on_a_value_that_entered_an_unchecked_shard_map_as_varying():
    def over(axis, fun, **options):
        specs = {"in_specs": (P(axis), P()), "out_specs": P(axis)}
        return jax.shard_map(fun, axis_names={axis}, **specs, **options)

    layer = lambda x: jnp.tanh(x @ W)
    select = lambda x, flag: jnp.where(flag, layer(x), x)
    block = lambda x, flag: jaxfuse.conditional_block(flag, layer, x, otherwise=lambda x: x)
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType.Auto,) * 2)):
        build = lambda fun: over("d", over("m", fun, check_vma=False))
        step = jax.jit(build(block))
        assert "cond[" in str(step.trace(X, True).jaxpr)
        assert_same(step(X, True), jax.jit(build(select))(X, True))


def test_no_tile_uses_a_key_again_while_keys_are_checked():
    def step(w, x, key, flag):
        noisy = lambda: (x + jax.random.normal(key, x.shape[1:])) @ w
        return jnp.tanh(lax.cond(flag, noisy, lambda: x @ w)).sum()

    with jax.debug_key_reuse(True):
        fused = jaxfuse.fuse(step, passes=TILE, strict=True)
        args = lambda: (normal(4, 16), normal(6, 4), jax.random.key(0), True)
        assert_same(fused(*args()), jax.jit(step)(*args()))
    assert count(fused, *args(), name="scan")


def test_a_block_that_hands_on_a_varying_input_where_nothing_is_checked():
    def gradient(block, x, flags):
        def loss(w):
            h = block(flags[0], lambda x: x @ w, x, otherwise=lambda x: x)
            return (h * (h - x)).sum()

        return jax.grad(loss)(W)[None]

    def mapped(block):
        unchecked = {"in_specs": P(), "out_specs": P(), "axis_names": {"m"}, "check_vma": False}
        inner = jax.shard_map(lambda *args: gradient(block, *args), **unchecked)
        return jax.jit(jax.shard_map(inner, in_specs=P("d"), out_specs=P("d"), axis_names={"d"}))

    where = lambda pred, body, x, otherwise: jnp.where(pred, body(x), otherwise(x))
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType.Auto,) * 2)):
        args = X, jnp.array([True, False])
        assert_same(mapped(jaxfuse.conditional_block)(*args), mapped(where)(*args))


def test_a_block_that_communicates_under_a_vmap_over_another_mesh_axis():
    mesh = jax.make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType.Auto,) * 2)
    swap = lambda x: lax.ppermute(x, "d", [(0, 1), (1, 0)])

    def rows(gate):
        mapped = jax.shard_map(gate, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))
        return jax.jit(jax.vmap(mapped, spmd_axis_name="m"))(jnp.array([True, False]), normal(2, 4))

    block = rows(lambda flag, x: jaxfuse.conditional_block(flag, swap, x))
    assert_same(block, rows(lambda flag, x: jnp.where(flag, swap(x), 0)))


def test_the_effect_of_a_rule_keeps_its_place_under_an_outer_gradient():
    seen = []
    note = lambda tag, value: jax.debug.callback(lambda _: seen.append(tag), value, ordered=True)
    noting = jax.custom_jvp(jnp.sin)
    noting.defjvp(lambda x, dx: (note("rule", *x), (jnp.sin(*x), jnp.cos(*x) * dx[0]))[1])

    def step(w, x, sine=noting):
        hidden = x @ w
        note("step", hidden)
        return sine(jnp.tanh(hidden @ normal(3, 32))).sum()

    assert nested_count(tiling(lambda w, x: step(w, x, jnp.sin)), W, X, name="scan")
    outer_gradient(tiling(step))(W, X)
    jax.effects_barrier()
    assert seen == ["step", "rule"]


def test_a_row_that_skips_a_block_gives_a_quantized_operand_no_gradient():
    body = lambda packed: rules.decayed(rules.unpack(packed))
    row = lambda flag, x: jaxfuse.conditional_block(flag, body, rules.pack(x))
    flags = jnp.array([True, False, True, False])
    gradient = jax.jit(jax.grad(lambda x: jax.vmap(row)(flags, x).sum()))(X)
    assert gradient[flags].all() and not gradient[~flags].any()


def test_a_diagonal_is_picked_a_tile_at_a_time():
    """`jnp.diag` gives its `gather` NumPy's integers for axes."""

    def step(x):
        return jnp.diag(jax.nn.log_softmax(x @ x.T, 0))

    rows, x = jax.vmap(step), normal(2, 15, 3)
    gathers = [eqn for eqn, _ in equations(jax.jit(rows), x, name="gather")]
    axes = {type(rule.operands[0]) for eqn in gathers for rule in axis_rules_of(eqn, True)}
    assert int in axes and axes <= {int, type(None)}
    fused = jaxfuse.fuse(rows, passes=[TinyRegions((0,), 100)], strict=True)
    assert "tiles" in messages(fused, x, kind="applied")
    assert_same(fused(x), jax.jit(rows)(x))
