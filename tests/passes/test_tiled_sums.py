"""The tiles' shares of a sum don't become large totals that cancel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import equations, matches_jit, normal
from jax import lax

import jaxfuse

TRIPS, ROWS, TILED = 512, 8, [jaxfuse.TileRows(2)]


def summing(add, start):
    """Only the rows pass through the whole loop, so each tile runs it."""

    def step(x, noise):
        rows = jnp.abs(x)[:, :, None] * jnp.sign(x)[:, :, None] * jnp.ones(16)
        body = lambda total, n: (add(total, (rows + n)[:, ::-1, ::-1]), None)
        return lax.scan(body, start, noise)[0]

    return step


def loop_is_tiled(fused, *args):
    loops = equations(fused, *args, name="scan")
    return any(eqn.params["length"] == TRIPS and scope.parents for eqn, scope in loops)


@pytest.mark.parametrize(
    "add",
    [
        lambda total, rows: total + (rows.sum(0) - ROWS * 1e4),
        lambda total, rows: total + -ROWS * 1e4 + rows.sum(0),
    ],
    ids=["from the term", "from the total"],
)
def test_a_whole_term_cancels_on_each_trip(add):
    # Sixteenths, so that no single trip rounds.
    args = jnp.full((ROWS, 4), 1e4), jnp.round(16 * normal(TRIPS, 4, 16)) / 16
    assert loop_is_tiled(matches_jit(summing(add, jnp.zeros((4, 16))), *args, passes=TILED), *args)


def test_a_start_that_the_first_trip_cancels():
    args = jnp.zeros((ROWS, 4)), normal(TRIPS, 4, 16).at[0].set(2.0**20)
    step = summing(lambda total, rows: total + rows.sum(0), jnp.full((4, 16), -ROWS * 2.0**20))
    assert loop_is_tiled(matches_jit(step, *args, passes=TILED), *args)


@pytest.mark.parametrize("call", [lambda f: f, jax.checkpoint], ids=["bare", "checkpoint"])
def test_shares_are_not_rounded_before_they_cancel(call):
    x = jnp.repeat(jnp.array([9.0, -9.0]), ROWS // 2)[:, None] * jnp.ones(4)
    noise = normal(TRIPS, 4, 16) / 8
    add = call(lambda total, rows: total + rows.sum(0).astype(total.dtype))
    fused = jaxfuse.fuse(summing(add, jnp.zeros((4, 16), jnp.bfloat16)), passes=TILED, strict=True)
    exact = ROWS * np.float64(noise).sum(0)[::-1, ::-1]
    assert loop_is_tiled(fused, x, noise)
    assert np.abs(np.float64(fused(x, noise)) - exact).max() < 1e-2 * np.abs(exact).max()
