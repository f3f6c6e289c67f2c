"""The CPU's `Target` record beside this machine. Only the ratios among its figures decide anything."""

import statistics

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.measure import MIB, Result, entrant, jit, race
from jaxfuse.cost.target import CPU

_WITHIN = "<= 3x"


def seconds(step, state, wrap=jit):
    return statistics.median(race({"": entrant(wrap(step), state)}, rounds=9, calls=1)[""])


def beside(figure, recorded, measured):
    return Result(
        figure, recorded, measured, max(recorded / measured, measured / recorded), _WITHIN
    )


def results():
    square, large = jnp.full((1024, 1024), 1e-3), jnp.ones(32 * MIB)
    rate = 2 * 1024**3 / seconds(lambda x: x @ square, square)
    yield beside("product GFLOP/s: record, here", CPU.product_flops["F32"] / 1e9, rate / 1e9)
    in_place = seconds(lambda x: x + 1, large)
    yield beside("memory GB/s", CPU.bandwidth / 1e9, 2 * large.nbytes / in_place / 1e9)
    mapping = seconds(lambda x: x + 1, large, wrap=jax.jit) - in_place
    yield beside("mapping GB/s", CPU.mapping_bandwidth / 1e9, large.nbytes / mapping / 1e9)
    trip = lambda i, x: lax.cond(x[0, 0] > i, lambda: x @ x, lambda: x.T)
    looped = seconds(lambda x: lax.fori_loop(0, 1000, trip, x), jnp.ones((32, 32))) / 1000
    yield beside("cond, microseconds", CPU.branch_seconds * 1e6, looped * 1e6)
