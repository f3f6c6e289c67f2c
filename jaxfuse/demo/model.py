"""A small language model and its train step, written with no thought of jaxfuse."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from jaxfuse.demo.text import LENGTH, VOCABULARY

WIDTH, DEPTH, HEADS = 128, 2, 4


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        small = nn.initializers.normal(0.02)
        embed = nn.Embed(VOCABULARY, WIDTH, embedding_init=small)
        x = embed(tokens) + self.param("positions", small, (LENGTH, WIDTH))
        for _ in range(DEPTH):
            attention = nn.MultiHeadDotProductAttention(HEADS)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return embed.attend(nn.LayerNorm()(x))


_MODEL = Transformer()
_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))


@jax.jit
def initial_state() -> TrainState:
    params = _MODEL.init(jax.random.key(0), jnp.zeros((1, LENGTH), jnp.int32))
    return TrainState.create(apply_fn=_MODEL.apply, params=params, tx=_OPTIMIZER)


def train_step(state: TrainState, window: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss(params: Any) -> jax.Array:
        logits = state.apply_fn(params, window[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, window[:, 1:]).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value
