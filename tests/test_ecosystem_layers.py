"""The stock layers of linen, NNX and Equinox, under forced passes, side by side in one step each."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ecosystem import trains_like_jit
from helpers import import_nnx, normal

# Examples, positions and features. Equinox's convolutions take the positions for channels.
BATCH = normal(16, 4, 4)


def filled(shapes):
    """Positive values for a model's shapes, since its own initializers take long to compile."""
    generator = np.random.default_rng(0)

    def fill(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        return jnp.asarray(generator.uniform(0.05, 0.4, leaf.shape).astype(leaf.dtype))

    return jax.tree.map(fill, shapes)


def tokens(x):
    return (x > 0).sum(-1)


def check(forward, params, rest):
    """`forward(params, rest, x, key)` returns a list of outputs and the new `rest`."""

    def loss(params, rest, x, key):
        outputs, rest = forward(params, rest, x, key)
        return sum(jnp.sin(output).mean() for output in outputs), rest

    def step(state, x):
        params, rest, key = state
        key, own = jax.random.split(key)
        (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(params, rest, x, own)
        return (jax.tree.map(lambda p, g: p - 0.2 * g, params, grads), rest, key), value

    # XLA takes half a minute over these steps, so the two programs are interpreted.
    applied = trains_like_jit(step, (params, rest, jax.random.key(1)), BATCH, compiled=False)
    assert " tiles" in applied
    assert "updates run during the backward pass" in applied


class LinenLayers(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4)(x)
        cells = [nn.SimpleCell, nn.GRUCell, nn.MGUCell, nn.LSTMCell]
        layers = [
            nn.Sequential([nn.DenseGeneral((2, 3)), nn.PReLU()]),
            nn.Einsum((4, 3), "bij,jk->bik"),
            nn.Conv(4, (3,), feature_group_count=2),
            nn.ConvLocal(2, (2,)),
            nn.ConvTranspose(2, (2,), (2,)),
            nn.BatchNorm(use_running_average=False),
            nn.LayerNorm(),
            nn.RMSNorm(),
            nn.GroupNorm(2),
            nn.InstanceNorm(),
            nn.WeightNorm(nn.Dense(3)),
            nn.Dropout(0.5, deterministic=False),
            nn.MultiHeadDotProductAttention(2),
            nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(2)), nn.RNN(nn.SimpleCell(2))),
        ]
        carries = [x, x, x, (x, x)]
        return [
            *(layer(x) for layer in layers),
            *(cell(4)(carry, x)[1] for cell, carry in zip(cells, carries)),
            nn.ConvLSTMCell(4, (2,))((x, x), x)[1],
            nn.SpectralNorm(nn.Dense(3))(x, update_stats=True),
            nn.Embed(5, 3)(tokens(x)),
            nn.max_pool(x, (2,)),
            nn.avg_pool(x, (2,)),
        ]


@pytest.mark.slow
def test_linen_layers_match_jit():
    model = LinenLayers()
    variables = filled(jax.eval_shape(model.init, jax.random.key(0), BATCH))

    def forward(params, rest, x, key):
        return model.apply({"params": params, **rest}, x, rngs={"dropout": key}, mutable=[*rest])

    check(forward, variables.pop("params"), variables)


def test_linen_fp8_layers_match_jit():
    """Their scales are state that travels as a gradient, through a custom VJP."""
    model = nn.Sequential([nn.Dense(4, dot_general_cls=nn.Fp8DotGeneral), jnp.tanh, nn.Dense(64)])
    variables = model.init(jax.random.key(0), BATCH)
    loss = lambda variables, x: jnp.sin(model.apply(variables, x)).mean()

    def step(variables, x):
        value, grads = jax.value_and_grad(loss)(variables, x)
        params = jax.tree.map(lambda p, g: p - 0.2 * g, variables["params"], grads["params"])
        return grads | {"params": params}, value

    assert " tiles" in trains_like_jit(step, variables, BATCH)


