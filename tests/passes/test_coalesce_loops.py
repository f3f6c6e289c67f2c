"""`CoalesceCollectives`: reductions leave accumulation loops."""

import contextlib

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_same, equations, findings, matches_jit, messages, normal
from jax import P, lax

import jaxfuse
from jaxfuse import CoalesceCollectives

DEFAULT, FORCED = [CoalesceCollectives()], [CoalesceCollectives(bucket_bytes=1)]
W, XS = normal(8), normal(3, 32)
either_typing = pytest.mark.parametrize("check_vma", [True, False])


def mapped(fun, mesh, check_vma=True):
    """`fun(w, xs, *others)` with `xs` split by column. Each device returns its own result."""

    def local(*args):
        return jax.tree.map(lambda x: x[None], fun(*args))

    def step(w, xs, *others):
        specs = (P(), P(None, "d"), *[P()] * len(others))
        options = {"in_specs": specs, "out_specs": P("d"), "check_vma": check_vma}
        return jax.shard_map(local, mesh=mesh, **options)(w, xs, *others)

    return step


def own_zeros(w, xs):
    return jnp.zeros_like(xs[0])


def summing(add, start=lambda w, xs: jnp.zeros_like(w)):
    return lambda w, xs: lax.scan(lambda c, x: (add(c, x, w), None), start(w, xs), xs)[0]


def in_loops(fused, *args):
    """For each reduction, whether it is in a loop."""
    names = ("psum", "psum_invariant", "reduce_scatter", "pmax")
    found = [scope for name in names for _, scope in equations(fused, *args, name=name)]
    return [scope.within("scan", "while") for scope in found]


def leaves_its_loop(step, *args, passes=DEFAULT):
    return in_loops(jaxfuse.fuse(step, passes=passes, strict=True), *args) == [False]


@contextlib.contextmanager
def configured(flag, value):
    if flag not in jax.config.values:
        yield
        return
    before = jax.config.values[flag]
    jax.config.update(flag, value)
    try:
        yield
    finally:
        jax.config.update(flag, before)


def psum(x):
    return lax.psum(x, "d")


def device():
    return lax.axis_index("d") + 1.0


PLAIN = summing(lambda c, x, w: c + psum(x))
MOVES = {
    "mean": summing(lambda c, x, w: c + lax.pmean(x, "d")),
    "scaled": summing(lambda c, x, w: c - jnp.exp(w) * psum(x * w) / w.sum()),
    "per device": summing(lambda c, x, w: psum(x) * device() + c, own_zeros),
    "two terms": summing(lambda c, x, w: c + (psum(x) + psum(x * x)) / 3),
    "two routes": summing(lambda c, x, w: c - psum(x.reshape(2, 4)).T.ravel() - psum(x * x) / 3),
    "summed": summing(lambda c, x, w: c + (2 * psum(jnp.outer(x, w))).sum(0) * w),
    "integers": summing(
        lambda c, x, w: c + (psum(x.astype(int)) - x.astype(int)) * 2 + 1,
        lambda w, xs: (9 * xs[0]).astype(int),
    ),
    "reshaped": summing(lambda c, x, w: c + psum(x.reshape(2, 4)).T.reshape(8)),
    "invariant": summing(lambda c, x, w: c + psum(w * device()) * jnp.cos(w)),
    "weak start": summing(lambda c, x, w: c + psum(x.sum()), lambda w, xs: 0.0),
    "fori_loop": lambda w, xs: lax.fori_loop(0, 3, lambda i, c: c + psum(xs[i]), 0 * w),
    "nested": summing(
        lambda c, x, w: lax.scan(lambda c, y: (c + psum(y * x), None), c, x[:, None] * w)[0]
    ),
    "nested from zero": summing(
        lambda c, x, w: c + summing(lambda c, y, w: c + psum(y))(jnp.zeros(8), x[:, None] * w) / 8
    ),
}


