"""A sum that leaves its loop doesn't become the small difference of large totals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, findings, matches_jit, messages, normal
from jax import P, lax

import jaxfuse
from jaxfuse import CoalesceCollectives

TRIPS, LARGE = 512, 1000.0
DEFAULT, FORCED = [CoalesceCollectives()], [CoalesceCollectives(bucket_bytes=1 << 20)]
either_setting = pytest.mark.parametrize("passes", [DEFAULT, FORCED], ids=["default", "forced"])
either_path = pytest.mark.parametrize("manual", [True, False], ids=["shard_map", "automatic"])


def mean_of(manual):
    return lambda x: lax.pmean(x.mean(0), "d") if manual else x.mean(0)


def accumulating(mesh, manual, add, start=jnp.zeros_like):
    """`add(total, mean, x, w)` for each `x`, where `mean` is that over the rows of all devices."""

    def step(w, xs):
        body = lambda total, x: (add(total, mean_of(manual), x, w), None)
        return lax.scan(body, jax.tree.map(start, w), xs)[0]

    specs = {"in_specs": (P(), P(None, "d")), "out_specs": P()}
    return jax.shard_map(step, mesh=mesh, **specs) if manual else step


def placed(mesh, w, xs):
    return jax.device_put((w, xs), tuple(jax.NamedSharding(mesh, s) for s in (P(), P(None, "d"))))


def near_large(mesh):
    return placed(mesh, jnp.full(64, LARGE), LARGE + normal(TRIPS, 8, 64))


def has_left(fused, *args):
    applied = messages(fused, *args, kind="applied")
    return "moved out of the loop" in applied or "adds up its own" in applied


def would_leave(step, *args, passes):
    return has_left(jaxfuse.fuse(step, passes=passes, strict=True), *args)


def halves(x):
    return jnp.concatenate([x, -x[:, ::-1]], 1)


def narrowed(x):
    return x.astype(jnp.bfloat16).astype(x.dtype)


STAYS = {
    "shift": (lambda c, mean, x, w: c + (mean(x) - w), "not summed with it"),
    "negative shift": (lambda c, mean, x, w: c + (mean(x) + -LARGE), "not summed with it"),
    "shift of the total": (lambda c, mean, x, w: c - w + mean(x), "not summed with it"),
    "decay": (lambda c, mean, x, w: c + (mean(x) + 0.1 * w), "not summed with it"),
    "difference": (lambda c, mean, x, w: c + (mean(x) - mean(x[:, ::-1])), "opposite sign"),
    "in turn": (lambda c, mean, x, w: c + mean(x) - mean(x[:, ::-1]), "opposite sign"),
    "negated": (lambda c, mean, x, w: c + (mean(x) + -mean(x[:, ::-1])), "opposite sign"),
    "negative scale": (lambda c, mean, x, w: c + (mean(2 * x) + mean(x) * -2.1), "opposite sign"),
    "unknown scale": (
        lambda c, mean, x, w: c + (mean(x) + mean(x[:, ::-1]) * -(w > 0).astype(int)),
        "may cancel",
    ),
    "rounded": (lambda c, mean, x, w: c + narrowed(mean(x - w)), "narrower type"),
}


@either_path
@pytest.mark.parametrize("case", STAYS)
def test_what_may_cancel_stays(mesh, case, manual):
    (add, reason), args = STAYS[case], near_large(mesh)
    step, twin = (accumulating(mesh, manual, each) for each in (add, MOVES["shift"]))
    for passes in (DEFAULT, FORCED):
        fused = matches_jit(step, *args, passes=passes)
        assert not has_left(fused, *args) and would_leave(twin, *args, passes=passes)
        found = [each for each in findings(fused, *args, kind="declined") if reason in each.message]
        assert found and found[0].line[0] == __file__


MOVES = {
    "shift": lambda c, mean, x, w: c + mean(x - w),
    "difference": lambda c, mean, x, w: c + mean(x - x[:, ::-1]),
    "subtracted": lambda c, mean, x, w: c - mean(x - w) * 2 - mean(w - x[:, ::-1]),
    "rounded": lambda c, mean, x, w: c + mean(narrowed(x - w)),
}


@either_path
@either_setting
@pytest.mark.parametrize("case", MOVES)
def test_what_cancels_before_the_reduction_moves(mesh, case, passes, manual):
    args = near_large(mesh)
    fused = matches_jit(accumulating(mesh, manual, MOVES[case]), *args, passes=passes)
    assert has_left(fused, *args)


@either_path
@pytest.mark.parametrize(
    "add",
    [
        lambda c, mean, x, w: c + (mean(x) + mean(-x[:, ::-1])),
        lambda c, mean, x, w: c + mean(halves(x)).reshape(2, -1).sum(0),
    ],
    ids=["two sums", "elements of one"],
)
def test_terms_whose_signs_are_hidden_meet_on_each_trip(mesh, add, manual):
    # Eighths, so that no single trip rounds.
    args = placed(mesh, jnp.zeros(64), 100 * LARGE + jnp.round(8 * normal(TRIPS, 8, 64)) / 8)
    assert has_left(matches_jit(accumulating(mesh, manual, add), *args, passes=FORCED), *args)


@either_path
@either_setting
def test_a_total_that_starts_large_stays(mesh, passes, manual):
    args = placed(mesh, jnp.full(64, -1e6), normal(TRIPS, 8, 64).at[0].set(1e6))
    add = lambda c, mean, x, w: c + mean(x)
    fused = matches_jit(accumulating(mesh, manual, add, lambda w: w), *args, passes=passes)
    assert "may not start at zero" in messages(fused, *args, kind="declined")
    assert would_leave(accumulating(mesh, manual, add), *args, passes=passes)


@pytest.mark.parametrize("zeros", [jnp.zeros, np.zeros], ids=["traced", "constant"])
def test_zeros_are_followed_into_a_shard_map(mesh, zeros):
    inner = accumulating(mesh, True, lambda c, mean, x, w: c + mean(x), lambda w: w)
    xs = normal(4, 8, 64)
    assert has_left(matches_jit(lambda xs: inner(zeros(64, "float32"), xs), xs, passes=FORCED), xs)


def sorted_by_label(dtype):
    """The devices' terms cancel."""
    labels = jnp.repeat(jnp.array([1.0, -1.0]), 2)[:, None]
    return (labels + jnp.round(8 * normal(TRIPS, 4, 64)) / 64).astype(dtype)


