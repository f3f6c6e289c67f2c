"""Attention in many spellings, as blocks of `SkipMasked` and as the reference of `FuseAttention`'s kernel."""

import importlib.util
import math
import os
import subprocess
import sys
from functools import partial
from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, count, matches_jit, messages, normal
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxfuse
from benchmarks.experts import llm, masked
from benchmarks.workloads import place
from jaxfuse.cost.compiled import read_figures
from jaxfuse.ir import size, walk
from jaxfuse.kernels import attention as kernels

BLOCKS = [jaxfuse.SkipMasked("always")]
KERNEL = [jaxfuse.FuseAttention(backend="cudnn", interpret=True)]
TOKAMAX = [jaxfuse.FuseAttention(backend="mosaic", interpret=True)]
needs_tokamax = pytest.mark.skipif(not importlib.util.find_spec("tokamax"), reason="needs Tokamax")
BOTH = pytest.mark.parametrize("passes", [BLOCKS, KERNEL], ids=["blocks", "kernel"])

BATCH, LENGTH, HEADS, WIDTH = 2, 14, 4, 3
QKV = tuple(normal(BATCH, LENGTH, HEADS, WIDTH, seed=seed) for seed in range(3))
AT = np.arange(LENGTH)
# The second sequence is padded in front, so its first queries see no key.
REAL = jnp.stack([AT < 11, AT >= 9])
LEAST = jnp.finfo("float32").min


def causal():
    return jnp.tri(LENGTH, dtype=bool)


def plain(change, softmax=jax.nn.softmax):
    def attend(q, k, v, real):
        scores = change(jnp.einsum("bthd,bshd->bhts", q, k) / math.sqrt(WIDTH), real[:, None, None])
        return jnp.einsum("bhts,bshd->bthd", softmax(scores), v)

    return attend


def one_head(q, k, v):
    return jax.nn.softmax(jnp.where(AT[None] > AT[:, None], -jnp.inf, q @ k.T * 0.5)) @ v


def keys_first(q, k, v, real):
    scores = jnp.where(causal().T, jnp.einsum("bshd,bthd->bhst", k, q), -1e9)
    return jnp.einsum("bshd,bhst->bthd", v, jax.nn.softmax(scores, 2))


def written_out(scores):
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True)


def in_equinox(q, k, v, real):
    attend = partial(eqx.nn._attention.dot_product_attention, mask=causal())
    return jax.vmap(jax.vmap(attend, 1, 1))(q, k, v)


def as_in_transformers(q, k, v, real):
    ahead = nn.make_causal_mask(jnp.ones((1, 20), bool), dtype=bool)[:, :, :LENGTH, :LENGTH]
    mask = nn.combine_masks(
        jnp.broadcast_to(real[:, None, None].astype(int), (BATCH, 1, LENGTH, LENGTH)), ahead
    )
    bias = lax.select(mask > 0, jnp.full(mask.shape, 0.0), jnp.full(mask.shape, LEAST))
    weights = nn.dot_product_attention_weights(q, k, bias)
    weights = jnp.einsum("...hqk,h->...hqk", weights, jnp.ones((2, HEADS), int)[1])
    return jnp.einsum("...hqk,...khd->...qhd", weights, v)


def in_jax(**options):
    return lambda q, k, v, real: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], **options
    )


