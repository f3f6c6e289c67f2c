"""Programs on which a careless `FoldScatters`, `BatchRepeats` or `SinkIntoLoops` goes wrong."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, count, equations, matches_jit, messages, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfuse

FOLD = [jaxfuse.FoldScatters("always")]
BATCH = [jaxfuse.BatchRepeats("always")]
SINK = [jaxfuse.SinkIntoLoops("always")]
T, IDS, U = normal(6, 6), jnp.array([1, 3]), normal(2, 6)
A, B, W = (normal(4, 4, seed=seed) for seed in range(3))


def scattered(ids, u):
    return jnp.zeros((6, 6)).at[ids].add(u)


def strictly(fun, passes):
    return jaxfuse.fuse(fun, passes=passes, strict=True)


def applied(fun, *args, passes):
    return messages(strictly(fun, passes), *args, kind="applied")


def folds(fun, *args):
    return "in place" in applied(fun, *args, passes=FOLD)


def nested_products(fun, *args):
    """How many are left where a transformation surrounds the step."""
    return count(jax.jit(strictly(fun, BATCH)), *args, name="dot_general")


def matches_under(outer, fun, *args, passes):
    assert_same(outer(strictly(fun, passes))(*args), outer(jax.jit(fun))(*args))


@pytest.fixture
def by_rows():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        yield lambda x: jax.device_put(x, NamedSharding(mesh, P("x")))


# BatchRepeats


def test_batch_lane_without_a_cotangent():
    lane = lambda x, w: (jnp.sqrt((x @ w) ** 2) @ w).sum()
    f = lambda w, a, b: (lane(a, w), lane(b, w))
    matches_under(lambda f: jax.grad(f, has_aux=True), f, W, A, 0 * B, passes=BATCH)
    assert nested_products(f, W, A, B) == 2


def test_batch_lane_without_a_tangent():
    lane = lambda x: (jnp.sqrt((x @ W) ** 2) @ W).sum()
    jvp = lambda f: lambda a, b: jax.jvp(lambda a: f(a, b), (a,), (a,))
    f = lambda a, b: lane(a) + lane(b)
    matches_under(jvp, f, A, 0 * B, passes=BATCH)
    assert nested_products(f, A, B) == 2


def test_batch_while_that_jit_never_transposes():
    body = lambda c: (c[0] + 1, c[1] @ c[1])
    loop = lambda x: lax.while_loop(lambda c: c[0] < 2, body, (0, x))[1].sum()
    f = lambda a, b: (a.sum() * loop(b), loop(a))
    matches_under(lambda f: jax.grad(f, has_aux=True), f, A, B, passes=BATCH)
    assert nested_products(f, A, B) == 1


def test_a_while_in_a_while_is_no_batch():
    """A lane that is done runs on under `vmap`, and the inner loop never ends for n = 0."""

    def loops(inner):
        body = lambda c: (c[0] - 1, inner(c)[1])
        lane = lambda n, x: lax.while_loop(lambda c: c[0] > 0, body, (n, x))[1]
        return count(strictly(lambda n, m: (lane(n, A), lane(m, B)), BATCH), 1, 3, name="while")

    halve = lambda c: (c[0] // 2, c[1] @ W)
    assert loops(lambda c: lax.while_loop(lambda c: c[0] % 2 == 0, halve, c)) == 4
    assert loops(halve) == 1


def test_batch_reduce_window_with_other_initial_values():
    pool = lambda x, start: lax.reduce_window(x @ W, start, lax.max, (2, 2), (1, 1), "VALID")
    fused = matches_jit(lambda a, b: (pool(a, 0.0), pool(b, 1.0)), A, B, passes=BATCH)
    assert count(fused, A, B, name="dot_general") == 1


def test_batch_cond_in_a_scan_on_an_explicit_mesh(by_rows):
    def f(a, b, w):
        step = lambda x, _: (lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x), None)
        return [lax.scan(step, x, length=2)[0] for x in (a, b)]

    matches_jit(f, by_rows(A), by_rows(B), W, passes=BATCH)
    assert count(strictly(f, BATCH), A, B, W, name="scan") == 1


# SinkIntoLoops


def test_sink_gradient_of_a_bf16_scalar():
    def f(scale, xs):
        return lax.scan(lambda c, x: (c + x.astype("float32").sum(), None), 0.0, xs * scale)[0]

    matches_under(jax.grad, f, jnp.bfloat16(1), jnp.ones((1000, 1), "bfloat16"), passes=SINK)
    wide = jax.jit(strictly(f, SINK)), jnp.float32(1), jnp.ones((1000, 1))
    assert [scope.within("scan") for _, scope in equations(*wide, name="mul")] == [True]


# FoldScatters


def test_fold_dropped_nan_stays_out_of_a_gradient():
    f = lambda rate, t, ids, u: (t - rate * scattered(ids, u)).sum()
    args = jnp.float32(0.1), T, jnp.array([1, 9]), U.at[1].set(jnp.nan)
    matches_under(jax.grad, f, *args, passes=FOLD)
    assert folds(f, *args)


def test_fold_dropped_update_has_no_gradient():
    f = lambda u, t, ids: (t - jnp.sqrt(scattered(ids, u))).sum()
    matches_under(jax.grad, f, jnp.ones((2, 6)).at[1].set(0), T, jnp.array([1, 9]), passes=FOLD)
    assert folds(f, U, T, IDS)


def test_fold_tangent_of_untouched_rows():
    jvp = lambda f: lambda u, *rest: jax.jvp(lambda u: f(u, *rest), (u,), (u,))
    f = lambda u, t, ids: t - jnp.sqrt(scattered(ids, u))
    matches_under(jvp, f, jnp.ones((2, 6)), T, IDS, passes=FOLD)
    assert folds(f, U, T, IDS)


def test_fold_under_strict_promotion():
    f = lambda t, ids, u, rate: t - rate * scattered(ids, u)
    with jax.numpy_dtype_promotion("strict"):
        matches_jit(f, T, IDS, U, jnp.float32(0.1), passes=FOLD)
        assert folds(f, T, IDS, U, jnp.float32(0.1))


def test_fold_into_an_explicitly_sharded_table(by_rows):
    f = lambda t, ids, u: t - 0.1 * scattered(ids, u)
    matches_jit(f, by_rows(T), IDS, U, passes=FOLD)
    assert folds(f, T, IDS, U)


def guarded(stored):
    return lambda t, ids, u, a: t - scattered(ids, u) * jnp.where(a > 0, lax.rsqrt(stored(a)), 0.0)


def test_fold_guard_on_other_elements():
    args = T, IDS, U, normal(6, 6, seed=2)
    matches_jit(guarded(lambda a: a.T + 1e-7), *args, passes=FOLD)
    assert folds(guarded(lambda a: a + 1e-7), *args)


def test_fold_bound_that_underflows():
    above = lambda least: guarded(lambda a: (a + least).astype("float16").astype("float32"))
    args = T, IDS, U, jnp.full((6, 6), 1e-9)
    matches_jit(above(1e-10), *args, passes=FOLD)
    assert folds(above(1e-2), *args)


def test_fold_constant_that_saturates():
    def starting_at(value):
        start = lambda: jnp.full((6, 6), value).astype("uint8").astype("float32")
        return lambda t, ids, u: t + start().at[ids].add(u)

    matches_jit(starting_at(256.0), T, IDS, U, passes=FOLD)
    assert folds(starting_at(0.0), T, IDS, U)


def test_fold_two_updates_that_choose_each_others_rows():
    def f(t, ids, u, choose=lambda table: table.argmax(0)[:2]):
        a, b = scattered(ids, u), scattered(ids, 2 * u)
        from_a, from_b = choose(t + a), choose(t + b)
        return t + a.at[from_b].add(u), t + b.at[from_a].add(u)

    matches_jit(f, T, IDS, U, passes=FOLD)
    assert folds(partial(f, choose=lambda table: IDS), T, IDS, U)


@pytest.mark.parametrize(
    "dtype, values", [("float8_e4m3fn", [448, 256, 2**-9, 1]), ("float4_e2m1fn", [6, 4, 0.5, 1])]
)
def test_sink_cast_of_small_floats(dtype, values):
    f = lambda xs: lax.scan(lambda c, x: (c, jnp.log(x)), 0.0, xs.astype("float32"))[1]
    fused = matches_jit(f, xs := jnp.array(values).astype(dtype), passes=SINK)
    assert "a slice at a time" in messages(fused, xs, kind="applied")


def test_sink_reduce_precision_of_float8_is_no_copy():
    def f(xs):
        own = jnp.finfo(xs.dtype)
        step = lambda c, x: (c, lax.reduce_precision(x, own.nexp, own.nmant))
        return lax.scan(step, 0.0, xs)[1].astype("float32")

    xs = jnp.array([448, 2**-9])
    matches_jit(f, xs.astype("float8_e4m3fn"), passes=SINK)
    assert "restacks" in applied(f, xs.astype("float16"), passes=SINK)


def test_fold_factor_from_a_long_chain():
    def f(t, ids, u, m):
        for _ in range(600):
            m = m ^ (m >> 1)
        return t + scattered(ids, u) * m.astype("float32")

    args = T, IDS, U, jnp.ones((6, 6), "int32")
    assert "in place" in messages(matches_jit(f, *args, passes=FOLD), *args, kind="applied")
