import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, count, equations, findings, matches_jit, messages, normal
from jax import lax
from jax.extend.core import subjaxprs
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfuse
from benchmarks import workloads
from jaxfuse import TileRows

VOCAB, WIDTH, LENGTH = 96, 4, 5


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def language_model(
    rows, head=lambda logits, labels, _: cross_entropy(logits, labels).mean(), tied=True
):
    def loss(params, tokens):
        hidden = jnp.tanh(params["table"][tokens] @ params["mix"])
        logits = hidden @ params["table" if tied else "out"].T
        return head(logits, jnp.roll(tokens, -1, 1), hidden)

    params = {"table": normal(VOCAB, WIDTH), "mix": normal(WIDTH, WIDTH)}
    params["out"] = normal(VOCAB, WIDTH, seed=1)
    tokens = jnp.asarray(np.random.default_rng(0).integers(VOCAB, size=(rows, LENGTH)))
    return jax.value_and_grad(loss), params, tokens


def largest_value(fused, *args):
    def sizes(jaxpr):
        yield from (math.prod(var.aval.shape) for eqn in jaxpr.eqns for var in eqn.outvars)
        for inner in subjaxprs(jaxpr):
            yield from sizes(inner)

    return max(sizes(fused.trace(*args).jaxpr))


def tiles_logits(step, params, tokens, tiles=4, **options):
    fused = matches_jit(step, params, tokens, passes=[TileRows(tiles)], **options)
    assert largest_value(fused, params, tokens) <= tokens.size * VOCAB // 2
    return fused


def masked_mean(logits, labels, _):
    return (cross_entropy(logits, labels) * (labels > 20)).sum() / (labels > 20).sum()


def distillation(logits, _, hidden):
    teacher = lax.stop_gradient(hidden @ normal(WIDTH, VOCAB))
    return optax.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(teacher)).mean()


HEADS = {
    "z-loss": lambda z, y, _: (cross_entropy(z, y) + 0.1 * jax.nn.logsumexp(z, -1) ** 2).mean(),
    "smoothing": lambda z, y, _: optax.softmax_cross_entropy(
        z, optax.smooth_labels(jax.nn.one_hot(y, VOCAB), 0.1)
    ).mean(),
    "soft cap": lambda z, y, _: cross_entropy(3 * jnp.tanh(z / 3), y).mean(),
    "flattened": lambda z, y, _: cross_entropy(z.reshape(-1, VOCAB), y.reshape(-1)).mean(),
    "indexed": lambda z, y, _: (
        -jax.nn.log_softmax(z.reshape(-1, VOCAB))[jnp.arange(y.size), y.reshape(-1)].mean()
    ),
    "indexed twice": lambda z, y, _: (
        -jax.nn.log_softmax(z)[jnp.arange(len(y))[:, None], np.arange(LENGTH), y].mean()
    ),
    "padding": masked_mean,
    "distillation": distillation,
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_any_loss_head(head):
    tiles_logits(*language_model(16, head, tied=head is not masked_mean))


@pytest.mark.parametrize(("rows", "tiles"), [(13, 4), (3, 8), (7, 2), (1, 4)])
def test_any_number_of_rows(rows, tiles):
    step, *args = language_model(rows)
    assert count(matches_jit(step, *args, passes=[TileRows(tiles)]), *args, name="scan")


def test_nothing_is_recomputed():
    step, *args = language_model(16)
    report = tiles_logits(step, *args).explain(*args).to_dict()
    assert report["fuse"]["flops"] < 1.1 * report["jit"]["flops"]


def test_metrics_on_the_logits_join_the_tiles():
    def step(w, x):
        logits = x @ w
        return logits.argmax(-1), logits.max(), logits.min(), (logits > 0).all(), (logits > 5).any()

    args = normal(WIDTH, VOCAB), normal(32, WIDTH)
    assert largest_value(matches_jit(step, *args, passes=[TileRows(4)]), *args) == 8 * VOCAB


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_dropout_draws_are_jits(wrap):
    @wrap
    def layer(w, x, key):
        return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x, 0) @ w

    step = jax.grad(lambda w, x, key: (jnp.tanh(layer(w, x, key)) ** 2).mean())
    args = normal(WIDTH, VOCAB), normal(32, WIDTH), jax.random.key(1)
    assert largest_value(matches_jit(step, *args, passes=[TileRows(4)]), *args) < 32 * VOCAB


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_scanned_layers_with_a_shared_weight(wrap):
    def loss(params, x):
        layer = wrap(lambda x, w: (x + jnp.tanh(x @ w) @ params["shared"], None))
        return (lax.scan(layer, x, params["stacked"])[0] ** 2).mean()

    params = {"stacked": normal(3, WIDTH, 16) / 4, "shared": normal(16, WIDTH) / 4}
    args = params, normal(64, WIDTH)
    fused = matches_jit(jax.grad(loss), *args, passes=[TileRows(4)])
    assert largest_value(fused, *args) <= 3 * 16 * 16


def test_convolutions():
    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.relu(lax.conv(x, kernel, (1, 1), "SAME"))
        return (x**2).mean()

    args = [normal(6, 2, 3, 3), normal(6, 6, 3, 3) / 8], normal(8, 2, 8, 8)
    assert (
        largest_value(matches_jit(jax.grad(loss), *args, passes=[TileRows(4)]), *args) < 8 * 6 * 64
    )


def test_narrow_sums_accumulate_in_float32():
    step = jax.grad(lambda w, x: jnp.tanh(x @ w).astype(jnp.float32).sum())
    args = normal(WIDTH, 8, dtype=jnp.bfloat16), jnp.ones((4096, WIDTH), jnp.bfloat16)
    fused = matches_jit(step, *args, passes=[TileRows(1024)])
    [(loop, _)] = equations(fused, *args, name="scan")
    assert [var.aval.dtype for var in loop.outvars] == [jnp.float32]


