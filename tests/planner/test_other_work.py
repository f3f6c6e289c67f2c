"""Limits on experts, transforms, solves and `pmap`, and what a missed one says."""

import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, matches_jit, messages, normal
from jax import lax

import jaxfuse
from benchmarks import workloads
from benchmarks.experts import patterns
from jaxfuse.cost.compiled import peak_bytes
from jaxfuse.cost.work import total_flops


def peak(step, *args):
    return peak_bytes(step.lower(*args).compile())


def test_experts_are_tiled_whatever_the_groups():
    step, state, (x, sizes) = patterns.ragged_experts(rows=510, width=8, hidden=256, abstract=False)
    limit = peak(jax.jit(step), state, (x, sizes)) // 6
    fused = matches_jit(step, state, (x, sizes), passes=None, memory_limit=limit)
    for other in [0] * 7 + [510], [100, 0, 0, 3, 1, 200, 0, 7]:
        args = state, (x, jnp.array(other))
        assert_same(fused(*args), jax.jit(step)(*args), before=state)


def test_experts_fit_a_gpu_for_little_more_work(h100s):
    step, *args = patterns.ragged_experts()
    args = workloads.place(args, h100s())
    fused = jaxfuse.fuse(step, donate=True, memory_limit="1GiB", strict=True)
    assert peak(fused, *args) <= 2**30
    before, after = (total_flops(each.trace(*args).jaxpr) for each in (jax.jit(step), fused))
    assert after <= 1.4 * before


def solved(h):
    return jnp.linalg.solve(jnp.tanh(h.reshape(-1, 16, 16)) / 32 + jnp.eye(16), h[:, :16, None])


def through(layer):
    return jax.grad(lambda w, x: jnp.sin(layer(x @ w)).sum()), normal(4, 256), normal(256, 4)


@pytest.mark.parametrize("layer", [lambda h: jnp.fft.irfft(jnp.fft.rfft(h) / 2), solved])
def test_transforms_and_solves_are_tiled(layer):
    step, *args = through(layer)
    limit = peak(jax.jit(step), *args) // 4
    assert peak(matches_jit(step, *args, passes=None, memory_limit=limit), *args) <= limit


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda h: jnp.fft.fft2(h).real, "fft needs all of it at once"),
        (lambda h: jnp.linalg.eigvalsh(h), "jaxfuse can't cut eigh into tiles"),
    ],
    ids=["fft", "eigh"],
)
def test_a_missed_limit_names_the_value_the_equation_and_the_line(layer, cause):
    step, *args = through(layer)
    with pytest.raises(jaxfuse.MemoryLimitError) as raised:
        jaxfuse.fuse(step, memory_limit="50KB", strict=True)(*args)
    assert re.search(
        rf"\[256,256\].*{cause}\n +test_other_work.py:\d+: \(lambda h", str(raised.value)
    )
    report = raised.value.report.to_dict()
    listed = sum(each["bytes"] for each in report["estimated_largest_buffers"])
    assert listed > raised.value.least_peak / 2
    assert "pass memory_limit" not in str(raised.value.report)


def test_pmap_code_takes_a_limit():
    def step(w, x):
        grads = jax.grad(lambda w: jnp.tanh(jnp.sin(x @ w) @ w.T / 16).mean())(w)
        return w - 0.1 * lax.pmean(grads, "batch")

    # As `flax.jax_utils.replicate` and another `pmap` leave them, on a mesh with other names.
    args = jax.pmap(lambda *args: args)(normal(4, 8, 512), normal(4, 256, 8))
    plain = jax.pmap(step, "batch")
    fused = jaxfuse.fuse(plain, memory_limit=(limit := peak(plain, *args) // 4), strict=True)
    assert_same(fused(*args), plain(*args), before=args[0])
    assert peak(fused, *args) <= limit and "tiles" in messages(fused, *args, kind="applied")
    with pytest.raises(jaxfuse.JaxfuseError, match=r"fuse\(jax.pmap"):
        jax.pmap(jaxfuse.fuse(step, memory_limit=limit), "batch")(*args)