# Each with what a kernel is told.
SPELLINGS = {
    "where": (plain(lambda s, real: jnp.where(causal(), s, -1e30)), "causal"),
    "added": (plain(lambda s, real: s + (1.0 - causal()) * -1e9), "causal"),
    "a constant": (
        plain(lambda s, real: s + np.triu(np.full((LENGTH,) * 2, -np.inf, "f"), 1)),
        "causal",
    ),
    "written out": (plain(lambda s, real: jnp.where(causal(), s, LEAST), written_out), "causal"),
    "padded": (plain(lambda s, real: jnp.where(causal() & real, s, LEAST)), "causal, a mask"),
    "padded by a term": (plain(lambda s, real: s + jnp.where(real, 0, LEAST)), "a mask"),
    "documents": (plain(lambda s, real: jnp.where(real == real.mT, s, -1e30)), "a mask"),
    "strictly": (
        plain(lambda s, real: jnp.where(jnp.tri(LENGTH, k=-8, dtype=bool), s, -1e30)),
        "a mask",
    ),
    "keys first": (keys_first, "causal"),
    "vmap": (lambda q, k, v, real: jax.vmap(jax.vmap(one_head, 1, 1))(q, k, v), "causal"),
    "jax": (in_jax(is_causal=True), "causal"),
    "a window": (in_jax(is_causal=True, local_window_size=(3, 0)), "causal, a window"),
    "lengths": (
        lambda q, k, v, real: in_jax(key_value_seq_lengths=real.sum(1) - 5)(q, k, v, real),
        "lengths",
    ),
    "flax": (
        lambda q, k, v, real: nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(real)),
        "causal",
    ),
    "equinox": (in_equinox, "causal"),
    "transformers": (as_in_transformers, "causal, a mask"),
    "grouped": (
        lambda q, k, v, real: llm.causal_attention(q, jnp.arange(LENGTH), k[:, :, :2], v[:, :, :2]),
        "causal",
    ),
}
CAUSAL = SPELLINGS["where"][0]


def gradient(attend, argnums=(0, 1, 2)):
    return jax.value_and_grad(lambda *args: jnp.sin(attend(*args).astype(float)).sum(), argnums)


def without_scores(fun, *args, passes, heads=HEADS, **options):
    fused = matches_jit(fun, *args, passes=passes, **options)
    assert "attention" in messages(fused, *args, kind="applied")
    assert "attention" not in messages(fused, *args, kind="declined")
    if passes is BLOCKS:
        made = (var for eqn, _ in walk(fused.trace(*args).jaxpr) for var in eqn.outvars)
        assert not any(
            var.aval.shape.count(LENGTH) > 1 and size(var) >= heads * LENGTH**2 for var in made
        )
    return fused


@BOTH
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, passes):
    attend, told = SPELLINGS[name]
    fused = without_scores(gradient(attend), *QKV, REAL, passes=passes)
    assert passes is BLOCKS or messages(fused, *QKV, REAL, kind="applied").endswith(f"with {told}")


CAPPED = plain(lambda s, real: jnp.where(causal(), 2 * jnp.tanh(s / 2), -1e30))
BIASED = plain(
    lambda s, real: jnp.where(causal(), s - abs(AT[:, None] - AT) * normal(HEADS, 1, 1), -1e30)
)


@pytest.mark.parametrize(
    "passes", [BLOCKS, pytest.param(TOKAMAX, marks=needs_tokamax)], ids=["blocks", "tokamax"]
)
@pytest.mark.parametrize(
    "attend", [CAPPED, BIASED, as_in_transformers], ids=["cap", "bias", "padded"]
)
def test_a_cap_and_a_bias(attend, passes):
    without_scores(gradient(attend), *QKV, REAL, passes=passes)


@BOTH
@pytest.mark.parametrize("argnums", [None, 0, 2, (1, 2)])
def test_any_part_of_the_gradient(argnums, passes):
    without_scores(
        CAUSAL if argnums is None else gradient(CAUSAL, argnums), *QKV, REAL, passes=passes
    )


@BOTH
@pytest.mark.parametrize("name", ["jax", "transformers", "grouped"])
@pytest.mark.parametrize("wrap", ["checkpoint", "scan", "both"])
@pytest.mark.slow
def test_layers_under_scan_and_checkpoint(wrap, name, passes):
    def layers(x, weights, real):
        layer = lambda x, w: (x + SPELLINGS[name][0](x @ w[0], x @ w[1], x @ w[2], real), None)
        layer = layer if wrap == "scan" else jax.checkpoint(layer)
        return layer(x, weights[0])[0] if wrap == "checkpoint" else lax.scan(layer, x, weights)[0]

    without_scores(
        gradient(layers, (0, 1)), QKV[0], normal(2, 3, WIDTH, WIDTH) / 2, REAL, passes=passes
    )


