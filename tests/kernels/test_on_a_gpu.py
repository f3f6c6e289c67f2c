"""The tests that run on a GPU. `python -m benchmarks gpu` runs them, or set JAX_PLATFORMS=cuda,cpu."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import BACKENDS, assert_same, count, matches_jit, normal
from test_fuse_elementwise_gpu import EVERY_OPERATION, KERNEL, OPTIMIZERS, every_operation, update
from test_kernels import SHAPES, axpy, check

import jaxfuse
from jaxfuse import FuseElementwise
from jaxfuse.kernels.build import backends
from jaxfuse.kernels.primitive import kernel_scope
from jaxfuse.kernels.probe import require

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
both_backends = pytest.mark.parametrize("backend", BACKENDS)


@both_backends
def test_every_width_of_block_and_kind_of_broadcast(backend):
    [chosen] = backends(backend, False, jax.devices()[0])
    require(chosen, jax.devices())
    group, arguments, expected = axpy(SHAPES)
    with kernel_scope(chosen):
        check(group, chosen, arguments, expected)


@both_backends
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name, backend):
    tx = getattr(optax, name)(0.1)
    shapes = (), (3,), (1154,), (512, 300)
    params, grads = ([normal(*shape, seed=seed) for shape in shapes] for seed in (0, 1))
    args = (params, tx.init(params)), grads
    fused = matches_jit(update(tx), *args, passes=[FuseElementwise("always", backend)], donate=True)
    assert count(fused, *args, name=KERNEL)


@both_backends
def test_every_operation(backend):
    args = [(jnp.abs(normal(*shape)) + 0.5).astype(dtype) for shape, dtype in EVERY_OPERATION]
    fun = every_operation(backend)
    fused = matches_jit(fun, *args, passes=[FuseElementwise("always", backend)])
    assert count(fused, *args, name=KERNEL) == 1


def test_the_default_passes_train_as_jit_does():
    tx = optax.adamw(0.1)
    params, grads = ([normal(1024, seed=start + i) for i in range(32)] for start in (0, 32))
    fused, jitted = jaxfuse.fuse(update(tx), donate=True, strict=True), jax.jit(update(tx))
    expected = params, tx.init(params)
    state = jax.tree.map(jnp.copy, expected)
    assert count(fused, state, grads, name=KERNEL) == 2
    for _ in range(3):
        state, expected = fused(state, grads), jitted(expected, grads)
    assert_same(state, expected)


@pytest.mark.parametrize("backend", ["cudnn", "mosaic"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_attention_and_its_gradient(backend, is_padded):
    if backend == "mosaic":
        pytest.importorskip("tokamax")
    mask = (jnp.arange(512) >= jnp.array([0, 100])[:, None])[:, None, None] if is_padded else None
    attend = lambda *qkv: jax.nn.dot_product_attention(*qkv, mask=mask, is_causal=True)
    grad = jax.grad(lambda qkv: jnp.sin(attend(*qkv).astype(float)).sum())
    qkv = [
        normal(2, 512, heads, 64, seed=n, dtype=jnp.bfloat16) for n, heads in enumerate((4, 2, 2))
    ]
    fused = matches_jit(grad, qkv, passes=[jaxfuse.FuseAttention("always", backend)])
    assert "'s kernel" in str(fused.explain(qkv)).replace(" Mosaic", "")
