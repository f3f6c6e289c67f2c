"""Programs on which skipping rows went wrong, each beside a twin on which it is legal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated.forced import SkipAsOnAGpu
from helpers import matches_jit, messages, normal
from jax import lax

import jaxfuse

ROWS = 24
X, Y, W, V = normal(ROWS, 5), normal(ROWS, 5, seed=1), normal(5, 5) / 2, normal(5, 5, seed=1) / 2
KEEP, OTHER = (jnp.arange(ROWS)[:, None] % n == 1 for n in (4, 3))
SKIP = jaxfuse.SkipMasked("always")


def masks_used(fun, *args, skip=SKIP):
    """After comparing with `jit`."""
    fused = matches_jit(fun, *args, passes=[skip])
    return messages(fused, *args, kind="applied").count("depend on a mask")


def select(index, *cases):
    return lax.select_n(jnp.broadcast_to(index, X.shape), *cases)


@pytest.mark.parametrize("skip", [SKIP, SkipAsOnAGpu()], ids=["loop", "branch"])
@pytest.mark.parametrize("at", [0, 2])
def test_an_index_out_of_range_keeps_its_row(at, skip):
    fun = lambda x, w, index: select(index, *(x @ w if n == at else n * x for n in range(3)))
    index = jnp.ones((ROWS, 1), int).at[-3:, 0].set(jnp.array([-1, 3, at]))
    assert masks_used(fun, X, W, index, skip=skip) == 1


@pytest.mark.parametrize("cases", [2, 3])
def test_an_index_that_also_steers_a_select_of_fewer_cases(cases):
    def fun(x, w, index):
        h = x @ w
        return select(index, x, h, -x), select(index, *(x, h, 2 * x)[:cases])

    assert masks_used(fun, X, W, jnp.where(KEEP, 1, 2)) == 1


def test_an_index_that_is_a_negated_bool():
    fun = lambda x, w, keep: select((~keep).astype(int), x @ w, x, -x)
    assert masks_used(fun, X, W, KEEP) == 1


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older JAX lowers no barrier of a token")
def test_a_mask_that_is_made_beside_a_token():
    fenced = lambda keep: lax.optimization_barrier((lax.create_token(), keep))[1]
    assert masks_used(lambda x, w, keep: jnp.where(fenced(keep), x @ w, 0), X, W, KEEP) == 1


@pytest.mark.parametrize("merges", [True, False])
def test_a_body_that_merges_the_rows_with_another_axis(merges):
    @jax.checkpoint
    def body(x, w):
        pairs = jnp.stack([x, 2 * x], 1)
        return jnp.tanh((pairs.reshape(-1, 5) if merges else pairs) @ w).reshape(ROWS, 10)

    assert masks_used(lambda x, w, keep: jnp.where(keep, body(x, w), 0), X, W, KEEP) == (not merges)


def test_zero_times_infinity_does_not_steer_a_select_to_a_skipped_row():
    def fun(x, w, v, weights, scale):
        picked = jnp.where((weights * scale).astype(bool)[:, None], x @ w, x)
        return picked, ((x @ v).sum(1) * weights).sum()

    assert masks_used(fun, X, W, V, KEEP[:, 0] * 1.0, jnp.full(ROWS, jnp.inf)) == 2


@pytest.mark.parametrize("is_literal", [True, False])
def test_a_literal_array_with_rows(is_literal):
    option, table = "jax_use_simplified_jaxpr_constants", np.asarray(Y)
    if option not in jax.config.values:
        pytest.skip("this JAX has no literal arrays")
    fun = lambda x, w, keep: jnp.where(keep, lax.add(x @ w, table), 0)
    before = jax.config.values[option]
    jax.config.update(option, is_literal)
    try:
        assert masks_used(fun, X, W, KEEP) or is_literal
    finally:
        jax.config.update(option, before)


@pytest.mark.parametrize("overlaps", [True, False])
def test_a_loop_does_not_redo_the_work_of_another_mask_on_its_skipped_rows(overlaps):
    def fun(x, y, w, wide, keep, other):
        h = jnp.exp(x @ w)
        logs = jnp.log(h) * keep
        both = jnp.broadcast_to(logs[:, None], (ROWS, 2, 5))
        second = jnp.einsum("nd,dhe->nhe", y, wide) + (both if overlaps else logs.sum())
        return jnp.where(keep, h, y), jnp.where(other[..., None], second, 0)

    assert masks_used(fun, X, Y, W, normal(5, 2, 5), KEEP, OTHER) == 2 - overlaps


@pytest.mark.parametrize("waits", [True, False])
def test_a_quotient_of_one_mask_that_waits_for_the_loop_of_another(waits):
    def fun(x, y, w, v, keep, other):
        first, second = (x @ w) * keep[:, None], (y @ v) * other[:, None]
        quotient = other / (2 + jnp.sin(first if waits else x).mean())
        return first, (jnp.cos(second.mean(0) + x) @ w) * keep[:, None], quotient

    assert masks_used(fun, X, Y, W, V, KEEP[:, 0], OTHER[:, 0]) == 2 - waits