def test_an_outer_gradient_uses_custom_rules():
    @jax.custom_vjp
    def centred(x):
        return x

    centred.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(0),))
    fun = lambda w, x: jnp.sin(centred(x @ w)).sum()
    args = normal(WIDTH, VOCAB), normal(32, WIDTH)
    fused = matches_jit(fun, *args, passes=[TileRows(4)])
    assert count(fused, *args, name="scan") == 1
    rewritten = jax.extend.core.jaxpr_as_fun(fused.trace(*args).jaxpr)
    assert_same(jax.grad(lambda *a: rewritten(*a)[0])(*args), jax.grad(fun)(*args))


def batch_statistics(h):
    return h - h.mean(0)


def contrastive(h):
    return jax.nn.log_softmax(h @ h.T, axis=0) @ h


def sorted_rows(h):
    return h * jnp.sort(lax.stop_gradient(h), axis=0)


@pytest.mark.parametrize("mix", [batch_statistics, contrastive, sorted_rows])
def test_what_mixes_rows_ends_the_stretch_and_is_named(mix):
    step = jax.grad(lambda ws, x: jax.nn.logsumexp(mix(jnp.tanh(x @ ws[0])) @ ws[1], -1).mean())
    args = [normal(WIDTH, WIDTH), normal(WIDTH, VOCAB)], normal(32, WIDTH)
    fused = matches_jit(step, *args, passes=[TileRows(4)])
    assert largest_value(fused, *args) < 32 * VOCAB
    lines = [
        f.line for f in findings(fused, *args, kind="declined") if "mixes the rows" in f.message
    ]
    assert (__file__, mix.__code__.co_firstlineno + 1) in lines


def test_effects_stay_out_of_the_loop():
    seen = []

    def head(logits, labels, hidden):
        jax.debug.callback(lambda value: seen.append(value.shape), hidden)
        return cross_entropy(logits, labels).mean()

    tiles_logits(*language_model(16, head))
    jax.effects_barrier()
    assert seen == [(16, LENGTH, WIDTH)] * 2


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_have_no_collective_in_the_loop(shape, kind):
    names = ("d", "m")[: len(shape)]
    mesh = jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices()[:4])
    step = jax.value_and_grad(lambda w, x: jax.nn.logsumexp(x @ w, -1).mean())
    w = jax.device_put(normal(WIDTH, VOCAB), NamedSharding(mesh, P(None, *names[1:])))
    x = jax.device_put(normal(256, WIDTH), NamedSharding(mesh, P("d")))
    with jax.set_mesh(mesh):
        fused = matches_jit(step, w, x, passes=[TileRows(4)])
        assert count(fused, w, x, name="scan") == 1
        assert fused.explain(w, x).to_dict()["fuse"]["collectives_in_loops"] == 0


@pytest.mark.parametrize("check_vma", [False, True])
def test_inside_the_users_shard_map(mesh, check_vma):
    local, params, tokens = language_model(32)
    step = jax.shard_map(
        lambda *args: lax.pmean(local(*args), "d"),
        mesh=mesh,
        in_specs=(P(), P("d")),
        out_specs=P(),
        check_vma=check_vma,
    )
    fused = matches_jit(step, params, tokens, passes=[TileRows(4)])
    assert largest_value(fused, params, tokens) < 8 * LENGTH * VOCAB


def test_by_default_it_tiles_large_steps_on_a_cpu_only(h100s):
    step, *args = workloads.gpt(depth=1, abstract=True)
    fused = jaxfuse.fuse(step, passes=[TileRows()], donate=True, strict=True)
    report = fused.explain(*args).to_dict()
    assert report["fuse"]["peak_bytes"] < 0.35 * report["jit"]["peak_bytes"]
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
    assert "may cost time" in messages(fused, *workloads.place(shapes, h100s()), kind="declined")


def test_by_default_it_leaves_small_steps():
    step, *args = language_model(16)
    assert count(matches_jit(step, *args, passes=[TileRows()]), *args, name="scan") == 0
    assert count(jaxfuse.fuse(step, passes=[TileRows(4)], strict=True), *args, name="scan")


@pytest.mark.parametrize("tiles", [0, -2, 2.5, "4", True])
def test_bad_tiles(tiles):
    with pytest.raises((TypeError, ValueError), match="tiles must be a positive integer"):
        TileRows(tiles)


def test_an_exact_gelu_ends_no_stretch():
    step = jax.grad(lambda w, x: ((jax.nn.gelu(x @ w, approximate=False) @ w.T) ** 2).mean())
    args = normal(16, 1024) / 32, normal(1024, 16)
    fused = matches_jit(step, *args, passes=[jaxfuse.TileRows(8)])
    report = fused.explain(*args).to_dict()
    assert report["fuse"]["peak_bytes"] <= report["jit"]["peak_bytes"] / 3


def test_beside_an_argument_that_is_yet_to_be_summed():
    def step(w, x, pending):
        loss = lambda w: jax.nn.logsumexp(x @ w, -1).mean()
        return jax.grad(loss)(w) + jax.reshard(pending, P())

    with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(normal(64, 16), P("d"))
        pending = jax.jit(lambda x: jnp.dot(x.T, x, out_sharding=P(unreduced={"d"})))(x)
        args = normal(16, 16), x, pending
        assert count(matches_jit(step, *args, passes=[jaxfuse.TileRows(2)]), *args, name="scan")
