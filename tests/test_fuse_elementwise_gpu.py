"""The pass for a GPU: compiled for an H100 that isn't there, and run if there is a GPU."""

import re
import types

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import TRITON, count, matches_jit, messages, needs_mosaic, normal
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfuse
from jaxfuse import compat
from jaxfuse.kernels.build import Unsupported, choose_backend
from jaxfuse.kernels.mosaic import Mosaic
from jaxfuse.kernels.triton import Triton
from jaxfuse.passes.fuse_elementwise import FuseElementwise
from jaxfuse.report.hlo import read_figures

KERNEL = "elementwise_kernel"
OPTIMIZERS = "sgd", "adam", "adamw", "lion", "rmsprop"
both_backends = pytest.mark.parametrize(
    "backend", [pytest.param("mosaic", marks=needs_mosaic), TRITON]
)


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
    assert read_figures(compiled).temporary_bytes < 2**16


@both_backends
def test_every_operation_compiles(h100s, backend):
    lacking = {"mosaic": Mosaic, "triton": Triton}[backend].lacks
    unary = "abs cbrt ceil cos erf exp exp2 expm1 floor log log1p logistic neg rsqrt sign sin"
    functions = [getattr(lax, n) for n in f"{unary} sqrt tan tanh".split() if n not in lacking]

    def everything(x, half, small, flag, column):
        y = sum(f(x) for f in functions) + lax.atan2(x, half.astype(x.dtype)) + x**-3
        mask = (jnp.isfinite(y) & ~flag) | (small != 3) ^ (column >= 0)
        z = jnp.where(mask, 1.0, jnp.clip(y, -1, column))
        whole = (jnp.abs(small * 2) + jnp.sign(small)) ^ z.astype(jnp.int8)
        return half * z.astype(half.dtype), whole, mask, z.astype(jnp.uint32), z.sum()

    sharding = NamedSharding(h100s(), P())
    shapes = [((3, 43), d) for d in ("float32", "bfloat16", "int8", "bool")] + [((3, 1), "float32")]
    args = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in shapes]
    fused = jaxfuse.fuse(everything, passes=[FuseElementwise("always", backend)], strict=True)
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
        return update(optax.sgd(1e-3))(state, [x @ x for x in xs])

    args = abstract_state(optax.sgd(1e-3), [(64, 64)] * 16, h100s())
    fused = fused_with(step)
    assert count(fused, *args, name=KERNEL) == 0
    assert "peak memory" in messages(fused, *args, kind="declined")


def test_the_back_end_follows_the_device():
    gpu = lambda capability: types.SimpleNamespace(compute_capability=capability, device_kind="X")
    newest = Mosaic if compat.HAS_MOSAIC_GPU else Triton
    assert type(choose_backend("auto", False, gpu("10.0"))) is newest
    if compat.HAS_TRITON:
        assert type(choose_backend("auto", False, gpu("8.0"))) is Triton
    else:
        with pytest.raises(Unsupported, match="Triton"):
            choose_backend("auto", False, gpu("8.0"))
    for name, capability in [("mosaic", "8.0"), ("auto", "7.5"), ("auto", "gfx942")]:
        with pytest.raises(Unsupported):
            choose_backend(name, False, gpu(capability))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize("backend", ["auto", TRITON])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_on_a_gpu(name, backend):
    tx = getattr(optax, name)(0.1)
    shapes = (), (3,), (1154,), (512, 300)
    params, grads = ([normal(*shape, seed=seed) for shape in shapes] for seed in (0, 1))
    args = (params, tx.init(params)), grads
    fused = matches_jit(update(tx), *args, passes=[FuseElementwise("always", backend)], donate=True)
    assert count(fused, *args, name=KERNEL)
