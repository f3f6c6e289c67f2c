"""Models from published packages, unchanged, with random weights. They need the extra `published`.

Each builder returns `(loss, params, statistics, batch)`, with
`loss(params, statistics, batch, key) -> (value, statistics)`. A language model has its real
width and vocabulary, two layers, and 2,048 tokens.
"""

import functools
import os

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.experts.patterns import cross_entropy, integers, normal

os.environ["KERAS_BACKEND"] = "jax"


def _from_transformers(kind, settings, **config):
    import transformers

    transformers.logging.set_verbosity_error()
    model = getattr(transformers, kind)(getattr(transformers, settings)(**config), _do_init=False)
    initialize = jax.jit(model.init_weights, static_argnums=1)
    return model, initialize(jax.random.key(0), model.input_shape)


def _next_token(model, params, tokens):
    def loss(params, statistics, tokens, key):
        logits = model(tokens, params=params, dropout_rng=key, train=True).logits
        return cross_entropy(logits[:, :-1], tokens[:, 1:]).mean(), statistics

    return loss, params, (), tokens


def gpt2():
    """A decoder, with dropout and a tied head."""
    model = _from_transformers("FlaxGPT2LMHeadModel", "GPT2Config", n_layer=2)
    return _next_token(*model, integers(0, 50257, 2, 1024))


def llama():
    """A decoder as wide as TinyLlama, on a single sequence."""
    size = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 2}
    model = _from_transformers("FlaxLlamaForCausalLM", "LlamaConfig", **size)
    return _next_token(*model, integers(0, 32000, 1, 2048))


def bert_loss(model, params, statistics, batch, key, gathered=None):
    """By hand, the head gets only so many `gathered` tokens, among them all that have a label."""
    tokens, labels = batch
    hidden = tokens % 7 == 0
    if gathered:
        from transformers.models.bert.modeling_flax_bert import FlaxBertModule

        inputs = tokens, tokens > 0, 0 * tokens, jnp.broadcast_to(jnp.arange(128), tokens.shape)
        encoder = FlaxBertModule(model.config, add_pooling_layer=False)
        options = {"deterministic": False, "rngs": {"dropout": key}}
        states = encoder.apply({"params": params["bert"]}, *inputs, **options)[0]
        rows = jnp.argsort(~hidden.ravel())[:gathered]
        states, labels, hidden = (
            lax.collapse(each, 0, 2)[rows] for each in (states, labels, hidden)
        )
        table = params["bert"]["embeddings"]["word_embeddings"]["embedding"]
        head = lambda module: module.cls(states, shared_embedding=table)
        logits = model.module.apply({"params": params}, method=head)
    else:
        logits = model(tokens, tokens > 0, params=params, dropout_rng=key, train=True).logits
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))
    return (losses * hidden).sum() / hidden.sum(), statistics


def bert(loss=bert_loss):
    """An encoder, with dropout and padding. One token in seven has a label."""
    model, params = _from_transformers("FlaxBertForMaskedLM", "BertConfig", num_hidden_layers=2)
    batch = integers(0, 30522, 16, 128), integers(1, 30522, 16, 128)
    return functools.partial(loss, model), params, (), batch


def vit():
    """A vision transformer."""
    size = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    size |= {"intermediate_size": 512, "image_size": 112, "patch_size": 8, "num_labels": 100}
    model, params = _from_transformers("FlaxViTForImageClassification", "ViTConfig", **size)

    def loss(params, statistics, batch, key):
        logits = model(batch[0], params=params, dropout_rng=key, train=True).logits
        return cross_entropy(logits, batch[1]).mean(), statistics

    return loss, params, (), (normal(0, 16, 3, 112, 112), integers(1, 100, 16))


def resnet():
    """A convolutional network, with batch statistics."""
    size = {"embedding_size": 32, "hidden_sizes": [64, 128, 256], "depths": [2, 2, 2]}
    model, variables = _from_transformers(
        "FlaxResNetForImageClassification", "ResNetConfig", num_labels=100, **size
    )

    def loss(params, statistics, batch, key):
        output, new = model(batch[0], params={"params": params, **statistics}, train=True)
        return cross_entropy(output.logits, batch[1]).mean(), new

    batch = normal(0, 32, 3, 96, 96), integers(1, 100, 32)
    return loss, variables["params"], {"batch_stats": variables["batch_stats"]}, batch


def diffusion():
    """A U-Net with cross-attention and group normalization."""
    import diffusers

    diffusers.logging.set_verbosity_error()
    model = diffusers.FlaxUNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=32,
    )

    def loss(params, statistics, batch, key):
        latents, times, text = batch
        noise = jax.random.normal(key, latents.shape)
        guess = model.apply({"params": params}, latents + noise, times, text, train=True).sample
        return ((guess - noise) ** 2).mean(), statistics

    batch = normal(0, 4, 4, 32, 32), integers(1, 1000, 4), normal(2, 4, 16, 32)
    return loss, jax.jit(model.init_weights)(jax.random.key(0)), (), batch


def lstm():
    """A recurrent network, from Keras."""
    import keras

    keras.utils.set_random_seed(0)
    recurrent = [keras.layers.LSTM(128, return_sequences=True) for _ in range(2)]
    layers = keras.layers.Embedding(256, 64), *recurrent, keras.layers.Dense(256)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])

    def loss(params, statistics, tokens, key):
        logits, statistics = model.stateless_call(params, statistics, tokens[:, :-1], training=True)
        return cross_entropy(logits, tokens[:, 1:]).mean(), statistics

    values = lambda variables: [jnp.array(each.value) for each in variables]
    state = values(model.trainable_variables), values(model.non_trainable_variables)
    return loss, *state, integers(0, 256, 32, 513)


MODELS = {each.__name__: each for each in (gpt2, llama, bert, vit, resnet, diffusion, lstm)}
