"""A donated buffer that a call gets twice is copied, whatever was called before."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import assert_same, import_nnx
from jax import NamedSharding, P

import jaxfuse
from jaxfuse import _jax
from jaxfuse.donation import sharing


@pytest.fixture
def ones(mesh):
    """Makes replicated arrays with buffers of their own."""
    return lambda size=8: jax.device_put(np.ones(size, np.float32), NamedSharding(mesh, P())) * 1


@pytest.fixture
def never_refused(monkeypatch):
    """On several devices a refusal can cost the state, so no call may get that far."""
    monkeypatch.setattr(_jax, "is_shared_donation", lambda error: False)


def on_its_buffers(array):
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def step(state, teacher, train=True):
    return {"w": state["w"] + teacher.mean()} if train else teacher.sum()


def check(fused, w, teacher):
    expected = np.asarray(w * 1) + np.mean(teacher * 1)
    assert_same(np.array(fused({"w": w}, teacher)["w"]), expected)
    assert not teacher.is_deleted()


def failing_call(fused, w):
    with pytest.raises(AttributeError):
        fused({"w": w}, None)


@pytest.mark.parametrize("alias", [lambda w: w, on_its_buffers], ids=["one array", "one buffer"])
@pytest.mark.parametrize(
    "earlier",
    [
        lambda fused, w: fused({"w": w}, w, train=False),
        lambda fused, w: fused({"w": w}, w * 1),
        lambda fused, w: fused({"w": jnp.ones(8)}, jnp.ones(8)),
        lambda fused, w: fused(*(lambda n: ({"w": n}, n))(w.astype(int))),
        lambda fused, w: jax.vmap(fused)({"w": w}, w),
        failing_call,
    ],
    ids=["static", "distinct", "one device", "no state", "nested", "error"],
)
def test_whatever_was_called_before(ones, never_refused, earlier, alias):
    fused = jaxfuse.fuse(step, donate=True, static_argnames="train")
    earlier(fused, ones())
    for _ in range(3):
        check(fused, w := ones(), alias(w))


def test_a_static_argument_decides_whether_a_repeat_is_harmless(ones, never_refused):
    fused = jaxfuse.fuse(step, donate=True, static_argnums=2)
    for train in (False, True) * 3:
        w = ones()
        assert_same(fused({"w": w}, w, train), step({"w": ones()}, ones(), train))


@pytest.mark.parametrize("effects", [False, True])
def test_arrays_that_share_the_buffer_of_one_device_only(ones, never_refused, effects):
    def noisy(state, teacher):
        jax.debug.callback(lambda: None)
        return step(state, teacher)

    fused = jaxfuse.fuse(noisy if effects else step, donate=True)
    w = fused({"w": ones()}, ones())["w"]
    shards = [w.addressable_data(0), *(shard.data for shard in ones().addressable_shards[1:])]
    teacher = jax.make_array_from_single_device_arrays(w.shape, w.sharding, shards)
    for _ in range(2):
        check(fused, w, teacher)


def test_two_arrays_on_one_buffer_of_one_device():
    fused = jaxfuse.fuse(step, donate=True)
    check(fused, jnp.ones(8), jnp.ones(8))
    for _ in range(2):
        check(fused, w := jnp.ones(8), on_its_buffers(w))


@pytest.mark.parametrize("several", [False, True])
def test_a_state_that_the_step_also_closes_over(ones, several):
    start = ones(64) if several else jnp.ones(64)
    fused = jaxfuse.fuse(lambda state: {"w": state["w"] + start}, donate=True)
    for _ in range(2):
        assert (fused({"w": start})["w"] == 2).all() and not start.is_deleted()


def test_a_training_loop_reads_no_address_and_stays_on_the_fast_path(
    ones, monkeypatch, private_dispatcher
):
    fused = jaxfuse.fuse(lambda s, a, b, x: step(s, a.sum() + b.sum() + x), donate=True)
    state, frozen = {"w": ones()}, ones()
    for _ in range(2):
        state = fused(state, frozen, frozen, ones(4))
    monkeypatch.setattr(sharing, "_addresses", None)
    monkeypatch.setattr(fused._jit, "call", None)
    assert (fused(state, frozen, frozen, ones(4))["w"] == 52).all() and state["w"].is_deleted()


def test_keeps_no_array_alive(ones):
    fused, teacher = jaxfuse.fuse(step, donate=True), ones()
    state = fused(fused({"w": ones()}, teacher), teacher)
    refs = weakref.ref(teacher), weakref.ref(state["w"])
    del teacher, state
    gc.collect()
    assert not any(ref() is not None for ref in refs)


def test_a_linen_state_and_its_teacher(ones, never_refused):
    fused = jaxfuse.flax.train_step(
        lambda state, teacher: state.apply_gradients(grads=teacher), donate=True
    )
    state = TrainState.create(apply_fn=None, params={"w": ones()}, tx=optax.sgd(0.5))
    state = fused(state, {"w": ones()})
    for alias in (on_its_buffers, lambda w: w):
        state = fused(state, teacher := jax.tree.map(alias, state.params))
        assert (state.params["w"] == teacher["w"] / 2).all()


def test_an_nnx_model_and_its_teacher(ones, never_refused):
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(ones())

    @jaxfuse.flax.train_step(donate=True)
    def add(model, teacher):
        model.w[...] += teacher

    add(model := Model(), ones())
    for alias in (on_its_buffers, lambda w: w):
        add(model, teacher := alias(model.w.get_value()))
        assert (model.w[...] == 2 * teacher).all()