@either_typing
@pytest.mark.parametrize("case", MOVES)
def test_a_sum_moves(mesh, case, check_vma):
    fused = matches_jit(mapped(MOVES[case], mesh, check_vma), W, XS, passes=DEFAULT)
    assert in_loops(fused, W, XS) == [False]


@pytest.mark.parametrize(("case", "check_vma"), [("scaled", True), ("per device", False)])
def test_gradients_taken_outside(mesh, case, check_vma):
    step = mapped(MOVES[case], mesh, check_vma)
    gradient = lambda f: jax.jit(jax.grad(lambda *a: jnp.sin(f(*a) / 9).sum(), (0, 1)))(W, XS)
    assert_same(gradient(fused := jaxfuse.fuse(step, passes=DEFAULT, strict=True)), gradient(step))
    assert in_loops(jax.jit(fused), W, XS) == [False]


def stacking(w, xs):
    return lax.scan(lambda c, x: (c + psum(x), c), w, xs)


STAYS = {
    "decay": (summing(lambda c, x, w: 0.9 * c + psum(x)), "running total"),
    "flipped": (summing(lambda c, x, w: psum(x) - c), "running total"),
    "feedback": (summing(lambda c, x, w: c + psum(x * c)), "running total"),
    "overwritten": (summing(lambda c, x, w: w + psum(x)), "running total"),
    "stacked": (stacking, "running total"),
    "nonlinear": (summing(lambda c, x, w: c + psum(x) ** 2), "not only added"),
    "divisor": (summing(lambda c, x, w: c + 1 / psum(x * x)), "not only added"),
    "truncated": (summing(lambda c, x, w: c + psum(x).astype(int)), "not only added"),
    "integer mean": (
        summing(lambda c, x, w: c + lax.div(psum(x.astype(int)), 3), lambda w, xs: w.astype(int)),
        "not only added",
    ),
    "weighted": (summing(lambda c, x, w: c + psum(x) * x), "from trip to trip"),
    "maximum": (summing(lambda c, x, w: c + lax.pmax(x, "d")), "not a sum"),
    "conditional": (
        summing(lambda c, x, w: c + lax.cond(w[0] > 0, psum, jnp.sin, x)),
        "inside a cond",
    ),
}


@pytest.mark.parametrize("case", STAYS)
def test_anything_else_stays(mesh, case):
    fun, reason = STAYS[case]
    fused = jaxfuse.fuse(mapped(fun, mesh, check_vma=False), passes=DEFAULT, strict=True)
    assert in_loops(fused, W, XS) == [True]
    [finding] = findings(fused, W, XS, kind="declined")
    assert reason in finding.message
    assert finding.line[0] == __file__
    assert leaves_its_loop(mapped(PLAIN, mesh, check_vma=False), W, XS)


def test_the_reductions_that_grad_inserts(mesh):
    def loss(w, x):
        return jnp.tanh(w * x).sum() + (w * x**2).sum()

    def through_scan(w, xs):
        return jax.grad(lambda w: lax.scan(lambda _, x: (None, loss(w, x)), None, xs)[1].sum())(w)

    def accumulating(loss):
        return summing(lambda c, x, w: c + jax.grad(loss)(w, x))

    biased = jax.checkpoint(lambda w, x: jnp.tanh(jnp.outer(x, x) + w).sum())
    for fun in (accumulating(loss), accumulating(biased), through_scan):
        fused = matches_jit(mapped(fun, mesh), W, XS, passes=DEFAULT)
        assert in_loops(fused, W, XS) == [False]


def test_the_rest_of_the_loop_is_kept(mesh):
    seen = []

    def fun(w, xs):
        def body(carry, x):
            jax.debug.callback(lambda: seen.append(1))
            total, state = carry
            return (total + psum(x * state), jnp.sin(state + x)), state

        return lax.scan(body, (0 * w, xs[0]), xs, reverse=True, unroll=2)

    fused = matches_jit(mapped(fun, mesh), W, XS, passes=DEFAULT)
    jax.effects_barrier()
    assert len(seen) == 2 * mesh.size * len(XS)
    assert in_loops(fused, W, XS) == [False]
    assert "3 (96 bytes) before, 1 (32 bytes) after" in messages(fused, W, XS, kind="applied")


