"""Attention that a rewrite would get wrong, each beside a twin that is rewritten. All axes are as long."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, messages, normal
from jax import lax

import jaxfuse

BLOCKS = [jaxfuse.SkipMasked("always")]
KERNEL = [jaxfuse.FuseAttention(backend="cudnn", interpret=True)]
TOKAMAX = [jaxfuse.FuseAttention(backend="mosaic", interpret=True)]
needs_tokamax = pytest.mark.skipif(not importlib.util.find_spec("tokamax"), reason="needs Tokamax")

N = 4
Q, K, V = QKV = tuple(normal(N, N, N, seed=seed) for seed in range(3))
CAUSAL = np.tri(N, dtype=bool)
# Padding in front, so that some queries see no key.
REAL = jnp.asarray(np.arange(N) >= np.array([0, 3, 1, 0])[:, None, None])
LEAST = jnp.finfo("float32").min


def causal(scores, fill=-1e9):
    return jnp.where(jnp.tri(N, dtype=bool), scores, fill)


def attention(change=causal, after=lambda weights: weights):
    return lambda q, k, v, *more: after(jax.nn.softmax(change(q @ k.mT, *more))) @ v


def with_gradients(attend):
    def fun(q, k, v, *more):
        out, pull_back = jax.vjp(lambda *varied: attend(*varied, *more), q, k, v)
        return out, pull_back(k.astype(out.dtype))

    return fun


def rewritten(passes, fun, *args):
    """Whether it is. If so, it must match `jit`."""
    fused = jaxfuse.fuse(fun, passes=passes, strict=True)
    if acted := "attention" in messages(fused, *args, kind="applied"):
        assert_same(fused(*args), jax.jit(fun)(*args))
    return acted


def cast(*dtypes):
    return [x.astype(dtype) for x, dtype in zip(QKV, dtypes)]


@pytest.mark.parametrize(
    "change",
    [lambda s, m: jnp.where(m, s, -jnp.inf), lambda s, m: s + jnp.where(m, 0, -jnp.inf)],
    ids=["where", "add"],
)
def test_only_a_query_that_sees_no_key_puts_a_nan_in_the_gradient(change):
    assert rewritten(KERNEL, with_gradients(attention(change)), *QKV, REAL & CAUSAL)


@pytest.mark.parametrize(("term", "is_legal"), [(-1e9, False), (-1e30, True)])
def test_a_term_must_swallow_the_scores_of_a_query_that_sees_no_key(term, is_legal):
    attend = attention(lambda s, m: s * 50 + jnp.where(m, 0, term))
    assert rewritten(KERNEL, attend, *QKV, REAL & CAUSAL) == is_legal


def test_a_term_before_the_scale_may_hide_keys():
    term = jnp.where(REAL, 0, LEAST)
    assert not rewritten(BLOCKS, attention(lambda s, x: causal((s + x) / 2)), *QKV, term)
    assert rewritten(BLOCKS, attention(lambda s, x: causal(s / 2 + x)), *QKV, term)


@needs_tokamax
def test_for_tokamax_a_bias_beside_a_mask_must_hide_no_key():
    def alibi(scores):
        slopes, at = 2.0 ** (-8 * jnp.arange(N) / N), jnp.arange(N)
        return causal(scores - slopes[:, None, None] * abs(at[:, None] - at))

    term = jnp.where(REAL, 0, LEAST)
    assert not rewritten(TOKAMAX, attention(lambda s, x: causal(s + x)), *QKV, term)
    assert rewritten(TOKAMAX, attention(alibi), *QKV)


@needs_tokamax
def test_huge_biases_keep_their_order_for_tokamax():
    term = jnp.where(REAL, 0, -1e30) + jnp.where(CAUSAL, 0, -1e30)
    assert rewritten(TOKAMAX, attention(jnp.add), *QKV, term)


def test_a_bias_in_float16_hides_keys_sooner():
    least = jnp.finfo("float16").min
    attend = attention(lambda s, x: causal(s + x, least))
    assert rewritten(BLOCKS, attend, *cast(*["float16"] * 3), jnp.where(REAL, 0, least))


def test_a_cast_to_float8_is_no_identity():
    through = lambda dtype: attention(after=lambda p: p.astype(dtype).astype(p.dtype))
    assert not rewritten(BLOCKS, through(jnp.float8_e4m3fn), *cast(*["bfloat16"] * 3))
    assert rewritten(BLOCKS, through(jnp.float16), *cast(*["bfloat16"] * 3))


def test_a_mask_may_overflow_in_a_cast():
    attend = attention(lambda s, m: jnp.where(m, s, np.float32(-1e9)).astype(s.dtype))
    assert rewritten(BLOCKS, attend, *cast(*["float16"] * 3), REAL & CAUSAL)
    assert not rewritten(KERNEL, attend, *cast(*["float16"] * 3), REAL & CAUSAL)
    assert rewritten(KERNEL, attend, *cast(*["bfloat16"] * 3), REAL & CAUSAL)


def test_scores_that_overflow_in_float16_keep_their_nan():
    attend = attention(lambda s: causal(s.astype("float32")))
    assert rewritten(BLOCKS, attend, *(abs(x * 300).astype("float16") for x in (Q, K)), V)


@pytest.mark.parametrize(("dtype", "is_legal"), [("float16", False), ("bfloat16", True)])
def test_a_scale_must_not_overflow_the_queries(dtype, is_legal):
    args = (x.astype(dtype) for x in (Q * 1000, K / 1e5, V, jnp.array(100)))
    assert rewritten(KERNEL, attention(lambda s, x: causal(s * x, -jnp.inf)), *args) == is_legal


@pytest.mark.parametrize("narrow", [1, 2], ids=["keys", "values"])
def test_blocks_lower_no_factor(narrow):
    args = cast(*("bfloat16" if at == narrow else "float32" for at in range(3)))
    assert rewritten(BLOCKS, with_gradients(attention()), *args)


def test_each_product_keeps_its_precision():
    def attend(q, k, v):
        scores = jnp.matmul(q, k.mT, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)
        return jax.nn.softmax(causal(scores)) @ v

    assert rewritten(BLOCKS, attend, jnp.round(Q), jnp.round(K), V)


def test_a_kernel_rounds_only_a_result_that_the_step_rounds():
    def attend(dtype):
        weigh = lambda q, k, v: jnp.matmul(
            jax.nn.softmax(causal(q @ k.mT)), v, preferred_element_type="float32"
        )
        return with_gradients(lambda *args: weigh(*args).astype(dtype))

    assert not rewritten(KERNEL, attend("float32"), *cast(*["bfloat16"] * 3))
    assert rewritten(KERNEL, attend("bfloat16"), *cast(*["bfloat16"] * 3))


def test_logits_in_float64_stay_so():
    change = lambda s, m: jnp.where(m, s.astype("float64"), -1e300)
    attend = attention(change, lambda weights: weights.astype("float32"))
    with jax.enable_x64(True):
        assert rewritten(BLOCKS, attend, *QKV, REAL & CAUSAL)
        assert not rewritten(KERNEL, attention(), *cast(*["float64"] * 3))


@pytest.mark.parametrize(
    ("use", "is_legal"),
    [
        (lambda p, x, v: (p @ v, p.mT @ x), True),
        (lambda p, x, v: p @ (p.mT @ x), False),
        (lambda p, x, v: (p @ v, p.mT @ x[..., :2]), False),
        (lambda p, x, v: (p @ v.astype("bfloat16"), p.mT @ x), False),
    ],
    ids=["legal", "a cycle", "narrower", "more bits"],
)
def test_a_product_that_looks_like_the_gradient_of_the_values(use, is_legal):
    fun = lambda q, k, v: use(jax.nn.softmax(causal(q @ k.mT)), q, v)
    assert rewritten(BLOCKS, fun, *QKV) == is_legal


def test_two_attentions_claim_one_product():
    def fun(q, k, v):
        first, second = (jax.nn.softmax(causal(x @ k.mT)) for x in (q, v))
        return first @ second, second @ v

    assert rewritten(BLOCKS, fun, *QKV)


def test_a_slice_of_a_uniform_mask_stays_a_bool():
    none = lambda: ~(jnp.ones((9, 9)) > 0)[:N, :N]
    assert rewritten(BLOCKS, attention(lambda s: jnp.where(CAUSAL & none(), s, -1e9)), *QKV)


def test_an_empty_batch():
    attend = attention(lambda s, m: jnp.where(m, s, -jnp.inf))
    assert not rewritten(KERNEL, attend, *(x[:0] for x in (*QKV, REAL)))
    assert rewritten(KERNEL, attend, *QKV, REAL)


def test_an_explicit_mesh_of_one_device():
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:1])
    assert rewritten(BLOCKS, attention(), *jax.device_put(QKV, jax.NamedSharding(mesh, jax.P("d"))))


def test_under_strict_promotion():
    attend = attention(lambda s: jnp.where(CAUSAL[None], s, -1e9))
    args = cast(*["bfloat16"] * 3)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert rewritten(BLOCKS, with_gradients(attend), *args)
