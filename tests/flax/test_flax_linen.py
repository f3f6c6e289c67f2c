import contextlib
import pickle
import subprocess
import sys
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState
from helpers import assert_same, normal
from jax.sharding import NamedSharding

from jaxfuse.flax import make_train_step, train_step

TX = optax.sgd(0.1, momentum=0.9)


@contextlib.contextmanager
def compiles_nothing():
    events = []
    listener = lambda event, *_, **__: events.append(event)
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not [event for event in events if "backend_compile" in event]


def fresh():
    return TrainState.create(apply_fn=None, params={"w": normal(8, 8), "b": normal(3)}, tx=TX)


def loss(params, x):
    return (jnp.tanh(x @ params["w"]) ** 2).mean() + params["b"].sum()


def sgd(state, x):
    value, grads = jax.value_and_grad(loss)(state.params, x)
    return state.apply_gradients(grads=grads), value


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=False)(
            nn.BatchNorm(False, use_bias=False, use_scale=False)(nn.Dense(4)(x))
        )


class FullState(TrainState):
    batch_stats: Any
    key: jax.Array
    scale: DynamicScale


def test_batch_stats_dropout_and_dynamic_scale():
    x, apply = normal(8, 4), Net().apply

    def create():
        params = {"Dense_0": {"kernel": normal(4, 4), "bias": normal(4)}}
        stats = {"BatchNorm_0": {"mean": normal(4, seed=1), "var": normal(4, seed=2)}}
        variables = {"params": params, "batch_stats": stats}
        extras = {"key": jax.random.key(1), "scale": DynamicScale()}
        return FullState.create(apply_fn=apply, tx=TX, **variables, **extras)

    def step(state, x):
        def loss(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.fold_in(state.key, state.step)}
            y, changed = state.apply_fn(variables, x, rngs=rngs, mutable="batch_stats")
            return (y**2).mean(), changed

        scale, _, (value, changed), grads = state.scale.value_and_grad(loss, has_aux=True)(
            state.params
        )
        return state.apply_gradients(grads=grads, scale=scale, **changed), value

    fused, jitted = train_step(strict=True)(step), jax.jit(step)
    state, _ = fused(create(), x)
    with compiles_nothing():
        result = fused(state, x)
    start = create().replace(scale=DynamicScale(scale=jnp.float32(65536)))
    assert_same(result, jitted(jitted(start, x)[0], x), before=(start, None))


@pytest.mark.parametrize("donate", [{}, {"donate": True}])
@pytest.mark.parametrize("build", [partial(train_step, sgd), partial(make_train_step, loss)])
def test_donates_the_state_only_when_asked(build, donate):
    state, x = fresh(), normal(8, 8)
    step = build(strict=True, **donate)
    assert ("donate=True would save up to 540 bytes" in str(step.explain(state, x))) != bool(donate)
    assert step.eval_shape(state, x)[0].step.shape == ()
    step(state, x)
    assert state.params["w"].is_deleted() == bool(donate)
    assert not x.is_deleted()


@pytest.mark.parametrize("build", [partial(train_step, sgd), partial(make_train_step, loss)])
def test_a_step_is_pickled_with_its_options(build):
    step, state = pickle.loads(pickle.dumps(build(donate=True))), fresh()
    step(state, normal(8, 8))
    assert state.params["w"].is_deleted()


@pytest.mark.parametrize("where", ["host", "device", "batch", "stated", "shard_map", "context"])
def test_fresh_state_compiles_once(mesh, where):
    x, fun, options = normal(8, 8), sgd, {}
    rows, everywhere = NamedSharding(mesh, jax.P("d")), NamedSharding(mesh, jax.P())
    expected = jax.jit(sgd)(jax.jit(sgd)(fresh(), x)[0], x)
    if where in ("device", "batch"):
        x = jax.device_put(x, rows if where == "batch" else jax.devices()[1])
    elif where == "stated":
        options = {"in_shardings": (everywhere, rows), "out_shardings": everywhere}
    elif where == "shard_map":
        fun = jax.shard_map(sgd, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    step, first, second = train_step(fun, strict=True, **options), fresh(), fresh()
    with jax.set_mesh(mesh) if where == "context" else contextlib.nullcontext():
        state, _ = step(first, x)
        with compiles_nothing():
            result = step(state, x)
            step(second, x)
    assert_same(result, expected, before=(fresh(), None))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.usefixtures("private_dispatcher")
def test_built_step_compiles_once(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (getattr(jax.sharding.AxisType, kind),) * 2)
    step = make_train_step(loss, mesh=mesh, shard_optimizer=True, donate=True, strict=True)
    x = normal(8, 8)
    state, _ = step(fresh(), x)
    with compiles_nothing():
        state, _ = step(state, x)
        step(state, x)
    assert state.params["w"].is_deleted()


def test_gradients_and_predictions_are_not_state():
    state, x = fresh(), normal(4, 8)
    train_step(lambda s, x: (jax.grad(loss)(s.params, x), x + x @ s.params["w"]), donate=True)(
        state, x
    )
    assert not (state.params["w"].is_deleted() or x.is_deleted())


def test_a_state_that_is_only_read_is_kept_beside_one_that_is_updated():
    x = normal(4, 8)
    other = TrainState.create(apply_fn=None, params=fresh().params, tx=optax.sgd(1))
    fun = lambda state, other: (sgd(state, x), jax.grad(loss)(other.params, x))
    assert_same(
        train_step(fun, donate=True, strict=True)(fresh(), other), jax.jit(fun)(fresh(), other)
    )


def test_static_arguments():
    step = train_step(lambda s, x, n: sgd(s, x[:n]), static_argnames="n", strict=True)
    assert_same(step(fresh(), normal(8, 8), n=2), jax.jit(sgd)(fresh(), normal(8, 8)[:2]))


@pytest.mark.parametrize("jit_first", [True, False])
def test_orbax_checkpoint_moves_between_jit_and_jaxfuse(tmp_path, mesh, jit_first):
    ocp = pytest.importorskip("orbax.checkpoint")
    x, jitted = normal(8, 8), jax.jit(sgd)
    built = make_train_step(loss, mesh=mesh, shard_optimizer=True, strict=True)

    def run(step, state, count):
        losses = []
        for _ in range(count):
            state, value = step(state, x)
            losses.append(value["loss"] if step is built else value)
        return state, losses

    before, after = (jitted, built) if jit_first else (built, jitted)
    state, losses = run(before, fresh(), 2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", fresh())
    assert_same(losses + run(after, restored, 2)[1], run(jitted, fresh(), 4)[1])


def test_linen_needs_no_nnx():
    program = (
        "import sys, jaxfuse; assert jaxfuse.flax.train_step(lambda x: x + 1)(1) == 2; "
        "assert 'flax.nnx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
