"""Programs on which careless regions, segments, offloading or merged sums go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, matches_jit, messages, normal
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxfuse
from jaxfuse.transforms.recompute.across import SegmentLoops
from jaxfuse.transforms.recompute.offload import Offload
from jaxfuse.transforms.tile_rows.regions import TileRegions

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
FORCED = [jaxfuse.CoalesceCollectives(bucket_bytes=1)]
merging = pytest.mark.parametrize("passes", [None, FORCED], ids=["default", "forced"])


def grid(*types):
    return Mesh(
        np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"), axis_types=types or (AUTO,) * 2
    )


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def gradient(w, x):
    return jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)


def accumulate(add, start=jnp.zeros_like):
    return lambda w, xs: lax.scan(lambda c, x: (add(c, w, x), None), start(w), xs)[0]


def operands(mesh, *spec):
    return put(normal(4, 6), mesh, *spec), put(normal(3, 8, 4), mesh, None, "x")


def applied(step, *args, passes):
    return messages(jaxfuse.fuse(step, passes=passes, strict=True), *args, kind="applied")


def merges(step, *args):
    return "adds up its own" in applied(step, *args, passes=FORCED)


PLAIN = accumulate(lambda c, w, x: c + gradient(w, x))


@merging
def test_a_complex_total_of_real_sums_keeps_its_imaginary_part(passes):
    step = accumulate(
        lambda c, w, x: c + jnp.fft.rfft(x.sum(0)), lambda w: jnp.zeros(3, "complex64")
    )
    matches_jit(step, *operands(grid()), passes=passes)
    assert merges(step, *operands(grid()))


@merging
def test_a_constraint_on_the_carry_holds_for_the_total(passes):
    mesh = grid()
    whole = NamedSharding(mesh, P())
    step = accumulate(lambda c, w, x: lax.with_sharding_constraint(c + gradient(w, x), whole))
    args = operands(mesh, None, "y")
    fused = matches_jit(step, *args, passes=passes)
    assert fused(*args).sharding.is_equivalent_to(jax.jit(step)(*args).sharding, 2)
    assert merges(step, *args)


def test_dropout_on_sharded_rows():
    def step(a, b):
        return (a @ b.T * jax.random.bernoulli(jax.random.key(0), 0.9, (32, 24))).sum(1)

    args = put(normal(32, 4), grid(), "x"), put(normal(24, 4), grid())
    fused = matches_jit(step, *args, passes=[TileRegions((32 * 24,), 128)])
    assert "tiles" in messages(fused, *args, kind="applied")


@merging
def test_a_scalar_term_on_explicit_axes(passes):
    with jax.set_mesh(mesh := grid(EXPLICIT, EXPLICIT)):
        matches_jit(
            accumulate(lambda c, w, x: c + gradient(w, x) + 1), *operands(mesh), passes=passes
        )
        assert merges(PLAIN, *operands(mesh))


@merging
def test_a_reshaped_sum_on_explicit_axes(passes):
    step = accumulate(lambda c, w, x: c + gradient(w, x).T.reshape(4, 6))
    with jax.set_mesh(mesh := grid(EXPLICIT, EXPLICIT)):
        matches_jit(step, *operands(mesh), passes=passes)
        assert merges(step, *operands(mesh))


@merging
def test_rows_on_the_automatic_axis_of_a_mixed_mesh(passes):
    with jax.set_mesh(mesh := grid(AUTO, EXPLICIT)):
        matches_jit(PLAIN, *operands(mesh), passes=passes)
    assert merges(PLAIN, *operands(grid()))


def line():
    return Mesh(np.array(jax.devices()[:4]), ("d",), axis_types=(AUTO,))


@merging
def test_merging_with_arguments_on_two_meshes(passes):
    args = put(normal(4, 6), grid()), put(normal(3, 8, 4), line(), None, "d")
    matches_jit(PLAIN, *args, passes=passes)
    assert merges(PLAIN, put(args[0], line()), args[1])


def test_tiling_with_arguments_on_two_meshes():
    args = put(normal(24, 4), grid()), put(normal(32, 4), line(), "d")
    step = lambda b, a: jax.nn.softmax(a @ b.T) @ b
    matches_jit(step, *args, passes=(passes := [TileRegions((32 * 24,), 128)]))
    assert "tiles" in applied(step, put(args[0], line()), args[1], passes=passes)


def repeated(body, init, trips=2):
    return lax.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, body(c[1])), (0, init))[1]


def ragged(body, init):
    """A `while` with a batched predicate."""
    return jax.vmap(lambda trips: repeated(body, init, trips))(jnp.array([1, 2]))


@merging
def test_merging_in_a_batched_while(passes):
    step = lambda loop: lambda w, xs: loop(lambda c: c + gradient(w, xs[0]), jnp.zeros_like(w))
    matches_jit(step(ragged), *operands(grid()), passes=passes)
    assert merges(step(repeated), *operands(grid()))


@merging
def test_a_psum_in_a_batched_while(passes):
    def step(loop):
        add = lambda w, x: loop(lambda c: c + lax.psum(x[0].T @ x[0] @ w, "x"), jnp.zeros_like(w))
        return jax.shard_map(add, mesh=grid(), in_specs=(P(), P(None, "x")), out_specs=P())

    matches_jit(step(ragged), *operands(grid()), passes=passes)
    assert "moved out" in applied(step(repeated), *operands(grid()), passes=FORCED)


def test_a_mask_in_a_batched_while():
    def step(a, b):
        mask = jnp.arange(37)[:, None] > jnp.arange(29)
        return ragged(lambda x: jnp.tanh(jnp.where(mask, x @ b.T, 0) @ b), a)

    args = normal(37, 4), normal(29, 4)
    fused = matches_jit(step, *args, passes=[TileRegions((2 * 37 * 29,), 512)])
    assert "tiles" in messages(fused, *args, kind="applied")


def recurrence(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(jnp.sin(h @ w) + x), None), jnp.ones((3, 4)), xs)[
        0
    ].sum()


def test_segments_of_a_backward_loop_that_writes_to_a_ref():
    def step(w, xs):
        refs = [jax.new_ref(jnp.zeros_like(each)) for each in (w, xs)]
        jax.vjp(recurrence, w, xs)[1].with_refs(*refs)(1.0)
        return [ref[...] for ref in refs]

    args, passes = (normal(4, 4) / 2, normal(23, 3, 4)), [SegmentLoops()]
    matches_jit(step, *args, passes=passes)
    assert "segments" in applied(jax.grad(recurrence, (0, 1)), *args, passes=passes)


def test_a_gradient_outside_an_offloaded_step():
    def loss(w, x):
        for _ in range(5):
            x = jnp.tanh(x @ w) * jnp.exp(jnp.full((3, 4), 0.1))
        return x.sum()

    step, args = jax.value_and_grad(loss, (0, 1)), (normal(4, 4) / 2, normal(3, 4))
    outer = lambda f: jax.grad(lambda *a: (f(*a)[1][0] ** 2).sum())(*args)
    fused = jaxfuse.fuse(step, passes=[Offload()], strict=True)
    assert_same(outer(fused), outer(jax.jit(step)))
    assert "host" in messages(fused, *args, kind="applied")
