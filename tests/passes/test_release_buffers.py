import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from helpers import count, matches_jit, messages, normal

import jaxfuse
from benchmarks import workloads
from jaxfuse import ReleaseBuffers


def branches(x, weights):
    wide = [jnp.tanh(x @ w) for w in weights]
    return sum((h @ h.T @ x).sum() for h in wide)


def temporaries(step, *args, policy="profitable", **options):
    fused = jaxfuse.fuse(step, passes=[ReleaseBuffers(policy)], strict=True, **options)
    compiled = (each.lower(*args).compile() for each in (fused, jax.jit(step, **options)))
    return [each.memory_analysis().temp_size_in_bytes for each in compiled]


def test_branches_run_one_after_another():
    args = normal(32, 2), [normal(2, 32, seed=seed) for seed in range(3)]
    fused = matches_jit(branches, *args, passes=[ReleaseBuffers("always")])
    assert count(fused, *args, name="optimization_barrier") == 2


def test_that_shows_on_a_gpu(h100s):
    shape = lambda *dims: jax.ShapeDtypeStruct(dims, jnp.float32)
    args = workloads.place((shape(2048, 64), [shape(64, 2048)] * 6), h100s())
    ours, theirs = temporaries(branches, *args, policy="always")
    assert ours < 0.5 * theirs


def test_the_scheduler_saves_memory_where_gradients_dominate_unless_the_user_chose_one():
    step, *args = workloads.training(*workloads.language_model(2048, 2, 1, 16, abstract=True))
    ours, theirs = temporaries(step, *args, donate_argnums=0)
    assert ours < 0.8 * theirs
    own = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_CONCURRENCY_OPTIMIZED"}
    fused = jaxfuse.fuse(step, passes=[ReleaseBuffers()], donate=True, compiler_options=own)
    assert fused.lower(*args).compile().memory_analysis().temp_size_in_bytes == theirs
    assert "schedules" not in messages(fused, *args, kind="applied")


def test_it_is_not_used_where_it_would_keep_recomputed_values():
    model = workloads.language_model(
        256, 2, 32, 256, abstract=True, block=nn.remat(workloads.Block)
    )
    step, *args = workloads.training(*model)
    fused = jaxfuse.fuse(step, passes=[ReleaseBuffers()], strict=True)
    assert "would raise peak memory" in messages(fused, *args, kind="declined")
    forced = jaxfuse.fuse(step, passes=[ReleaseBuffers("always")], strict=True)
    assert messages(forced, *args, kind="applied")


def test_bad_policy():
    with pytest.raises(ValueError, match="policy must be one of"):
        ReleaseBuffers("sometimes")
