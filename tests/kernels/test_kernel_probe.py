"""Kernels are tried out before a step gets any. Here CPUs stand in for GPUs."""

import dataclasses
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import pytest
from helpers import assert_same, count, messages, needs_mosaic, needs_triton, normal
from jax.experimental import topologies

import jaxfuse
from jaxfuse.cost import offline
from jaxfuse.kernels import probe, trials
from jaxfuse.kernels.build import Unsupported, backends
from jaxfuse.kernels.generate import run_group
from jaxfuse.transforms import fuse_elementwise

KERNEL = "elementwise_kernel"


@dataclasses.dataclass(frozen=True)
class AsOnAGpu:
    policy: str = "always"

    def run(self, jaxpr, context):
        on_gpu = dataclasses.replace(context, platform="gpu", devices=tuple(jax.devices()[:1]))
        return jaxfuse.FuseElementwise(self.policy).run(jaxpr, on_gpu)


def fused(policy="always"):
    return jaxfuse.fuse(lambda x: x * 2 + 1, passes=[AsOnAGpu(policy)], strict=True)


@pytest.fixture(autouse=True)
def nothing_tried_yet(monkeypatch):
    monkeypatch.setattr(trials, "_faults", {})
    monkeypatch.setattr(fuse_elementwise, "_warned", set())


@pytest.fixture
def errors(monkeypatch):
    """Interprets the test kernel, and adds to its results what this holds for the back end."""
    added = {}

    def interpreted(group, backend, *arguments):
        outputs = run_group(group, type(backend)(interpret=True), *arguments)
        return [output + added.setdefault(backend.title, 0) for output in outputs]

    monkeypatch.setattr(probe, "run_group", interpreted)
    return added


def test_kernels_that_do_not_compile_are_declined_with_one_warning():
    x = normal(5)
    with pytest.warns(jaxfuse.JaxfuseWarning, match="failed a test kernel.*pip install") as caught:
        for size in (5, 6):
            assert_same(fused()(normal(size)), normal(size) * 2 + 1)
    assert len(caught) == 1
    assert count(fused(), x, name=KERNEL) == 0
    assert "failed a test kernel" in messages(fused(), x, kind="declined")


@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_a_wrong_value_is_found(errors, error):
    errors.update({"Mosaic GPU": error, "Triton": error})
    with pytest.warns(jaxfuse.JaxfuseWarning, match="differs from XLA's"):
        assert count(fused(), normal(5), name=KERNEL) == 0


@needs_mosaic
@needs_triton
def test_triton_steps_in_for_a_mosaic_that_fails(errors, monkeypatch):
    monkeypatch.setattr(type(jax.devices()[0]), "device_kind", "NVIDIA A100-SXM4-80GB")
    errors["Mosaic GPU"] = 1
    assert "one Triton launch" in messages(fused(), normal(5), kind="applied")


def test_a_step_without_kernels_tries_none(errors):
    assert count(fused("profitable"), normal(5), name=KERNEL) == 0
    assert not errors


def test_the_test_kernel_runs_once_and_outside_the_callers_trace(errors, mesh):
    [backend, *_] = backends("auto", False, jax.devices()[0])

    @jax.shard_map(in_specs=jax.P("d"), out_specs=jax.P("d"))
    def tries(x):
        probe.require(backend, jax.devices())
        return x

    with jax.set_mesh(mesh), jax.transfer_guard("disallow"), jax.enable_x64():
        jax.eval_shape(jax.vmap(tries), jax.ShapeDtypeStruct((2, 4), "float32"))
    assert errors.pop(backend.title) == 0
    probe.require(backend, jax.devices()[::-1])
    assert not errors


def compile_for(name, major, minor):
    """The compiled text of a step with a chain, and the warnings on the way."""
    card = offline._MODELS["a100"]._replace(name=name, major=f"{major} minor: {minor}")
    description = offline._DESCRIPTION.format(**card._asdict())
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, ("d",)), jax.P())
    step = jaxfuse.fuse(
        lambda x: x * 2 + 1, passes=[jaxfuse.FuseElementwise("always")], strict=True
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        lowered = step.lower(jax.ShapeDtypeStruct((1154,), "float32", sharding=sharding))
    return lowered.compile().as_text(), [str(each.message) for each in caught]


@needs_mosaic
@pytest.mark.parametrize("card", [("NVIDIA A100-SXM4-80GB", 8, 0), ("NVIDIA L4", 8, 9)], ids=str)
def test_mosaic_compiles_for_cards_before_hopper(h100s, card):
    h100s()
    # Mosaic's compiler keeps to the first architecture that it meets in a process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        text, warned = pool.submit(compile_for, *card).result()
    assert "mosaic_gpu" in text and not warned


def test_other_makers_gpus_are_declined():
    amd = dataclasses.make_dataclass("Device", ["compute_capability", "device_kind"])
    with pytest.raises(Unsupported, match="NVIDIA"):
        backends("auto", False, amd("gfx942", "MI300X"))