def test_nnx_layers_match_jit():
    nnx = import_nnx()

    class NnxLayers(nnx.Module):
        def __init__(self):
            rngs = {"rngs": nnx.Rngs(0)}
            self.first, self.embed = nnx.Linear(4, 4, **rngs), nnx.Embed(5, 3, **rngs)
            self.spectral = nnx.SpectralNorm(nnx.Linear(4, 3, **rngs), **rngs)
            self.gru, self.lstm = nnx.GRUCell(4, 4, **rngs), nnx.LSTMCell(4, 4, **rngs)
            directions = nnx.OptimizedLSTMCell(4, 2, **rngs), nnx.SimpleCell(4, 2, **rngs)
            layers = [
                nnx.Sequential(nnx.LinearGeneral(4, (2, 3), **rngs), nnx.PReLU()),
                nnx.Einsum("bij,jk->bik", (4, 3), **rngs),
                nnx.LoRALinear(4, 3, lora_rank=2, **rngs),
                nnx.Conv(4, 4, (3,), feature_group_count=2, **rngs),
                nnx.ConvTranspose(4, 2, (2,), (2,), **rngs),
                nnx.BatchNorm(4, **rngs),
                nnx.LayerNorm(4, **rngs),
                nnx.RMSNorm(4, **rngs),
                nnx.GroupNorm(4, 2, **rngs),
                nnx.InstanceNorm(4, **rngs),
                nnx.WeightNorm(nnx.Linear(4, 3, **rngs), **rngs),
                nnx.Dropout(0.5, **rngs),
                *([nnx.RoPE()] if hasattr(nnx, "RoPE") else []),
                nnx.MultiHeadAttention(2, 4, decode=False, **rngs),
                nnx.Bidirectional(*(nnx.RNN(cell, **rngs) for cell in directions), **rngs),
            ]
            self.layers = nnx.List(layers)

        def __call__(self, x):
            x = self.first(x)
            return [
                *(layer(x) for layer in self.layers),
                self.gru(x, x)[1],
                self.lstm((x, x), x)[1],
                self.spectral(x, update_stats=True),
                self.embed(tokens(x)),
            ]

    # Not abstractly: some versions keep `WeightNorm`'s scales outside the Variables.
    graph, params, rest = nnx.split(NnxLayers(), nnx.Param, ...)

    def forward(params, rest, x, key):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(x), nnx.split(model, nnx.Param, ...)[2]

    check(forward, filled(params), filled(rest))


class EquinoxLayers(eqx.Module):
    named: dict
    per_position: list
    per_example: list
    per_volume: list

    def __init__(self, key):
        layers = eqx.nn
        self.named = {
            "first": layers.Linear(4, 4, key=key),
            "embed": layers.Embedding(5, 3, key=key),
            "attention": layers.MultiheadAttention(2, 4, key=key),
            "gru": layers.GRUCell(4, 4, key=key),
            "lstm": layers.LSTMCell(4, 4, key=key),
            "batch": layers.BatchNorm(4, "batch", mode="batch"),
            "spectral": layers.SpectralNorm(layers.Linear(4, 3, key=key), "weight", key=key),
        }
        self.per_position = [
            layers.Sequential([layers.MLP(4, 3, 5, 1, key=key), layers.Lambda(layers.PReLU())]),
            layers.LayerNorm(4),
            layers.RMSNorm(4),
            layers.WeightNorm(layers.Linear(4, 3, key=key)),
        ]
        self.per_example = [
            layers.Conv1d(4, 4, 3, groups=2, key=key),
            layers.ConvTranspose1d(4, 2, 2, 2, key=key),
            layers.GroupNorm(2, 4),
            layers.RotaryPositionalEmbedding(4),
            layers.MaxPool1d(2),
            layers.AvgPool1d(2),
            layers.AdaptiveMaxPool1d(3),
            layers.AdaptiveAvgPool1d(3),
        ]
        self.per_volume = [
            (rank, getattr(layers, f"{name}{rank}d")(*args, **({"key": key} if args[1:] else {})))
            for rank in (2, 3)
            for name, *args in [
                ("Conv", 1, 2, 2),
                ("ConvTranspose", 1, 2, 2),
                *(
                    (name, 2)
                    for name in ("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool")
                ),
            ]
        ]

    def __call__(self, x, key, state):
        named = self.named
        x = jax.vmap(named["first"])(x)
        normalized, state = named["batch"](x, state)
        projected, state = named["spectral"](x[0], state)
        return [
            *(jax.vmap(layer)(x) for layer in self.per_position),
            *(layer(x) for layer in self.per_example),
            jax.vmap(named["embed"])(tokens(x)),
            named["attention"](x, x, x),
            named["gru"](x[0], x[1]),
            named["lstm"](x[0], (x[1], x[2]))[0],
            *(layer(x.reshape(1, *[2] * (rank - 1), -1)) for rank, layer in self.per_volume),
            eqx.nn.Dropout()(x, key=key),
            normalized,
            projected,
        ], state


@pytest.mark.slow
def test_equinox_layers_match_jit():
    make = eqx.nn.make_with_state(EquinoxLayers)
    model, state = filled(eqx.filter_eval_shape(make, jax.random.key(0)))
    params, static = eqx.partition(model, eqx.is_array)

    def forward(params, state, x, key):
        model = eqx.combine(params, static)
        batched = jax.vmap(model, (0, 0, None), (0, None), axis_name="batch")
        return batched(x, jax.random.split(key, len(x)), state)

    check(forward, params, state)
