import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import freeze
from flax.training.train_state import TrainState
from helpers import assert_same, equations, normal
from jax.sharding import AxisType, NamedSharding

from jaxfuse.flax import make_train_step

PLAIN = optax.sgd(0.01)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, momentum=0.9))


def grid(kind=AxisType.Auto):
    return jax.make_mesh((2, 4), ("a", "b"), (kind, kind))


def fresh(tx=CLIPPED):
    params = {"w": normal(5, 16), "b": normal(16), "scale": normal(3)}
    return TrainState.create(apply_fn=None, params=params, tx=tx)


def padded(rows=32):
    """Rows of uneven length. The first quarter is all padding."""
    lengths = np.where(np.arange(rows) < rows // 4, 0, np.arange(rows) % 7)
    return {"x": normal(rows, 6, 5), "mask": np.arange(6) < lengths[:, None]}


def tokens(batch):
    return batch["mask"].sum()


def loss(params, batch):
    y = (jnp.tanh(batch["x"] @ params["w"] + params["b"]) * params["scale"].sum()).sum(-1)
    mean = lambda values: (values * batch["mask"]).sum() / tokens(batch)
    return mean(y**2), {"positive": mean(y > 0)}


@jax.jit
def whole_batch(state, batch):
    (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(state.params, batch)
    return state.apply_gradients(grads=grads), {"loss": value, "aux": aux}


@pytest.mark.parametrize(
    ("kind", "accumulate", "shard_optimizer", "tx"),
    [
        (None, 1, False, PLAIN),
        (None, 4, False, PLAIN),
        (AxisType.Auto, 1, False, PLAIN),
        (AxisType.Auto, 2, True, CLIPPED),
        (AxisType.Explicit, 2, True, CLIPPED),
    ],
)
def test_equals_the_whole_batch_on_one_device(kind, accumulate, shard_optimizer, tx):
    options = {"accumulate": accumulate, "shard_optimizer": shard_optimizer, "strict": True}
    mesh = kind and grid(kind)
    step = make_train_step(loss, mesh=mesh, weight_fn=tokens, has_aux=True, **options)
    state, expected, batch = fresh(tx), fresh(tx), padded()
    for _ in range(2):
        state, metrics = step(state, batch)
        before, (expected, expected_metrics) = expected, whole_batch(expected, batch)
        assert_same((state, metrics), (expected, expected_metrics), before=(before, None))


@pytest.mark.parametrize("weight_fn", [None, tokens])
def test_one_reduction(mesh, weight_fn):
    step = make_train_step(loss, mesh=mesh, accumulate=2, weight_fn=weight_fn, has_aux=True)
    batch, tx = padded(), PLAIN
    ((loop, _),) = equations(step, fresh(tx), batch, name="scan")
    assert "psum" not in str(loop)
    assert_same(step(fresh(tx), batch), whole_batch(fresh(tx), batch), before=(fresh(tx), None))


def test_a_batch_of_padding_changes_nothing():
    step = make_train_step(loss, accumulate=2, weight_fn=tokens, has_aux=True, strict=True)
    state, metrics = step(fresh(PLAIN), padded() | {"mask": np.zeros((32, 6), bool)})
    assert_same(state.params, fresh().params, before=fresh().params)
    assert metrics["loss"] == 0


@pytest.mark.parametrize("weight_fn", [None, len])
def test_sums_in_float32(weight_fn):
    state = TrainState.create(
        apply_fn=None, params={"w": jnp.zeros((), "bfloat16")}, tx=optax.sgd(1)
    )
    step = make_train_step(lambda p, x: (p["w"] * x).mean(), accumulate=512, weight_fn=weight_fn)
    state, _ = step(state, jnp.ones(512, "bfloat16"))  # In bfloat16, 256 + 1 is 256.
    assert_same(state.params["w"], jnp.array(-1, "bfloat16"))


def test_with_weights_each_microbatch_has_its_own_key(mesh):
    def draw(params, rows, key):
        return params["b"].sum(), jax.nn.one_hot(rows[0], 8) * jax.random.uniform(key)

    step = make_train_step(draw, mesh=mesh, accumulate=2, weight_fn=len, has_aux=True, strict=True)
    key = jax.random.key(0)
    first, again = (step(fresh(), np.arange(8), key=key)[1]["aux"].tolist() for _ in range(2))
    assert len(set(first)) == 8
    assert first == again


def test_a_dict_of_keys():
    draw = lambda params, x, keys: params["b"].sum() * jax.random.uniform(keys["dropout"])
    key = jax.random.key(0)
    step = make_train_step(draw, accumulate=2, weight_fn=len, strict=True)
    _, metrics = step(fresh(), np.arange(2), {"dropout": key})
    each = [draw(fresh().params, None, {"dropout": jax.random.fold_in(key, i)}) for i in range(2)]
    assert_same(metrics["loss"], sum(each) / 2)


def test_accumulates_over_a_batch_with_an_explicit_sharding():
    step = make_train_step(loss, accumulate=2, weight_fn=tokens, has_aux=True, strict=True)
    batch = jax.device_put(padded(), NamedSharding(grid(AxisType.Explicit), jax.P("b")))
    with jax.set_mesh(grid(AxisType.Explicit)):
        actual = step(fresh(), batch)
    expected = whole_batch(fresh(), padded())
    assert_same(*jax.device_get((actual, expected)), before=(fresh(), None))


def test_partitioned_parameters_keep_their_boxes(mesh):
    init = nn.with_partitioning(lambda _, shape, dtype: normal(*shape), (None, "model"))
    dense, x = nn.Dense(4, kernel_init=init), normal(8, 3)
    squares = lambda params, x: (dense.apply(params, x) ** 2).mean()
    state = TrainState.create(apply_fn=None, params=dense.init(jax.random.key(0), x), tx=PLAIN)
    expected = state.apply_gradients(grads=jax.grad(squares)(state.params, x))
    before = jax.tree.map(np.array, state.params)
    actual, _ = make_train_step(squares, mesh=mesh, strict=True)(state, x)
    assert_same(actual.params, expected.params, before=before)


@pytest.mark.parametrize("container", [dict, freeze])
def test_fp8_statistics_are_not_averaged(container):
    params = container({"params": {"w": normal(2)}, "_overwrite_with_gradient": {"s": normal(2)}})
    state = TrainState.create(apply_fn=None, params=params, tx=PLAIN)
    with pytest.raises(ValueError, match="FP8"):
        make_train_step(loss, accumulate=2)(state, padded())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_holds_its_share_of_the_optimizer(kind):
    linear = lambda params, x: (x @ params["w"]).mean()
    step = make_train_step(linear, mesh=grid(kind), shard_optimizer=True, strict=True)
    params = {"w": normal(5, 64), "scale": normal(3)}
    start = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))
    state, _ = step(start, normal(8, 5))
    assert jax.tree.structure(state) == jax.tree.structure(start)
    leaves = jax.tree.leaves(state.opt_state)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
    assert held <= 0.15 * sum(leaf.nbytes for leaf in leaves)
    assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(state.params))


