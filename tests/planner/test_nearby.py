import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, messages, normal

import jaxfuse
from jaxfuse.cost.compiled import peak_bytes

LIMIT = 150_000
W = normal(8, 8) / 3
step = jax.grad(lambda w, x: jnp.sin(jax.nn.logsumexp(x @ w @ x.T, 0)).sum())


@pytest.fixture(scope="module")
def fused():
    fused = jaxfuse.fuse(step, memory_limit=LIMIT, strict=True)
    fused(W, normal(256, 8))
    return fused


@pytest.mark.parametrize(("rows", "is_near"), [(224, True), (301, True), (512, True), (32, False)])
def test_a_new_length_starts_from_the_nearest_plan_and_keeps_the_limit(fused, rows, is_near):
    x = normal(rows, 8)
    assert_same(fused(W, x), jax.jit(step)(W, x))
    assert peak_bytes(fused.lower(W, x).compile()) <= LIMIT
    assert ("nearest shapes" in messages(fused, W, x, kind="applied")) == is_near


def test_a_length_that_cannot_fit_still_raises():
    fused = jaxfuse.fuse(lambda x: jnp.sin(x).cumsum(), memory_limit=5000)
    fused(normal(400))
    with pytest.raises(jaxfuse.MemoryLimitError):
        fused(normal(800))


def test_the_longest_length_may_lack_a_slice_and_tiles_leave_no_rows_over():
    positions = normal(256, 8)
    grad = jax.grad(lambda w, x: jnp.sin(jnp.tanh((x + positions[: len(x)]) @ w) @ w.T).sum())
    w, fused = normal(8, 512), jaxfuse.fuse(grad, memory_limit=400_000, strict=True)
    fused(w, normal(256, 8))
    assert_same(fused(w, x := normal(210, 8)), jax.jit(grad)(w, x))
    applied = messages(fused, w, x, kind="applied")
    assert "nearest shapes" in applied
    assert 210 % int(re.findall(r"in (\d+) tiles", applied)[0]) == 0