@BOTH
def test_a_query_that_sees_no_key_keeps_jits_nan(passes):
    fused = without_scores(
        plain(lambda s, real: jnp.where(causal() & real, s, -jnp.inf)), *QKV, REAL, passes=passes
    )
    assert jnp.isnan(fused(*QKV, REAL)).any((2, 3)).sum() == 9


@pytest.mark.parametrize("name", ["where", "documents"])
def test_hidden_blocks_are_not_computed(name):
    q, k, v = QKV
    args = q, k, v.at[:, -1].set(jnp.nan), jnp.stack([AT < 7] * 2)
    assert jnp.isnan(jax.jit(SPELLINGS[name][0])(*args)).all()
    assert jnp.isfinite(jaxfuse.fuse(SPELLINGS[name][0], passes=BLOCKS)(*args)[:, :7]).all()


@BOTH
def test_narrow_inputs_whose_scores_are_taken_in_float32(passes):
    def attend(q, k, v, real):
        weights = nn.dot_product_attention_weights(q, k, mask=causal(), dtype=jnp.float32)
        return jnp.einsum("...hqk,...khd->...qhd", weights.astype(v.dtype), v)

    grad = lambda *args: gradient(attend)(*args)[1]
    without_scores(grad, *(x.astype(jnp.bfloat16) for x in QKV), REAL, passes=passes)


def masking(scores, real):
    return jnp.where(causal(), scores, -1e30)


def dropped(scores):
    return jax.nn.softmax(scores) * jax.random.bernoulli(jax.random.key(0), 0.9, scores.shape)


def with_entropy(q, k, v, real):
    weights = jax.nn.softmax(masking(jnp.einsum("bthd,bshd->bhts", q, k), real))
    return jnp.einsum("bhts,bshd->bthd", weights, v) + (weights**2).mean()


@jax.custom_vjp
def halving(x):
    return x


halving.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


def with_frozen_total(scores):
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    return weights / lax.stop_gradient(weights.sum(-1, keepdims=True))


def with_other_gradient(q, k, v, real):
    @jax.custom_vjp
    def weigh(p, v, k):
        return jnp.einsum("bhts,bshd->bthd", p, v)

    def backward(saved, g):
        p, k = saved
        return jnp.einsum("bthd,bshd->bhts", g, k), jnp.einsum("bhts,bthd->bshd", p, g), None

    weigh.defvjp(lambda p, v, k: (weigh.fun(p, v, k), (p, k)), backward)
    return weigh(jax.nn.softmax(masking(jnp.einsum("bthd,bshd->bhts", q, k), real)), v, k)


@BOTH
@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (plain(masking, dropped), "as by dropout"),
        (with_entropy, "reads the scores, the probabilities"),
        (plain(lambda s, real: jnp.where(causal(), s, -5.0)), "too mild"),
        (plain(lambda s, real: jnp.tanh(masking(s, real))), "after they are masked"),
        (plain(lambda s, real: masking(halving(s), real)), "can't be proved"),
        (plain(masking, with_frozen_total), "can't be proved"),
        (with_other_gradient, "can't be proved"),
        (
            lambda q, k, v, real: plain(lambda s, _: masking(s + v[0, 0, :, :1, None], real))(
                q, k, v, real
            ),
            "reduce_sum",
        ),
    ],
    ids=[
        "dropout",
        "entropy",
        "mild",
        "capped late",
        "custom VJP",
        "frozen",
        "other",
        "trained bias",
    ],
)
def test_what_is_not_plain_attention_is_declined(attend, reason, passes):
    fused = matches_jit(gradient(attend), *QKV, REAL, passes=passes)
    assert reason in messages(fused, *QKV, REAL, kind="declined")
    assert "attention" not in messages(fused, *QKV, REAL, kind="applied")


@BOTH
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_each_device_runs_its_own_sequences_and_heads(kind, passes):
    mesh = jax.make_mesh((2, 2), ("d", "m"), (kind,) * 2)
    on = lambda x, *spec: jax.device_put(x, NamedSharding(mesh, P(*spec)))
    attend = plain(lambda s, real: s + jnp.where(real, 0, LEAST))
    with jax.set_mesh(mesh):
        args = *(on(x, "d", None, "m") for x in QKV), on(REAL, "d")
        fun = lambda *args: gradient(attend)(*args)[1]
        fused = without_scores(fun, *args, passes=passes)
        assert not read_figures(fused.lower(*args).compile()).collectives


