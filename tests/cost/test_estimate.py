import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxfuse
from benchmarks import estimates, workloads
from benchmarks.experts.catalogue import WORKLOADS
from jaxfuse.cost import estimate, target_for
from jaxfuse.cost.target import A100, B200, CPU, H100, H200

KIB = 1024


def shaped(*shape, sharding=None):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)


def on(target, fun, *args, **options):
    return estimate(jax.make_jaxpr(fun)(*args), target, **options)


def test_an_elementwise_chain_is_one_launch_with_no_temporary():
    cost = on(H100, lambda x: jnp.tanh(2 * x + 1).sum(0), shaped(256, 256))
    assert (cost.launches, cost.temporary_bytes, cost.peak_bytes) == (1, 0, 257 * KIB)


def test_a_donated_argument_counts_once():
    plain, donated = (on(H100, jnp.sin, shaped(256), aliases=each) for each in ({}, {0: 0}))
    assert (plain.peak_bytes, donated.peak_bytes) == (2 * KIB, KIB)


def test_a_loop_counts_each_trip_and_stores_its_stacks():
    def looped(length):
        trip = lambda x, _: (x @ x, x)
        return on(H100, lambda x: lax.scan(trip, x, length=length)[1].max(), shaped(16, 16))

    short, long = looped(10), looped(20)
    assert long.flops == pytest.approx(2 * short.flops) and long.launches > 1.9 * short.launches
    assert long.temporary_bytes - short.temporary_bytes == 10 * KIB


def test_a_branch_counts_half_unless_its_predicate_is_constant():
    def branching(flag):
        fun = lambda x, own: lax.cond(own if flag is None else flag, lambda: x @ x, lambda: x)
        return on(CPU, fun, shaped(64, 64), True).flops

    assert [branching(each) / 64**3 for each in (False, None, True)] == pytest.approx(
        [0, 1, 2], abs=0.01
    )


def test_large_products_are_bound_by_arithmetic_and_sums_by_memory():
    product = on(H100, jnp.matmul, *[shaped(8192, 8192)] * 2)
    assert product.seconds == pytest.approx(2 * 8192**3 / 495e12, rel=0.01)
    total = on(H100, jnp.add, *[shaped(8192, 8192)] * 2)
    assert total.seconds == pytest.approx(3 * 4 * 8192**2 / 3350e9, rel=0.01)


def gradient(w, x):
    return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=str)
def test_data_parallel_steps_agree_with_xla_on_each_kind_of_axis(kind):
    mesh = jax.make_mesh((8,), ("d",), (AxisType.Auto if kind is AxisType.Manual else kind,))
    step = gradient
    if kind is AxisType.Manual:
        step = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    w, x = shaped(64, 1024, sharding=NamedSharding(mesh, P())), shaped(8192, 64)
    with jax.set_mesh(mesh):
        ours, theirs = estimates.both(step, w, x.update(sharding=NamedSharding(mesh, P("d"))))
    assert ours.bytes_sent == theirs.bytes_sent == 2 * 7 / 8 * 256 * KIB
    assert 4096 * KIB <= ours.temporary_bytes <= 2 * theirs.temporary_bytes < 32768 * KIB


@pytest.mark.parametrize(
    ("weights", "rows", "sent"),
    [
        # Gathered, and the gradient scattered. Or split by column, with nothing to send.
        (P("a"), P("a"), (1 + 1) * 128 * KIB),
        (P(None, "b"), P(), 0),
        (P(None, "b"), P("a"), 64 * KIB),
    ],
    ids=["fsdp", "tensor parallel", "both"],
)
def test_the_collectives_that_xla_adds(weights, rows, sent):
    mesh = jax.make_mesh((2, 4), ("a", "b"), (AxisType.Auto,) * 2)
    shardings = NamedSharding(mesh, weights), NamedSharding(mesh, rows)
    cost = on(H100, gradient, shaped(64, 1024), shaped(8192, 64), devices=8, in_shardings=shardings)
    assert cost.bytes_sent == sent


@pytest.mark.parametrize("name", ["long_scan", "scanned"])
def test_the_estimate_is_near_xla_and_prefers_what_it_prefers(name):
    pairs = [estimates.both(*build(jax.devices())) for build in WORKLOADS[name].values()]
    (plain, plain_compiled), (by_hand, by_hand_compiled) = pairs
    assert plain.temporary_bytes == pytest.approx(plain_compiled.temporary_bytes, rel=0.25)
    if CPU.compiler.keeps_fences or name == "long_scan":
        assert by_hand.temporary_bytes == pytest.approx(by_hand_compiled.temporary_bytes, rel=0.25)


def test_a_report_gives_sizes_for_one_device(mesh):
    args = workloads.place(shaped(64, 1024), mesh), workloads.place(shaped(8192, 64), mesh, P("d"))
    largest = jaxfuse.fuse(gradient).explain(*args).to_dict()["estimated_largest_buffers"][0]
    assert largest["bytes"] / largest["count"] == 8192 * KIB


@pytest.mark.parametrize(
    ("kind", "capability", "target"),
    [
        ("NVIDIA A100-SXM4-40GB", "8.0", A100),
        ("NVIDIA H200", "9.0", H200),
        ("NVIDIA GB200", "10.0", B200),
        ("Tesla T4", "7.5", A100),
        ("NVIDIA L4", "8.9", H100),
        ("NVIDIA GeForce RTX 5090", "12.0", B200),
        ("AMD Instinct MI300X", "gfx942", H100),
    ],
)
def test_a_gpu_gets_its_record_or_the_nearest(kind, capability, target):
    device = types.SimpleNamespace(device_kind=kind, compute_capability=capability)
    assert target_for("gpu", device) is target


def test_another_accelerator_gets_no_kernels():
    assert not target_for("tpu").compiler.runs_kernels


def test_tiles_are_offered_by_the_record_and_not_by_the_platform(monkeypatch):
    jaxpr = jax.make_jaxpr(gradient)(shaped(64, 32768), shaped(8192, 64))
    assert jaxfuse.TileRows().run(jaxpr, jaxfuse.Context("cpu", (jax.devices()[0],))) is not jaxpr
    roomy = dataclasses.replace(CPU, resident_bytes=np.inf)
    monkeypatch.setattr("jaxfuse.cost.target.CPU", roomy)
    assert jaxfuse.TileRows().run(jaxpr, jaxfuse.Context("cpu", (jax.devices()[0],))) is jaxpr


@pytest.mark.parametrize(
    "fun",
    [lambda x: jax.debug.callback(lambda *_: None, x, x + 1), lambda x: [*x[:0]]],
    ids=["callback", "nothing to unstack"],
)
def test_an_equation_without_results(mesh, fun):
    x = workloads.place(shaped(8, 4), mesh, P("d"))
    assert "peak memory" in str(jaxfuse.fuse(lambda x: (fun(x), x + 1), strict=True).explain(x))
