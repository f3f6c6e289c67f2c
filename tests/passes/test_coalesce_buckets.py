"""`CoalesceCollectives`: reductions are packed into flat buffers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, equations, findings, matches_jit, messages, normal
from jax import P, lax

import jaxfuse
from jaxfuse import CoalesceCollectives

PACKED = [CoalesceCollectives(bucket_bytes=1 << 20)]
either_typing = pytest.mark.parametrize("check_vma", [True, False])


def mapped(fun, mesh, check_vma=True):
    """`fun` on each device's row of every argument."""

    def local(*args):
        return jax.tree.map(lambda x: x[None], fun(*jax.tree.map(lambda x: x[0], args)))

    spec = P(mesh.axis_names)
    return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)


def leaves(*sizes):
    return [normal(4, size, seed=seed) for seed, size in enumerate(sizes)]


def sent(fused, *args, names=("psum", "psum_invariant")):
    return [eqn.invars[0].aval for name in names for eqn, _ in equations(fused, *args, name=name)]


def sizes(fused, *args, **options):
    return [aval.size for aval in sent(fused, *args, **options)]


def psum(tree):
    return lax.psum(tree, "d")


def packed(step):
    return jaxfuse.fuse(step, passes=PACKED, strict=True)


@either_typing
def test_leaves_of_every_kind(mesh, check_vma):
    tree = [normal(4, 2, 3), normal(4), normal(4, 0, 2)]
    tree += [(9 * x).astype(t) for t in (jnp.int32, jnp.complex64) for x in leaves(3, 5)]
    fused = matches_jit(mapped(psum, mesh, check_vma), tree, passes=PACKED)
    found = sorted((aval.dtype.name, aval.size) for aval in sent(fused, tree))
    assert found == [("complex64", 8), ("float32", 7), ("int32", 8)]
    assert "7 (124 bytes) before, 3 (124 bytes) after" in messages(fused, tree, kind="applied")


def test_the_default_packs_nothing(mesh):
    fused = matches_jit(mapped(psum, mesh), leaves(1, 2), passes=[CoalesceCollectives()])
    assert not findings(fused, leaves(1, 2), kind="applied")
    assert sizes(packed(mapped(psum, mesh)), leaves(1, 2)) == [3]


def test_a_leaf_over_the_cap_goes_alone(mesh):
    tree = leaves(4, 50, 5, 6, 3)
    fused = matches_jit(mapped(psum, mesh), tree, passes=[CoalesceCollectives(40)])
    assert sorted(sizes(fused, tree)) == [9, 9, 50]


def test_the_first_bucket_is_small(mesh):
    tree = [jax.ShapeDtypeStruct((4, 1 << 17), jnp.float32)] * 12
    fused = jaxfuse.fuse(mapped(psum, mesh), passes=[CoalesceCollectives(4 << 20)], strict=True)
    assert [size >> 17 for size in sizes(fused, tree)] == [2, 8, 2]


def test_gradients_are_packed_as_they_become_ready(mesh):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    step = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    args = [normal(n, n + 1) for n in (2, 3, 4, 5)], normal(4, 2)
    fused = matches_jit(step, *args, passes=[CoalesceCollectives(200)])
    assert sizes(fused, *args) == [30 + 20, 12 + 6]


@either_typing
def test_dependent_reductions_make_no_cycle(mesh, check_vma):
    def fun(a, b):
        first, second = psum(a), lax.pmax(b, "d")
        return lax.pmax(a * first, "d"), psum(b * second), psum(b), psum(a * first)

    fused = matches_jit(mapped(fun, mesh, check_vma), *leaves(2, 3), passes=PACKED)
    assert sizes(fused, *leaves(2, 3)) == [5, 5]
    assert sorted(sizes(fused, *leaves(2, 3), names=["pmax"])) == [2, 3]


@either_typing
def test_axes_and_operations_are_kept_apart(mesh, check_vma):
    grid = jax.sharding.Mesh(mesh.devices.reshape(2, 2), ("x", "y"))
    reductions = (lax.psum, lax.pmax, lax.pmin)
    fun = lambda tree: [f(tree, axes) for f in reductions for axes in ("x", "y", ("x", "y"))]
    fused = matches_jit(mapped(fun, grid, check_vma), leaves(2, 3), passes=PACKED)
    assert sizes(fused, leaves(2, 3), names=["psum", "psum_invariant", "pmax", "pmin"]) == [5] * 9


