"""Work is priced by what it is, so the planner neither repeats nor claims what it shouldn't."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from helpers import count, messages, normal

import jaxfuse
from jaxfuse.cost import estimate
from jaxfuse.cost.target import CPU, H100
from jaxfuse.ir import inline_calls


def seconds(fun, target, dtype="float32", shape=(4096, 4096)):
    return estimate(
        inline_calls(jax.make_jaxpr(fun)(jax.ShapeDtypeStruct(shape, dtype))), target
    ).seconds


@pytest.mark.parametrize(
    ("dtype", "options", "least", "most"),
    [
        ("bfloat16", {"preferred_element_type": "float32"}, 1, 1.1),
        ("int8", {"preferred_element_type": "int32"}, 0.4, 1),
        ("float32", {}, 1.5, 2.5),
        ("float32", {"precision": "high"}, 1.5, 2.5),
        ("float32", {"precision": "highest"}, 10, 20),
        ("float32", {"precision": "BF16_BF16_F32"}, 1, 1.1),
        ("float32", {"precision": "BF16_BF16_F32_X6"}, 5, 7),
        ("complex64", {}, 6, 10),
    ],
)
def test_a_product_on_a_gpu_against_one_in_bfloat16(dtype, options, least, most):
    square = lambda x, **options: jnp.dot(x, x, **options)
    ratio = seconds(partial(square, **options), H100, dtype) / seconds(square, H100, "bfloat16")
    assert least <= ratio <= most


@pytest.mark.parametrize("target", [CPU, H100], ids=lambda each: each.name)
def test_a_sort_is_priced_by_the_length_of_its_rows(target):
    short, long = (seconds(jnp.sort, target, shape=(2**24 // n, n)) for n in (2**6, 2**18))
    assert long / short == pytest.approx(3, rel=0.1) and short > 5 * seconds(jnp.negative, target)


@pytest.mark.parametrize(
    ("fun", "name", "is_repeated"),
    [
        (jnp.sort, "sort", False),
        (lambda s: jax.lax.igamma(2.0, s * s), "igamma", False),
        (jnp.tanh, "tanh", True),
    ],
)
def test_by_default_only_cheap_work_is_done_twice(fun, name, is_repeated):
    step = jax.value_and_grad(lambda w, x: jnp.sqrt(((fun(x @ w) @ w.T) ** 2).mean()))
    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((16, 64), (2**20, 16))]
    assert count(jaxfuse.fuse(step, strict=True), *args, name=name) == 1 + is_repeated


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_constant_predicate_is_no_gain(is_constant):
    def loss(w, x, ddof):
        return jnp.tanh(x @ w).std(ddof=0 if is_constant else ddof)

    fused = jaxfuse.fuse(jax.value_and_grad(loss), passes=[jaxfuse.SelectToCond("always")])
    args = normal(8, 8), normal(64, 8), jnp.array(0)
    assert ("moved the work" in messages(fused, *args, kind="applied")) != is_constant


def test_the_estimate_drops_what_a_constant_discards():
    chosen = lambda x: jnp.where(jnp.float32(3) - 4 > 0, x @ x, -x)
    assert seconds(chosen, CPU) == seconds(jnp.negative, CPU)
