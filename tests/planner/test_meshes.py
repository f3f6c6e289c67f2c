"""Limits on sharded steps, tiny and on CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from generated.forced import Recompute
from helpers import assert_same, count, matches_jit, messages, normal
from jax import lax

import jaxfuse
from benchmarks.experts import llm
from jaxfuse.cost.traffic import bytes_sent
from jaxfuse.transforms.recompute.offload import Offload
from jaxfuse.transforms.tile_rows.regions import TileRegions


def tiny(name):
    step, state, batch = getattr(llm, name)(devices=jax.devices(), tiny=True)
    rng = np.random.default_rng(0)
    filled = lambda tree, draw: jax.tree.map(
        lambda a: jax.device_put(np.asarray(draw(a.shape), a.dtype), a.sharding), tree
    )
    optimizer = filled(state["optimizer"], np.zeros)
    state = filled(state, lambda shape: rng.normal(0, 0.1, shape)) | {"optimizer": optimizer}
    batch = filled(batch, lambda shape: rng.integers(0, llm.TINY.vocab, shape))
    # Adam's moments show each gradient. Its first update shows only signs, which rounding flips.
    return lambda *args: step(*args) | {"params": None}, state, batch


@pytest.mark.parametrize("name", ["tensor_parallel", "sharded_accumulation", "moe"])
@pytest.mark.slow
def test_scores_and_logits_are_tiled_and_no_more_is_sent(name):
    step, *args = tiny(name)
    tokens = int(np.prod(args[1]["tokens"].shape[-2:]))
    sizes = tokens * 128 * llm.TINY.heads, tokens * llm.TINY.vocab
    fused = matches_jit(step, *args, passes=[TileRegions(sizes, 64 << 10)])
    applied = messages(fused, *args, kind="applied")
    assert "128,128" in applied and "128,256]" in applied
    plain, ours = (bytes_sent(f.lower(*args).compile().as_text()) for f in (jax.jit(step), fused))
    assert ours <= 1.1 * plain


def test_a_constant_is_read_in_a_shard_of_a_shard():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model"))
    put = lambda a, *spec: jax.device_put(a, jax.NamedSharding(mesh, jax.P(*spec)))
    args = put(normal(64, 32), None, "model"), put(jnp.arange(1024).reshape(8, 128) % 64, "data")
    gradient = jax.grad(lambda table, tokens: jnp.sin(table[tokens]).sum())
    fused = matches_jit(gradient, *args, passes=[TileRegions((1024 * 32,), 1 << 10)])
    assert count(fused, *args, name="shard_map") == 2


def layers(ws, x):
    layer = lambda x, w: (x + jnp.tanh(jnp.sin(x @ w)) @ w.T, None)
    return (lax.scan(layer, x, ws)[0] ** 2).mean()


def placed(mesh):
    x = jax.device_put(normal(1024, 16), jax.NamedSharding(mesh, jax.P("d")))
    return normal(4, 16, 64) / 8, x


@pytest.mark.parametrize(
    "finish", [jnp.sum, lambda losses: jnp.log(losses.sum())], ids=["joined", "apart"]
)
def test_recomputes_across_a_shard_map_that_is_differentiated_outside(mesh, finish):
    local = jax.shard_map(
        lambda ws, x: layers(ws, x)[None],
        mesh=mesh,
        in_specs=(jax.P(), jax.P("d")),
        out_specs=jax.P("d"),
    )
    grad, args = jax.grad(lambda *args: finish(local(*args))), placed(mesh)
    usual = jaxfuse.fuse(grad).explain(*args).to_dict()["jit"]["peak_bytes"]
    fused = matches_jit(grad, *args, passes=None, memory_limit=usual // 2)
    assert "fits in" in messages(fused, *args, kind="applied")


@pytest.mark.parametrize("scanned", [True, False])
def test_offloaded_residuals_give_the_same_gradients(mesh, scanned):
    def unrolled(ws, x):
        for w in ws:
            x = x + jnp.tanh(x @ w) @ w.T
        return (x**2).mean()

    grad, args = jax.grad(layers if scanned else unrolled), placed(mesh)
    fused = matches_jit(grad, *args, passes=[Recompute(), Offload()])
    assert count(fused, *args, name="device_put") >= 2


def test_a_limit_offloads_on_a_gpu_and_the_report_gives_the_hosts_bytes(h100s):
    on = lambda *shape: jax.ShapeDtypeStruct(
        shape, jnp.float32, sharding=jax.NamedSharding(h100s(), jax.P())
    )
    args, limit = (on(32, 256, 256), on(1, 65536, 256)), 1 << 30

    def loss(ws, x):
        layer = lambda x, w: (jnp.tanh((x - x.mean(1, keepdims=True)) @ w), None)
        return lax.scan(jax.checkpoint(layer), x, ws)[0].sum()

    report = jaxfuse.fuse(jax.grad(loss), memory_limit=limit // 2, offload=True).explain(*args)
    assert report.to_dict()["fuse"]["host_bytes"] >= 2 * limit and "host memory" in str(report)


def test_the_report_is_for_one_device(mesh):
    step, args = jax.grad(layers), placed(mesh)
    whole = jaxfuse.fuse(step).explain(*jax.device_get(args)).to_dict()["jit"]
    report = jaxfuse.fuse(step, passes=[jaxfuse.TileRows(4)]).explain(*args).to_dict()
    for side in (report["jit"], report["fuse"]):
        assert side["flops"] == pytest.approx(whole["flops"] / 4, rel=0.05)
    # A ring over four devices sends 1.5 times an array. Under jit, each of two products is reduced.
    sent = [report[side]["bytes_sent"] / args[0].nbytes for side in ("jit", "fuse")]
    assert sent == pytest.approx([3, 1.5], rel=0.01)


def test_make_train_step_takes_a_limit(mesh):
    def trained(**options):
        state = TrainState.create(apply_fn=None, params={"w": normal(4, 16, 64) / 8}, tx=tx)
        step = jaxfuse.flax.make_train_step(loss, mesh=mesh, accumulate=2, strict=True, **options)
        figures = step.explain(state, x).to_dict()["fuse"]
        return step(state, x)[0].params, figures

    loss = lambda params, x: layers(params["w"], x)
    tx, x = optax.sgd(0.1), normal(4096, 16)
    expected, usual = trained(passes=())
    params, figures = trained(memory_limit=usual["peak_bytes"] // 2)
    assert_same(params, expected)
    assert (
        figures["peak_bytes"] <= usual["peak_bytes"] // 2
        and figures["bytes_sent"] == usual["bytes_sent"]
    )


def test_arguments_on_an_explicit_mesh_that_is_not_set():
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))
    args = jax.device_put((normal(64, 2), normal(2, 256)), jax.NamedSharding(mesh, jax.P()))
    by_row = lambda w, x: jnp.sin(jax.nn.standardize(w @ x, 1)).mean(1)
    fused = matches_jit(by_row, *args, passes=[TileRegions((64 * 256,), 8 << 10)])
    assert "tiles" in messages(fused, *args, kind="applied")
