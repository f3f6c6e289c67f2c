"""Fitting a device by default, `"least"`, and advice that has the effect that it says."""

import logging
import pickle
import re

import humanfriendly
import jax
import jax.numpy as jnp
import pytest
from helpers import matches_jit, normal
from jax import lax

import jaxfuse
from benchmarks.workloads import place
from jaxfuse.cost.compiled import host_bytes, peak_bytes
from jaxfuse.transforms.recompute.offload import Offload


def step(w, x):
    return w - jax.grad(lambda w: jnp.sin(x @ w).sum())(w)


ARGS = normal(64, 1024) / 8, normal(512, 64)


def failure(*args, fun=step, **options):
    with pytest.raises(jaxfuse.MemoryLimitError) as caught:
        jaxfuse.fuse(fun, **{"memory_limit": 1000} | options).lower(*args)
    return caught.value


def said(error, pattern):
    return humanfriendly.parse_size(re.search(pattern.format(r"([\d.]+ \w*B)"), str(error))[1])


@pytest.fixture
def device_of(monkeypatch):
    def report(limit, **stats):
        stats["bytes_limit"] = limit
        monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda device: stats)

    return report


def test_a_step_too_large_for_its_device_is_fitted_with_one_line(device_of, caplog):
    device_of(3 << 19)
    assert peak_bytes(matches_jit(step, *ARGS, passes=None).lower(*ARGS).compile()) <= 3 << 19
    [record] = caplog.records
    assert "wouldn't fit its device" in record.message
    assert peak_bytes(jaxfuse.fuse(step, passes=()).lower(*ARGS).compile()) > 3 << 19


def test_leaving_a_default_pass_out_still_fits_it(device_of):
    """As a step does that was pickled before that pass was added."""
    device_of(3 << 19)
    passes = [each for each in jaxfuse.default_passes() if each != jaxfuse.SkipMasked()]
    assert peak_under(passes=passes) <= 3 << 19


@pytest.mark.parametrize("size", [4 << 20, 1 << 30], ids=["near", "far"])
def test_a_step_that_fits_compiles_once(device_of, caplog, size):
    device_of(size)
    with caplog.at_level(logging.INFO, "jaxfuse"), jax.log_compiles():
        jaxfuse.fuse(lambda *args: step(*args))(*ARGS)
    assert (
        sum(r.name == "jaxfuse" for r in caplog.records)
        == caplog.text.count("Finished XLA compil")
        == 1
    )


def test_if_nothing_fits_the_error_is_ours_and_explain_still_reports(device_of):
    device_of(1 << 16)
    assert "its device can give" in str(failure(*ARGS, memory_limit=None))
    assert "doesn't fit" in str(jaxfuse.fuse(step).explain(*ARGS))


def test_the_error_carries_the_least_peak_and_the_report_through_a_pickle():
    error = pickle.loads(pickle.dumps(failure(*ARGS)))
    assert error.report.to_dict()["fuse"]["peak_bytes"] == error.least_peak
    assert (said(error, "{}  state"), said(error, "{}  batch")) == (ARGS[0].nbytes, ARGS[1].nbytes)
    assert said(error, "floor of {}") == 2 * ARGS[0].nbytes + ARGS[1].nbytes
    least = matches_jit(step, *ARGS, passes=None, memory_limit=" Least")
    assert error.least_peak <= peak_bytes(least.lower(*ARGS).compile()) <= 1.2 * error.least_peak


def test_each_hint_lowers_the_floor_by_what_it_says(mesh):
    on = lambda x, *spec: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
    floor = lambda error: said(error, "floor of {}")
    plain, donated = failure(*ARGS), failure(*ARGS, donate=True)
    assert floor(plain) - floor(donated) == said(plain, "donate=True lowers the floor by {}")
    assert "donate=True" not in str(donated)
    halved = failure(ARGS[0], ARGS[1][:256], donate=True)
    assert floor(donated) - floor(halved) == said(donated, "Half the batch frees {}")
    whole, split = (
        failure(on(ARGS[0], *spec), on(ARGS[1], "d"), donate=True) for spec in ((), (None, "d"))
    )
    assert floor(whole) - floor(split) == said(whole, "Sharding w over 4 devices takes {}")


def test_offloading_frees_about_what_the_hint_says(h100s):
    def loss(ws, x):
        layer = lambda x, w: (jnp.tanh((x - x.mean(0) - x.mean(1, keepdims=True)) @ w), None)
        return lax.scan(jax.checkpoint(layer), x, ws)[0].sum()

    on = lambda *shape: jax.ShapeDtypeStruct(
        shape, jnp.float32, sharding=jax.NamedSharding(h100s(), jax.P())
    )
    args = on(64, 256, 256), on(65536, 256)
    plain, offloaded = (failure(*args, fun=jax.grad(loss), offload=each) for each in (False, True))
    assert plain.least_peak - offloaded.least_peak == pytest.approx(
        said(plain, "frees about {}"), rel=0.3
    )


