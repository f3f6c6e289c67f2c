import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import count, matches_jit, messages, normal
from jax import lax

import jaxfuse
from benchmarks import workloads

ALWAYS = [jaxfuse.BatchRepeats("always")]


def leaves(seed=0):
    return [normal(8, 8 if at % 3 else 16, seed=seed + at) / 4 for at in range(6)]


def muon(params, grads):
    tx = optax.contrib.muon(0.1)
    return lambda state, grads: workloads.apply(tx, state, grads), (params, tx.init(params)), grads


def products(fun, *args):
    fused = matches_jit(fun, *args, passes=ALWAYS)
    return count(fused, *args, name="dot_general")


def test_muon_runs_one_loop_for_each_shape():
    step, *args = muon(leaves(), leaves(10))
    assert count(matches_jit(step, *args, passes=ALWAYS), *args, name="scan") == 2


def test_sharded_leaves_stay_sharded(mesh):
    step, *args = muon(*workloads.place([leaves(), leaves(10)], mesh, jax.P("d")))
    fused = matches_jit(step, *args, passes=ALWAYS)
    assert count(fused, *args, name="scan") == 2
    assert all(leaf.sharding.shard_shape(leaf.shape)[0] == 2 for leaf in fused(*args)[0])


def test_a_value_of_all_leaves_parts_two_batches():
    def fun(xs):
        squares = [x @ x.T for x in xs]
        scale = sum(each.sum() for each in squares)
        return [(each / scale) @ x for each, x in zip(squares, xs)]

    assert products(fun, leaves()) == 4


def test_constants_may_differ_and_settings_may_not():
    xs = leaves()[1:3]
    assert products(lambda xs: [jnp.tanh(x @ x * k) @ x for x, k in zip(xs, (2, 3))], xs) == 2
    scaled = lambda k, x: lax.fori_loop(0, 3, lambda _, y: jnp.tanh(k * y @ x), x)
    assert products(lambda xs: list(map(scaled, (2, 3), xs)), xs) == 2


def test_work_that_waits_for_other_work_is_no_batch():
    layer, (x, w) = lambda x, w: jnp.tanh(x @ w), leaves()[1:3]
    assert products(lambda x, w: layer(layer(x, w), w) @ w, x, w) == 3
    apart = jaxfuse.fuse(lambda x, y, w: layer(x, w) * layer(y, w), passes=ALWAYS, strict=True)
    assert count(apart, x, x, w, name="dot_general") == 1


def test_loops_may_end_after_different_trips():
    shrink = lambda x: lax.while_loop(lambda y: jnp.abs(y).max() > 1e-2, lambda y: y @ x / 2, x)
    assert products(lambda a, b: (shrink(a), shrink(b / 4)), *leaves()[1:3]) == 1


@pytest.mark.parametrize(("shared", "left"), [(True, 1), (False, 2)])
def test_a_cond_is_batched_only_on_one_predicate(shared, left):
    def fun(xs, flags):
        return [
            lax.cond(flags[0 if shared else at], lambda x: x @ x, jnp.sin, x)
            for at, x in enumerate(xs)
        ]

    assert products(fun, leaves()[1:3], (True, False)) == left


def test_effects_and_factorizations_stay_apart():
    seen = []

    def leaf(x):
        jax.debug.callback(seen.append, (square := x @ x.T).sum())
        return jnp.linalg.eigh(square)[1] @ x

    fused = matches_jit(lambda xs: list(map(leaf, xs)), xs := leaves()[1:3], passes=ALWAYS)
    jax.effects_barrier()
    assert (
        len(seen) == 4
        and count(fused, xs, name="eigh") == count(fused, xs, name="dot_general") == 2
    )


def test_by_default_a_gpu_batches_under_the_peak_and_a_cpu_does_not(h100s):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    shape = lambda *lengths: jax.ShapeDtypeStruct(lengths, jnp.float32)
    step, *args = workloads.training(
        loss, [shape(128, 128)] * 8, shape(4096, 128), optax.contrib.muon(0.1)
    )
    fused = jaxfuse.fuse(step, passes=[jaxfuse.BatchRepeats()], donate=True, strict=True)
    assert "no faster" in messages(fused, *args, kind="declined")
    report = fused.explain(*workloads.place(args, h100s())).to_dict()
    assert report["fuse"]["launches"] < report["jit"]["launches"] / 2
    assert report["fuse"]["peak_bytes"] <= 1.02 * report["jit"]["peak_bytes"]
