"""The pass for a GPU: compiled for an H100 that isn't there."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import BACKENDS, assert_same, count, messages, normal
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfuse
from benchmarks import never_worse, workloads
from jaxfuse import FuseElementwise
from jaxfuse.cost.compiled import read_figures
from jaxfuse.kernels.mosaic import Mosaic
from jaxfuse.kernels.triton import Triton

KERNEL = "elementwise_kernel"
OPTIMIZERS = "sgd", "adam", "adamw", "lion", "rmsprop"
both_backends = pytest.mark.parametrize("backend", BACKENDS)


def update(tx):
    def step(state, grads):
        updates, moments = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    return step


def abstract_state(tx, shapes, mesh, spec=None):
    def placed(x):
        sharding = NamedSharding(mesh, spec if spec and x.ndim else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return jax.tree.map(placed, ((params, jax.eval_shape(tx.init, params)), params))


def fused_with(fun, *options):
    return jaxfuse.fuse(fun, passes=[FuseElementwise(*options)], donate=True, strict=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_compile_to_one_kernel_in_place(h100s, name, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    tx = getattr(optax, name)(1e-3)
    args = abstract_state(tx, [(256, 1024), (128,)], h100s())
    compiled = fused_with(update(tx), "always").lower(*args).compile()
    assert re.search(r"\.entry jaxfuse_\w+_x2_", capfd.readouterr().out)
    assert " copy(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**16


EVERY_OPERATION = [((3, 43), dtype) for dtype in ("float32", "bfloat16", "int8", "bool")]
EVERY_OPERATION += [((3, 1), "float32")]


def every_operation(backend):
    lacking = {"mosaic": Mosaic, "triton": Triton}[backend].lacks
    unary = "abs cbrt ceil cos erf exp exp2 expm1 floor log log1p logistic neg rsqrt sign sin"
    functions = [getattr(lax, n) for n in f"{unary} sqrt tan tanh".split() if n not in lacking]

    def everything(x, half, small, flag, column):
        y = sum(f(x) for f in functions) + lax.atan2(x, half.astype(x.dtype)) + x**-3
        mask = (jnp.isfinite(y) & ~flag) | (small != 3) ^ (column >= 0)
        z = jnp.where(mask, 1.0, jnp.clip(y, -1, column))
        whole = (jnp.abs(small * 2) + jnp.sign(small)) ^ z.astype(jnp.int8)
        return half * z.astype(half.dtype), whole, mask, z.astype(jnp.uint32), z.sum()

    return everything


@both_backends
def test_every_operation_compiles(h100s, backend):
    args = workloads.place([jax.ShapeDtypeStruct(*each) for each in EVERY_OPERATION], h100s())
    fused = jaxfuse.fuse(every_operation(backend), passes=[FuseElementwise("always", backend)])
    assert not messages(fused, *args, kind="declined")
    assert count(fused, *args, name=KERNEL) == 1
    fused.lower(*args).compile()


@both_backends
def test_sharded_state_compiles_without_collectives(h100s, backend):
    tx = optax.sgd(1e-3, momentum=0.9)
    args = abstract_state(tx, [(4, 1024), (512,)], h100s(4), P("d"))
    fused = fused_with(update(tx), "always", backend)
    figures = read_figures(fused.lower(*args).compile())
    assert count(fused, *args, name=KERNEL) == figures.launches == 1
    assert not figures.collectives


def test_the_default_takes_many_small_leaves_and_equal_groups_share_a_kernel(h100s):
    tx = optax.sgd(1e-3)
    args = abstract_state(tx, [(128,)] * 32 + [(1024, 1024)], h100s())
    fused = fused_with(update(tx))
    lowered = fused.lower(*args)
    assert count(fused, *args, name=KERNEL) == 2
    assert lowered.as_text().count("stablehlo.custom_call @mosaic_gpu") == 1
    assert read_figures(lowered.compile()).launches == 3
    assert "bound by memory" in messages(fused, *args, kind="declined")


def test_the_default_leaves_a_few_leaves_to_xla(h100s):
    tx = optax.sgd(1e-3)
    args = abstract_state(tx, [(128,)] * 3, h100s())
    assert "too few" in messages(fused_with(update(tx)), *args, kind="declined")


def test_the_default_holds_no_gradients_that_would_raise_the_peak(h100s):
    def step(state, xs):
        return update(optax.sgd(1e-3))(
            state, lax.cond(xs[0][0, 0] > 0, lambda: [x @ x for x in xs], lambda: xs)
        )

    args = abstract_state(optax.sgd(1e-3), [(64, 64)] * 16, h100s())
    fused = fused_with(step)
    assert count(fused, *args, name=KERNEL) == 0
    assert "peak memory" in messages(fused, *args, kind="declined")


def assert_not_worse(compared, kernels):
    assert bool(compared) == kernels
    if compared:
        before, after = compared
        assert after.launches < before.launches
        assert after.peak_bytes <= 1.02 * before.peak_bytes


@pytest.mark.parametrize("nesting", never_worse.NESTINGS)
def test_the_default_is_not_worse_in_any_nesting(h100s, nesting):
    h100s()
    compared = never_worse.compare(nesting, *never_worse.update(optax.adam(1e-3), leaves=8))
    assert_not_worse(compared, kernels=not nesting.startswith("under"))


@pytest.mark.parametrize(
    ("gradient", "shape", "kernels"),
    [
        pytest.param(lambda x: x.sum(0), (256, 128), True, id="long sum"),
        pytest.param(lambda x: x.reshape(-1), (4, 32), True, id="reshape"),
        pytest.param(lambda x: x.sum(0), (4, 128), False, id="short sum"),
        pytest.param(lambda x: x.sum(0), (4100, 16), False, id="split sum"),
        pytest.param(lambda x: x.T @ x, (256, 64), False, id="product"),
        pytest.param(lambda x: x.T, (32, 64), False, id="transpose"),
    ],
)
def test_the_default_leaves_xla_the_updates_that_it_fuses_with_gradients(
    h100s, gradient, shape, kernels
):
    def step(state, xs):
        return [w - 0.1 * gradient(x) for w, x in zip(state[0], xs)], state[1]

    x, ballast = jax.ShapeDtypeStruct(shape, "float32"), jax.ShapeDtypeStruct((2**24,), "float32")
    args = workloads.place((([jax.eval_shape(gradient, x)] * 8, ballast), [x] * 8), h100s())
    assert_not_worse(never_worse.compare("outermost", step, *args), kernels)


def test_the_default_leaves_xla_the_slices_of_a_loop(h100s):
    def step(params, stacked):
        descend = lambda params, grads: ([w - 0.1 * g for w, g in zip(params, grads)], None)
        return lax.scan(descend, params, stacked)[0]

    shaped = lambda *shape: [jax.ShapeDtypeStruct(shape, "float32")] * 8
    args = workloads.place((shaped(1024), shaped(4, 1024)), h100s())
    assert "computes its operands" in messages(fused_with(step), *args, kind="declined")


@pytest.mark.parametrize(("width", "conds"), [(768, False), (4096, True)])
def test_only_dear_layers_are_worth_a_cond(h100s, width, conds):
    def loss(weights, x, flags):
        for w, flag in zip(weights, flags):
            x = jnp.where(flag, x + jnp.tanh(x @ w), x)
        return (x**2).mean()

    square, flags = jax.ShapeDtypeStruct((width,) * 2, "float32"), jax.ShapeDtypeStruct((2,), bool)
    args = workloads.place(([square] * 2, square, flags), h100s())
    assert bool(count(jaxfuse.fuse(jax.grad(loss), strict=True), *args, name="cond")) == conds


@both_backends
@pytest.mark.parametrize("platforms", [("cpu", "cuda"), ("cuda", "tpu", "cpu"), ("cpu",)], ids=str)
def test_a_program_with_kernels_exports_for_other_platforms(h100s, backend, platforms):
    tx = optax.adam(0.1)
    shapes = abstract_state(tx, [(128, 128)] * 8, h100s())
    fused = jaxfuse.fuse(update(tx), passes=[FuseElementwise(backend=backend)], strict=True)
    assert count(fused, *shapes, name=KERNEL) == 1
    exported = jax.export.export(fused, platforms=platforms)(*shapes)
    # `jax.export` refuses Triton's custom call.
    assert ("mosaic_gpu" in exported.mlir_module()) == (backend == "mosaic" and "cuda" in platforms)

    params = [normal(128, 128, seed=seed) for seed in range(8)]
    args = (params, tx.init(params)), params[::-1]
    expected = jax.jit(update(tx))(*args)
    assert_same(exported.call(*args), expected)
    on_a_cpu = jax.jit(jaxpr_as_fun(fused.trace(*shapes).jaxpr))
    assert_same(on_a_cpu(*jax.tree.leaves(args)), jax.tree.leaves(expected))
