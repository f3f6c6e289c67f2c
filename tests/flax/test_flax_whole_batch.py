"""Without `weight_fn`, a built step is `loss_fn`'s on the whole batch, and really is split."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import assert_same, equations, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding

from jaxfuse.flax import make_train_step

ROWS, WIDTH = 24, 40
SGD, KEY = optax.sgd(1.0), jax.random.key(3)
PARAMS = {"in": normal(5, WIDTH) / 2, "mid": normal(WIDTH, WIDTH) / 6, "out": normal(WIDTH, 3) / 6}
BATCH = {
    "x": normal(ROWS, 5),
    "labels": np.arange(ROWS) % 3,
    "mask": (np.arange(ROWS) > 6) & (np.arange(ROWS) % 5 > 0),
}


def state_of(params=PARAMS):
    return TrainState.create(apply_fn=None, params=params, tx=SGD)


def hidden(params, x):
    return jnp.tanh(jax.nn.relu(x @ params["in"]) @ params["mid"])


def predict(params, x):
    return hidden(params, x) @ params["out"]


def errors(params, batch):
    return (predict(params, batch["x"]) ** 2).sum(1)


def masked_mean(params, batch, key):
    logits, mask = predict(params, batch["x"]), batch["mask"]
    each = -jax.nn.log_softmax(logits)[jnp.arange(ROWS), batch["labels"]]
    right = logits.argmax(1) == batch["labels"]
    aux = {
        "counts": (right.sum(), mask.sum(), jnp.zeros(3, int).at[logits.argmax(1)].add(1)),
        "extremes": (each.max(), each.min(), each.argmax(), right.any(), right.all()),
        "each": (each, right, each - each.mean(), each == each.max()),
        "others": (jnp.median(each), each[5], 7, params["out"].sum()),
    }
    decay = 0.01 * sum((leaf**2).sum() for leaf in jax.tree.leaves(params))
    return (each * mask).sum() / jnp.maximum(mask.sum(), 1) + decay, aux


def dropout(params, batch, key):
    first, second, third = jax.random.split(key, 3)
    noise = jax.vmap(lambda key: jax.random.normal(key, (5,)))(jax.random.split(third, ROWS))
    values = hidden(params, batch["x"] + noise) * jax.random.bernoulli(first, 0.5, (ROWS, WIDTH))
    return ((values @ params["out"]) ** 2).mean() * jax.random.uniform(second), values.sum(1)


def prepared_batch(params, batch, key):
    x = (batch["x"] - batch["x"].mean(0))[jax.random.permutation(key, ROWS)]
    real = jnp.sin(batch["x"][:, 0]) > 0
    weights = real / real.sum() * jnp.arange(ROWS)
    return (errors(params, {"x": x}) * weights).sum(), ()


def scanned_with_a_key(params, batch, key):
    @jax.checkpoint
    def layer(carry, scale):
        x, key = carry
        key, own = jax.random.split(key)
        x = jnp.tanh(x @ params["mid"]) * scale + jax.random.normal(own, x.shape)
        return (x, key), 0.1 * (x**2).mean()

    (x, key), sizes = lax.scan(layer, (hidden(params, batch["x"]), key), jnp.arange(1.0, 3))
    x = x * jax.random.bernoulli(jax.random.fold_in(key, 1), 0.5, x.shape)
    return ((x @ params["out"]) ** 2).mean() + sizes.sum(), sizes


def all_in_a_checkpoint(params, batch, key):
    mean = lambda params: (errors(params, batch) * batch["mask"]).sum() / batch["mask"].sum()
    return jax.checkpoint(mean)(params), ()


def root_of_a_mean(params, batch, key):
    return jnp.sqrt(errors(params, batch).mean()), ()


def counted_predictions(params, batch, key):
    each = errors(params, batch)
    return jnp.where(each > 0.3, each, 0).sum() / (each > 0.3).sum(), ()


def worst_example(params, batch, key):
    each = errors(params, batch)
    return each.max() + jax.nn.logsumexp(each), jnp.sqrt(each.max() - each)


def contrastive(params, batch, key):
    left, right = predict(params, batch["x"]), predict(params, batch["x"] ** 2)
    return -jnp.diag(jax.nn.log_softmax(left @ right.T)).mean(), ()


def joined_pairs(params, batch, key):
    each = errors(params, {"x": jnp.concatenate([batch["x"], batch["x"] ** 2])})
    return jax.nn.softplus(each[:ROWS] - each[ROWS:]).mean(), ()


ONE_LOOP = [masked_mean, dropout, prepared_batch, scanned_with_a_key, all_in_a_checkpoint]
TWO_LOOPS = [root_of_a_mean, counted_predictions, worst_example, contrastive, joined_pairs]


def assert_whole_batch(loss_fn, params=PARAMS, batch=BATCH, **options):
    @jax.jit
    def whole(params, batch):
        (loss, aux), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, batch, KEY)
        return jax.tree.map(jnp.subtract, params, grads), {"loss": loss, "aux": aux}

    step = make_train_step(loss_fn, has_aux=True, strict=True, passes=(), **options)
    state, metrics = step(state_of(params), batch, KEY)
    actual, expected = jax.device_get(((state.params, metrics), whole(params, batch)))
    assert_same(actual, expected, before=(params, None))
    return step


def loops(step, params=PARAMS, batch=BATCH):
    found = equations(step, state_of(params), batch, KEY, name="scan")
    return [eqn for eqn, scope in found if scope.trips == 1]


def rows_of_products(step):
    """How many examples the products that yield hidden values take at once."""
    found = equations(step, state_of(), BATCH, KEY, name="dot_general")
    shapes = {eqn.outvars[0].aval.shape for eqn, _ in found}
    return {shape[0] for shape in shapes if shape[-1] == WIDTH} - {3, 5, WIDTH}


@pytest.mark.parametrize("loss_fn", ONE_LOOP + TWO_LOOPS)
def test_accumulated(loss_fn):
    step = assert_whole_batch(loss_fn, accumulate=4)
    assert len(loops(step)) == 1 + (loss_fn in TWO_LOOPS)
    assert rows_of_products(step) == {ROWS // 4 * (1 + (loss_fn is joined_pairs))}


@pytest.mark.parametrize(
    ("loss_fn", "kind", "accumulate"),
    [
        (masked_mean, AxisType.Auto, 1),
        (masked_mean, AxisType.Explicit, 3),
        (dropout, AxisType.Auto, 3),
        (scanned_with_a_key, AxisType.Explicit, 3),
        (contrastive, AxisType.Explicit, 3),
        (worst_example, AxisType.Auto, 3),
    ],
)
def test_on_a_mesh(loss_fn, kind, accumulate):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    step = assert_whole_batch(loss_fn, mesh=mesh, accumulate=accumulate, shard_optimizer=True)
    assert rows_of_products(step) == {ROWS // 4 // accumulate}
    report = step.explain(state_of(), BATCH, KEY).to_dict()
    assert not report["fuse"]["collectives_in_loops"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_without_a_mesh(kind):
    def loss_fn(params, x, key):
        return (predict(params, x) ** 2).mean(), ()

    mesh = jax.make_mesh((2,), ("d",), (kind,))
    with jax.set_mesh(mesh):
        x = jax.device_put(BATCH["x"], NamedSharding(mesh, jax.P("d")))
        assert len(loops(assert_whole_batch(loss_fn, batch=x, accumulate=2), batch=x)) == 1


def test_leaves_of_different_lengths():
    def loss_fn(params, batch, key):
        return predict(params, batch[0]).mean() + (predict(params, batch[1]) ** 2).mean(), ()

    batch = normal(8, 5), normal(12, 5)
    assert len(loops(assert_whole_batch(loss_fn, batch=batch, accumulate=4), batch=batch)) == 1


@pytest.mark.parametrize("hidden_in_a_call", [False, True])
def test_a_maximum_meets_the_very_values_that_it_came_from(hidden_in_a_call):
    def margin(each, worst):
        return jnp.where(each >= worst, each, 0).sum()

    def loss_fn(params, batch, key):
        each = errors(params, batch)
        return (jax.checkpoint(margin) if hidden_in_a_call else margin)(each, each.max()), ()

    _, second = loops(assert_whole_batch(loss_fn, accumulate=4))
    assert " ge " not in str(second) and " eq " not in str(second)


def batch_statistics(params, batch, key):
    x = batch["x"] @ params["in"]
    x = x - x.mean(0)
    return (jnp.tanh(jnp.tanh(x) @ params["mid"]) @ params["out"]).mean(), ()


def test_what_mixes_the_examples_early_is_computed_whole_and_named(caplog):
    step = assert_whole_batch(batch_statistics, accumulate=4)
    line = inspect.getsourcelines(batch_statistics)[1] + 2
    for text in caplog.text, " ".join(str(step.explain(state_of(), BATCH, KEY)).split()):
        assert "computed whole" in text and f"batch.py:{line}" in text and "weight_fn" in text
    assert not loops(step)


def test_batch_statistics_span_a_mesh(mesh, caplog):
    assert_whole_batch(batch_statistics, mesh=mesh)
    assert not caplog.text


def test_draws_that_cannot_be_split_are_the_same_and_named(caplog):
    with jax.threefry_partitionable(False):
        assert rows_of_products(assert_whole_batch(dropout, accumulate=4)) == {ROWS // 4}
    assert "drawn for the whole batch" in caplog.text


def test_an_effect_happens_once():
    seen = []

    def loss_fn(params, batch, key):
        jax.debug.callback(seen.append, each := errors(params, batch))
        return each.mean(), ()

    step = make_train_step(loss_fn, accumulate=4, has_aux=True, strict=True, passes=())
    step(state_of(), BATCH, KEY), jax.effects_barrier()
    assert [each.shape for each in seen] == [(ROWS,)] and len(loops(step)) == 1


def test_a_loss_with_collectives_runs_on_each_device(mesh, caplog):
    def loss_fn(params, batch, key, total=lambda x: lax.psum(x, "d")):
        return total((errors(params, batch) * batch["mask"]).sum()) / total(batch["mask"].sum())

    step = make_train_step(loss_fn, mesh=mesh, accumulate=3, strict=True, passes=())
    state, metrics = step(state_of(), BATCH, KEY)
    loss, grads = jax.value_and_grad(loss_fn)(PARAMS, BATCH, KEY, lambda x: x)
    expected = jax.tree.map(jnp.subtract, PARAMS, grads), loss
    assert_same((state.params, metrics["loss"]), expected, before=(PARAMS, None))
    assert rows_of_products(step) == {2} and "names an axis of the mesh" in caplog.text


def test_a_loss_for_one_microbatch_is_shown_the_way_out():
    step = make_train_step(lambda params, x: predict(params, x.reshape(6, 5)).mean(), accumulate=4)
    with pytest.raises(TypeError) as caught:
        step(state_of(), BATCH["x"])
    assert "weight_fn" in "".join(caught.value.__notes__)


def test_devices_sum_in_float32(mesh):
    step = make_train_step(lambda p, x: (p["w"] * x).sum(), mesh=mesh, accumulate=2, strict=True)
    x = jnp.array([256, 1, -256, 1, 0, 0, 0, 0], "bfloat16")  # In bfloat16, 256 + 1 is 256.
    assert step(state_of({"w": jnp.zeros((), "bfloat16")}), x)[0].params["w"] == -2


def test_a_weight_that_is_used_many_times_has_one_sum():
    def unrolled(params, x, key):
        for _ in range(6):
            x = jnp.tanh(x @ params["mid"])
        return x.mean(), ()

    x = normal(ROWS, WIDTH)
    [loop] = loops(assert_whole_batch(unrolled, batch=x, accumulate=2), batch=x)
    assert sum(var.aval.shape == (WIDTH, WIDTH) for var in loop.outvars) == 1


def test_the_step_can_be_differentiated():
    def outer(step):
        moved = lambda params: step(state_of(params), BATCH["x"].at[0].set(0))[0].params
        return jax.jit(jax.grad(lambda params: (moved(params)["in"] ** 2).sum()))(PARAMS)

    loss_fn = lambda params, x: (predict(params, x) ** 2).mean()
    assert_same(*(outer(make_train_step(loss_fn, accumulate=k, passes=())) for k in (4, 1)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        attention = nn.SelfAttention(2, dropout_rate=0.1, deterministic=False, use_bias=False)
        x = x + attention(nn.LayerNorm()(x), mask=mask)
        wide = nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(32)(x)))
        return x + nn.Dense(8)(wide), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed, mask = nn.Embed(16, 8), nn.make_attention_mask(tokens > 0, tokens > 0)
        layers = nn.scan(
            nn.remat(Block),
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=2,
        )
        return embed.attend(layers()(embed(tokens), mask)[0])


@pytest.mark.slow
def test_a_transformer_takes_a_part_of_the_memory_and_no_more_work():
    def loss_fn(params, tokens, key):
        logits, real = Transformer().apply(params, tokens, rngs={"dropout": key}), tokens[:, 1:] > 0
        each = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return (each * real).sum() / real.sum(), ()

    tokens = np.arange(64 * 16).reshape(64, 16) % 13 * (np.arange(16) < np.arange(64)[:, None])
    shapes = jax.eval_shape(Transformer().init, KEY, tokens)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape) / 3, shapes)
    split = assert_whole_batch(loss_fn, params, tokens, accumulate=8)
    whole = make_train_step(loss_fn, has_aux=True, passes=())
    ours, usual = (
        step.explain(state_of(params), tokens, KEY).to_dict()["fuse"] for step in (split, whole)
    )
    assert ours["temporary_bytes"] < usual["temporary_bytes"] / 6
    assert ours["flops"] < 1.05 * usual["flops"]


def test_a_loop_over_the_examples_on_an_explicit_mesh():
    def loss(params, batch):
        scores = errors(params, batch)
        add = lambda total, at: (total + jnp.tanh(predict(params, batch["x"]))[at].sum(), None)
        return lax.scan(add, 0.0, jnp.arange(ROWS))[0] + scores.mean()

    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,))
    _, metrics = make_train_step(loss, mesh=mesh, strict=True)(state_of(), BATCH)
    assert_same(metrics["loss"], jax.jit(loss)(PARAMS, BATCH))
