"""Small steps that each come out wrong if one rule of a pass is dropped."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, count, matches_jit, messages, normal
from jax import P, lax
from jax.sharding import AxisType, NamedSharding, auto_axes, reshard

import jaxfuse
from jaxfuse.transforms.residuals import can_repeat

X, W = normal(6, 3), normal(3, 3)
SKIP = [jaxfuse.SelectToCond("always")]
COND, IN_LOOP = "into one cond", "stacked updates run inside"


def assert_reports(fused, *args, applied=None, declined=None):
    """The report has these words. Without `applied`, nothing may have been rewritten."""
    done = messages(fused, *args, kind="applied")
    assert applied in done if applied else declined and not done
    assert not declined or declined in messages(fused, *args, kind="declined")


def check(fun, *args, passes, **reported):
    fused = matches_jit(fun, *args, passes=passes)
    assert_reports(fused, *args, **reported)
    return fused


def assert_rewrites(twin, *args, passes, applied):
    """For the same step without its obstacle, which is only traced."""
    assert_reports(jaxfuse.fuse(twin, passes=passes, strict=True), *args, applied=applied)


@pytest.mark.parametrize("flag", [False, True])
def test_a_discarded_loop_keeps_its_effects(flag):
    calls = []

    def fun(x, flag, log=partial(jax.debug.callback, calls.append)):
        return jnp.where(flag, lax.scan(lambda h, _: (h @ W, log(h)), x, length=2)[0], x)

    fused = jaxfuse.fuse(fun, passes=SKIP, strict=True)
    fused(X, flag)
    jax.effects_barrier()
    assert len(calls) == 2
    assert_reports(fused, X, flag, declined="effects")
    assert_rewrites(partial(fun, log=lambda h: None), X, flag, passes=SKIP, applied=COND)


def test_a_custom_derivative_is_kept_where_its_function_is_zero():
    gated = jax.custom_jvp(lambda gate, h: gate * h)
    gated.defjvp(lambda primals, tangents: (gated(*primals), tangents[1]))
    fun = lambda x, flag: gated(flag * (x @ W), x @ W.T).sum()
    step = jaxfuse.fuse(fun, passes=SKIP, strict=True)
    assert_same(jax.grad(step)(X, False), jax.grad(fun)(X, False))
    assert_reports(step, X, False, applied=COND)


def test_zero_minus_a_value_is_not_that_value():
    check(lambda x, flag: (flag * (x @ W) - x) @ W, X, False, passes=SKIP, applied=COND)


@pytest.mark.parametrize(
    "head",
    [
        lambda h: lax.scan(lambda state, row: (jnp.tanh(state + row),) * 2, h[0] * 0, h)[1],
        lambda h: lax.scan(lambda before, row: (row, before), 0.5, h)[1],
        jax.checkpoint(lambda h: (h * 0.9).sum(0).astype(jnp.int32)),
    ],
    ids=["a recurrence over the rows", "a delay by one row", "a truncated sum"],
)
def test_what_tiles_cannot_share(head):
    """The head gets one number a row, so there is no other dimension to tile it along."""
    fun = lambda x: (head(jnp.tanh(x @ WIDE).sum(1) + 1) ** 2).sum()
    check(fun, normal(24, 3), passes=TILE, applied="24 rows in 3 tiles", declined="mixes the rows")


def test_a_product_of_two_reductions_counts_once(mesh):
    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P())
    def fun(x):
        add = lambda total, _: (total + lax.psum(x, "d") * lax.psum(x * x, "d"), None)
        return lax.scan(add, jnp.zeros(x.shape), length=3)[0]

    reported = {"applied": "1 reduction moved out", "declined": "not only added into the carry"}
    check(fun, normal(4), passes=[jaxfuse.CoalesceCollectives()], **reported)


def test_an_update_waits_for_the_gradient_that_the_loop_carries():
    def loss(stack, gain):
        return lax.scan(lambda h, w: (jnp.tanh(gain * h @ w), None), X, stack)[0].sum()

    def fun(stack, gain, waits=True):
        of_stack, of_gain = jax.grad(loss, (0, 1))(stack, gain)
        return stack - of_stack * (of_gain if waits else gain)

    check(fun, STACK, jnp.float32(0.5), passes=EARLY, declined="wait for the rest of the backward")
    assert_rewrites(partial(fun, waits=False), STACK, 0.5, passes=EARLY, applied=IN_LOOP)


def test_a_branch_that_needs_the_one_before_gets_no_barrier():
    def fun(x):
        scaled = x * jnp.tanh(x @ x.T).mean()
        return jnp.sin(scaled @ scaled.T).sum()

    def independent(x):
        return jnp.tanh(x @ x.T).mean() + jnp.sin(2 * x @ x.T).sum()

    x, passes = normal(16, 2), [jaxfuse.ReleaseBuffers("always")]
    check(independent, x, passes=passes, applied="barriers end one branch")
    assert not count(matches_jit(fun, x, passes=passes), x, name="optimization_barrier")


def test_reordering_keeps_the_order_of_effects():
    calls = []

    def fun(x):
        totals = [jnp.tanh(scale * x @ x.T).sum() for scale in (1, 2)]
        for number in (1, 0):
            jax.debug.callback(lambda _, n=number: calls.append(n), totals[number], ordered=True)
        return totals

    fused = jaxfuse.fuse(fun, passes=[jaxfuse.ReleaseBuffers("always")], strict=True)
    fused(normal(16, 2))
    jax.effects_barrier()
    assert calls == [1, 0]
    assert_reports(fused, normal(16, 2), applied="barriers end one branch")


def test_a_masked_cotangent_that_joins_a_whole_one_is_not_masked_again():
    def loss(x):
        root = jnp.sqrt(x * x + 1)
        return (jnp.where(x > 0, jnp.log(root), 0) + jnp.sin(root)).sum()

    check(jax.grad(loss), X, passes=[jaxfuse.SafeWhere()], applied="masked a derivative")


def test_a_loop_that_is_fed_zeros_keeps_its_start():
    def fun(x, flag):
        step = lambda total, row: (total @ W + row, None)
        return lax.scan(step, x[0], flag * jnp.tanh(x @ W))[0] @ W

    check(fun, X, False, passes=SKIP, applied=COND)


def test_a_function_applied_to_zeros_is_not_zero():
    fun = lambda x, flag: (flag * jnp.tanh(x @ W)).at[0].apply(jnp.cos)
    check(fun, X, False, passes=SKIP, applied=COND)


def test_a_discarded_read_of_a_ref_keeps_its_place():
    def fun(x, flag):
        ref = jax.new_ref(x)
        layer = jax.ref.swap(ref, ..., 2 * x) @ W
        return jnp.where(flag, layer, x), ref[...]

    check(fun, X, False, passes=SKIP, applied=COND, declined="effects")


def test_a_custom_vjp_is_not_repeated():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    [rule], [sine] = (jax.make_jaxpr(fun)(X).eqns for fun in (clip, lax.sin))
    assert can_repeat(sine) and not can_repeat(rule)


TILE, EARLY = [jaxfuse.TileRows(3)], [jaxfuse.ChainUpdates("early")]
ROWS, WIDE, STACK = normal(22, 3), normal(3, 8), normal(4, 3, 3)


def two_devices(kind):
    return jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])


def stack_gradient(stack):
    return jax.grad(lambda s: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), X, s)[0].sum())(stack)


def test_a_share_does_not_overflow_where_its_sum_is_finite():
    signs = jnp.sign(jnp.arange(24.0) - 11.5)[:, None]
    total = jax.checkpoint(lambda h: h.sum().astype(jnp.float16))
    fun = lambda x: total(jnp.floor(jnp.tanh(x @ WIDE) ** 2 / 2) + 1e4 * signs)
    check(fun, normal(24, 3), passes=TILE, applied="in 3 tiles", declined="mixes the rows")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_a_tiled_result_keeps_its_stated_sharding(wrap):
    with jax.set_mesh(two_devices(AxisType.Auto)):
        head = wrap(lambda h: lax.with_sharding_constraint(h[:, :2], P()))
        x = jax.device_put(ROWS, P("d"))
        fused = matches_jit(lambda x: head(jnp.sin(jnp.tanh(x @ WIDE))), x, passes=TILE)
        assert count(fused, x, name="scan") and fused(x).is_fully_replicated


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_update_keeps_its_layers_split(kind):
    place = reshard if kind is AxisType.Explicit else lax.with_sharding_constraint
    with jax.set_mesh(two_devices(kind)):
        fun = lambda s: place(s - stack_gradient(s), P("d"))
        fused = check(fun, STACK, passes=EARLY, declined="needs all layers at once")
        assert fused(STACK).sharding.spec[0] == "d"
        assert_rewrites(lambda s: s - stack_gradient(s), STACK, passes=EARLY, applied=IN_LOOP)


def test_rows_that_are_resharded_inside_are_tiled_shard_by_shard():
    with jax.set_mesh(two_devices(AxisType.Explicit)):
        fused = matches_jit(lambda x: jnp.sin(reshard(x, P("d")) @ WIDE).sum(), ROWS, passes=TILE)
        assert "each of 2 shards" in messages(fused, ROWS, kind="applied")


@pytest.mark.parametrize(
    "prepare",
    [
        lambda w: lax.while_loop(lambda w: w.sum() ** 2 < 99, lambda w: 2 * w, w),
        lambda w: jax.shard_map(jnp.sin, in_specs=P(), out_specs=P())(w),
        lambda w: jax.device_put(w, NamedSharding(two_devices(AxisType.Explicit), P())),
    ],
    ids=["while", "shard_map", "device_put"],
)
def test_what_names_the_whole_mesh_stays_out_of_a_shard(prepare):
    def step(prepare):
        return lambda x, w: jax.checkpoint(lambda x, w: jnp.sin(x @ prepare(w)))(x, w).sum()

    with jax.set_mesh(two_devices(AxisType.Explicit)):
        args = jax.device_put((ROWS, WIDE), (P("d"), P()))
        check(step(prepare), *args, passes=TILE, declined="for the whole mesh")
        assert_rewrites(step(jnp.sin), *args, passes=TILE, applied="each of 2 shards")


@pytest.mark.parametrize(
    ("kind", "passes", "reported"),
    [
        ("unreduced", TILE, {"applied": "in 3 tiles", "declined": "an unreduced or reduced value"}),
        ("unreduced", SKIP, {"applied": COND}),
        ("auto_axes", TILE, {"declined": "no sharded dimension leaves"}),
        ("auto_axes", SKIP, {"applied": COND}),
    ],
    ids=["unreduced-tiles", "unreduced-cond", "auto_axes-tiles", "auto_axes-cond"],
)
def test_types_that_cannot_enter_a_loop_or_a_cond(kind, passes, reported):
    def gram(x, flag, out_sharding=None):
        h = jnp.where(flag, jnp.tanh(x @ WIDE), 0)
        return jnp.einsum("bi,bj->ij", x, h, out_sharding=out_sharding)

    unreduced = lambda *args: reshard(gram(*args, P(unreduced={"d"})), P())
    with jax.set_mesh(two_devices(AxisType.Explicit)):
        automatic = auto_axes(gram, out_sharding=P())
        gated = lambda x, flag: jnp.where(flag, automatic(x, flag) @ WIDE.T, 0)
        check(
            unreduced if kind == "unreduced" else gated,
            jax.device_put(ROWS, P("d")),
            True,
            passes=passes,
            **reported,
        )


def test_a_partial_sum_can_be_spliced():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])
    gram = lambda x: jnp.einsum("bi,bj->ij", x, x, out_sharding=P(unreduced={"d"}))
    gated = lambda x, flag: gram(jnp.where(flag, jnp.tanh(x @ W), x))
    fun = lambda x, flag: reshard(lax.cond(True, gated, lambda x, _: gram(2 * x), x, flag), P())
    with jax.set_mesh(mesh):
        check(fun, jax.device_put(X, P("d")), True, passes=SKIP, applied=COND)
