"""Generated calls of Flax steps with default options, which delete no array that the caller holds."""

import contextlib
import functools
import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import jaxfuse
from generated.meshes import Mesh
from jaxfuse.tolerance import first_difference

OPTIMIZERS = {"sgd": optax.sgd(0.1), "momentum": optax.sgd(0.1, momentum=0.9)}
LINEN = "state", "state_and_key", "pair", "gradients", "built"
NNX = "model", "model_and_rngs"


class Holding(NamedTuple):
    """Each of `calls` says whether the step's guard raises in it."""

    step: str
    optimizer: str = "sgd"
    calls: tuple[bool, ...] = (False,)
    accumulate: int = 1
    mesh: Mesh | None = None


@functools.cache
def _nnx():
    """`None` where this release of Flax can't import it."""
    with contextlib.suppress(ImportError):
        from flax import nnx

        return nnx


def _guard(loss):
    if not np.isfinite(loss):
        raise FloatingPointError("the loss is not finite")
    return loss


def _loss(params, x):
    return (jnp.tanh(x @ params["w"]) ** 2).mean()


def _on_device(*shape):
    """An array that shares NumPy's memory can't be donated."""
    return jnp.copy(np.random.default_rng(0).normal(size=shape).astype(np.float32))


def _linen(case, guarded):
    """The state, and the step `(state, x) -> (state, loss)`."""
    tx, params = OPTIMIZERS[case.optimizer], {"w": _on_device(4, 4)}
    state = TrainState.create(apply_fn=None, params=params, tx=tx)

    def train(state, x):
        loss, grads = jax.value_and_grad(_loss)(state.params, x)
        return state.apply_gradients(grads=grads), guarded(loss)

    def with_key(state, x):
        key, own = jax.random.split(state[1])
        new, loss = train(state[0], x * jax.random.bernoulli(own, 0.9, x.shape))
        return (new, key), loss

    def on_a_pair(state, x):
        loss, grads = jax.value_and_grad(_loss)(state[0], x)
        updates, moments = tx.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), guarded(loss)

    def gradients(params, x):
        loss, grads = jax.value_and_grad(_loss)(params, x)
        return grads, guarded(loss)

    if case.step == "built":
        mesh = case.mesh and case.mesh.made()
        return state, jaxfuse.flax.make_train_step(_loss, mesh=mesh, accumulate=case.accumulate)
    state, step = {
        "state": lambda: (state, train),
        "state_and_key": lambda: ((state, jax.random.key(0)), with_key),
        "pair": lambda: ((params, tx.init(params)), on_a_pair),
        "gradients": lambda: (params, gradients),
    }[case.step]()
    return state, jaxfuse.flax.train_step(step)


def _with_objects(case, guarded):
    nnx = _nnx()
    rngs = nnx.Rngs(jax.random.key(0))
    model = nnx.Linear(4, 4, kernel_init=lambda _, shape, dtype: _on_device(*shape), rngs=rngs)
    optimizer = nnx.Optimizer(model, OPTIMIZERS[case.optimizer], wrt=nnx.Param)

    @jaxfuse.flax.train_step
    def train(x, model, optimizer, rngs=None):
        x = x * jax.random.bernoulli(rngs(), 0.9, x.shape) if rngs else x
        loss, grads = nnx.value_and_grad(lambda model: (jnp.tanh(model(x)) ** 2).mean())(model)
        optimizer.update(model, grads)
        return guarded(loss)

    objects = model, optimizer, *[rngs] * (case.step == "model_and_rngs")
    return objects, lambda objects, x: (objects, train(x, *objects))


def _values(leaves):
    is_key = lambda leaf: jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return [np.array(jnp.copy(jax.random.key_data(x) if is_key(x) else x)) for x in leaves]


@contextlib.contextmanager
def _raising_quietly():
    logging.disable(logging.ERROR)
    try:
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            yield
            raise AssertionError("the guard didn't raise")
    finally:
        logging.disable(logging.NOTSET)


def check_held_arrays(case):
    """Returns whether the case can run here."""
    if case.step in NNX and not _nnx():
        return False
    guarded = (lambda x: jax.pure_callback(_guard, x, x)) if any(case.calls) else (lambda x: x)
    state, step = (_with_objects if case.step in NNX else _linen)(case, guarded)
    held, values = [], []
    for raises in case.calls:
        x = _on_device(8, 4) * np.float32("nan" if raises else 1)
        leaves = jax.tree.leaves((_nnx().state(state) if case.step in NNX else state, x))
        leaves = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        held, values = held + leaves, values + _values(leaves)
        with _raising_quietly() if raises else contextlib.nullcontext():
            new, loss = step(state, x)
            jax.block_until_ready(loss)
            state = new
        assert not any(leaf.is_deleted() for leaf in held), "an array was lost"
        difference = first_difference(_values(held), values)
        assert difference is None, f"an array was overwritten: {difference}"
    return True