@BOTH
@pytest.mark.parametrize("checks", [True, False])
def test_inside_a_shard_map(checks, passes):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("d",))
    fun = lambda *args: gradient(SPELLINGS["padded"][0])(*args)[1]
    mapped = jax.shard_map(fun, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=checks)
    without_scores(mapped, *QKV, REAL, passes=passes)


@BOTH
def test_under_an_outer_gradient_it_declines(passes):
    fused = jaxfuse.fuse(CAUSAL, passes=passes, strict=True)
    assert_same(gradient(fused)(*QKV, REAL), gradient(CAUSAL)(*QKV, REAL))
    assert "attention" in messages(fused, *QKV, REAL, kind="applied")


def test_a_kernel_that_is_wrong_on_the_device_is_left_out():
    reference = jax.nn.dot_product_attention
    forgetful = lambda *args, **options: reference(*args, **options | {"is_causal": False})
    args = (*(normal(1, 20, 2, 5, seed=seed) for seed in range(3)),)
    fun = lambda *args: reference(*args, is_causal=True)
    with mock.patch.object(kernels.jax.nn, "dot_product_attention", forgetful):
        fused = matches_jit(fun, *args, passes=KERNEL)
    assert "differs from the plain equations" in messages(fused, *args, kind="declined")


@pytest.mark.parametrize("build", [masked.banded, masked.packed])
def test_by_default_a_cpu_skips_blocks_of_long_sequences(build):
    step, *args = build()
    fused = jaxfuse.fuse(step, donate=True, strict=True)
    assert messages(fused, *args, kind="applied").count("attention runs in blocks") == 2
    assert read_figures(fused.lower(*args).compile()).peak_bytes <= 104 << 20


def on_an_h100(mesh, dtype):
    shapes = [jax.ShapeDtypeStruct((2, 2048, heads, 64), dtype) for heads in (8, 2, 2)]
    return gradient(partial(jax.nn.dot_product_attention, is_causal=True)), place(shapes, mesh)


@needs_tokamax
def test_by_default_a_gpu_gets_the_kernel_and_no_buffer_of_scores(h100s):
    fun, args = on_an_h100(h100s(), jnp.bfloat16)
    fused = jaxfuse.fuse(fun, strict=True)
    assert "Mosaic kernel, with causal" in messages(fused, *args, kind="applied")
    assert read_figures(fused.lower(*args).compile()).temporary_bytes < 2 * 8 * 2048**2


@needs_tokamax
@pytest.mark.parametrize("shape", [(2, 1, 1, 2048), (1, 8, 2048, 2048)], ids=["padding", "heads"])
def test_a_mask_of_any_shape_compiles_for_a_gpu(h100s, shape):
    _, qkv = on_an_h100(mesh := h100s(), jnp.bfloat16)
    fun = gradient(lambda q, k, v, mask: jax.nn.dot_product_attention(q, k, v, mask=mask))
    args = *qkv, place(jax.ShapeDtypeStruct(shape, bool), mesh)
    assert "mosaic_gpu" in jaxfuse.fuse(fun, strict=True).lower(*args).compile().as_text()


@needs_tokamax
def test_tokamax_is_imported_before_the_first_call_is_traced():
    program = "import sys, jaxfuse; jaxfuse.fuse(abs); print('tokamax' in sys.modules)"
    for platforms in "cpu", "":
        env = os.environ | {"JAX_PLATFORMS": platforms}
        printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
        assert printed.strip() == str(not platforms)


def test_no_kernel_lowers_a_type(h100s):
    fun, args = on_an_h100(h100s(), jnp.float32)
    fused = jaxfuse.fuse(fun, passes=[jaxfuse.FuseAttention("always")], strict=True)
    assert "written in float32" in messages(fused, *args, kind="declined")
    assert not count(fused, *args, name="pallas_call")
