"""Work that communicates is skipped only where all who take part provably skip it.

A collective in the wrong branch would hang, so each program is read before it runs.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, count, equations, matches_jit, messages, normal
from jax import P, lax
from jax.sharding import AxisType

import jaxfuse
from jaxfuse import conditional_block

SKIP = [jaxfuse.SelectToCond("always")]
RING = [(i, (i + 1) % 4) for i in range(4)]
X, W = normal(16, 4), normal(16, 4, seed=1)
COLLECTIVES = {
    "ppermute": lambda h: lax.ppermute(h, "d", RING),
    "pshuffle": lambda h: lax.pshuffle(h, "d", [1, 2, 3, 0]),
    "all_to_all": lambda h: lax.all_to_all(h, "d", 0, 0, tiled=True),
    "all_gather": lambda h: lax.all_gather(h, "d").sum(0),
    "psum_scatter": lambda h: jnp.tile(lax.psum_scatter(h, "d", tiled=True), (4, 1)),
    "looped": lambda h: lax.scan(lambda h, _: (lax.ppermute(h, "d", RING), None), h, length=2)[0],
}
COMMUNICATES = re.compile(r"= \w*(ppermute|psum|pmax|pmin|pbroadcast|all_\w+|reduce_scatter)")


def layer(x, w):
    return jnp.tanh(x @ w)


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def on_devices(fun, mesh, **options):
    return jax.shard_map(fun, mesh=mesh, in_specs=P("d"), out_specs=P("d"), **options)


def skippable_collectives(fun, *args):
    conds = equations(jax.jit(fun), *args, name="cond")
    return [eqn for eqn, _ in conds if COMMUNICATES.search(str(eqn))]


def skipping(fun):
    return jaxfuse.fuse(fun, passes=SKIP, strict=True)


def where_block(pred, body, *operands):
    return jnp.where(pred, body(*operands), 0)


def with_gradient(fun):
    return jax.value_and_grad(lambda *args: jnp.sin(fun(*args)).sum(), (0, 1))


def is_not_first():
    return lax.axis_index("d") > 0


def is_agreed():
    """A predicate that the devices share, and whose value the pass can't know."""
    return lax.pmax(lax.axis_index("d"), "d") > 0


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_device_that_discards_what_it_receives_still_sends(mesh, name, check_vma):
    def build(flag):
        stage = lambda x, w: jnp.where(flag(), COLLECTIVES[name](layer(x, w)), x)
        return on_devices(stage, mesh, check_vma=check_vma)

    assert not skippable_collectives(skipping(build(is_not_first)), X, W)
    fused = matches_jit(build(is_not_first), X, W, passes=SKIP)
    assert "holds a collective" in messages(fused, X, W, kind="declined")
    assert skippable_collectives(skipping(build(is_agreed)), X, W)


def test_a_permutation_over_another_axis_waits_for_the_whole_mesh():
    def stage(block, flag, x, w):
        return block(flag(), lambda: lax.ppermute(layer(x, w), "m", [(0, 1), (1, 0)]))

    def build(block, flag=is_not_first):
        specs = {"in_specs": P(("d", "m")), "out_specs": P(("d", "m"))}
        return jax.shard_map(partial(stage, block, flag), mesh=mesh_of(d=2, m=2), **specs)

    assert not skippable_collectives(skipping(build(where_block)), X, W)
    assert skippable_collectives(skipping(build(where_block, is_agreed)), X, W)
    steps = (jax.jit(with_gradient(build(each))) for each in (conditional_block, where_block))
    assert_same(*(step(X, W) for step in steps))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_predicate_that_the_devices_agreed_on_skips_a_collective(mesh, check_vma):
    def stage(x, w):
        agreed = lax.pmax(x.sum(), "d") > 0
        return jnp.where(agreed, COLLECTIVES["ppermute"](layer(x, w)), x)

    fused = matches_jit(on_devices(stage, mesh, check_vma=check_vma), X, W, passes=SKIP)
    assert skippable_collectives(fused, X, W)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("differs", [True, False])