def mean_of_first(count, w, xs):
    return lax.fori_loop(0, count, lambda i, c: c + psum(xs[i]) / count, jnp.zeros_like(w))


@either_typing
def test_traced_bounds(mesh, check_vma):
    direct = lambda w, xs, n: mean_of_first(n, w, xs)
    agreed = lambda w, xs, n: mean_of_first(lax.pmin(n + lax.axis_index("d"), "d"), w, xs)
    nested = lambda w, xs, n: summing(lambda c, x, w: jnp.sin(c + mean_of_first(n, c, xs)))(w, xs)
    for fun in (direct, agreed, nested):
        step = mapped(fun, mesh, check_vma)
        fused = matches_jit(step, W, XS, 2, passes=DEFAULT)
        assert_same(fused(W, XS, 0), jax.jit(step)(W, XS, 0))
        assert "1 reduction moved" in messages(fused, W, XS, 2, kind="applied")


@pytest.mark.parametrize("count", [lambda xs: lax.axis_index("d"), lambda xs: xs[0, 0].astype(int)])
def test_bounds_that_may_differ(mesh, count):
    def fused(agree):
        fun = lambda w, xs: mean_of_first(agree(count(xs)), w, xs)
        return jaxfuse.fuse(mapped(fun, mesh, check_vma=False), passes=DEFAULT, strict=True)

    assert "as many trips" in messages(fused(lambda n: n), W, XS, kind="declined")
    assert in_loops(fused(lambda n: lax.pmin(n, "d")), W, XS) == [False]


@pytest.mark.parametrize("flag", ["jax_custom_vjp3", None])
def test_a_scale_that_clips_sees_the_cotangent_of_each_trip(mesh, flag):
    with configured(flag, True):
        clipped = jax.custom_vjp(lambda x: x)
        clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -1, 1),))
        scaled = lambda by: mapped(summing(lambda c, x, w: c + psum(x) * by(w)), mesh)
        fused = lambda by: jaxfuse.fuse(scaled(by), passes=DEFAULT, strict=True)
        gradient = lambda f: jax.jit(jax.grad(lambda w: f(w, XS).sum()))(W)
        assert_same(gradient(fused(clipped)), gradient(scaled(clipped)))
        assert in_loops(jax.jit(fused(jnp.sin)), W, XS) == [False]


def test_without_automatic_casts_to_varying(mesh):
    vary = lambda x: lax.pcast(x, "d", to="varying")
    fun = summing(lambda c, x, w: c + vary(psum(x)) * vary(w), lambda w, xs: vary(jnp.zeros(8)))
    with configured("jax_auto_pcast", False):
        fused = jaxfuse.fuse(mapped(fun, mesh), passes=DEFAULT, strict=True)
        assert in_loops(fused, W, XS) == [False]  # Only traced: JAX 0.10 can't lower this scan.


def test_the_predicate_runs_no_more_often(mesh):
    seen = []
    counted = lambda i: jax.pure_callback(lambda i: seen.append(1) or i, i, i)

    def fun(w, xs, n):
        add = lambda state: (state[0] + 1, state[1] + psum(xs[state[0]]) / n)
        return lax.while_loop(lambda state: counted(state[0]) < n, add, (jnp.int32(0), 0 * w))

    fused = matches_jit(mapped(fun, mesh), W, XS, 2, passes=DEFAULT)
    assert len(seen) == 2 * mesh.size * 3
    assert in_loops(fused, W, XS, 2) == [False]