@either_path
@either_setting
@pytest.mark.parametrize("special", [0, np.inf, np.nan])
def test_devices_whose_terms_cancel_keep_their_digits(mesh, special, passes, manual):
    labels = 16 * LARGE * jnp.array([3.0, -1.0, -4.0, 2.0])[:, None]
    xs = (labels + jnp.round(16 * normal(TRIPS, 4, 64)) / 16).at[7, 1, 0].add(special)
    args, add = placed(mesh, jnp.zeros(64), xs), lambda c, mean, x, w: c + mean(x)
    assert has_left(matches_jit(accumulating(mesh, manual, add), *args, passes=passes), *args)


@either_path
@pytest.mark.parametrize("outer", [2, 16])
def test_devices_whose_terms_cancel_in_nested_loops(mesh, outer, manual):
    def step(w, xs):
        add = lambda total, x: (total + mean_of(manual)(x), None)
        return lax.scan(lambda total, some: lax.scan(add, total, some), 0 * w, xs)[0]

    specs = P(), P(None, None, "d")
    step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P()) if manual else step
    xs = 2048 * jnp.array([3.0, -1.0, -4.0, 2.0])[:, None] + jnp.round(16 * normal(256, 4, 64)) / 64
    args = jnp.zeros(64), xs.reshape(outer, -1, 4, 64)
    args = jax.device_put(args, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    assert has_left(matches_jit(step, *args, passes=FORCED), *args)


@either_path
def test_a_long_sum_under_a_gradient(mesh, manual):
    step, args = (
        accumulating(mesh, manual, MOVES["shift"]),
        placed(mesh, normal(64), normal(32, 8, 64)),
    )
    gradient = lambda f: jax.jit(jax.grad(lambda *a: jnp.sin(f(*a) / 9).sum(), (0, 1)))(*args)
    assert_same(gradient(fused := jaxfuse.fuse(step, passes=FORCED, strict=True)), gradient(step))
    assert has_left(fused, *args)


def test_a_long_sum_on_explicit_axes():
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
        args, step = near_large(mesh), accumulating(mesh, False, MOVES["shift"])
        assert has_left(matches_jit(step, *args, passes=FORCED), *args)


@either_path
def test_a_narrow_total_is_kept_wide(mesh, manual):
    w, xs = args = placed(mesh, jnp.zeros(64, jnp.bfloat16), sorted_by_label(jnp.bfloat16))
    total = (lambda x: lax.psum(x[0], "d")) if manual else (lambda x: lax.reduce_sum(x, (0,)))
    step = accumulating(mesh, manual, lambda c, mean, x, w: c + total(x))
    fused, exact = jaxfuse.fuse(step, passes=FORCED, strict=True), np.float64(xs).sum((0, 1))
    assert has_left(fused, *args)
    assert np.abs(np.float64(fused(w, xs)) - exact).max() < 1e-2 * np.abs(exact).max()


@either_path
@either_setting
def test_a_gradient_is_summed_before_it_is_rounded(mesh, passes, manual):
    args = placed(mesh, jnp.zeros(64, jnp.bfloat16), sorted_by_label(jnp.float32))
    add = lambda c, mean, x, w: c + mean(x).astype(c.dtype)
    fused = matches_jit(accumulating(mesh, manual, add), *args, passes=passes)
    assert "narrower type" in messages(fused, *args, kind="declined")
    wide = args[0].astype(jnp.float32), args[1]
    assert would_leave(accumulating(mesh, manual, add), *wide, passes=passes)


def in_bfloat16(w, x, **options):
    product = jnp.dot(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), **options)
    return jnp.sin(product).astype(jnp.float32)


LOSSES = {
    "tied": lambda mean, w, x: mean(jnp.tanh(x @ w) @ w.T).sum(),
    "tied with opposite signs": lambda mean, w, x: mean(jnp.tanh(x @ w) @ -w).sum(),
    "penalty": lambda mean, w, x: mean(jnp.tanh(x @ w)).sum() + 0.1 * (w * w).sum(),
    "bfloat16": lambda mean, w, x: mean(in_bfloat16(w, x)).sum(),
    "bfloat16 into float32": lambda mean, w, x: mean(
        in_bfloat16(w, x, preferred_element_type=jnp.float32)
    ).sum(),
}


@either_path
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_still_leave(mesh, loss, dtype, manual):
    add = lambda c, mean, x, w: c + jax.grad(LOSSES[loss], 1)(mean, w, x)
    args = placed(mesh, (normal(32, 32) / 6).astype(dtype), normal(8, 8, 32))
    step = accumulating(mesh, manual, add)
    if "bfloat16" in loss:  # A result is only as precise as the narrowest type on its way.
        step = lambda *args, wide=step: wide(*args).astype(jnp.bfloat16)
    report = matches_jit(step, *args, passes=FORCED).explain(*args).to_dict()
    assert report["fuse"]["bytes_sent"] <= 0.3 * report["jit"]["bytes_sent"]