def test_work_over_axes_that_are_not_manual(kind, differs):
    def stage(x, w):
        flag = is_not_first() if differs else is_agreed()
        return jnp.where(flag, jnp.tanh(x * w.sum(1, keepdims=True)), x)

    with jax.set_mesh(mesh := mesh_of(kind, d=2, m=2)):
        fun, args = on_devices(stage, mesh, axis_names={"d"}), jax.device_put((X, W), P("d", "m"))
        assert count(skipping(fun), *args, name="cond") == (not differs)
        fused = matches_jit(fun, *args, passes=SKIP)
        assert ("not manual" in messages(fused, *args, kind="declined")) == differs


def over(axis, fun, **options):
    return jax.shard_map(fun, in_specs=P(axis), out_specs=P(axis), axis_names={axis}, **options)


@pytest.mark.parametrize("outer, inner", [(True, False), (False, True), (False, False)])
@pytest.mark.parametrize("place", ["outside", "inside"])
def test_one_unchecked_shard_map_voids_the_types_of_all(outer, inner, place):
    def build(block, wrap=lambda fun: fun, agree=lambda value: value):
        def stage(x, w):
            return block(agree(x[0, 0]) > 0, lambda: x * lax.psum(layer(x, w), "d"))

        return over("d", over("m", wrap(stage), check_vma=inner), check_vma=outer)

    def rewritten(**options):
        if place == "outside":
            return skipping(build(where_block, **options))
        return build(where_block, skipping, **options)

    with jax.set_mesh(mesh_of(d=2, m=2)):
        fused, twin = rewritten(), rewritten(agree=lambda x: lax.pmax(lax.pmax(x, "m"), "d"))
        assert not skippable_collectives(fused, X, W) and skippable_collectives(twin, X, W)
        expected = jax.jit(build(where_block))(X, W)
        assert_same(jax.jit(fused)(X, W), expected)
        assert_same(jax.jit(build(conditional_block))(X, W), expected)


def test_a_predicate_that_an_unchecked_shard_map_returns_unreduced(mesh):
    def fun(own, x, w):
        flag = jax.shard_map(own, mesh=mesh, in_specs=P("d"), out_specs=P(), check_vma=False)(x)
        return jnp.where(flag, layer(x, w[:4]), x)

    conds = lambda own: count(skipping(partial(fun, own)), X, W, name="cond")
    assert conds(lambda x: x[0, 0] > 0) == 0
    assert conds(lambda x: lax.pmax(x[0, 0], "d") > 0) == 1


def test_a_collective_in_a_custom_rule_counts(mesh):
    passed_back, local = jax.custom_vjp(lambda h: h), jax.custom_vjp(lambda h: h)
    local.defvjp(lambda h: (h, None), lambda _, ct: (-ct,))
    passed_back.defvjp(lambda h: (h, None), lambda _, ct: (lax.ppermute(ct, "d", RING),))

    def build(block, identity=passed_back):
        stage = lambda x, w: block(is_not_first(), lambda: identity(layer(x, w)))
        return on_devices(stage, mesh)

    expected = jax.jit(with_gradient(build(where_block)))(X, W)
    fused = with_gradient(skipping(build(where_block)))
    assert not skippable_collectives(fused, X, W)
    assert count(jax.jit(skipping(build(where_block, local))), X, W, name="cond")
    assert_same(jax.jit(fused)(X, W), expected)
    assert_same(jax.jit(with_gradient(build(conditional_block)))(X, W), expected)


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize("name", ["ppermute", "all_gather", "looped"])
def test_a_row_that_discards_what_it_receives_gets_the_gradient_of_what_it_sent(name, by_row):
    def gradient(block, wrap=lambda fun: fun, send=COLLECTIVES[name], by_row=by_row):
        row = lambda x, w, flag: block(flag, lambda: send(layer(x, w)))
        rows = jax.vmap(wrap(row), (0, None, 0 if by_row else None), axis_name="d")
        return jax.jit(with_gradient(rows))

    args = X.reshape(4, 4, 4), W[:4]
    plain = gradient(where_block)
    others = gradient(where_block, skipping), gradient(conditional_block)
    for flags in [jnp.arange(4) > 0] if by_row else [True, False]:
        for step in others:
            assert_same(step(*args, flags), plain(*args, flags))
    assert count(gradient(where_block, skipping, jnp.sin, by_row=False), *args, True, name="cond")