def test_a_total_that_ends_the_loop_stays(mesh):
    def ended_by(place):
        def fun(w, xs):
            add = lambda c: (c[0] + psum((xs**2).sum()), c[1] + 1)
            return lax.while_loop(lambda c: c[place] < 99, add, (0.0, 0))[0]

        return mapped(fun, mesh)

    assert in_loops(matches_jit(ended_by(0), W, XS, passes=DEFAULT), W, XS) == [True]
    assert leaves_its_loop(ended_by(1), W, XS)


@either_typing
def test_a_scatter_moves_where_memory_allows(mesh, check_vma):
    add = lambda c, x, w: c + lax.psum_scatter(jnp.cumsum(x), "d", tiled=True)
    step = mapped(summing(add, lambda w, xs: jnp.zeros_like(xs[0, :2048])), mesh, check_vma)
    short, long = normal(2, 4 * 8192), normal(400, 4 * 8192)
    tight = matches_jit(step, W, short, passes=DEFAULT)
    assert "peak memory" in messages(tight, W, short, kind="declined")
    assert in_loops(matches_jit(step, W, short, passes=FORCED), W, short) == [False]
    assert in_loops(matches_jit(step, W, long, passes=DEFAULT), W, long) == [False]


def test_float16_does_not_overflow_before_the_devices_cancel(mesh):
    w, xs = jnp.zeros(8, jnp.float16), jnp.tile(jnp.float16([8000, -8000, 1, 1]).repeat(8), (10, 1))
    step = mapped(PLAIN, mesh)
    assert in_loops(matches_jit(step, w, xs, passes=FORCED), w, xs) == [False]


@pytest.mark.parametrize(
    "add",
    [
        lambda c, x, w: c + (lax.pmean(x, "d") - w),
        lambda c, x, w: c + (psum(x) - psum(w + 0 * x)),
        lambda c, x, w: c + lax.pmean(x, "d") - 1000,
    ],
)
def test_narrow_terms_that_cancel_stay_together(mesh, add):
    w, xs = jnp.full(8, 1000, jnp.bfloat16), (1000 + 8 * normal(100, 32)).astype(jnp.bfloat16)
    fused = matches_jit(mapped(summing(add, lambda w, xs: 0 * w), mesh), w, xs, passes=FORCED)
    assert "may cancel" in messages(fused, w, xs, kind="declined")
    assert leaves_its_loop(mapped(PLAIN, mesh), w, xs, passes=FORCED)


def test_narrow_terms_of_one_sum_move(mesh):
    w, xs = W.astype(jnp.bfloat16), XS.astype(jnp.bfloat16)
    step = mapped(MOVES["two terms"], mesh)
    assert in_loops(matches_jit(step, w, xs, passes=FORCED), w, xs) == [False]


@pytest.mark.parametrize(("dtype", "value"), [(jnp.float16, 8000), (jnp.float8_e4m3fn, 64)])
def test_a_short_range_does_not_overflow_before_its_scale(mesh, dtype, value):
    w, xs = jnp.zeros(8, dtype), jnp.full((8, 32), value, dtype)
    step = mapped(summing(lambda c, x, w: c + psum(x) / 64), mesh)
    assert in_loops(matches_jit(step, w, xs, passes=FORCED), w, xs) == [False]


def test_a_float16_sum_that_is_widened_keeps_its_overflow(mesh):
    xs = jnp.full((8, 32), 20000, jnp.float16)
    step = mapped(summing(lambda c, x, w: c + psum(x).astype(c.dtype)), mesh)
    assert in_loops(matches_jit(step, W, xs, passes=FORCED), W, xs) == [True]
    assert leaves_its_loop(step, W, xs.astype(jnp.bfloat16), passes=FORCED)


def test_narrow_terms_add_up_in_the_type_of_the_carry(mesh):
    xs = jnp.ones((600, 32), jnp.bfloat16)
    step = mapped(summing(lambda c, x, w: c + psum(x).astype(c.dtype)), mesh)
    assert in_loops(matches_jit(step, W, xs, passes=DEFAULT), W, xs) == [False]