def test_takes_shapes_and_runs_under_jit(mesh):
    step = make_train_step(lambda p, x: (x @ p["b"]).mean(), mesh=mesh, donate=True, strict=True)
    create, x = lambda: fresh(PLAIN), normal(8, 16)
    shapes = jax.eval_shape(lambda: (create(), x))
    assert step.eval_shape(*shapes)[1]["loss"].shape == ()
    assert "donated" in str(step.explain(*shapes))
    state, _ = jax.jit(step)(create(), x)
    assert_same(
        state.params["b"], np.asarray(normal(16)) - 0.01 * np.asarray(x).mean(0), before=normal(16)
    )


@pytest.mark.parametrize(
    ("batch", "weight_fn", "message"),
    [
        (padded(12), None, r"batch\['mask'\] has size 12 on axis 0.* 8 equal parts"),
        (padded() | {"rate": 0.5}, None, r"batch\['rate'\] is a scalar"),
        (padded(), None, r"has_aux=False, loss_fn must return a scalar"),
        (padded(), lambda batch: batch["mask"], "weight_fn must return a scalar"),
    ],
)
def test_bad_batch_donates_nothing(mesh, batch, weight_fn, message):
    state = fresh()
    with pytest.raises((TypeError, ValueError), match=message):
        make_train_step(loss, mesh=mesh, accumulate=2, weight_fn=weight_fn, donate=True)(
            state, batch
        )
    assert not state.params["w"].is_deleted()


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 0}, {"mesh": "d"}, {"shard_optimizer": True}, {"weight_fn": 1}, {"has_aux": 2}],
)
def test_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make_train_step(loss, **options)