@pytest.mark.parametrize("name", ["ppermute", "all_to_all", "looped"])
def test_a_block_refuses_a_collective_if_its_predicate_is_typed_to_differ(mesh, name):
    stage = lambda x: conditional_block(is_not_first(), COLLECTIVES[name], x)
    with pytest.raises(ValueError, match=name.replace("looped", "ppermute")):
        jax.eval_shape(on_devices(stage, mesh), X)


@pytest.mark.parametrize("taken", [0, 2, 4])
def test_an_unchecked_block_runs_for_all_and_has_effects_for_those_who_take_it(mesh, taken):
    calls = []

    def build(block, log):
        def body(x, w):
            log(lax.axis_index("d"))
            return lax.ppermute(layer(x, w), "d", RING)

        stage = lambda x, w: block(lax.axis_index("d") < taken, body, x, w)
        return jax.jit(with_gradient(on_devices(stage, mesh, check_vma=False)))

    actual = build(conditional_block, partial(jax.debug.callback, calls.append))(X, W)
    assert_same(actual, build(where_block, lambda _: None)(X, W))
    jax.effects_barrier()
    assert sorted(map(int, calls)) == list(range(taken))


def test_a_block_over_automatic_axes_gives_those_who_skip_it_no_nan():
    def stage(x, w):
        x = jnp.where(is_not_first(), x * x, -1)
        return conditional_block(is_not_first(), lambda: jnp.sqrt(jnp.roll(x, 1, 1)) @ w)

    mesh = mesh_of(d=2, m=2)
    fun = jax.shard_map(
        stage, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"), axis_names={"d"}
    )
    x = jax.device_put(X, jax.NamedSharding(mesh, P("d", "m")))
    plain = lambda x, w: jnp.pad(jnp.abs(jnp.roll(x[8:], 1, 1)) @ w, ((8, 0), (0, 0)))
    assert_same(jax.jit(with_gradient(fun))(x, W[:4]), with_gradient(plain)(X, W[:4]))


def test_a_select_on_each_rows_flag_may_read_shared_integers(mesh):
    step = lambda x, w, order, flag: jnp.where(flag, layer(x[order], w), x)

    def gradient(step):
        specs = {"in_specs": (P("d"), P("d"), P(), P("d")), "out_specs": P("d")}
        rows = jax.shard_map(jax.vmap(step, (0, None, None, 0)), mesh=mesh, **specs)
        return jax.jit(with_gradient(rows))(
            normal(8, 4, 4), W, np.arange(4)[::-1], np.arange(8) % 3 > 0
        )

    assert_same(gradient(skipping(step)), gradient(step))
    assert count(jax.jit(skipping(step)), W[:4], W[:4], np.arange(4), True, name="cond")


@pytest.mark.parametrize("residuals", ["recompute", "save"])
@pytest.mark.parametrize("logs", [False, True])
def test_a_block_with_a_flag_for_each_row_on_each_device(mesh, residuals, logs):
    def gradient(block):
        def body(x, w):
            if logs:
                jax.debug.callback(lambda: None)
            return layer(x, jnp.tanh(w))[np.arange(4)[::-1]]

        rows = jax.vmap(lambda x, w, flag: block(flag, body, x, w), (0, None, 0))
        fun = jax.shard_map(rows, mesh=mesh, in_specs=(P("d"), P(), P("d")), out_specs=P("d"))
        return jax.jit(with_gradient(fun))(X[:8], W[:4], np.arange(8) % 3 > 0)

    assert_same(gradient(partial(conditional_block, residuals=residuals)), gradient(where_block))


