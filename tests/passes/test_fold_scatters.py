import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, count, equations, matches_jit, messages, normal

import jaxfuse
from benchmarks import workloads
from benchmarks.experts import patterns

ALWAYS = [jaxfuse.FoldScatters("always")]
MODES = ["clip", "fill", "promise_in_bounds"]
# Repeated, negative and out of range.
IDS = jnp.array([[3, 3, -1, 0], [49, 77, -80, 3]])
OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "scheduled": optax.sgd(optax.linear_schedule(0.1, 0, 10)),
    "clipped": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1)),
    "clipped by value": optax.chain(optax.clip(0.1), optax.sgd(0.1)),
    "adagrad": optax.adagrad(0.1),
}


def lookup(mode="clip"):
    return lambda table, ids: jnp.nansum(jnp.sin(table.at[ids].get(mode=mode)))


def folded(step, *args, **options):
    fused = matches_jit(step, *args, passes=ALWAYS, **options)
    assert "in place" in messages(fused, *args, kind="applied")
    scatters = equations(fused, *args, name="scatter-add")
    assert all(50 not in eqn.outvars[0].aval.shape for eqn, _ in scatters)
    return fused


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["int32", "int8", "uint8"])
def test_a_label_becomes_a_mask(mode, dtype):
    labels = jnp.array([[0, 5, -1], [7, -9, 2]]).astype(dtype)
    pick = lambda x: jnp.take_along_axis(jnp.sin(x), labels[..., None], -1, mode=mode)
    grad, x = (
        jax.grad(lambda x: jnp.nansum(pick(x) * jnp.arange(2.0)[:, None, None])),
        normal(2, 3, 6),
    )
    assert not count(matches_jit(grad, x, passes=ALWAYS), x, name="scatter-add")


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: x[jnp.arange(4), i],
        lambda x, i: jax.vmap(lambda row, at: row[at, at - 1])(x, i),
        lambda x, i: jax.vmap(lambda row, at: row[:, at], (1, 0))(x, i),
    ],
    ids=["arange", "two indices", "a window"],
)
def test_masks_in_other_spellings(pick):
    grad, args = (
        jax.grad(lambda x, i: jnp.sin(pick(x, i)).sum()),
        (normal(4, 4, 5), jnp.array([1, 0, 3, 3])),
    )
    assert not count(matches_jit(grad, *args, passes=ALWAYS), *args, name="scatter-add")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_that_leave_other_rows_alone_are_in_place(name):
    folded(*workloads.training(lookup(), normal(50, 4), IDS, tx=OPTIMIZERS[name]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rate", [0.5, np.nan, np.inf])
def test_any_indices_and_any_scale(mode, rate):
    step = lambda table, ids, rate: table - rate * jax.grad(lookup(mode))(table, ids)
    folded(step, normal(50, 4), IDS, jnp.float32(rate))


@pytest.mark.parametrize(
    "finish",
    [
        lambda grad: grad + jnp.zeros(grad.size).reshape(grad.shape),
        lambda grad: jnp.maximum(grad, jnp.full(grad.size, -0.5).reshape(grad.shape)),
    ],
    ids=["zeros", "a bound"],
)
def test_constants_that_are_no_plain_broadcast_keep_their_value(finish):
    step = lambda table, rate: table - rate * finish(jax.grad(lookup())(table, IDS))
    folded(step, normal(50, 4), 0.5)


def test_two_lookups_in_columns_and_a_norm():
    def step(table, ids):
        grad = jax.grad(lambda t: jnp.sin(t[:, ids]).sum() + jnp.cos(t[:, ids[0] + 1]).sum())(table)
        return table - grad / 2, jnp.sum(grad**2)

    folded(step, normal(4, 50), IDS)


def test_a_tied_head_takes_the_scatter_into_its_gradient():
    loss = lambda table, ids: jax.nn.logsumexp(table[ids] @ table.T, -1).mean()
    step, *args = workloads.training(loss, normal(50, 4), IDS, tx=optax.sgd(0.1, momentum=0.9))
    folded(step, *args)


def test_a_gradient_taken_outside():
    step = lambda table, rate: table - rate * jax.grad(lookup())(table, IDS)
    outer = lambda f: jax.jit(jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1)))(
        normal(50, 4), 0.3
    )
    assert_same(outer(fused := jaxfuse.fuse(step, passes=ALWAYS, strict=True)), outer(step))
    assert "in place" in messages(fused, normal(50, 4), 0.3, kind="applied")


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.1, momentum=0.9),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)),
        optax.adam(0.1),
    ],
    ids=["momentum", "decay", "adam"],
)
def test_updates_of_every_row_are_declined(tx):
    step, *args = workloads.training(lookup(), normal(50, 4), IDS, tx=tx)
    fused = matches_jit(step, *args, passes=ALWAYS)
    assert "every row" in messages(fused, *args, kind="declined")
    assert not messages(fused, *args, kind="applied")
    step, *args = workloads.training(lookup(), normal(50, 4), IDS, tx=OPTIMIZERS["sgd"])
    twin = jaxfuse.fuse(step, passes=ALWAYS, strict=True)
    assert "in place" in messages(twin, *args, kind="applied")


@pytest.mark.parametrize("name", ["sgd", "scheduled", "clipped", "adagrad"])
def test_by_default_no_second_table_is_made(name):
    table = jax.ShapeDtypeStruct((100_000, 64), jnp.float32)
    step, *args = workloads.training(lookup(), table, IDS, tx=OPTIMIZERS[name])
    compiled = jaxfuse.fuse(step, donate=True, strict=True).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


def test_the_mask_is_for_a_gpu_and_not_for_a_cpu(h100s):
    step, *args = patterns.label_gather()
    fused = jaxfuse.fuse(step, passes=[jaxfuse.FoldScatters()], donate=True, strict=True)
    assert "is a mask" in messages(fused, *workloads.place(args, h100s()), kind="applied")
    assert "a mask would" in messages(fused, *args, kind="declined")


def test_a_gradient_that_stays_as_wide_gets_no_mask(h100s):
    """XLA would turn the masks of both softmaxes round, in copies."""
    step, *args = patterns.contrastive()
    args = workloads.place(jax.eval_shape(lambda: args), h100s())
    fused = jaxfuse.fuse(step, passes=[jaxfuse.FoldScatters()], donate=True, strict=True)
    assert "mask" not in messages(fused, *args, kind="applied")
    assert "no cast follows" in messages(fused, *args, kind="declined")
    forced = jaxfuse.fuse(step, passes=ALWAYS, strict=True)
    assert "is a mask" in messages(forced, *args, kind="applied")