def test_the_error_says_if_there_is_no_host_memory_to_offload_to():
    assert "no pinned host memory" in str(failure(*ARGS, offload=True))


def test_the_report_leads_with_the_outcome_and_lists_the_peaks_in_reach():
    report = jaxfuse.fuse(step, memory_limit="1.5MiB").explain(*ARGS)
    data, text = report.to_dict(), str(report)
    assert (
        text.startswith(data["outcome"][:40]) and "time (estimated)" in text and data["highlights"]
    )
    peaks = [each["peak_bytes"] for each in data["in_reach"]]
    [chosen] = [each for each in data["in_reach"] if each["is_chosen"]]
    assert peaks[0] > chosen["peak_bytes"] == data["fuse"]["peak_bytes"] > peaks[-1]
    drawn = report.plot().axes[1].lines[0].get_xdata()
    assert [round(each * 2**20) for each in drawn] == peaks


@pytest.mark.parametrize(
    ("model", "gib"), [("A100", 58.75), ("h100", 58.5), ("H200", 103.5), ("b200", 132)]
)
def test_auto_is_three_quarters_of_a_gpu_less_headroom(model, gib, h100s, monkeypatch):
    h100s()
    devices = jaxfuse.offline_devices(model)
    x = place(jax.ShapeDtypeStruct((256, 256), jnp.bfloat16), jax.sharding.Mesh(devices, "d"))
    assert f"fits in {gib} GiB" in str(
        jaxfuse.fuse(lambda x: x @ x, memory_limit="auto").explain(x)
    )
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".375")
    report = jaxfuse.fuse(lambda x: x @ x, memory_limit="auto").explain(x)
    assert said(report, "fits in {}") == pytest.approx(gib * 2**29, rel=1e-3)


def peak_under(fun=step, **options):
    return peak_bytes(jaxfuse.fuse(fun, **options).lower(*ARGS).compile())


@pytest.mark.parametrize("allocator", ["a pool that grows", "cuda_async"])
def test_a_step_may_go_beyond_the_pool_but_is_fitted_into_it(allocator, device_of, monkeypatch):
    def card_of(size):
        if allocator == "cuda_async":
            monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", allocator)
            return device_of(size * 3 // 4)
        device_of(size, pool_bytes=size * 3 // 4)

    usual = peak_under(passes=())
    card_of(card := int(1.15 * usual))
    assert peak_under() == usual > 0.75 * card >= peak_under(memory_limit="auto")
    card_of(card := int(1.03 * usual))  # That would leave too little for CUDA.
    assert peak_under() <= 0.75 * card
    card_of(card := int(1.15 * failure(*ARGS).least_peak))
    assert 0.75 * card < peak_under(memory_limit="auto") <= 0.95 * card


def test_a_device_whose_statistics_raise_has_no_size(monkeypatch):
    def refuse(device):
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: only for addressable PjRt devices")

    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", refuse)
    matches_jit(step, *ARGS, passes=None)
    with pytest.raises(jaxfuse.JaxfuseError, match="needs a device that reports its size"):
        peak_under(memory_limit="auto")


def test_offloading_keeps_to_the_pool_of_pinned_memory(h100s, monkeypatch):
    def loss(ws, x):
        layer = lambda x, w: (jnp.tanh((x - x.mean(0) - x.mean(1, keepdims=True)) @ w), None)
        return lax.scan(jax.checkpoint(layer), x, ws)[0].sum()

    def pinned_gib(pool):
        monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", pool)
        fused = jaxfuse.fuse(jax.grad(loss), passes=[Offload()])
        return host_bytes(fused.lower(*args).compile()) / 2**30

    args = place(
        [jax.ShapeDtypeStruct(s, "float32") for s in ((64, 256, 256), (65536, 256))], h100s()
    )
    assert (pinned_gib("5"), pinned_gib("3")) == (pytest.approx(4, 0.01), 0)


def test_a_loop_that_stacks_too_much_for_the_host_is_offloaded_in_segments(h100s):
    def loss(weights, x):
        x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)
        return (x.astype(jnp.float32) ** 2).mean()

    shapes = [jax.ShapeDtypeStruct(s, "bfloat16") for s in ((96, 4096, 4096), (131072, 4096))]
    fused = jaxfuse.fuse(jax.grad(loss), passes=(), memory_limit="12GiB", offload=True)
    compiled = fused.lower(*place(shapes, h100s())).compile()
    assert peak_bytes(compiled) <= 12 << 30 and 0 < host_bytes(compiled) <= 64 << 30