@pytest.mark.parametrize("by_row", [False, True])
def test_a_block_under_a_vmap_over_a_mesh_axis(by_row):
    def gradient(block):
        def stage(x, w):
            return block(x[0, 0] > 0 if by_row else is_not_first(), layer, x, w)

        specs = {"in_specs": (P("d"), P()), "out_specs": P("d")}
        rows = jax.vmap(
            jax.shard_map(stage, mesh=mesh_of(d=2, m=2), **specs), (0, None), spmd_axis_name="m"
        )
        return jax.jit(with_gradient(rows))(X.reshape(4, 4, 4), W[:4])

    assert_same(gradient(conditional_block), gradient(where_block))


def test_a_loop_that_communicates_is_not_tiled(mesh):
    def stage(x, w):
        step = lambda h, _: (layer(h, lax.ppermute(w, "d", RING)), None)
        return jnp.sin(layer(lax.scan(step, layer(x, w), length=2)[0], jnp.tile(w, 8))).sum(1)

    tile = [jaxfuse.TileRows(2)]
    fused = matches_jit(on_devices(stage, mesh), normal(64, 4), W, passes=tile)
    assert [scope.trips for _, scope in equations(fused, normal(64, 4), W, name="ppermute")] == [2]
    assert "tiles" in messages(fused, normal(64, 4), W, kind="applied")


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, w, g: (g * w - lax.pmean(g, "d"), lax.psum((g * x).sum(0, keepdims=True), "d")),
        lambda x, w, g: (g * w, lax.psum((g * x).sum(0, keepdims=True), "d") + 0.1 * w),
    ],
    ids=["a mean of its own", "a term after the sum"],
)
def test_a_backward_rule_that_goes_on_after_a_sum_gets_the_whole_sum(mesh, rule):
    scaled = jax.custom_vjp(jnp.multiply)
    scaled.defvjp(lambda x, w: (x * w, (x, w)), lambda saved, g: rule(*saved, g))

    def gradient(block):
        stage = lambda x, w: block(is_not_first(), scaled, x, w)
        fun = jax.shard_map(stage, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
        return jax.jit(with_gradient(fun))(X, W[:1])

    assert_same(gradient(conditional_block), gradient(where_block))


@pytest.mark.parametrize("nested", [False, True])
def test_a_rule_that_clips_a_shared_weight_sees_the_sum_over_the_devices(mesh, nested):
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))

    def gradient(block):
        inner = lambda x, w: block(is_not_first(), lambda: layer(x, clipped(w)))
        stage = (lambda x, w: block(x[0, 0] < 9, inner, x, w)) if nested else inner
        fun = jax.shard_map(stage, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
        return jax.jit(with_gradient(fun))(X, W[:4])

    assert_same(gradient(conditional_block), gradient(where_block))


def test_no_loop_is_made_where_a_vmap_may_take_a_mesh_axis():
    def build(wrap, mesh):
        stage = wrap(lambda x, w: jnp.sin(layer(x, jnp.tile(w, 8))).sum(1))
        return jax.shard_map(stage, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))

    def gradient(wrap):
        rows = jax.vmap(build(wrap, mesh_of(d=2, m=2)), (0, None), spmd_axis_name="m")
        return jax.jit(with_gradient(rows))(normal(2, 32, 4), W[:4])

    tiling = partial(jaxfuse.fuse, passes=[jaxfuse.TileRows(2)], strict=True)
    assert_same(gradient(tiling), gradient(jax.jit))
    assert count(jax.jit(build(tiling, mesh_of(d=2))), normal(32, 4), W[:4], name="scan")
