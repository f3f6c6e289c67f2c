"""Every optimizer of Optax, under forced passes. They share steps, since compiling is the cost."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from ecosystem import QUICKLY, trains_like_jit
from helpers import normal
from jax import lax

import jaxfuse

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*optimistic_adam. is deprecated:DeprecationWarning",
    "ignore:.seed. is deprecated:DeprecationWarning",
)
GROUPS = 2
# By name, a value for each argument that some optimizer can't do without.
ARGUMENTS = {
    "learning_rate": 0.05,
    "key": jax.random.key(0),
    "l2_norm_clip": 1.0,
    "noise_multiplier": 0.1,
    **dict.fromkeys(["inner", "optimizer", "base_optimizer", "adv_optimizer"], optax.sgd(0.05)),
}


def discover():
    """The aliases of `optax`, and what `optax.contrib` has beyond their parts."""
    for module in (optax, optax.contrib):
        for name, make in inspect.getmembers(module, inspect.isfunction):
            signature = inspect.signature(make)
            transforms = "Transformation" in str(signature.return_annotation)
            if name.startswith(("_", "scale_by_")):
                continue
            if module is optax and not make.__module__.endswith(".alias"):
                continue
            if transforms or "learning_rate" in signature.parameters:
                yield name, make


OPTIMIZERS = dict(discover())


def build(make):
    accepted = inspect.signature(make).parameters
    arguments = {name: value for name, value in ARGUMENTS.items() if name in accepted}
    if "seed" in accepted and "key" not in accepted:  # Before Optax took keys everywhere.
        arguments["seed"] = 0
    return optax.with_extra_args_support(make(**arguments))


def loss(params, x):
    """One loop for all optimizers, each of which owns a matrix with a row for each layer."""

    def layer(h, rows):
        return jnp.tanh(h @ (sum(rows.values()) / len(rows) ** 0.5).reshape(4, 4)), None

    h, _ = lax.scan(layer, x, params)
    return (jnp.sin(h @ normal(4, 64)) ** 2).mean()


def update(name, optimizer, params, state, grads, value):
    objective = lambda params, obj_fn=None: (params**2).sum()
    extras = {"value": value, "grad": grads, "value_fn": objective, "obj_fn": objective}
    if "l2_norm_clip" in inspect.signature(OPTIMIZERS[name]).parameters:
        grads = jnp.stack([grads, 2 * grads])  # Privacy needs each example's own.
    if name == "sam":  # It says that it takes extra arguments, but refuses these.
        extras = {}
    updates, state = optimizer.update(grads, state, params, **extras)
    return optax.apply_updates(params, updates), state


def test_discovery_finds_the_optimizers():
    assert {"adam", "lbfgs", "polyak_sgd", "muon", "dog", "sam"} < OPTIMIZERS.keys()


def training(group):
    optimizers = {name: build(OPTIMIZERS[name]) for name in [*OPTIMIZERS][group::GROUPS]}
    params = {name: normal(3, 16, seed=seed) for seed, name in enumerate(optimizers)}

    def step(state, x):
        params, states = state
        value, grads = jax.value_and_grad(loss)(params, x)
        new = {
            name: update(name, optimizer, params[name], states[name], grads[name], value)
            for name, optimizer in optimizers.items()
        }
        return tuple({name: pair[side] for name, pair in new.items()} for side in (0, 1)), value

    init = lambda params: {name: each.init(params[name]) for name, each in optimizers.items()}
    states = jax.jit(init, compiler_options=QUICKLY)(params)
    return step, (params, states), normal(64, 4)


@pytest.mark.parametrize("group", range(GROUPS))
@pytest.mark.slow
def test_optimizers_match_jit_as_kernels(group):
    kernels = [jaxfuse.FuseElementwise("always", interpret=True)]
    applied = trains_like_jit(*training(group), passes=kernels)
    assert applied.count("launch") > len(OPTIMIZERS) / GROUPS


@pytest.mark.parametrize("group", range(GROUPS))
def test_optimizers_match_jit(group):
    applied = trains_like_jit(*training(group))
    assert "stacked updates run inside" in applied
    assert " tiles" in applied