def test_groups_are_kept_apart(mesh):
    groupings = (None, [[0, 1], [2, 3]], [[0, 2], [1, 3]])
    fun = lambda tree: [lax.psum(tree, "d", axis_index_groups=groups) for groups in groupings]
    fused = matches_jit(mapped(fun, mesh, check_vma=False), leaves(2, 3), passes=PACKED)
    assert sizes(fused, leaves(2, 3)) == [5] * 3


@either_typing
def test_scatters(mesh, check_vma):
    def fun(a, b):
        tiled = lax.psum_scatter(a, "d", scatter_dimension=1, tiled=True)
        return tiled, lax.psum_scatter(b, "d")

    args = normal(4, 3, 8, 2), normal(4, 4, 5)
    fused = matches_jit(mapped(fun, mesh, check_vma), *args, passes=PACKED)
    assert sizes(fused, *args, names=["reduce_scatter"]) == [68]


def test_each_condition_has_its_own_buckets(mesh):
    def fun(tree, flags):
        maybe = lambda flag, part: lax.cond(flag, psum, lambda part: part, part)
        return maybe(flags[0], tree[:2]), maybe(flags[1], tree[2:4]), psum(tree[4:])

    args = leaves(1, 2, 3, 4, 5, 6), jnp.array([[True, False]] * 4)
    fused = matches_jit(mapped(fun, mesh, check_vma=False), *args, passes=PACKED)
    found = equations(fused, *args, name="psum")
    placed = sorted((eqn.invars[0].aval.size, scope.within("cond")) for eqn, scope in found)
    assert placed == [(3, True), (7, True), (11, False)]


@either_typing
def test_gradients_taken_outside(mesh, check_vma):
    step = mapped(lambda a, b: (psum(a * a) * a, psum(jnp.sin(b))), mesh, check_vma)
    total = lambda f: lambda *args: sum(jnp.cos(x).sum() for x in f(*args))
    gradient = lambda f: jax.jit(jax.grad(total(f), (0, 1)))(*leaves(2, 3))
    assert_same(gradient(fused := packed(step)), gradient(step))
    assert sizes(jax.jit(fused), *leaves(2, 3)) == [5]


@either_typing
def test_an_unused_result_adds_no_nan_to_a_gradient(mesh, check_vma):
    def fun(a):
        used, unused, constant = psum([a * a, jnp.sqrt(a - a), lax.stop_gradient(a)])
        return used * lax.pmax(constant, "d"), unused

    step = mapped(fun, mesh, check_vma)
    gradient = lambda f: jax.jit(jax.grad(lambda a: f(a)[0].sum()))(normal(4, 2))
    assert_same(gradient(fused := packed(step)), gradient(step))
    assert sizes(jax.jit(fused), normal(4, 2)) == [6]


def test_pmap():
    fused = matches_jit(jax.pmap(psum, "d"), leaves(2, 3), passes=PACKED)
    assert sizes(fused, leaves(2, 3)) == [5]


@pytest.mark.parametrize("bucket_bytes", [None, 1024])
def test_wire_dtype_narrows_only_floats(mesh, bucket_bytes):
    tree = [*leaves(2, 3), jnp.full((4, 2), 1001), jnp.ones((4, 2), jnp.float16)]
    step = mapped(psum, mesh)
    fused = jaxfuse.fuse(step, passes=[CoalesceCollectives(bucket_bytes, "bfloat16")], strict=True)
    assert {aval.dtype.name for aval in sent(fused, tree)} == {"bfloat16", "float16", "int32"}
    assert len(sent(fused, tree)) == (3 if bucket_bytes else 4)
    for actual, expected in zip(fused(tree), jax.jit(step)(tree)):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("bucket_bytes", 0, ValueError),
        ("bucket_bytes", 1.5, TypeError),
        ("wire_dtype", jnp.int8, ValueError),
        ("wire_dtype", "narrow", TypeError),
    ],
)
def test_bad_arguments(name, value, error):
    with pytest.raises(error, match=name):
        CoalesceCollectives(**{name: value})