@pytest.mark.parametrize("outside", ["pmap", "shard_map", "unchecked"])
def test_axes_bound_outside(mesh, outside):
    if outside == "pmap":
        pmap = lambda f: jax.pmap(f, "d", in_axes=(None, 1))
        wrap = lambda f: lambda w, xs: pmap(f)(w, xs.reshape(3, 4, 8))
    else:
        wrap = lambda f: mapped(f, mesh, outside == "shard_map")
    fun = MOVES["scaled"]
    inner = wrap(jaxfuse.fuse(fun, passes=DEFAULT, strict=True))
    assert_same(inner(W, XS), jax.jit(wrap(fun))(W, XS))
    assert in_loops(jax.jit(inner), W, XS) == [False]
    assert in_loops(matches_jit(wrap(fun), W, XS, passes=DEFAULT), W, XS) == [False]


def test_an_explicit_axis_beside_the_manual_one():
    grid = jax.make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType.Explicit,) * 2)
    fun = summing(lambda c, x, w: c + psum(x[0]) * 2)
    step = jax.shard_map(fun, in_specs=(P(), P(None, "d")), out_specs=P(), axis_names={"d"})
    with jax.set_mesh(grid):
        args = jax.device_put((W, normal(3, 2, 8)), (P("m"), P(None, "d", "m")))
        assert in_loops(matches_jit(step, *args, passes=FORCED), *args) == [False]


def test_one_device_and_vmap_axes_are_left(mesh):
    alone = jax.sharding.Mesh(mesh.devices[:1], ("d",))
    fun, xs = MOVES["mean"], XS[:, :8]
    assert not findings(
        matches_jit(mapped(fun, alone), W, xs, passes=FORCED), W, xs, kind="applied"
    )
    batched = lambda f: jax.jit(jax.vmap(f, (None, 1), axis_name="d"))
    inner, xs = batched(jaxfuse.fuse(fun, passes=FORCED, strict=True)), XS.reshape(3, 4, 8)
    assert_same(inner(W, xs), batched(fun)(W, xs))
    assert in_loops(inner, W, xs) == [True]
    assert leaves_its_loop(mapped(fun, mesh), W, XS, passes=FORCED)


@pytest.mark.parametrize(
    ("accumulates", "passes"),
    [(True, DEFAULT), (True, [jaxfuse.SelectToCond("always"), *DEFAULT]), (False, DEFAULT)],
)
def test_accumulation_across_calls_is_reported(mesh, accumulates, passes):
    tx = optax.MultiSteps(optax.adam(0.1), 4) if accumulates else optax.sgd(0.1, momentum=0.9)

    def step(state, xs):
        updates, opt_state = tx.update(lax.pmean(xs.sum(0), "d"), state[1])
        return state[0] + updates, opt_state

    args = (W, tx.init(W)), XS
    fused = jaxfuse.fuse(mapped(step, mesh, check_vma=False), passes=passes, strict=True)
    hints = [finding.hint or "" for finding in findings(fused, *args, kind="declined")]
    assert any("make_train_step(accumulate=" in hint for hint in hints) == accumulates


def test_no_collective_is_left_in_the_loop_on_gpus(h100s):
    mesh = h100s(8)
    gradient = lambda w, x: jax.grad(lambda w: jnp.tanh(w * x).sum())(w)
    step = mapped(summing(lambda c, x, w: c + lax.pmean(gradient(w, x), "d")), mesh, False)
    w = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=jax.NamedSharding(mesh, P()))
    xs = jax.ShapeDtypeStruct((8, 64), jnp.float32, sharding=jax.NamedSharding(mesh, P(None, "d")))
    figures = jaxfuse.fuse(step, strict=True).explain(w, xs).to_dict()["fuse"]
    assert (figures["collectives_in_loops"], figures["collectives"]) == (0, {"all-reduce": 1})
